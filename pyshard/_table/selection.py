"""Records which samples a subset, filter, split or sum of datasets has, and in what order.

Such a derived dataset is called a view. Its selection maps each index of the dataset to a sample
number, which is the sample's position among all samples of the underlying shards.

Note [Long chains of views]
A view stores only how it differs from its parent, so splitting 100 million samples takes no memory.
The price is that a lookup visits every ancestor. A selection with more than `_MAX_DEPTH` levels is
therefore replaced by a `_Flattened` one, which stores the sample numbers themselves. It keeps the
order and the fingerprint of the chain, because users' resume states depend on both.

Note [Terms]
Each operand of `+` is a term of the sum, and has its own range of sample numbers. That also holds
if several terms read the same `Binding` (shards with their fields), because a split by shard treats
their shards as different ones. In `d = d + d.subset(...)`, the number of terms would double at
every step. So once a view has more than `_MAX_REPEATED_TERMS` repeats, flattening it drops the
terms it does not use.
"""

import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.checks import Ints

Bits: TypeAlias = NDArray[np.uint8]  # Eight bits per byte, with the lowest bit first.

_CHUNK_SIZE = 1 << 16
_MAX_DEPTH = 32
_MAX_REPEATED_TERMS = 1024

_BITS_OF_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_ONES_IN_BYTE = _BITS_OF_BYTE.sum(axis=1, dtype=np.uint8)
_NTH_ONE_IN_BYTE = np.argsort(1 - _BITS_OF_BYTE, axis=1, kind="stable")


class Terms(NamedTuple):
    """Where each dataset of ``a + b + ...`` starts among the samples of all their shards.

    See Note [Terms].
    """

    starts: Ints  # The first sample number of each term, followed by the end of the last term.
    bindings: Ints  # Each term's position in the table's list of bindings.
    counts: Sequence[int]  # The number of terms of each binding, including dropped terms.

    @property
    def has_too_many_repeats(self) -> bool:
        return len(self.bindings) - len(self.counts) > _MAX_REPEATED_TERMS

    def followed_by(self, other: "Terms", new_numbers: list[int]) -> "Terms":
        """Return the ranges of sample numbers for the sum of this dataset and `other`.

        `new_numbers` gives the position in the sum of each set of shards (`Binding`): first for
        those of this dataset, and then for those of `other`.
        """
        counts = [0] * (max(new_numbers) + 1)
        for number, count in zip(new_numbers, [*self.counts, *other.counts], strict=True):
            counts[number] += count
        starts = np.concatenate([self.starts[:-1], self.starts[-1] + other.starts])
        old_numbers = np.concatenate([self.bindings, len(self.counts) + other.bindings])
        return Terms(starts, np.take(new_numbers, old_numbers), counts)


