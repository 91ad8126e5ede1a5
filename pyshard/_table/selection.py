"""Selections: functions from a dataset's indices to the numbers of samples in its shards."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.types import Ints

Bits: TypeAlias = NDArray[np.uint8]  # Eight to a byte, the lowest first.

_CHUNK = 1 << 16

_BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_ONES_IN_BYTE = _BITS_OF_BYTE.sum(axis=1, dtype=np.uint8)
_NTH_ONE_IN_BYTE = np.argsort(1 - _BITS_OF_BYTE, axis=1, kind="stable")


class Selection(ABC):
    size: int
    ascending = False  # Whether the samples come in the order of their numbers.

    @abstractmethod
    def samples(self, indices: Ints) -> Ints:
        """The indices must be in range."""

    @abstractmethod
    def _identity(self) -> tuple[object, ...]: ...

    def first_drawn(self, index: int) -> int:
        """The first index from this one on whose sample an epoch can hold; else, one past those."""
        return index

    @cached_property
    def fingerprint(self) -> str:
        """Resume states hold this, so it must not change for a given selection."""
        digest = hashlib.blake2b(digest_size=16)
        for part in self._identity():
            is_array = isinstance(part, np.ndarray)
            data = np.ascontiguousarray(part, "<i8").data if is_array else str(part).encode()
            digest.update(b"%d:" % memoryview(data).nbytes)
            digest.update(data)
        return digest.hexdigest()

    def chunks(self) -> Iterator[tuple[int, Ints]]:
        """All of the samples, a bounded number at a time, each lot with its first index."""
        for start in range(0, self.size, _CHUNK):
            yield start, self.samples(np.arange(start, min(start + _CHUNK, self.size)))

    def count_between(self, bounds: Ints) -> Ints:
        """How many of the samples lie between each two of the ascending `bounds`."""
        if self.ascending:
            return np.diff(self.count_below(bounds))
        counts = np.zeros(len(bounds) - 1, np.int64)
        for _, samples in self.chunks():
            counts += np.bincount(np.searchsorted(bounds, samples, "right") - 1, None, len(counts))
        return counts

    def count_below(self, bounds: Ints) -> Ints:
        """A binary search for each bound, in an ascending selection."""
        low, high = np.zeros_like(bounds), np.full_like(bounds, self.size)
        while (searching := low < high).any():
            middle = (low + high) // 2
            below = searching & (self.samples(np.minimum(middle, self.size - 1)) < bounds)
            low, high = np.where(below, middle + 1, low), np.where(below, high, middle)
        return low

    def indices_within(self, starts: Ints, stops: Ints) -> Ints:
        """The indices whose samples lie in one of the ascending, disjoint ranges."""
        found = [np.empty(0, np.int64)]
        for first, samples in self.chunks() if len(starts) else ():
            last = np.searchsorted(starts, samples, "right") - 1
            found.append(first + np.flatnonzero((last >= 0) & (samples < stops[last])))
        return np.concatenate(found)

    def within(self, starts: Ints, stops: Ints) -> "Selection":
        if self.ascending:
            return Ranges(self, self.count_below(starts), self.count_below(stops))
        return Picked(self, self.indices_within(starts, stops))

    def indices_of(self, samples: Ints) -> Ints:
        """Where any of the ascending, distinct `samples` are in this selection."""
        return self.indices_within(samples, samples + 1)


class Whole(Selection):
    ascending = True

    def __init__(self, size: int, index_fingerprint: int) -> None:
        self.size = size
        self._index_fingerprint = index_fingerprint

    def samples(self, indices: Ints) -> Ints:
        return indices

    def indices_of(self, samples: Ints) -> Ints:
        return samples

    def _identity(self) -> tuple[object, ...]:
        return "whole", self.size, self._index_fingerprint


class Picked(Selection):
    _parent: Selection
    _indices: Ints

    def __init__(self, parent: Selection, indices: Ints) -> None:
        if isinstance(parent, Picked):  # Kept flat: a long chain of subsets must not recurse.
            indices = parent._indices[indices]
            parent = parent._parent
        self._parent, self._indices = parent, indices
        self.size = len(indices)
        self.ascending = parent.ascending and bool((indices[:-1] <= indices[1:]).all())

    def samples(self, indices: Ints) -> Ints:
        return self._parent.samples(self._indices[indices])

    def _identity(self) -> tuple[object, ...]:
        return "picked", self._parent.fingerprint, self._indices


class Without(Selection):
    def __init__(self, parent: Selection, dropped: Ints) -> None:
        self._parent = parent
        self._kept_before = dropped - np.arange(len(dropped))
        self.size = parent.size - len(dropped)
        self.ascending = parent.ascending

    def samples(self, indices: Ints) -> Ints:
        return self._parent.samples(indices + np.searchsorted(self._kept_before, indices, "right"))

    def _identity(self) -> tuple[object, ...]:
        return "without", self._parent.fingerprint, self._kept_before


class Masked(Selection):
    """The parent's indices whose bits are set. It takes two bits for each of the parent's."""

    def __init__(self, parent: Selection, bits: Bits) -> None:
        self._parent = parent
        self._words = np.pad(bits, (0, -len(bits) % 8)).reshape(-1, 8)
        self._ends = np.cumsum(_ONES_IN_BYTE[self._words].sum(axis=1, dtype=np.int64))
        self.size = int(self._ends[-1]) if len(bits) else 0
        self.ascending = parent.ascending

    def __reduce__(self) -> tuple[object, ...]:
        return Masked, (self._parent, self._words.reshape(-1))

    def samples(self, indices: Ints) -> Ints:
        word = np.searchsorted(self._ends, indices, "right")
        octets = self._words[word]
        ones = _ONES_IN_BYTE[octets]
        ends = np.cumsum(ones, axis=1, dtype=np.uint8)
        nth = indices - self._ends[word] + ends[:, -1]
        byte = (ends <= nth[:, None]).sum(axis=1)
        chosen = np.arange(len(indices)), byte
        bit = _NTH_ONE_IN_BYTE[octets[chosen], nth - ends[chosen] + ones[chosen]]
        return self._parent.samples(64 * word + 8 * byte + bit)

    def _identity(self) -> tuple[object, ...]:
        return "masked", self._parent.fingerprint, self._words.reshape(-1).view("<i8")


class Ranges(Selection):
    """Ascending, disjoint ranges of the parent's indices."""

    def __init__(self, parent: Selection, starts: Ints, stops: Ints) -> None:
        self._parent, self._stops = parent, stops
        self._ends = np.cumsum(stops - starts)
        self.size = int((stops - starts).sum())
        self.ascending = parent.ascending

    def samples(self, indices: Ints) -> Ints:
        which = np.searchsorted(self._ends, indices, "right")
        return self._parent.samples(indices - self._ends[which] + self._stops[which])

    def _identity(self) -> tuple[object, ...]:
        return "ranges", self._parent.fingerprint, self._stops, self._ends


