"""The steps of other packages, restated as ours. Each package has a file of rules.

They are told by their exact module and name, and those packages are never imported. Each rule takes
a step and a program, and returns whether it could add the step with exactly its meaning. Arguments
that our steps refuse send the step to Python.
"""

import inspect
from typing import Any

from pyshard.transforms._adapters import open_clip, timm, torchvision
from pyshard.transforms._program import Program

_RULES = {**torchvision.RULES, **open_clip.RULES, **timm.RULES}


def compile_step(step: Any, program: Program) -> bool:
    """The program may be left half changed if this fails."""
    rule = _RULES.get(_name_of(step))
    try:
        return rule is not None and rule(step, program)
    except (AttributeError, TypeError, ValueError):
        return False


def steps_inside(step: Any) -> list[Any] | None:
    """The steps of a container that only runs them in turn."""
    name = _name_of(step)
    if name in torchvision.COMPOSERS:
        return list(step.transforms)
    return list(step) if name == "torch.nn.modules.container.Sequential" else None


def _name_of(step: Any) -> str:
    own = getattr(step, "__dict__", {})
    if any(
        map(own.get, ("forward", "transform", "get_params", "_forward_hooks", "_forward_pre_hooks"))
    ):
        return ""  # This instance has been altered.
    named = step if inspect.isfunction(step) else type(step)
    return f"{named.__module__}.{named.__qualname__}"
