"""Divides a transform into the steps that run natively and those that follow in Python."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from pyshard import _core
from pyshard.transforms._step import Compose, Step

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

    def __init__(self, transform: Any, channels: int, channels_last: bool) -> None:
        self.steps: list[_core.Step] = []
        self.channels = channels
        self.is_tensor = False
        self.dtype = torch.uint8
        self.scale = np.ones(3)
        self.bias = np.zeros(3)
        self._channels_last = channels_last

        self.native: list[Callable[[Any], Any]] = []
        self.python: list[Callable[[Any], Any]] = []
        for step in _flatten(transform):
            compiled = not self.python and _is_ours(step) and step._compile(self)
            (self.native if compiled else self.python).append(step)

    @property
    def gives_pil(self) -> bool:
        return bool(self.python) and not self.is_tensor

    @property
    def draws(self) -> bool:
        return any(step.draws for step in self.steps)

    def add(self, step: _core.Step, *, on_tensors: bool = False) -> bool:
        """Append a step on PIL images. With `on_tensors`, it means the same on any tensor."""
        if self.is_tensor and not on_tensors:
            return False
        self.steps.append(step)
        return True

    def pipeline(self, options: _core.DecodeOptions, stream: int) -> _core.Pipeline:
        interleaved = self._channels_last or self.gives_pil
        output = _core.Format(
            DTYPES[self.dtype], interleaved, self.scale.tolist(), self.bias.tolist()
        )
        return _core.Pipeline(options, self.steps, output, stream)


def _is_ours(step: object) -> bool:
    """A user's subclass may do anything, so it does not count."""
    return isinstance(step, Step) and type(step).__module__.startswith(f"{__package__}.")


def _flatten(transform: Any) -> Iterator[Any]:
    if type(transform) is Compose:
        transform = transform.transforms
    if isinstance(transform, type):
        raise TypeError(f"a step must be an instance: write {transform.__name__}()")
    if callable(transform):
        yield transform
    elif isinstance(transform, Sequence) and not isinstance(transform, (str, bytes)):
        for step in transform:
            yield from _flatten(step)
    elif transform is not None:
        raise TypeError(f"transform must be a callable or a list of them, not {transform!r}")
