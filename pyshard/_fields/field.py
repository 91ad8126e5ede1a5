"""The protocol of a field: what a dataset takes from each sample."""

import copy
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.errors import DataError
from pyshard._base.member_names import IMAGE_EXTENSIONS, to_bytes
from pyshard._base.types import Ints
from pyshard._fields import decoding
from pyshard._fields.move_check import UnexpectedMove
from pyshard._fields.transform_guard import TransformGuard


class Unset(enum.Enum):
    __module__ = "pyshard._fields"

    NO_DEFAULT = enum.auto()
    ABSENT = enum.auto()  # As a default: the sample goes without this field.

    def __repr__(self) -> str:
        return self.name


NO_DEFAULT = Unset.NO_DEFAULT
ABSENT = Unset.ABSENT

BY_EXTENSION: dict[str, Any] = {}  # The kinds of field that an extension is short for.
IN_SLOT = object()  # As a value: the native job has written it into the batch.


class SlotShape(NamedTuple):
    """Of a field whose values are all alike, and are decoded straight into the batch."""

    views: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    is_list: bool
    channels_last: bool


class NativeWork(NamedTuple):
    """What a field asks of the native job, beyond reading its member."""

    pipeline: _core.Pipeline | None = None
    slots: SlotShape | None = None
    draws: bool = False
    compiled: Any = None  # Whatever else the field wants back in `_finish`.
    probe: _core.Probe | None = None
    mask: _core.MaskPipeline | None = None
    leader: Any = None  # The name of the field whose moves it follows.
    takes_all: bool = False  # Each of its sources that a sample has, and not only the first.

    @property
    def has_pixels(self) -> bool:
        return self.pipeline is not None or self.mask is not None


class Setting(NamedTuple):
    """What a field's native work depends on, besides the field."""

    stream: int  # It counts the pipelines before it, so that each has draws of its own.
    earlier: Mapping[Any, NativeWork]  # It holds that of the fields which it follows.
    shape: tuple[int, int] | None = None  # Of its values in this batch, if buckets go by it.
    name: Any = None
    fields: Mapping[Any, "Field"] = {}  # All of the dataset's fields.

    def size(self) -> _core.Size | None:
        return self.shape and _core.Size(*self.shape)


class Several(list[Any]):
    """A sample's list, which stays one in a batch."""


# Writes the bytes of each sample into its row of the memory.
Fill: TypeAlias = Callable[[NDArray[np.uint8], list[int]], None]


class Stack(NamedTuple):
    """A tensor for each sample, all alike. They go into the batch without an object for each."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    fill: Fill

    @classmethod
    def of(cls, batch: torch.Tensor) -> "Stack":
        content = batch.reshape(len(batch), -1).view(torch.uint8).numpy()
        return cls(
            tuple(batch.shape[1:]),
            batch.dtype,
            lambda memory, rows: memory.__setitem__(rows, content),
        )


class Rows(Protocol):
    """The samples of a batch that one native job has read. A list has an item for each."""

    fields: Mapping[Any, "Field"]
    native: Mapping[Any, NativeWork]
    indices: Ints  # In the dataset.
    seeds: NDArray[np.uint64]  # Functions of the seed, the epoch and the position.
    valid: NDArray[np.bool_]
    threads: int  # How many a field may use.

    def keys(self) -> list[str]: ...

    def outcomes(self, name: Any) -> list[Any]:
        """Bytes; None if missing; an error's text; a probe's finding, in a tuple of one; a
        pipeline's values, or True if they are in the slot."""

    def encoded(self, name: Any) -> list[bytes]:
        """The members that a pipeline has decoded, if its options keep them."""

    def member_counts(self, name: Any) -> list[int]:
        """With `takes_all`, how many items each sample has in the lists of that field."""

    def alike(self, name: Any, most: int) -> tuple[bytes, int, Fill] | None:
        """In place of `outcomes`, if all members are there and of one size: the first; how many
        of their first bytes are equal, up to `most`; and what takes their ends."""

    def matched(self, name: Any) -> tuple[Any, Ints]:
        """Of a KeyedField: its Side, and each sample's row there, or -1."""

    def sources(self, name: Any) -> list[str]:
        """The extensions of the members that were read."""

    def slots(self, name: Any, i: int) -> tuple[NDArray[np.uint8], ...]:
        """The bytes of a sample's place in the batch, for each view."""

    def room(
        self, name: Any, i: int, key: Hashable | None, shape: Sequence[int], dtype: torch.dtype
    ) -> tuple[torch.Tensor, NDArray[np.uint8]]:
        """An uninitialised image, and its bytes. Those of one `key` make a batch without a copy."""

    def start(self, i: int, where: str, job: _core.Job) -> None:
        """Have a small job done before the field's values are used. It may fail the sample."""

    def geometry(self, name: Any) -> list[list[_core.Geometry]]:
        """By view. Empty where the job decoded nothing; the field may fill those in."""

    def fail(self, i: int, where: str, error: Exception) -> None:
        """Note why a sample is bad. Its value is then ignored."""

    def check_cancelled(self) -> None: ...


