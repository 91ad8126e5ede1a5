"""`Schema`, which holds a dataset's fields, and functions that inspect or adapt one field."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError, warn
from pyshard._base.image_formats import PluginCarrier
from pyshard._fields.column import Column
from pyshard._fields.field import ABSENT, NO_DEFAULT, BindContext, Field, FieldReader, MemberField
from pyshard._fields.image import Image, ImageReader
from pyshard._fields.image_info import size_field_for
from pyshard._fields.joined import Join, Joined, KeyedField
from pyshard._fields.json import HasPath, Json
from pyshard._fields.mask import Mask
from pyshard._fields.sample_info import Key
from pyshard._fields.value import KEY, ValueField, field_class, field_of
from pyshard._index.shard_index import ShardIndex
from pyshard._order.plans import BatchShape

Fields: TypeAlias = Mapping[str, Field | str] | Sequence[Field | str]

FIELDS_LIMIT = 1000


class BucketShapes(NamedTuple):
    """Some stored image sizes, and their shapes after the transform when `buckets` was called."""

    sizes: Ints
    shapes: Ints


class Schema:
    """A dataset's fields by name. The fields of a tuple are named by their positions."""

    _bucket_shapes: BucketShapes | None = None

    def __init__(self, fields: Fields) -> None:
        if isinstance(fields, (str, bytes)) or not isinstance(fields, (Mapping, Sequence)):
            raise TypeError(
                f'fields must be a dict or a tuple, such as ("jpg", "cls"), not {fields!r}'
            )
        if not fields:
            raise ValueError("fields is empty; leave it out to read all of each sample's files")
        self._plugins = PluginCarrier()
        self.is_dict = isinstance(fields, Mapping)
        entries = fields.items() if isinstance(fields, Mapping) else enumerate(fields)
        self.fields = _without_reserved(
            {name: field_of(f"field {name!r}", entry) for name, entry in entries}
        )
        self.joins = {
            name: Join(field._on, field._allows_shared_keys, field._open)
            for name, field in self.fields.items()
            if isinstance(field, KeyedField)
        }
        for reader in self.bind(None, {}, None).values():
            if reader.warning:
                warn(reader.warning)

    @classmethod
    def of_members(cls, members: Collection[str], *, only_checks: bool = False) -> "Schema":
        """Return the fields for ``fields=None``: the key, and each file decoded by extension."""
        if len(members) > FIELDS_LIMIT:
            raise ShardError(
                f"the shards have {len(members)} distinct file extensions, such as "
                f"{list(members)[:3]}, which is over the limit of {FIELDS_LIMIT}. Everything after "
                "the first dot of a file's name is its extension, so check for extra dots in the "
                "names, or pass fields="
            )
        fields: dict[str, Field] = {KEY: Key()}
        for name in members:
            field = fields[name] = read_exactly(field_class(name)([name], default=ABSENT), name)
            field._only_checks = only_checks
        return cls(fields)

    def __repr__(self) -> str:
        return repr(self.pack(self.fields.values()))

    def bind(
        self,
        index: ShardIndex | None,
        matches: Mapping[Any, Any],
        shape: BatchShape | None,
        converted_later: Collection[Any] = (),
    ) -> dict[Any, FieldReader]:
        """Create the objects that decode each field, ordered so that images precede their masks."""
        inner = {name: inner_field(field) for name, field in self.fields.items()}
        readers: dict[Any, FieldReader] = {}
        for name, field in sorted(inner.items(), key=lambda item: item[1]._phase):
            size = _core.Size(*shape.size) if shape is not None and shape.field == name else None
            is_late = name in converted_later
            context = BindContext(name, inner, readers, index, matches.get(name), size, is_late)
            readers[name] = field.bind(context)
        if shape is not None and (expected := self._bucket_shapes) is not None:
            found = output_shapes(readers[shape.field], expected.sizes)
            if not np.array_equal(found, expected.shapes):
                raise ValueError(
                    f"the transform of field {shape.field!r} was edited after its buckets were "
                    "created, and now gives other shapes. Call pyshard.buckets() again, and create "
                    "a new loader from the result"
                )
        return readers

    def for_buckets(self, shapes: BucketShapes) -> "Schema":
        """Return a copy that raises if the image transform is edited to give other `shapes`."""
        schema = copy.copy(self)
        schema._bucket_shapes = shapes
        return schema

    def is_compatible(self, other: "Schema") -> bool:
        """Return True if two datasets' fields are alike enough to share a batch."""
        if (self.is_dict, list(self.fields)) != (other.is_dict, list(other.fields)):
            return False
        return all(map(_are_compatible, self.fields.values(), other.fields.values()))

    def pack(self, values: Iterable[Any]) -> Any:
        """Return a sample or a batch, as a tuple or a dict, from one value for each field."""
        if not self.is_dict:
            return tuple(values)
        named = zip(self.fields, values, strict=True)
        return {name: value for name, value in named if value is not ABSENT}


