"""The native steps of an image transform, under torchvision's names and arguments.

In an ``Image`` field they run in C++. They can also be called on a PIL image or a tensor, and then
draw from torch's generator.
"""

from pyshard._base.released import public as _public
from pyshard.transforms._augment import RandAugment, RandomErasing, TrivialAugmentWide
from pyshard.transforms._colour import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    RandomGrayscale,
    RandomSolarize,
)
from pyshard.transforms._containers import RandomApply, Views
from pyshard.transforms._convert import (
    RGB,
    ConvertImageDtype,
    Normalize,
    PILToTensor,
    ToDtype,
    ToImage,
    ToPureTensor,
    ToTensor,
)
from pyshard.transforms._geometry import (
    CenterCrop,
    Pad,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    RandomVerticalFlip,
    Resize,
)
from pyshard.transforms._step import Compose, InterpolationMode

__all__ = [
    "RGB",
    "CenterCrop",
    "ColorJitter",
    "Compose",
    "ConvertImageDtype",
    "GaussianBlur",
    "Grayscale",
    "InterpolationMode",
    "Normalize",
    "PILToTensor",
    "Pad",
    "RandAugment",
    "RandomApply",
    "RandomCrop",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ToDtype",
    "ToImage",
    "ToPureTensor",
    "ToTensor",
    "TrivialAugmentWide",
    "Views",
]

for _name in __all__:
    _public(globals()[_name])
