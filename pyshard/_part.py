"""One index with the fields that are read from it. A sum of datasets has several."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from pyshard import _core
from pyshard._errors import ShardError, logger, warn
from pyshard._fields import ABSENT, Bytes, Field, MemberField, UnpackedBytes, to_bytes
from pyshard._image import Image
from pyshard._index.shard_index import ShardIndex
from pyshard._schema import Schema, type_of
from pyshard._views import Ints


class SlotShape(NamedTuple):
    """Of an image field whose images are all alike, and are decoded straight into the batch."""

    views: tuple[tuple[tuple[int, int, int], torch.dtype], ...]
    is_list: bool
    channels_last: bool


@dataclass
class Part:
    index: ShardIndex
    schema: Schema
    transform: Callable[[Any], Any] | None
    drops_missing: bool
    replaces_bad: bool

    def __getstate__(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self.__dataclass_fields__}

    @cached_property
    def pipelines(self) -> list[_core.Pipeline | None]:
        """For each field. Images draw by their number among the images, whatever lies between."""
        streams = iter(range(len(self.schema.fields)))
        return [
            field._pipeline(next(streams)) if isinstance(field, Image) else None
            for field in self.schema.fields.values()
        ]

    @cached_property
    def plan(self) -> _core.Plan:
        sources = [list(map(to_bytes, field._sources)) for field in self.schema.fields.values()]
        return _core.Plan(self.index.native, list(zip(sources, self.pipelines, strict=True)))

    @cached_property
    def slot_shapes(self) -> list[SlotShape | None]:
        return list(map(_slot_shape, self.schema.fields.values(), self.pipelines))

    @cached_property
    def draws(self) -> bool:
        return any(isinstance(f, Image) and f._program.draws for f in self.schema.fields.values())

    def incomplete_samples(self) -> Ints:
        """The samples that lack a field which has no default."""
        required = self.schema.required()
        found = self.index.native.field_counts()
        for name, field in required.items():
            if self.index.size and not any(source in found for source in field._sources):
                raise self.missing_error(0, name)
        for name, other in self.schema.fields.items():
            if not isinstance(other, MemberField) or other._default is ABSENT or name in required:
                continue
            if self.index.size and not any(s in found for s in other._sources):
                warn(
                    f"no sample has a member for field {name!r}, {other!r}, so all get its "
                    f"default. The fields found are {sorted(found)[:20]}"
                )
            elif (alike := self._alike(other)) is not None:
                warn(f"{alike[0]} samples get the default of field {name!r}, {other!r}; {alike[1]}")
        return self._lacking(list(required.values()))

    def missing_error(self, sample: int, name: Any = None) -> ShardError:
        required = self.schema.required()
        remedy = "name one of those"
        if name is None:
            name = next(n for n, field in required.items() if sample in self._lacking([field]))
            remedy = 'pass on_missing="drop", or give the field a default='
            if (other := self._alike(required[name], np.array([sample]))) is not None:
                remedy = other[1]
        counts = sorted(self.index.native.field_counts().items(), key=lambda item: -item[1])
        found = ", ".join(f"{member!r} ({count})" for member, count in counts[:20])
        return self.index.error(
            sample,
            f"it has no member for field {name!r}, {required[name]!r}. The fields found in the "
            f"{self.index.size} samples are {found}; {remedy}",
        )

    def report_dropped(self, samples: Ints) -> None:
        """Warn where it looks like a mistake in the fields, rather than a gap in the data."""
        logger.info("left out %d samples that lack a field", len(samples))
        for name, field in self.schema.required().items():
            if (other := self._alike(field, samples)) is not None:
                warn(
                    f"{other[0]} samples are left out, because they have no member for field "
                    f"{name!r}, {field!r}; {other[1]}"
                )

    def _alike(self, field: MemberField, among: Ints | None = None) -> tuple[int, str] | None:
        """How many have another extension of the field's type in its place, and the remedy."""
        used = {source for each in self.schema.fields.values() for source in each._sources}
        stems = {_stem(source) for source in field._named}
        kinds = {type_of(source) for source in field._named} - {Bytes, UnpackedBytes}
        others = [
            member
            for member in self.index.native.field_counts()
            if member not in used and _stem(member) in stems and type_of(member) in kinds
        ]
        if not others:
            return None
        sources = ";".join([*field._named, *others])
        lacking, without_others = self._lacking([field]), self._lacking([Bytes(others)])
        if len(np.union1d(lacking, without_others)) < self.index.size:
            return None  # A sample has both, so they are different things, as a photo and its mask.
        helped = np.setdiff1d(lacking, without_others, assume_unique=True)
        if not (count := len(helped) if among is None else int(np.isin(among, helped).sum())):
            return None
        remedy = f"to take {', '.join(map(repr, others))} too, write {sources!r}"
        if isinstance(field, Image) and stems == {""}:
            remedy += ", or pyshard.Image(), which takes any image extension"
        return count, remedy

    def _lacking(self, fields: list[MemberField]) -> Ints:
        if not fields:
            return np.empty(0, np.int64)
        sources = [list(map(to_bytes, field._sources)) for field in fields]
        return self.index.native.samples_lacking(sources)


def _stem(member: str) -> str:
    """Of "left.jpg" it is "left": "right.png" would be no stand-in."""
    return member.removesuffix(".gz").rpartition(".")[0]


def _slot_shape(field: Field, pipeline: _core.Pipeline | None) -> SlotShape | None:
    if not isinstance(field, Image) or not pipeline or field._program.first_python_step is not None:
        return None
    views = []
    for shape, output in zip(pipeline.shapes, field._program.outputs, strict=True):
        if shape.size is None:
            return None
        views.append(((shape.channels, shape.size.height, shape.size.width), output.dtype))
    return SlotShape(tuple(views), bool(field._program.views), field._channels_last)
