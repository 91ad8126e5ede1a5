"""Steps that change the type or the value range of an image."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms._images import AnyImage, to_tensor
from pyshard.transforms._program import DTYPES, NotNative, Program
from pyshard.transforms._step import Step, add_steps


class RGB(Step):
    """Convert a grayscale image to RGB. An RGB image is unchanged."""

    def __call__(self, image: AnyImage) -> AnyImage:
        if isinstance(image, PIL.Image.Image):
            return image.convert("RGB")
        return image.repeat_interleave(3, dim=-3) if image.shape[-3] == 1 else image

    def _compile(self, program: Program) -> None:
        if program.channels == 1:
            program.move(_core.rgb())
            program.channels = 3


class PILToTensor(Step):
    """Convert a PIL image to a uint8 tensor of shape (channels, height, width)."""

    def __call__(self, image: Any) -> torch.Tensor:
        if not isinstance(image, PIL.Image.Image):
            raise TypeError(
                f"the image to convert to a tensor must be a PIL image, not {type(image).__name__}"
            )
        return to_tensor(image)

    def _compile(self, program: Program) -> None:
        if program.is_tensor:
            raise ValueError(
                "the transform converts the image to a tensor twice. Remove one of the conversions"
            )
        program.is_tensor = True


class ToTensor(Step):
    """Convert a PIL image or a height x width x channels array to a float32 tensor in [0, 1]."""

    def __call__(self, image: Any) -> torch.Tensor:
        if isinstance(image, np.ndarray):
            tensor = torch.from_numpy(np.atleast_3d(image).transpose(2, 0, 1).copy())
        else:
            tensor = PILToTensor()(image)
        return tensor.float() / 255 if tensor.dtype == torch.uint8 else tensor

    def _compile(self, program: Program) -> None:
        add_steps(program, PILToTensor(), ToDtype(torch.float32, scale=True))


class ToImage(Step):
    """Convert a PIL image to a uint8 tensor. A tensor is returned unchanged."""

    def __call__(self, image: AnyImage) -> torch.Tensor:
        return image if isinstance(image, torch.Tensor) else PILToTensor()(image)

    def _compile(self, program: Program) -> None:
        program.is_tensor = True


class ToPureTensor(Step):
    """Convert a tensor subclass, such as torchvision's ``Image``, to a plain ``torch.Tensor``."""

    def __call__(self, image: AnyImage) -> AnyImage:
        return image.as_subclass(torch.Tensor) if isinstance(image, torch.Tensor) else image

    def _compile(self, program: Program) -> None:
        program.tensor_subclass = None


class _TensorStep(Step):
    def _require_tensor(self, is_tensor: bool) -> None:
        if not is_tensor:
            raise TypeError(f"{type(self).__name__} needs a tensor. Put ToTensor() before it")


class ToDtype(_TensorStep):
    """Convert a tensor to `dtype`. With `scale`, 0 to 255 in uint8 maps to 0 to 1 in floats."""

    def __init__(self, dtype: torch.dtype, scale: bool = False) -> None:
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch dtype such as torch.float32, not {dtype!r}")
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
        # Native code rounds only once, so it cannot convert from a 16-bit float or back to uint8.
        is_exact = program.dtype in (torch.uint8, torch.float32)
        if not is_exact or self.dtype not in DTYPES or self.dtype == torch.uint8:
            raise NotNative(
                f"the step converts {program.dtype} to {self.dtype}. pyshard's C++ implementation "
                "converts only from uint8 or float32, and only to float32, float16 or bfloat16"
            )
        if self.scale and program.dtype == torch.uint8:
            program.scale = program.scale / 255
        program.dtype = self.dtype


class ConvertImageDtype(ToDtype):
    """Convert a tensor to `dtype` and scale its values, like ``ToDtype(dtype, scale=True)``."""

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(dtype, scale=True)


class Normalize(_TensorStep):
    """Normalize each channel of a float tensor by subtracting `mean` and dividing by `std`."""

    def __init__(
        self, mean: float | Sequence[float], std: float | Sequence[float], inplace: bool = False
    ) -> None:
        self.mean, self.std = (np.ravel(np.asarray(v, float)).tolist() for v in (mean, std))
        if not all(map(math.isfinite, self.mean + self.std)) or 0 in self.std:
            raise ValueError(
                "mean and std must be finite and std must not be 0, "
                f"but they are mean={mean!r} and std={std!r}"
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
                f"the input of Normalize must be a float tensor, not {dtype}. "
                "Put ToDtype(torch.float32, scale=True) before this step"
            )
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise ValueError(
                f"the image has {channels} channels, but Normalize has mean={self.mean} and "
                f"std={self.std}. Pass a single value, or one value for each channel"
            )