def inner_field(field: Field) -> Field:
    """Unwrap ``Joined(shards, field)`` to its `field`. Any other field is returned as it is."""
    return field._field if isinstance(field, Joined) else field


def default_of(field: Field) -> Any:
    """Return the field's default, or NO_DEFAULT."""
    return inner_field(field)._default


def identity_of(field: Field) -> object:
    """Return the settings that the field's values depend on, as a key for caches."""
    return field._identity()


def has_user_code(field: Field) -> bool:
    """Return True if computing the field's values runs a user's function or subclass.

    The field that gives a `Column` or a `Joined` its lookup keys (`on`) does not count, because its
    results are cached separately.
    """
    classes = type(field), type(inner_field(field))
    if any(each.__module__.partition(".")[0] != "pyshard" for each in classes):
        return True
    return field.bind(BindContext()).python_step is not None


def read_exactly(field: MemberField, member: str) -> MemberField:
    """Make a new field read only the extension `member`, and not its ".gz" variant too."""
    field._sources = (member,)
    return field


def with_none_default(field: Field) -> Field:
    """Return the field with None as its default, unless it has a default already."""
    inner = copy.copy(inner_field(field))
    inner._default = None if inner._default is NO_DEFAULT else inner._default
    return _with_inner(field, inner)


def size_field(field: Field) -> Field | None:
    """For an image field, return a field that reads only the images' sizes. Otherwise None."""
    inner = inner_field(field)
    return _with_inner(field, size_field_for(inner)) if isinstance(inner, Image) else None


def has_path_field(field: Field) -> Field | None:
    """For ``Json(path=...)``, return a field that says if a sample's JSON has that path.

    For any other field, return None.
    """
    inner = inner_field(field)
    return _with_inner(field, HasPath(inner)) if isinstance(inner, Json) and inner._path else None


def output_shapes(reader: FieldReader, sizes: Ints) -> Ints:
    """Return the shape that an image of each size has after an image field's transform.

    Each is encoded as ``height << 32 | width``. It is negative if the shape is random.
    """
    assert isinstance(reader, ImageReader)
    return reader.pipeline.shapes_for(sizes)


def _with_inner(field: Field, inner: Any) -> Field:
    if not isinstance(field, Joined):
        return inner  # type: ignore[no-any-return]
    joined = copy.copy(field)
    joined._field = inner
    return joined


def _are_compatible(*fields: Field) -> bool:
    first, second = pair = list(map(inner_field, fields))
    if any(isinstance(field, Column) for field in pair):
        return all(isinstance(field, (Column, ValueField)) for field in pair)
    return type(first) is type(second)


def _without_reserved(fields: dict[Any, Field]) -> dict[Any, Field]:
    """Stop image fields that accept any extension from reading a file that is meant as a mask.

    Nor may they read the file of a second image that gets the same crops through ``follow=``. A
    file whose alpha channel is the mask may be the image too, if the sample has no other image.
    """
    # Both hold extensions, by the shards that the members are in.
    reserved: defaultdict[object, set[str]] = defaultdict(set)
    shared: defaultdict[object, set[str]] = defaultdict(set)

    def shards_of(field: Field) -> object:
        return field._shards if isinstance(field, Joined) else None

    def restricted(field: Field) -> Field:
        inner, shards = inner_field(field), shards_of(field)
        if not isinstance(inner, MemberField) or not (reserved[shards] or shared[shards]):
            return field
        return _with_inner(field, inner._without(reserved[shards])._choosing_last(shared[shards]))

    for field in fields.values():
        inner = inner_field(field)
        if isinstance(inner, Mask) and inner._channel is not None:
            shared[shards_of(field)].update(inner._sources)
        elif isinstance(inner, Mask) or (isinstance(inner, Image) and inner._is_named_follower):
            reserved[shards_of(field)].update(inner._sources)
    return {name: restricted(field) for name, field in fields.items()}
