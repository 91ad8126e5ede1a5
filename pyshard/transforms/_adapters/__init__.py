"""The steps of other packages, restated as ours. Each package has a file of rules.

They are told by their exact module and name, and those packages are never imported. A rule takes a
step and a program, and adds the step with exactly its meaning, or raises NotNative. Arguments that
our steps refuse send the step to Python too.
"""

from typing import Any

from pyshard.transforms._adapters import albumentations, open_clip, timm, timm_augment, torchvision
from pyshard.transforms._adapters.rule import name_of
from pyshard.transforms._program import Dialect, NotNative, Program, step_name

_RULES = {**torchvision.RULES, **open_clip.RULES, **timm.RULES, **timm_augment.RULES}


def compile_step(step: Any, program: Program) -> None:
    """The program may be left half changed if this raises."""
    name = name_of(step)
    if name not in _RULES:
        raise NotNative(_why_unknown(step, name, program))
    # The other packages call the functions of the first version.
    program.dialect = Dialect.V2 if name.startswith(torchvision.V2) else Dialect.V1
    try:
        _RULES[name](step, program)
    except (AttributeError, LookupError) as error:
        raise NotNative(f"pyshard does not know this version of it ({error})") from None
    except (TypeError, ValueError, ArithmeticError) as error:
        raise NotNative(f"the native step is narrower: {error}") from None


def steps_inside(step: Any) -> list[Any] | None:
    """The steps of a container that only runs them in turn."""
    name = name_of(step)
    if name in torchvision.COMPOSERS:
        return list(step.transforms)
    return list(step) if name == "torch.nn.modules.container.Sequential" else None


def _why_unknown(step: Any, name: str, program: Program) -> str:
    bases = [f"{base.__module__}.{base.__qualname__}" for base in type(step).__mro__]
    if not name:
        return "it has a hook or a replaced method; make that a step of its own"
    if any(base.startswith("transformers.") for base in bases):
        return (
            "it is a bare Hugging Face processor; pyshard.transforms.Processor(processor) gives "
            "its pixel_values, natively for the common ones"
        )
    if albumentations.is_step(step):
        return "albumentations runs in Python; torchvision's steps of the same meaning are native"
    if any(base in _RULES or base.startswith("pyshard.transforms.") for base in bases[1:]):
        return "it is a subclass, which may do anything; use the base class if that is enough"
    if "blur" in step_name(step).lower():
        return (
            "pyshard does not know it; if it is Pillow's GaussianBlur filter, "
            "pyshard.transforms.PillowGaussianBlur(radius=(0.1, 2.0), p=...) is the same"
        )
    advice = "pyshard does not know it; use a step of pyshard.transforms if one does the same"
    if program.native or program.is_tensor:
        return advice
    return f'{advice}, and leave out a conversion to RGB, which mode="RGB" has made'
