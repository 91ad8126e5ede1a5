"""What the adapters share."""

from collections.abc import Callable
from typing import Any

from pyshard import _core
from pyshard.transforms._pillow import PASS_ORDER
from pyshard.transforms._program import Program
from pyshard.transforms._step import Step, height_and_width, interpolation_mode

Rule = Callable[[Any, Program], bool]


def add_all(program: Program, *steps: Step) -> bool:
    return all(step._compile(program) for step in steps)


def resize_keep_ratio(step: Any, program: Program) -> bool:
    """open_clip and timm have the same."""
    if step.longest or step.random_scale_prob or step.random_aspect_prob:
        return False
    interpolation = _core.Interpolation[interpolation_mode(step.interpolation).value]
    frame = _core.Size(*height_and_width(step.size))
    return program.add(_core.resize_to_cover(frame, interpolation, PASS_ORDER))
