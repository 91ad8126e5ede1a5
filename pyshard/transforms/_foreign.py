"""The steps of torchvision, open_clip and timm, restated as ours.

They are told by their exact module and name, and those packages are never imported. Each rule takes
a step and a program, and returns whether it could add the step with exactly its meaning. Arguments
that our steps refuse send the step to Python.
"""

import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from pyshard import _core
from pyshard._pillow import PASS_ORDER
from pyshard.transforms import _augment, _colour, _containers, _convert, _geometry
from pyshard.transforms._step import Step, height_and_width, interpolation_mode

if TYPE_CHECKING:
    from pyshard.transforms._program import Program

Rule = Callable[[Any, "Program"], bool]

_V1 = "torchvision.transforms.transforms"
_V2 = "torchvision.transforms.v2"


def compile_step(step: Any, program: "Program") -> bool:
    """The program may be left half changed if this fails."""
    rule = _RULES.get(_name_of(step))
    try:
        return rule is not None and rule(step, program)
    except (AttributeError, TypeError, ValueError):
        return False


def steps_inside(step: Any) -> list[Any] | None:
    """The steps of a container that only runs them in turn."""
    name = _name_of(step)
    if name in (f"{_V1}.Compose", f"{_V2}._container.Compose"):
        return list(step.transforms)
    return list(step) if name == "torch.nn.modules.container.Sequential" else None


def _name_of(step: Any) -> str:
    own = getattr(step, "__dict__", {})
    if any(
        map(own.get, ("forward", "transform", "get_params", "_forward_hooks", "_forward_pre_hooks"))
    ):
        return ""  # This instance has been altered.
    named = step if inspect.isfunction(step) else type(step)
    return f"{named.__module__}.{named.__qualname__}"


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


def _all(program: "Program", *steps: Step) -> bool:
    return all(step._compile(program) for step in steps)


def _v2_random_crop(step: Any, program: "Program") -> bool:
    # It pads once where ours pads twice, which shows in a reflection.
    if step.padding and step.pad_if_needed and step.padding_mode in ("reflect", "symmetric"):
        return False
    left, right, top, bottom = step.padding or (0, 0, 0, 0)
    return _all(program, _restate(_geometry.RandomCrop, step, padding=(left, top, right, bottom)))


def _v2_random_erasing(step: Any, program: "Program") -> bool:
    value = "random" if step.value is None else step.value
    return _all(program, _restate(_augment.RandomErasing, step, value=value))


def _v2_to_image(step: Any, program: "Program") -> bool:
    program.is_tensor = True
    program.wrap = sys.modules["torchvision.tv_tensors"].Image
    return True


def _preset(step: Any, program: "Program") -> bool:
    return _all(
        program,
        _geometry.Resize(step.resize_size, step.interpolation),
        _geometry.CenterCrop(step.crop_size),
        _convert.ToTensor(),
        _convert.Normalize(step.mean, step.std),
    )


def _clip_convert_mode(step: Any, program: "Program") -> bool:
    conversions = {"RGB": _convert.RGB(), "L": _colour.Grayscale()}
    return program.is_tensor or (step.mode in conversions and _all(program, conversions[step.mode]))


def _clip_to_tensor(step: Any, program: "Program") -> bool:
    if not program.is_tensor:
        return _all(program, _convert.ToTensor())
    return program.dtype != torch.uint8 or _all(program, _convert.ToDtype(torch.float32, True))


def _resize_keep_ratio(step: Any, program: "Program") -> bool:
    if step.longest or step.random_scale_prob or step.random_aspect_prob:
        return False
    interpolation = _core.Interpolation[interpolation_mode(step.interpolation).value]
    frame = _core.Size(*height_and_width(step.size))
    return program.add(_core.resize_to_cover(frame, interpolation, PASS_ORDER))


def _timm_resized_crop(step: Any, program: "Program") -> bool:
    def with_filter(interpolation: Any) -> Step:
        return _geometry.RandomResizedCrop(step.size, step.scale, step.ratio, interpolation)

    if not isinstance(step.interpolation, (tuple, list)):
        return _all(program, with_filter(step.interpolation))
    first, second = (program.branch(with_filter(mode)) for mode in step.interpolation)
    return program.add(_core.either(0.5, first.steps, second.steps))


_RULES: dict[str, Rule] = {
    "torchvision.transforms._presets.ImageClassification": _preset,
    f"{_V1}.ConvertImageDtype": _as(_convert.ConvertImageDtype),
    f"{_V1}.RandomCrop": _as(_geometry.RandomCrop),
    f"{_V1}.RandomErasing": _as(_augment.RandomErasing),
    "torchvision.transforms.autoaugment.RandAugment": _as(_augment.RandAugment),
    "torchvision.transforms.autoaugment.TrivialAugmentWide": _as(_augment.TrivialAugmentWide),
    f"{_V2}._augment.RandomErasing": _v2_random_erasing,
    f"{_V2}._auto_augment.RandAugment": _as_v2(_augment.RandAugment),
    f"{_V2}._auto_augment.TrivialAugmentWide": _as_v2(_augment.TrivialAugmentWide),
    f"{_V2}._color.RGB": _as(_convert.RGB),
    f"{_V2}._geometry.RandomCrop": _v2_random_crop,
    f"{_V2}._misc.ConvertImageDtype": _as(_convert.ConvertImageDtype),
    f"{_V2}._misc.ToDtype": _as(_convert.ToDtype),
    f"{_V2}._type_conversion.ToImage": _v2_to_image,
    f"{_V2}._type_conversion.ToPureTensor": _as(_convert.ToPureTensor),
    "open_clip.transform._convert_to_rgb": lambda _, p: not p.is_tensor and _all(p, _convert.RGB()),
    "open_clip.transform.MaybeConvertMode": _clip_convert_mode,
    "open_clip.transform.MaybeToTensor": _clip_to_tensor,
    "open_clip.transform.ResizeKeepRatio": _resize_keep_ratio,
    "timm.data.transforms.MaybePILToTensor": lambda _, p: (
        p.is_tensor or _all(p, _convert.PILToTensor())
    ),
    "timm.data.transforms.MaybeToTensor": lambda _, p: p.is_tensor or _all(p, _convert.ToTensor()),
    "timm.data.transforms.ResizeKeepRatio": _resize_keep_ratio,
    "timm.data.transforms.RandomResizedCropAndInterpolation": _timm_resized_crop,
}

# The steps whose attributes are our arguments in both v1 and v2, by v2's module.
_ALIKE: dict[str, list[Callable[..., Step]]] = {
    "_color": [
        _colour.ColorJitter,
        _colour.Grayscale,
        _colour.RandomGrayscale,
        _colour.RandomSolarize,
    ],
    "_container": [_containers.RandomApply],
    "_deprecated": [_convert.ToTensor],
    "_geometry": [
        _geometry.CenterCrop,
        _geometry.Pad,
        _geometry.RandomHorizontalFlip,
        _geometry.RandomResizedCrop,
        _geometry.RandomVerticalFlip,
        _geometry.Resize,
    ],
    "_misc": [_colour.GaussianBlur, _convert.Normalize],
    "_type_conversion": [_convert.PILToTensor],
}
_RULES.update(
    (f"{module}.{ours.__name__}", _as(ours))
    for v2_module, steps in _ALIKE.items()
    for module in (_V1, f"{_V2}.{v2_module}")
    for ours in steps
)
