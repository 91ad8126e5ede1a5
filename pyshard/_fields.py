"""Fields: what a dataset takes from each sample. Images have their own module."""

import codecs
import copy
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pyshard import _checks, _decoding
from pyshard._errors import DataError

Transform = Callable[[Any], Any]


class Unset(enum.Enum):
    NO_DEFAULT = enum.auto()
    ABSENT = enum.auto()  # As a default: the sample goes without this field.

    def __repr__(self) -> str:
        return self.name


NO_DEFAULT = Unset.NO_DEFAULT
ABSENT = Unset.ABSENT
NO_VALUE = object()  # From decoding: the default is to stand in.


class Field:
    _sources: tuple[str, ...] = ()  # The members that can supply it, the most wanted first.
    _batches_as_list = False

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class MemberField(Field):
    """A field that reads a member."""

    _unpacks = True

    def __init__(self, source: str | Sequence[str], default: Any) -> None:
        self._named = parse_source(source)
        self._sources = self._named
        if self._unpacks:
            self._sources += tuple(f"{name}.gz" for name in self._named if not name.endswith(".gz"))
        self._default = default


class ValueField(MemberField, ABC):
    """A field whose member is decoded in Python."""

    def __init__(
        self, source: str | Sequence[str], transform: Transform | None, default: Any
    ) -> None:
        super().__init__(source, default)
        self._transform = _checks.optional_callable("transform", transform)

    def __repr__(self) -> str:
        python = "" if self._transform is None else f", python=[{name_of(self._transform)}]"
        return f"{type(self).__name__}({';'.join(self._named)!r}{python})"

    @abstractmethod
    def _decode(self, data: bytes) -> Any: ...

    def _value(self, data: bytes | None) -> Any:
        """`data` is None where the member is missing."""
        value = NO_VALUE if data is None else self._decode(data)
        if value is NO_VALUE:
            if self._default is None or self._default is ABSENT:
                return self._default
            value = self._default_value()
        return value if self._transform is None else self._transform(value)

    def _default_value(self) -> Any:
        return copy.deepcopy(self._default)


def parse_source(source: str | Sequence[str]) -> tuple[str, ...]:
    names = source.split(";") if isinstance(source, str) else source
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise TypeError(f'source must be an extension, as "jpg" or "jpg;png", not {source!r}')
    if not names or (isinstance(source, str) and not all(name.strip(". ") for name in names)):
        raise ValueError(f'source must be an extension, as "jpg" or "jpg;png", not {source!r}')
    if isinstance(source, str):
        names = [name.strip().removeprefix(".") for name in names]
    # Only ASCII is folded, as in the index.
    return tuple(to_bytes(name).lower().decode(errors="surrogateescape") for name in names)


def to_bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def name_of(step: object) -> str:
    return getattr(step, "__name__", None) or type(step).__name__


class Text(ValueField):
    """A member as a str. A byte-order mark overrides `encoding`, and is dropped."""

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
                f'encoding must name one, as "cp1252" does, not {encoding!r}'
            ) from None

    def _decode(self, data: bytes) -> str:
        return _decoding.text(data, self._encoding, "; name its encoding with Text(encoding=...)")


class Label(ValueField):
    """A member that holds one integer."""

    def __init__(
        self,
        source: str | Sequence[str] = "cls",
        *,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)

    def _decode(self, data: bytes) -> int:
        return _decoding.label(data)


class Json(ValueField):
    """A JSON member, or the value at a dotted `path` in it, as "faces.0.box".

    With `dtype`, the value becomes a tensor. `default` also stands in where the path leads
    nowhere and, with `dtype`, for null.
    """

    def __init__(
        self,
        source: str | Sequence[str] = "json",
        *,
        path: str | None = None,
        dtype: torch.dtype | None = None,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)
        if path is not None and not (isinstance(path, str) and path):
            raise ValueError(f'path must be like "size.width", not {path!r}')
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch dtype, as torch.float32, not {dtype!r}")
        self._path = [] if path is None else path.split(".")
        self._dtype = dtype
        self._batches_as_list = dtype is None and transform is None

    def _decode(self, data: bytes) -> Any:
        value = _decoding.json_value(data)
        for name in self._path:
            if isinstance(value, dict) and name in value:
                value = value[name]
            elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
                value = value[int(name)]
            else:
                return self._instead(f"it has no {'.'.join(self._path)!r}")
        if value is None and self._dtype is not None:
            return self._instead(f"null cannot become {self._dtype}")
        return self._typed(value)

    def _instead(self, cause: str) -> Any:
        if self._default is NO_DEFAULT:
            raise DataError(f"{cause}; give Json(default=...) for such samples")
        return NO_VALUE

    def _default_value(self) -> Any:
        return self._typed(super()._default_value())

    def _typed(self, value: Any) -> Any:
        if self._dtype is None:
            return value
        try:
            tensor = torch.as_tensor(value, dtype=self._dtype)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise DataError(f"{value!r:.60} cannot become {self._dtype} ({error})") from error
        if not tensor.is_complex():
            exact = torch.as_tensor(value, dtype=torch.double)
            overflows = not torch.equal(tensor.isinf(), exact.isinf())
            if overflows or not (tensor.is_floating_point() or torch.equal(tensor.double(), exact)):
                raise DataError(f"{value!r:.60} does not fit {self._dtype}")
        return tensor


class Array(ValueField):
    """An .npy member as a tensor. An array of objects is refused, never unpickled."""

    def __init__(
        self,
        source: str | Sequence[str] = "npy",
        *,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)

    def _decode(self, data: bytes) -> torch.Tensor:
        return _decoding.array(data)

    def _default_value(self) -> torch.Tensor:
        value = super()._default_value()
        tensor = torch.as_tensor(value)
        if tensor.dtype == torch.get_default_dtype() and not hasattr(value, "dtype"):
            return torch.as_tensor(value, dtype=torch.float32)
        return tensor


class Bytes(ValueField):
    """A member's bytes, exactly as they are stored."""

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
    """What a name such as "bin.gz" stands for."""

    _unpacks = True


class Key(Field):
    """The sample's key: its members' name up to the first dot of the last component."""

    _batches_as_list = True


class Valid(Field):
    """False for a sample that pads an epoch or replaces a bad one."""


class Geometry(Field):
    """Where the image of another field came from, as seven integers.

    They are the stored height and width; the top, left, height and width of the last native crop,
    in the frame that its step saw; and 1 if the image was flipped. `image_field` is that field's
    name or, in a tuple, its position. With Views, there is a row for each view.
    """

    def __init__(self, image_field: str | int) -> None:
        self._image_field = image_field

    def __repr__(self) -> str:
        return f"Geometry({self._image_field!r})"