class Selection(ABC):
    """An immutable map from a dataset's indices to the samples' positions in the shards."""

    size: int
    terms: Terms
    ascending: bool  # True if the sample numbers are known to be sorted.
    depth = 0  # The length of the longest chain of ancestors.

    @abstractmethod
    def samples(self, indices: Ints) -> Ints:
        """Convert valid dataset indices to the samples' positions in the shards."""

    @abstractmethod
    def _identity(self) -> tuple[object, ...]:
        """Return the values that decide which samples are selected, for `fingerprint` to hash."""

    @cached_property
    def fingerprint(self) -> str:
        """A hash of which samples are selected. Checkpoints store it, so it must never change."""
        digest = hashlib.blake2b(digest_size=16)
        for part in self._identity():
            is_array = isinstance(part, np.ndarray)
            data = np.ascontiguousarray(part, "<i8").data if is_array else str(part).encode()
            digest.update(b"%d:" % memoryview(data).nbytes)
            digest.update(data)
        return digest.hexdigest()

    def first_drawn(self, index: int) -> int:
        """Return the first index, starting at `index`, whose sample does not have zero weight.

        If there is none, the result is the end of the weighted dataset that contains `index`.
        """
        return index

    def with_bounded_depth(self) -> "Selection":
        """Collapse a long chain of subsets of subsets into one list of samples, for fast lookups.

        See Note [Long chains of views].
        """
        return self.flattened() if self.depth > _MAX_DEPTH else self

    def flattened(self) -> "Selection":
        return _Flattened(self)

    def chunks(self) -> Iterator[tuple[int, Ints]]:
        """Yield the selected samples' positions in the shards, as (first index, array) chunks."""
        for start in range(0, self.size, _CHUNK_SIZE):
            yield start, self.samples(np.arange(start, min(start + _CHUNK_SIZE, self.size)))

    def count_between(self, bounds: Ints) -> Ints:
        """Count the selected samples between each two `bounds`: sorted positions in the shards."""
        if self.ascending:
            return np.diff(self._count_below(bounds))
        counts = np.zeros(len(bounds) - 1, np.int64)
        for _, samples in self.chunks():
            counts += np.bincount(np.searchsorted(bounds, samples, "right") - 1, None, len(counts))
        return counts

    def _count_below(self, bounds: Ints) -> Ints:
        """For each bound, count the selected samples that come before that position in the shards.

        This is a binary search, so the samples must be selected in their stored order.
        """
        low, high = np.zeros_like(bounds), np.full_like(bounds, self.size)
        while (searching := low < high).any():
            middle = (low + high) // 2
            below = searching & (self.samples(np.minimum(middle, self.size - 1)) < bounds)
            low, high = np.where(below, middle + 1, low), np.where(below, high, middle)
        return low

    def indices_within(self, starts: Ints, stops: Ints) -> Ints:
        """Return the dataset indices of the samples in some ranges of positions in the shards.

        The ranges must be sorted and disjoint.
        """
        found = [np.empty(0, np.int64)]
        for first, samples in self.chunks() if len(starts) else ():
            last = np.searchsorted(starts, samples, "right") - 1
            found.append(first + np.flatnonzero((last >= 0) & (samples < stops[last])))
        return np.concatenate(found)

    def within(self, starts: Ints, stops: Ints) -> "Selection":
        """Keep only the samples in some sorted, disjoint ranges of positions in the shards."""
        if self.ascending:
            return Ranges(self, self._count_below(starts), self._count_below(stops))
        return Picked(self, self.indices_within(starts, stops))

    def indices_of(self, samples: Ints) -> Ints:
        """Return every dataset index of the samples at these positions in the shards.

        The positions must be sorted and distinct.
        """
        return self.indices_within(samples, samples + 1)


class Whole(Selection):
    """Selects all samples of a set of shards, in their stored order."""

    ascending = True

    def __init__(self, size: int, index_fingerprint: int) -> None:
        self.size = size
        self.terms = Terms(np.array([0, size]), np.array([0]), [1])
        self._index_fingerprint = index_fingerprint

    def samples(self, indices: Ints) -> Ints:
        return indices

    def indices_of(self, samples: Ints) -> Ints:
        return samples

    def _identity(self) -> tuple[object, ...]:
        return "whole", self.size, self._index_fingerprint


class _Child(Selection):
    """The base class of selections that pick or reorder the samples of another, their parent."""

    def __init__(self, parent: Selection, size: int, *, keeps_order: bool = True) -> None:
        self._parent = parent
        self.size, self.terms, self.depth = size, parent.terms, parent.depth + 1
        self.ascending = parent.ascending and keeps_order


class Picked(_Child):
    """Selects a parent dataset's samples by a list of indices, which may repeat and be unsorted."""

    _indices: Ints

    def __init__(self, parent: Selection, indices: Ints) -> None:
        if isinstance(parent, Picked):
            indices = parent._indices[indices]
            parent = parent._parent
        is_sorted = parent.ascending and bool((indices[:-1] <= indices[1:]).all())
        super().__init__(parent, len(indices), keeps_order=is_sorted)
        self._indices = indices

    def samples(self, indices: Ints) -> Ints:
        return self._parent.samples(self._indices[indices])

    def with_bounded_depth(self) -> Selection:
        # A subset of this subset is merged with it, and its fingerprint depends on that.
        return self

    def _identity(self) -> tuple[object, ...]:
        return "picked", self._parent.fingerprint, self._indices


