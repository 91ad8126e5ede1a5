"""What the adapters share."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from pyshard import _core
from pyshard.transforms._geometry import resizing
from pyshard.transforms._program import NotNative, Program
from pyshard.transforms._step import (
    Step,
    colour_for,
    fill_levels,
    height_and_width,
    interpolation_mode,
    number,
    number_range,
    probability,
)

Rule = Callable[[Any, Program], object]

_ALTERATIONS = (
    *("forward", "transform", "get_params", "make_params", "_forward_hooks", "_forward_pre_hooks"),
    *("_augmentation_space", "_AUGMENTATION_SPACE", "_PARTIAL_AUGMENTATION_SPACE"),
)


def name_of(step: Any) -> str:
    """Empty for an instance that has been altered."""
    if any(map(getattr(step, "__dict__", {}).get, _ALTERATIONS)):
        return ""
    named = step if inspect.isfunction(step) else type(step)
    return f"{named.__module__}.{named.__qualname__}"


def require_arguments(step: Any, known: str | Iterable[str]) -> None:
    """A new argument means a version that can do something new."""
    names = known.split() if isinstance(known, str) else known
    if new := set(inspect.signature(type(step)).parameters).difference(names):
        raise NotNative(f"pyshard does not know the version of it that takes {min(new)}=")


def add_all(program: Program, *steps: Step) -> None:
    for step in steps:
        step._compile(program)


def any_of(choices: Any, make: Callable[[Any], list[_core.Step]]) -> list[_core.Step]:
    """The steps for one choice, or for a random one if there is a sequence of them."""
    if not isinstance(choices, (tuple, list)):
        return make(choices)
    options = list(map(make, choices))
    if len(options) == 2:
        return [_core.either(0.5, *options)]
    return [_core.choose(options, [], (1, 1), True)]


def add_resize(step: Any, program: Program, make: Callable[[_core.Resizing], _core.Step]) -> None:
    """timm's steps may draw their filter."""

    def with_filter(mode: Any) -> list[_core.Step]:
        return [make(resizing(program, interpolation_mode(mode), True))]

    program.add(*any_of(step.interpolation, with_filter))


def resize_keep_ratio(log_uniform_aspect: bool, step: Any, program: Program) -> None:
    require_arguments(
        step,
        "size longest interpolation random_scale_prob random_scale_range random_scale_area "
        "random_aspect_prob random_aspect_range",
    )

    def jitter(name: str, of_area: bool) -> _core.Jitter:
        ends = number_range(f"{name}_range", getattr(step, f"{name}_range"), 1e-3, 1e3)
        return _core.Jitter(probability(getattr(step, f"{name}_prob")), ends, of_area)

    frame, longest = _core.Size(*height_and_width(step.size)), number("longest", step.longest, 0, 1)
    scale = jitter("random_scale", bool(getattr(step, "random_scale_area", False)))
    aspect = jitter("random_aspect", log_uniform_aspect)
    add_resize(
        step, program, lambda how: _core.resize_keep_ratio(frame, longest, scale, aspect, how)
    )


def crop_or_pad(placement: _core.Placement, step: Any, program: Program) -> None:
    require_arguments(step, "size fill padding_mode")
    fill = colour_for(fill_levels(step.fill), program.channels)
    mode = _core.PadMode[getattr(step, "padding_mode", "constant")]
    program.add(_core.crop_or_pad(_core.Size(*height_and_width(step.size)), placement, fill, mode))
