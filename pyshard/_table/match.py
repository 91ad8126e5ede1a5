"""Matches samples by key to the rows of a table or of joined shards.

A table or a set of joined shards is a `JoinSource`, and its rows are numbered from 0.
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
    """The key by which each sample is matched. An empty string means that a sample has no key."""

    def identity(self) -> object:
        """Return a value that changes whenever the keys change, for use in a cache key."""

    def prepare(self) -> None:
        """Compute the keys in advance, and divide that work among the processes that need them."""

    def free_memory(self) -> None:
        """Free the memory that the keys use. They are computed again if they are needed."""

    def are_integers(self) -> bool: ...

    def chunks(self) -> Iterator[Strings]:
        """Yield the keys of all samples in order, one chunk at a time."""

    def at(self, sample: int) -> str: ...


class OwnKeys(SampleKeys):
    """Matches samples by the keys that they have in their shards."""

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
    """Hash tables of the keys of a `Column`'s table or a `Joined`'s shards, for finding rows."""

    def __init__(self, source: JoinSource) -> None:
        self.source = source
        self._kind: str | None = None
        self._unread: Iterator[KeyChunk] | None = None  # The chunks that `kind` has begun to read.
        self._tables: dict[bool, tuple[_core.KeySet, Ints] | _LeadingZerosError] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceKeys, (self.source,)

    def kind(self) -> str:
        """Return the type of the keys, as the `KeyChunk.kind` of the first chunk with a key."""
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
        """Return the set of keys, and the row of each key. Integers ignore leading zeros."""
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
    """Maps each sample of an index to the row of a source that has the same key.

    The match is one array in the cache. It holds `rows`, then `used_rows`, then the number of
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
        """The row number of each sample, or -1 for a sample that has no row."""
        return self._entry.get()[: self._size]

    @property
    def used_rows(self) -> Ints:
        """A bit for each row of the source, which is set if some sample is matched to that row."""
        return self._entry.get()[self._size : -2]


class _LeadingZerosError(ShardError):
    """Two keys are equal when they are compared as integers, but they may differ as text."""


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
    """Return the array that a `Match` stores. With `as_integers`, leading zeros are ignored."""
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
                "whose keys differ only in their leading zeros. Store the keys as text",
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
    """Add a source's keys to `known`, and return the row of each key, by its number in `known`.

    The result has an extra -1 at its end, so that the number -1 of an unknown key gives no row.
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
