"""Finds the rows that have a key, in the table or the shards where a field looks up its values."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError
from pyshard._fields.joined import JoinSource, KeyChunk
from pyshard._index.keys import index_chunks

_EXTENSION = re.compile(
    r"\.(tar|tgz|parquet|pq|arrow|feather|ipc|jsonl?|ndjson|csv|tsv|txt)\b[^/]*$", re.I
)
# A key's number times the number of rows must fit in an int64.
_MAX_ROWS = 3_000_000_000


class RowsByKey:
    """A hash set that numbers the distinct keys of a source, and the rows that have each key.

    With `as_integers`, keys are compared as numbers, so that "007" equals "7".

    Attributes:
        first_rows: The first row of each key, by its number. An extra -1 at its end gives no row
            for the number -1 of an unknown key.
        has_respelled_keys: Whether two rows have one key with different leading zeros.
    """

    def __init__(self, source: JoinSource, chunks: Iterable[KeyChunk], as_integers: bool) -> None:
        if source.size > _MAX_ROWS:
            cause = f"the limit is {_MAX_ROWS:,} {source.row_noun}s; open the shards in parts"
            raise ShardError(f"{cause}, each with its own files, and add them with +", source.name)
        self.known, self._size = _core.KeySet(as_integers), source.size
        self.known.make_room(source.size)
        self.has_respelled_keys = False
        self._ranges: dict[str, tuple[int, int]] = {}  # The rows of each file.
        first_rows = np.empty(source.size + 1, np.int64)
        lengths = np.empty(source.size if as_integers else 0, np.int32)
        repeats, start = [np.array([np.iinfo(np.int64).max])], 0
        for file, keys, kind in chunks:
            if kind == "integers" and not as_integers:
                raise ShardError(
                    "the table's keys are integers in this file, but text in an earlier file. "
                    "Store the keys as one type in all files",
                    file,
                )
            before = len(self.known)
            numbers, key_lengths = self.known.add(*keys), keys.lengths()
            rows = np.where(key_lengths > 0, start + np.arange(len(numbers)), -1)
            is_new = numbers > np.maximum.accumulate(np.concatenate([[before - 1], numbers]))[:-1]
            first_rows[before : len(self.known)] = rows[is_new]
            is_repeat = (rows >= 0) & ~is_new
            repeats.append(numbers[is_repeat] * source.size + rows[is_repeat])
            if as_integers:
                lengths[before : len(self.known)] = key_lengths[is_new]
                self.has_respelled_keys |= bool((lengths[numbers] != key_lengths).any())
            begin, end = self._ranges.get(file, (start, start))
            if end == start:  # Otherwise the file is listed a second time.
                self._ranges[file] = begin, start + len(numbers)
            start += len(numbers)
        first_rows[len(self.known)] = -1
        self.first_rows = first_rows[: len(self.known) + 1]
        # Each later row of a key, as the key's number times the size plus the row, and a sentinel.
        self._repeats = np.concatenate(repeats)
        self._repeats.sort()

    def file_ranges(self, files: Sequence[str]) -> Ints:
        """Return the first row and the end of each file, with an empty range after the last."""
        return np.array([*(self._ranges.get(file, (0, 0)) for file in files), (0, 0)], np.int64)

    def overlap(self) -> float:
        """Return how far the files have the same keys: 0 if none, and 1 if keys restart in each."""
        ends = np.array(sorted(end for _, end in self._ranges.values()))
        shared = 0
        for numbers, rows in self._repeat_chunks():
            first_files, files = np.searchsorted(ends, [self.first_rows[numbers], rows], "right")
            shared += int(np.count_nonzero(first_files != files))
        largest = max((end - begin for begin, end in self._ranges.values()), default=0)
        return float(shared / max(self._size - largest, 1))

    def within(self, numbers: Ints, begins: Any, ends: Any) -> Ints:
        """Return the first row of each key from `begins` up to `ends`, or -1 if it has none."""
        rows, bases = self.first_rows[numbers], np.maximum(numbers, 0) * self._size
        later = self._repeats[np.searchsorted(self._repeats, bases + begins)] - bases
        rows = np.where((rows >= 0) & (rows < begins), later, rows)
        return np.where(rows < ends, rows, -1)

    def repeated_rows(self, *, by_file: bool) -> Iterator[tuple[Ints, Ints]]:
        """Yield chunks of first rows, and of later rows that have the same keys.

        With `by_file`, both rows of a pair are in the same file.
        """
        starts = np.unique([0, *itertools.chain(*self._ranges.values())] if by_file else [0])
        for numbers, rows in self._repeat_chunks():
            begins = starts[np.searchsorted(starts, rows, "right") - 1]
            first = self.within(numbers, begins, self._size)
            yield first[first != rows], rows[first != rows]

    def _repeat_chunks(self) -> Iterator[tuple[Ints, Ints]]:
        for chunk in index_chunks(len(self._repeats) - 1):
            yield np.divmod(self._repeats[chunk], self._size)


class SourceKeys:
    """Reads and keeps the keys of the table or the shards in which a field looks up values."""

    def __init__(self, source: JoinSource) -> None:
        self.source = source
        self._kind: str | None = None
        self._unread: Iterator[KeyChunk] | None = None  # The chunks that `kind` has begun to read.
        self._tables: dict[bool, RowsByKey] = {}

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

    def rows_by_key(self, as_integers: bool) -> RowsByKey:
        if as_integers not in self._tables:
            chunks, self._unread = self._unread or self.source.key_chunks(), None
            self._tables[as_integers] = RowsByKey(self.source, chunks, as_integers)
        return self._tables[as_integers]

    def free_memory(self) -> None:
        self._tables.clear()
        self._unread = None


def namesakes(shards: Sequence[str], files: Sequence[str]) -> Ints:
    """For each shard, return the number of the file with its name and another extension, or -1.

    If the files are in several folders, a shard's file must be in the one most like its own folder.
    """
    numbers = {_folder_and_name(file): number for number, file in enumerate(files)}
    by_name = {name: number for (_, name), number in numbers.items()}
    by_part: dict[tuple[str, ...], str | None] = {}  # None if several folders have the part.
    for folder in {folder for folder, _ in numbers}:
        for part in _path_parts(folder.split("/")):
            by_part[part] = None if part in by_part else folder

    @functools.cache
    def closest(folder: str) -> str | None:
        found = map(by_part.get, _path_parts(folder.split("/")))
        return next((other for other in found if other is not None), None)

    def namesake(shard: str) -> int:
        folder, name = _folder_and_name(shard)
        if (other := closest(folder)) is not None:
            return numbers.get((other, name), -1)
        return by_name.get(name, -1) if len(by_name) == len(numbers) else -1

    return np.array(list(map(namesake, shards)), np.int64)


def _folder_and_name(path: str) -> tuple[str, str]:
    folder, _, name = _EXTENSION.sub("", path).rpartition("/")
    return folder, name


def _path_parts(folders: list[str]) -> Iterator[tuple[str, ...]]:
    """Yield a path's last folders, longest first, and then its first folders in the same way."""
    yield from (("last", *folders[start:]) for start in range(len(folders)))
    yield from (("first", *folders[:end]) for end in range(len(folders), 0, -1))