class Without(_Child):
    """Selects all of a parent dataset's samples, except those at some sorted, distinct indices."""

    def __init__(self, parent: Selection, dropped: Ints) -> None:
        super().__init__(parent, parent.size - len(dropped))
        self._kept_before = dropped - np.arange(len(dropped))

    def samples(self, indices: Ints) -> Ints:
        return self._parent.samples(indices + np.searchsorted(self._kept_before, indices, "right"))

    def _identity(self) -> tuple[object, ...]:
        return "without", self._parent.fingerprint, self._kept_before


class _SetBits:
    """A compact list of the positions of the 1 bits in a mask. It takes twice the mask's memory."""

    def __init__(self, bits: Bits) -> None:
        self.words = np.pad(bits, (0, -len(bits) % 8)).reshape(-1, 8)
        self._ends = np.cumsum(_ONES_IN_BYTE[self.words].sum(axis=1, dtype=np.int64))

    def __reduce__(self) -> tuple[object, ...]:
        return _SetBits, (self.words.reshape(-1),)

    def __len__(self) -> int:
        return int(self._ends[-1]) if len(self._ends) else 0

    def __getitem__(self, indices: Ints) -> Ints:
        word = np.searchsorted(self._ends, indices, "right")
        octets = self.words[word]
        ones = _ONES_IN_BYTE[octets]
        ends = np.cumsum(ones, axis=1, dtype=np.uint8)
        nth = indices - self._ends[word] + ends[:, -1]
        byte = (ends <= nth[:, None]).sum(axis=1)
        chosen = np.arange(len(indices)), byte
        bit = _NTH_ONE_IN_BYTE[octets[chosen], nth - ends[chosen] + ones[chosen]]
        positions: Ints = 64 * word + 8 * byte + bit
        return positions


class Masked(_Child):
    """Selects the samples of a parent dataset whose bits are set in a mask."""

    def __init__(self, parent: Selection, bits: Bits) -> None:
        self._kept = _SetBits(bits)
        super().__init__(parent, len(self._kept))

    def samples(self, indices: Ints) -> Ints:
        return self._parent.samples(self._kept[indices])

    def _identity(self) -> tuple[object, ...]:
        return "masked", self._parent.fingerprint, self._kept.words.reshape(-1).view("<i8")


class Ranges(_Child):
    """Selects the samples of a parent dataset in some sorted, disjoint ranges of indices."""

    def __init__(self, parent: Selection, starts: Ints, stops: Ints) -> None:
        super().__init__(parent, int((stops - starts).sum()))
        self._stops, self._ends = stops, np.cumsum(stops - starts)

    def samples(self, indices: Ints) -> Ints:
        which = np.searchsorted(self._ends, indices, "right")
        return self._parent.samples(indices - self._ends[which] + self._stops[which])

    def _identity(self) -> tuple[object, ...]:
        return "ranges", self._parent.fingerprint, self._stops, self._ends


class Shuffled(_Child):
    """Selects all of a parent dataset's samples, in a random order that is computed on demand."""

    def __init__(self, parent: Selection, seed: int) -> None:
        super().__init__(parent, parent.size, keeps_order=False)
        self._seed = seed

    def samples(self, indices: Ints) -> Ints:
        return self._parent.samples(_core.permute(self.size, self._seed, indices))

    def _identity(self) -> tuple[object, ...]:
        return "shuffled", self._parent.fingerprint, self._seed


