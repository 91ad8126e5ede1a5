"""What all steps share."""

import enum
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms._program import Program


class Step(ABC):
    @abstractmethod
    def __call__(self, image: Any) -> Any: ...

    @abstractmethod
    def _compile(self, program: Program) -> None:
        """Add this step to `program`, or raise NotNative if that would change its meaning."""

    def _validated(self) -> "Step":
        """A copy that has gone through the constructor, since attributes may have been edited."""
        names = _parameters(type(self))
        step = type(self)(**{name: getattr(self, name) for name in names})
        vars(step).update({name: v for name, v in vars(self).items() if name not in names})
        return step

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"


@functools.cache
def _parameters(kind: type) -> tuple[str, ...]:
    return tuple(inspect.signature(kind).parameters)


def as_list(steps: Iterable[Any]) -> list[Any]:
    """A list is kept rather than copied, as in torchvision, so that edits to it take effect."""
    return steps if isinstance(steps, list) else list(steps)


class Compose:
    """Steps that run one after another."""

    def __init__(self, transforms: Iterable[Callable[[Any], Any]]) -> None:
        self.transforms = as_list(transforms)

    def __call__(self, image: Any) -> Any:
        for step in self.transforms:
            image = step(image)
        return image

    def __repr__(self) -> str:
        return f"Compose({self.transforms!r})"


class InterpolationMode(enum.Enum):
    """The filters of a resize. Their names, Pillow's constants and torchvision's also work."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BOX = "box"
    BILINEAR = "bilinear"
    HAMMING = "hamming"
    BICUBIC = "bicubic"
    LANCZOS = "lanczos"


Interpolation = InterpolationMode | str | int
PILLOW_FILTERS = {
    "nearest": 0,
    "lanczos": 1,
    "bilinear": 2,
    "bicubic": 3,
    "box": 4,
    "hamming": 5,
    "nearest-exact": 0,  # On a PIL image, that is what nearest means.
}
LARGE = 1e6  # A bound on amounts, which keeps the arithmetic finite.


def interpolation_mode(value: Any) -> InterpolationMode:
    given = value.value if isinstance(value, enum.Enum) else value
    for name, number in PILLOW_FILTERS.items():
        if given in (name, number):
            return InterpolationMode(name)
    raise ValueError(f"interpolation must be one of {', '.join(PILLOW_FILTERS)}, not {value!r}")


def sides(name: str, value: Any, lengths: Sequence[int], least: int = 1) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in lengths:
        raise ValueError(f"{name} must be {' or '.join(map(str, lengths))} integers, not {value!r}")
    return [checks.integer(name, side, least, _core.IMAGE_SIDE_LIMIT) for side in values]


def height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    values = sides("size", size, (1, 2))
    return values[0], values[-1]


def fill_levels(fill: int | Sequence[int] | None) -> list[int]:
    given: list[Any] = list(fill) if isinstance(fill, Sequence) else [fill or 0]
    whole = [
        int(level) if isinstance(level, float) and level.is_integer() else level for level in given
    ]
    return [checks.integer("fill", level, 0, 255) for level in sides("fill", whole, (1, 3), 0)]


def colour_for(fill: list[int], channels: int) -> list[int]:
    if len(fill) > channels:
        raise ValueError(f"fill must be one level for a grey image, not {fill}")
    return (fill * 3)[:3]


def number_range(name: str, value: Any, least: float, most: float) -> tuple[float, float]:
    if not (
        isinstance(value, Sequence)
        and len(value) == 2
        and all(isinstance(end, Real) for end in value)
        and least <= value[0] <= value[1] <= most
    ):
        raise ValueError(f"{name} must be (low, high), within {least:g} to {most:g}, not {value!r}")
    return float(value[0]), float(value[1])


def number(name: str, value: Any, least: float, most: float) -> float:
    if not (isinstance(value, Real) and least <= float(value) <= most):
        raise ValueError(f"{name} must be between {least:g} and {most:g}, not {value!r}")
    return float(value)


def probability(value: Any) -> float:
    return number("p", value, 0, 1)
