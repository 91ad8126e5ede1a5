"""The fields of a dataset, and the shape of its samples."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pyshard._base.errors import ShardError
from pyshard._base.types import Ints
from pyshard._fields.field import ABSENT, NO_DEFAULT, Field, MemberField, NativeWork, Setting
from pyshard._fields.key import Key
from pyshard._fields.shorthand import KEY, field_of, type_of
from pyshard._fields.side import KeyedField
from pyshard._order.plans import BatchShape

Fields: TypeAlias = Mapping[str, Field | str] | Sequence[Field | str]

FIELDS_LIMIT = 1000


class BucketShapes(NamedTuple):
    """Some sizes of images, and the shapes that a field gave them when buckets were created."""

    sizes: Ints
    shapes: Ints


class Schema:
    _bucket_shapes: BucketShapes | None = None

    def __init__(self, fields: Fields) -> None:
        if isinstance(fields, (str, bytes)) or not isinstance(fields, (Mapping, Sequence)):
            raise TypeError(f'fields must be a dict or a tuple, as ("jpg", "cls"), not {fields!r}')
        if not fields:
            raise ValueError("fields is empty; leave it out to get every member")
        self.is_dict = isinstance(fields, Mapping)
        entries = fields.items() if isinstance(fields, Mapping) else enumerate(fields)
        self.given = _without_reserved(
            {name: field_of(f"field {name!r}", entry) for name, entry in entries}
        )
        self.keyed = {n: field for n, field in self.given.items() if isinstance(field, KeyedField)}
        # Those that make the values.
        self.fields = self.given | {name: field._reader() for name, field in self.keyed.items()}
        self._check()
        for name, field in self.fields.items():
            field._advise(name, self.fields)
        self.finishing_order = sorted(
            self.fields, key=lambda name: (self.fields[name]._finishes_last, self._depth(name))
        )

    def _check(self) -> None:
        for name, field in self.fields.items():
            field._check(name, self.fields)

    def _depth(self, name: Any) -> int:
        return max((self._depth(other) + 1 for other in self.fields[name]._follows()), default=0)

    @classmethod
    def of_members(cls, members: Collection[str], *, only_checks: bool = False) -> "Schema":
        """Every member by its extension, in the samples that have it."""
        if len(members) > FIELDS_LIMIT:
            raise ShardError(
                f"the shards have {len(members)} distinct fields, as {list(members)[:3]}, over the "
                f"limit of {FIELDS_LIMIT}. A key ends at the first dot of a member's name"
            )
        fields: dict[str, Field] = {KEY: Key()}
        for name in members:
            field = fields[name] = type_of(name)([name], default=ABSENT)
            field._sources, field._only_checks = (name,), only_checks
        return cls(fields)

    def goes_with(self, other: "Schema") -> bool:
        """Whether their samples may meet in a batch."""
        pairs = zip(self.fields.values(), other.fields.values(), strict=False)
        has_names = (self.is_dict, list(self.fields)) == (other.is_dict, list(other.fields))
        return has_names and all(a._goes_with(b) or b._goes_with(a) for a, b in pairs)

    def own_members(self) -> dict[Any, MemberField]:
        """The fields that are read from the dataset's own shards."""
        return {n: field for n, field in self.given.items() if isinstance(field, MemberField)}

    def required(self) -> dict[Any, MemberField]:
        return {n: field for n, field in self.own_members().items() if field._default is NO_DEFAULT}

    def among(self, members: Callable[[], Collection[str]]) -> "Schema":
        """For shards that have these members."""
        if not any(field._takes_patterns for field in self.given.values()):
            return self
        bound, found = copy.copy(self), members()
        bound.given = {name: field._among(found) for name, field in self.given.items()}
        bound.fields = bound.given | {name: self.fields[name] for name in self.keyed}
        return bound

    def for_buckets(self, shapes: BucketShapes) -> "Schema":
        """A copy that refuses to load a bucket once an edit has changed the field's shapes."""
        bound = copy.copy(self)
        bound._bucket_shapes = shapes
        return bound

    def native_work(self, shape: BatchShape | None) -> dict[Any, NativeWork]:
        self._check()  # A transform may have been edited.
        work: dict[Any, NativeWork] = {}
        streams = 0
        for name in self.finishing_order:
            own = shape.size if shape is not None and shape.field == name else None
            setting = Setting(streams, work, own, name, self.fields)
            work[name] = self.fields[name]._native_work(setting)
            streams += work[name].pipeline is not None
        if shape is not None and self._bucket_shapes is not None:
            _check_buckets(shape.field, work[shape.field], self._bucket_shapes)
        return work

    def pack(self, values: Iterable[Any]) -> Any:
        """A sample or a batch, from one value for each field."""
        if not self.is_dict:
            return tuple(values)
        named = zip(self.fields, values, strict=True)
        return {name: value for name, value in named if value is not ABSENT}

    def __repr__(self) -> str:
        return repr(self.pack(self.given.values()))


def _without_reserved(fields: dict[Any, Field]) -> dict[Any, Field]:
    """Keep fields that have no source from taking the members of masks and followers."""
    reserved: dict[object, set[str]] = {}
    for field in fields.values():
        reserved.setdefault(field._origin(), set()).update(field._reserved_members())
    return {
        name: field._avoiding(members) if (members := reserved[field._origin()]) else field
        for name, field in fields.items()
    }


def _check_buckets(name: Any, work: NativeWork, expected: BucketShapes) -> None:
    assert work.pipeline is not None
    if not np.array_equal(work.pipeline.shapes_for(expected.sizes), expected.shapes):
        raise ValueError(
            f"the transform of field {name!r} was edited after its buckets were created, and now "
            "gives other shapes. Call pyshard.buckets() again, and create a new loader from the "
            "result"
        )
