"""The interface between fields, which define a sample's values, and the code that loads batches.

A `Field` holds the user's settings. `Field.bind` turns it into a `FieldReader` for one set of
shards. C++ threads run the reader's `NativeWork` without the GIL, and then the loader calls
`FieldReader.finish`. docs/architecture.md explains how to add a field.
"""

import copy
import dataclasses
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.errors import DataError
from pyshard._base.formats import to_bytes
from pyshard._base.image_formats import IMAGE_EXTENSIONS, image_extensions
from pyshard._fields.transform_guard import TransformGuard
from pyshard._index.shard_index import ShardIndex
from pyshard.transforms._program import FloatConversion
from pyshard.transforms._watch import EditWatcher


class Unset(enum.Enum):
    __module__ = "pyshard._fields"

    NO_DEFAULT = enum.auto()
    ABSENT = enum.auto()  # As a default, it leaves the field out of samples that lack it.

    def __repr__(self) -> str:
        return self.name


NO_DEFAULT = Unset.NO_DEFAULT
ABSENT = Unset.ABSENT

# What the native job gives for one member. Bytes are left to Python, and None is a missing member.
MemberResult: TypeAlias = bytes | _core.Decoded | _core.Probed | _core.Failure | None

IN_SLOT = object()  # Stands for a value that has been written straight into the batch.


class SampleList(list[Any]):
    """A list that is one sample's value. Collation does not transpose it."""


class SampleDict(dict[str, Any]):
    """A dict that is one sample's value. Collation does not transpose it."""


class Stack(NamedTuple):
    """One field's values for many samples, as same-shaped tensors with no Python object each."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # Copies each sample's bytes into the given rows of the memory.
    fill: Callable[[NDArray[np.uint8], list[int]], None]

    @classmethod
    def of(cls, batch: torch.Tensor) -> "Stack":
        content = batch.reshape(len(batch), -1).view(torch.uint8).numpy()

        def fill(memory: NDArray[np.uint8], rows: list[int]) -> None:
            check_value_count(content, rows)
            memory[rows] = content

        return cls(tuple(batch.shape[1:]), batch.dtype, fill)


def check_value_count(values: Sized, rows: Sized) -> None:
    """Raise DataError unless `FieldReader.finish` has returned one value for each sample."""
    if len(values) != len(rows):
        raise DataError(
            f"the field's FieldReader.finish() gave {len(values)} values for {len(rows)} samples. "
            "It must return one value for each sample"
        )


class SlotShape(NamedTuple):
    """The shape and dtype of each tensor of a field that is decoded straight into the batch."""

    views: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    is_list: bool  # True if the field's value is a list of views instead of a single tensor.
    channels_last: bool


class NativeWork(NamedTuple):
    """Tells the C++ threads which tar members to read for a field, and how to decode them."""

    sources: tuple[str, ...] = ()  # The extensions that can supply it, in order of preference.
    operation: _core.FieldOperation | None = None
    slots: SlotShape | None = None
    leader: Any = None  # The name of the field whose crops and flips it follows.
    reads_all: bool = False  # True to read every source that a sample has, not just the first.
    is_random: bool = False  # True if the field needs the samples' seeds.
    is_streamed: bool = False  # True if C++ reads nothing, and the field calls `Samples.open`.

    @property
    def gives_pixels(self) -> bool:
        return self.operation is not None and self.operation.views > 0


class Samples(Protocol):
    """The samples of a batch that come from one set of shards, with one field's C++ results.

    A `row` is a sample's position in the arrays of this object.
    """

    numbers: Ints  # The samples' numbers in the index.
    indices: Ints  # Their indices in the dataset.
    seeds: NDArray[np.uint64]
    valid: NDArray[np.bool_]  # False for padding and for replacements.
    results: _core.FieldResults
    pool: _core.ThreadPool | None  # The native threads, if there are any.

    def for_each(
        self,
        work: Callable[[int], None],
        where: Callable[[int], str],
        rows: Iterable[int] | None = None,
        *,
        parallel: bool = False,
    ) -> None:
        """Call `work(row)` for each sample, or for `rows`. An exception marks that sample as bad.

        `where(row)` names what failed, such as "member 'jpg'", for the error message. Pass
        `parallel=True` for work that releases the GIL.
        """

    def read_again(self, rows: list[int], extensions: Sequence[str]) -> list[MemberResult]:
        """Read each row's member from its shard again, and return its bytes without decoding them.

        The member is the first of `extensions` that the sample has. This is slow, so use it only to
        describe an error.
        """

    def open(self, row: int, extensions: Sequence[str]) -> Any:
        """Return a `MemberFile` for the first of `extensions` that the sample has, or None."""

    def geometry(self, name: Any) -> list[list[_core.Geometry]]:
        """Return the crops and flips that an image field applied, as a list for each sample.

        A list has one item for each output image, so several with `Views`. It is empty if C++ did
        not decode the image, and the image's reader then fills it in.
        """

    def slots(self, row: int) -> tuple[NDArray[np.uint8], ...]:
        """Return the sample's row in each of the field's batch tensors, if those are allocated."""

    def allocate(
        self, row: int, key: Hashable | None, shape: Sequence[int], dtype: torch.dtype
    ) -> tuple[torch.Tensor, NDArray[np.uint8]]:
        """Return an uninitialised tensor for one sample's image, and its memory as a byte array.

        Images with the same `key` are rows of one batch tensor.
        """

    def submit(self, row: int, where: str, job: _core.Job, retry: Callable[[], _core.Job]) -> None:
        """Schedule a C++ job for one sample, to end before the field's values are used.

        If the job raises NeedsPillowError, the job that `retry` returns runs in its place. Any
        other failure marks the sample as bad, and `where` names what failed in the error message.
        """


class FieldReader(ABC):
    """Computes a field's values for one set of shards.

    Threads share a reader, so it must not store anything that belongs to one batch.
    """

    work = NativeWork()
    batches_as_list = False  # Otherwise the values are stacked, where that is possible.
    channels_last = False
    python_step: object = None  # The first of the user's steps that runs in Python.
    transform: object = None  # The user's steps, if they may be edited later.
    watch: EditWatcher | None = None  # When it sees such an edit, the field is bound again.
    # For each of its images, a last step that can be left to the device. See `leaves_floats`.
    conversions: tuple[FloatConversion, ...] = ()
    warning: str | None = None  # It is shown once, when the dataset is created.

    @abstractmethod
    def finish(self, samples: Samples) -> list[Any] | Stack:
        """Return the field's value for each sample, after C++ has read and decoded their files."""


