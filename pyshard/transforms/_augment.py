"""Automatic augmentation, and erasing."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms._colour import PixelStep
from pyshard.transforms._functional import draw_seed, happens, size_of
from pyshard.transforms._program import Program
from pyshard.transforms._step import (
    Interpolation,
    InterpolationMode,
    Step,
    colour_for,
    fill_levels,
    interpolation_mode,
    number_range,
    probability,
)


class _AutoAugment(PixelStep):
    # The strongest shear, shift in pixels, shift as a share of the side, turn and enhancement.
    _MOST: tuple[float, float, float, float, float]
    _BITS_LOST: int

    def __init__(
        self, bins: int, interpolation: Interpolation, fill: int | Sequence[int] | None
    ) -> None:
        self.num_magnitude_bins = checks.integer("num_magnitude_bins", bins, 2, 10_000)
        self.interpolation = interpolation_mode(interpolation)
        checks.choice("interpolation", self.interpolation.value, ("nearest", "bilinear"))
        self.fill = fill_levels(fill)

    def _add_bins(self, program: Program, count: int, chosen: slice, as_v2: bool) -> bool:
        """The bins are computed as torchvision computes them, whose rounding shows in pixels."""
        bins = self.num_magnitude_bins
        spaced = functools.partial(torch.linspace, steps=bins, dtype=torch.float32, device="cpu")
        columns = [spaced(0, most).tolist() for most in self._MOST]
        columns[2] = np.linspace(0, self._MOST[2], bins).tolist()
        bits = (
            8
            - (
                torch.arange(bins, dtype=torch.float32, device="cpu")
                / ((bins - 1) / self._BITS_LOST)
            )
            .round()
            .int()
        )
        thresholds = spaced(1, 0).double() * 255 if as_v2 else spaced(255, 0)
        rows = zip(*columns, bits.tolist(), thresholds.tolist(), strict=True)
        magnitudes = [_core.Magnitudes(*row) for row in rows][chosen]
        bilinear = self.interpolation is InterpolationMode.BILINEAR
        fill = colour_for(self.fill, program.channels)
        return self._add(program, _core.auto_augment(count, magnitudes, bilinear, fill))


class RandAugment(_AutoAugment):
    """`num_ops` random operations out of torchvision's fourteen, all of one `magnitude`."""

    _MOST = (0.3, 0, 150 / 331, 30, 0.9)
    _BITS_LOST = 4

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)
        self.num_ops = checks.integer("num_ops", num_ops, 0, 10_000)
        self.magnitude = checks.integer("magnitude", magnitude, 0, self.num_magnitude_bins - 1)

    def _compile(self, program: Program, as_v2: bool = False) -> bool:
        return self._add_bins(
            program, self.num_ops, slice(self.magnitude, self.magnitude + 1), as_v2
        )


class TrivialAugmentWide(_AutoAugment):
    """One random operation out of torchvision's fourteen, of a random magnitude."""

    _MOST = (0.99, 32, 0, 135, 0.99)
    _BITS_LOST = 6

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def _compile(self, program: Program, as_v2: bool = False) -> bool:
        return self._add_bins(program, 1, slice(None), as_v2)


class RandomErasing(Step):
    """With probability `p`, overwrite a random rectangle of a tensor.

    `scale` is its share of the area, and `ratio` its height over its width. `value` is a number,
    one for each channel, or "random" for standard normal noise.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | str = 0,
        inplace: bool = False,
    ) -> None:
        self.p = probability(p)
        self.scale = number_range("scale", scale, 0, 1)
        self.ratio = number_range("ratio", ratio, 1e-6, 1e6)
        self.value: list[float] | None = None
        if isinstance(value, str):
            checks.choice("value", value, ("random",))
        else:
            self.value = np.ravel(np.asarray(value, float)).tolist()
        self.inplace = inplace

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        self._check(torch.is_tensor(image) and image.shape[-3])
        if not happens(self.p):
            return image
        size = _core.Size(*size_of(image))
        top, left, height, width = _core.draw_erased(size, self.scale, self.ratio, draw_seed())
        image = image if self.inplace else image.clone()
        image[..., top : top + height, left : left + width] = (
            torch.randn(image.shape[-3], height, width, dtype=torch.float32)
            if self.value is None
            else torch.tensor(self.value, dtype=torch.float32).view(-1, 1, 1)
        )
        return image

    def _compile(self, program: Program) -> bool:
        self._check(program.is_tensor and program.channels)
        values = self.value and (self.value * 3)[:3]
        if program.dtype == torch.uint8 and not (values and all(0 <= v <= 255 for v in values)):
            return False
        if values and not all(map(math.isfinite, values)):
            return False
        erase = _core.random_erasing(self.scale, self.ratio, values)
        program.steps = [*program.steps, _core.either(self.p, [erase], [])]
        program.erased = True
        return True

    def _check(self, channels: int) -> None:
        if not channels:
            raise TypeError("RandomErasing needs a tensor; put it after ToTensor()")
        if self.value is not None and len(self.value) not in (1, channels):
            raise ValueError(f"value must be one number or {channels}, not {self.value}")
