"""Conversions and basic operations that accept either a PIL image or a tensor.

The last two dimensions of a tensor are its height and width.
"""

import enum
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from numpy.typing import NDArray

from pyshard import _core

AnyImage: TypeAlias = PIL.Image.Image | torch.Tensor
ImageInfo = dict[Any, Any]  # A PIL image's metadata, such as its ICC profile and EXIF data.

MAX_BLUR_RADIUS = 1000


class InterpolationMode(enum.Enum):
    """The interpolation filters for resizing and warping images.

    Steps also accept a filter's name, a Pillow constant or torchvision's ``InterpolationMode``.
    """

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BOX = "box"
    BILINEAR = "bilinear"
    HAMMING = "hamming"
    BICUBIC = "bicubic"
    LANCZOS = "lanczos"


PILLOW_FILTERS = {
    "nearest": 0,
    "lanczos": 1,
    "bilinear": 2,
    "bicubic": 3,
    "box": 4,
    "hamming": 5,
    "nearest-exact": 0,  # Pillow's nearest filter is what PyTorch calls nearest-exact.
}


def _pillow_resize_rule() -> _core.ResizeRule:
    """Return how the installed Pillow orders the horizontal and vertical passes of a resize."""
    version = tuple(int(part) for part in PIL.__version__.split(".")[:2])
    if version >= (13, 0):
        return _core.ResizeRule.by_shrinkage
    return _core.ResizeRule.by_aspect if version >= (12, 2) else _core.ResizeRule.horizontal_first


RESIZE_RULE = _pillow_resize_rule()


class ImageKind(NamedTuple):
    """The channel count and Python type of an 8-bit image that the C++ steps accept as input."""

    channels: int
    is_tensor: bool = False
    tensor_subclass: Callable[[Any], Any] | None = None  # Such as torchvision's tv_tensors.Image.


def torchvision_image_class() -> Any:
    """Return torchvision's `tv_tensors.Image` class, or None if the user has not imported it."""
    return getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None)


def all_kinds() -> set[ImageKind]:
    """Return every combination of channel count and image type that the C++ steps accept."""
    types = (False, None), (True, None), (True, torchvision_image_class())
    return {ImageKind(channels, *image_type) for channels in (3, 1) for image_type in types}


def kind_of(image: Any) -> ImageKind | None:
    """Return an image's channel count and type, or None if the C++ steps do not accept it."""
    if isinstance(image, PIL.Image.Image):
        kind = ImageKind(len(image.mode)) if image.mode in ("RGB", "L") else None
    elif isinstance(image, torch.Tensor) and image.dtype == torch.uint8 and image.dim() == 3:
        subclass = None if type(image) is torch.Tensor else type(image)
        # torchvision does not treat its other tensor subclasses, such as masks, as images.
        is_image = subclass in (None, torchvision_image_class()) and len(image) in (1, 3)
        is_readable = image.is_cpu and image.layout == torch.strided
        kind = ImageKind(len(image), True, subclass) if is_image and is_readable else None
    else:
        return None
    return kind if all(0 < side <= _core.IMAGE_SIDE_LIMIT for side in size_of(image)) else None


def size_of(image: AnyImage) -> tuple[int, int]:
    """Return the height and width of an image."""
    if isinstance(image, PIL.Image.Image):
        return image.height, image.width
    if not isinstance(image, torch.Tensor):
        raise TypeError(f"the image must be a PIL image or a tensor, not {type(image).__name__}")
    return image.shape[-2], image.shape[-1]


def pixels_of(image: AnyImage) -> NDArray[np.uint8]:
    """Copy an 8-bit RGB or grayscale image to a height x width x channels array.

    An RGB PIL image gets a fourth channel of padding, which makes the copy faster.
    """
    if isinstance(image, PIL.Image.Image):
        content = image.tobytes("raw", "RGBX" if image.mode == "RGB" else "L")
        return np.frombuffer(content, np.uint8).reshape(image.height, image.width, -1)
    return np.stack(list(image.numpy()), axis=-1)


def from_pixels(pixels: NDArray[np.uint8], info: ImageInfo | None = None) -> PIL.Image.Image:
    """Copy a height x width x channels array to a PIL image, and ignore any fourth channel."""
    height, width, channels = pixels.shape
    mode, layout = ("L", "L") if channels == 1 else ("RGB", "RGBX"[:channels])
    image = PIL.Image.new(mode, (width, height), None)  # None skips filling the new image.
    image.frombytes(np.ascontiguousarray(pixels).data, "raw", layout)
    image.info.update(info or {})
    return image


def to_tensor(image: PIL.Image.Image) -> torch.Tensor:
    """Convert a PIL image to a channels x height x width tensor, without changing its dtype."""
    pixels = np.array(image).reshape(image.height, image.width, -1)
    return torch.from_numpy(np.ascontiguousarray(pixels.transpose(2, 0, 1)))


def crop(image: AnyImage, top: int, left: int, height: int, width: int) -> AnyImage:
    if isinstance(image, PIL.Image.Image):
        return image.crop((left, top, left + width, top + height))
    return image[..., top : top + height, left : left + width]


def resize(
    image: AnyImage, size: tuple[int, int], mode: InterpolationMode, antialias: bool | None
) -> AnyImage:
    if isinstance(image, PIL.Image.Image):
        return image.resize(size[::-1], PILLOW_FILTERS[mode.value])
    if mode.value in ("lanczos", "box", "hamming"):
        raise ValueError(
            f"{mode.value} interpolation is supported only for PIL images, but the image is a "
            "tensor. Resize the image before converting it to a tensor"
        )
    antialias = bool(antialias) and not mode.value.startswith("nearest")
    planes = image.reshape(-1, 1, *size_of(image))
    planes = planes if planes.dtype == torch.float64 else planes.float()
    resized = torch.nn.functional.interpolate(planes, size, mode=mode.value, antialias=antialias)
    if not image.is_floating_point():
        limits = torch.iinfo(image.dtype)
        resized = resized.round().clamp(limits.min, limits.max)
    return resized.to(image.dtype).reshape(*image.shape[:-2], *size)


def pad(image: AnyImage, padding: Sequence[int], fill: Sequence[int], mode: Any) -> AnyImage:
    """Pad an image by (left, top, right, bottom). `fill` has one value, or one per channel."""
    left, top, right, bottom = padding
    if not any(padding):
        return image
    height, width = size_of(image)
    if mode != "constant":
        rows = np.pad(np.arange(height), (top, bottom), mode)
        columns = np.pad(np.arange(width), (left, right), mode)
        if isinstance(image, torch.Tensor):
            return image[..., torch.from_numpy(rows), :][..., torch.from_numpy(columns)]
        return PIL.Image.fromarray(np.asarray(image)[rows][:, columns])
    if isinstance(image, PIL.Image.Image):
        color = tuple(fill) if len(fill) > 1 else tuple(fill) * len(image.getbands())
        return PIL.ImageOps.expand(image, (left, top, right, bottom), color)
    padded = image.new_empty((*image.shape[:-2], top + height + bottom, left + width + right))
    padded[...] = image.new_tensor(fill).view(-1, 1, 1)
    padded[..., top : top + height, left : left + width] = image
    return padded
