"""Steps that change tone, colour or sharpness."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import PIL.Image
import torch

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms import _pillow
from pyshard.transforms._functional import Picture, draw_seed
from pyshard.transforms._program import Program
from pyshard.transforms._step import Step, number_range, probability, sides

_LARGE = 1e6


class PixelStep(Step):
    """A step that exists only natively, for 8-bit pixels. Calling it runs that code."""

    def __call__(self, image: Picture) -> Picture:
        pixels = self._pixels_of(image)
        options = _core.DecodeOptions(pixels.shape[2], False, None, 0.0, 2**62)
        program = Program(self, pixels.shape[2], True, lambda program, _: self._compile(program))
        pipeline = program.pipeline(options, 0)
        ((flat, height, width),), _ = pipeline.run_on_pixels(pixels, 1, draw_seed(), ())
        pixels = flat.reshape(height, width, -1)
        if isinstance(image, PIL.Image.Image):
            return _pillow.from_pixels(pixels)
        return torch.from_numpy(pixels).permute(2, 0, 1).contiguous()

    def _add(self, program: Program, step: _core.Step) -> bool:
        if program.dtype != torch.uint8:
            raise self._wrong_input()
        return program.add(step)

    def _pixels_of(self, image: Any) -> np.ndarray[Any, Any]:
        if isinstance(image, PIL.Image.Image) and image.mode in ("RGB", "L"):
            return np.atleast_3d(np.asarray(image))
        is_bytes = torch.is_tensor(image) and image.dtype == torch.uint8
        if is_bytes and image.dim() == 3 and len(image) in (1, 3):
            return np.asarray(image.permute(1, 2, 0).contiguous())
        raise self._wrong_input()

    def _wrong_input(self) -> TypeError:
        return TypeError(
            f"{type(self).__name__} needs an RGB or grey PIL image or uint8 tensor; "
            "put it before ToTensor(), or use torchvision's"
        )


class Grayscale(PixelStep):
    """Convert to grey, in one channel or in three equal ones."""

    def __init__(self, num_output_channels: int = 1) -> None:
        self.num_output_channels = checks.choice("num_output_channels", num_output_channels, (1, 3))

    def _compile(self, program: Program) -> bool:
        if not self._add(program, _core.grayscale(self.num_output_channels)):
            return False
        program.channels = self.num_output_channels
        return True


class RandomGrayscale(PixelStep):
    """Convert to grey with probability `p`, keeping the number of channels."""

    def __init__(self, p: float = 0.1) -> None:
        self.p = probability(p)

    def _compile(self, program: Program) -> bool:
        return self._add(program, _core.either(self.p, [_core.grayscale(program.channels)], []))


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
        self.brightness = _jitter("brightness", brightness, 1, 0, _LARGE)
        self.contrast = _jitter("contrast", contrast, 1, 0, _LARGE)
        self.saturation = _jitter("saturation", saturation, 1, 0, _LARGE)
        self.hue = _jitter("hue", hue, 0, -0.5, 0.5)

    def _compile(self, program: Program) -> bool:
        ranges = self.brightness, self.contrast, self.saturation, self.hue
        return self._add(program, _core.color_jitter(ranges))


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
        self.sigma = number_range("sigma", ends, 1e-9, _LARGE)

    def _compile(self, program: Program) -> bool:
        return self._add(
            program, _core.gaussian_blur(_core.Size(*self.kernel_size[::-1]), self.sigma)
        )


class RandomSolarize(PixelStep):
    """With probability `p`, invert the levels from `threshold` (0 to 255) up."""

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self.threshold = number_range("threshold", (threshold, threshold), -_LARGE, _LARGE)[0]
        self.p = probability(p)

    def _compile(self, program: Program) -> bool:
        return self._add(program, _core.either(self.p, [_core.solarize(self.threshold)], []))
