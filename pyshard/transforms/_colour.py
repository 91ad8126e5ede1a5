"""Steps that change tone, colour or sharpness."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms._operations import (
    MOST_BLUR_RADIUS,
    Amount,
    PixelStep,
    operation,
    plain_style,
    sometimes,
)
from pyshard.transforms._program import Program
from pyshard.transforms._step import LARGE, number, number_range, probability, sides


class Grayscale(PixelStep):
    """Convert to grey, in one channel or in three equal ones."""

    def __init__(self, num_output_channels: int = 1) -> None:
        self.num_output_channels = checks.choice("num_output_channels", num_output_channels, (1, 3))

    def _compile(self, program: Program) -> None:
        channels = self.num_output_channels
        if program.arithmetic == _core.Arithmetic.torch_v1:  # It never adds channels.
            channels = min(channels, program.channels)
        self._add(program, _core.grayscale(channels, program.arithmetic))
        program.channels = channels


class RandomGrayscale(PixelStep):
    """Convert to grey with probability `p`, keeping the number of channels."""

    def __init__(self, p: float = 0.1) -> None:
        self.p = probability(p)

    def _compile(self, program: Program) -> None:
        self._add(program, sometimes(self.p, _core.grayscale(program.channels, program.arithmetic)))


class ColorJitter(PixelStep):
    """Change brightness, contrast, saturation and hue by random amounts, in a random order.

    Each is a range (low, high), or a number x: a factor within 1 - x and 1 + x or, for hue, a shift
    of up to x turns either way.
    """

    def __init__(
        self,
        brightness: float | Sequence[float] | None = 0,
        contrast: float | Sequence[float] | None = 0,
        saturation: float | Sequence[float] | None = 0,
        hue: float | Sequence[float] | None = 0,
    ) -> None:
        self.brightness = _jitter("brightness", brightness, 1, 0, LARGE)
        self.contrast = _jitter("contrast", contrast, 1, 0, LARGE)
        self.saturation = _jitter("saturation", saturation, 1, 0, LARGE)
        self.hue = _jitter("hue", hue, 0, -0.5, 0.5)

    def _compile(self, program: Program) -> None:
        ranges = self.brightness, self.contrast, self.saturation, self.hue
        self._add(program, _core.color_jitter(ranges, program.arithmetic))


def _jitter(
    name: str, value: Any, neutral: float, least: float, most: float
) -> tuple[float, float] | None:
    if value is None:
        return None
    if isinstance(value, Real):
        value = max(neutral - float(value), least), neutral + float(value)
    ends = number_range(name, value, least, most)
    return None if ends == (neutral, neutral) else ends


class GaussianBlur(PixelStep):
    """Blur with a given `sigma`, or one from a range. `kernel_size` is (width, height)."""

    def __init__(
        self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)
    ) -> None:
        self.kernel_size = (sides("kernel_size", kernel_size, (1, 2)) * 2)[:2]
        if not all(side % 2 for side in self.kernel_size):
            raise ValueError(f"kernel_size must be odd, not {kernel_size!r}")
        ends = (sigma, sigma) if isinstance(sigma, Real) else sigma
        self.sigma = number_range("sigma", ends, 1e-9, LARGE)

    def _compile(self, program: Program) -> None:
        self._add(program, _core.gaussian_blur(_core.Size(*self.kernel_size[::-1]), self.sigma))


class PillowGaussianBlur(PixelStep):
    """With probability `p`, Pillow's ``GaussianBlur`` filter, as DINO and MoCo use it.

    `radius` is a number, or a range to draw it from.
    """

    def __init__(self, radius: float | Sequence[float] = (0.1, 2.0), p: float = 1.0) -> None:
        ends = (radius, radius) if isinstance(radius, Real) else radius
        self.radius = number_range("radius", ends, 0, MOST_BLUR_RADIUS)
        self.p = probability(p)

    def _compile(self, program: Program) -> None:
        radius = Amount([self.radius[1]], uniform_from=self.radius[0])
        blur = operation("blur", radius, plain_style(program.arithmetic))
        self._add(program, sometimes(self.p, blur))


class _Occasional(PixelStep):
    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(p)

    def _add_operation(self, program: Program, name: str, amount: float = 0) -> None:
        step = _core.fixed_operation(_core.Operation[name], amount, plain_style(program.arithmetic))
        self._add(program, sometimes(self.p, step))


class RandomSolarize(_Occasional):
    """With probability `p`, invert the levels from `threshold` (0 to 255) up."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self.threshold = number("threshold", threshold, -LARGE, LARGE)
        super().__init__(p)

    def _compile(self, program: Program) -> None:
        self._add_operation(program, "solarize", self.threshold)


class RandomInvert(_Occasional):
    """With probability `p`, invert all levels."""

    def _compile(self, program: Program) -> None:
        self._add_operation(program, "solarize", 0)


class RandomPosterize(_Occasional):
    """With probability `p`, keep only the highest `bits` of each level."""

    def __init__(self, bits: int, p: float = 0.5) -> None:
        self.bits = checks.integer("bits", bits, 0, 8)
        super().__init__(p)

    def _compile(self, program: Program) -> None:
        self._add_operation(program, "posterize", self.bits)


class RandomAdjustSharpness(_Occasional):
    """With probability `p`, sharpen by a factor: 0 blurs, 1 changes nothing, and 2 doubles."""

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        self.sharpness_factor = number("sharpness_factor", sharpness_factor, 0, LARGE)
        super().__init__(p)

    def _compile(self, program: Program) -> None:
        self._add_operation(program, "sharpness", self.sharpness_factor)


class RandomAutocontrast(_Occasional):
    """With probability `p`, stretch each channel to the whole range."""

    def _compile(self, program: Program) -> None:
        self._add_operation(program, "autocontrast")


class RandomEqualize(_Occasional):
    """With probability `p`, flatten each channel's histogram."""

    def _compile(self, program: Program) -> None:
        self._add_operation(program, "equalize")
