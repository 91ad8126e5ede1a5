"""How the steps of a transform move pixels.

Native steps declare it themselves. Of the steps that run in Python, only the exact classes and
functions of known packages are trusted. Any other step has `Motion.unknown`, whatever its name.
"""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pyshard._core import Motion
from pyshard.transforms import _adapters
from pyshard.transforms._adapters import albumentations
from pyshard.transforms._adapters.rule import name_of
from pyshard.transforms._compiler import compile_rest
from pyshard.transforms._convert import ToTensor
from pyshard.transforms._program import Kind, Program, step_name

_PACKAGES = ("pyshard.transforms", "torchvision.", "timm.", "open_clip.", "torch.nn.")
_IN_SEQUENCE = ("Compose", "Views")
_AT_RANDOM = ("RandomApply", "RandomChoice", "RandomOrder")
# The steps of those packages that have no native version, or none for some of their arguments.
_DECLARED = {
    name: motion
    for names, motion in {
        """ColorJitter ConvertImageDtype GaussianBlur GaussianNoise JPEG Normalize
        RandomChannelPermutation RandomErasing RandomPhotometricDistort RandomSolarize ToDtype
        ToNumpy ToPILImage ToTensor autocontrast convert_image_dtype equalize invert pil_to_tensor
        rgb_to_grayscale to_dtype to_grayscale to_image to_pil_image to_tensor""": Motion.none,
        "Resize": Motion.resize,
        "Pad": Motion.pad,
        "CenterCrop FiveCrop TenCrop": Motion.crop,
        "RandomCrop RandomIoUCrop RandomResizedCrop": Motion.crop | Motion.random,
        "RandomZoomOut": Motion.pad | Motion.random,
        "RandomHorizontalFlip": Motion.mirror | Motion.random,
        """AutoAugment ElasticTransform RandAugment RandomAffine RandomPerspective RandomRotation
        RandomVerticalFlip TrivialAugmentWide""": Motion.warp | Motion.random,
    }.items()
    for name in names.split()
}


class Move(NamedTuple):
    """A step that may move pixels."""

    step: Any
    motion: Motion
    is_native: bool  # Whether it runs before any Python step, so that a Geometry records it.

    @property
    def name(self) -> str:
        """For a container, the names of the steps inside it that move pixels."""
        steps = [move.step for move in python_moves(self.step)] or [self.step]
        return ", ".join(dict.fromkeys(map(step_name, steps)))


def moves_in(program: Program) -> list[Move]:
    moves = []
    for part in (program, *program.views):
        native = zip(part.native, part.motions, strict=True)
        moves += [Move(step, motion, True) for step, motion in native if motion]
        moves += python_moves(part.python)
    return moves


def python_moves(transform: Any) -> list[Move]:
    """For a transform that runs in Python. The steps inside containers are listed one by one."""
    if not callable(transform):
        steps = transform if isinstance(transform, Sequence) else ()
        return [move for step in steps for move in python_moves(step)]
    return [move for move in _moves_of(transform) if move.motion]


def first_with(moves: Iterable[Move], motion: Motion) -> Move | None:
    """The first move that has any of the flags in `motion`."""
    return next((move for move in moves if move.motion & motion), None)


def _moves_of(step: Any) -> Iterator[Move]:
    module, _, name = name_of(step).rpartition(".")
    is_known = module.startswith(_PACKAGES)
    if (inner := _adapters.steps_inside(step)) is None:
        inner = albumentations.steps_inside(step)
    is_random = albumentations.chooses_steps(step)
    if is_known and name in (*_IN_SEQUENCE, *_AT_RANDOM):
        inner, is_random = list(step.transforms), name in _AT_RANDOM
    if inner is not None:
        for move in python_moves(inner):
            yield move._replace(motion=move.motion | Motion.random) if is_random else move
    elif albumentations.is_step(step):
        yield Move(step, albumentations.motion_of(step), False)
    elif is_known and (motion := _native_motion(step)) is not None:
        yield Move(step, motion, False)
    elif is_known and name in _DECLARED:
        yield Move(step, _DECLARED[name], False)
    else:  # A subclass may do whatever its base classes do, and more.
        bases = [base for base in type(step).__mro__ if base.__module__.startswith(_PACKAGES)]
        inherited = (_DECLARED.get(base.__qualname__, Motion.none) for base in bases)
        yield Move(step, functools.reduce(operator.or_, inherited, Motion.unknown), False)


def _native_motion(step: Any) -> Motion | None:
    """What the native version of the step declares, if it has one for a PIL image or a tensor."""
    for steps in ([step], [ToTensor(), step]):
        if not (program := compile_rest(steps, Kind(3), False)).python:
            return program.motions[-1]
    return None
