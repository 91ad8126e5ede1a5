"""The steps of open_clip."""

from functools import partial
from typing import Any

import torch

from pyshard import _core
from pyshard._base import checks
from pyshard.transforms._adapters.rule import (
    Rule,
    add_all,
    crop_or_pad,
    require_arguments,
    resize_keep_ratio,
)
from pyshard.transforms._colour import Grayscale
from pyshard.transforms._containers import RandomApply
from pyshard.transforms._convert import RGB, ToDtype, ToTensor
from pyshard.transforms._program import NotNative, Program


def _to_rgb(step: Any, program: Program) -> None:
    if program.is_tensor:
        raise NotNative("it needs a PIL image")
    add_all(program, RGB())


def _convert_mode(step: Any, program: Program) -> None:
    if not program.is_tensor:
        is_rgb = checks.choice("mode", step.mode, ("RGB", "L")) == "RGB"
        add_all(program, RGB() if is_rgb else Grayscale())


def _to_tensor(step: Any, program: Program) -> None:
    if not program.is_tensor:
        add_all(program, ToTensor())
    elif program.dtype == torch.uint8:
        add_all(program, ToDtype(torch.float32, True))


def _occasional(step: Any, program: Program) -> None:
    require_arguments(step, "brightness contrast saturation hue p")
    add_all(program, RandomApply([step.transf], step.p))


RULES: dict[str, Rule] = {
    "open_clip.transform._convert_to_rgb": _to_rgb,
    "open_clip.transform.CenterCropOrPad": partial(crop_or_pad, _core.Placement.centre),
    "open_clip.transform.MaybeConvertMode": _convert_mode,
    "open_clip.transform.MaybeToTensor": _to_tensor,
    "open_clip.transform.ResizeKeepRatio": partial(resize_keep_ratio, False),
    "open_clip.transform.color_jitter": _occasional,
    "open_clip.transform.gray_scale": _occasional,
}
