"""Steps that change an image's type or its range of values."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms import _pillow
from pyshard.transforms._functional import Picture
from pyshard.transforms._program import DTYPES, NotNative, Program
from pyshard.transforms._step import Step


class RGB(Step):
    """Give a grey image three channels."""

    def __call__(self, image: Picture) -> Picture:
        if isinstance(image, PIL.Image.Image):
            return image.convert("RGB")
        return image.repeat_interleave(3, dim=-3) if image.shape[-3] == 1 else image

    def _compile(self, program: Program) -> None:
        if program.channels == 1:
            program.add(_core.rgb(), on_floats=True)
            program.channels = 3


class PILToTensor(Step):
    """A PIL image as a uint8 tensor."""

    def __call__(self, image: Any) -> torch.Tensor:
        if not isinstance(image, PIL.Image.Image):
            raise TypeError(
                f"the conversion to a tensor needs a PIL image, not {type(image).__name__}"
            )
        return _pillow.to_tensor(image)

    def _compile(self, program: Program) -> None:
        if program.is_tensor:
            raise ValueError("the image is converted to a tensor twice; remove one conversion")
        program.is_tensor = True


class ToTensor(Step):
    """A PIL image, or a height x width x channels array, as a float32 tensor from 0 to 1."""

    def __call__(self, image: Any) -> torch.Tensor:
        if isinstance(image, np.ndarray):
            tensor = torch.from_numpy(np.atleast_3d(image).transpose(2, 0, 1).copy())
        else:
            tensor = PILToTensor()(image)
        return tensor.float() / 255 if tensor.dtype == torch.uint8 else tensor

    def _compile(self, program: Program) -> None:
        PILToTensor()._compile(program)
        ToDtype(torch.float32, scale=True)._compile(program)


class ToImage(Step):
    """A PIL image as a uint8 tensor. A tensor stays as it is."""

    def __call__(self, image: Picture) -> torch.Tensor:
        return image if isinstance(image, torch.Tensor) else PILToTensor()(image)

    def _compile(self, program: Program) -> None:
        program.is_tensor = True


class ToPureTensor(Step):
    """A tensor of a subclass as a plain one."""

    def __call__(self, image: Picture) -> Picture:
        return image.as_subclass(torch.Tensor) if isinstance(image, torch.Tensor) else image

    def _compile(self, program: Program) -> None:
        program.wrap = None


class _TensorStep(Step):
    def _require_tensor(self, is_tensor: bool) -> None:
        if not is_tensor:
            raise TypeError(f"{type(self).__name__} needs a tensor; put ToTensor() before it")


class ToDtype(_TensorStep):
    """Convert a tensor. With `scale`, uint8's 0 to 255 corresponds to a float's 0 to 1."""

    def __init__(self, dtype: torch.dtype, scale: bool = False) -> None:
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch dtype, as torch.float32, not {dtype!r}")
        if scale and not dtype.is_floating_point and dtype != torch.uint8:
            raise ValueError(f"scale=True needs uint8 or a floating-point dtype, not {dtype}")
        self.dtype = dtype
        self.scale = checks.flag("scale", scale)

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        self._require_tensor(isinstance(image, torch.Tensor))
        if self.scale and not image.is_floating_point() and self.dtype.is_floating_point:
            return image.to(self.dtype) * (1 / torch.iinfo(image.dtype).max)
        if self.scale and image.is_floating_point() and not self.dtype.is_floating_point:
            image = image.float() * 255.999
        return image.to(self.dtype)

    def _compile(self, program: Program) -> None:
        self._require_tensor(program.is_tensor)
        if self.dtype == program.dtype:
            return
        program.require_unerased()
        # From 16 bits, or back to uint8, the rounding in between would show.
        widest = program.dtype in (torch.uint8, torch.float32)
        if not widest or self.dtype not in DTYPES or self.dtype == torch.uint8:
            raise NotNative(
                "only uint8 and float32 are converted natively, to float32, float16 or bfloat16"
            )
        if self.scale and program.dtype == torch.uint8:
            program.scale = program.scale / 255
        program.dtype = self.dtype


class ConvertImageDtype(ToDtype):
    """``ToDtype(dtype, scale=True)``."""

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(dtype, scale=True)


class Normalize(_TensorStep):
    """Subtract `mean` and divide by `std`, channel by channel."""

    def __init__(
        self, mean: float | Sequence[float], std: float | Sequence[float], inplace: bool = False
    ) -> None:
        self.mean, self.std = (np.ravel(np.asarray(v, float)).tolist() for v in (mean, std))
        if not all(map(math.isfinite, self.mean + self.std)) or 0 in self.std:
            raise ValueError(
                f"mean and std must be finite, and std not 0, not {mean!r} and {std!r}"
            )
        self.inplace = inplace

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        self._require_tensor(isinstance(image, torch.Tensor))
        self._check(image.dtype, image.shape[-3])
        mean, std = (image.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return (image.sub_(mean) if self.inplace else image - mean).div_(std)

    def _compile(self, program: Program) -> None:
        self._require_tensor(program.is_tensor)
        self._check(program.dtype, program.channels)
        program.require_unerased()
        program.scale = program.scale / self.std
        program.bias = (program.bias - self.mean) / self.std

    def _check(self, dtype: torch.dtype, channels: int) -> None:
        if not dtype.is_floating_point:
            raise TypeError(
                "Normalize needs floats; put ToDtype(torch.float32, scale=True) before it"
            )
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise ValueError(
                f"the image has {channels} channels, but Normalize has mean={self.mean} and "
                f"std={self.std}; give one value, or one for each channel"
            )
