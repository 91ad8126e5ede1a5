"""A transform, divided into the steps that run natively and those from the first that does not."""

import copy
import enum
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard.transforms import _pillow
from pyshard.transforms._pillow import Info

DTYPES = {
    torch.uint8: _core.Dtype.uint8,
    torch.float32: _core.Dtype.float32,
    torch.float16: _core.Dtype.float16,
    torch.bfloat16: _core.Dtype.bfloat16,
}

Values = list[tuple[NDArray[np.uint8], int, int]]  # Each view's bytes, height and width.


class NotNative(Exception):
    """Why a step must run in Python, and what would change that. It reads on from "because"."""


class Dialect(enum.Enum):
    """Whose step is being compiled, as the way in which it rounds on a uint8 tensor."""

    OURS = _core.Arithmetic.pillow
    V1 = _core.Arithmetic.torch_v1
    V2 = _core.Arithmetic.torch_v2


class Kind(NamedTuple):
    """An image of 8-bit pixels, which is what native steps can start from."""

    channels: int
    is_tensor: bool = False
    wrap: Callable[[Any], Any] | None = None  # Gives a tensor its subclass.


class Program:
    """Steps compile themselves into this, which tracks what the image is after each.

    The native path keeps 8-bit pixels to the end. Steps on floats only change how those are
    written: as `dtype`, and as ``level * scale + bias``. Steps replace attributes, and never
    change them in place.
    """

    def __init__(
        self,
        transform: Any,
        kind: Kind,
        channels_last: bool,
        add_steps: Callable[["Program", Any], object],
    ) -> None:
        self._add_steps = add_steps
        self.channels, self.is_tensor, self.wrap = self.start = kind
        self.channels_last = channels_last
        self.dtype = torch.uint8
        self.scale = np.ones(3)
        self.bias = np.zeros(3)
        self.erased = False  # Floats are erased after the writing, so only more of that can follow.
        self.dialect = Dialect.OURS
        self.is_branch = False
        self.feeds_python = False  # Whether steps of another program follow.
        self._begin(transform)

    def _begin(self, transform: Any) -> None:
        self.steps: list[_core.Step] = []
        self.views: list[Program] = []
        self.native: list[Callable[[Any], Any]] = []
        self.motions: list[_core.Motion] = []  # One for each of `native`.
        self.python: list[Callable[[Any], Any]] = []
        self.reason = ""  # Why the first of those is not native.
        self._add_steps(self, transform)

    def branch(self, transform: Any) -> "Program":
        """A program for `transform` that starts from what the image is now."""
        other = copy.copy(self)
        other.is_branch = True
        other._begin(transform)
        return other

    def add(self, step: _core.Step, *, on_floats: bool = False) -> None:
        """Append a step on 8-bit pixels. With `on_floats`, it means the same on any tensor."""
        self.require_unerased()
        if self.dtype != torch.uint8 and not on_floats:
            raise NotNative("it comes after the conversion to floats; move it before that")
        self.append(step)

    def append(self, step: _core.Step) -> None:
        self.steps = [*self.steps, step]

    def require_unerased(self) -> None:
        if self.erased:
            raise NotNative("it comes after erasing; put the erasing last")

    def options(self, transforms: Iterable[Any], *, keep_kind: bool) -> list[list[_core.Step]]:
        """The steps of alternatives, which must agree on what the image is afterwards."""
        branches = [self.branch(transform) for transform in transforms]
        for branch in branches:
            if branch.python:
                inner = step_name(branch.python[0])
                raise NotNative(f"it holds {inner}, which cannot because {branch.reason}")
        like = self if keep_kind else branches[0]
        if any(branch._state() != like._state() for branch in branches):
            raise NotNative(
                "it may or may not change the image's type, channels or range; move that step out"
            )
        self.channels, self.is_tensor, self.wrap = like.kind
        self.dtype, self.scale, self.bias = like.dtype, like.scale, like.bias
        self.erased = any(branch.erased for branch in branches)
        return [branch.steps for branch in branches]

    def _state(self) -> tuple[object, ...]:
        return self.kind, self.dtype, self.scale.tolist(), self.bias.tolist()

    @property
    def kind(self) -> Kind:
        return Kind(self.channels, self.is_tensor, self.wrap)

    @property
    def arithmetic(self) -> _core.Arithmetic:
        return self.dialect.value if self.is_tensor else _core.Arithmetic.pillow

    @property
    def outputs(self) -> list["Program"]:
        return self.views or [self]

    @property
    def first_with_python(self) -> "Program | None":
        return next((part for part in (*self.views, self) if part.python), None)

    @property
    def draws(self) -> bool:
        return any(step.draws for part in (self, *self.views) for step in part.steps)

    @property
    def gives_pil(self) -> bool:
        """Whether a Python step receives a PIL image from the native steps."""
        return any(map(self._gives_pil, self.outputs))

    def _gives_pil(self, output: "Program") -> bool:
        return not output.is_tensor and self._is_for_python(output)

    def _is_for_python(self, output: "Program") -> bool:
        return bool(output.python or self.python or self.feeds_python)

    def pipeline(
        self, stream: int = 0, options: _core.DecodeOptions | None = None
    ) -> _core.Pipeline:
        """Without `options`, it is for pixels that are decoded already."""
        options = options or _core.DecodeOptions(self.start.channels, False, None, 0.0, 2**62)
        views = []
        for output in self.outputs:
            padded, line = self._gives_pil(output), (output.scale.tolist(), output.bias.tolist())
            format = _core.Format(DTYPES[output.dtype], self.channels_last or padded, *line, padded)
            views.append(_core.View(output.steps if self.views else [], format))
        return _core.Pipeline(options, self.steps, views, stream)

    def images(self, values: Values, info: Info | None = None) -> list[Any]:
        """What the pipeline gave, as the next step expects it, or else as tensors.

        Each PIL image gets a copy of `info`.
        """
        images: list[Any] = []
        for output, (flat, height, width) in zip(self.outputs, values, strict=True):
            if self._gives_pil(output):
                images.append(_pillow.from_pixels(flat.reshape(height, width, -1), info))
                continue
            tensor = torch.from_numpy(flat).view(output.dtype)
            if self.channels_last:
                tensor = tensor.view(height, width, -1).permute(2, 0, 1)
            else:
                tensor = tensor.view(-1, height, width)
            wrap = output.wrap if self._is_for_python(output) else None
            images.append(wrap(tensor) if wrap else tensor)
        return images


def step_name(step: object) -> str:
    return getattr(step, "__name__", None) or type(step).__name__
