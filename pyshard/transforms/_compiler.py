"""Splits an image transform into steps that run in C++ and steps that run in Python.

The result is a `Program`. The steps of other libraries are recognized by their exact module and
name, so those libraries are never imported. `_adapters` translates each such step to C++.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from pyshard._core import Motion
from pyshard.transforms._adapters import albumentations, timm, torchvision
from pyshard.transforms._advice import compose_advice
from pyshard.transforms._images import ImageKind
from pyshard.transforms._program import (
    OWN_COMPOSE,
    STEP_PACKAGES,
    NotNative,
    Origin,
    Program,
    import_path,
    step_name,
)
from pyshard.transforms._step import Step

_RULES = {**torchvision.RULES, **timm.RULES}


def compile_transform(transform: Any, kind: ImageKind, channels_last: bool) -> Program:
    """Split a step, a list of steps or a Compose into a C++ part and a Python part.

    `kind` gives the input image's channel count and type (PIL image or tensor). Raises TypeError or
    ValueError if a pyshard step cannot accept the previous step's result.
    """
    return Program(transform, kind, channels_last, functools.partial(_compile_steps, (NotNative,)))


def compile_remaining(steps: Sequence[Any], kind: ImageKind, channels_last: bool) -> Program:
    """Split the transform steps that follow a Python step into a C++ part and a Python part.

    `kind` gives the channel count and type of the image that the Python step returns. A step that
    cannot accept its input is left to Python, where it raises its own error if it runs.
    """
    errors = NotNative, TypeError, ValueError
    return Program(steps, kind, channels_last, functools.partial(_compile_steps, errors))


def composed_steps(step: Any) -> list[Any] | None:
    """Return the steps inside a Compose or an `nn.Sequential`, or None for any other object."""
    if (path := import_path(step)) == OWN_COMPOSE or path in torchvision.COMPOSE_CLASSES:
        return list(step.transforms)
    return list(step) if path == "torch.nn.modules.container.Sequential" else None


def _compile_steps(errors: tuple[type[Exception], ...], program: Program, transform: Any) -> None:
    """Add a transform's steps to `program` as C++ steps, for as long as that is possible.

    The first step that raises one of `errors`, and all steps after it, are left to Python.
    """
    steps = list(_flatten(transform))
    for position, step in enumerate(steps):
        before = dict(vars(program))
        try:
            _compile_step(step, program)
        except errors as error:  # The step may have been added in part, so roll it back.
            vars(program).update(before, python=steps[position:], reason=str(error))
            return
        motions = (added.motion for added in program.steps[len(before["steps"]) :])
        program.native.append(step)
        program.motions.append(functools.reduce(operator.or_, motions, Motion.none))


def _flatten(transform: Any) -> Iterator[Any]:
    if (inner := composed_steps(transform)) is not None:
        transform = inner
    if isinstance(transform, type):
        name = transform.__name__
        raise TypeError(f"the transform contains the class {name}. For an instance, write {name}()")
    if callable(transform):
        yield transform
    elif isinstance(transform, Sequence) and not isinstance(transform, (str, bytes)):
        for step in transform:
            yield from _flatten(step)
    elif transform is not None:
        raise TypeError(f"transform must be a callable or a list of callables, not {transform!r}")


def _compile_step(step: Any, program: Program) -> None:
    # A user's subclass is excluded, because it may behave differently from its base class.
    is_pyshard_step = isinstance(step, Step) and type(step).__module__ == "pyshard.transforms"
    if program.views and is_pyshard_step:
        raise TypeError(
            f"{step_name(step)} comes after Views, which returns a list of images instead of one "
            "image. Put the step inside each view"
        )
    if program.views:
        raise NotNative("the step comes after Views, so its input is a list instead of one image")
    if is_pyshard_step:
        program.origin = Origin.PYSHARD
        step._validated()._compile(program)
        return
    if (path := import_path(step)) not in _RULES:
        raise NotNative(_why_no_rule(step, program))
    # timm and open_clip call the functions of torchvision v1.
    is_v2 = path.startswith(torchvision.V2)
    program.origin = Origin.TORCHVISION_V2 if is_v2 else Origin.TORCHVISION_V1
    try:
        _RULES[path](step, program)
    except (AttributeError, LookupError) as error:
        raise NotNative(f"pyshard does not support this version of the step ({error})") from None
    except (TypeError, ValueError, ArithmeticError) as error:
        raise NotNative(
            f"pyshard's C++ implementation rejects the step's arguments: {error}"
        ) from None


def _why_no_rule(step: Any, program: Program) -> str:
    """Explain why pyshard has no C++ version of a transform step, and suggest a replacement."""
    classes = [f"{cls.__module__}.{cls.__qualname__}" for cls in type(step).__mro__]
    if not import_path(step) and classes[0].startswith((*STEP_PACKAGES, "torch.nn.")):
        return "the step has a hook or a replaced method. Move that code into a separate step"
    if advice := compose_advice(step):
        return advice
    if any(cls.startswith("transformers.") for cls in classes):
        return (
            "the step is a Hugging Face processor. Wrap it as pyshard.transforms.Processor("
            "processor), which returns its pixel_values and runs the common processors natively"
        )
    if albumentations.is_step(step):
        return (
            "pyshard has no C++ implementation of albumentations. Use the equivalent torchvision "
            "steps instead"
        )
    if any(cls in _RULES or cls.startswith("pyshard.transforms.") for cls in classes[1:]):
        return (
            "the step is a subclass of a known step, and may behave differently. Use the base "
            "class if it does the same"
        )
    reason = "pyshard does not recognize the step"
    if program.is_tensor:
        return f"{reason}. Use an equivalent from pyshard.transforms if there is one"
    return (
        f"{reason}. The step's calls of crop, resize and Pillow's GaussianBlur are native "
        "(they run in C++) even so. If the step only converts to RGB, remove it, as the image has "
        "been converted already"
    )
