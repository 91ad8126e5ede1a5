"""An albumentations pipeline runs in Python, and has its own way of being called."""

from typing import Any

import numpy as np
import PIL.Image
import torch

from pyshard._core import Motion
from pyshard.transforms._functional import pixels_of
from pyshard.transforms._pillow import from_pixels

_CROP, _WARP = Motion.crop | Motion.random, Motion.warp | Motion.random
# How its spatial transforms move pixels when they are applied: by class, or else by module.
_MOTIONS = {
    **dict.fromkeys(("NoOp", "ToTensorV2", "dropout"), Motion.none),
    **dict.fromkeys(("Resize", "LongestMaxSize", "SmallestMaxSize"), Motion.resize),
    **dict.fromkeys(("CenterCrop", "Crop"), Motion.crop),
    "HorizontalFlip": Motion.mirror,
    "VerticalFlip": Motion.warp,
    "RandomScale": Motion.resize | Motion.random,
    "pad": Motion.pad,
    "crops": _CROP,
    "geometric": _WARP | Motion.unknown,  # Some of these change the size.
}


def is_step(step: Any) -> bool:
    return any(base.__module__.startswith("albumentations.core.") for base in type(step).__mro__)


def steps_inside(step: Any) -> list[Any] | None:
    """The steps of a Compose, a OneOf or another of its containers."""
    is_container = type(step).__module__ == "albumentations.core.composition"
    return list(step.transforms) if is_container else None


def chooses_steps(step: Any) -> bool:
    """Whether it is a container that applies its steps at random."""
    if steps_inside(step) is None:
        return False
    return bool(step.p < 1 or type(step).__name__ not in ("Compose", "ReplayCompose", "Sequential"))


def motion_of(step: Any) -> Motion:
    kind = type(step)
    if not kind.__module__.startswith("albumentations."):
        return Motion.unknown
    if any(base.__name__ == "ImageOnlyTransform" for base in kind.__mro__):
        return Motion.none
    names = kind.__name__, *reversed(kind.__module__.split("."))
    motion = next((_MOTIONS[name] for name in names if name in _MOTIONS), Motion.unknown)
    return motion | Motion.random if motion & ~Motion.unknown and step.p < 1 else motion


def call(pipeline: Any, image: Any, seed: int, is_last: bool) -> Any:
    """Gives a PIL image for 8-bit pixels. Other arrays become tensors, if no step follows."""
    if isinstance(image, PIL.Image.Image):
        image = np.array(image)
    elif isinstance(image, torch.Tensor):
        image = pixels_of(image)
    if hasattr(pipeline, "set_random_seed"):  # Each worker has a copy of its generators.
        pipeline.set_random_seed(seed % 2**32)
    result = pipeline(image=image)["image"]
    if not isinstance(result, np.ndarray):
        return result
    pixels = np.ascontiguousarray(np.atleast_3d(result))
    if pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        return from_pixels(pixels)
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy()) if is_last else result
