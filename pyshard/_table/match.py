"""Finds the row that has each sample's key, for fields whose values are outside the shards.

A `Column` field reads a table, and a `Joined` field reads other shards, whose samples count as
rows. Either is called the source (a `JoinSource`), and its rows are numbered from 0.
"""

import copy
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, Protocol

import numpy as np

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError
from pyshard._base.strings import Strings
from pyshard._fields.joined import JoinSource, KeyChunk
from pyshard._index.keys import index_chunks, keys_of
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.cache import Cache, digest, load_array

VERSION = 3


class SampleKeys(Protocol):
    """The key with which each sample is looked up in a table or in other shards.

    An empty string means that a sample has no key.
    """

    def identity(self) -> object:
        """Return a value that changes whenever the samples' keys do, to name cached results."""

    def prepare(self) -> None:
        """Compute all samples' lookup keys now. Processes that need them share the work."""

    def free_memory(self) -> None:
        """Free the samples' lookup keys. They are computed again if they are needed."""

    def are_integers(self) -> bool: ...

    def chunks(self) -> Iterator[Strings]:
        """Yield the keys of all samples in order, one chunk at a time."""

    def at(self, sample: int) -> str: ...


class OwnKeys(SampleKeys):
    """Looks up each sample by its own key, which is its file name without the extension."""

    def __init__(self, index: ShardIndex) -> None:
        self._index = index

    def identity(self) -> object:
        return self._index.fingerprint

    def prepare(self) -> None:
        return

    def free_memory(self) -> None:
        return

    def are_integers(self) -> bool:
        return False

    def chunks(self) -> Iterator[Strings]:
        return (keys_of(self._index.native, chunk) for chunk in index_chunks(self._index.size))

    def at(self, sample: int) -> str:
        return keys_of(self._index.native, np.array([sample])).at(0)


class SourceKeys:
    """Maps keys to row numbers, for the table or the shards in which a field looks up values."""

    def __init__(self, source: JoinSource) -> None:
        self.source = source
        self._kind: str | None = None
        self._unread: Iterator[KeyChunk] | None = None  # The chunks that `kind` has begun to read.
        self._tables: dict[bool, tuple[_core.KeySet, Ints] | _LeadingZerosError] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceKeys, (self.source,)

    def kind(self) -> str:
        """Return the type of the keys in the table or shards that a field looks values up in.

        It is "text", "integers", or "either" if they can be read both ways. The first chunk of rows
        that has a key decides.
        """
        if self._kind is None:
            chunks, head = self.source.key_chunks(), []
            for chunk in chunks:
                head.append(chunk)
                if chunk.keys.lengths().any():
                    break
            self._kind = head[-1].kind if head else "text"
            self._unread = itertools.chain(head, chunks)
        return self._kind

    def table(self, as_integers: bool) -> tuple[_core.KeySet, Ints]:
        """Return a hash set of the lookup table's keys, and an array of each key's row number.

        With `as_integers`, keys are compared as numbers, so that "007" equals "7".
        """
        if as_integers not in self._tables:
            chunks, self._unread = self._unread or self.source.key_chunks(), None
            known = _core.KeySet(as_integers)
            known.make_room(self.source.size)
            try:
                rows = _add_source_keys(known, self.source, chunks, as_integers)
                self._tables[as_integers] = known, rows
            except _LeadingZerosError as error:
                self._tables[as_integers] = copy.copy(error)  # Its traceback would keep `known`.
        if isinstance(table := self._tables[as_integers], _LeadingZerosError):
            raise copy.copy(table)
        return table

    def free_memory(self) -> None:
        self._tables.clear()
        self._unread = None


class Match:
    """Maps each sample in some shards to the row with the same key in a table or in other shards.

    The result is cached on disk as one array. It holds `rows`, then `used_rows`, then the number of
    samples that have a row, and the number of distinct rows that they have.
    """

    def __init__(
        self, index: ShardIndex, keys: SampleKeys, source_keys: SourceKeys, cache: Cache
    ) -> None:
        self.keys, self.source, self._size = keys, source_keys.source, index.size
        self.identity = digest([keys.identity(), self.source.keys_identity])
        write = functools.partial(_write_match, index.size, keys, source_keys)
        self._entry = cache.entry(f"matches-v{VERSION}/{self.identity}.npy", write, load_array)
        if not self._entry.exists():
            keys.prepare()
        self.matched_samples, self.matched_rows = self._entry.get()[-2:].tolist()

    @property
    def rows(self) -> Ints:
        """For each sample, the number of the lookup table's row with its key, or -1 if none."""
        return self._entry.get()[: self._size]

    @property
    def used_rows(self) -> Ints:
        """A bit for each row of the lookup table, which is set if a sample has that row's key."""
        return self._entry.get()[self._size : -2]


