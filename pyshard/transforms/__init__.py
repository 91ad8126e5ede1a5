"""Image transform steps with the same names and arguments as torchvision's.

In an ``Image`` field, these steps run in C++. They can also be called directly on a PIL image or a
tensor, in which case they draw random numbers from torch's global generator.
"""

from pyshard._base import released as _released
from pyshard.transforms._augment import (
    AugMix,
    AutoAugment,
    AutoAugmentPolicy,
    RandAugment,
    RandomErasing,
    TrivialAugmentWide,
)
from pyshard.transforms._color import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    PillowGaussianBlur,
    RandomAdjustSharpness,
    RandomAutocontrast,
    RandomEqualize,
    RandomGrayscale,
    RandomInvert,
    RandomPhotometricDistort,
    RandomPosterize,
    RandomSolarize,
)
from pyshard.transforms._compose import Compose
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
    RandomAffine,
    RandomCrop,
    RandomHorizontalFlip,
    RandomPerspective,
    RandomResizedCrop,
    RandomRotation,
    RandomShortestSize,
    RandomVerticalFlip,
    RandomZoomOut,
    Resize,
    ResizeToBucket,
    ResizeToPatches,
    ScaleJitter,
    aspect_shapes,
)
from pyshard.transforms._images import InterpolationMode
from pyshard.transforms._processor import Processor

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
    "RandomPhotometricDistort",
    "RandomPosterize",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShortestSize",
    "RandomSolarize",
    "RandomVerticalFlip",
    "RandomZoomOut",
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
    _released.public(globals()[_name])
_released.keep_old_paths(__name__)
