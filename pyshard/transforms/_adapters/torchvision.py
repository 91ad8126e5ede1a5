"""The steps of torchvision, v1 and v2."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from pyshard.transforms._adapters.rule import Rule, add_all
from pyshard.transforms._augment import RandAugment, RandomErasing, TrivialAugmentWide
from pyshard.transforms._colour import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    RandomGrayscale,
    RandomSolarize,
)
from pyshard.transforms._containers import RandomApply
from pyshard.transforms._convert import (
    RGB,
    ConvertImageDtype,
    Normalize,
    PILToTensor,
    ToDtype,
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
from pyshard.transforms._program import Program
from pyshard.transforms._step import Step

_V1 = "torchvision.transforms.transforms"
_V2 = "torchvision.transforms.v2"
COMPOSERS = f"{_V1}.Compose", f"{_V2}._container.Compose"


def _restate(ours: Callable[..., Step], step: Any, **changed: Any) -> Any:
    """Our step, with the attributes of `step` as its arguments."""
    names = inspect.signature(ours).parameters
    return ours(
        **{name: changed[name] if name in changed else getattr(step, name) for name in names}
    )


def _as(ours: Callable[..., Step]) -> Rule:
    return lambda step, program: bool(_restate(ours, step)._compile(program))


def _as_v2(ours: Callable[..., Step]) -> Rule:
    return lambda step, program: bool(_restate(ours, step)._compile(program, as_v2=True))


def _v2_random_crop(step: Any, program: Program) -> bool:
    # It pads once where ours pads twice, which shows in a reflection.
    if step.padding and step.pad_if_needed and step.padding_mode in ("reflect", "symmetric"):
        return False
    left, right, top, bottom = step.padding or (0, 0, 0, 0)
    return add_all(program, _restate(RandomCrop, step, padding=(left, top, right, bottom)))


def _v2_random_erasing(step: Any, program: Program) -> bool:
    value = "random" if step.value is None else step.value
    return add_all(program, _restate(RandomErasing, step, value=value))


def _v2_to_image(step: Any, program: Program) -> bool:
    program.is_tensor = True
    program.wrap = sys.modules["torchvision.tv_tensors"].Image
    return True


def _preset(step: Any, program: Program) -> bool:
    return add_all(
        program,
        Resize(step.resize_size, step.interpolation),
        CenterCrop(step.crop_size),
        ToTensor(),
        Normalize(step.mean, step.std),
    )


RULES: dict[str, Rule] = {
    "torchvision.transforms._presets.ImageClassification": _preset,
    f"{_V1}.ConvertImageDtype": _as(ConvertImageDtype),
    f"{_V1}.RandomCrop": _as(RandomCrop),
    f"{_V1}.RandomErasing": _as(RandomErasing),
    "torchvision.transforms.autoaugment.RandAugment": _as(RandAugment),
    "torchvision.transforms.autoaugment.TrivialAugmentWide": _as(TrivialAugmentWide),
    f"{_V2}._augment.RandomErasing": _v2_random_erasing,
    f"{_V2}._auto_augment.RandAugment": _as_v2(RandAugment),
    f"{_V2}._auto_augment.TrivialAugmentWide": _as_v2(TrivialAugmentWide),
    f"{_V2}._color.RGB": _as(RGB),
    f"{_V2}._geometry.RandomCrop": _v2_random_crop,
    f"{_V2}._misc.ConvertImageDtype": _as(ConvertImageDtype),
    f"{_V2}._misc.ToDtype": _as(ToDtype),
    f"{_V2}._type_conversion.ToImage": _v2_to_image,
    f"{_V2}._type_conversion.ToPureTensor": _as(ToPureTensor),
}

# The steps whose attributes are our arguments in both v1 and v2, by v2's module.
_ALIKE: dict[str, list[Callable[..., Step]]] = {
    "_color": [ColorJitter, Grayscale, RandomGrayscale, RandomSolarize],
    "_container": [RandomApply],
    "_deprecated": [ToTensor],
    "_geometry": [
        CenterCrop,
        Pad,
        RandomHorizontalFlip,
        RandomResizedCrop,
        RandomVerticalFlip,
        Resize,
    ],
    "_misc": [GaussianBlur, Normalize],
    "_type_conversion": [PILToTensor],
}
RULES.update(
    (f"{module}.{ours.__name__}", _as(ours))
    for v2_module, steps in _ALIKE.items()
    for module in (_V1, f"{_V2}.{v2_module}")
    for ours in steps
)
