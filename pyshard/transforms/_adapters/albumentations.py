"""Calls albumentations transforms, always in Python, and reports which ones crop or flip."""

from typing import Any

import numpy as np
import PIL.Image
import torch

from pyshard._core import Motion
from pyshard.transforms._images import from_pixels, pixels_of

# How each spatial transform moves pixels when it is applied, by its class or else by its module.
_MOTIONS = {
    **dict.fromkeys(("NoOp", "ToTensorV2", "dropout"), Motion.none),
    **dict.fromkeys(("Resize", "LongestMaxSize", "SmallestMaxSize"), Motion.resize),
    **dict.fromkeys(("CenterCrop", "Crop"), Motion.crop),
    "HorizontalFlip": Motion.mirror,
    "VerticalFlip": Motion.warp,
    "RandomScale": Motion.resize | Motion.random,
    "pad": Motion.pad,
    "crops": Motion.crop | Motion.random,
    "geometric": Motion.warp | Motion.random | Motion.unknown,  # Some of these change the size.
}


def is_step(step: Any) -> bool:
    return any(base.__module__.startswith("albumentations.core.") for base in type(step).__mro__)


def is_container(step: Any) -> bool:
    """Return True for an albumentations class that holds other steps, such as Compose or OneOf."""
    return type(step).__module__ == "albumentations.core.composition"


def is_random_container(step: Any) -> bool:
    """Return True if an albumentations container chooses at random which of its steps to apply."""
    return bool(step.p < 1 or type(step).__name__ not in ("Compose", "ReplayCompose", "Sequential"))


def motion_of(step: Any) -> Motion:
    cls = type(step)
    if not cls.__module__.startswith("albumentations."):
        return Motion.unknown
    if any(base.__name__ == "ImageOnlyTransform" for base in cls.__mro__):
        return Motion.none
    names = cls.__name__, *reversed(cls.__module__.split("."))
    motion = next((_MOTIONS[name] for name in names if name in _MOTIONS), Motion.unknown)
    return motion | Motion.random if motion & ~Motion.unknown and step.p < 1 else motion


def call(pipeline: Any, image: Any, seed: int, is_last: bool) -> Any:
    """Apply an albumentations transform to an image.

    An 8-bit result is returned as a PIL image. Any other array is returned unchanged, or as a
    channels-first tensor if this is the last step.
    """
    if isinstance(image, PIL.Image.Image):
        image = np.array(image)
    elif isinstance(image, torch.Tensor):
        image = pixels_of(image)
    if hasattr(pipeline, "set_random_seed"):  # Otherwise all workers draw the same numbers.
        pipeline.set_random_seed(seed % 2**32)
    result = pipeline(image=image)["image"]
    if not isinstance(result, np.ndarray):
        return result
    pixels = np.ascontiguousarray(np.atleast_3d(result))
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        return from_pixels(pixels)
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy()) if is_last else result
