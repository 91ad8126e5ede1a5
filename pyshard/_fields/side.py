"""Fields whose values lie outside the dataset's shards, and are found by a key."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard._base import checks
from pyshard._base.strings import Strings
from pyshard._base.types import Ints
from pyshard._fields.field import Field, Setting
from pyshard._fields.shorthand import field_of
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.patterns import Shards
from pyshard._storage.remote.storage import Storage


class KeyLot(NamedTuple):
    file: str
    keys: Strings  # An empty one stands for none.
    # "either" is text that may once have been integers, and have lost its leading zeros so.
    kind: Literal["text", "integers", "either"]


class Side(ABC):
    """Numbered rows with a key each: those of a table, or the samples of other shards."""

    name: str  # For messages.
    row_noun: str
    size: int
    files: list[str]
    keys_identity: object  # For caches, as is the next.
    values_identity: object = None  # That of `shards` is apart.
    shards: ShardIndex | None = None  # If the native job is to read the field from those.

    @abstractmethod
    def key_lots(self) -> Iterator[KeyLot]: ...

    @abstractmethod
    def lacks(self) -> Callable[[Ints], NDArray[np.bool_]] | None:
        """What tells the rows that have no value for the field. None if all have one."""

    def numbers(self) -> NDArray[Any] | None:
        """The field's value for every row, if those are numbers that are to be had at once."""
        return None


class Opening(NamedTuple):
    """How a dataset opens what its fields name."""

    storage: Storage
    open_shards: Callable[[Shards], ShardIndex]
    opened: dict[Any, Any]  # So that fields which name the same files share them.


class KeyedField(Field):
    """It is missing where no row has the key that `on` gives."""

    _allows_shared_keys = False

    def __init__(self, on: Field | str, allow_shared_keys: bool) -> None:
        self._on = key_field(on)
        self._allows_shared_keys = checks.flag("allow_shared_keys", allow_shared_keys)

    @abstractmethod
    def _open(self, opening: Opening) -> Side: ...

    def _reader(self) -> Field:
        """The field that makes the values, and that stands in the schema."""
        return self

    def _shown_on(self) -> list[str]:
        return [] if self._on._is_key else [f"on={self._on!r}"]


def key_field(on: Field | str) -> Field:
    """Check an argument `on`."""
    field = field_of("on", on)
    if field._is_of_place:
        raise TypeError(f"on={on!r} would differ from view to view; store dataset.keys() instead")
    if field._follows() or field._native_work(Setting(0, {})).has_pixels:
        raise TypeError(f'on must give text or an integer, as Json(path="uid") may, not {on!r}')
    return field
