"""The `Image` field, and the checks for fields that take an image's crops and flips (follow=).

Such a field is called a follower, and the image is its leader. A move is a step that changes where
pixels are, such as a crop, a resize or a flip.
"""

import copy
import functools
import hashlib
import os
import pickle
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import PIL.Image
import PIL.ImageColor
import torch

from pyshard import _core
from pyshard._base import checks
from pyshard._base.checks import Transform
from pyshard._base.errors import DataError, warn
from pyshard._base.image_formats import IMAGE_EXTENSIONS
from pyshard._base.released import public
from pyshard._base.torch_utils import one_torch_thread
from pyshard._core import Motion
from pyshard._fields import pillow
from pyshard._fields.field import (
    IN_SLOT,
    NO_DEFAULT,
    BindContext,
    Field,
    FieldReader,
    MemberField,
    NativeWork,
    Samples,
    SlotShape,
)
from pyshard._fields.move_check import MoveCheck
from pyshard._fields.python_steps import Sample, Stage, describe_steps, may_be_random
from pyshard._fields.value import member_bytes, sources_read
from pyshard._index.sample_cache import PixelCache
from pyshard._index.shard_index import ShardIndex
from pyshard.transforms._advice import calls_native_compose
from pyshard.transforms._compiler import compile_transform
from pyshard.transforms._files import info_of
from pyshard.transforms._images import RESIZE_RULE, ImageInfo, ImageKind
from pyshard.transforms._lazy import InfoReader, Record
from pyshard.transforms._motion import Move, first_move_with, moves_in
from pyshard.transforms._program import Program, step_name
from pyshard.transforms._source import Decoding, LateDecodingError, Usage, decoding_guard
from pyshard.transforms._watch import EditWatcher

DEFAULT_MAX_PIXELS = 178_956_970  # Pillow refuses larger images too.
# A field that follows an image names it in `_leader`. This means that a mask infers its leader.
INFERRED = object()
_BAD_HEADER = object()  # Stands for a file whose failure has already been recorded.


class _Compiled:
    """An image transform split into C++ and Python steps, with a watcher for later edits."""

    def __init__(self, transform: Any, channels: int, channels_last: bool) -> None:
        self.watch = EditWatcher(transform)
        self.program = compile_transform(transform, ImageKind(channels), channels_last)

    @functools.cached_property
    def moves(self) -> list[Move]:
        return moves_in(self.program)


