"""Steps that change the tone, color or sharpness of an image."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms._images import MAX_BLUR_RADIUS
from pyshard.transforms._program import Program
from pyshard.transforms._step import (
    MAX_AMOUNT,
    Amount,
    NativeOnlyStep,
    color_style,
    integers,
    number,
    number_range,
    operation,
    probability,
    with_probability,
)


class Grayscale(NativeOnlyStep):
    """Convert the image to grayscale, with one channel or with three equal channels."""

    def __init__(self, num_output_channels: int = 1) -> None:
        self.num_output_channels = checks.choice("num_output_channels", num_output_channels, (1, 3))

    def _compile(self, program: Program) -> None:
        channels = self.num_output_channels
        if program.arithmetic == _core.Arithmetic.torch_v1:  # torchvision v1 adds no channels.
            channels = min(channels, program.channels)
        self._add(program, _core.grayscale(channels, program.arithmetic))
        program.channels = channels


class RandomGrayscale(NativeOnlyStep):
    """Convert the image to grayscale with probability `p`, keeping its number of channels."""

    def __init__(self, p: float = 0.1) -> None:
        self.p = probability(p)

    def _compile(self, program: Program) -> None:
        self._add(
            program, with_probability(self.p, _core.grayscale(program.channels, program.arithmetic))
        )


class ColorJitter(NativeOnlyStep):
    """Change the brightness, contrast, saturation and hue by random amounts, in a random order.

    Each argument is a range (low, high) or a number x. A number means a factor between 1 - x and
    1 + x. For `hue`, it means a shift between -x and x, as a fraction of the color wheel.
    """

    def __init__(
        self,
        brightness: float | Sequence[float] | None = 0,
        contrast: float | Sequence[float] | None = 0,
        saturation: float | Sequence[float] | None = 0,
        hue: float | Sequence[float] | None = 0,
    ) -> None:
        self.brightness = _jitter_range("brightness", brightness, 1, 0, MAX_AMOUNT)
        self.contrast = _jitter_range("contrast", contrast, 1, 0, MAX_AMOUNT)
        self.saturation = _jitter_range("saturation", saturation, 1, 0, MAX_AMOUNT)
        self.hue = _jitter_range("hue", hue, 0, -0.5, 0.5)

    def _compile(self, program: Program) -> None:
        ranges = self.brightness, self.contrast, self.saturation, self.hue
        self._add(program, _core.color_jitter(ranges, program.arithmetic))


class RandomPhotometricDistort(NativeOnlyStep):
    """Change the colors as SSD's training does, with ranges as for `ColorJitter`.

    Each of the four changes, and a random order of the channels, applies with probability `p`.
    """

    def __init__(
        self,
        brightness: Sequence[float] = (0.875, 1.125),
        contrast: Sequence[float] = (0.5, 1.5),
        saturation: Sequence[float] = (0.5, 1.5),
        hue: Sequence[float] = (-0.05, 0.05),
        p: float = 0.5,
    ) -> None:
        self.brightness = number_range("brightness", brightness, 0, MAX_AMOUNT)
        self.contrast = number_range("contrast", contrast, 0, MAX_AMOUNT)
        self.saturation = number_range("saturation", saturation, 0, MAX_AMOUNT)
        self.hue = number_range("hue", hue, -0.5, 0.5)
        self.p = probability(p)

    def _compile(self, program: Program) -> None:
        ranges = self.brightness, self.contrast, self.saturation, self.hue
        alone = ([each if i == n else None for i, each in enumerate(ranges)] for n in range(4))
        brightness, contrast, saturation, hue = (
            with_probability(self.p, _core.color_jitter(own, program.arithmetic)) for own in alone
        )
        self._add(program, brightness)
        orders = [contrast, saturation, hue], [saturation, hue, contrast]
        self._add(program, _core.either(0.5, *orders))
        self._add(program, with_probability(self.p, _core.random_channel_order()))


def _jitter_range(
    name: str, value: Any, neutral: float, minimum: float, maximum: float
) -> tuple[float, float] | None:
    if value is None:
        return None
    if isinstance(value, Real):
        value = max(neutral - float(value), minimum), neutral + float(value)
    ends = number_range(name, value, minimum, maximum)
    return None if ends == (neutral, neutral) else ends


class GaussianBlur(NativeOnlyStep):
    """Blur the image with a Gaussian kernel whose `kernel_size` is (width, height).

    `sigma` is the kernel's standard deviation, or a range (low, high) to draw it from.
    """

    def __init__(
        self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)
    ) -> None:
        self.kernel_size = (integers("kernel_size", kernel_size, (1, 2)) * 2)[:2]
        if not all(side % 2 for side in self.kernel_size):
            raise ValueError(f"kernel_size must be odd, not {kernel_size!r}")
        ends = (sigma, sigma) if isinstance(sigma, Real) else sigma
        self.sigma = number_range("sigma", ends, 1e-9, MAX_AMOUNT)

    def _compile(self, program: Program) -> None:
        self._add(program, _core.gaussian_blur(_core.Size(*self.kernel_size[::-1]), self.sigma))


class PillowGaussianBlur(NativeOnlyStep):
    """Apply Pillow's ``GaussianBlur`` filter with probability `p`, as DINO and MoCo do.

    `radius` is the blur radius, or a range (low, high) to draw it from.
    """

    def __init__(self, radius: float | Sequence[float] = (0.1, 2.0), p: float = 1.0) -> None:
        ends = (radius, radius) if isinstance(radius, Real) else radius
        self.radius = number_range("radius", ends, 0, MAX_BLUR_RADIUS)
        self.p = probability(p)

    def _compile(self, program: Program) -> None:
        radius = Amount([self.radius[1]], uniform_from=self.radius[0])
        blur = operation("blur", radius, color_style(program.arithmetic))
        self._add(program, with_probability(self.p, blur))


class _RandomOperation(NativeOnlyStep):
    def __init__(self, p: float = 0.5) -> None:
        self.p = probability(p)

    def _add_operation(self, program: Program, name: str, amount: float = 0) -> None:
        step = _core.fixed_operation(_core.Operation[name], amount, color_style(program.arithmetic))
        self._add(program, with_probability(self.p, step))


class RandomSolarize(_RandomOperation):
    """With probability `p`, invert all pixel values at or above `threshold`, from 0 to 255."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self.threshold = number("threshold", threshold, -MAX_AMOUNT, MAX_AMOUNT)
        super().__init__(p)

    def _compile(self, program: Program) -> None:
        self._add_operation(program, "solarize", self.threshold)


