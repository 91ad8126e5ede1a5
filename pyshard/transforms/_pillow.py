"""Conversions between PIL images and arrays, and how this Pillow resizes."""

from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from pyshard import _core

Info = dict[Any, Any]  # A PIL image's metadata, such as its ICC profile and EXIF.


def _resize_rule() -> _core.ResizeRule:
    version = tuple(int(part) for part in PIL.__version__.split(".")[:2])
    if version >= (13, 0):
        return _core.ResizeRule.by_shrinkage
    return _core.ResizeRule.by_aspect if version >= (12, 2) else _core.ResizeRule.horizontal_first


RESIZE_RULE = _resize_rule()


def from_pixels(pixels: NDArray[np.uint8], info: Info | None = None) -> PIL.Image.Image:
    """A copy of height x width x channels. A fourth channel is padding, which makes it quicker."""
    height, width, channels = pixels.shape
    mode, layout = ("L", "L") if channels == 1 else ("RGB", "RGBX"[:channels])
    image = PIL.Image.new(mode, (width, height), None)  # Not filled first.
    image.frombytes(np.ascontiguousarray(pixels).data, "raw", layout)
    image.info.update(info or {})
    return image


def to_tensor(image: PIL.Image.Image) -> torch.Tensor:
    """Channels x height x width, in the image's own type."""
    pixels = np.array(image).reshape(image.height, image.width, -1)
    return torch.from_numpy(np.ascontiguousarray(pixels.transpose(2, 0, 1)))


def to_pixels(image: PIL.Image.Image) -> NDArray[np.uint8]:
    """The reverse, for an RGB or grey image."""
    content = image.tobytes("raw", "RGBX" if image.mode == "RGB" else "L")
    return np.frombuffer(content, np.uint8).reshape(image.height, image.width, -1)
