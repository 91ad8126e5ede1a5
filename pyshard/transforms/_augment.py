"""Automatic augmentation, and erasing."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms._functional import draw_seed, happens, size_of
from pyshard.transforms._operations import Amount, WarpingStep, operation, sometimes, warp_style
from pyshard.transforms._policies import AutoAugmentPolicy, sub_policies
from pyshard.transforms._program import Dialect, NotNative, Program
from pyshard.transforms._step import (
    LARGE,
    Interpolation,
    InterpolationMode,
    Step,
    number,
    number_range,
    probability,
)


class _Space(NamedTuple):
    """The operations at their strongest."""

    shear: float
    shift: float  # A share of the side if it is less than 1, and otherwise pixels.
    degrees: float
    enhancement: float
    bits: tuple[int, int]  # Those that are kept at the weakest, and how many of them go.


_STANDARD = _Space(0.3, 150 / 331, 30, 0.9, (8, 4))
_WIDE = _Space(0.99, 32, 135, 0.99, (8, 6))
_MIXED = _Space(0.3, 1 / 3, 30, 0.9, (4, 4))
_WARPS = "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"
_ENHANCEMENTS = "Brightness", "Color", "Contrast", "Sharpness"
_LEVELS = "Posterize", "Solarize", "AutoContrast", "Equalize"
_FOURTEEN = "Identity", *_WARPS, *_ENHANCEMENTS, *_LEVELS  # Their order decides the draws.


@functools.cache
def _operations(space: _Space, bins: int, as_v2: bool) -> dict[str, tuple[str, Amount]]:
    """By torchvision's names. The bins are computed as there, as their rounding shows in pixels."""
    spaced = functools.partial(torch.linspace, steps=bins, dtype=torch.float32, device="cpu")

    def signed(most: float) -> Amount:
        return Amount(spaced(0, most).tolist(), either_sign=True)

    shift = signed(space.shift)._replace(slope=-1, whole=True)
    if space.shift < 1:
        shift = shift._replace(levels=np.linspace(0, space.shift, bins).tolist(), by_side=True)
    factor = signed(space.enhancement)._replace(base=1)
    lost = torch.arange(bins, dtype=torch.float32, device="cpu") / ((bins - 1) / space.bits[1])
    thresholds = spaced(1, 0).double() * 255 if as_v2 else spaced(255, 0)
    none = Amount([0] * bins)
    return {
        "Identity": ("identity", none),
        "ShearX": ("shear_x", signed(space.shear)),
        "ShearY": ("shear_y", signed(space.shear)),
        "TranslateX": ("shift_x", shift),
        "TranslateY": ("shift_y", shift),
        "Rotate": ("rotate", signed(space.degrees)),
        "Brightness": ("brightness", factor),
        "Color": ("saturation", factor),
        "Contrast": ("contrast", factor),
        "Sharpness": ("sharpness", factor),
        "Posterize": ("posterize", Amount((space.bits[0] - lost.round()).tolist())),
        "Solarize": ("solarize", Amount(thresholds.tolist())),
        "AutoContrast": ("autocontrast", none),
        "Equalize": ("equalize", none),
        "Invert": ("solarize", none),
    }


class _Automatic(WarpingStep):
    _SPACE = _STANDARD
    num_magnitude_bins = 10

    def _operation(self, program: Program, name: str, bins: slice) -> _core.Step:
        table = _operations(self._SPACE, self.num_magnitude_bins, program.dialect is Dialect.V2)
        if name not in table:
            raise ValueError(f"a policy's operations must be among {list(table)}, not {name!r}")
        native, amount = table[name]
        return operation(native, amount._replace(levels=amount.levels[bins]), self._style(program))

    def _any_of(
        self, program: Program, names: Sequence[str], bins: slice, count: tuple[int, int]
    ) -> _core.Step:
        options = [[self._operation(program, name, bins)] for name in names]
        return _core.choose(options, [], count, True)


class RandAugment(_Automatic):
    """`num_ops` random operations out of torchvision's fourteen, all of one `magnitude`."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: int | Sequence[int] | None = None,
    ) -> None:
        self.num_magnitude_bins = _bins(num_magnitude_bins)
        super().__init__(interpolation, fill)
        self.num_ops = checks.integer("num_ops", num_ops, 0, 10_000)
        self.magnitude = checks.integer("magnitude", magnitude, 0, self.num_magnitude_bins - 1)

    def _compile(self, program: Program) -> None:
        bins = _only(self.magnitude, self.num_magnitude_bins)
        self._add(program, self._any_of(program, _FOURTEEN, bins, (self.num_ops, self.num_ops)))


class TrivialAugmentWide(_Automatic):
    """One random operation out of torchvision's fourteen, of a random magnitude."""

    _SPACE = _WIDE

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: int | Sequence[int] | None = None,
    ) -> None:
        self.num_magnitude_bins = _bins(num_magnitude_bins)
        super().__init__(interpolation, fill)

    def _compile(self, program: Program) -> None:
        self._add(program, self._any_of(program, _FOURTEEN, slice(None), (1, 1)))


