"""What a dataset holds: its parts, and a view of their samples."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._errors import warn
from pyshard._fields import to_bytes
from pyshard._part import Part, SlotShape
from pyshard._schema import Schema
from pyshard._views import Ints, Joined, View, Without


class Contents:
    """Samples are numbered through the parts in turn. Immutable."""

    def __init__(self, parts: list[Part], view: View) -> None:
        self.parts = parts
        self.view = view
        self._starts = np.cumsum([0, *(part.index.size for part in parts)])

    def __reduce__(self) -> tuple[Any, ...]:
        return Contents, (self.parts, self.view)

    @property
    def schema(self) -> Schema:
        """The parts agree on its names."""
        return self.parts[0].schema

    @cached_property
    def slot_shapes(self) -> list[SlotShape | None]:
        by_field = zip(*(part.slot_shapes for part in self.parts), strict=True)
        return [shapes[0] if len(set(shapes)) == 1 else None for shapes in by_field]

    @cached_property
    def draws(self) -> bool:
        return any(part.draws for part in self.parts)

    @cached_property
    def bytes_per_sample(self) -> float:
        """The mean over the whole shards, with their headers."""
        total = sum(int(part.index.native.sizes().sum()) for part in self.parts)
        return total / max(int(self._starts[-1]), 1)

    @cached_property
    def is_remote(self) -> bool:
        return any(part.index.is_remote for part in self.parts)

    def through(self, view: View) -> "Contents":
        return Contents(self.parts, view)

    def followed_by(self, other: "Contents") -> "Contents":
        view = Joined([(self.view, 0), (other.view, int(self._starts[-1]))])
        return Contents(self.parts + other.parts, view)

    def with_schema(self, schema: Schema) -> "Contents":
        parts = [dataclasses.replace(part, schema=schema) for part in self.parts]
        return Contents(parts, self.view).settle_missing()

    def settle_missing(self) -> "Contents":
        """Drop the view's samples that lack a field, or raise, as each part says."""
        lacking = [
            start + part.incomplete_samples()
            for part, start in zip(self.parts, self._starts, strict=False)
        ]
        indices = self.view.indices_of(np.concatenate(lacking))
        for part, samples, _ in self.locate(indices):
            if not part.drops_missing:
                raise part.missing_error(int(samples[0]))
            part.report_dropped(samples)
        if 0 < len(indices) == self.view.size:
            warn(f"all {len(indices)} samples lack a field, so the view has no samples")
        return self.through(Without(self.view, indices)) if len(indices) else self

    def locate_parts(self, indices: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """For each part concerned: its number, those of its samples, their places in `indices`."""
        if len(indices) == 0:
            return
        samples = self.view.samples(indices)
        if len(self.parts) == 1:
            yield 0, samples, np.arange(len(samples))
            return
        owners = np.searchsorted(self._starts, samples, "right") - 1
        for owner in np.unique(owners).tolist():
            rows = np.flatnonzero(owners == owner)
            yield owner, samples[rows] - self._starts[owner], rows

    def locate(self, indices: Ints) -> Iterator[tuple[Part, Ints, Ints]]:
        return ((self.parts[n], samples, rows) for n, samples, rows in self.locate_parts(indices))

    def shard_bounds(self) -> Ints:
        """The number of each shard's first sample, and then the number of samples."""
        firsts = [
            start + part.index.starts[:-1]
            for part, start in zip(self.parts, self._starts, strict=False)
        ]
        return np.concatenate([*firsts, self._starts[-1:]])

    def shard_names(self) -> list[str]:
        return [name for part in self.parts for name in part.index.names]

    def keys_at(self, indices: Ints) -> list[str]:
        keys = np.empty(len(indices), object)
        for part, samples, rows in self.locate(indices):
            keys[rows] = part.index.native.keys(samples)
        return list(keys)

    @cached_property
    def _key_table(self) -> tuple[NDArray[np.uint64], Ints]:
        """The keys' hashes in ascending order, with their indices. Made at the first look-up."""
        hashes = np.empty(self.view.size, np.uint64)
        for first, chunk in self.view.chunks():
            for part, samples, rows in self.locate(np.arange(first, first + len(chunk))):
                hashes[first + rows] = part.index.native.hash_keys(samples)
        order = np.argsort(hashes, kind="stable")
        return hashes[order], order

    def indices_of_keys(self, keys: Sequence[str]) -> Ints:
        hashes, order = self._key_table
        wanted = np.fromiter((_core.hash_bytes(to_bytes(k)) for k in keys), np.uint64, len(keys))
        first, last = np.searchsorted(hashes, wanted), np.searchsorted(hashes, wanted, "right")
        if (first == last).any():
            missing = np.flatnonzero(first == last)
            raise self.no_such_keys([keys[i] for i in missing[:3]], len(missing), len(keys))
        indices = order[first]
        for i, (key, found) in enumerate(zip(keys, self.keys_at(indices), strict=True)):
            if key != found or last[i] - first[i] > 1:
                indices[i] = self._choose(key, order[first[i] : last[i]])
        return indices

    def _choose(self, key: str, candidates: Ints) -> int:
        indices = candidates[[found == key for found in self.keys_at(candidates)]]
        samples = np.unique(self.view.samples(indices))
        if len(samples) == 0:
            raise self.no_such_keys([key], 1, 1)
        if len(samples) > 1:
            raise self.ambiguous_key(key, samples)
        return int(indices[0])

    def ambiguous_key(self, key: str, samples: Ints) -> KeyError:
        """`samples` are all that have the key, in ascending order."""
        names = self.shard_names()
        shards = np.searchsorted(self.shard_bounds(), samples[:2], "right") - 1
        return KeyError(
            f"the key {key!r} is ambiguous: {len(samples)} samples have it, as in "
            f"{names[shards[0]]} and {names[shards[1]]}; use an index"
        )

    def no_such_keys(self, examples: list[str], missing: int, total: int) -> KeyError:
        known = f"the first keys are {Keys(self)[:3]}"
        if total == 1:
            return KeyError(f"no sample has the key {examples[0]!r}; {known}")
        return KeyError(
            f"no sample has {missing:,} of the {total:,} keys, as {examples}; {known}. To pass "
            "over missing keys, or to match uids in a JSON member, use filter()"
        )


class Keys(Sequence[str]):
    """A dataset's keys, read as they are asked for."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    def __len__(self) -> int:
        return self._contents.view.size

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return self._contents.keys_at(np.arange(*index.indices(len(self))))
        return self._contents.keys_at(np.array([range(len(self))[index]]))[0]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), 4096):
            yield from self[start : start + 4096]

    def __repr__(self) -> str:
        return f"<{len(self)} keys: {', '.join(map(repr, self[:3]))}{', ...' * (len(self) > 3)}>"
