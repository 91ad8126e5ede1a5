"""Takes an image through the steps in Python, and back to the native threads after them.

What a step in Python gives is only known once it has run. So the steps after it are compiled then,
for each kind of image that comes up.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import PIL.Image
import torch

from pyshard import _core
from pyshard._fields import pillow
from pyshard._fields.field import Rows
from pyshard._fields.move_check import MoveCheck
from pyshard.transforms._adapters import albumentations
from pyshard.transforms._compiler import compile_rest
from pyshard.transforms._functional import all_kinds, kind_of, pixels_of
from pyshard.transforms._motion import first_with, python_moves
from pyshard.transforms._pillow import Info
from pyshard.transforms._program import Kind, Program, Values, step_name


class Sample(NamedTuple):
    rows: Rows
    name: Any  # The field's.
    i: int
    where: str  # For its errors.


class _Place(NamedTuple):
    """Of a value on which no more Python will run, and which may so go straight into the batch."""

    views: tuple[int, ...]
    has_one_size: bool  # As far as the native steps show.


_WHOLE = _Place((), False)


class Stage:
    """A program's native steps, and all that follows them. An edit calls for a new stage."""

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
        # By view, position and kind: the stage, if it has a native step.
        self._next: dict[tuple[int, int, Kind], Stage | None] = {}
        steps = [step for part in (program, *program.views) for step in part.python if check]
        self._checked = {id(s) for s in steps if first_with(python_moves(s), _core.Motion.unknown)}

    def finish(
        self, values: Values, sample: Sample, info: Info | None, place: _Place | None = _WHOLE
    ) -> Any:
        """The value for what the pipeline gave. Native threads may still be writing its tensors."""
        program, images = self.program, self.program.images(values, info)
        if not program.views:
            return self._run_python(0, images[0], sample, self._inside(place, 0))
        inner = None if program.python else place
        images = [
            self._run_python(view + 1, image, sample, self._inside(inner, view))
            for view, image in enumerate(images)
        ]
        return self._run_python(0, images, sample, place) if program.python else images

    def _inside(self, place: _Place | None, view: int) -> _Place | None:
        return place and _Place(
            (*place.views, view), place.has_one_size or self._has_one_size[view]
        )

    def _run_python(self, part: int, value: Any, sample: Sample, place: _Place | None) -> Any:
        """`part` is 0 for the program's own steps, and counts its views from 1."""
        steps = (self.program.views[part - 1] if part else self.program).python
        for position, step in enumerate(steps, 1):
            is_last = position == len(steps)
            if albumentations.is_step(step):
                seed = _core.draw_seed(
                    int(sample.rows.seeds[sample.i]) ^ self._stream, part, position
                )
                ends = is_last and place is not None
                call: Any = functools.partial(albumentations.call, step, seed=seed, is_last=ends)
            else:
                call = step
            is_checked = id(step) in self._checked
            value = self._check.run(step, call, value) if is_checked else call(value)
            if not is_last and (kind := kind_of(value)):
                if (key := (part, position, kind)) not in self._next:
                    self._next[key] = self._compile(steps[position:], *key, place is None)
                if stage := self._next[key]:
                    return stage._run(value, sample, place)
        if place is None:
            return value
        value = pillow.tensors_for_images(value)
        return _copy_into_batch(value, sample, place) if steps else value

    def _compile(
        self, steps: list[Any], part: int, position: int, kind: Kind, feeds_python: bool
    ) -> "Stage | None":
        program = compile_rest(steps, kind, self.program.channels_last)
        program.feeds_python = feeds_python
        stream = _core.draw_seed(self._stream, part, position)
        return Stage(program, stream, self._check) if program.native else None

    def _run(self, image: Any, sample: Sample, place: _Place | None) -> Any:
        """Only the last native steps are left to other threads, so Python sees samples in turn."""
        rows, name, i, where = sample
        pixels, seed = pixels_of(image), int(rows.seeds[i])
        shapes = self.pipeline.shapes_from(_core.Size(*pixels.shape[:2]))
        sizes = [(s.channels, size.height, size.width) for s in shapes if (size := s.size)]
        if place is None or not self._ends_natively or len(sizes) < len(shapes):
            values, _ = self.pipeline.run_on_pixels(pixels, 1, seed, ())
            info = image.info if isinstance(image, PIL.Image.Image) else None
            return self.finish(values, sample, info, place)
        rooms = [
            rows.room(name, i, self._key(place, view), size, output.dtype)
            for view, (size, output) in enumerate(zip(sizes, self.program.outputs, strict=True))
        ]
        tensors, slots = zip(*rooms, strict=True)
        rows.start(i, where, _core.PixelJob(self.pipeline, pixels, 1, seed, slots, tensors))
        return list(tensors) if self.program.views else tensors[0]

    def _key(self, place: _Place, view: int) -> tuple[int, ...] | None:
        return (*place.views, view) if place.has_one_size or self._has_one_size[view] else None


def _copy_into_batch(value: Any, sample: Sample, place: _Place) -> Any:
    """Now, while it is in the cache, and so that its memory serves the next sample."""
    is_plain = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    if not (is_plain and place.has_one_size and value.dim() == 3 and value.numel()):
        return value
    if value.requires_grad or value.is_quantized:
        return value
    room, _ = sample.rows.room(sample.name, sample.i, place.views, value.shape, value.dtype)
    return room.copy_(value)


def _resumptions(program: Program, kind: Kind) -> Iterator[tuple[int, Program]]:
    """Where its Python steps would give way to native ones, if they gave that kind of image."""
    for position in range(1, len(program.python)):
        if (rest := compile_rest(program.python[position:], kind, False)).native:
            yield position, rest


def may_draw(program: Program) -> bool:
    """Whether anything in it may need the sample's seed."""
    rests = (rest for kind in all_kinds() for _, rest in _resumptions(program, kind))
    return (
        program.draws
        or any(map(albumentations.is_step, program.python))
        or any(map(may_draw, program.views))
        or any(rest.draws or any(map(may_draw, rest.views)) for rest in rests)
    )


def where(program: Program) -> list[str]:
    """Which steps run where, if those in Python give the kind of image that they are given."""
    native = [step_name(step) for step in program.native]
    if program.views:
        views = (", ".join(where(view)) for view in program.views)
        native[-1] += f"[{', '.join(f'({view})' for view in views)}]"
    may_resume = program.dtype == torch.uint8 and not program.views
    end, rest = (
        next(_resumptions(program, program.kind), (None, None)) if may_resume else (None, None)
    )
    places = {"native": native, "python": [step_name(step) for step in program.python[:end]]}
    parts = [f"{place}=[{', '.join(names)}]" for place, names in places.items() if names]
    return parts + (where(rest) if rest else [])
