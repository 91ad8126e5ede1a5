"""The field that tells where an image was cut from."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pyshard._base import checks
from pyshard._base.errors import warn
from pyshard._base.released import public
from pyshard._core import Motion
from pyshard._fields.field import Field, Rows, Stack
from pyshard._fields.image import Image, require_native_moves
from pyshard.transforms._motion import first_with


@public
class Geometry(Field):
    """Where the image of another field came from, as seven integers.

    They are the stored height and width; the top, left, height and width of the last native crop,
    in the frame that its step saw; and 1 if the image was flipped. `image_field` is that field's
    name or, in a tuple, its position. With Views, there is a row for each view.

    With `matrix`, it is instead the 3 x 3 float32 map from (x, y, 1) in the stored image to the
    output, for boxes and points. A pixel's centre is at +0.5.
    """

    _matrix = False

    def __init__(self, image_field: str | int, *, matrix: bool = False) -> None:
        self._image_field = image_field
        self._matrix = checks.flag("matrix", matrix)

    def __repr__(self) -> str:
        return f"Geometry({self._image_field!r}{', matrix=True' * self._matrix})"

    def _follows(self) -> Sequence[Any]:
        return [self._image_field]

    def _check(self, name: Any, fields: Mapping[Any, Field]) -> None:
        image = fields.get(self._image_field)
        if not isinstance(image, Image):
            images = [name for name, other in fields.items() if isinstance(other, Image)]
            raise ValueError(f"field {name!r}: {self!r} must name an image field: {images}")
        in_python = (move for move in image._moves if not move.is_native)
        if self._matrix:
            require_native_moves(f"field {name!r}: Geometry", image)
        elif move := first_with(in_python, Motion.crop | Motion.mirror):
            raise ValueError(
                f"field {name!r}: Geometry cannot see {move.name}, which runs in or "
                f"after Python in {image!r}; move it before the first step that does"
            )

    def _advise(self, name: Any, fields: Mapping[Any, Field]) -> None:
        image = fields[self._image_field]
        assert isinstance(image, Image)
        unseen = [
            move.name for move in image._moves if move.motion & (Motion.warp | Motion.unknown)
        ]
        if unseen and not self._matrix:
            warn(
                f"field {name!r}: the seven integers of Geometry do not tell what "
                f"{', '.join(dict.fromkeys(unseen))} may do to the places of pixels in {image!r}. "
                "They only hold the last native crop and the horizontal flip; see matrix=True"
            )

    def _finish(self, rows: Rows, name: Any) -> Stack:
        program = rows.native[self._image_field].compiled.stage.program
        shape, dtype = ((3, 3), torch.float32) if self._matrix else ((7,), torch.int64)
        unknown = [(0,) * math.prod(shape)] * len(program.outputs)
        found = [
            [view.matrix() if self._matrix else view.integers() for view in views] or unknown
            for views in rows.geometry(self._image_field)
        ]
        table = torch.tensor(found, dtype=dtype, device="cpu").view(len(found), -1, *shape)
        return Stack.of(table if program.views else table[:, 0])
