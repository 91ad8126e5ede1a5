"""Automatic augmentation policies such as RandAugment, and random erasing."""

import enum
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms._images import InterpolationMode, size_of
from pyshard.transforms._program import NotNative, Origin, Program
from pyshard.transforms._step import (
    MAX_AMOUNT,
    Amount,
    Interpolation,
    Step,
    WarpingStep,
    draw_bool,
    draw_seed,
    number,
    number_range,
    one_of,
    operation,
    probability,
    warp_style,
    with_probability,
)

# The policies that Cubuk et al. published in "AutoAugment" (2019), in torchvision's version. Commas
# separate the sub-policies. Each operation is name:probability, or name:probability:magnitude.
# Magnitudes range from 0 to 9.
_POLICY_TABLES = {
    "imagenet": """
        Posterize:0.4:8 Rotate:0.6:9, Solarize:0.6:5 AutoContrast:0.6, Equalize:0.8 Equalize:0.6,
        Posterize:0.6:7 Posterize:0.6:6, Equalize:0.4 Solarize:0.2:4, Equalize:0.4 Rotate:0.8:8,
        Solarize:0.6:3 Equalize:0.6, Posterize:0.8:5 Equalize:1, Rotate:0.2:3 Solarize:0.6:8,
        Equalize:0.6 Posterize:0.4:6, Rotate:0.8:8 Color:0.4:0, Rotate:0.4:9 Equalize:0.6,
        Equalize:0 Equalize:0.8, Invert:0.6 Equalize:1, Color:0.6:4 Contrast:1:8,
        Rotate:0.8:8 Color:1:2, Color:0.8:8 Solarize:0.8:7, Sharpness:0.4:7 Invert:0.6,
        ShearX:0.6:5 Equalize:1, Color:0.4:0 Equalize:0.6, Equalize:0.4 Solarize:0.2:4,
        Solarize:0.6:5 AutoContrast:0.6, Invert:0.6 Equalize:1, Color:0.6:4 Contrast:1:8,
        Equalize:0.8 Equalize:0.6
    """,
    "cifar10": """
        Invert:0.1 Contrast:0.2:6, Rotate:0.7:2 TranslateX:0.3:9,
        Sharpness:0.8:1 Sharpness:0.9:3, ShearY:0.5:8 TranslateY:0.7:9,
        AutoContrast:0.5 Equalize:0.9, ShearY:0.2:7 Posterize:0.3:7,
        Color:0.4:3 Brightness:0.6:7, Sharpness:0.3:9 Brightness:0.7:9,
        Equalize:0.6 Equalize:0.5, Contrast:0.6:7 Sharpness:0.6:5, Color:0.7:7 TranslateX:0.5:8,
        Equalize:0.3 AutoContrast:0.4, TranslateY:0.4:3 Sharpness:0.2:6,
        Brightness:0.9:6 Color:0.2:8, Solarize:0.5:2 Invert:0, Equalize:0.2 AutoContrast:0.6,
        Equalize:0.2 Equalize:0.6, Color:0.9:9 Equalize:0.6, AutoContrast:0.8 Solarize:0.2:8,
        Brightness:0.1:3 Color:0.7:0, Solarize:0.4:5 AutoContrast:0.9,
        TranslateY:0.9:9 TranslateY:0.7:9, AutoContrast:0.9 Solarize:0.8:3,
        Equalize:0.8 Invert:0.1, TranslateY:0.7:9 AutoContrast:0.9
    """,
    "svhn": """
        ShearX:0.9:4 Invert:0.2, ShearY:0.9:8 Invert:0.7, Equalize:0.6 Solarize:0.6:6,
        Invert:0.9 Equalize:0.6, Equalize:0.6 Rotate:0.9:3, ShearX:0.9:4 AutoContrast:0.8,
        ShearY:0.9:8 Invert:0.4, ShearY:0.9:5 Solarize:0.2:6, Invert:0.9 AutoContrast:0.8,
        Equalize:0.6 Rotate:0.9:3, ShearX:0.9:4 Solarize:0.3:3, ShearY:0.8:8 Invert:0.7,
        Equalize:0.9 TranslateY:0.6:6, Invert:0.9 Equalize:0.6, Contrast:0.3:3 Rotate:0.8:4,
        Invert:0.8 TranslateY:0:2, ShearY:0.7:6 Solarize:0.4:8, Invert:0.6 Rotate:0.8:4,
        ShearY:0.3:7 TranslateX:0.9:3, ShearX:0.1:6 Invert:0.6, Solarize:0.7:2 TranslateY:0.6:7,
        ShearY:0.8:4 Invert:0.8, ShearX:0.7:9 TranslateY:0.8:3, ShearY:0.8:5 AutoContrast:0.7,
        ShearX:0.7:2 Invert:0.1
    """,
}