class WithWeights(_Child):
    """Selects all of a parent dataset's samples, and holds their cumulative sampling weights."""

    def __init__(self, parent: Selection, cumulative_weights: Ints) -> None:
        super().__init__(parent, parent.size)
        self._cumulative_weights = cumulative_weights

    def samples(self, indices: Ints) -> Ints:
        return self._parent.samples(indices)

    def first_drawn(self, index: int) -> int:
        sums = self._cumulative_weights
        return int(np.searchsorted(sums, sums[index - 1] if index else 0, "right"))

    def flattened(self) -> Selection:
        return WithWeights(self._parent.flattened(), self._cumulative_weights)

    def _identity(self) -> tuple[object, ...]:
        return "weighed", self._parent.fingerprint, self._cumulative_weights


@dataclass(eq=False, repr=False)
class _Concatenated(Selection):
    """Selects the samples of several datasets, one after another. Nested sums are flattened."""

    parts: list[Selection]
    starts: Ints  # The first index of each part.
    offsets: Ints  # The amount that is added to the sample numbers of each part.
    size: int
    terms: Terms
    ascending: bool
    depth: int

    @classmethod
    def of(cls, part: Selection) -> "_Concatenated":
        if isinstance(part, _Concatenated):
            return part
        if part.depth >= _MAX_DEPTH or part.terms.has_too_many_repeats:
            part = part.flattened()
        zero = np.zeros(1, np.int64)
        return cls([part], zero, zero, part.size, part.terms, part.ascending, part.depth + 1)

    def samples(self, indices: Ints) -> Ints:
        samples = np.empty_like(indices)
        for part, rows in group_rows(np.searchsorted(self.starts, indices, "right") - 1):
            own = self.parts[part].samples(indices[rows] - self.starts[part])
            samples[rows] = own + self.offsets[part]
        return samples

    def first_drawn(self, index: int) -> int:
        part = int(np.searchsorted(self.starts, index, "right")) - 1
        start = int(self.starts[part])
        return start + self.parts[part].first_drawn(index - start)

    def _identity(self) -> tuple[object, ...]:
        return "joined", *(part.fingerprint for part in self.parts)


def concatenate(first: Selection, second: Selection, new_numbers: list[int]) -> Selection:
    """Return the `Selection` for ``a + b``: the samples of `first`, and then those of `second`.

    `new_numbers` gives the position in the sum of each set of shards (`Binding`): first for those
    of `first`, and then for those of `second`.
    """
    left, right = _Concatenated.of(first), _Concatenated.of(second)
    return _Concatenated(
        parts=left.parts + right.parts,
        starts=np.append(left.starts, left.size + right.starts),
        offsets=np.append(left.offsets, left.terms.starts[-1] + right.offsets),
        size=left.size + right.size,
        terms=left.terms.followed_by(right.terms, new_numbers),
        ascending=left.ascending and right.ascending,
        depth=max(left.depth, right.depth),
    )


