"""Runs the Python steps of an image transform, and hands later steps back to C++ if possible.

The type of a Python step's result is only known once the step has run. So the steps after it are
compiled then, once for each kind of image (channel count, and PIL image or tensor) that comes up.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import PIL.Image
import torch

from pyshard import _core
from pyshard._base.torch_utils import through_bytes
from pyshard._fields import pillow
from pyshard._fields.field import Samples
from pyshard._fields.move_check import MoveCheck
from pyshard.transforms._adapters import albumentations
from pyshard.transforms._compiler import compile_remaining
from pyshard.transforms._images import ImageKind, all_kinds, kind_of
from pyshard.transforms._lazy import InfoReader, Record, record_of
from pyshard.transforms._motion import first_move_with, python_moves
from pyshard.transforms._program import Program, step_name
from pyshard.transforms._source import PipelineOutput


class Sample(NamedTuple):
    samples: Samples
    row: int
    extension: str
    shares_batch: bool = True  # False if the sample has several images, which cannot be stacked.

    @property
    def member(self) -> str:
        """What an error message names if the file is at fault."""
        return f"member {self.extension!r}"

    @property
    def transform(self) -> str:
        """What an error message names if a step is at fault."""
        return f"the transform of {self.member}"


class _Output(NamedTuple):
    """Marks a result as the last of its transform, so it can go straight into the batch tensor."""

    views: tuple[int, ...]  # Its position among nested Views.
    has_one_size: bool  # True if the native steps give every sample the same size.


_WHOLE_FIELD = _Output((), False)


class Stage:
    """Consecutive transform steps that run in C++, together with all the steps after them."""

    def __init__(
        self,
        program: Program,
        stream: int,
        check: MoveCheck,
        pipeline: _core.Pipeline | None = None,
    ) -> None:
        self.program, self._stream, self._check = program, stream, check
        self.pipeline = pipeline or program.pipeline(stream)
        self._has_one_size = [shape.size is not None for shape in self.pipeline.shapes]
        self._ends_natively = program.first_with_python is None
        # The stage that follows each Python step, by view, position and kind of image. It is None
        # if the next step is not native.
        self._next: dict[tuple[int, int, ImageKind], Stage | None] = {}
        steps = [step for part in (program, *program.views) for step in part.python if check]
        self._checked = {
            id(s) for s in steps if first_move_with(python_moves(s), _core.Motion.unknown)
        }

    def finish(
        self,
        values: PipelineOutput,
        sample: Sample,
        read_info: InfoReader,
        target: _Output | None = _WHOLE_FIELD,
    ) -> Any:
        """Run the rest of the transform on `values`, the output of this stage's C++ steps.

        Returns the field's value, whose tensors C++ threads may still be writing. `target` says
        where in the batch the result belongs, and is None if another Python step will receive it.
        """
        program, images = self.program, self.program.images(values, read_info)
        if not program.views:
            return self._run_python(0, images[0], sample, self._inside(target, 0))
        inner = None if program.python else target
        images = [
            self._run_python(view + 1, image, sample, self._inside(inner, view))
            for view, image in enumerate(images)
        ]
        return self._run_python(0, images, sample, target) if program.python else images

    def start(self, image: PIL.Image.Image, sample: Sample) -> Any:
        """Run a whole transform whose first step is in Python, and return the field's value."""
        return self._run_python(0, image, sample, self._inside(_WHOLE_FIELD, 0))

    def _inside(self, target: _Output | None, view: int) -> _Output | None:
        return target and _Output(
            (*target.views, view), target.has_one_size or self._has_one_size[view]
        )

    def _run_python(self, part: int, value: Any, sample: Sample, target: _Output | None) -> Any:
        """Run a transform's remaining steps on `value`, starting with its first Python step.

        `part` 0 selects the main transform. `part` n selects the nth transform inside `Views`, the
        step that applies several transforms to one image.
        """
        steps = (self.program.views[part - 1] if part else self.program).python
        for position, step in enumerate(steps, 1):
            is_last = position == len(steps)
            if albumentations.is_step(step):
                seed = _core.draw_seed(
                    int(sample.samples.seeds[sample.row]) ^ self._stream, part, position
                )
                ends = is_last and target is not None
                call: Any = functools.partial(albumentations.call, step, seed=seed, is_last=ends)
            else:
                call = step
            is_checked = id(step) in self._checked
            value = self._check.run(step, call, value) if is_checked else call(value)
            # The threads also turn a lazy image into the final tensor.
            ends_lazily = is_last and target is not None and record_of(value)
            if (not is_last or ends_lazily) and (kind := kind_of(value)):
                if (key := (part, position, kind)) not in self._next:
                    self._next[key] = self._compile(steps[position:], *key, target is None)
                if stage := self._next[key]:
                    return stage._run(value, sample, target)
        if target is None:
            return value
        value = pillow.tensors_for_images(value)
        return _copy_into_batch(value, sample, target) if steps else value

    def _compile(
        self, steps: list[Any], part: int, position: int, kind: ImageKind, feeds_python: bool
    ) -> "Stage | None":
        program = compile_remaining(steps, kind, self.program.channels_last)
        program.feeds_python = feeds_python
        stream = _core.draw_seed(self._stream, part, position)
        return Stage(program, stream, self._check) if program.native or not steps else None

    def _run(self, image: Any, sample: Sample, target: _Output | None) -> Any:
        """Run this stage's steps on an image.

        Only C++ steps that end the transform go to other threads, so Python steps run in order.
        """
        samples, row = sample.samples, sample.row
        source, steps, _, _, read_info = Record.of(image)
        pipeline, seed = source.extended(steps, self.pipeline), int(samples.seeds[row])
        shapes = pipeline.shapes
        sizes = [(s.channels, size.height, size.width) for s in shapes if (size := s.size)]
        if target is None or not self._ends_natively or len(sizes) < len(shapes):
            return self.finish(source.run(pipeline, seed), sample, read_info, target)
        memory = [
            samples.allocate(row, self._key(sample, target, view), size, output.dtype)
            for view, (size, output) in enumerate(zip(sizes, self.program.outputs, strict=True))
        ]
        tensors, slots = zip(*memory, strict=True)
        where = sample.member if source.is_encoded else sample.transform
        arguments = pipeline, seed, slots, tensors
        samples.submit(row, where, source.job(*arguments), lambda: source.pillow_job(*arguments))
        return list(tensors) if self.program.views else tensors[0]

    def _key(self, sample: Sample, target: _Output, view: int) -> tuple[int, ...] | None:
        has_one_size = target.has_one_size or self._has_one_size[view]
        return (*target.views, view) if has_one_size and sample.shares_batch else None


