"""Steps that crop, resize and flip."""

from collections.abc import Sequence
from typing import Literal

import torch

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms import _functional as F
from pyshard.transforms._functional import Picture
from pyshard.transforms._pillow import PASS_ORDER
from pyshard.transforms._program import Program
from pyshard.transforms._step import (
    Interpolation,
    InterpolationMode,
    Step,
    colour_for,
    fill_levels,
    height_and_width,
    interpolation_mode,
    number_range,
    probability,
    sides,
)

PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]


class Resize(Step):
    """Resize to (height, width) or, given one number, so that the short side has that length.

    `max_size` then caps the long side. `antialias` only bears on tensors.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        self.size = sides("size", size, (1, 2))
        self.interpolation = interpolation_mode(interpolation)
        if max_size is not None and len(self.size) == 2:
            raise ValueError("max_size needs size to be one number, the short side")
        self.max_size = checks.optional_integer("max_size", max_size, self.size[0] + 1, 2**31 - 1)
        self.antialias = antialias

    def __call__(self, image: Picture) -> Picture:
        height, width = height_and_width(self.size)
        if len(self.size) == 1:
            size = _core.short_side_size(_core.Size(*F.size_of(image)), height, self.max_size)
            height, width = size.height, size.width
        return F.resize(image, (height, width), self.interpolation, self.antialias)

    def _compile(self, program: Program) -> bool:
        how = _core.Interpolation[self.interpolation.value], PASS_ORDER
        if len(self.size) == 1:
            return program.add(_core.resize_short_side(self.size[0], self.max_size, *how))
        return program.add(_core.resize(_core.Size(*self.size), *how))


class CenterCrop(Step):
    """Cut out the centre, padding with black where the image is smaller."""

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = height_and_width(size)

    def __call__(self, image: Picture) -> Picture:
        down, across = (
            max(want - have, 0) for want, have in zip(self.size, F.size_of(image), strict=True)
        )
        padding = across // 2, down // 2, (across + 1) // 2, (down + 1) // 2
        image = F.pad(image, padding, [0], "constant")
        top, left = (
            round((have - want) / 2) for want, have in zip(self.size, F.size_of(image), strict=True)
        )
        return F.crop(image, top, left, *self.size)

    def _compile(self, program: Program) -> bool:
        return program.add(_core.center_crop(_core.Size(*self.size)))


class _Padding(Step):
    def __init__(
        self,
        padding: int | Sequence[int],
        fill: int | Sequence[int] = 0,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        self.padding = (sides("padding", padding, (1, 2, 4), least=0) * 4)[:4]
        self.fill = fill_levels(fill)
        self.padding_mode = checks.choice("padding_mode", padding_mode, _core.PadMode.__members__)

    def __call__(self, image: Picture) -> Picture:
        return F.pad(image, self.padding, self.fill, self.padding_mode)

    def _filling(self, program: Program) -> tuple[list[int], _core.PadMode]:
        return colour_for(self.fill, program.channels), _core.PadMode[self.padding_mode]


class Pad(_Padding):
    """Add a border: one number, (left and right, top and bottom) or (left, top, right, bottom)."""

    def _compile(self, program: Program) -> bool:
        return program.add(_core.padding(_core.Padding(*self.padding), *self._filling(program)))


class RandomCrop(_Padding):
    """Cut out a part of the given size, at a uniformly random place, after padding as Pad does."""

    def __init__(
        self,
        size: int | Sequence[int],
        padding: int | Sequence[int] | None = None,
        pad_if_needed: bool = False,
        fill: int | Sequence[int] = 0,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        self.size = height_and_width(size)
        super().__init__(padding or 0, fill, padding_mode)
        self.pad_if_needed = checks.flag("pad_if_needed", pad_if_needed)

    def __call__(self, image: Picture) -> Picture:
        image = super().__call__(image)
        if self.pad_if_needed:
            down, across = (
                max(want - have, 0) for want, have in zip(self.size, F.size_of(image), strict=True)
            )
            image = F.pad(image, (across, down) * 2, self.fill, self.padding_mode)
        room = [have - want for want, have in zip(self.size, F.size_of(image), strict=True)]
        if min(room) < 0:
            raise ValueError(
                f"RandomCrop needs {self.size} pixels and the image has {F.size_of(image)}; "
                "resize it first, or set pad_if_needed=True"
            )
        top, left = (int(torch.randint(most + 1, (), device="cpu")) for most in room)
        return F.crop(image, top, left, *self.size)

    def _compile(self, program: Program) -> bool:
        size, padding = _core.Size(*self.size), _core.Padding(*self.padding)
        step = _core.random_crop(size, padding, self.pad_if_needed, *self._filling(program))
        return program.add(step, on_tensors=not self.pad_if_needed and not any(self.padding))


class RandomResizedCrop(Step):
    """Cut out a part of random area (`scale`, as a share) and aspect (`ratio`), and resize it."""

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        self.size = height_and_width(size)
        self.scale = number_range("scale", scale, 0, 1e6)
        self.ratio = number_range("ratio", ratio, 1e-6, 1e6)
        self.interpolation = interpolation_mode(interpolation)
        self.antialias = antialias

    def __call__(self, image: Picture) -> Picture:
        size = _core.Size(*F.size_of(image))
        box = _core.draw_resized_crop(size, self.scale, self.ratio, F.draw_seed())
        return F.resize(F.crop(image, *box), self.size, self.interpolation, self.antialias)

    def _compile(self, program: Program) -> bool:
        how = _core.Interpolation[self.interpolation.value], PASS_ORDER
        size = _core.Size(*self.size)
        return program.add(_core.random_resized_crop(size, self.scale, self.ratio, *how))


class RandomHorizontalFlip(Step):
    """Mirror left and right with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(p)

    def __call__(self, image: Picture) -> Picture:
        return F.flip(image) if F.happens(self.p) else image

    def _compile(self, program: Program) -> bool:
        return program.add(_core.random_horizontal_flip(self.p), on_tensors=True)


class RandomVerticalFlip(Step):
    """Mirror top and bottom with probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(p)

    def __call__(self, image: Picture) -> Picture:
        return F.turn_over(image) if F.happens(self.p) else image

    def _compile(self, program: Program) -> bool:
        return program.add(_core.random_vertical_flip(self.p), on_tensors=True)
