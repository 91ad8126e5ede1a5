"""Which row of a side each sample of an index has."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import BinaryIO, Protocol

import numpy as np

from pyshard import _core
from pyshard._base.errors import ShardError
from pyshard._base.strings import Strings
from pyshard._base.types import Ints
from pyshard._fields.side import KeyLot, Side
from pyshard._index.keys import keys_of, lots_of
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.cache import digest
from pyshard._storage.stored import Stored, map_array

VERSION = 2


class SampleKeys(Protocol):
    """What the field `on` gives for each sample. An empty string stands for nothing."""

    def identity(self) -> object: ...

    def prepare(self) -> None:
        """Do the part of the work that processes can share."""

    def forget(self) -> None:
        """Free the memory. They can be made again."""

    def are_integers(self) -> bool: ...
    def lots(self) -> Iterator[Strings]: ...
    def at(self, sample: int) -> str: ...


class OwnKeys(SampleKeys):
    def __init__(self, index: ShardIndex) -> None:
        self._index = index

    def identity(self) -> object:
        return self._index.fingerprint

    def prepare(self) -> None:
        return

    def forget(self) -> None:
        return

    def are_integers(self) -> bool:
        return False

    def lots(self) -> Iterator[Strings]:
        return (keys_of(self._index.native, lot) for lot in lots_of(self._index.size))

    def at(self, sample: int) -> str:
        return keys_of(self._index.native, np.array([sample])).at(0)


class Match:
    """The row of each sample, in a cached array.

    The array holds each sample's row or -1, then a bit for each row that some sample has, then the
    number of samples that have a row, and the number of rows that they have.
    """

    def __init__(self, index: ShardIndex, keys: SampleKeys, side: Side) -> None:
        self.keys, self.side, self._size = keys, side, index.size
        self.identity = digest([keys.identity(), side.keys_identity])
        path = index.storage.cache / f"matches-v{VERSION}" / f"{self.identity}.npy"
        self._stored = Stored(path, functools.partial(_write, index.size, keys, side), map_array)
        if not self._stored.is_there():
            keys.prepare()
        self.matched_samples, self.matched_rows = self._stored.get()[-2:].tolist()

    @property
    def rows(self) -> Ints:
        return self._stored.get()[: self._size]

    @property
    def used_rows(self) -> Ints:
        """A bit for each row, which is set if some sample has that row."""
        return self._stored.get()[self._size : -2]


class _AmbiguousError(ShardError):
    """It may be the fault of comparing keys as numbers."""


def _write(size: int, keys: SampleKeys, side: Side, file: BinaryIO) -> None:
    lots, head = side.key_lots(), []
    for lot in lots:
        head.append(lot)
        if lot.keys.lengths().any():
            break
    kind = head[-1].kind if head else "text"
    try:
        found = _match(
            size, keys, side, itertools.chain(head, lots), kind != "text" or keys.are_integers()
        )
    except _AmbiguousError as error:
        if kind != "either" or keys.are_integers():
            raise ShardError(error.cause, error.shard) from None
        found = None
    found = _match(size, keys, side, side.key_lots(), False) if found is None else found
    np.save(file, found)


def _match(
    size: int, keys: SampleKeys, side: Side, lots: Iterable[KeyLot], by_number: bool
) -> Ints:
    known = _core.KeySet(by_number)
    known.make_room(side.size)
    row_of = _rows_by_number(known, side, lots, by_number)
    words = -(-side.size // 64)
    found = np.empty(size + words + 2, np.int64)
    spelling = np.zeros(len(row_of), np.int32)  # The length of the key that found each.
    first = 0
    for lot in keys.lots():
        numbers, lengths = known.find(*lot), lot.lengths()
        found[first:][: len(numbers)] = rows = row_of[numbers]
        first += len(numbers)
        numbers, lengths = numbers[rows >= 0], lengths[rows >= 0]
        before = spelling[numbers]
        spelling[numbers] = lengths
        if (other := np.where(before > 0, before, spelling[numbers]) != lengths).any():
            raise _AmbiguousError(
                f"the integer {known.key(int(numbers[other][0]))} stands for the keys of several "
                "samples, which differ in their leading zeros; store the keys as text",
                side.name,
            )
    del known
    is_used = np.zeros(64 * words, np.bool_)
    is_used[row_of[spelling > 0]] = True
    found[size:-2] = np.packbits(is_used).view(np.int64)
    found[-2:] = np.count_nonzero(found[:size] >= 0), np.count_nonzero(spelling)
    return found


def _rows_by_number(
    known: _core.KeySet, side: Side, lots: Iterable[KeyLot], by_number: bool
) -> Ints:
    """Adds the side's keys. The result ends with -1, for keys that are not known."""
    parts, first = [], 0
    for lot in lots:
        if lot.kind == "integers" and not by_number:
            cause = "its keys are integers here, and text in an earlier file; give them one type"
            raise ShardError(cause, lot.file)
        before = len(known)
        numbers, is_key = known.add(*lot.keys), lot.keys.lengths() > 0
        is_new = numbers > np.maximum.accumulate(np.concatenate([[before - 1], numbers]))[:-1]
        if (again := is_key & ~is_new).any():
            raise _repeated(side, lot, int(np.argmax(again)), by_number)
        parts.append(np.where(is_key, first + np.arange(len(numbers)), -1)[is_new])
        first += len(numbers)
    return np.concatenate([*parts, [-1]]).astype(np.int64, copy=False)


def _repeated(side: Side, lot: KeyLot, i: int, by_number: bool) -> ShardError:
    wanted = _core.KeySet(by_number)
    wanted.add(*Strings.of([key := lot.keys.at(i)]))
    first = next(each.file for each in side.key_lots() if (wanted.find(*each.keys) >= 0).any())
    return (_AmbiguousError if by_number else ShardError)(
        f"the key {key!r} is in two {side.row_noun}s, "
        f"{'both' if first == lot.file else f'one in {first} and one'} here; keep one of them",
        lot.file,
    )