class Shuffled(Selection):
    def __init__(self, parent: Selection, seed: int) -> None:
        self._parent, self._seed = parent, seed
        self.size = parent.size

    def samples(self, indices: Ints) -> Ints:
        return self._parent.samples(_core.permute(self.size, self._seed, indices))

    def _identity(self) -> tuple[object, ...]:
        return "shuffled", self._parent.fingerprint, self._seed


class Weighed(Selection):
    """All of the parent's samples, with the running sums of their weights."""

    def __init__(self, parent: Selection, ends: Ints) -> None:
        self._parent, self._ends = parent, ends
        self.size, self.ascending = parent.size, parent.ascending

    def samples(self, indices: Ints) -> Ints:
        return self._parent.samples(indices)

    def first_drawn(self, index: int) -> int:
        return int(np.searchsorted(self._ends, self._ends[index - 1] if index else 0, "right"))

    def _identity(self) -> tuple[object, ...]:
        return "weighed", self._parent.fingerprint, self._ends


class Concatenated(Selection):
    """Selections one after another. Each one's samples are numbered from its offset."""

    def __init__(self, members: list[tuple[Selection, int]]) -> None:
        self._members: list[tuple[Selection, int]] = []
        for selection, offset in members:  # Kept flat: a sum of thousands must not recurse.
            inner = selection._members if isinstance(selection, Concatenated) else [(selection, 0)]
            self._members.extend((member, offset + own) for member, own in inner)
        self._starts = np.cumsum([0, *(selection.size for selection, _ in self._members)])
        self.size = int(self._starts[-1])
        self.ascending = all(selection.ascending for selection, _ in self._members)

    def samples(self, indices: Ints) -> Ints:
        samples = np.empty_like(indices)
        owners = np.searchsorted(self._starts, indices, "right") - 1
        for owner in np.unique(owners):
            (selection, offset), chosen = self._members[owner], owners == owner
            samples[chosen] = selection.samples(indices[chosen] - self._starts[owner]) + offset
        return samples

    def first_drawn(self, index: int) -> int:
        owner = int(np.searchsorted(self._starts, index, "right")) - 1
        start = int(self._starts[owner])
        return start + self._members[owner][0].first_drawn(index - start)

    def _identity(self) -> tuple[object, ...]:
        return "joined", *(selection.fingerprint for selection, _ in self._members)