@dataclasses.dataclass(frozen=True)
class BindContext:
    """The shards and the other fields for which `Field.bind` creates a reader.

    If `index` is None, `bind` is called only to check the field's settings.
    """

    name: Any = None
    # All fields of the dataset, and the readers of those that have been bound before this one.
    fields: Mapping[Any, "Field"] = dataclasses.field(default_factory=dict)
    readers: Mapping[Any, FieldReader] = dataclasses.field(default_factory=dict)
    index: ShardIndex | None = None
    match: Any = None  # For a `KeyedField`, its `source` and each sample's number in `rows`.
    size: _core.Size | None = None  # The size of its images, if it is bound for one bucket.
    leaves_floats: bool = False  # True if the reader must give 8 bits, without its `conversions`.


class Field(TransformGuard, ABC):
    """The settings for one value of each sample. Datasets and processes may share a field."""

    _default: Any = NO_DEFAULT
    _transform_advice = (
        "Create a new field with the transform, as in pyshard.{field}(transform=...), and pass it "
        "to dataset.with_fields(). Or edit the list or Compose that this field was created with"
    )

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @abstractmethod
    def bind(self, context: BindContext) -> FieldReader:
        """Create the `FieldReader` that computes this field's values for one set of shards.

        Raises if this field's settings conflict with the dataset's other fields.
        """

    @property
    def _phase(self) -> int:
        """The field's sort key. Lower values are computed first, so an image precedes its mask."""
        return 0

    def _identity(self) -> object:
        """Return the settings that the field's values depend on, as a key for caches."""
        return sorted(vars(copy.copy(self)).items())


