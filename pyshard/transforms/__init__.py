"""The native steps of an image transform, under torchvision's names and arguments.

In an ``Image`` field they run in C++. They can also be called on a PIL image or a tensor, and then
draw from torch's generator.
"""

from pyshard.transforms._convert import RGB, Normalize, PILToTensor, ToDtype, ToTensor
from pyshard.transforms._geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)
from pyshard.transforms._step import Compose, InterpolationMode

__all__ = [
    "RGB",
    "CenterCrop",
    "Compose",
    "InterpolationMode",
    "Normalize",
    "PILToTensor",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "ToDtype",
    "ToTensor",
]
