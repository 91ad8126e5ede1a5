"""Validates the keys that users write, and encodes their values as the bytes of tar members."""

import gzip
import io
import json
import operator
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard._base.formats import to_bytes
from pyshard._base.image_formats import advice_for_extension, is_format_extension

_MAX_KEY_BYTES = 4096 - 600  # A member's name may have 4096 bytes, including its extension.
_PLAIN_KEY = re.compile(r"[A-Za-z0-9][\w-]{0,255}", re.ASCII)
_EXTENSION = re.compile(r"(?!__)[^./\x00-\x1f\x7fA-Z;\s][^/\x00-\x1f\x7fA-Z;]{0,127}(?<![.\s])")


def validate_key(key: object) -> str:
    """Return `key`, or raise if readers would not get the same key back from a tar."""
    if not isinstance(key, str):
        raise TypeError(f'a key must be a string, such as f"{{number:09}}", not {key!r:.60}')
    if _PLAIN_KEY.fullmatch(key):
        return key
    *folders, last = key.split("/")
    if "." in last:
        cause = "readers end a key at the first dot of the file name, so replace those dots"
    elif not last or folders[:1] == [""] or ".." in folders:
        cause = "it must be a relative path that stays inside the tar and ends in a file name"
    elif folders and re.fullmatch("__.*__", folders[0]):
        cause = "readers skip a top folder with a name like __meta__, so rename the folder"
    elif re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", key):
        cause = "remove its control characters and lone surrogates"
    elif len(to_bytes(key)) > _MAX_KEY_BYTES:
        cause = f"shorten it to at most {_MAX_KEY_BYTES} bytes"
    else:
        return key
    raise ValueError(f"the key {key[:200]!r} would not read back correctly from a tar: {cause}")


def encode_members(key: str, members: Mapping[str, Any]) -> list[tuple[str, bytes]]:
    """Encode a sample's values, and return (extension, bytes) pairs sorted by extension."""
    if not isinstance(members, Mapping) or not members:
        raise TypeError(
            f"sample {key!r}: members must be a dict with at least one entry, "
            f'such as {{"txt": "a caption"}}, not {members!r:.60}'
        )
    encoded = []
    for extension, value in members.items():
        if not (isinstance(extension, str) and _EXTENSION.fullmatch(extension)) or (
            key.startswith("__") and extension.endswith("__")
        ):
            raise ValueError(
                f"sample {key!r}: the member name {extension!r} would not read back correctly from "
                'a tar; use a file extension in lower case, such as "jpg" or "latent.npy"'
            )
        try:
            data = value if type(value) is bytes else encode_value(extension, value)
            encoded.append((extension, data))
        except (TypeError, ValueError, OSError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"sample {key!r}, member {extension!r}: {error}") from error
    return sorted(encoded)