class AutoAugmentPolicy(enum.Enum):
    """The dataset on which an AutoAugment policy was learned.

    `AutoAugment` also accepts a policy's name, or torchvision's ``AutoAugmentPolicy``.
    """

    IMAGENET = "imagenet"
    CIFAR10 = "cifar10"
    SVHN = "svhn"


def _parse_operation(text: str) -> tuple[str, float, int | None]:
    name, p, *magnitude = text.split(":")
    return name, float(p), int(magnitude[0]) if magnitude else None


class _Strengths(NamedTuple):
    """How far a policy such as RandAugment shears, shifts or recolours at its top magnitude."""

    shear: float
    shift: float  # A fraction of the image's side if it is below 1, and otherwise pixels.
    degrees: float
    enhancement: float
    bits: tuple[int, int]  # The bits that Posterize keeps at magnitude 0, and the most it removes.


_STANDARD = _Strengths(0.3, 150 / 331, 30, 0.9, (8, 4))
_WIDE = _Strengths(0.99, 32, 135, 0.99, (8, 6))
_AUGMIX = _Strengths(0.3, 1 / 3, 30, 0.9, (4, 4))
_WARPS = "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"
_ENHANCEMENTS = "Brightness", "Color", "Contrast", "Sharpness"
_TONES = "Posterize", "Solarize", "AutoContrast", "Equalize"
_OPERATIONS = "Identity", *_WARPS, *_ENHANCEMENTS, *_TONES  # Random draws depend on this order.


@functools.cache
def _magnitude_table(
    strengths: _Strengths, bins: int, is_v2: bool
) -> dict[str, tuple[str, Amount]]:
    """Map each RandAugment operation to its name in C++, and its strength at each magnitude.

    The keys are torchvision's names. The strengths are computed exactly as in torchvision, because
    their rounding affects the pixels.
    """
    spaced = functools.partial(torch.linspace, steps=bins, dtype=torch.float32, device="cpu")

    def signed(maximum: float) -> Amount:
        return Amount(spaced(0, maximum).tolist(), random_sign=True)

    shift = signed(strengths.shift)._replace(slope=-1, truncate=True)
    if strengths.shift < 1:
        fractions = np.linspace(0, strengths.shift, bins).tolist()
        shift = shift._replace(levels=fractions, relative_to_side=True)
    factor = signed(strengths.enhancement)._replace(base=1)
    bins_per_bit = (bins - 1) / strengths.bits[1]
    removed = torch.arange(bins, dtype=torch.float32, device="cpu") / bins_per_bit
    thresholds = spaced(1, 0).double() * 255 if is_v2 else spaced(255, 0)
    none = Amount([0] * bins)
    return {
        "Identity": ("identity", none),
        "ShearX": ("shear_x", signed(strengths.shear)),
        "ShearY": ("shear_y", signed(strengths.shear)),
        "TranslateX": ("shift_x", shift),
        "TranslateY": ("shift_y", shift),
        "Rotate": ("rotate", signed(strengths.degrees)),
        "Brightness": ("brightness", factor),
        "Color": ("saturation", factor),
        "Contrast": ("contrast", factor),
        "Sharpness": ("sharpness", factor),
        "Posterize": ("posterize", Amount((strengths.bits[0] - removed.round()).tolist())),
        "Solarize": ("solarize", Amount(thresholds.tolist())),
        "AutoContrast": ("autocontrast", none),
        "Equalize": ("equalize", none),
        "Invert": ("solarize", none),
    }


class _PolicyStep(WarpingStep):
    _STRENGTHS = _STANDARD
    num_magnitude_bins = 10

    def _operation(self, program: Program, name: str, bins: slice) -> _core.Step:
        is_v2 = program.origin is Origin.TORCHVISION_V2
        table = _magnitude_table(self._STRENGTHS, self.num_magnitude_bins, is_v2)
        if name not in table:
            raise ValueError(f"a policy's operation must be one of {list(table)}, not {name!r}")
        native, amount = table[name]
        return operation(native, amount._replace(levels=amount.levels[bins]), self._style(program))

    def _random_operations(
        self, program: Program, names: Sequence[str], bins: slice, count: tuple[int, int]
    ) -> _core.Step:
        options = [[self._operation(program, name, bins)] for name in names]
        return _core.choose(options, [], count, True)


class RandAugment(_PolicyStep):
    """Apply `num_ops` random operations of the same `magnitude`, from torchvision's set of 14."""

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: int | Sequence[int] | None = None,
    ) -> None:
        self.num_magnitude_bins = _bin_count(num_magnitude_bins)
        super().__init__(interpolation, fill)
        self.num_ops = checks.integer("num_ops", num_ops, 0, 10_000)
        self.magnitude = checks.integer("magnitude", magnitude, 0, self.num_magnitude_bins - 1)

    def _compile(self, program: Program) -> None:
        bins = _single_bin(self.magnitude, self.num_magnitude_bins)
        self._add(
            program,
            self._random_operations(program, _OPERATIONS, bins, (self.num_ops, self.num_ops)),
        )


