"""Finds out whether each step of an image transform may crop, resize, pad, flip or warp.

Masks and `Geometry` fields need to know, because they must stay aligned with the image. Such a
change of geometry is called a motion.

Steps that run in C++ declare their motion. A step that runs in Python is trusted only if it is an
exact class or function of a known library. Any other step has `Motion.unknown`, whatever its name
is.
"""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pyshard._core import Motion
from pyshard.transforms._adapters import albumentations
from pyshard.transforms._compiler import compile_remaining, composed_steps
from pyshard.transforms._convert import ToTensor
from pyshard.transforms._images import ImageKind
from pyshard.transforms._program import STEP_PACKAGES, Program, import_path, step_name

_KNOWN_PACKAGES = (*STEP_PACKAGES, "torch.nn.")
_FIXED_CONTAINERS = ("Compose", "Views")
_RANDOM_CONTAINERS = ("RandomApply", "RandomChoice", "RandomOrder")
# The motion of known steps that have no native version, or have none for some arguments.
_DECLARED_MOTIONS = {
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
    """A transform step that may crop, resize, pad, flip or warp an image, and which of those."""

    step: Any
    motion: Motion
    is_native: bool  # True if the step runs before all Python steps, so a Geometry records it.

    @property
    def name(self) -> str:
        """The step's name or, for a `Compose`, the names of its steps that may change geometry."""
        steps = [move.step for move in python_moves(self.step)] or [self.step]
        return ", ".join(dict.fromkeys(map(step_name, steps)))


def moves_in(program: Program) -> list[Move]:
    """List the steps of an image transform that may crop, resize, pad, flip or warp the image.

    This includes both the steps that run in C++ and those that run in Python.
    """
    moves = []
    for part in (program, *program.views):
        native = zip(part.native, part.motions, strict=True)
        moves += [Move(step, motion, True) for step, motion in native if motion]
        moves += python_moves(part.python)
    return moves


def python_moves(transform: Any) -> list[Move]:
    """List the steps of a Python transform that may crop, resize, pad, flip or warp the image.

    This looks inside containers such as `Compose` and `RandomApply`.
    """
    if not callable(transform):
        steps = transform if isinstance(transform, Sequence) else ()
        return [move for step in steps for move in python_moves(step)]
    return [move for move in _moves_of(transform) if move.motion]


def first_move_with(moves: Iterable[Move], motion: Motion) -> Move | None:
    """Return the first step that does one of the things in `motion`, such as crop, or None."""
    return next((move for move in moves if move.motion & motion), None)


def _moves_of(step: Any) -> Iterator[Move]:
    module, _, name = import_path(step).rpartition(".")
    is_known = module.startswith(_KNOWN_PACKAGES)
    if is_known and name in (*_FIXED_CONTAINERS, *_RANDOM_CONTAINERS):
        inner, is_random = list(step.transforms), name in _RANDOM_CONTAINERS
    elif albumentations.is_container(step):
        inner, is_random = list(step.transforms), albumentations.is_random_container(step)
    elif (steps := composed_steps(step)) is not None:
        inner, is_random = steps, False
    else:
        yield Move(step, _motion_of(step, name if is_known else None), False)
        return
    for move in python_moves(inner):
        yield move._replace(motion=move.motion | Motion.random) if is_random else move


def _motion_of(step: Any, known_name: str | None) -> Motion:
    """Return flags that say whether a step may crop, resize, pad, flip or warp the image.

    `known_name` is the step's name in a library such as torchvision, or None for a user's own step.
    """
    if albumentations.is_step(step):
        return albumentations.motion_of(step)
    if known_name is not None:
        # Ask the native version, which may exist only for a PIL image or only for a tensor.
        for steps in ([step], [ToTensor(), step]):
            if not (program := compile_remaining(steps, ImageKind(3), False)).python:
                return program.motions[-1]
        if known_name in _DECLARED_MOTIONS:
            return _DECLARED_MOTIONS[known_name]
    # A subclass may crop, flip or warp as its base classes do, and in other ways too.
    bases = [base for base in type(step).__mro__ if base.__module__.startswith(_KNOWN_PACKAGES)]
    inherited = (_DECLARED_MOTIONS.get(base.__qualname__, Motion.none) for base in bases)
    return functools.reduce(operator.or_, inherited, Motion.unknown)