FIELD_FOR_EXTENSION: dict[str, Any] = {}


class MemberField(Field):
    """A field whose value comes from a member, which is one of a sample's files in the tar.

    After `class Words(MemberField, extensions=("words",))`, a dataset accepts the string "words" as
    short for the field `Words("words")`.
    """

    _unpacks = True  # Whether it also accepts "name.gz", and decompresses that.
    _takes_any = ""  # What it reads by default, if that is more than one extension.
    _only_checks = False  # True if the values are discarded, so that they need not fit a dtype.
    _avoided: tuple[str, ...] = ()  # The extensions that it leaves to other fields.
    _last_choices: tuple[str, ...] = ()  # The extensions that it reads only if there is no other.

    def __init__(self, source: str | Sequence[str], default: Any) -> None:
        self._named = parse_source(source)
        self._sources = self._named
        if self._unpacks:
            self._sources += tuple(f"{name}.gz" for name in self._named if not name.endswith(".gz"))
        self._default = checked_default(default)

    def __init_subclass__(cls, extensions: Sequence[str] = ()) -> None:
        FIELD_FOR_EXTENSION.update(dict.fromkeys(extensions, cls))

    @property
    def _reads_any_image(self) -> bool:
        return bool(self._takes_any) and self._named == IMAGE_EXTENSIONS

    def _current_sources(self) -> tuple[str, ...]:
        """Return the extensions to read. For "any image", they depend on Pillow's plugins."""
        if not self._reads_any_image:
            return self._sources
        more = [name for name in image_extensions() if name not in (*self._named, *self._avoided)]
        sources = *self._sources, *more, *(f"{name}.gz" for name in more)
        return tuple(sorted(sources, key=self._last_choices.__contains__))

    def _without(self, reserved: Collection[str]) -> "MemberField":
        """Return a copy of this field that leaves the `reserved` file extensions to other fields.

        A field whose extensions the user chose explicitly is returned unchanged.
        """
        # A plugin may later claim an extension that is unknown now.
        unknown = sorted(n for n in reserved if "." not in n and n not in FIELD_FOR_EXTENSION)
        if not self._reads_any_image or not (unknown or set(self._sources) & set(reserved)):
            return self
        field = copy.copy(self)
        field._sources = tuple(source for source in self._sources if source not in reserved)
        named = (name for name in self._named if name in reserved)
        field._avoided = tuple(dict.fromkeys([*self._avoided, *named, *unknown]))
        return field

    def _choosing_last(self, shared: Collection[str]) -> "MemberField":
        """Return a copy that reads a `shared` extension only if a sample has no other image."""
        if not (shared and self._reads_any_image):
            return self
        field = copy.copy(self)
        field._last_choices = tuple(sorted(shared))
        return field


def field_label(name: Any, fields: Mapping[Any, Field]) -> str:
    """Return the words that identify one of `fields` in a message.

    A single field is shown without its name, which may be internal, as in `dataset.values(field)`.
    """
    return f"field {name!r}, {fields[name]!r}" if len(fields) > 1 else f"field {fields[name]!r}"


def checked_default(default: Any) -> Any:
    if isinstance(default, Field) or (isinstance(default, type) and issubclass(default, Field)):
        raise TypeError(
            f"default must be a value, not the field {default!r}. To fall back on another field, "
            "read both, give the first one default=None, and choose between them in "
            "ShardDataset(transform=...)"
        )
    return default


def parse_source(source: str | Sequence[str]) -> tuple[str, ...]:
    """Split a field's `source` argument into lowercase extensions."""
    names = source.split(";") if isinstance(source, str) else source
    message = f'source must be an extension, such as "jpg" or "jpg;png", not {source!r}'
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise TypeError(message)
    if not names or (isinstance(source, str) and not all(name.strip(". ") for name in names)):
        raise ValueError(message)
    if isinstance(source, str):
        names = [name.strip().removeprefix(".") for name in names]
    # The index changes the case of ASCII letters only.
    return tuple(to_bytes(name).lower().decode(errors="surrogateescape") for name in names)
