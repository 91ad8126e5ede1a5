"""Divides a transform between C++ and Python."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from pyshard.transforms import _adapters
from pyshard.transforms._containers import Views
from pyshard.transforms._program import Program
from pyshard.transforms._step import Compose, Step


def compile_transform(transform: Any, channels: int, channels_last: bool) -> Program:
    return Program(transform, channels, channels_last, _add_steps)


def snapshot(program: Program) -> list[Any]:
    """The same transform, with the native steps copied as they are now."""
    if not program.views:
        return [*copy.deepcopy(program.native), *program.python]
    views = Views(map(snapshot, program.views))
    return [*copy.deepcopy(program.native[:-1]), views, *program.python]


def _add_steps(program: Program, transform: Any) -> None:
    for step in _flatten(transform):
        if program.views and not program.python and _is_ours(step):
            raise TypeError(f"Views gives a list, so put {type(step).__name__} inside each view")
        compiled = not program.python and not program.views and _compile(step, program)
        (program.native if compiled else program.python).append(step)


def _compile(step: Any, program: Program) -> bool:
    if _is_ours(step):
        return bool(step._compile(program))
    before = dict(vars(program))  # Steps replace attributes, and never change them in place.
    if _adapters.compile_step(step, program):
        return True
    vars(program).update(before)
    return False


def _is_ours(step: object) -> bool:
    """A user's subclass may do anything, so it does not count."""
    return isinstance(step, Step) and type(step).__module__ == "pyshard.transforms"


def _flatten(transform: Any) -> Iterator[Any]:
    if type(transform) is Compose:
        transform = transform.transforms
    elif (inner := _adapters.steps_inside(transform)) is not None:
        transform = inner
    if isinstance(transform, type):
        raise TypeError(f"a step must be an instance: write {transform.__name__}()")
    if callable(transform):
        yield transform
    elif isinstance(transform, Sequence) and not isinstance(transform, (str, bytes)):
        for step in transform:
            yield from _flatten(step)
    elif transform is not None:
        raise TypeError(f"transform must be a callable or a list of them, not {transform!r}")