def encode_value(extension: str, value: Any) -> bytes:
    """Encode `value` in the format that `extension` names. Bytes are returned unchanged."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    rest, _, kind = extension.rpartition(".")
    if kind == "gz" and rest:
        return gzip.compress(encode_value(rest, value), mtime=0)
    if kind in _ENCODERS:
        return _ENCODERS[kind](value)
    if is_format_extension(kind):
        return _encode_image(value, kind)
    if isinstance(value, str):
        return value.encode()
    if not getattr(value, "shape", ()):
        try:
            return b"%d" % operator.index(value)
        except TypeError:
            pass
    raise TypeError(
        f"a {type(value).__name__} cannot be stored under this extension without pickle, which "
        "pyshard never uses. Use npy or safetensors for an array, json for plain values, or png or "
        "jpg for an image"
    )


def _encode_json(value: Any) -> bytes:
    if not isinstance(value, str):
        return _dump_json(value).encode()
    try:
        json.loads(value)
    except ValueError:
        raise ValueError(
            "a string in a JSON member must be valid JSON; use the extension txt for plain text"
        ) from None
    return value.encode()


def _to_list(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(
        f"a {type(value).__name__} cannot be stored as JSON; convert it to a list, dict, "
        "string or number"
    )


_dump_json = json.JSONEncoder(default=_to_list).encode


def _to_numpy(value: Any) -> NDArray[Any]:
    if np.ma.isMaskedArray(value):
        raise TypeError(
            "a masked array would lose its mask; write its data and its mask as two members"
        )
    if hasattr(value, "detach"):
        try:
            value = value.numpy(force=True)
        except TypeError:
            raise TypeError(
                f"numpy does not support {value.dtype}; use the extension safetensors"
            ) from None
    if (array := np.asarray(value, order="C")).dtype.kind not in "biufc":
        raise TypeError(
            f"this {type(value).__name__} is not an array of numbers; convert it to one, or use "
            "the extension json"
        )
    return array


def _encode_npy(value: Any) -> bytes:
    np.save(out := io.BytesIO(), _to_numpy(value), allow_pickle=False)
    return out.getvalue()


def _arrays_by_name(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {"array": value}


def _encode_npz(value: Any) -> bytes:
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, array in _arrays_by_name(value).items():
            # A ZipInfo has a fixed date, which keeps the bytes reproducible.
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _encode_npy(array))
    return out.getvalue()


def _encode_safetensors(value: Any) -> bytes:
    import safetensors.torch
    import torch

    def copy(array: Any) -> torch.Tensor:
        """Copy an array, because safetensors refuses shared or non-contiguous tensors."""
        if isinstance(array, torch.Tensor):
            return array.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return torch.from_numpy(_to_numpy(array).copy())

    return safetensors.torch.save(
        {name: copy(array) for name, array in _arrays_by_name(value).items()}
    )


def _encode_image(value: Any, kind: str) -> bytes:
    import PIL.Image

    if not isinstance(value, PIL.Image.Image):
        if not hasattr(value, "shape"):
            raise TypeError(
                "an image must be a PIL image, an array or a file's bytes, "
                f"not a {type(value).__name__}"
            )
        array = _to_numpy(value)
        if hasattr(value, "detach") and array.ndim == 3:
            array = array.transpose(1, 2, 0)
        array = array[..., 0] if array.shape[2:] == (1,) else array
        is_high_depth = array.ndim == 2 and array.dtype in _HIGH_DEPTH_DTYPES.get(kind, ())
        if not is_high_depth and not (
            array.dtype == np.uint8 and array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,))
        ):
            raise ValueError(
                "an image must be uint8, and H x W x C in numpy or C x H x W in torch, but this is "
                f"{array.dtype} with shape {tuple(value.shape)}; convert it, or use the extension "
                "npy"
            )
        value = PIL.Image.fromarray(array)
    elif value.mode[0] in "IF" and np.asarray(value).dtype.name not in _HIGH_DEPTH_DTYPES.get(
        kind, ()
    ):
        raise ValueError(
            f"saving an image of mode {value.mode} as {kind} would change the values; use the "
            "extension tif or npy"
        )
    if (name := PIL.Image.registered_extensions().get(f".{kind}", "")) not in PIL.Image.SAVE:
        raise ValueError(
            advice_for_extension(kind)
            or f"the installed Pillow cannot write {kind} images; use png or jpg"
        )
    options = {"quality": 95} if name in ("JPEG", "MPO", "WEBP", "AVIF", "HEIF", "JXL") else {}
    value.save(out := io.BytesIO(), name, **options)
    return out.getvalue()


# The dtypes besides uint8 that each format can store, in images with one channel.
_HIGH_DEPTH_DTYPES = {
    "png": ("uint16",),
    **dict.fromkeys(("tif", "tiff"), ("uint16", "int32", "float32")),
}
_ENCODERS = {
    "json": _encode_json,
    "jsn": _encode_json,
    "npy": _encode_npy,
    "npz": _encode_npz,
    "safetensors": _encode_safetensors,
}