class RandomInvert(_RandomOperation):
    """Invert the colors of the image with probability `p`."""

    def _compile(self, program: Program) -> None:
        self._add_operation(program, "solarize", 0)


class RandomPosterize(_RandomOperation):
    """With probability `p`, keep only the `bits` most significant bits of each pixel value."""

    def __init__(self, bits: int, p: float = 0.5) -> None:
        self.bits = checks.integer("bits", bits, 0, 8)
        super().__init__(p)

    def _compile(self, program: Program) -> None:
        self._add_operation(program, "posterize", self.bits)


class RandomAdjustSharpness(_RandomOperation):
    """Adjust the sharpness of the image with probability `p`.

    A `sharpness_factor` of 0 blurs the image, 1 leaves it unchanged, and 2 doubles its sharpness.
    """

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        self.sharpness_factor = number("sharpness_factor", sharpness_factor, 0, MAX_AMOUNT)
        super().__init__(p)

    def _compile(self, program: Program) -> None:
        self._add_operation(program, "sharpness", self.sharpness_factor)


class RandomAutocontrast(_RandomOperation):
    """With probability `p`, stretch the values of each channel to the full range of 0 to 255."""

    def _compile(self, program: Program) -> None:
        self._add_operation(program, "autocontrast")


class RandomEqualize(_RandomOperation):
    """With probability `p`, equalize the histogram of each channel of the image."""

    def _compile(self, program: Program) -> None:
        self._add_operation(program, "equalize")
