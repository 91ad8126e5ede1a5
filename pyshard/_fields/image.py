"""The image field."""

import copy
from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import PIL.Image
import PIL.ImageColor

from pyshard import _core
from pyshard._base import checks
from pyshard._base.errors import warn
from pyshard._base.member_names import IMAGE_EXTENSIONS
from pyshard._base.modes import one_torch_thread
from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._fields import pillow
from pyshard._fields.field import (
    IN_SLOT,
    NO_DEFAULT,
    MemberField,
    NativeWork,
    Rows,
    SlotShape,
)
from pyshard._fields.stages import Sample, Stage, may_draw, where
from pyshard.transforms._compiler import compile_transform, snapshot
from pyshard.transforms._containers import Views
from pyshard.transforms._program import Kind, Program, step_name
from pyshard.transforms._watch import Watch

DEFAULT_MAX_PIXELS = 178_956_970  # Where Pillow refuses too.


@public
class Image(MemberField, extensions=IMAGE_EXTENSIONS):
    """An image, told by its content, as a channels x height x width tensor.

    Args:
        source: The member's extension, or several as "jpg;png". By default, any image extension.
        transform: A list of steps, a Compose or any callable. It means what it would do to a PIL
            image. The steps that pyshard knows run natively, and only the others in Python.
        mode: "RGB", or "L" for grey.
        exif_orientation: Turn the image upright first.
        background: The colour behind transparent pixels. Without it, alpha is ignored.
        reducing_gap: Lets a JPEG be decoded at 1/2, 1/4 or 1/8 size, while the crop stays this
            many times the output. It is faster, and changes pixels.
        max_pixels: Larger images are refused before they are decoded.
        channels_last: Lay batches out as ``torch.channels_last``. Shapes stay NCHW.
        native: What to do about a step that runs in Python: None warns, True raises, and False
            says nothing.
        default: Stands in for a missing member. A PIL image goes through the transform; any other
            value is used as it is.
    """

    _takes_any = "image extension"
    _given: Sequence[tuple[Any, Watch]] = ()  # The originals of the steps that were copied.

    def __init__(
        self,
        source: str | Sequence[str] = IMAGE_EXTENSIONS,
        *,
        transform: Transform | Sequence[Transform] | None = None,
        mode: Literal["RGB", "L"] = "RGB",
        exif_orientation: bool = False,
        background: int | str | Sequence[int] | None = None,
        reducing_gap: float | None = None,
        max_pixels: int = DEFAULT_MAX_PIXELS,
        channels_last: bool = False,
        native: bool | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        # A copy is loaded, so threads can share it.
        super().__init__(
            source, default.copy() if isinstance(default, PIL.Image.Image) else default
        )
        if reducing_gap is not None and not (isinstance(reducing_gap, Real) and reducing_gap >= 1):
            raise ValueError(f"reducing_gap must be None or at least 1, not {reducing_gap!r}")
        self._steps = transform
        self._mode = checks.choice("mode", mode, ("RGB", "L"))
        self._exif_orientation = checks.flag("exif_orientation", exif_orientation)
        self._background = None if background is None else _colour(background)
        self._reducing_gap = reducing_gap
        self._max_pixels = checks.integer("max_pixels", max_pixels, 1)
        self._channels_last = checks.flag("channels_last", channels_last)

        program = self._program
        self._steps, originals = snapshot(program)  # Changes must not reach only the workers.
        self._given = [(step, Watch([step])) for step in originals]
        fixed = set(map(id, originals))
        self._compiled = program, _watch_of(program, fixed)

        if native is not None:
            native = checks.flag("native", native)
        if native is not False and (part := program.first_with_python):
            problem = (
                f"the image step {step_name(part.python[0])} cannot run natively here, because "
                f"{part.reason}"
            )
            if native:
                raise ValueError(f"{problem}. Or leave out native=True")
            warn(
                f'{problem}. It runs in Python, which is slower. Use num_workers="auto" to spread '
                "it over processes and to make its random draws reproducible, and native=False to "
                "silence this."
            )
        pillow.warn_if_jpeg_is_slow()

    @cached_property
    def _compiled(self) -> tuple[Program, Watch]:
        program = compile_transform(self._steps, Kind(len(self._mode)), self._channels_last)
        return program, _watch_of(program)

    @property
    def _program(self) -> Program:
        return self._compiled[0]

    def _version(self) -> object:
        if self._compiled[1].sees_change():
            vars(self).pop("_compiled", None)
        return self._program

    def __getstate__(self) -> dict[str, Any]:
        return {k: value for k, value in vars(self).items() if k not in ("_compiled", "_given")}

    def __repr__(self) -> str:
        parts = [] if self._named == IMAGE_EXTENSIONS else [repr(";".join(self._named))]
        return f"Image({', '.join(parts + where(self._program))})"

    def _python_step(self) -> object:
        part = self._program.first_with_python
        return part and part.python[0]

    def _begin_pass(self) -> None:
        if changed := [step_name(step) for step, watch in self._given if watch.sees_change()]:
            self._given = ()
            warn(
                f"the native image step {changed[0]} was changed after its field was made, which "
                "has no effect; make a new pyshard.Image, and use dataset.with_fields()"
            )

    def _native_work(self, stream: int) -> NativeWork:
        options = _core.DecodeOptions(
            len(self._mode),
            self._exif_orientation,
            self._background,
            self._reducing_gap or 0.0,
            self._max_pixels,
        )
        program = self._program
        stage = Stage(program, stream, options)
        views = tuple(
            ((shape.channels, shape.size.height, shape.size.width), output.dtype)
            for shape, output in zip(stage.pipeline.shapes, program.outputs, strict=True)
            if shape.size is not None
        )
        is_fixed = len(views) == len(program.outputs) and program.first_with_python is None
        slots = SlotShape(views, bool(program.views), self._channels_last) if is_fixed else None
        return NativeWork(stage.pipeline, slots, may_draw(program), stage)

    def _finish(self, rows: Rows, name: Any) -> list[Any]:
        outcomes = rows.outcomes(name)
        if all(outcome is True for outcome in outcomes):
            return [IN_SLOT] * len(outcomes)
        sources = rows.sources(name)
        self._decode_the_rest(rows, name, sources, outcomes)
        with one_torch_thread():
            self._make_values(rows, name, sources, outcomes)
        return outcomes

    def _make_values(self, rows: Rows, name: Any, sources: list[str], outcomes: list[Any]) -> None:
        stage: Stage = rows.native[name].compiled
        stage.refresh()
        for i, outcome in enumerate(outcomes):
            rows.check_cancelled()
            if outcome is True:
                outcomes[i] = IN_SLOT
            elif outcome is None:
                outcomes[i] = copy.deepcopy(self._default)
            elif isinstance(outcome, list):
                sample = Sample(rows, name, i, f"the transform of member {sources[i]!r}")
                try:
                    outcomes[i] = stage.finish(outcome, sample)
                except Exception as error:
                    rows.fail(i, sample.where, error)

    def _decode_the_rest(
        self, rows: Rows, name: Any, sources: list[str], outcomes: list[Any]
    ) -> None:
        """Pillow decodes what the job did not, and the native steps follow."""
        kinds = (
            (bytes, str, type(None)) if isinstance(self._default, PIL.Image.Image) else (bytes, str)
        )
        left = [i for i, outcome in enumerate(outcomes) if isinstance(outcome, kinds)]
        pipeline, geometry = rows.native[name].pipeline, rows.geometry(name) if left else []
        assert pipeline is not None

        def decode(i: int) -> None:
            rows.check_cancelled()
            try:
                data = self._unpacked(sources[i], outcomes[i])
                image = self._default if data is None else pillow.load(data, pipeline)
                orientation = pillow.orientation_of(image) if self._exif_orientation else 1
                pixels = pillow.to_pixels(image, self._mode, self._background)
                outcomes[i], geometry[i] = pipeline.run_on_pixels(
                    pixels, orientation, int(rows.seeds[i]), rows.slots(name, i)
                )
            except Exception as error:
                rows.fail(i, f"member {sources[i]!r}", error)

        if len(left) > 1 and rows.threads > 1:  # Pillow decodes without the GIL.
            with ThreadPoolExecutor(rows.threads) as pool:
                list(pool.map(decode, left))
        else:
            list(map(decode, left))


def _watch_of(program: Program, fixed: Container[int] = ()) -> Watch:
    steps = [step for part in (program, *program.views) for step in part.native]
    return Watch(step for step in steps if id(step) not in fixed and not isinstance(step, Views))


def _colour(value: int | str | Sequence[int]) -> tuple[int, int, int]:
    levels: Any = PIL.ImageColor.getrgb(value) if isinstance(value, str) else value
    if not isinstance(levels, Sequence):
        levels = [levels] * 3
    if len(levels) != 3:
        raise ValueError(f'background must be like 255, (255, 255, 255) or "white", not {value!r}')
    red, green, blue = (checks.integer("background", level, 0, 255) for level in levels)
    return red, green, blue
