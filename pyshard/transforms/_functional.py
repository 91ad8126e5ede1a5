"""The geometric steps in Python, for a PIL image or a tensor whose last two axes are the image."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard.transforms import _pillow
from pyshard.transforms._program import Kind
from pyshard.transforms._step import PILLOW_FILTERS, InterpolationMode

Picture: TypeAlias = PIL.Image.Image | torch.Tensor


def size_of(image: Picture) -> tuple[int, int]:
    if isinstance(image, PIL.Image.Image):
        return image.height, image.width
    if not isinstance(image, torch.Tensor):
        raise TypeError(f"expected a PIL image or a tensor, not {type(image).__name__}")
    return image.shape[-2], image.shape[-1]


def _v2_image() -> Any:
    return getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)


def all_kinds() -> set[Kind]:
    """Those that `kind_of` can give."""
    forms = (False, None), (True, None), (True, _v2_image())
    return {Kind(channels, *form) for channels in (3, 1) for form in forms}


def kind_of(image: Any) -> Kind | None:
    """None unless native steps can start from it."""
    if isinstance(image, PIL.Image.Image):
        kind = Kind(len(image.mode)) if image.mode in ("RGB", "L") else None
    elif isinstance(image, torch.Tensor) and image.dtype == torch.uint8 and image.dim() == 3:
        wrap = None if type(image) is torch.Tensor else type(image)
        # To torchvision, its other subclasses, such as masks, are not images.
        fits = wrap in (None, _v2_image())
        fits = fits and image.is_cpu and image.layout == torch.strided and len(image) in (1, 3)
        kind = Kind(len(image), True, wrap) if fits else None
    else:
        return None
    return kind if all(0 < side <= _core.IMAGE_SIDE_LIMIT for side in size_of(image)) else None


def pixels_of(image: Picture) -> NDArray[np.uint8]:
    """A copy, as height x width x channels."""
    if isinstance(image, PIL.Image.Image):
        return _pillow.to_pixels(image)
    return np.stack(list(image.numpy()), axis=-1)


def crop(image: Picture, top: int, left: int, height: int, width: int) -> Picture:
    if isinstance(image, PIL.Image.Image):
        return image.crop((left, top, left + width, top + height))
    return image[..., top : top + height, left : left + width]


def flip(image: Picture) -> Picture:
    return PIL.ImageOps.mirror(image) if isinstance(image, PIL.Image.Image) else image.flip(-1)


def turn_over(image: Picture) -> Picture:
    return PIL.ImageOps.flip(image) if isinstance(image, PIL.Image.Image) else image.flip(-2)


def resize(
    image: Picture, size: tuple[int, int], mode: InterpolationMode, antialias: bool | None
) -> Picture:
    if isinstance(image, PIL.Image.Image):
        return image.resize(size[::-1], PILLOW_FILTERS[mode.value])
    if mode.value in ("lanczos", "box", "hamming"):
        raise ValueError(
            f"{mode.value.title()} is for PIL images; resize before the conversion to a tensor"
        )
    smooth = bool(antialias) and not mode.value.startswith("nearest")
    planes = image.reshape(-1, 1, *size_of(image))
    planes = planes if planes.dtype == torch.float64 else planes.float()
    resized = torch.nn.functional.interpolate(planes, size, mode=mode.value, antialias=smooth)
    if not image.is_floating_point():
        limits = torch.iinfo(image.dtype)
        resized = resized.round().clamp(limits.min, limits.max)
    return resized.to(image.dtype).reshape(*image.shape[:-2], *size)


def pad(image: Picture, padding: Sequence[int], fill: Sequence[int], mode: Any) -> Picture:
    """`padding` is left, top, right and bottom; `fill` has one level, or one for each channel."""
    left, top, right, bottom = padding
    if not any(padding):
        return image
    height, width = size_of(image)
    if mode != "constant":
        rows = np.pad(np.arange(height), (top, bottom), mode)
        columns = np.pad(np.arange(width), (left, right), mode)
        if isinstance(image, torch.Tensor):
            return image[..., torch.from_numpy(rows), :][..., torch.from_numpy(columns)]
        pixels = np.asarray(image)[rows][:, columns]
        return PIL.Image.fromarray(pixels)
    if isinstance(image, PIL.Image.Image):
        colour = tuple(fill) if len(fill) > 1 else tuple(fill) * len(image.getbands())
        return PIL.ImageOps.expand(image, (left, top, right, bottom), colour)
    padded = image.new_empty((*image.shape[:-2], top + height + bottom, left + width + right))
    padded[...] = image.new_tensor(fill).view(-1, 1, 1)
    padded[..., top : top + height, left : left + width] = image
    return padded


def draw_seed() -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def happens(probability: float) -> bool:
    return bool(torch.rand((), dtype=torch.float32, device="cpu") < probability)
