"""The fields that describe an image instead of giving its pixels: Size and Geometry."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import PIL.Image
import torch

from pyshard import _core
from pyshard._base import checks
from pyshard._base.checks import Transform
from pyshard._base.image_formats import IMAGE_EXTENSIONS
from pyshard._base.released import public
from pyshard._core import Motion
from pyshard._fields import decoding, media, pillow
from pyshard._fields.field import NO_DEFAULT, BindContext, Field, FieldReader, Samples, Stack, Unset
from pyshard._fields.image import Image, require_native_moves
from pyshard._fields.images import matching, members_by_sample
from pyshard._fields.value import ValueField, ValueReader, member_bytes
from pyshard._fields.video import video_size
from pyshard.transforms._motion import first_move_with


@public
class Size(ValueField):
    """An image's height and width as two integers, read from its header alone.

    With `exif_orientation`, they are the height and width after the EXIF rotation.

    With patterns such as "*.jpg", as for `Images`, the value is N x 2, with a row for each file,
    and a batch holds a list. With a video's extension, it is the size of the upright frames.
    """

    _takes_any = "image extension"

    def __init__(
        self,
        source: str | Sequence[str] = IMAGE_EXTENSIONS,
        *,
        exif_orientation: bool = False,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)
        self._exif_orientation = checks.flag("exif_orientation", exif_orientation)

    @property
    def _has_patterns(self) -> bool:
        return any(set(name) & set("*?[") for name in self._named)

    def _arguments(self) -> list[str]:
        return [] if self._named == IMAGE_EXTENSIONS else super()._arguments()

    def bind(self, context: BindContext) -> FieldReader:
        probe = _core.size_probe(self._exif_orientation)
        if self._has_patterns:
            return _SizesReader(self, probe, matching(context, self._named, self._avoided))
        if all(name.rpartition(".")[2] in media.VIDEO_EXTENSIONS for name in self._named):
            media.library("av", "video")
            field = copy.copy(self)
            if self._default is not None and not isinstance(self._default, Unset):
                field._default = self._default_value()
            return media.StreamReader(field, context, video_size, self._transform)
        return _SizeReader(self, probe)

    def _decode(self, data: bytes) -> torch.Tensor:
        return torch.tensor(pillow.size_of(data, self._exif_orientation), dtype=torch.int64)

    def _default_value(self) -> Any:
        return decoding.typed(self._default, torch.int64).clone()


class _SizeReader(ValueReader):
    def _whole_batch(self, results: _core.FieldResults) -> Stack | None:
        sizes = results.probed_values()
        return None if sizes is None else Stack.of(torch.tensor(sizes, dtype=torch.int64))

    def _from_probe(self, probed: _core.Probed) -> torch.Tensor:
        return torch.tensor(probed.value, dtype=torch.int64)


class _SizesReader(_SizeReader):
    def __init__(self, field: Size, probe: _core.FieldOperation, sources: tuple[str, ...]) -> None:
        super().__init__(field, probe)
        self.work, self.batches_as_list = self.work._replace(sources=sources, reads_all=True), True

    def finish(self, samples: Samples) -> list[Any]:
        members, transform = members_by_sample(self, samples), self.field._transform
        values: list[Any] = [None] * len(members)
        where = [""] * len(members)

        def decode(row: int) -> None:
            sizes = []
            for source, result in members[row]:
                where[row] = f"member {source!r}"
                if isinstance(result, _core.Probed):
                    sizes.append(self._from_probe(result))
                else:
                    sizes.append(self.field._decode(member_bytes(result, source)))
            if not sizes:
                values[row] = self._value(None, "")
            else:
                values[row] = transform(torch.stack(sizes)) if transform else torch.stack(sizes)

        samples.for_each(decode, where.__getitem__)
        return values


def size_field_for(image: Image) -> Field:
    """Return a field that reads only the height and width of `image`'s files, for `buckets`."""
    image._check_for_buckets()
    default = image._default
    if isinstance(default, PIL.Image.Image):
        default = default.height, default.width
    elif default is not NO_DEFAULT:
        default = None
    size = Size(image._named, exif_orientation=image._exif_orientation, default=default)
    avoided = {*image._avoided, *(f"{name}.gz" for name in image._avoided)}
    return size._without(avoided)._choosing_last(image._last_choices)


@public
class Geometry(Field):
    """The crop and flip that were applied to the image of another field, as seven integers.

    The integers are the stored height and width; the top, left, height and width of the last crop
    that ran in C++; and 1 if the image was flipped. If the image is resized before the crop, the
    crop's position is in the resized image. `image_field` is the image field's name or, in a tuple,
    its position. If the transform uses `Views` to make several images from one, there is a row for
    each of them.

    With `matrix`, the value is instead the 3 x 3 float32 matrix that maps (x, y, 1) in the stored
    image to the output, for boxes and points. A pixel's centre is at +0.5.
    """

    _matrix = False

    def __init__(self, image_field: str | int, *, matrix: bool = False) -> None:
        self._image_field = image_field
        self._matrix = checks.flag("matrix", matrix)

    def __repr__(self) -> str:
        return f"Geometry({self._image_field!r}{', matrix=True' * self._matrix})"

    @property
    def _phase(self) -> int:
        return 2

    @property
    def _leader(self) -> Any:
        return self._image_field

    def bind(self, context: BindContext) -> FieldReader:
        name, image = context.name, context.fields.get(self._image_field)
        if not isinstance(image, Image):
            images = [n for n, other in context.fields.items() if isinstance(other, Image)]
            raise ValueError(f"field {name!r}: {self!r} must name an image field: {images}")
        in_python = (move for move in image._moves if not move.is_native)
        if self._matrix:
            require_native_moves(f"field {name!r}: Geometry", image)
        elif move := first_move_with(in_python, Motion.crop | Motion.mirror):
            raise ValueError(
                f"field {name!r}: Geometry cannot see {move.name} in {image!r}, because it records "
                "only the crops and flips that run in C++, and that one runs in or after a Python "
                "step. Move it before the first Python step of the transform"
            )
        reader = _GeometryReader(self._image_field, len(image._program.views), self._matrix)
        unseen = [m.name for m in image._moves if m.motion & (Motion.warp | Motion.unknown)]
        if unseen and not self._matrix:
            advice = (
                "Pass matrix=True to get a 3 x 3 matrix that includes every step"
                if all(move.is_native for move in image._moves)
                else "Move the Python steps into the dataset's transform="
            )
            reader.warning = (
                f"field {name!r}: the seven integers of Geometry do not describe how "
                f"{', '.join(dict.fromkeys(unseen))} may crop, flip or warp the image in "
                f"{image!r}. They only hold the last crop and the horizontal flip that ran in C++. "
                f"{advice}"
            )
        return reader


class _GeometryReader(FieldReader):
    def __init__(self, image_field: Any, views: int, gives_matrix: bool) -> None:
        self._image_field, self._views, self._gives_matrix = image_field, views, gives_matrix

    def finish(self, samples: Samples) -> Stack:
        shape, dtype = ((3, 3), torch.float32) if self._gives_matrix else ((7,), torch.int64)
        zeros = [(0,) * math.prod(shape)] * max(self._views, 1)  # For a sample without an image.
        found = [
            [view.matrix() if self._gives_matrix else view.integers() for view in views] or zeros
            for views in samples.geometry(self._image_field)
        ]
        table = torch.tensor(found, dtype=dtype, device="cpu").view(len(found), -1, *shape)
        return Stack.of(table if self._views else table[:, 0])
