"""The fields that extensions, and "__key__", are short for."""

from typing import Any

from pyshard._fields.bytes import Bytes, UnpackedBytes
from pyshard._fields.field import BY_EXTENSION, Field, parse_source
from pyshard._fields.key import Key

KEY = "__key__"


def field_of(what: str, entry: Field | str) -> Field:
    if isinstance(entry, Field):
        return entry
    if not isinstance(entry, str):
        raise TypeError(
            f'{what} must be an extension, as "txt", or a field object, as pyshard.Text(), '
            f"not {entry!r}"
        )
    if entry == KEY:
        return Key()
    types = {type_of(source) for source in parse_source(entry)}
    if len(types) > 1:
        raise ValueError(
            f"{what}: the extensions in {entry!r} are of different types; "
            f"name the one you want, as in pyshard.Bytes({entry!r})"
        )
    field: Field = types.pop()(entry)
    return field


def typed_field(member: str) -> Any:
    """The kind of field that its extension is short for, or None."""
    return BY_EXTENSION.get(member.removesuffix(".gz").rpartition(".")[2])


def type_of(member: str) -> Any:
    return typed_field(member) or (UnpackedBytes if member.endswith(".gz") else Bytes)
