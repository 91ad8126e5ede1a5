"""The image field."""

import copy
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import PIL.Image
import PIL.ImageColor

from pyshard import _core
from pyshard._base import checks
from pyshard._base.errors import DataError, warn
from pyshard._base.member_names import IMAGE_EXTENSIONS
from pyshard._base.modes import one_torch_thread
from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._fields import leading, pillow
from pyshard._fields.field import (
    IN_SLOT,
    NO_DEFAULT,
    Field,
    MemberField,
    NativeWork,
    Rows,
    Setting,
    SlotShape,
    on_threads,
)
from pyshard._fields.size import Size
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
        follow: The name of another image field. This one takes its crops, resizes, pads, flips,
            warps and EXIF turn, but not its colour steps, and then its own `transform`.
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

    Example:
        steps = [T.RandomResizedCrop(64), T.ToTensor()]
        dataset = pyshard.ShardDataset("demo/shards", {"image": pyshard.Image(transform=steps)})
        assert dataset[0]["image"].shape == (3, 64, 64)
    """

    _takes_any = "image extension"
    _follow: str | int | None = None
    _given: Sequence[tuple[Any, Watch]] = ()  # The originals of the steps that were copied.

    def __init__(
        self,
        source: str | Sequence[str] = IMAGE_EXTENSIONS,
        *,
        transform: Transform | Sequence[Transform] | None = None,
        follow: str | int | None = None,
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
        if follow is not None and exif_orientation:
            raise ValueError("a follower takes its leader's EXIF turn; leave out exif_orientation")
        self._steps, self._follow = transform, follow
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
        parts += [] if self._follow is None else [f"follow={self._follow!r}"]
        return f"Image({', '.join(parts + where(self._program))})"

    def _follows(self) -> Sequence[Any]:
        return [] if self._follow is None else [self._follow]

    def _check(self, name: Any, fields: Mapping[Any, Field]) -> None:
        check_leader(name, self._follow, fields)
        if self._follow is not None and (own := leading.drawn_moves(self._program)):
            warn(
                f"field {name!r} has its leader's crops and flips already, and its own {own[0]} "
                "moves it apart again; leave that out of its transform"
            )

    def _sizes(self) -> Field:
        if self._follow is not None or self._program.views:
            raise ValueError(f"buckets go by an image without follow= or Views, not by {self!r}")
        if late := leading.python_steps_like(self._program, "resize|crop|pad|scalejitter|size"):
            raise ValueError(
                f"buckets cannot tell which shapes {late[0]} gives, since it runs in or after "
                f"Python in {self!r}; move it before the first step that does"
            )
        default = self._default
        if isinstance(default, PIL.Image.Image):
            default = default.height, default.width
        elif default is not NO_DEFAULT:
            default = None
        return Size(self._named, exif_orientation=self._exif_orientation, default=default)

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

    def _native_work(self, setting: Setting) -> NativeWork:
        options = _core.DecodeOptions(
            len(self._mode),
            self._exif_orientation,
            self._background,
            self._reducing_gap or 0.0,
            self._max_pixels,
        )
        program = self._program
        pipeline = program.pipeline(setting.stream, options)
        if start := leader_size(self._follow, setting):
            pipeline = pipeline.starting_from(start)
        if size := setting.size():
            pipeline = pipeline.giving(size)
        stage = Stage(program, setting.stream, pipeline)
        views = tuple(
            ((shape.channels, shape.size.height, shape.size.width), output.dtype)
            for shape, output in zip(stage.pipeline.shapes, program.outputs, strict=True)
            if shape.size is not None
        )
        is_fixed = len(views) == len(program.outputs) and program.first_with_python is None
        slots = SlotShape(views, bool(program.views), self._channels_last) if is_fixed else None
        return NativeWork(stage.pipeline, slots, may_draw(program), stage, leader=self._follow)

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

        leader_of = leader_geometry(rows, self._follow if left else None)

        def decode(i: int) -> None:
            data = self._unpacked(sources[i], outcomes[i])
            image = self._default if data is None else pillow.load(data, pipeline)
            if data is None and (leader := leader_of(i)):
                image = image.resize(list(leader.integers()[1::-1]))
            orientation = pillow.orientation_of(image) if self._exif_orientation else 1
            pixels = pillow.to_pixels(image, self._mode, self._background)
            outcomes[i], geometry[i] = pipeline.run_on_pixels(
                pixels, orientation, int(rows.seeds[i]), rows.slots(name, i), leader_of(i)
            )

        on_threads(rows, decode, left, sources, rows.threads)


def check_leader(name: Any, follow: Any, fields: Mapping[Any, Field]) -> None:
    if follow is None:
        return
    leaders = [
        n for n, field in fields.items() if isinstance(field, Image) and not field._follows()
    ]
    if follow not in leaders:
        raise ValueError(
            f"field {name!r}: follow={follow!r} must name an Image that follows none: {leaders}"
        )
    leader: Any = fields[follow]
    if leader._program.views:
        raise ValueError(
            f"field {name!r} cannot follow {leader!r}, which gives several views; make each view a "
            "field, with a follower of its own"
        )
    leading.require_native_moves(leader._program, f"field {name!r}", leader)


def leader_size(follow: Any, setting: Setting) -> _core.Size | None:
    """That of all its leader's results, if they have one."""
    pipeline = None if follow is None else setting.earlier[follow].pipeline
    return None if pipeline is None else pipeline.shapes[0].size


def leader_geometry(rows: Rows, follow: Any) -> Callable[[int], _core.Geometry | None]:
    """What gives each sample's. Without `follow`, that is None."""

    def of(i: int) -> _core.Geometry | None:
        if follow is None:
            return None
        if not (views := rows.geometry(follow)[i]):
            raise DataError(f"it follows field {follow!r}, which has no image here")
        return views[0]

    if follow is not None:
        rows.geometry(follow)  # Once, before any threads ask.
    return of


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