@public
class Image(MemberField, extensions=IMAGE_EXTENSIONS):
    """An image as a channels x height x width tensor. Its format is detected from its content.

    Args:
        source: The file's extension, or several as "jpg;png". By default, any image extension
            that is not named by a `Mask` or by an `Image` with `follow`. This includes the
            formats of Pillow's plugins, such as JPEG XL after ``import pillow_jxl``.
        transform: A list of steps, a Compose or any callable. It gives the result that it would
            give for a PIL image. The steps that pyshard knows run natively (in C++), and the others
            run in Python. Edits to the transform take effect by the next epoch.
        follow: The name of another image field. This image gets the same crops, resizes, pads,
            flips, warps and EXIF rotation, but not the colour steps. Its own `transform` comes
            after those, and must not crop, flip or warp at random.
        upright: With `follow`, whether this image was drawn on the followed image after its EXIF
            rotation, as a viewer shows it. See `Mask`.
        mode: "RGB", or "L" for grey.
        exif_orientation: Apply the EXIF rotation before the transform.
        background: The colour behind transparent pixels. Without it, alpha is ignored.
        reducing_gap: Decode a JPEG at 1/2, 1/4 or 1/8 size, as long as the crop is still this many
            times the size of the output. This is faster, and changes the pixels.
        cache_gb: Keep up to this many gigabytes of decoded images in memory, for later epochs. An
            image is kept as it is before its first random step. All ranks and workers of a machine
            share the memory, and batches are the same as without it. It cannot be combined with
            `reducing_gap`.
        max_pixels: Larger images are refused before they are decoded.
        channels_last: Lay batches out as ``torch.channels_last``. Shapes stay NCHW.
        native: What to do about a step that cannot run in C++: None warns, True raises, and False
            says nothing.
        default: The value for a sample without the file. A PIL image goes through the transform,
            and any other value is used as it is.

    Example:
        steps = [T.RandomResizedCrop(64), T.ToTensor()]
        dataset = pyshard.ShardDataset("demo/shards", {"image": pyshard.Image(transform=steps)})
        assert dataset[0]["image"].shape == (3, 64, 64)
    """

    _takes_any = "image extension"
    _follow: str | int | None = None
    _upright: bool | None = None
    _compiled: _Compiled | None = None
    _cache: PixelCache | None = None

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
        cache_gb: float | None = None,
        max_pixels: int = DEFAULT_MAX_PIXELS,
        channels_last: bool = False,
        native: bool | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        # Copying a PIL image loads its pixels, so that threads can share it.
        super().__init__(
            source, default.copy() if isinstance(default, PIL.Image.Image) else default
        )
        if reducing_gap is not None and not (isinstance(reducing_gap, Real) and reducing_gap >= 1):
            raise ValueError(f"reducing_gap must be None or at least 1, not {reducing_gap!r}")
        if cache_gb is not None:
            self._cache = PixelCache(_checked_cache_size(cache_gb, reducing_gap))
        follow = None if checked_follow(follow) is False else follow
        if follow is not None and exif_orientation:
            raise ValueError(
                "an image with follow= takes the EXIF rotation of the image that it follows; leave "
                "out exif_orientation"
            )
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
        part = program.first_with_python
        if part and (native or (native is None and not calls_native_compose(part.python[0]))):
            problem = (
                f"the image step {step_name(part.python[0])} cannot run natively here, because "
                f"{part.reason}"
            )
            if native:
                raise ValueError(f"{problem}. To let it run in Python, leave out native=True")
            warn(
                f'{problem}. It runs in Python, which is slower than C++. Use num_workers="auto" '
                "to spread it over processes and to make its random draws reproducible, and "
                "native=False to silence this."
            )

    def _current(self) -> _Compiled:
        """Return the field's transform split into C++ and Python steps, rebuilt after any edit."""
        if (compiled := self._compiled) is None or compiled.watch.sees_change():
            compiled = self._compiled = _Compiled(self._steps, len(self._mode), self._channels_last)
        return compiled

    @property
    def _program(self) -> Program:
        return self._current().program

    @property
    def _moves(self) -> list[Move]:
        return self._current().moves

    @property
    def _phase(self) -> int:
        return 0 if self._follow is None else 1

    @property
    def _leader(self) -> Any:
        return self._follow

    @property
    def _is_named_follower(self) -> bool:
        return self._follow is not None and self._named != IMAGE_EXTENSIONS

    def _identity(self) -> object:
        # A digest cannot see into every kind of container, so it gets a flat list of the steps.
        steps = [*self._program.native, *self._program.python]
        state = {**self.__getstate__(), "_steps": steps}
        return sorted(item for item in state.items() if item[0] != "_cache")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def __repr__(self) -> str:
        parts = [] if self._named == IMAGE_EXTENSIONS else [repr(";".join(self._named))]
        parts += [f"except {';'.join(self._avoided)!r}"] if self._avoided else []
        parts += [] if self._follow is None else [f"follow={self._follow!r}"]
        parts += [] if self._upright is None else [f"upright={self._upright}"]
        parts += [] if self._cache is None else [f"cache_gb={self._cache.gigabytes:g}"]
        return f"Image({', '.join(parts + describe_steps(self._program))})"

    def bind(self, context: BindContext) -> FieldReader:
        if self._follow is not None:
            check_leader(context.name, self._follow, self._upright, context.fields)
            check_own_moves(context.name, self._moves, self._follow, context.fields)
        if context.size is not None:
            self._check_for_buckets()  # The transform may have been edited.
        return ImageReader(self, context)

    def _pixel_cache(self, index: ShardIndex, rotates: bool) -> _core.SampleCache | None:
        if self._cache is None:
            return None
        program = self._program
        leading = None if self._follow is not None else program.native[: program.fixed_native]
        steps = _pickled(leading), program.fixed_steps, RESIZE_RULE.name
        decoding = self._named, self._mode, rotates, self._background, self._upright
        return self._cache.open(index.fingerprint, (decoding, steps))

    def _check_for_buckets(self) -> None:
        if self._follow is not None or self._program.views:
            raise ValueError(
                f"buckets need an image field without follow= or Views, not {self!r}. Pass by= "
                "the name of another image field, or an array of labels"
            )
        in_python = (move for move in self._moves if not move.is_native)
        if move := first_move_with(in_python, Motion.resize | Motion.crop | Motion.pad):
            raise ValueError(
                f"buckets cannot tell which shapes {move.name} gives, because it runs in or after "
                f"a Python step in {self!r}. Move it before the first Python step"
            )


