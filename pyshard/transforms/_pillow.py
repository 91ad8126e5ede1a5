"""Conversions between PIL images and arrays, and how this Pillow resizes."""

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from pyshard import _core


def _pass_order() -> _core.PassOrder:
    version = tuple(int(part) for part in PIL.__version__.split(".")[:2])
    if version >= (13, 0):
        return _core.PassOrder.by_shrinkage
    return _core.PassOrder.by_aspect if version >= (12, 2) else _core.PassOrder.horizontal_first


PASS_ORDER = _pass_order()


def from_pixels(pixels: NDArray[np.uint8]) -> PIL.Image.Image:
    image = PIL.Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    return image.copy() if image.readonly else image  # In some modes it only borrows the array.


def to_tensor(image: PIL.Image.Image) -> torch.Tensor:
    """Channels x height x width, in the image's own type."""
    pixels = np.array(image).reshape(image.height, image.width, -1)
    return torch.from_numpy(np.ascontiguousarray(pixels.transpose(2, 0, 1)))
