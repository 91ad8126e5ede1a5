"""A `Compose` that can be called from Python, and runs the steps that pyshard knows in C++."""

import functools
import io
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import PIL.Image
import torch

from pyshard import _core
from pyshard._base.errors import DataError
from pyshard._base.image_formats import advice_for_file, pillow_formats
from pyshard._core import Motion
from pyshard.transforms._compiler import compile_remaining, composed_steps
from pyshard.transforms._containers import as_list
from pyshard.transforms._files import open_lazily
from pyshard.transforms._images import ImageKind, kind_of, size_of
from pyshard.transforms._lazy import Record, load, record_of
from pyshard.transforms._motion import first_move_with, python_moves
from pyshard.transforms._program import Program
from pyshard.transforms._source import Usage
from pyshard.transforms._step import draw_seed
from pyshard.transforms._watch import EditWatcher

_SKIP_ONE_DRAW = _core.random_horizontal_flip(0)  # It uses up a random value, and never flips.


class Compose:
    """Apply several steps in order, passing each step the result of the previous one.

    The steps that pyshard knows run in C++, on a PIL image, a uint8 tensor or the bytes of an image
    file. Each call seeds their random values with one number from torch's global generator.

    Args:
        transforms: A list of steps from any package, or another package's Compose.
    """

    __slots__ = "__dict__", "__weakref__", "_plan"  # The plan is neither pickled nor compared.
    _plan: "_Plan"

    def __init__(self, transforms: Iterable[Callable[[Any], Any]] | Callable[[Any], Any]) -> None:
        if (
            composed_steps(transforms) is not None
        ):  # Its list is shared, so that edits work as before.
            transforms = getattr(transforms, "transforms", transforms)
        self.transforms = as_list(transforms) if isinstance(transforms, Iterable) else [transforms]

    def __call__(self, image: Any, *others: Any) -> Any:
        if others:  # As in torchvision v2, each step gets all of them. That runs in Python.
            return functools.reduce(lambda x, step: step(*x), self.transforms, (image, *others))
        plan = getattr(self, "_plan", None)
        if plan is None or plan.given is not self.transforms or plan.watcher.sees_change():
            plan = self._plan = _Plan(self.transforms)
        result = plan.run(image)
        return result if record_of(image) else _ordinary(result)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __repr__(self) -> str:
        return f"Compose({self.transforms!r})"


class _Run(NamedTuple):
    """Consecutive steps of a Compose that run in a single call to C++."""

    program: Program
    pipeline: _core.Pipeline
    has_draws: bool
    random_steps: int  # How many of its native steps are random, not counting those inside Views.
    views: list[Compose]  # The Python steps that each part of Views ends with.


class _Plan:
    """The flattened steps of a Compose, with a cache of the groups compiled to C++ so far."""

    def __init__(self, given: list[Any]) -> None:
        self.given, self.watcher, self._steps = given, EditWatcher(given), list(_flatten(given))
        moves = (python_moves(step) for step in self._steps)
        self._moves_at_random = [bool(first_move_with(m, Motion.random)) for m in moves]
        self._runs: dict[tuple[int, ImageKind], _Run | None] = {}
        self._usage = Usage()

    def run(self, value: Any) -> Any:
        position, draws, seed = 0, 0, None
        previous, start, are_moves_native = _latest.call, None, list[bool]()
        while position < len(self._steps):
            if isinstance(value, bytes) and self._run_at(position, ImageKind(3)):
                value = self._open(value)
            run = (kind := kind_of(value)) and self._run_at(position, kind)
            end = position + (len(run.program.native) if run else 1)
            if run and run.has_draws and seed is None:
                seed = draw_seed()
            if moves := sum(self._moves_at_random[position:end]):
                start = start or (seed or _next_seed(), _size_if_image(value))
                are_moves_native += [bool(run)] * moves
            if run:
                value = _run_natively(run, value, seed or 0, draws)
                draws += run.random_steps
            else:
                value = self._steps[position](value)
            position = end
        if start is not None:
            _latest.call = _Call(start, are_moves_native)
            _refuse_misaligned_pair(previous, _latest.call)
        return value

    def _run_at(self, position: int, kind: ImageKind) -> _Run | None:
        if (position, kind) not in self._runs:
            steps = list(itertools.takewhile(_can_be_compiled, self._steps[position:]))
            program = compile_remaining(steps, kind, False)
            program.feeds_python = True  # The result keeps its type, which may be a PIL image.
            draws = sum(step.draws for step in program.steps)
            views = [Compose(view.python) for view in program.views]
            run = _Run(program, program.pipeline(), program.draws, draws, views)
            self._runs[position, kind] = run if program.native else None
        return self._runs[position, kind]

    def _open(self, data: bytes) -> PIL.Image.Image:
        def decode() -> PIL.Image.Image:
            if advice := advice_for_file(data):
                raise PIL.UnidentifiedImageError(advice)
            return PIL.Image.open(io.BytesIO(data), formats=pillow_formats()).convert("RGB")

        return open_lazily(data, "RGB", self._usage, decode) or decode()


def _run_natively(run: _Run, image: Any, seed: int, earlier_draws: int) -> Any:
    source, steps, _, _, read_info = Record.of(image)
    # A step gets the same random values, wherever Python steps divide the Compose.
    steps += (_SKIP_ONE_DRAW,) * earlier_draws
    try:
        output = source.run(source.extended(steps, run.pipeline), seed)
    except DataError as error:
        raise ValueError(str(error)) from None
    images = run.program.images(output, read_info)
    return [rest(i) for rest, i in zip(run.views, images, strict=True)] if run.views else images[0]


def _flatten(steps: Iterable[Any]) -> Iterator[Any]:
    for step in steps:
        yield from [step] if (inner := composed_steps(step)) is None else _flatten(inner)


def _can_be_compiled(step: Any) -> bool:
    return callable(step) and not isinstance(step, type)


def _ordinary(value: Any) -> Any:
    for item in value if type(value) is list else [value]:
        load(item)
    return value


class _Call(NamedTuple):
    """Describes the random crops, flips and warps in one call of a Compose."""

    start: tuple[int, object]  # The random state and the image's size at the first of them.
    are_native: list[bool]


class _Latest(threading.local):
    call: _Call | None = None


_latest = _Latest()


def _refuse_misaligned_pair(first: _Call | None, second: _Call) -> None:
    """Raise if two Compose calls look like an image and its mask, but got different crops.

    That happens if both start from the same random state and image size, but a random crop, flip or
    warp runs in C++ in one call and in Python in the other.
    """
    if first is None or first.start != second.start:
        return
    if any(map(operator.ne, first.are_native, second.are_native)):
        raise ValueError(
            "two calls of pyshard.transforms.Compose started from the same random state, as for an "
            "image and its mask, but they got different crops or flips, because one ran in C++ "
            'and the other in Python. Only "RGB" and "L" images and uint8 tensors run in C++. '
            "Use torchvision's Compose for both, or a pyshard.Mask field"
        )


def _next_seed() -> int:
    """Return the next seed from torch's global generator, without advancing the generator.

    Other threads may be using the generator, so the seed is drawn from a copy.
    """
    return draw_seed(torch.Generator("cpu").set_state(torch.get_rng_state()))


def _size_if_image(value: Any) -> object:
    is_image = isinstance(value, PIL.Image.Image) or (torch.is_tensor(value) and value.dim() > 1)
    return size_of(value) if is_image else None
