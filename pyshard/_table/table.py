"""What a dataset holds: its bindings, and a selection of their samples."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from pyshard._base.errors import logger, warn
from pyshard._base.types import Ints
from pyshard._fields.field import Field, NativeWork, SlotShape
from pyshard._fields.schema import Schema
from pyshard._index.keys import lots_of
from pyshard._order.plans import BatchShape
from pyshard._order.population import Population
from pyshard._table.binding import Binding, Reading
from pyshard._table.missing import MissingMembers
from pyshard._table.selection import Concatenated, Masked, Picked, Selection, Whole, Without
from pyshard._table.unmatched import Unmatched


class Table:
    """Samples are numbered through the bindings in turn. Immutable."""

    def __init__(self, bindings: list[Binding], selection: Selection) -> None:
        self.bindings = bindings
        self.selection = selection
        self._starts = np.cumsum([0, *(binding.index.size for binding in bindings)])
        self._shaped: dict[BatchShape, Table] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.bindings, self.selection)

    @property
    def schema(self) -> Schema:
        """The bindings agree on its names."""
        return self.bindings[0].schema

    def fields(self) -> list[Field]:
        return [field for binding in self.bindings for field in binding.schema.fields.values()]

    def python_steps(self) -> list[object]:
        """The user's transforms that run in Python."""
        steps = [field._python_step() for field in self.fields()]
        return [s for s in (*steps, *(b.transform for b in self.bindings)) if s is not None]

    def slot_shapes(self) -> dict[Any, SlotShape]:
        """Of the fields that all bindings now decode straight into the batch, and to one shape."""
        for binding in self.bindings:
            binding.refresh()
        first, *others = (
            {name: work.slots for name, work in b.native.items()} for b in self.bindings
        )
        return {
            n: shape for n, shape in first.items() if shape and all(o[n] == shape for o in others)
        }

    def native_work(self) -> list[NativeWork]:
        for binding in self.bindings:
            binding.refresh()
        return [work for binding in self.bindings for work in binding.native.values()]

    @property
    def draws(self) -> bool:
        return any(work.draws for work in self.native_work())

    @cached_property
    def bytes_per_sample(self) -> float:
        """The mean over the whole shards, with their headers, and with those that are joined."""
        total = sum(
            int(index.native.sizes().sum()) * binding.index.size // max(index.size, 1)
            for binding in self.bindings
            for index in binding.indexes()
        )
        return total / max(int(self._starts[-1]), 1)

    @cached_property
    def is_remote(self) -> bool:
        return any(index.is_remote for binding in self.bindings for index in binding.indexes())

    def population(self, size: int) -> Population:
        selection = self.selection
        return Population(
            size, lambda: selection.fingerprint, self.bytes_per_sample, selection.ascending
        )

    def through(self, selection: Selection) -> "Table":
        return Table(self.bindings, selection)

    def transformed(self, transform: Callable[[Any], Any] | None) -> "Table":
        """With another transform of whole samples."""
        bindings = [dataclasses.replace(binding, transform=transform) for binding in self.bindings]
        return Table(bindings, self.selection)

    def shaped(self, shape: BatchShape | None) -> "Table":
        """For the batches of one bucket."""
        if shape is None:
            return self
        if shape not in self._shaped:
            bindings = [dataclasses.replace(binding, shape=shape) for binding in self.bindings]
            self._shaped[shape] = Table(bindings, self.selection)
        return self._shaped[shape]

    def followed_by(self, other: "Table") -> "Table":
        selection = Concatenated([(self.selection, 0), (other.selection, int(self._starts[-1]))])
        return Table(self.bindings + other.bindings, selection)

    def settle_missing(self, *, quietly: bool = False) -> "Table":
        """Drop the selection's samples that lack a field, or raise, as each binding says."""
        lacking = [
            start + MissingMembers(binding).samples()
            for binding, start in zip(self.bindings, self._starts, strict=False)
        ]
        indices = self.selection.indices_of(np.concatenate(lacking))
        for binding, samples, _ in self.locate(indices):
            if not binding.drops_missing:
                raise MissingMembers(binding).error(int(samples[0]))
            MissingMembers(binding).check_dropped(samples)
            if not quietly:
                logger.info("left out %d samples that lack a field", len(samples))
        table = self.through(Without(self.selection, indices)) if len(indices) else self
        table = table._without_unmatched(quietly)
        if self.selection.size > table.selection.size == 0 and not quietly:
            warn(f"all {self.selection.size} samples lack a field, so the view has no samples")
        return table

    def _without_unmatched(self, quietly: bool) -> "Table":
        """They may be most of the samples, so it takes a mask rather than a list."""
        if not any(unmatched := list(map(Unmatched, self.bindings))):
            return self
        bits = [np.empty(0, np.uint8)]
        for lot in lots_of(self.selection.size):
            kept = np.empty(len(lot), np.bool_)
            for number, samples, rows in self.locate_bindings(lot):
                kept[rows] = ~unmatched[number].among(samples)
            bits.append(np.packbits(kept, bitorder="little"))
        view = Masked(self.selection, np.concatenate(bits))
        if (dropped := self.selection.size - view.size) and not quietly:
            logger.info("left out %d samples that lack a value from elsewhere", dropped)
        return self.through(view) if dropped else self

    def by_binding(self) -> Iterator[tuple["Table", Ints]]:
        """For each binding with samples here, a table of those, and their indices."""
        for binding, samples, indices in self.locate(np.arange(self.selection.size)):
            whole = Whole(binding.index.size, binding.index.fingerprint)
            is_all = np.array_equal(samples, np.arange(whole.size))
            yield Table([binding], whole if is_all else Picked(whole, samples)), indices

    def locate_reads(self, indices: Ints) -> Iterator[tuple[tuple[int, int], Reading, Ints, Ints]]:
        """For each reading concerned: its binding's number and its own, itself, its samples, and
        their places in `indices`."""
        for number, own, rows in self.locate_bindings(indices):
            for place, reading in enumerate(self.bindings[number].readings):
                if (there := (samples := reading.samples_for(own)) >= 0).any():
                    yield (number, place), reading, samples[there], rows[there]

    def locate_bindings(self, indices: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """For each binding concerned: its number, its samples, and their places in `indices`."""
        if len(indices) == 0:
            return
        samples = self.selection.samples(indices)
        if len(self.bindings) == 1:
            yield 0, samples, np.arange(len(samples))
            return
        owners = np.searchsorted(self._starts, samples, "right") - 1
        for owner in np.unique(owners).tolist():
            rows = np.flatnonzero(owners == owner)
            yield owner, samples[rows] - self._starts[owner], rows

    def locate(self, indices: Ints) -> Iterator[tuple[Binding, Ints, Ints]]:
        return (
            (self.bindings[n], samples, rows) for n, samples, rows in self.locate_bindings(indices)
        )

    def shard_bounds(self) -> Ints:
        """The number of each shard's first sample, and then the number of samples."""
        firsts = [
            start + binding.index.starts[:-1]
            for binding, start in zip(self.bindings, self._starts, strict=False)
        ]
        return np.concatenate([*firsts, self._starts[-1:]])

    def shard_names(self) -> list[str]:
        return [name for binding in self.bindings for name in binding.index.names]

    def keys_at(self, indices: Ints) -> list[str]:
        keys = np.empty(len(indices), object)
        for binding, samples, rows in self.locate(indices):
            keys[rows] = binding.index.native.keys(samples)
        return list(keys)

    @cached_property
    def _key_table(self) -> tuple[NDArray[np.uint64], Ints]:
        """The keys' hashes in ascending order, with their indices. Made at the first look-up."""
        hashes = np.empty(self.selection.size, np.uint64)
        for lot in lots_of(self.selection.size):
            for binding, samples, rows in self.locate(lot):
                hashes[lot[rows]] = binding.index.native.hash_keys(samples)
        order = np.argsort(hashes, kind="stable")
        return hashes[order], order


class Keys(Sequence[str]):
    """A dataset's keys, read as they are asked for."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __len__(self) -> int:
        return self._table.selection.size

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return self._table.keys_at(np.arange(*index.indices(len(self))))
        return self._table.keys_at(np.array([range(len(self))[index]]))[0]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), 4096):
            yield from self[start : start + 4096]

    def __repr__(self) -> str:
        return f"<{len(self)} keys: {', '.join(map(repr, self[:3]))}{', ...' * (len(self) > 3)}>"
