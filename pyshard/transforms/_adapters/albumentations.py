"""An albumentations pipeline runs in Python, and has its own way of being called."""

from typing import Any

import numpy as np
import PIL.Image
import torch

from pyshard.transforms._functional import pixels_of
from pyshard.transforms._pillow import from_pixels


def is_step(step: Any) -> bool:
    return any(base.__module__.startswith("albumentations.core.") for base in type(step).__mro__)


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
