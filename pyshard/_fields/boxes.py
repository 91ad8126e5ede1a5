"""The `Boxes` field."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import register_pytree_node

from pyshard import _core
from pyshard._base import checks
from pyshard._base.errors import DataError
from pyshard._base.released import public
from pyshard._fields import decoding
from pyshard._fields.field import (
    NO_DEFAULT,
    BindContext,
    FieldReader,
    MemberField,
    NativeWork,
    SampleDict,
    Samples,
)
from pyshard._fields.image import LeaderGeometry, check_leader, checked_follow, checked_upright
from pyshard._fields.json import dotted_key_advice, split_path
from pyshard._fields.value import member_bytes, sources_read

Format = Literal["xyxy", "xywh", "cxcywh", "xyxyn", "xywhn", "cxcywhn"]
_FORMATS = "xyxy", "xywh", "cxcywh", "xyxyn", "xywhn", "cxcywhn"
_LARGEST_FRACTION = 2  # A stored box may reach beyond its image.

# torchvision's steps look only into the kinds of container that are registered.
register_pytree_node(
    SampleDict,
    lambda value: (list(value.values()), list(value)),
    lambda values, names: SampleDict(zip(names, values, strict=True)),
)


@public
class Boxes(MemberField):
    """Bounding boxes from a JSON file, which get the same crops, flips and warps as an image.

    The value is a dict. Its "boxes" are N x 4 float32: left, top, right and bottom, in the pixels
    of the transformed image. Its "labels" are an int64 tensor, or a list if they are not integers.
    A box is clipped to the part of the image that is still visible, and is dropped together with
    its label if nothing of it is left. A batch holds a list of these dicts.

    Args:
        source: The extension of the JSON file.
        path: The dotted path of the list of boxes. A "*" stands for each item of a list, as in
            "annotations.*.bbox".
        labels: The path of a list with a label for each box. Without it, there are no "labels".
        format: How a stored box is written: "xyxy", "xywh" as in COCO, or "cxcywh". Add an "n", as
            in "cxcywhn", if the numbers are fractions of the image's width and height.
        follow: The name of the image field.
        min_visibility: Also drop a box of which less than this share is still visible.
        upright: For an image that is turned by its EXIF orientation, whether the boxes were drawn
            after that rotation. If this is None, such an image is a bad sample.

    Example:
        image = pyshard.Image("jpg", transform=[T.Resize((64, 64)), T.RandomHorizontalFlip(1.0)])
        fields = {"image": image, "target": pyshard.Boxes(path="boxes", follow="image")}
        target = pyshard.ShardDataset("demo/mixed", fields)[1]["target"]
        assert target["boxes"].tolist() == [[32, 0, 64, 32]]  # It was the top left quarter.
    """

    def __init__(
        self,
        source: str | Sequence[str] = "json",
        *,
        path: str,
        labels: str | None = None,
        format: Format = "xyxy",
        follow: str | int,
        min_visibility: float = 0.0,
        upright: bool | None = None,
    ) -> None:
        super().__init__(source, NO_DEFAULT)
        if not (isinstance(min_visibility, int | float) and 0 <= min_visibility <= 1):
            raise ValueError(f"min_visibility must be between 0 and 1, not {min_visibility!r}")
        self._path: str = _checked_path("path", path)
        self._labels: str | None = None if labels is None else _checked_path("labels", labels)
        self._follow: Any = checked_follow(follow)
        self._format: str = checks.choice("format", format, _FORMATS)
        self._min_visibility: float = float(min_visibility)
        self._upright: bool | None = checked_upright(upright, may_follow=True)

    def __repr__(self) -> str:
        return f"Boxes({';'.join(self._named)!r}, path={self._path!r}, follow={self._follow!r})"

    @property
    def _phase(self) -> int:
        return 2

    @property
    def _leader(self) -> Any:
        return self._follow

    def bind(self, context: BindContext) -> FieldReader:
        check_leader(context.name, self._follow, self._upright, context.fields)
        return _BoxesReader(self)

    def _value(self, document: Any, geometry: _core.Geometry) -> SampleDict:
        if self._upright is None and geometry.applied_orientation() != 1:
            raise DataError(
                "its image is turned by an EXIF orientation, and the boxes do not show which way "
                "they were drawn. Give Boxes upright=True if they were drawn on the image as a "
                "viewer shows it, or upright=False if they were drawn on the pixels as stored"
            )
        size = geometry.drawn_size(bool(self._upright))
        corners = self._corners(_list_at(document, self._path), size)
        boxes, visible = geometry.place_boxes(corners, bool(self._upright))
        kept = np.flatnonzero((visible > 0) & (visible >= self._min_visibility - 1e-9))
        value = SampleDict(boxes=torch.from_numpy(boxes[kept].astype(np.float32)))
        if self._labels is not None:
            if len(labels := _list_at(document, self._labels)) != len(corners):
                raise DataError(f"it has {len(corners)} boxes, but {len(labels)} labels")
            own = [labels[number] for number in kept]
            are_integers = all(type(label) is int for label in labels)
            value["labels"] = torch.tensor(own, dtype=torch.int64) if are_integers else own
        return value

    def _corners(self, stored: list[Any], size: _core.Size) -> NDArray[np.float64]:
        """Return the boxes as left, top, right and bottom, in pixels."""
        try:
            boxes = np.array(stored or np.empty((0, 4)), np.float64)
        except (ValueError, TypeError):
            boxes = np.empty(0)
        if boxes.shape[1:] != (4,) or not np.isfinite(boxes).all():
            raise DataError(
                f"{self._path!r} must be a list of boxes of four numbers each, not {stored!r:.80}. "
                'If the boxes are inside objects, write a path such as "annotations.*.bbox"'
            )
        if self._format.endswith("n"):
            if boxes.size and boxes.max() > _LARGEST_FRACTION:
                raise DataError(
                    f"a box holds the number {boxes.max():g}, so it seems to be in pixels, and not "
                    f'in fractions of the image\'s size. Pass format="{self._format[:-1]}"'
                )
            boxes *= [size.width, size.height] * 2
        elif boxes.size and boxes.max() < _LARGEST_FRACTION and (boxes % 1).any():
            raise DataError(
                "its boxes all lie within two pixels, so they seem to be fractions of the image's "
                f'size. Pass format="{self._format}n"'
            )
        if self._format.startswith("cxcy"):
            boxes[:, :2] -= boxes[:, 2:] / 2
        if "wh" in self._format:
            boxes[:, 2:] += boxes[:, :2]
        if (boxes[:, 2:] < boxes[:, :2]).any():
            cause = f"a box has a negative width or height in the format {self._format!r}"
            if self._format.startswith("xyxy"):
                cause += (
                    ". If the boxes are stored as left, top, width and height, pass "
                    f'format="{self._format.replace("xyxy", "xywh")}"'
                )
            raise DataError(cause)
        return boxes


class _BoxesReader(FieldReader):
    batches_as_list = True

    def __init__(self, field: Boxes) -> None:
        self._field, self.work = field, NativeWork(field._sources)

    def finish(self, samples: Samples) -> list[Any]:
        values: list[Any] = samples.results.take()
        sources, images = sources_read(self, samples), LeaderGeometry(samples, self._field._follow)

        def decode(row: int) -> None:
            document = decoding.json_value(member_bytes(values[row], sources[row]))
            geometry = images.at(row)
            assert geometry is not None
            values[row] = self._field._value(document, geometry)

        samples.for_each(decode, lambda row: f"member {sources[row]!r}")
        return values


def _checked_path(name: str, path: Any) -> str:
    if not (isinstance(path, str) and path):
        raise ValueError(f'{name} must be a dotted path such as "objects.*.bbox", not {path!r}')
    return path


def _list_at(document: Any, path: str) -> list[Any]:
    def find(value: Any, names: list[str]) -> Any:
        if not names:
            return value
        name, *rest = names
        if isinstance(value, list) and name == "*":
            return [find(item, rest) for item in value]
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            return find(value[int(name)], rest)
        if isinstance(value, dict) and name in value:
            return find(value[name], rest)
        has = f"the keys {list(value)[:30]}" if isinstance(value, dict) else f"{value!r:.60}"
        has += dotted_key_advice(value, name)
        raise DataError(f"the JSON has no {path!r}; where {name!r} should be, it has {has}")

    if not isinstance(found := find(document, split_path(path)), list):
        raise DataError(f"{path!r} in the JSON must be a list, not {found!r:.60}")
    return found