class ImageReader(FieldReader):
    """Finishes an `Image` field's work after C++: other file formats, and Python transforms."""

    def __init__(self, image: Image, context: BindContext, *, all_frames: bool = False) -> None:
        compiled, follow = image._current(), image._follow
        program, leader = compiled.program, None if follow is None else context.readers[follow]
        self._image, self.channels_last = image, image._channels_last
        self.transform, self.watch = image._steps, compiled.watch
        self.python_step = (part := program.first_with_python) and part.python[0]
        self._rotates: bool = (
            leader._rotates if isinstance(leader, ImageReader) else image._exif_orientation
        )
        # A Python step that pyshard does not know may read the metadata of its PIL image.
        self._needs_info = program.gives_pil and bool(
            first_move_with(compiled.moves, Motion.unknown)
        )

        reducing_gap = image._reducing_gap or 0.0
        options = _core.DecodeOptions(
            len(image._mode), self._rotates, image._background, reducing_gap, image._max_pixels
        )
        options.upright, options.all_frames = image._upright, all_frames
        options.keeps_bytes = self._needs_info
        # Each image field of a sample has its own stream of random numbers.
        stream = sum(isinstance(reader, ImageReader) for reader in context.readers.values())
        if not all_frames and image._default is NO_DEFAULT:
            self.conversions = program.conversions
        converts = not (context.leaves_floats and self.conversions)
        pipeline = program.pipeline(stream, options, converts=converts)
        if start := output_size(leader):
            pipeline = pipeline.starting_from(start)
        self.pipeline = pipeline if context.size is None else pipeline.giving(context.size)
        check = _move_check(image, context)
        self._stage = Stage(program, stream, check, self.pipeline)
        # A first step in Python gets an undecoded image, unless other fields need its geometry.
        self._lazy_decoding = None
        if program.python and not (program.native or check or all_frames or image._cache):
            exact = _core.DecodeOptions(
                len(image._mode), self._rotates, image._background, 0.0, image._max_pixels
            )
            self._lazy_decoding = Decoding(exact, Usage())

        seek_tables = pixels = None
        index = (context.match and context.match.source.shards) or context.index
        if index is not None and not self._lazy_decoding:
            pixels = image._pixel_cache(index, self._rotates)
            # A field without a transform is mostly read once, to check or to measure the images.
            has_steps = program.steps or program.views or follow is not None
            seek_tables = index.seek_table_cache if has_steps else None
        operation = _core.image_operation(self.pipeline, seek_tables, pixels, program.fixed_steps)

        dtypes = [output.dtype if converts else torch.uint8 for output in program.outputs]
        views = tuple(
            ((shape.channels, shape.size.height, shape.size.width), dtype)
            for shape, dtype in zip(self.pipeline.shapes, dtypes, strict=True)
            if shape.size is not None
        )
        has_slots = len(views) == len(program.outputs) and part is None
        self.work = NativeWork(
            image._current_sources(),
            None if self._lazy_decoding else operation,
            SlotShape(views, bool(program.views), self.channels_last) if has_slots else None,
            leader=follow,
            is_random=may_be_random(program),
        )
        self._name = context.name

    def finish(self, samples: Samples) -> list[Any]:
        if samples.results.are_in_slots():
            return [IN_SLOT] * len(samples.indices)
        values: list[Any] = samples.results.take()
        sources = sources_read(self, samples)
        if self._lazy_decoding:
            self._open_lazily(samples, values, sources, self._lazy_decoding)
        infos = self._decode_with_pillow(samples, values, sources)
        where = [""] * len(values)

        def run_steps(row: int) -> None:
            result, sample = values[row], Sample(samples, row, sources[row])
            where[row] = sample.transform
            if result is None:
                values[row] = copy.deepcopy(self._image._default)
            elif isinstance(result, _core.Decoded):
                values[row] = self._run_python_steps(result, infos.get(row), sample)
            elif isinstance(result, Record):
                values[row] = None  # The pixels are freed as soon as the steps are done.
                try:
                    values[row] = self._run_on_lazy_image(result, sample)
                except LateDecodingError as late:
                    where[row] = sample.member
                    raise late.unwrap() from None

        with one_torch_thread():
            samples.for_each(run_steps, where.__getitem__)
        return values

    def _open_lazily(
        self, samples: Samples, results: list[Any], sources: list[str], decoding: Decoding
    ) -> None:
        """Replace the file bytes in `results` with `Record` objects, which decode on demand.

        Files in a format that the C++ decoders cannot read stay as bytes.
        """

        def open_file(row: int) -> None:
            data, results[row] = results[row], _BAD_HEADER
            read_info = functools.partial(_info_for_steps, data, self._rotates)
            record = Record.of_file(data, self._image._mode, decoding, read_info)
            results[row] = record or data
            if record and samples.pool:
                record.source.decode_ahead(samples.pool)

        rows = [row for row, result in enumerate(results) if isinstance(result, bytes)]
        samples.for_each(open_file, lambda row: f"member {sources[row]!r}", rows)

    def _run_on_lazy_image(self, record: Record, sample: Sample) -> Any:
        """Run the transform on a PIL image that is decoded only when its pixels are first used.

        A damaged file raises even if the transform ignores the pixels or catches the error. See
        Note [Late decoding] in transforms/_source.py.
        """
        record.source.belongs_to_sample = True
        with decoding_guard:
            try:
                value = self._stage.start(record.image(), sample)
            except Exception:
                record.source.verify()
                raise
            record.source.verify()
        record.source.belongs_to_sample = False
        record.source.release()
        return value

    def _decode_with_pillow(
        self, samples: Samples, results: list[Any], sources: list[str]
    ) -> dict[int, ImageInfo]:
        """Decode the images that C++ could not, run their C++ steps, and return their metadata."""
        default = self._image._default
        has_default_image = isinstance(default, PIL.Image.Image)
        rows = [
            row
            for row, result in enumerate(results)
            if isinstance(result, (bytes, _core.Failure)) or (result is None and has_default_image)
        ]
        if not rows:
            return {}
        geometry, infos = samples.geometry(self._name), {}
        leaders = LeaderGeometry(samples, self.work.leader)

        def decode(row: int) -> None:
            data = None if results[row] is None else member_bytes(results[row], sources[row])
            leader = leaders.at(row)
            if data is not None:
                image = self._pixels_of(next(pillow.frames(data, self.pipeline)), self._rotates)
            elif leader is None:
                image = self._pixels_of(pillow.Frame(default, 1), self._rotates)
            else:  # The default is stretched to the size of the leader's image.
                leader = leader.without_rotation()
                resized = default.resize(list(leader.integers()[1::-1]))
                image = self._pixels_of(pillow.Frame(resized, 1), False)
            if leader and image.applied_orientation != 1:
                leader = leader.without_rotation()
            results[row], geometry[row] = self.pipeline.run_on_pixels(
                image.pixels, image.orientation, int(samples.seeds[row]), samples.slots(row), leader
            )
            geometry[row][0].decoder_orientation = image.applied_orientation
            infos[row] = image.info

        samples.for_each(decode, lambda row: f"member {sources[row]!r}", rows, parallel=True)
        return infos

    def _pixels_of(self, frame: pillow.Frame, rotates: bool) -> pillow.Pixels:
        if not self._image._only_checks:
            pillow.require_scalable_levels(frame.image)
        orientation = pillow.orientation_of(frame.image) if rotates else 1
        pixels = pillow.to_pixels(frame.image, self._image._mode, self._image._background)
        return pillow.Pixels(pixels, dict(frame.image.info), orientation, frame.applied_orientation)

    def _run_python_steps(
        self, decoded: _core.Decoded, info: ImageInfo | None, sample: Sample
    ) -> Any:
        """Run the remaining transform steps on an image from C++, and return the field's value.

        The result is `IN_SLOT` if C++ has already written the image into the batch tensor. `info`
        is the image's metadata, if Pillow decoded the file.
        """
        if not decoded.views:
            return IN_SLOT
        read_info: InfoReader = dict
        if self._needs_info:
            file_or_info = decoded.encoded if info is None else info
            read_info = functools.partial(_info_for_steps, file_or_info, self._rotates)
        return self._stage.finish(decoded.views, sample, read_info)


