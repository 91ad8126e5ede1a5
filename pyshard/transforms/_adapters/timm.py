"""The crops, conversions and erasing of timm."""

import math
from functools import partial
from typing import Any

import torch

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms._adapters.rule import (
    Rule,
    add_all,
    add_resize,
    crop_or_pad,
    require_arguments,
    resize_keep_ratio,
)
from pyshard.transforms._convert import PILToTensor, ToTensor
from pyshard.transforms._geometry import RandomResizedCrop
from pyshard.transforms._operations import sometimes
from pyshard.transforms._program import NotNative, Program
from pyshard.transforms._step import Step, height_and_width, number_range, probability, sides


def _unless_tensor(conversion: Step, step: Any, program: Program) -> None:
    if not program.is_tensor:
        add_all(program, conversion)


def _resized_crop(step: Any, program: Program) -> None:
    require_arguments(step, "size scale ratio interpolation")
    crop = RandomResizedCrop(step.size, step.scale, step.ratio)
    size = _core.Size(*crop.size)
    add_resize(step, program, partial(_core.random_resized_crop, size, crop.scale, crop.ratio))


def _trim(step: Any, program: Program) -> None:
    require_arguments(step, "border_size")
    program.add(_core.trim(*sides("border_size", step.border_size, [1], 0)), on_floats=True)


def _resize_to_patches(step: Any, program: Program, patch: Any) -> None:
    if not step.divisible_by_patch or step.max_ratio is not None:
        raise NotNative("it needs divisible_by_patch=True and max_ratio=None")
    count = checks.integer("max_seq_len", step.max_seq_len, 1, 2**31 - 1)
    size = _core.Size(*height_and_width(patch))
    add_resize(step, program, partial(_core.resize_to_patches, size, count))


def _sequence(step: Any, program: Program) -> None:
    require_arguments(step, "patch_size max_seq_len divisible_by_patch max_ratio interpolation")
    _resize_to_patches(step, program, step.patch_size)


def _cropped_sequence(step: Any, program: Program) -> None:
    require_arguments(
        step,
        "patch_size max_seq_len scale ratio interpolation divisible_by_patch max_ratio "
        "final_scale_range attempts",
    )
    if step.final_scale_range is not None or step.attempts != 10:
        raise NotNative("it needs final_scale_range=None and attempts=10")
    crop = RandomResizedCrop(1, step.scale, step.ratio)
    program.add(_core.random_area_crop(crop.scale, crop.ratio))
    _resize_to_patches(step, program, (step.patch_h, step.patch_w))


def _erasing(step: Any, program: Program) -> None:
    require_arguments(
        step,
        "probability min_area max_area min_aspect max_aspect mode min_count max_count num_splits "
        "device",
    )
    filling = "noise" if step.per_pixel else "random_colour" if step.rand_color else "zeros"
    if not program.is_tensor or (program.dtype == torch.uint8 and filling != "zeros"):
        raise NotNative("it needs a tensor of floats")
    least = checks.integer("min_count", step.min_count, 0, 1000)
    erase = _core.erase_several(
        number_range("the area", (step.min_area, step.max_area), 0, 1),
        number_range("the aspect", sorted(map(math.exp, step.log_aspect_ratio)), 1e-6, 1e6),
        (least, checks.integer("max_count", step.max_count, least, 1000)),
        _core.ErasedWith[filling],
    )
    program.append(sometimes(probability(step.probability), erase))
    program.erased = True


RULES: dict[str, Rule] = {
    "timm.data.naflex_transforms.RandomResizedCropToSequence": _cropped_sequence,
    "timm.data.naflex_transforms.ResizeToSequence": _sequence,
    "timm.data.random_erasing.RandomErasing": _erasing,
    "timm.data.transforms.CenterCropOrPad": partial(crop_or_pad, _core.Placement.centre),
    "timm.data.transforms.MaybePILToTensor": partial(_unless_tensor, PILToTensor()),
    "timm.data.transforms.MaybeToTensor": partial(_unless_tensor, ToTensor()),
    "timm.data.transforms.RandomCropOrPad": partial(crop_or_pad, _core.Placement.random),
    "timm.data.transforms.RandomResizedCropAndInterpolation": _resized_crop,
    "timm.data.transforms.ResizeKeepRatio": partial(resize_keep_ratio, True),
    "timm.data.transforms.TrimBorder": _trim,
}
