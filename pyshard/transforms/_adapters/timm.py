"""The steps of timm."""

from typing import Any

from pyshard import _core
from pyshard.transforms._adapters.rule import Rule, add_all, resize_keep_ratio
from pyshard.transforms._convert import PILToTensor, ToTensor
from pyshard.transforms._geometry import RandomResizedCrop
from pyshard.transforms._program import Program
from pyshard.transforms._step import Step


def _resized_crop(step: Any, program: Program) -> bool:
    def with_filter(interpolation: Any) -> Step:
        return RandomResizedCrop(step.size, step.scale, step.ratio, interpolation)

    if not isinstance(step.interpolation, (tuple, list)):
        return add_all(program, with_filter(step.interpolation))
    first, second = (program.branch(with_filter(mode)) for mode in step.interpolation)
    return program.add(_core.either(0.5, first.steps, second.steps))


RULES: dict[str, Rule] = {
    "timm.data.transforms.MaybePILToTensor": lambda _, p: p.is_tensor or add_all(p, PILToTensor()),
    "timm.data.transforms.MaybeToTensor": lambda _, p: p.is_tensor or add_all(p, ToTensor()),
    "timm.data.transforms.ResizeKeepRatio": resize_keep_ratio,
    "timm.data.transforms.RandomResizedCropAndInterpolation": _resized_crop,
}
