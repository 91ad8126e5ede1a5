"""The base classes of transform steps, and the helpers that steps use to check and compile."""

import enum
import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms import _images
from pyshard.transforms._images import PILLOW_FILTERS, AnyImage, InterpolationMode
from pyshard.transforms._program import NotNative, Origin, Program, run_natively

Interpolation = InterpolationMode | str | int
MAX_AMOUNT = 1e6  # This bound on factors, angles and offsets keeps the arithmetic finite.


class Step(ABC):
    """An image transform step that can be called from Python, or translated to run in C++."""

    @abstractmethod
    def __call__(self, image: Any) -> Any: ...

    @abstractmethod
    def _compile(self, program: Program) -> None:
        """Add this step's C++ version to the compiled transform `program`.

        Raises NotNative if C++ would give a different result, so that the step runs in Python.
        """

    def _validated(self) -> "Step":
        """Return a copy of this step, passing any edited attributes through the constructor."""
        names = _parameter_names(type(self))
        step = type(self)(**{name: getattr(self, name) for name in names})
        vars(step).update({name: v for name, v in vars(self).items() if name not in names})
        return step

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"


@functools.cache
def _parameter_names(cls: type) -> tuple[str, ...]:
    return tuple(inspect.signature(cls).parameters)


class NativeOnlyStep(Step):
    """A transform step for 8-bit images that always runs in C++, even when called directly."""

    def __call__(self, image: AnyImage) -> AnyImage:
        if _images.kind_of(image) is None:
            raise self._input_error()
        result: AnyImage = run_natively(self._compile, image, draw_seed())
        return result

    def _add(self, program: Program, step: _core.Step) -> None:
        if program.dtype != torch.uint8 and program.origin is Origin.PYSHARD:
            raise self._input_error()  # Only another library's step can fall back to Python.
        program.add(step)

    def _input_error(self) -> TypeError:
        return TypeError(
            f"{type(self).__name__} accepts only an RGB or grayscale image, as a PIL image or a "
            "uint8 tensor. Put the step before ToTensor(), or use torchvision's version of it"
        )


class WarpingStep(NativeOnlyStep):
    """A step that may warp the image, and fills the uncovered area with a constant color."""

    def __init__(self, interpolation: Interpolation, fill: int | Sequence[int] | None) -> None:
        self.interpolation = interpolation_mode(interpolation)
        self.fill = None if fill is None else fill_values(fill)
        warp_style(_core.Arithmetic.pillow, self.interpolation, self.fill, 3)  # Checks the filter.

    def _style(self, program: Program) -> _core.Style:
        return warp_style(program.arithmetic, self.interpolation, self.fill, program.channels)


# Building native steps.


def add_steps(program: Program, *steps: Step) -> None:
    """Add the C++ versions of `steps` to the compiled transform `program`.

    Use this to implement one of the user's transform steps with one or more pyshard steps.
    """
    for step in steps:
        step._compile(program)


class Amount(NamedTuple):
    """How C++ picks an augmentation's random strength, such as the angle of a rotation.

    csrc/image/steps/steps.h describes the attributes.
    """

    levels: Sequence[float] = (0,)
    deviation: float = 0
    max_level: float = math.inf
    slope: float = 1
    relative_to_side: bool = False
    truncate: bool = False
    random_sign: bool = False
    base: float = 0
    limits: tuple[float, float] = (-MAX_AMOUNT, MAX_AMOUNT)
    uniform_from: float | None = None


def operation(name: str, amount: Amount, style: _core.Style) -> _core.Step:
    return _core.operation(_core.Operation[name], _core.Amount(*amount), style)


def color_style(arithmetic: _core.Arithmetic) -> _core.Style:
    """Return the C++ options for an augmentation that only changes colors."""
    return _core.Style(arithmetic, _core.Interpolation.nearest, None)


def warp_style(
    arithmetic: _core.Arithmetic, mode: InterpolationMode, fill: list[int] | None, channels: int
) -> _core.Style:
    """Return the C++ options for a rotation, shear, translation or perspective warp."""
    if arithmetic != _core.Arithmetic.pillow and mode.value not in ("nearest", "bilinear"):
        raise NotNative(
            f"tensors can be warped only with nearest or bilinear interpolation, not {mode.value}. "
            "Use one of those, or move the step before the conversion to a tensor"
        )
    name = mode.value.removesuffix("-exact")
    checks.choice("interpolation", name, ("nearest", "bilinear", "bicubic"))
    return _core.Style(arithmetic, _core.Interpolation[name], fill and fill_color(fill, channels))


def with_probability(p: float, step: _core.Step) -> _core.Step:
    return _core.either(p, [step], [])


def one_of(options: Sequence[Sequence[_core.Step]]) -> _core.Step:
    """Return a C++ step that runs one of several lists of steps, chosen uniformly at random."""
    return _core.choose(options, [], (1, 1), True)


# Random draws for steps that are called from Python. They use torch's global generator.


def draw_seed(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(2**63 - 1, (), device="cpu", generator=generator))


def draw_bool(p: float) -> bool:
    return bool(torch.rand((), dtype=torch.float32, device="cpu") < p)


# Argument checks. Each function returns the argument in a standard form.


def interpolation_mode(value: Any) -> InterpolationMode:
    given = value.value if isinstance(value, enum.Enum) else value
    for name, number in PILLOW_FILTERS.items():
        if given in (name, number):
            return InterpolationMode(name)
    raise ValueError(f"interpolation must be one of {', '.join(PILLOW_FILTERS)}, not {value!r}")


def integers(name: str, value: Any, counts: Sequence[int], minimum: int = 1) -> list[int]:
    """Return an integer or a sequence of integers as a list, whose length must be in `counts`."""
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in counts:
        raise ValueError(f"{name} must be {' or '.join(map(str, counts))} integers, not {value!r}")
    return [checks.integer(name, item, minimum, _core.IMAGE_SIDE_LIMIT) for item in values]


def height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    values = integers("size", size, (1, 2))
    return values[0], values[-1]


def fill_values(fill: int | Sequence[int] | None) -> list[int]:
    given: list[Any] = list(fill) if isinstance(fill, Sequence) else [fill or 0]
    values = [int(v) if isinstance(v, float) and v.is_integer() else v for v in given]
    return [checks.integer("fill", value, 0, 255) for value in integers("fill", values, (1, 3), 0)]


def fill_color(fill: list[int], channels: int) -> list[int]:
    if len(fill) > channels:
        raise ValueError(f"fill must be a single value for a grayscale image, not {fill}")
    return (fill * 3)[:3]


def number_range(name: str, value: Any, minimum: float, maximum: float) -> tuple[float, float]:
    if not (
        isinstance(value, Sequence)
        and len(value) == 2
        and all(isinstance(end, Real) for end in value)
        and minimum <= value[0] <= value[1] <= maximum
    ):
        raise ValueError(
            f"{name} must be (low, high) with {minimum:g} <= low <= high <= {maximum:g}, "
            f"not {value!r}"
        )
    return float(value[0]), float(value[1])


def number(name: str, value: Any, minimum: float, maximum: float) -> float:
    if not (isinstance(value, Real) and minimum <= float(value) <= maximum):
        raise ValueError(f"{name} must be between {minimum:g} and {maximum:g}, not {value!r}")
    return float(value)


def probability(value: Any) -> float:
    return number("p", value, 0, 1)
