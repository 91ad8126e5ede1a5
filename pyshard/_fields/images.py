"""The field for samples with several images."""

import copy
import fnmatch
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from pyshard import _core
from pyshard._base import checks
from pyshard._base.errors import DataError
from pyshard._base.image_formats import IMAGE_EXTENSIONS, image_extensions
from pyshard._base.released import public
from pyshard._base.torch_utils import one_torch_thread
from pyshard._fields import pillow
from pyshard._fields.field import (
    NO_DEFAULT,
    BindContext,
    FieldReader,
    MemberField,
    SampleDict,
    SampleList,
    Samples,
)
from pyshard._fields.image import Image, ImageReader
from pyshard._fields.python_steps import Sample
from pyshard._fields.value import member_bytes, sources_read
from pyshard.transforms._images import ImageInfo

_ANY_IMAGE = tuple(f"*.{extension}" for extension in IMAGE_EXTENSIONS)


@public
class Images(MemberField):
    """Reads all of a sample's image files that match `source`, and gives them as a list.

    A batch holds a list of those lists. The images of one sample get the same random crops, flips
    and colours. A TIFF gives each of its pages, and an animation each of its frames.

    Args:
        source: A pattern for the part of a file's name after the sample's key and its dot, or
            several as "*.jpg;*.png". "*.jpg" reads "jpg", "2.jpg" and "left.jpg". Files come in
            natural order, so 2 is before 10. By default, every file with an image extension that is
            not named by a `Mask` or by an `Image` with `follow`.
        names: Give a dict instead, from that part of each file's name, in lowercase, to its image.
            A file then gives only its first page or frame.
        default: The value for a sample in which no file matches.

    The other options are those of `Image`, except for `follow`. `max_pixels` limits the sum over a
    file's pages or frames.
    """

    _gives_names = False

    def __init__(
        self,
        source: str | Sequence[str] = _ANY_IMAGE,
        *,
        names: bool = False,
        default: Any = NO_DEFAULT,
        **options: Any,
    ) -> None:
        if "follow" in options:
            raise TypeError(
                "Images has no follow=; read each member with pyshard.Image(follow=...)"
            )
        super().__init__(source, default)
        self._gives_names = checks.flag("names", names)
        self._image = Image(default=None, **options)

    def __repr__(self) -> str:
        parts = [] if self._named == _ANY_IMAGE else [repr(";".join(self._named))]
        parts += [f"except {';'.join(self._avoided)!r}"] if self._avoided else []
        parts += filter(None, [repr(self._image).removeprefix("Image(").removesuffix(")")])
        return f"Images({', '.join(parts)})"

    def _without(self, reserved: Collection[str]) -> MemberField:
        if self._named != _ANY_IMAGE:
            return self
        field = copy.copy(self)
        names = {member.removesuffix(".gz") for member in reserved}
        field._avoided = tuple(sorted(names.union(self._avoided)))
        return field

    def bind(self, context: BindContext) -> FieldReader:
        patterns = self._named
        if patterns == _ANY_IMAGE:
            patterns = tuple(f"*.{extension}" for extension in image_extensions())
        return _ImagesReader(self, context, matching(context, patterns, self._avoided))


def matching(
    context: BindContext, patterns: Sequence[str], avoided: Collection[str]
) -> tuple[str, ...]:
    """Return the extensions in the shards that match any of the patterns, in natural order."""

    def matches(member: str) -> bool:
        if (plain := member.removesuffix(".gz")) in avoided:
            return False
        names = member, f".{member}", plain, f".{plain}"
        return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)

    members = () if context.index is None else context.index.native.field_counts()
    return tuple(sorted(filter(matches, members), key=_natural_order))


def members_by_sample(reader: FieldReader, samples: Samples) -> list[list[tuple[str, Any]]]:
    """For a field that reads all its sources, return each sample's extensions and C++ results."""
    if not reader.work.sources:
        return [[] for _ in samples.indices]
    pairs = zip(sources_read(reader, samples), samples.results.take(), strict=True)
    own = (itertools.islice(pairs, count) for count in samples.results.member_counts())
    return [[pair for pair in members if pair[1] is not None] for members in own]


class _Frame(NamedTuple):
    """An image file, or one page or frame of it, after the steps that run in C++."""

    source: str
    decoded: _core.Decoded
    info: ImageInfo | None = None


class _ImagesReader(ImageReader):
    batches_as_list = True

    def __init__(self, field: Images, context: BindContext, sources: tuple[str, ...]) -> None:
        super().__init__(field._image, context, all_frames=True)
        self.work = self.work._replace(sources=sources, slots=None, reads_all=True)
        self._default, self._gives_names = field._default, field._gives_names

    def finish(self, samples: Samples) -> list[Any]:
        members = members_by_sample(self, samples)
        frames: list[list[_Frame]] = [[] for _ in members]
        values: list[Any] = [SampleList() for _ in members]
        where = [""] * len(members)  # The member that each sample has reached, for errors.

        def decode(row: int) -> None:
            for source, result in members[row]:
                where[row] = f"member {source!r}"
                if isinstance(result, _core.Decoded):
                    frames[row].append(_Frame(source, result))
                else:
                    data = member_bytes(result, source)
                    frames[row] += self._decode_frames(data, source, int(samples.seeds[row]))

        def run_steps(row: int) -> None:
            for source, decoded, info in frames[row]:
                where[row] = f"the transform of member {source!r}"
                sample = Sample(samples, row, source, shares_batch=False)
                values[row].append(self._run_python_steps(decoded, info, sample))

        needs_pillow = any(isinstance(result, bytes) for _, result in itertools.chain(*members))
        samples.for_each(decode, where.__getitem__, parallel=needs_pillow)
        with one_torch_thread():
            samples.for_each(run_steps, where.__getitem__)
        if self._gives_names:
            names = ([frame.source for frame in own] for own in frames)
            values = [
                SampleDict(zip(*pair, strict=False)) for pair in zip(names, values, strict=True)
            ]
        return [value or self._default_value() for value in values]

    def _decode_frames(self, data: bytes, source: str, seed: int) -> list[_Frame]:
        frames, pixel_count, limit = [], 0, self._image._max_pixels
        wanted = 1 if self._gives_names else None
        for frame in itertools.islice(pillow.frames(data, self.pipeline), wanted):
            if (pixel_count := pixel_count + frame.image.height * frame.image.width) > limit:
                raise DataError(
                    f"its frames have more than max_pixels={limit} pixels in total. To read this "
                    "multi-page or animated image, pass a larger max_pixels to Images"
                )
            image = self._pixels_of(frame, self._rotates)
            decoded, _ = self.pipeline.run_on_pixels(image.pixels, image.orientation, seed, ())
            frames.append(_Frame(source, decoded, image.info))
        return frames

    def _default_value(self) -> Any:
        default = copy.deepcopy(self._default)
        if type(default) is dict:
            return SampleDict(default)
        return SampleList(default) if type(default) is list else default


def _natural_order(member: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", member)
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], member
