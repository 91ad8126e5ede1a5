"""The native steps of an image transform, under torchvision's names and arguments.

In an ``Image`` field they run in C++. They can also be called on a PIL image or a tensor, and then
draw from torch's generator.
"""

from pyshard._base.released import public as _public
from pyshard.transforms._augment import (
    AugMix,
    AutoAugment,
    RandAugment,
    RandomErasing,
    TrivialAugmentWide,
)
from pyshard.transforms._colour import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    PillowGaussianBlur,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPosterize,
    RandomSolarize,
)
from pyshard.transforms._containers import RandomApply, RandomChoice, RandomOrder, Views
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
    RandomShortestSize,
    RandomVerticalFlip,
    Resize,
    ScaleJitter,
)
from pyshard.transforms._policies import AutoAugmentPolicy
from pyshard.transforms._processor import Processor
from pyshard.transforms._shapes import ResizeToBucket, ResizeToPatches, aspect_shapes
from pyshard.transforms._step import Compose, InterpolationMode
from pyshard.transforms._warps import RandomAffine, RandomPerspective, RandomRotation

__all__ = [
    "RGB",
    "AugMix",
    "AutoAugment",
    "AutoAugmentPolicy",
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
    "PillowGaussianBlur",
    "Processor",
    "RandAugment",
    "RandomAdjustSharpness",
    "RandomAffine",
    "RandomApply",
    "RandomAutocontrast",
    "RandomChoice",
    "RandomCrop",
    "RandomEqualize",
    "RandomErasing",
    "RandomGrayscale",
    "RandomHorizontalFlip",
    "RandomInvert",
    "RandomOrder",
    "RandomPerspective",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "Resize",
    "ResizeToBucket",
    "ResizeToPatches",
    "ScaleJitter",
    "ToDtype",
    "ToImage",
    "ToPureTensor",
    "ToTensor",
    "TrivialAugmentWide",
    "Views",
    "aspect_shapes",
]

for _name in __all__:
    _public(globals()[_name])
