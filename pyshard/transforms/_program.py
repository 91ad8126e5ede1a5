"""A transform, divided into the steps that run natively and those that follow in Python."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pyshard import _core

DTYPES = {
    torch.uint8: _core.Dtype.uint8,
    torch.float32: _core.Dtype.float32,
    torch.float16: _core.Dtype.float16,
    torch.bfloat16: _core.Dtype.bfloat16,
}


class Program:
    """Steps compile themselves into this, which tracks what the image is after each.

    The native path keeps 8-bit pixels to the end. Steps on tensors only change how those are
    written: as `dtype`, and for floats as ``level * scale + bias``.
    """

    def __init__(
        self,
        transform: Any,
        channels: int,
        channels_last: bool,
        add_steps: Callable[["Program", Any], object],
    ) -> None:
        self._add_steps = add_steps
        self.channels = channels
        self.channels_last = channels_last
        self.is_tensor: bool = False
        self.dtype = torch.uint8
        self.scale = np.ones(3)
        self.bias = np.zeros(3)
        self.erased = False  # Erasing happens after the writing, so only more of it can follow.
        self.wrap: Callable[[Any], Any] | None = None  # Gives a tensor its subclass.
        self.is_branch = False
        self._start(transform)

    def _start(self, transform: Any) -> None:
        self.steps: list[_core.Step] = []
        self.views: list[Program] = []
        self.native: list[Callable[[Any], Any]] = []
        self.python: list[Callable[[Any], Any]] = []
        self._add_steps(self, transform)

    def branch(self, transform: Any) -> "Program":
        """A program for `transform` that starts from what the image is now."""
        other = copy.copy(self)
        other.is_branch = True
        other._start(transform)
        return other

    def add(self, step: _core.Step, *, on_tensors: bool = False) -> bool:
        """Append a step on PIL images. With `on_tensors`, it means the same on any tensor."""
        if self.erased or (self.is_tensor and not on_tensors):
            return False
        self.steps = [*self.steps, step]
        return True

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