def _copy_into_batch(value: Any, sample: Sample, target: _Output) -> Any:
    """Copy a transform's result into its row of the batch tensor if possible, and return the row.

    The result is still in the CPU's cache at this point, and the next sample can reuse its memory.
    A value that cannot be copied there is returned unchanged.
    """
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    if not (is_plain and target.has_one_size and value.dim() == 3 and value.numel()):
        return value
    if value.requires_grad or value.is_quantized or not sample.shares_batch:
        return value
    slot, raw = sample.samples.allocate(sample.row, target.views, value.shape, value.dtype)
    through_bytes(slot, raw).copy_(value)
    return slot


def _native_continuations(program: Program, kind: ImageKind) -> Iterator[tuple[int, Program]]:
    """Yield each position in a transform's Python steps from which C++ could take over again.

    Each position comes with the compiled steps from there on. This assumes that the step before it
    returns an image of the given `kind` (channel count, and PIL image or tensor).
    """
    for position in range(1, len(program.python)):
        if (rest := compile_remaining(program.python[position:], kind, False)).native:
            yield position, rest


def may_be_random(program: Program) -> bool:
    """Return True if any step of a compiled image transform may need the sample's random seed."""
    rests = (rest for kind in all_kinds() for _, rest in _native_continuations(program, kind))
    return (
        program.draws
        or any(map(albumentations.is_step, program.python))
        or any(map(may_be_random, program.views))
        or any(rest.draws or any(map(may_be_random, rest.views)) for rest in rests)
    )


def describe_steps(program: Program) -> list[str]:
    """List which steps of an image transform run in C++ and which in Python, for `repr`.

    This assumes that Python steps keep the image's type and number of channels.
    """
    native = [step_name(step) for step in program.native]
    if program.views:
        views = (", ".join(describe_steps(view)) for view in program.views)
        native[-1] += f"[{', '.join(f'({view})' for view in views)}]"
    may_resume = program.dtype == torch.uint8 and not program.views
    end, rest = (
        next(_native_continuations(program, program.kind), (None, None))
        if may_resume
        else (None, None)
    )
    groups = {"native": native, "python": [step_name(step) for step in program.python[:end]]}
    parts = [f"{label}=[{', '.join(names)}]" for label, names in groups.items() if names]
    return parts + (describe_steps(rest) if rest else [])