def _info_for_steps(file_or_info: bytes | ImageInfo, is_rotated: bool) -> ImageInfo:
    info = info_of(file_or_info) if isinstance(file_or_info, bytes) else file_or_info
    return pillow.info_for_steps(info, is_rotated)


def _move_check(image: Image, context: BindContext) -> MoveCheck:
    """Return a check that raises if a Python step resizes, crops or flips the image unnoticed.

    Only the changes that would break buckets, or misalign another field, are checked.
    """
    advice = "Use a step of pyshard.transforms instead, before any Python step"
    on_new_size = on_flip = on_crop = None
    if context.size is not None:
        on_new_size = f"so field {context.name!r} does not have its bucket's shape. {advice}"
    if image._follow is not None:
        on_flip = on_crop = misalignment(image._follow)
    for other, field in context.fields.items():
        leader = getattr(field, "_leader", None)
        if leader is INFERRED and image._follow is None:
            on_new_size = on_flip = (
                f"which the mask in field {other!r} cannot follow, so the two would be "
                f"misaligned. {advice}, or pass follow=False to keep the mask as it is stored"
            )
        elif leader is not None and leader == context.name:
            on_new_size = on_flip = (
                f"which field {other!r}, {field!r}, cannot see, so it would not match the image. "
                f"{advice}. For the EXIF rotation, use exif_orientation=True"
            )
    return MoveCheck(on_new_size, on_flip, on_crop)