class _LeadingZerosError(ShardError):
    """Two keys, such as "007" and "7", are equal as integers, but may differ as text."""


def _write_match(size: int, keys: SampleKeys, source_keys: SourceKeys, file: BinaryIO) -> None:
    kind = source_keys.kind()
    try:
        match = _match(size, keys, source_keys, kind != "text" or keys.are_integers())
    except _LeadingZerosError as error:
        if kind != "either" or keys.are_integers():
            raise ShardError(error.cause, error.shard) from None
        match = None
    if match is None:  # This is outside the handler, so that the first attempt's memory is freed.
        match = _match(size, keys, source_keys, as_integers=False)
    np.save(file, match)


def _match(size: int, keys: SampleKeys, source_keys: SourceKeys, as_integers: bool) -> Ints:
    """Find the lookup table's row for each sample's key, in the array format that `Match` caches.

    With `as_integers`, keys are compared as numbers, so that "007" equals "7".
    """
    source, (known, row_of) = source_keys.source, source_keys.table(as_integers)
    words = -(-source.size // 64)
    match = np.empty(size + words + 2, np.int64)
    # For each of the source's keys, the length of the sample key that matched it, or 0.
    matched_lengths = np.zeros(len(row_of), np.int32)
    first = 0
    for chunk in keys.chunks():
        numbers, lengths = known.find(*chunk), chunk.lengths()
        match[first:][: len(numbers)] = rows = row_of[numbers]
        first += len(numbers)
        numbers, lengths = numbers[rows >= 0], lengths[rows >= 0]
        before = matched_lengths[numbers]
        matched_lengths[numbers] = lengths
        if (differs := np.where(before > 0, before, matched_lengths[numbers]) != lengths).any():
            raise _LeadingZerosError(
                f"the integer key {known.key(int(numbers[differs][0]))} matches several samples, "
                "whose keys differ only in their leading zeros. Store the keys as text in the "
                "table or field that has them as integers",
                source.name,
            )
    is_used = np.zeros(64 * words, np.bool_)
    is_used[row_of[matched_lengths > 0]] = True
    match[size:-2] = np.packbits(is_used).view(np.int64)
    match[-2:] = np.count_nonzero(match[:size] >= 0), np.count_nonzero(matched_lengths)
    return match


def _add_source_keys(
    known: _core.KeySet, source: JoinSource, source_keys: Iterable[KeyChunk], as_integers: bool
) -> Ints:
    """Add a lookup table's keys to the hash set `known`, and return each key's row in the table.

    The result is indexed by the number that `known` gives to a key. It has an extra -1 at its end,
    so that the number -1 of an unknown key gives no row.
    """
    parts, first = [], 0
    for chunk in source_keys:
        if chunk.kind == "integers" and not as_integers:
            raise ShardError(
                "the table's keys are integers in this file, but text in an earlier file. "
                "Store the keys as one type in all files",
                chunk.file,
            )
        before = len(known)
        numbers, has_key = known.add(*chunk.keys), chunk.keys.lengths() > 0
        is_new = numbers > np.maximum.accumulate(np.concatenate([[before - 1], numbers]))[:-1]
        if (is_duplicate := has_key & ~is_new).any():
            key = chunk.keys.at(int(np.argmax(is_duplicate)))
            raise _duplicate_key_error(source, key, chunk.file, as_integers)
        parts.append(np.where(has_key, first + np.arange(len(numbers)), -1)[is_new])
        first += len(numbers)
    return np.concatenate([*parts, [-1]]).astype(np.int64, copy=False)


def _duplicate_key_error(source: JoinSource, key: str, file: str, as_integers: bool) -> ShardError:
    wanted = _core.KeySet(as_integers)
    wanted.add(*Strings.of([key]))
    first = next(each.file for each in source.key_chunks() if (wanted.find(*each.keys) >= 0).any())
    where = "both in this file" if first == file else f"one in {first} and one in this file"
    return (_LeadingZerosError if as_integers else ShardError)(
        f"the key {key!r} is in two {source.row_noun}s, {where}. Remove one of them", file
    )
