"""The native operations on 8-bit pixels, and the steps that exist only as those."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import PIL.Image
import torch

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms import _functional as F
from pyshard.transforms import _pillow
from pyshard.transforms._program import Dialect, Kind, NotNative, Program
from pyshard.transforms._step import (
    LARGE,
    Interpolation,
    InterpolationMode,
    Step,
    colour_for,
    fill_levels,
    interpolation_mode,
)

MOST_BLUR_RADIUS = 1000


class Amount(NamedTuple):
    """How an operation's number is drawn. csrc/image/steps/steps.h explains the members."""

    levels: Sequence[float] = (0,)
    deviation: float = 0
    most_level: float = math.inf
    slope: float = 1
    by_side: bool = False
    whole: bool = False
    either_sign: bool = False
    base: float = 0
    limits: tuple[float, float] = (-LARGE, LARGE)
    uniform_from: float | None = None


def operation(name: str, amount: Amount, style: _core.Style) -> _core.Step:
    return _core.operation(_core.Operation[name], _core.Amount(*amount), style)


def plain_style(arithmetic: _core.Arithmetic) -> _core.Style:
    """For all operations but the warps."""
    return _core.Style(arithmetic, _core.Interpolation.nearest, None)


def warp_style(
    arithmetic: _core.Arithmetic, mode: InterpolationMode, fill: list[int] | None, channels: int
) -> _core.Style:
    if arithmetic != _core.Arithmetic.pillow and mode.value not in ("nearest", "bilinear"):
        raise NotNative("tensors are only warped with the nearest or the bilinear filter")
    name = mode.value.removesuffix("-exact")
    checks.choice("interpolation", name, ("nearest", "bilinear", "bicubic"))
    return _core.Style(arithmetic, _core.Interpolation[name], fill and colour_for(fill, channels))


def sometimes(p: float, step: _core.Step) -> _core.Step:
    return _core.either(p, [step], [])


def run_alone(add: Any, pixels: Any, seed: int) -> torch.Tensor:
    """Give `add` a program for a PIL image, and run that on `pixels`."""
    program = Program(None, Kind(min(pixels.shape[2], 3)), True, lambda program, _: add(program))
    values, _ = program.pipeline().run_on_pixels(pixels, 1, seed, ())
    tensor: torch.Tensor = program.images(values)[0]
    return tensor


class PixelStep(Step):
    """A step that exists only natively, for 8-bit pixels. Calling it runs that code."""

    def __call__(self, image: F.Picture) -> F.Picture:
        if F.kind_of(image) is None:
            raise self._wrong_input()
        tensor = run_alone(self._compile, F.pixels_of(image), F.draw_seed())
        if isinstance(image, PIL.Image.Image):
            return _pillow.from_pixels(tensor.permute(1, 2, 0).numpy(), image.info)
        return tensor.contiguous()

    def _add(self, program: Program, step: _core.Step) -> None:
        if program.dtype != torch.uint8 and program.dialect is Dialect.OURS:
            raise self._wrong_input()
        program.add(step)

    def _wrong_input(self) -> TypeError:
        return TypeError(
            f"{type(self).__name__} needs an RGB or grey PIL image or uint8 tensor; "
            "put it before ToTensor(), or use torchvision's"
        )


class WarpingStep(PixelStep):
    """One that may move pixels, and fills what they leave."""

    def __init__(self, interpolation: Interpolation, fill: int | Sequence[int] | None) -> None:
        self.interpolation = interpolation_mode(interpolation)
        self.fill = None if fill is None else fill_levels(fill)
        warp_style(_core.Arithmetic.pillow, self.interpolation, self.fill, 3)

    def _style(self, program: Program) -> _core.Style:
        return warp_style(program.arithmetic, self.interpolation, self.fill, program.channels)
