"""The fields that are decoded in Python, and the choice of a field for a file extension."""

import codecs
import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from pyshard import _core
from pyshard._base import checks
from pyshard._base.checks import Transform
from pyshard._base.errors import DataError
from pyshard._base.image_formats import is_image_extension
from pyshard._base.released import public
from pyshard._fields import decoding
from pyshard._fields.field import (
    ABSENT,
    FIELD_FOR_EXTENSION,
    NO_DEFAULT,
    BindContext,
    Field,
    FieldReader,
    MemberField,
    MemberResult,
    NativeWork,
    Samples,
    Stack,
    parse_source,
)
from pyshard._fields.sample_info import Key
from pyshard.transforms._program import step_name

KEY = "__key__"
USE_DEFAULT = object()  # Decoding returns this if the member lacks the value.


class ValueField(MemberField):
    """A field that decodes one of a sample's files in Python. A subclass defines `_decode`."""

    _batches_as_list = False

    def __init__(
        self,
        source: str | Sequence[str],
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, default)
        self._transform = checks.optional_callable("transform", transform)

    def __repr__(self) -> str:
        python = [] if self._transform is None else [f"python=[{step_name(self._transform)}]"]
        return f"{type(self).__name__}({', '.join(self._arguments() + python)})"

    def _arguments(self) -> list[str]:
        return [repr(";".join(self._named))]

    def bind(self, context: BindContext) -> FieldReader:
        return ValueReader(self)

    @abstractmethod
    def _decode(self, data: bytes) -> Any:
        """Decode the bytes of one file. Raises DataError if they are invalid."""

    def _default_value(self) -> Any:
        return copy.deepcopy(self._default)


class ValueReader(FieldReader):
    """Decodes one field's files in Python, sample by sample. A subclass may add a faster path."""

    def __init__(self, field: ValueField, probe: _core.FieldOperation | None = None) -> None:
        self.field, self.work = field, NativeWork(field._current_sources(), probe)
        self.batches_as_list, self.python_step = field._batches_as_list, field._transform

    def finish(self, samples: Samples) -> list[Any] | Stack:
        if self.python_step is None and (batch := self._whole_batch(samples.results)) is not None:
            return batch
        values: list[Any] = self._take_results(samples)
        if self.python_step is None and (decoded := self._decode_all(values)) is not None:
            return decoded
        sources = sources_read(self, samples)

        def decode(row: int) -> None:
            values[row] = self._value(values[row], sources[row])

        samples.for_each(decode, lambda row: f"member {sources[row]!r}")
        return values

    def _whole_batch(self, results: _core.FieldResults) -> list[Any] | Stack | None:
        """Build a batch's values directly from the C++ results, or return None if impossible."""
        return None

    def _take_results(self, samples: Samples) -> list[MemberResult]:
        return samples.results.take()

    def _decode_all(self, results: list[Any]) -> list[Any] | None:
        """Decode a batch's files at once, or return None to have them decoded one by one."""
        return None

    def _from_probe(self, probed: _core.Probed) -> Any:
        return probed.value

    def _value(self, result: MemberResult, source: str) -> Any:
        field = self.field
        if result is None:
            value = USE_DEFAULT
        elif isinstance(result, _core.Probed):
            value = self._from_probe(result)
        else:
            value = field._decode(member_bytes(result, source if field._unpacks else ""))
        if value is USE_DEFAULT:
            if field._default is None or field._default is ABSENT:
                return field._default
            value = field._default_value()
        return value if field._transform is None else field._transform(value)


def sources_read(reader: FieldReader, samples: Samples) -> list[str]:
    """For each sample of a batch, return the extension of the file that a field has read."""
    sources = reader.work.sources
    return [sources[number] for number in samples.results.sources()]


def member_bytes(result: MemberResult, source: str) -> bytes:
    """Return the bytes of a file that C++ has read, decompressed if its extension ends in .gz.

    Raises DataError if C++ reported a failure instead.
    """
    if isinstance(result, _core.Failure):
        raise DataError(result.cause)
    assert isinstance(result, bytes)
    return decoding.gunzip(result) if source.endswith(".gz") else result


@public
class Bytes(ValueField):
    """Reads one of a sample's files as bytes, exactly as they are stored."""

    _unpacks = False

    def __init__(
        self,
        source: str | Sequence[str],
        *,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)

    def _decode(self, data: bytes) -> bytes:
        return data


class UnpackedBytes(Bytes):
    """Reads a gzipped file of a type that pyshard cannot decode, such as "bin.gz", as bytes.

    The bytes are decompressed.
    """

    __module__ = "pyshard._fields"
    _unpacks = True


@public
class Text(ValueField, extensions=("txt", "text", "transcript")):
    """Reads a sample's text file as a str.

    A byte-order mark overrides `encoding`, and is dropped.
    """

    def __init__(
        self,
        source: str | Sequence[str] = "txt",
        *,
        encoding: str = "utf-8",
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)
        try:
            self._encoding = codecs.lookup(encoding).name
            "".encode(encoding)
        except (LookupError, TypeError):
            raise ValueError(
                f'encoding must be the name of a text encoding, such as "cp1252", not {encoding!r}'
            ) from None

    def _decode(self, data: bytes) -> str:
        return decoding.text(data, self._encoding, "; name its encoding with Text(encoding=...)")


@public
class Label(ValueField, extensions=("cls", "cls2", "index", "inx", "id")):
    """Reads a sample's file that holds one integer as text, such as a class number."""

    def __init__(
        self,
        source: str | Sequence[str] = "cls",
        *,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)

    def bind(self, context: BindContext) -> FieldReader:
        return _LabelReader(self)

    def _decode(self, data: bytes) -> int:
        return decoding.label(data)


class _LabelReader(ValueReader):
    def _decode_all(self, results: list[Any]) -> list[Any] | None:
        are_bytes = set(map(type, results)) == {bytes}
        if are_bytes and all(map(bytes.isdigit, results)) and max(map(len, results)) < 19:
            return list(map(int, results))
        return None


def field_of(argument: str, entry: Field | str) -> Field:
    """Convert an entry of ``fields=``, such as "jpg;png" or "__key__", to a field object."""
    if isinstance(entry, Field):
        return entry
    if not isinstance(entry, str):
        raise TypeError(
            f'{argument} must be an extension, such as "txt", or a field object, such as '
            f"pyshard.Text(), not {entry!r}"
        )
    if entry == KEY:
        return Key()
    classes = {field_class(source) for source in parse_source(entry)}
    if len(classes) > 1:
        raise ValueError(
            f"{argument}: the extensions in {entry!r} are of different types, so they cannot be "
            f"decoded in one way. Pass a field object, such as pyshard.Bytes({entry!r})"
        )
    field: Field = classes.pop()(entry)
    return field


def decoding_field_class(member: str) -> Any:
    """Return the field class for a file extension, such as `Text` for "txt", or else None."""
    extension = member.removesuffix(".gz").rpartition(".")[2]
    image = FIELD_FOR_EXTENSION["image"] if is_image_extension(extension) else None
    return FIELD_FOR_EXTENSION.get(extension, image)


def field_class(member: str) -> Any:
    """Return the field class for a file extension. Unknown extensions are read as bytes."""
    return decoding_field_class(member) or (UnpackedBytes if member.endswith(".gz") else Bytes)