class TrivialAugmentWide(_PolicyStep):
    """Apply one random operation of a random magnitude, from torchvision's set of 14."""

    _STRENGTHS = _WIDE

    def __init__(
        self,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: int | Sequence[int] | None = None,
    ) -> None:
        self.num_magnitude_bins = _bin_count(num_magnitude_bins)
        super().__init__(interpolation, fill)

    def _compile(self, program: Program) -> None:
        self._add(program, self._random_operations(program, _OPERATIONS, slice(None), (1, 1)))


class AutoAugment(_PolicyStep):
    """Apply a random pair of operations from a learned AutoAugment `policy`."""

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
        sub_policies = _POLICY_TABLES[self.policy.value].split(",")
        self.policies = [tuple(map(_parse_operation, text.split())) for text in sub_policies]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "policy" and "policies" in vars(self):
            self.policies = AutoAugment(value).policies
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"AutoAugment({self.policy}, {self.interpolation}, fill={self.fill})"

    def _compile(self, program: Program) -> None:
        def entry(name: str, p: float, magnitude: int | None) -> _core.Step:
            bins = _single_bin(magnitude or 0, self.num_magnitude_bins)
            return with_probability(probability(p), self._operation(program, name, bins))

        options = [[entry(*row) for row in sub_policy] for sub_policy in self.policies]
        self._add(program, one_of(options))


class AugMix(_PolicyStep):
    """Blend the image with `mixture_width` copies that each had `chain_depth` random operations.

    A `chain_depth` of -1 draws a depth from 1 to 3. `severity` ranges from 1 to 10. `alpha` is the
    parameter of the Dirichlet distributions of the blending weights. `all_ops` adds brightness,
    saturation, contrast and sharpness to the operations.
    """

    _STRENGTHS = _AUGMIX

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
        self.alpha = number("alpha", alpha, 1 / MAX_AMOUNT, MAX_AMOUNT)
        self.all_ops = checks.flag("all_ops", all_ops)
        super().__init__(interpolation, fill)
        checks.choice("interpolation", self.interpolation.value, ("nearest", "bilinear"))

    def _style(self, program: Program) -> _core.Style:
        # torchvision's AugMix converts even a PIL image to a tensor, so tensor rounding applies.
        origin = Origin.TORCHVISION_V2 if program.origin is Origin.PYSHARD else program.origin
        return warp_style(origin.value, self.interpolation, self.fill, program.channels)

    def _compile(self, program: Program) -> None:
        names = *_WARPS, *_TONES, *(_ENHANCEMENTS if self.all_ops else ())
        depth = (self.chain_depth, self.chain_depth) if self.chain_depth > 0 else (1, 3)
        chain = self._random_operations(program, names, slice(self.severity), depth)
        mixing = _core.Mixing.torchvision
        self._add(program, _core.aug_mix(chain, self.mixture_width, self.alpha, mixing))


def _bin_count(count: int) -> int:
    return checks.integer("num_magnitude_bins", count, 2, 10_000)


def _single_bin(magnitude: int, bins: int) -> slice:
    return slice(checks.integer("magnitude", magnitude, 0, bins - 1), magnitude + 1)


class RandomErasing(Step):
    """With probability `p`, overwrite a random rectangle of a tensor.

    `scale` is the range of the rectangle's area, as a fraction of the image's area. `ratio` is the
    range of its height divided by its width. `value` is the number to write, one number for each
    channel, or "random" for standard normal noise.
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
        elif value is not None:  # The attribute stores "random" as None.
            self.value = np.ravel(np.asarray(value, float)).tolist()
        self.inplace = inplace

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        self._check(torch.is_tensor(image) and image.shape[-3])
        if not draw_bool(self.p):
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
        is_uint8 = program.dtype == torch.uint8
        if is_uint8 and not (values and all(0 <= value <= 255 for value in values)):
            raise NotNative(
                "erasing a uint8 tensor needs a value from 0 to 255. Convert the image to floats "
                "before RandomErasing"
            )
        if values and not all(map(math.isfinite, values)):
            raise NotNative(f"erasing needs a finite value, not {self.value}")
        in_pixels = is_uint8 and not program.erases_output
        erase = _core.random_erasing(self.scale, self.ratio, values, in_pixels)
        program.add_unchecked(with_probability(self.p, erase))
        program.erases_output = not in_pixels

    def _check(self, channels: int) -> None:
        if not channels:
            raise TypeError("the input of RandomErasing must be a tensor. Put it after ToTensor()")
        if self.value is not None and len(self.value) not in (1, channels):
            raise ValueError(
                f"the image has {channels} channels, but RandomErasing has value={self.value}. "
                "Pass a single value, or one value for each channel"
            )