def _checked_cache_size(cache_gb: Any, reducing_gap: float | None) -> float:
    if isinstance(cache_gb, bool) or not (isinstance(cache_gb, Real) and 0 < float(cache_gb) < 1e4):
        raise ValueError(
            f"cache_gb must be a number of gigabytes above 0 and below 10,000, not {cache_gb!r}. "
            "Pass None for no cache"
        )
    if reducing_gap is not None:
        raise ValueError(
            "cache_gb cannot be combined with reducing_gap, because the scale at which an image is "
            "decoded may then differ between epochs. Remove reducing_gap"
        )
    return float(cache_gb)


def _pickled(steps: list[Any] | None) -> object:
    """Return a value that is equal only for steps with the same settings, in any process."""
    try:
        return hashlib.sha256(pickle.dumps(steps)).hexdigest()
    except Exception:  # Only this process and its forked workers then share the cache.
        return os.urandom(16).hex()


def checked_follow(follow: Any) -> Any:
    if follow is True:  # Otherwise it would be taken as the position 1.
        raise TypeError('follow must be the name of an image field, such as "image", not True')
    return follow


def checked_upright(upright: bool | None, *, may_follow: bool) -> bool | None:
    if upright is not None and not may_follow:
        raise ValueError(
            "upright= is for a field that follows an image field, that is, copies its crops, flips "
            "and EXIF rotation, but this field follows none. Pass follow= with the image field's "
            "name, or leave out upright="
        )
    return None if upright is None else checks.flag("upright", upright)


def misalignment(leader: Any) -> str:
    """Return the end of an error message about a crop or flip in a field's own transform.

    The field must stay aligned with the image field named `leader`, which its follow= refers to.
    """
    return (
        f"which would misalign it with field {leader!r}. Put that step into the transform of "
        f"field {leader!r}, whose crops and flips this field gets too, or pass follow=False to "
        "keep them independent"
    )


