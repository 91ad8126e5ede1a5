"""The image field."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, Literal, NamedTuple

import PIL.Image
import PIL.ImageColor

from pyshard import _core
from pyshard._base import checks
from pyshard._base.errors import DataError, warn
from pyshard._base.member_names import IMAGE_EXTENSIONS
from pyshard._base.modes import one_torch_thread
from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._core import Motion
from pyshard._fields import pillow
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
from pyshard._fields.move_check import MoveCheck, UnexpectedMove
from pyshard._fields.size import Size
from pyshard._fields.stages import Sample, Stage, may_draw, where
from pyshard.transforms._compiler import compile_transform
from pyshard.transforms._motion import Move, first_with, moves_in
from pyshard.transforms._pillow import Info
from pyshard.transforms._program import Kind, Program, step_name
from pyshard.transforms._watch import Watch

DEFAULT_MAX_PIXELS = 178_956_970  # Where Pillow refuses too.


class _Compiled:
    """A transform as it was at one moment."""

    def __init__(self, transform: Any, channels: int, channels_last: bool) -> None:
        self.watch = Watch(transform)
        self.program = compile_transform(transform, Kind(channels), channels_last)

    @cached_property
    def moves(self) -> list[Move]:
        return moves_in(self.program)


class ImageWork(NamedTuple):
    """What an image field needs to finish a batch."""

    stage: Stage
    rotates: bool  # Whether the EXIF orientation is applied.
    needs_info: bool  # Whether a Python step may read the image's metadata.


@public
class Image(MemberField, extensions=IMAGE_EXTENSIONS):
    """An image, told by its content, as a channels x height x width tensor.

    Args:
        source: The member's extension, or several as "jpg;png". By default, any image extension
            that no `Mask` or follower names.
        transform: A list of steps, a Compose or any callable. It means what it would do to a PIL
            image. The steps that pyshard knows run natively, and only the others in Python. Edits
            to it take effect by the next pass.
        follow: The name of another image field. This one takes its crops, resizes, pads, flips,
            warps and EXIF turn, but not its colour steps, and then its own `transform`,
            which must not move pixels at random.
        upright: With `follow`, whether this image was drawn after the other's EXIF rotation, as
            for `Mask`.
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
    _upright: bool | None = None
    _compiled: _Compiled | None = None

    def __init__(
        self,
        source: str | Sequence[str] = IMAGE_EXTENSIONS,
        *,
        transform: Transform | Sequence[Transform] | None = None,
        follow: str | int | None = None,
        upright: bool | None = None,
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
        follow = None if checked_follow(follow) is False else follow
        if follow is not None and exif_orientation:
            raise ValueError("a follower takes its leader's EXIF turn; leave out exif_orientation")
        self._steps, self._follow = transform, follow
        self._upright = checked_upright(upright, may_follow=follow is not None)
        self._mode = checks.choice("mode", mode, ("RGB", "L"))
        self._exif_orientation = checks.flag("exif_orientation", exif_orientation)
        self._background = None if background is None else _colour(background)
        self._reducing_gap = reducing_gap
        self._max_pixels = checks.integer("max_pixels", max_pixels, 1)
        self._channels_last = checks.flag("channels_last", channels_last)

        program = self._program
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

    def _current(self) -> _Compiled:
        """The compiled transform. It is compiled again after an edit."""
        if (compiled := self._compiled) is None or compiled.watch.sees_change():
            compiled = self._compiled = _Compiled(self._steps, len(self._mode), self._channels_last)
        return compiled

    @property
    def _program(self) -> Program:
        return self._current().program

    @property
    def _moves(self) -> list[Move]:
        return self._current().moves

    def _version(self) -> object:
        return self._current()

    def _editable_steps(self) -> object:
        return self._steps

    def _identity(self) -> object:
        # A digest cannot see into every kind of container, so the steps are taken out of theirs.
        steps = [*self._program.native, *self._program.python]
        return sorted({**self.__getstate__(), "_steps": steps}.items())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def __repr__(self) -> str:
        parts = [] if self._named == IMAGE_EXTENSIONS else [repr(";".join(self._named))]
        parts += [f"except {';'.join(self._avoided)!r}"] if self._avoided else []
        parts += [] if self._follow is None else [f"follow={self._follow!r}"]
        parts += [] if self._upright is None else [f"upright={self._upright}"]
        return f"Image({', '.join(parts + where(self._program))})"

    def _follows(self) -> Sequence[Any]:
        return [] if self._follow is None else [self._follow]

    def _reserved_members(self) -> Collection[str]:
        return self._sources if self._follows() and self._named != IMAGE_EXTENSIONS else ()

    def _check(self, name: Any, fields: Mapping[Any, Field]) -> None:
        if self._follow is None:
            return
        check_leader(name, self._follow, self._upright, fields)
        check_own_moves(name, self._moves, self._follow, fields)

    def _check_for_buckets(self) -> None:
        if self._follow is not None or self._program.views:
            raise ValueError(f"buckets go by an image without follow= or Views, not by {self!r}")
        in_python = (move for move in self._moves if not move.is_native)
        if move := first_with(in_python, Motion.resize | Motion.crop | Motion.pad):
            raise ValueError(
                f"buckets cannot tell which shapes {move.name} gives, since it runs in or after "
                f"Python in {self!r}; move it before the first step that does"
            )

    def _sizes(self) -> Field:
        self._check_for_buckets()
        default = self._default
        if isinstance(default, PIL.Image.Image):
            default = default.height, default.width
        elif default is not NO_DEFAULT:
            default = None
        size = Size(self._named, exif_orientation=self._exif_orientation, default=default)
        return size._avoiding({*self._avoided, *(f"{name}.gz" for name in self._avoided)})

    def _python_step(self) -> object:
        part = self._program.first_with_python
        return part and part.python[0]

    def _move_check(self, setting: Setting) -> MoveCheck:
        """What other fields and buckets require of the Python steps that pyshard does not know."""
        advice = "Use a step of pyshard.transforms instead, before any Python step"
        on_new_size = on_flip = on_crop = None
        if setting.shape is not None:
            on_new_size = f"so field {setting.name!r} does not have its bucket's shape. {advice}"
        if self._follow is not None:
            on_flip = on_crop = misalignment(self._follow)
        for other, field in setting.fields.items():
            if setting.name in field._follows():
                on_new_size = on_flip = (
                    f"which field {other!r}, {field!r}, cannot see. {advice}. For the EXIF "
                    "rotation, use exif_orientation=True"
                )
            elif self._follow is None and getattr(field, "_infers_leader", False):
                on_new_size = on_flip = (
                    f"which the mask in field {other!r} cannot follow. {advice}, or pass "
                    "follow=False to keep the mask as it is stored"
                )
        return MoveCheck(on_new_size, on_flip, on_crop)

    def _native_work(self, setting: Setting, all_frames: bool = False) -> NativeWork:
        compiled = self._current()
        program = compiled.program
        leader = None if self._follow is None else setting.earlier[self._follow]
        rotates = self._exif_orientation if leader is None else leader.compiled.rotates
        needs_info = program.gives_pil and first_with(compiled.moves, Motion.unknown) is not None
        options = _core.DecodeOptions(
            len(self._mode), rotates, self._background, self._reducing_gap or 0.0, self._max_pixels
        )
        options.upright, options.all_frames = self._upright, all_frames
        options.keeps_bytes = needs_info
        pipeline = program.pipeline(setting.stream, options)
        if start := leader_size(self._follow, setting):
            pipeline = pipeline.starting_from(start)
        if size := setting.size():
            self._check_for_buckets()  # The transform may have been edited.
            pipeline = pipeline.giving(size)
        stage = Stage(program, setting.stream, self._move_check(setting), pipeline)
        views = tuple(
            ((shape.channels, shape.size.height, shape.size.width), output.dtype)
            for shape, output in zip(stage.pipeline.shapes, program.outputs, strict=True)
            if shape.size is not None
        )
        is_fixed = len(views) == len(program.outputs) and program.first_with_python is None
        slots = SlotShape(views, bool(program.views), self._channels_last) if is_fixed else None
        work = ImageWork(stage, rotates, needs_info)
        return NativeWork(stage.pipeline, slots, may_draw(program), work, leader=self._follow)

    def _finish(self, rows: Rows, name: Any) -> list[Any]:
        outcomes = rows.outcomes(name)
        if all(outcome is True for outcome in outcomes):
            return [IN_SLOT] * len(outcomes)
        sources = rows.sources(name)
        infos = self._decode_the_rest(rows, name, sources, outcomes)
        with one_torch_thread():
            self._make_values(rows, name, sources, outcomes, infos)
        return outcomes

    def _make_values(
        self, rows: Rows, name: Any, sources: list[str], outcomes: list[Any], infos: dict[int, Info]
    ) -> None:
        work: ImageWork = rows.native[name].compiled
        encoded = rows.encoded(name) if work.needs_info else []
        for i, outcome in enumerate(outcomes):
            rows.check_cancelled()
            if outcome is True:
                outcomes[i] = IN_SLOT
            elif outcome is None:
                outcomes[i] = copy.deepcopy(self._default)
            elif isinstance(outcome, list):
                sample = Sample(rows, name, i, f"the transform of member {sources[i]!r}")
                info = None
                if work.needs_info:
                    info = infos[i] if i in infos else pillow.info_of(encoded[i])
                    info = pillow.info_for_steps(info, work.rotates)
                try:
                    outcomes[i] = work.stage.finish(outcome, sample, info)
                except UnexpectedMove:
                    raise
                except Exception as error:
                    rows.fail(i, sample.where, error)

    def _decode_the_rest(
        self, rows: Rows, name: Any, sources: list[str], outcomes: list[Any]
    ) -> dict[int, Info]:
        """Pillow decodes what the job did not, and the native steps follow.

        Returns the metadata of those images.
        """
        kinds: tuple[type, ...] = bytes, str, pillow.Decoded
        kinds += (type(None),) if isinstance(self._default, PIL.Image.Image) else ()
        left = [i for i, outcome in enumerate(outcomes) if isinstance(outcome, kinds)]
        pipeline, geometry = rows.native[name].pipeline, rows.geometry(name) if left else []
        assert pipeline is not None
        rotates = rows.native[name].compiled.rotates
        leader_of = leader_geometry(rows, self._follow if left else None)
        infos: dict[int, Info] = {}

        def decode(i: int) -> None:
            image = self._unpacked(sources[i], outcomes[i])
            leader = leader_of(i)
            if image is None:
                default = self._default
                if leader:
                    leader = leader.without_rotation()
                    default = default.resize(list(leader.integers()[1::-1]))
                image = self._decoded(pillow.Frame(default, 1), rotates and not leader)
            elif isinstance(image, bytes):
                image = self._decoded(next(pillow.frames(image, pipeline)), rotates)
            if leader and image.applied_orientation != 1:
                leader = leader.without_rotation()
            outcomes[i], geometry[i] = pipeline.run_on_pixels(
                image.pixels, image.orientation, int(rows.seeds[i]), rows.slots(name, i), leader
            )
            geometry[i][0].decoder_orientation = image.applied_orientation
            infos[i] = image.info

        on_threads(rows, decode, left, sources, rows.threads)
        return infos

    def _decoded(self, frame: pillow.Frame, rotates: bool) -> pillow.Decoded:
        if not self._only_checks:
            pillow.require_scalable_levels(frame.image)
        orientation = pillow.orientation_of(frame.image) if rotates else 1
        pixels = pillow.to_pixels(frame.image, self._mode, self._background)
        return pillow.Decoded(
            pixels, dict(frame.image.info), orientation, frame.applied_orientation
        )


def checked_follow(follow: Any) -> Any:
    if follow is True:  # It would pass for the position 1.
        raise TypeError('follow must be the name of an image field, as "image", not True')
    return follow


def checked_upright(upright: bool | None, *, may_follow: bool) -> bool | None:
    if upright is not None and not may_follow:
        raise ValueError("upright= is for a field that follows an image; pass follow= too")
    return None if upright is None else checks.flag("upright", upright)


def misalignment(leader: Any) -> str:
    """The end of the message about a follower's own moves."""
    return (
        f"which would misalign it with field {leader!r}. Put that step into the transform of "
        f"field {leader!r}, whose moves it follows, or pass follow=False to keep them independent"
    )


def check_leader(name: Any, follow: Any, upright: bool | None, fields: Mapping[Any, Field]) -> None:
    leaders = {n: f for n, f in fields.items() if isinstance(f, Image) and not f._follows()}
    if follow not in leaders:
        raise ValueError(
            f"field {name!r}: follow={follow!r} must name an Image that follows none: "
            f"{list(leaders)}"
        )
    leader = leaders[follow]
    if leader._program.views:
        raise ValueError(
            f"field {name!r} cannot follow {leader!r}, which gives several views; make each view a "
            "field, with a follower of its own"
        )
    if upright and not leader._exif_orientation:
        raise ValueError(
            f"field {name!r} has upright=True, but field {follow!r} is not rotated to match it. "
            f"Give field {follow!r} exif_orientation=True"
        )
    require_native_moves(f"field {name!r}", leader)


def check_own_moves(name: Any, own: list[Move], leader: Any, fields: Mapping[Any, Any]) -> None:
    """A follower may resize or crop itself further, but not at random, and not by mistake."""
    if move := first_with(own, Motion.random):
        raise ValueError(
            f"field {name!r} has the random step {move.name} in its own transform, "
            + misalignment(leader)
        )
    if len(own) > 1 and [m.motion for m in own] == [m.motion for m in fields[leader]._moves]:
        raise ValueError(
            f"field {name!r} already takes the moves of field {leader!r}, so its own "
            f"{' and '.join(move.name for move in own)} would apply them a second time. Remove "
            "those steps, or pass follow=False"
        )


def require_native_moves(who: str, image: Image) -> None:
    if move := next((move for move in image._moves if not move.is_native), None):
        raise ValueError(
            f"{who} cannot see what {move.name} does to the places of pixels, since it runs in "
            f"or after Python in {image!r}. Put native steps that move pixels first, with plain "
            "numbers for fill; a Mask has its own. Move other steps into the dataset's "
            "transform=, and there apply to the mask too any that moves pixels"
        )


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


def _colour(value: int | str | Sequence[int]) -> tuple[int, int, int]:
    levels: Any = PIL.ImageColor.getrgb(value) if isinstance(value, str) else value
    if not isinstance(levels, Sequence):
        levels = [levels] * 3
    if len(levels) != 3:
        raise ValueError(f'background must be like 255, (255, 255, 255) or "white", not {value!r}')
    red, green, blue = (checks.integer("background", level, 0, 255) for level in levels)
    return red, green, blue
