"""Divides a transform between C++ and Python."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from pyshard._core import Motion
from pyshard.transforms import _adapters
from pyshard.transforms._program import Dialect, Kind, NotNative, Program
from pyshard.transforms._step import Compose, Step


def compile_transform(transform: Any, kind: Kind, channels_last: bool) -> Program:
    """Raises if our own steps do not fit together."""
    return Program(transform, kind, channels_last, functools.partial(_add_steps, (NotNative,)))


def compile_rest(steps: Sequence[Any], kind: Kind, channels_last: bool) -> Program:
    """For what follows a step in Python. One that does not fit says so itself, once it is run."""
    refusals = NotNative, TypeError, ValueError
    return Program(steps, kind, channels_last, functools.partial(_add_steps, refusals))


def _add_steps(refusals: tuple[type[Exception], ...], program: Program, transform: Any) -> None:
    steps = list(_flatten(transform))
    for position, step in enumerate(steps):
        before = dict(vars(program))
        try:
            _compile(step, program)
        except refusals as refusal:
            vars(program).update(before, python=steps[position:], reason=str(refusal))
            return
        added = (each.motion for each in program.steps[len(before["steps"]) :])
        program.native.append(step)
        program.motions.append(functools.reduce(operator.or_, added, Motion.none))


def _compile(step: Any, program: Program) -> None:
    # A user's subclass may do anything, so it does not count.
    is_ours = isinstance(step, Step) and type(step).__module__ == "pyshard.transforms"
    if program.views and is_ours:
        raise TypeError(f"Views gives a list, so put {type(step).__name__} inside each view")
    if program.views:
        raise NotNative("it takes the list that Views gives")
    if is_ours:
        program.dialect = Dialect.OURS
        step._validated()._compile(program)
    else:
        _adapters.compile_step(step, program)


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
