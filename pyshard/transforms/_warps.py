"""Rotations, affine maps and perspectives."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms._operations import WarpingStep, sometimes
from pyshard.transforms._program import Program
from pyshard.transforms._step import (
    LARGE,
    Interpolation,
    InterpolationMode,
    number,
    number_range,
    probability,
)


class RandomRotation(WarpingStep):
    """Turn anticlockwise by an angle from (low, high), or of up to `degrees` either way.

    `expand` makes room for the corners. `center` is (x, y), by default the middle.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: Interpolation = InterpolationMode.NEAREST,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: int | Sequence[int] | None = 0,
    ) -> None:
        self.degrees = _angles("degrees", degrees, LARGE)
        self.expand = checks.flag("expand", expand)
        self.center = _pair("center", center, -LARGE, LARGE)
        super().__init__(interpolation, fill)

    def _compile(self, program: Program) -> None:
        style = self._style(program)
        self._add(program, _core.random_rotation(self.degrees, self.expand, self.center, style))


class RandomAffine(WarpingStep):
    """Turn clockwise, shift, scale and shear by random amounts.

    `translate` is the largest shift, as shares of the width and the height. `shear` is in degrees,
    like `degrees`, along x; four numbers are a range along x and one along y.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: int | Sequence[int] | None = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        self.degrees = _angles("degrees", degrees, LARGE)
        self.translate = _pair("translate", translate, 0, 1)
        self.scale = None if scale is None else number_range("scale", scale, 1 / LARGE, LARGE)
        is_both = isinstance(shear, Sequence) and len(shear) == 4
        along: Any = (shear[:2], shear[2:]) if is_both else (shear or 0, 0)  # type: ignore[index]
        self.shear = (*_angles("shear", along[0], 180), *_angles("shear", along[1], 180))
        self.center = _pair("center", center, -LARGE, LARGE)
        super().__init__(interpolation, fill)

    def _compile(self, program: Program) -> None:
        amounts = self.degrees, self.translate or (0, 0), self.scale or (1, 1)
        shear = self.shear[:2], self.shear[2:]
        self._add(program, _core.random_affine(*amounts, shear, self.center, self._style(program)))


class RandomPerspective(WarpingStep):
    """With probability `p`, pull each corner in by up to `distortion_scale` of half the sides."""

    def __init__(
        self,
        distortion_scale: float = 0.5,
        p: float = 0.5,
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        fill: int | Sequence[int] | None = 0,
    ) -> None:
        self.distortion_scale = number("distortion_scale", distortion_scale, 0, 1)
        self.p = probability(p)
        super().__init__(interpolation, fill)

    def _compile(self, program: Program) -> None:
        warp = _core.random_perspective(self.distortion_scale, self._style(program))
        self._add(program, sometimes(self.p, warp))


def _angles(name: str, value: Any, most: float) -> tuple[float, float]:
    if isinstance(value, Real):
        value = -number(name, value, 0, most), value
    return number_range(name, value, -most, most)


def _pair(name: str, value: Any, least: float, most: float) -> tuple[float, float] | None:
    if value is None:
        return None
    if not isinstance(value, Sequence) or len(value) != 2:
        raise ValueError(f"{name} must be two numbers, along x and y, not {value!r}")
    return number(name, value[0], least, most), number(name, value[1], least, most)
