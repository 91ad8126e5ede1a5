"""Finds the row that has each sample's key, for fields whose values are outside the shards.

A `Column` field reads a table, and a `Joined` field reads other shards, whose samples count as
rows. Either is called the source (a `JoinSource`), and its rows are numbered from 0.
"""

import functools
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np

from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError
from pyshard._base.strings import Strings
from pyshard._fields.joined import JoinSource
from pyshard._index.keys import index_chunks, keys_of
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.cache import Cache, digest, load_array
from pyshard._table.source_keys import RowsByKey, SourceKeys, namesakes

VERSION = 4
# If a table's files overlap less than this, their repeated keys are taken to be accidents.
_ACCIDENTAL_OVERLAP = 0.02
# If a table's files overlap more than this, the keys are taken to restart in each file.
_RESTARTING_OVERLAP = 0.5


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


class Match:
    """Maps each sample in some shards to the row with the same key in a table or in other shards.

    The result is cached on disk as one array. It holds `rows`, then `used_rows`, then pairs of a
    used row and a later row with the same key. Its last two numbers count the samples that have a
    row, and the distinct rows that they have.
    """

    def __init__(
        self, index: ShardIndex, keys: SampleKeys, source_keys: SourceKeys, cache: Cache
    ) -> None:
        self.keys, self.source, self._size = keys, source_keys.source, index.size
        self._cache, self._pairs_start = cache, index.size + -(-self.source.size // 64)
        files = self.source.files
        own_files = namesakes(index.names, files) if files[1:] else np.array([-1])
        shards = _Shards(index.starts, own_files)
        pairing = [index.starts.tobytes(), own_files.tobytes()] if own_files.max() >= 0 else []
        self.identity = digest([keys.identity(), self.source.keys_identity, *pairing])
        write = functools.partial(_write_match, shards, keys, source_keys)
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
        return self._entry.get()[self._size : self._pairs_start]

    def conflicts(self) -> Ints:
        """Return pairs of a row that a sample uses, and one with its key but another value."""
        pairs = self._entry.get()[self._pairs_start : -2].reshape(-1, 2)
        if len(pairs) == 0:
            return pairs
        name = digest([self.identity, self.source.values_identity])
        content = self._cache.get_or_build(
            f"matches-v{VERSION}/{name}.npy",
            lambda file: np.save(file, pairs[self.source.differ(*pairs.T)].ravel()),
        )
        return load_array(content).reshape(-1, 2)


class _Shards(NamedTuple):
    """The shards whose samples are matched."""

    starts: Ints  # The number of each shard's first sample, followed by the total.
    own_files: Ints  # For each shard, the number of the source's file with the same name, or -1.


class _LeadingZerosError(ShardError):
    """Two keys, such as "007" and "7", are equal as integers, but may differ as text."""


def _write_match(
    shards: _Shards, keys: SampleKeys, source_keys: SourceKeys, file: BinaryIO
) -> None:
    kind, source, size = source_keys.kind(), source_keys.source, int(shards.starts[-1])
    may_be_text = kind == "either" and not keys.are_integers()
    table, numbers = source_keys.rows_by_key(kind != "text" or keys.are_integers()), None
    try:
        if not (may_be_text and table.has_respelled_keys):
            numbers = _key_numbers(size, keys, table, source)
    except _LeadingZerosError as error:
        if not may_be_text:
            raise ShardError(error.cause, error.shard) from None
    if numbers is None:
        table = source_keys.rows_by_key(as_integers=False)
        numbers = _key_numbers(size, keys, table, source)

    rows = _rows_in_own_files(numbers, shards, table, source)
    by_file = rows is not None
    if rows is None:
        rows = numbers  # The keys' numbers are overwritten with their rows, to save memory.
        for chunk in index_chunks(len(rows)):
            rows[chunk] = table.first_rows[numbers[chunk]]
    is_used = np.zeros(64 * -(-source.size // 64) + 1, np.bool_)  # The last is for the row -1.
    is_used[rows] = True
    pairs = [
        np.stack(pair, axis=1)[is_used[pair[0]]].ravel()
        for pair in table.repeated_rows(by_file=by_file)
    ]
    counts = np.count_nonzero(rows >= 0), np.count_nonzero(is_used[:-1])
    np.save(file, np.concatenate([rows, np.packbits(is_used[:-1]).view(np.int64), *pairs, counts]))


def _key_numbers(size: int, keys: SampleKeys, table: RowsByKey, source: JoinSource) -> Ints:
    """Return the number that `table` gives to each sample's key, or -1 if no row has the key."""
    found, first = np.empty(size, np.int64), 0
    # For each of the source's keys, the length of the sample key that matched it, or 0.
    matched_lengths = np.zeros(len(table.first_rows), np.int32)
    for chunk in keys.chunks():
        numbers, lengths = table.known.find(*chunk), chunk.lengths()
        has_row = table.first_rows[numbers] >= 0
        found[first:][: len(numbers)] = np.where(has_row, numbers, -1)
        first += len(numbers)
        numbers, lengths = numbers[has_row], lengths[has_row]
        before = matched_lengths[numbers]
        matched_lengths[numbers] = lengths
        if (differs := np.where(before > 0, before, matched_lengths[numbers]) != lengths).any():
            raise _LeadingZerosError(
                f"the integer key {table.known.key(int(numbers[differs][0]))} matches several "
                "samples, whose keys differ only in their leading zeros. Store the keys as text in "
                "the table or field that has them as integers",
                source.name,
            )
    return found


def _rows_in_own_files(
    numbers: Ints, shards: _Shards, table: RowsByKey, source: JoinSource
) -> Ints | None:
    """Look up each sample only in the file that has its shard's name, if keys repeat across files.

    Returns None if they do not, or if the files have the shards' names but not their rows.
    """
    if shards.own_files.max() < 0 or not (overlap := table.overlap()):
        return None
    ranges = table.file_ranges(source.files)[shards.own_files]
    rows = np.empty(len(numbers), np.int64)
    for chunk in index_chunks(len(numbers)):
        own = ranges[np.searchsorted(shards.starts, chunk, "right") - 1]
        rows[chunk] = table.within(numbers[chunk], *own.T)
    is_found = np.zeros(len(table.first_rows), np.bool_)
    is_found[numbers[rows >= 0]] = is_found[-1] = True
    # A stray is a sample whose key is only in the files of shards that do not use it.
    strays = np.count_nonzero(~is_found[numbers])
    if not strays or overlap > _RESTARTING_OVERLAP:
        return rows
    if overlap < _ACCIDENTAL_OVERLAP:
        return None
    raise ShardError(
        f"these files are named after shards, and some keys are in several of them. The keys of "
        f"{strays:,} samples are not in their own shard's file, but in another one. If each file "
        "describes only its own shard, open each shard with its own file, and add the datasets "
        "with +. If the rows may be in any file, give the files names that differ from the shards'",
        source.name,
    )