class AutoAugment(_Automatic):
    """One random pair of operations out of a learnt `policy`."""

    def __init__(
        self,
        policy: AutoAugmentPolicy | str = AutoAugmentPolicy.IMAGENET,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: int | Sequence[int] | None = None,
    ) -> None:
        names = [known.value for known in AutoAugmentPolicy]
        name = checks.choice("policy", getattr(policy, "value", policy), names)
        self.policy = AutoAugmentPolicy(name)
        super().__init__(interpolation, fill)
        self.policies = sub_policies(self.policy)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "policy" and "policies" in vars(self):
            self.policies = AutoAugment(value).policies
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"AutoAugment({self.policy}, {self.interpolation}, fill={self.fill})"

    def _compile(self, program: Program) -> None:
        def entry(name: str, p: float, magnitude: int | None) -> _core.Step:
            bins = _only(magnitude or 0, self.num_magnitude_bins)
            return sometimes(probability(p), self._operation(program, name, bins))

        options = [[entry(*row) for row in sub_policy] for sub_policy in self.policies]
        self._add(program, _core.choose(options, [], (1, 1), True))


class AugMix(_Automatic):
    """Mix the image with `mixture_width` results of `chain_depth` random operations each.

    A depth of -1 is 1 to 3. `severity` is from 1 to 10, and `alpha` that of the weights' Dirichlet
    distributions. `all_ops` includes brightness, saturation, contrast and sharpness.
    """

    _SPACE = _MIXED

    def __init__(
        self,
        severity: int = 3,
        mixture_width: int = 3,
        chain_depth: int = -1,
        alpha: float = 1.0,
        all_ops: bool = True,
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        fill: int | Sequence[int] | None = None,
    ) -> None:
        self.severity = checks.integer("severity", severity, 1, 10)
        self.mixture_width = checks.integer("mixture_width", mixture_width, 1, 1000)
        self.chain_depth = checks.integer("chain_depth", chain_depth, -1, 1000)
        self.alpha = number("alpha", alpha, 1 / LARGE, LARGE)
        self.all_ops = checks.flag("all_ops", all_ops)
        super().__init__(interpolation, fill)
        checks.choice("interpolation", self.interpolation.value, ("nearest", "bilinear"))

    def _style(self, program: Program) -> _core.Style:
        """torchvision makes a tensor even of a PIL image."""
        dialect = Dialect.V1 if program.dialect is Dialect.V1 else Dialect.V2
        return warp_style(dialect.value, self.interpolation, self.fill, program.channels)

    def _compile(self, program: Program) -> None:
        names = *_WARPS, *_LEVELS, *(_ENHANCEMENTS if self.all_ops else ())
        depth = (self.chain_depth, self.chain_depth) if self.chain_depth > 0 else (1, 3)
        chain = self._any_of(program, names, slice(self.severity), depth)
        mixing = _core.Mixing.torchvision
        self._add(program, _core.aug_mix(chain, self.mixture_width, self.alpha, mixing))


def _bins(count: int) -> int:
    return checks.integer("num_magnitude_bins", count, 2, 10_000)


def _only(magnitude: int, bins: int) -> slice:
    return slice(checks.integer("magnitude", magnitude, 0, bins - 1), magnitude + 1)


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
        value: float | Sequence[float] | str | None = 0,
        inplace: bool = False,
    ) -> None:
        self.p = probability(p)
        self.scale = number_range("scale", scale, 0, 1)
        self.ratio = number_range("ratio", ratio, 1e-6, 1e6)
        self.value: list[float] | None = None
        if isinstance(value, str):
            checks.choice("value", value, ("random",))
        elif value is not None:  # None is how the attribute stores "random".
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

    def _compile(self, program: Program) -> None:
        self._check(program.is_tensor and program.channels)
        values = self.value and (self.value * 3)[:3]
        on_levels = program.dtype == torch.uint8
        if on_levels and not (values and all(0 <= value <= 255 for value in values)):
            raise NotNative("its value is not a level from 0 to 255; convert to floats before it")
        if values and not all(map(math.isfinite, values)):
            raise NotNative("its value is not finite")
        in_pixels = on_levels and not program.erased
        erase = _core.random_erasing(self.scale, self.ratio, values, in_pixels)
        program.append(sometimes(self.p, erase))
        program.erased = not in_pixels

    def _check(self, channels: int) -> None:
        if not channels:
            raise TypeError("RandomErasing needs a tensor; put it after ToTensor()")
        if self.value is not None and len(self.value) not in (1, channels):
            raise ValueError(f"value must be one number or {channels}, not {self.value}")