def check_leader(name: Any, follow: Any, upright: bool | None, fields: Mapping[Any, Field]) -> None:
    leaders = {n: f for n, f in fields.items() if isinstance(f, Image) and f._follow is None}
    if follow not in leaders:
        fix = f"Pass one of {list(leaders)}" if leaders else "Add such an Image, or remove follow="
        raise ValueError(
            f"field {name!r}: follow={follow!r} must name an Image that has no follow= itself. "
            f"{fix}"
        )
    leader = leaders[follow]
    if leader._program.views:
        raise ValueError(
            f"field {name!r} cannot take the crops and flips of field {follow!r}, because that "
            "field uses Views to give several views (differently augmented images) of each "
            "sample. Replace Views with one Image field for each view, and give each of those "
            f"its own copy of field {name!r}, with follow= set to that Image field's name"
        )
    if upright and not leader._exif_orientation:
        raise ValueError(
            f"field {name!r} has upright=True, but field {follow!r} is not rotated to match it. "
            f"Give field {follow!r} exif_orientation=True"
        )
    require_native_moves(f"field {name!r}", leader)


def check_own_moves(name: Any, own: list[Move], leader: Any, fields: Mapping[Any, Any]) -> None:
    """Raise if a field's own transform would misalign it with the image field named `leader`.

    A field with follow= already gets the crops, resizes and flips of `leader`. So its own geometric
    steps, `own`, must not be random, and must not repeat the steps of `leader`.
    """
    if move := first_move_with(own, Motion.random):
        raise ValueError(
            f"field {name!r} has the random step {move.name} in its own transform, "
            + misalignment(leader)
        )
    if len(own) > 1 and [m.motion for m in own] == [m.motion for m in fields[leader]._moves]:
        raise ValueError(
            f"field {name!r} already takes the moves (crops, resizes and flips) of field "
            f"{leader!r}, so its own {' and '.join(move.name for move in own)} would apply them a "
            "second time. Remove those steps, or pass follow=False"
        )


def require_native_moves(who: str, image: Image) -> None:
    if move := next((move for move in image._moves if not move.is_native), None):
        raise ValueError(
            f"{who} cannot see how {move.name} moves pixels (crops, resizes, flips or warps), "
            f"because that step runs in or after a Python step in {image!r}. Put the native steps "
            "that move pixels first, so that they run in C++, and give them plain numbers as fill "
            "(a Mask has its own fill). Move the other steps into the dataset's transform=. If one "
            "of those moves pixels, apply it to the mask there too"
        )


def output_size(reader: FieldReader | None) -> _core.Size | None:
    """Return the height and width of an image field's output, or None if they vary."""
    return reader.pipeline.shapes[0].size if isinstance(reader, ImageReader) else None


class LeaderGeometry:
    """Looks up how each image of a batch was cropped and flipped, so a mask can do the same.

    `leader` is the image field that the mask, or a second image, names in follow=. Threads may
    share this object.
    """

    def __init__(self, samples: Samples, leader: Any) -> None:
        self._leader = leader
        self._geometry = None if leader is None else samples.geometry(leader)

    def at(self, row: int) -> _core.Geometry | None:
        """Return the crops and flips that the image field named in follow= applied to one sample.

        `row` is the sample's position in the batch. The result is None if there is no follow=.
        """
        if self._geometry is None:
            return None
        if not (views := self._geometry[row]):
            raise DataError(
                f"this field copies the crops and flips of field {self._leader!r}, which has no "
                "image in this sample. Remove that image field's default= and pass "
                'on_missing="drop", or give it a PIL image as its default'
            )
        return views[0]


def _colour(value: int | str | Sequence[int]) -> tuple[int, int, int]:
    levels: Any = PIL.ImageColor.getrgb(value) if isinstance(value, str) else value
    if not isinstance(levels, Sequence):
        levels = [levels] * 3
    if len(levels) != 3:
        raise ValueError(f'background must be like 255, (255, 255, 255) or "white", not {value!r}')
    red, green, blue = (checks.integer("background", level, 0, 255) for level in levels)
    return red, green, blue