class Field(TransformGuard, ABC):
    """All that the rest of pyshard knows of a field. docs/architecture.md tells how to add one.

    Fields are pickled, and shared by threads and datasets, so they keep nothing of a batch.
    """

    _sources: tuple[str, ...] = ()  # The members that can supply it, the most wanted first.
    _batches_as_list = False  # Otherwise, values that can be are stacked.
    _channels_last = False
    _takes_patterns = False
    _finishes_last = False  # For a field that may follow an image without naming it.
    _is_of_place = False  # Whether it tells where the sample stands in a view or an epoch.
    _default: Any = NO_DEFAULT
    _transform_advice = (
        "Create a new field with the transform, as in pyshard.{field}(transform=...), and pass it "
        "to dataset.with_fields(). Or edit the list or Compose that this field was created with"
    )

    def __init_subclass__(cls, extensions: Sequence[str] = ()) -> None:
        BY_EXTENSION.update(dict.fromkeys(extensions, cls))

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @property
    def _is_key(self) -> bool:
        """Then the index has its values."""
        return False

    def _check(self, name: Any, fields: Mapping[Any, "Field"]) -> None:
        """Raise if it does not fit the dataset's other fields. It is repeated after an edit."""
        return

    def _advise(self, name: Any, fields: Mapping[Any, "Field"]) -> None:
        """Warn about the field, once, when the dataset is created."""
        return

    def _origin(self) -> object:
        """The shards that it reads, if they are not the dataset's own."""
        return None

    def _reserved_members(self) -> Collection[str]:
        """The members that a field without a source must leave to this one."""
        return ()

    def _avoiding(self, reserved: Collection[str]) -> "Field":
        """The same field without these members, if it was given no source."""
        return self

    def _goes_with(self, other: "Field") -> bool:
        """Whether their values may meet in a batch. One of the two saying so is enough."""
        return type(self) is type(other)

    def _follows(self) -> Sequence[Any]:
        """The names of the fields that must finish before it."""
        return ()

    def _python_step(self) -> object:
        """The first of the user's steps that runs in Python, if there is one."""
        return None

    def _or_none(self) -> "Field":
        """The same field, with None as its default if it has none."""
        other = copy.copy(self)
        other._default = None if self._default is NO_DEFAULT else self._default
        return other

    def _version(self) -> object:
        """Asked before each batch. When it changes, so may `_native_work`."""
        return None

    def _editable_steps(self) -> object:
        """The transform that `_version` watches."""
        return None

    def _among(self, members: Collection[str]) -> "Field":
        """The field for shards that have these members. Only with `_takes_patterns` is it asked."""
        return self

    def _sizes(self) -> "Field | None":
        """The field of the heights and widths that decide its shapes, if buckets can go by it."""
        return None

    def _native_work(self, setting: Setting) -> NativeWork:
        return NativeWork()

    @abstractmethod
    def _finish(self, rows: Rows, name: Any) -> list[Any] | Stack:
        """Its value for each sample, once the native job is done."""

    def _identity(self) -> object:
        """All that its values depend on, for caches."""
        return sorted(vars(copy.copy(self)).items())  # A copy is without what was compiled.


def checked_default(default: Any) -> Any:
    if isinstance(default, Field) or (isinstance(default, type) and issubclass(default, Field)):
        raise TypeError(
            f"default must be a value, not the field {default!r}. To fall back on another field, "
            "read both, give the first one default=None, and choose between them in "
            "ShardDataset(transform=...)"
        )
    return default


class MemberField(Field):
    """A field that reads a member."""

    _unpacks = True
    _takes_any = ""  # What it takes without a source, if that is more than one extension.
    _only_checks = False  # Its values are discarded, so they need not fit their type.
    _avoided: tuple[str, ...] = ()  # The extensions that it leaves to other fields.

    def __init__(self, source: str | Sequence[str], default: Any) -> None:
        self._named = parse_source(source)
        self._sources = self._named
        if self._unpacks:
            self._sources += tuple(f"{name}.gz" for name in self._named if not name.endswith(".gz"))
        self._default = checked_default(default)

    def _avoiding(self, reserved: Collection[str]) -> Field:
        has_source = not self._takes_any or self._named != IMAGE_EXTENSIONS
        if has_source or not any(source in reserved for source in self._sources):
            return self
        field = copy.copy(self)
        field._sources = tuple(source for source in self._sources if source not in reserved)
        field._avoided = (*self._avoided, *(name for name in self._named if name in reserved))
        return field

    def _unpacked(self, source: str, outcome: Any) -> Any:
        if isinstance(outcome, str):
            raise DataError(outcome)
        if isinstance(outcome, bytes) and self._unpacks and source.endswith(".gz"):
            return decoding.gunzip(outcome)
        return outcome


def on_threads(
    rows: Rows, work: Callable[[int], None], items: Iterable[int], sources: list[str], threads: int
) -> None:
    """Do some work for these samples. Pillow decodes without the GIL, so threads help there."""

    def attempt(i: int) -> None:
        rows.check_cancelled()
        try:
            work(i)
        except UnexpectedMove:
            raise
        except Exception as error:
            rows.fail(i, f"member {sources[i]!r}", error)

    if len(items := list(items)) > 1 and threads > 1:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(attempt, items))
    else:
        list(map(attempt, items))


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
