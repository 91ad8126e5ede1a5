"""Translates the transforms of torchvision v1 and v2 to pyshard's equivalent C++ steps."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

from pyshard import _core
from pyshard.transforms import _augment, _color, _containers, _convert, _geometry
from pyshard.transforms._images import torchvision_image_class
from pyshard.transforms._program import NotNative, Program
from pyshard.transforms._step import Step, add_steps, interpolation_mode, one_of

# A rule adds another library's step to a program with exactly the same effect, or raises NotNative.
# The step also runs in Python if the rule fails to read it, or if pyshard rejects its arguments.
Rule = Callable[[Any, Program], object]

V1 = "torchvision.transforms.transforms"
V2 = "torchvision.transforms.v2"
COMPOSE_CLASSES = f"{V1}.Compose", f"{V2}._container.Compose"


def require_arguments(step: Any, known: str | Iterable[str]) -> None:
    """Raise NotNative, so that a transform runs in Python, if its class has unknown arguments.

    An argument outside `known` may change the transform's effect in a way that C++ would miss.
    """
    names = known.split() if isinstance(known, str) else known
    if new := set(inspect.signature(type(step)).parameters).difference(names):
        raise NotNative(
            f"the installed version of the step takes the argument {min(new)}=, which pyshard does "
            "not support"
        )


def for_interpolation(modes: Any, build: Callable[[Any], _core.Step]) -> _core.Step:
    """Return the C++ step `build(mode)` for an interpolation mode.

    For a list of modes, return a step that picks one of them at random for each image.
    """
    if not isinstance(modes, (tuple, list)):
        return build(interpolation_mode(modes))
    options = [[build(interpolation_mode(mode))] for mode in modes]
    return _core.either(0.5, *options) if len(options) == 2 else one_of(options)


def add_resize(step: Any, program: Program, build: Callable[[_core.Resizing], _core.Step]) -> None:
    """Add a C++ resize to the compiled transform `program`, with `step.interpolation`.

    `build` creates the resize from its options.
    """

    def resize(mode: Any) -> _core.Step:
        return build(_geometry.resize_options(program, mode, True))

    program.move(for_interpolation(step.interpolation, resize))


def _equivalent(cls: Callable[..., Step], step: Any, **overrides: Any) -> Any:
    """Create a pyshard step whose arguments are the attributes of a torchvision step."""
    names = inspect.signature(cls).parameters
    require_arguments(step, names)
    attributes = {name: getattr(step, name) for name in names if name not in overrides}
    return cls(**attributes, **overrides)


def _rule_for(cls: Callable[..., Step]) -> Rule:
    return lambda step, program: add_steps(program, _equivalent(cls, step))


def _auto_augment(step: Any, program: Program) -> None:
    native = _equivalent(_augment.AutoAugment, step)
    native.policies = step._policies if hasattr(step, "_policies") else step.policies
    add_steps(program, native)


def _to_pil(step: Any, program: Program) -> None:
    is_valid = program.dtype == torch.uint8 and (program.is_tensor or V2 in type(step).__module__)
    if not is_valid or step.mode is not None:
        raise NotNative(
            "the native ToPILImage converts only uint8 tensors, and does not support mode="
        )
    program.require_unerased()
    program.is_tensor, program.tensor_subclass = False, None


def _v2_random_crop(step: Any, program: Program) -> None:
    # torchvision v2 pads once where pyshard pads twice, which changes a mirrored border.
    if step.padding and step.pad_if_needed and step.padding_mode in ("reflect", "symmetric"):
        raise NotNative(
            "the step combines padding and pad_if_needed with a mirroring padding_mode. Replace "
            "padding= with a separate Pad step"
        )
    left, right, top, bottom = step.padding or (0, 0, 0, 0)
    add_steps(program, _equivalent(_geometry.RandomCrop, step, padding=(left, top, right, bottom)))


def _v2_random_resize(step: Any, program: Program) -> None:
    require_arguments(step, "min_size max_size interpolation antialias")
    if program.is_tensor:
        _geometry.require_antialias(step.antialias)
    sides = _geometry.RandomShortestSize(range(step.min_size, step.max_size)).min_size

    def resize(options: _core.Resizing) -> _core.Step:
        return one_of([[_core.resize_short_side(side, None, options)] for side in sides])

    add_resize(step, program, resize)


def _v2_to_dtype(step: Any, program: Program) -> None:
    dtype = step.dtype
    if isinstance(dtype, dict):
        subclass = program.tensor_subclass
        dtype = dtype[subclass if subclass in dtype or not subclass else "others"]
    add_steps(program, _equivalent(_convert.ToDtype, step, dtype=dtype))


def _v2_to_image(step: Any, program: Program) -> None:
    program.is_tensor, program.tensor_subclass = True, torchvision_image_class()


def _preset(step: Any, program: Program) -> None:
    require_arguments(step, "crop_size resize_size mean std interpolation antialias")
    add_steps(
        program,
        _geometry.Resize(step.resize_size, step.interpolation, antialias=step.antialias),
        _geometry.CenterCrop(step.crop_size),
        _convert.ToImage(),
        _convert.ConvertImageDtype(),
        _convert.Normalize(step.mean, step.std),
    )


# The pyshard steps that take the same arguments as torchvision's, by the v2 module that has them.
_EQUIVALENTS: dict[str, list[Callable[..., Step]]] = {
    "_augment": [_augment.RandomErasing],
    "_auto_augment": [_augment.AugMix, _augment.RandAugment, _augment.TrivialAugmentWide],
    "_color": [
        _color.ColorJitter,
        _color.Grayscale,
        _color.RandomAdjustSharpness,
        _color.RandomAutocontrast,
        _color.RandomEqualize,
        _color.RandomGrayscale,
        _color.RandomInvert,
        _color.RandomPhotometricDistort,
        _color.RandomPosterize,
        _color.RandomSolarize,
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
        _geometry.RandomZoomOut,
        _geometry.Resize,
        _geometry.ScaleJitter,
        _geometry.RandomAffine,
        _geometry.RandomPerspective,
        _geometry.RandomRotation,
    ],
    "_misc": [_color.GaussianBlur, _convert.ConvertImageDtype, _convert.Normalize],
    "_type_conversion": [_convert.PILToTensor, _convert.ToPureTensor],
}
_V1_AUTO_AUGMENT = "torchvision.transforms.autoaugment"

RULES: dict[str, Rule] = {
    **{
        f"{module}.{cls.__name__}": _rule_for(cls)
        for name, classes in _EQUIVALENTS.items()
        for module in (_V1_AUTO_AUGMENT if name == "_auto_augment" else V1, f"{V2}.{name}")
        for cls in classes
    },
    "torchvision.transforms._presets.ImageClassification": _preset,
    f"{_V1_AUTO_AUGMENT}.AutoAugment": _auto_augment,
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
