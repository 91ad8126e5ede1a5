"""The steps of torchvision, v1 and v2."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from pyshard import _core
from pyshard.transforms import _augment, _colour, _containers, _convert, _geometry, _warps
from pyshard.transforms._adapters.rule import Rule, add_all, add_resize, require_arguments
from pyshard.transforms._program import NotNative, Program
from pyshard.transforms._step import Step

V1 = "torchvision.transforms.transforms"
V2 = "torchvision.transforms.v2"
COMPOSERS = f"{V1}.Compose", f"{V2}._container.Compose"


def _restate(ours: Callable[..., Step], step: Any, **changed: Any) -> Any:
    """Our step, with the attributes of `step` as its arguments."""
    names = inspect.signature(ours).parameters
    require_arguments(step, names)
    return ours(
        **{name: changed[name] if name in changed else getattr(step, name) for name in names}
    )


def _as(ours: Callable[..., Step]) -> Rule:
    return lambda step, program: _restate(ours, step)._compile(program)


def _auto_augment(step: Any, program: Program) -> None:
    ours = _restate(_augment.AutoAugment, step)
    ours.policies = step._policies if hasattr(step, "_policies") else step.policies
    add_all(program, ours)


def _to_pil(step: Any, program: Program) -> None:
    takes_it = program.dtype == torch.uint8 and (program.is_tensor or V2 in type(step).__module__)
    if not takes_it or step.mode is not None:
        raise NotNative("it is only native for a uint8 tensor, without a mode")
    program.require_unerased()
    program.is_tensor, program.wrap = False, None


def _v2_random_crop(step: Any, program: Program) -> None:
    # It pads once where ours pads twice.
    if step.padding and step.pad_if_needed and step.padding_mode in ("reflect", "symmetric"):
        raise NotNative("it has both padding and pad_if_needed with a mirror; use Pad for one")
    left, right, top, bottom = step.padding or (0, 0, 0, 0)
    add_all(program, _restate(_geometry.RandomCrop, step, padding=(left, top, right, bottom)))


def _v2_random_resize(step: Any, program: Program) -> None:
    require_arguments(step, "min_size max_size interpolation antialias")
    if program.is_tensor and not step.antialias:
        raise NotNative("it resizes a tensor without antialiasing; set antialias=True")
    sides = _geometry.RandomShortestSize(range(step.min_size, step.max_size)).min_size

    def resize(how: _core.Resizing) -> _core.Step:
        options = [[_core.resize_short_side(side, None, how)] for side in sides]
        return _core.choose(options, [], (1, 1), True)

    add_resize(step, program, resize)


def _v2_to_dtype(step: Any, program: Program) -> None:
    dtype = step.dtype
    if isinstance(dtype, dict):
        dtype = dtype[program.wrap if program.wrap in dtype or not program.wrap else "others"]
    add_all(program, _restate(_convert.ToDtype, step, dtype=dtype))


def _v2_to_image(step: Any, program: Program) -> None:
    program.is_tensor = True
    program.wrap = sys.modules["torchvision.tv_tensors"].Image


def _preset(step: Any, program: Program) -> None:
    require_arguments(step, "crop_size resize_size mean std interpolation antialias")
    add_all(
        program,
        _geometry.Resize(step.resize_size, step.interpolation, antialias=step.antialias),
        _geometry.CenterCrop(step.crop_size),
        _convert.ToImage(),
        _convert.ConvertImageDtype(),
        _convert.Normalize(step.mean, step.std),
    )


# The steps whose attributes are our arguments, by v2's module.
_ALIKE: dict[str, list[Callable[..., Step]]] = {
    "_augment": [_augment.RandomErasing],
    "_auto_augment": [_augment.AugMix, _augment.RandAugment, _augment.TrivialAugmentWide],
    "_color": [
        _colour.ColorJitter,
        _colour.Grayscale,
        _colour.RandomAdjustSharpness,
        _colour.RandomAutocontrast,
        _colour.RandomEqualize,
        _colour.RandomGrayscale,
        _colour.RandomInvert,
        _colour.RandomPosterize,
        _colour.RandomSolarize,
        _convert.RGB,
    ],
    "_container": [_containers.RandomApply, _containers.RandomChoice, _containers.RandomOrder],
    "_deprecated": [_convert.ToTensor],
    "_geometry": [
        _geometry.CenterCrop,
        _geometry.Pad,
        _geometry.RandomCrop,
        _geometry.RandomHorizontalFlip,
        _geometry.RandomResizedCrop,
        _geometry.RandomShortestSize,
        _geometry.RandomVerticalFlip,
        _geometry.Resize,
        _geometry.ScaleJitter,
        _warps.RandomAffine,
        _warps.RandomPerspective,
        _warps.RandomRotation,
    ],
    "_misc": [_colour.GaussianBlur, _convert.ConvertImageDtype, _convert.Normalize],
    "_type_conversion": [_convert.PILToTensor, _convert.ToPureTensor],
}
_V1_AUTOMATIC = "torchvision.transforms.autoaugment"

RULES: dict[str, Rule] = {
    **{
        f"{module}.{ours.__name__}": _as(ours)
        for name, steps in _ALIKE.items()
        for module in (_V1_AUTOMATIC if name == "_auto_augment" else V1, f"{V2}.{name}")
        for ours in steps
    },
    "torchvision.transforms._presets.ImageClassification": _preset,
    f"{_V1_AUTOMATIC}.AutoAugment": _auto_augment,
    f"{V1}.ToPILImage": _to_pil,
    f"{V2}._auto_augment.AutoAugment": _auto_augment,
    f"{V2}._geometry.RandomCrop": _v2_random_crop,
    f"{V2}._geometry.RandomResize": _v2_random_resize,
    f"{V2}._misc.Identity": lambda step, program: None,
    f"{V2}._misc.ToDtype": _v2_to_dtype,
    f"{V2}._type_conversion.ToImage": _v2_to_image,
    f"{V2}._type_conversion.ToPILImage": _to_pil,
    "torch.nn.modules.linear.Identity": lambda step, program: None,
}
