"""Divides a transform into the steps that run natively and those that follow in Python."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pyshard import _core
from pyshard.transforms import _foreign
from pyshard.transforms._containers import Views
from pyshard.transforms._step import DTYPES, Compose, Step


class Program:
    """Steps compile themselves into this, which tracks what the image is after each.

    The native path keeps 8-bit pixels to the end. Steps on tensors only change how those are
    written: as `dtype`, and for floats as ``level * scale + bias``.
    """

    def __init__(self, transform: Any, channels: int, channels_last: bool) -> None:
        self.channels = channels
        self.channels_last = channels_last
        self.is_tensor: bool = False
        self.dtype = torch.uint8
        self.scale = np.ones(3)
        self.bias = np.zeros(3)
        self.erased = False  # Erasing happens after the writing, so only more of it can follow.
        self.wrap: Callable[[Any], Any] | None = (
            None  # Gives a tensor the class that it would have.
        )
        self.is_branch = False
        self._start(transform)

    def _start(self, transform: Any) -> None:
        self.steps: list[_core.Step] = []
        self.views: list[Program] = []
        self.native: list[Callable[[Any], Any]] = []
        self.python: list[Callable[[Any], Any]] = []
        for step in _flatten(transform):
            if self.views and not self.python and _is_ours(step):
                raise TypeError(
                    f"Views gives a list, so put {type(step).__name__} inside each view"
                )
            compiled = not self.python and not self.views and self._compile(step)
            (self.native if compiled else self.python).append(step)

    def branch(self, transform: Any) -> "Program":
        """A program for `transform` that starts from what the image is now."""
        other = copy.copy(self)
        other.is_branch = True
        other._start(transform)
        return other

    def snapshot(self) -> list[Any]:
        """The same transform, with the native steps copied as they are now."""
        if not self.views:
            return [*copy.deepcopy(self.native), *self.python]
        views = Views([view.snapshot() for view in self.views])
        return [*copy.deepcopy(self.native[:-1]), views, *self.python]

    def add(self, step: _core.Step, *, on_tensors: bool = False) -> bool:
        """Append a step on PIL images. With `on_tensors`, it means the same on any tensor."""
        if self.erased or (self.is_tensor and not on_tensors):
            return False
        self.steps = [*self.steps, step]
        return True

    def _compile(self, step: Any) -> bool:
        if _is_ours(step):
            return bool(step._compile(self))
        before = dict(vars(self))  # Steps replace attributes, and never change them in place.
        if _foreign.compile_step(step, self):
            return True
        vars(self).update(before)
        return False

    @property
    def outputs(self) -> list["Program"]:
        return self.views or [self]

    @property
    def first_python_step(self) -> Callable[[Any], Any] | None:
        return next((step for part in (*self.views, self) for step in part.python), None)

    @property
    def draws(self) -> bool:
        return any(step.draws for part in (self, *self.views) for step in part.steps)

    def gives_pil(self, output: "Program") -> bool:
        return not output.is_tensor and bool(output.python or self.python)

    def pipeline(self, options: _core.DecodeOptions, stream: int) -> _core.Pipeline:
        views = []
        for output in self.outputs:
            interleaved = self.channels_last or self.gives_pil(output)
            format = _core.Format(
                DTYPES[output.dtype], interleaved, output.scale.tolist(), output.bias.tolist()
            )
            views.append(_core.View(output.steps if self.views else [], format))
        return _core.Pipeline(options, self.steps, views, stream)


def _is_ours(step: object) -> bool:
    """A user's subclass may do anything, so it does not count."""
    return isinstance(step, Step) and type(step).__module__.startswith(f"{__package__}.")


def _flatten(transform: Any) -> Iterator[Any]:
    if type(transform) is Compose:
        transform = transform.transforms
    elif (inner := _foreign.steps_inside(transform)) is not None:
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
