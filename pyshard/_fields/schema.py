"""The fields of a dataset, and the shape of its samples."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from pyshard._base.errors import ShardError
from pyshard._fields.bytes import Bytes, UnpackedBytes
from pyshard._fields.field import (
    ABSENT,
    BY_EXTENSION,
    NO_DEFAULT,
    Field,
    MemberField,
    NativeWork,
    parse_source,
)
from pyshard._fields.key import Key

Fields: TypeAlias = Mapping[str, Field | str] | Sequence[Field | str]

KEY = "__key__"
FIELDS_LIMIT = 1000


class Schema:
    def __init__(self, fields: Fields) -> None:
        if isinstance(fields, (str, bytes)) or not isinstance(fields, (Mapping, Sequence)):
            raise TypeError(f'fields must be a dict or a tuple, as ("jpg", "cls"), not {fields!r}')
        if not fields:
            raise ValueError("fields is empty; leave it out to get every member")
        self.is_dict = isinstance(fields, Mapping)
        entries = fields.items() if isinstance(fields, Mapping) else enumerate(fields)
        self.fields: dict[Any, Field] = {name: _field(name, entry) for name, entry in entries}
        for name, field in self.fields.items():
            field._check(name, self.fields)
        self.finishing_order = sorted(self.fields, key=self._depth)

    def _depth(self, name: Any) -> int:
        return max((self._depth(other) + 1 for other in self.fields[name]._follows()), default=0)

    @classmethod
    def of_members(cls, members: Collection[str]) -> "Schema":
        """Every member by its extension, in the samples that have it."""
        if len(members) > FIELDS_LIMIT:
            raise ShardError(
                f"the shards have {len(members)} distinct fields, as {list(members)[:3]}, over the "
                f"limit of {FIELDS_LIMIT}. A key ends at the first dot of a member's name"
            )
        fields: dict[str, Field] = {KEY: Key()}
        for name in members:
            field = fields[name] = _type_of(name)([name], default=ABSENT)
            field._sources = (name,)
        return cls(fields)

    def kinds(self) -> tuple[bool, list[tuple[Any, type]]]:
        """What two schemas must share for their samples to mix in a batch."""
        return self.is_dict, [(name, type(field)) for name, field in self.fields.items()]

    def required(self) -> dict[Any, MemberField]:
        return {
            name: field
            for name, field in self.fields.items()
            if isinstance(field, MemberField) and field._default is NO_DEFAULT
        }

    def native_work(self) -> dict[Any, NativeWork]:
        work: dict[Any, NativeWork] = {}
        streams = 0
        for name, field in self.fields.items():
            work[name] = field._native_work(streams)
            streams += work[name].pipeline is not None
        return work

    def pack(self, values: Iterable[Any]) -> Any:
        """A sample or a batch, from one value for each field."""
        if not self.is_dict:
            return tuple(values)
        named = zip(self.fields, values, strict=True)
        return {name: value for name, value in named if value is not ABSENT}

    def __repr__(self) -> str:
        return repr(self.pack(self.fields.values()))


def _field(name: Any, entry: Field | str) -> Field:
    if isinstance(entry, Field):
        return entry
    if not isinstance(entry, str):
        raise TypeError(
            f'field {name!r} must be an extension, as "txt", or a field object, as pyshard.Text(), '
            f"not {entry!r}"
        )
    if entry == KEY:
        return Key()
    types = {_type_of(source) for source in parse_source(entry)}
    if len(types) > 1:
        raise ValueError(
            f"field {name!r}: the extensions in {entry!r} are of different types; "
            f"name the one you want, as in pyshard.Bytes({entry!r})"
        )
    field: Field = types.pop()(entry)
    return field


def typed_field(member: str) -> Any:
    """The kind of field that its extension is short for, or None."""
    return BY_EXTENSION.get(member.removesuffix(".gz").rpartition(".")[2])


def _type_of(member: str) -> Any:
    return typed_field(member) or (UnpackedBytes if member.endswith(".gz") else Bytes)
