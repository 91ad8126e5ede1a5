"""The steps of open_clip."""

from typing import Any

import torch

from pyshard.transforms._adapters.rule import Rule, add_all, resize_keep_ratio
from pyshard.transforms._colour import Grayscale
from pyshard.transforms._convert import RGB, ToDtype, ToTensor
from pyshard.transforms._program import Program


def _convert_mode(step: Any, program: Program) -> bool:
    conversions = {"RGB": RGB(), "L": Grayscale()}
    return program.is_tensor or (
        step.mode in conversions and add_all(program, conversions[step.mode])
    )


def _to_tensor(step: Any, program: Program) -> bool:
    if not program.is_tensor:
        return add_all(program, ToTensor())
    return program.dtype != torch.uint8 or add_all(program, ToDtype(torch.float32, True))


RULES: dict[str, Rule] = {
    "open_clip.transform._convert_to_rgb": lambda _, p: not p.is_tensor and add_all(p, RGB()),
    "open_clip.transform.MaybeConvertMode": _convert_mode,
    "open_clip.transform.MaybeToTensor": _to_tensor,
    "open_clip.transform.ResizeKeepRatio": resize_keep_ratio,
}
