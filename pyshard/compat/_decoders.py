"""decode(): from members to values, by their extensions."""

import importlib
import io
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

from pyshard._base import checks
from pyshard._base.errors import DataError, describe, warn
from pyshard._base.formats import FORMAT_EXTENSIONS, pillow_formats
from pyshard._fields import decoding
from pyshard._fields.field import MemberField
from pyshard._fields.image import Image
from pyshard._fields.schema import read_exactly
from pyshard.compat._handlers import Handler
from pyshard.compat._stages import Names, Stage
from pyshard.transforms._images import from_pixels

Decoder = Callable[[str, bytes], Any]  # Gives None for a member that is not its kind.

_IMAGES = {
    *(extension for extension in FORMAT_EXTENSIONS if extension != "avif"),  # As in webdataset.
    *("apng", "dib", "j2k", "j2c", "jpc", "jpf", "jpx", "ico", "icns", "cur"),
    *("tga", "pcx", "dcx", "dds", "psd", "sgi", "rgb", "rgba", "bw", "ras", "xbm", "xpm", "blp"),
    *("fit", "fits", "fli", "flc", "im", "msp", "pcd", "icb", "vda", "vst", "pxr", "gbr", "iim"),
    *("ftc", "ftu"),
}
_SPECS = {  # The container, the mode, and whether levels stay uint8.
    **{
        f"{kind}{mode.lower()}{bits}": (kind, mode, bits == "8")
        for kind, depths in (("", ("", "8")), ("torch", ("", "8")), ("pil", ("",)))
        for mode in ("L", "RGB", "RGBA")
        for bits in depths
    },
    "torch": ("torch", "RGB", False),
    "pil": ("pil", "RGB", False),
}
_LEFT_AS_BYTES = {"pkl", "pickle", "pyd", "pth", "ten", "tb"}


def _extension(name: str) -> str:
    return name.rpartition(".")[2]


class ImageSpec:
    """A decoder such as "pilrgb". On its own it uses Pillow."""

    def __init__(self, spec: str) -> None:
        self._kind, self.mode, self._as_uint8 = _SPECS[checks.choice("image spec", spec, _SPECS)]

    def __call__(self, name: str, data: bytes) -> Any:
        if _extension(name).lower() not in _IMAGES:
            return None
        image = PIL.Image.open(io.BytesIO(data), formats=pillow_formats()).convert(self.mode)
        return image if self._kind == "pil" else self._from_pixels(np.array(image))

    def from_native(self, image: torch.Tensor) -> Any:
        pixels = image.permute(1, 2, 0).numpy()
        if self._kind == "pil":
            return from_pixels(pixels)
        return self._from_pixels(pixels[:, :, 0] if self.mode == "L" else pixels)

    def _from_pixels(self, pixels: Any) -> Any:
        if self._kind == "torch" and pixels.ndim == 3:
            pixels = np.ascontiguousarray(pixels.transpose(2, 0, 1))
        if not self._as_uint8:
            pixels = np.divide(pixels, 255, dtype=np.float32)
        return torch.from_numpy(pixels) if self._kind == "torch" else pixels


def _by_extension(name: str, data: bytes) -> Any:
    match extension := _extension(name):
        case "txt" | "text" | "transcript":
            return data.decode()
        case "cls" | "cls2" | "index" | "inx" | "id":
            return int(data)
        case "json" | "jsn":
            return json.loads(data)
        case "npy":
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        case "npz":
            return dict(np.load(io.BytesIO(data), allow_pickle=False))
        case "mp" | "msg":
            return importlib.import_module("msgpack").unpackb(data)
        case "cbor":
            return importlib.import_module("cbor").loads(data)
    if extension in _LEFT_AS_BYTES:
        warn(
            f".{extension} members stay bytes: pyshard never unpickles, and reads no tenbin. "
            "If you trust them, pass decode() a function of (key, data)"
        )
    return None


class Decode(Stage):
    def __init__(
        self,
        decoders: Sequence[str | Decoder],
        pre: Sequence[Decoder] | None,
        post: Sequence[Decoder] | None,
        only: str | Iterable[str] | None,
        partial: bool,
        handler: Handler,
    ) -> None:
        super().__init__(handler)
        self._decoders = [
            ImageSpec(decoder) if isinstance(decoder, str) else decoder
            for decoder in (*(pre or ()), *decoders, *([_by_extension] if post is None else post))
        ]
        if not all(map(callable, self._decoders)):
            raise TypeError(
                f'decode takes image specs, as "pil", and functions of (key, data), not {decoders}'
            )
        self._unpacks = pre is None
        self._only = None if only is None else set(only.split() if isinstance(only, str) else only)
        self._partial = partial

    def native_field(self, member: str, default: Any) -> MemberField | None:
        """The field that decodes `member` ahead of this stage, where that gives the same."""
        spec = self._decoders[0] if self._decoders else None
        if not isinstance(spec, ImageSpec) or spec.mode == "RGBA":
            return None
        if not self._applies_to(member) or _extension(member) not in _IMAGES:
            return None
        mode: Any = spec.mode
        field = Image([member], mode=mode, channels_last=True, default=default)
        return read_exactly(field, member)  # A .gz member keeps its own name.

    def after_native(self, sample: dict[str, Any]) -> dict[str, Any]:
        """For a sample as it was read, whose tensors are from `native_field`."""
        spec: Any = self._decoders[0] if self._decoders else None
        return {
            name: spec.from_native(value)
            if isinstance(value, torch.Tensor)
            else self._member(name, value, sample)
            for name, value in sample.items()
        }

    def __call__(self, sample: Any) -> Any:
        decoded = {name: self._member(name, value, sample) for name, value in sample.items()}
        return {"__key__": None} | decoded  # As after any map of dicts.

    def needs(self, later: Names) -> Names:
        return later

    def origins(self, names: set[str]) -> Names:
        return names

    def _applies_to(self, name: str) -> bool:
        return not name.startswith("__") and (self._only is None or name in self._only)

    def _member(self, name: str, value: Any, sample: dict[str, Any]) -> Any:
        if not self._applies_to(name) or (self._partial and not isinstance(value, bytes)):
            return value
        try:
            if not isinstance(value, bytes):
                raise DataError("it is decoded already; pass decode(partial=True)")
            key = f".{name}"
            if self._unpacks and key.endswith(".gz"):
                key, value = key.removesuffix(".gz"), decoding.gunzip(value)
            results = (decoder(key, value) for decoder in self._decoders)
            return next((result for result in results if result is not None), value)
        except Exception as error:
            cause = f"member {name!r}: {describe(error)}"
            raise DataError(cause, sample.get("__url__"), sample.get("__key__")) from error