class _Flattened(Selection):
    """Lists a subset's samples directly, so that a lookup need not visit the datasets it came from.

    It stores their positions in the shards as a mask if that is possible and smaller, and otherwise
    as an array of the smallest integer type.
    """

    _numbers: _SetBits | NDArray[Any]

    def __init__(self, source: Selection) -> None:
        self.size, self.ascending, self.terms = source.size, source.ascending, source.terms
        self.fingerprint = source.fingerprint
        starts, bindings, counts = source.terms
        shifts = np.zeros(len(bindings), np.int64)
        if source.terms.has_too_many_repeats:
            is_kept = source.count_between(starts) > 0
            is_kept[np.unique(bindings, return_index=True)[1]] = True  # Every shard stays listed.
            sizes = np.diff(starts)
            shifts = np.cumsum(sizes * ~is_kept)
            self.terms = Terms(np.cumsum(np.append(0, sizes[is_kept])), bindings[is_kept], counts)

        def chunks() -> Iterator[tuple[int, Ints]]:
            for first, samples in source.chunks():
                yield first, samples - shifts[np.searchsorted(starts, samples, "right") - 1]

        end = int(self.terms.starts[-1])
        dtype = np.min_scalar_type(end)
        if self.ascending and end // 4 < self.size * dtype.itemsize:
            bits = np.zeros(end // 8 + 1, np.uint8)
            for _, samples in chunks():
                np.bitwise_or.at(bits, samples >> 3, (1 << (samples & 7)).astype(np.uint8))
            self._numbers = _SetBits(bits)
            if len(self._numbers) == self.size:  # A mask cannot hold a sample twice.
                return
        self._numbers = numbers = np.empty(self.size, dtype)
        for first, samples in chunks():
            numbers[first : first + len(samples)] = samples

    def samples(self, indices: Ints) -> Ints:
        return self._numbers[indices].astype(np.int64, copy=False)

    def _identity(self) -> tuple[object, ...]:
        raise AssertionError("_Flattened copies its fingerprint, and must never compute one")


def group_rows(groups: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct value in `groups`, ascending, with the array positions that have it."""
    order = np.argsort(groups, kind="stable")
    ordered = groups[order]
    changes = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    for start, stop in itertools.pairwise([0, *changes.tolist(), len(order)] if len(order) else []):
        yield int(ordered[start]), order[start:stop]


def split_by_sample(
    selection: Selection, fractions: Sequence[float], seed: int | None
) -> list[Selection]:
    source = selection if seed is None else Shuffled(selection, seed)
    return [
        Ranges(source, np.array([start]), np.array([stop]))
        for start, stop in _split_range(selection.size, fractions, "samples")
    ]


def split_by_shard(
    selection: Selection, bounds: Ints, fractions: Sequence[float], seed: int | None
) -> list[Selection]:
    """Split a dataset's samples into parts that consist of whole shards.

    The fractions apply to the number of shards, including empty ones. Which part a shard goes to
    therefore does not depend on the sizes of the shards.
    """
    is_empty = np.diff(bounds) == 0
    shards = np.flatnonzero((selection.count_between(bounds) > 0) | is_empty)
    if seed is not None:
        shards = shards[_core.permute(len(shards), seed, np.arange(len(shards)))]
    ranges = _split_range(len(shards), fractions, "shards")
    parts = [np.sort(shards[start:stop]) for start, stop in ranges]
    return [selection.within(bounds[part], bounds[part + 1]) for part in parts]


def check_fractions(fractions: Sequence[float]) -> list[float]:
    try:
        values = list(fractions)
    except TypeError:
        values = []
    if not (
        all(isinstance(value, Real) and value >= 0 for value in values)
        and math.isclose(sum(values), 1, abs_tol=1e-6)
    ):
        raise ValueError(
            "the fractions of a split must add up to 1 and not be negative, such as (0.9, 0.1), "
            f"but got {fractions!r}"
        )
    return [float(value) for value in values]


def _split_range(total: int, fractions: Sequence[float], unit: str) -> list[tuple[int, int]]:
    """Divide `range(total)` by the fractions, and return the start and the stop of each part.

    Sizes are rounded by the largest remainder method. A part is empty only if its fraction is 0.
    """
    fractions = check_fractions(fractions)
    wanted = [number for number, fraction in enumerate(fractions) if fraction > 0]
    if len(wanted) > total:
        alternative = ', or split with by="sample"' if unit == "shards" else ""
        raise ValueError(
            f"{total} {unit} cannot be split into {len(wanted)} parts, because a part would be "
            f"empty. Use fewer parts or more {unit}{alternative}"
        )
    exact = [fraction / sum(fractions) * total for fraction in fractions]
    sizes = [max(int(share), 1) if share else 0 for share in exact]
    while sum(sizes) < total:
        sizes[max(wanted, key=lambda part: exact[part] - sizes[part])] += 1
    while sum(sizes) > total:
        sizes[sizes.index(max(sizes))] -= 1
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
