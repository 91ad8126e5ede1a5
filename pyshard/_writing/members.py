"""From a user's keys and values to members that read back as they were given."""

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

from pyshard._base.member_names import FORMAT_EXTENSIONS, to_bytes

_NAME_BYTES = 4096
_PLAIN_KEY = re.compile(r"[A-Za-z0-9][\w-]{0,255}", re.ASCII)
_EXTENSION = re.compile(r"(?!__)[^./\x00-\x1f\x7fA-Z;\s][^/\x00-\x1f\x7fA-Z;]{0,127}(?<![.\s])")


def checked_key(key: object) -> str:
    if not isinstance(key, str):
        raise TypeError(f'a key is a string, such as f"{{number:09}}", not {key!r:.60}')
    if _PLAIN_KEY.fullmatch(key):
        return key
    *folders, last = key.split("/")
    if "." in last:
        cause = "a member's name splits at its first dot, so replace the dots after the last slash"
    elif not last or folders[:1] == [""] or ".." in folders:
        cause = "it must be a relative path that stays inside the tar, and ends in a name"
    elif folders and re.fullmatch("__.*__", folders[0]):
        cause = "a top folder named so holds metadata, so rename it"
    elif re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", key):
        cause = "take its control characters and lone surrogates out"
    elif len(to_bytes(key)) > _NAME_BYTES - 600:
        cause = f"it is over the limit of {_NAME_BYTES - 600} bytes"
    else:
        return key
    raise ValueError(f"the key {key[:200]!r} would not read back as itself: {cause}")


def encoded(key: str, members: Mapping[str, Any]) -> list[tuple[str, bytes]]:
    """Sorted by extension."""
    if not isinstance(members, Mapping) or not members:
        raise TypeError(f'sample {key!r}: the members must be a dict, as {{"txt": "a caption"}}')
    found = []
    for extension, value in members.items():
        if not (isinstance(extension, str) and _EXTENSION.fullmatch(extension)) or (
            key.startswith("__") and extension.endswith("__")
        ):
            raise ValueError(
                f"sample {key!r}: {extension!r} would not read back as itself; name a member by an "
                'extension in lower case, as "jpg" or "latent.npy"'
            )
        try:
            found.append((extension, value if type(value) is bytes else encode(extension, value)))
        except (TypeError, ValueError, OSError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"sample {key!r}, member {extension!r}: {error}") from error
    return sorted(found)


def encode(extension: str, value: Any, quality: int = 95) -> bytes:
    """Bytes count as encoded already."""
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    rest, _, kind = extension.rpartition(".")
    if kind == "gz" and rest:
        return gzip.compress(encode(rest, value, quality), mtime=0)
    if kind in _ENCODERS:
        return _ENCODERS[kind](value)
    if kind in FORMAT_EXTENSIONS:
        return _image(value, kind, quality)
    if isinstance(value, str):
        return value.encode()
    if not getattr(value, "shape", ()):
        try:
            return b"%d" % operator.index(value)
        except TypeError:
            pass
    raise TypeError(
        f"a {type(value).__name__} would need a pickle under this extension. End it in npy or "
        "safetensors for an array, in json for plain values, or in png or jpg for an image"
    )


def _json(value: Any) -> bytes:
    if not isinstance(value, str):
        return _JSON(value).encode()
    try:
        json.loads(value)
    except ValueError:
        raise ValueError("a string is taken as JSON text; for a plain one, use txt") from None
    return value.encode()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is no JSON value, and nothing is pickled")


_JSON = json.JSONEncoder(default=_plain).encode


def _array(value: Any) -> NDArray[Any]:
    if np.ma.isMaskedArray(value):
        raise TypeError("a masked array would lose its mask; write its data and its mask apart")
    if hasattr(value, "detach"):
        try:
            value = value.numpy(force=True)
        except TypeError:
            raise TypeError(
                f"numpy has no {value.dtype}; end the extension in safetensors"
            ) from None
    if (array := np.asarray(value, order="C")).dtype.kind not in "biufc":
        raise TypeError(
            f"this {type(value).__name__} is no array of numbers, and nothing is pickled"
        )
    return array


def _npy(value: Any) -> bytes:
    np.save(out := io.BytesIO(), _array(value), allow_pickle=False)
    return out.getvalue()


def _named(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {"array": value}


def _npz(value: Any) -> bytes:
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, array in _named(value).items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _npy(array))  # With no time.
    return out.getvalue()


def _safetensors(value: Any) -> bytes:
    import safetensors.torch
    import torch

    def own(array: Any) -> torch.Tensor:
        """The library refuses tensors that share memory, or are not contiguous."""
        if isinstance(array, torch.Tensor):
            return array.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return torch.from_numpy(_array(array).copy())

    return safetensors.torch.save({name: own(array) for name, array in _named(value).items()})


def _image(value: Any, kind: str, quality: int) -> bytes:
    import PIL.Image

    if not isinstance(value, PIL.Image.Image):
        if not hasattr(value, "shape"):
            raise TypeError(
                f"an image is a PIL image, an array or a file's bytes, not a {type(value).__name__}"
            )
        array = _array(value)
        if hasattr(value, "detach") and array.ndim == 3:
            array = array.transpose(1, 2, 0)
        array = array[..., 0] if array.shape[2:] == (1,) else array
        is_deep = array.ndim == 2 and array.dtype in _DEEP.get(kind, ())
        if not is_deep and not (
            array.dtype == np.uint8 and array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,))
        ):
            raise ValueError(
                "an image is uint8, and H x W x C in numpy or C x H x W in torch, not "
                f"{array.dtype} of {tuple(value.shape)}; convert it, or end the extension in npy"
            )
        value = PIL.Image.fromarray(array)
    elif value.mode[0] in "IF" and np.asarray(value).dtype.name not in _DEEP.get(kind, ()):
        raise ValueError(f"{kind} would change the values of mode {value.mode}; use tif or npy")
    if not (name := PIL.Image.registered_extensions().get(f".{kind}")):
        raise ValueError(f"this Pillow cannot write {kind}; use png or jpg")
    options = {"quality": quality} if name in ("JPEG", "WEBP", "AVIF") else {}
    value.save(out := io.BytesIO(), name, **options)
    return out.getvalue()


_DEEP = {"png": ("uint16",), **dict.fromkeys(("tif", "tiff"), ("uint16", "int32", "float32"))}
_ENCODERS = {"json": _json, "jsn": _json, "npy": _npy, "npz": _npz, "safetensors": _safetensors}
