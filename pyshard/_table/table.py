"""A `Table` holds everything that defines the samples of a dataset."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard._base.checks import Ints
from pyshard._base.errors import logger, warn
from pyshard._fields.field import Field, FieldReader, SlotShape
from pyshard._fields.missing import MissingMembers
from pyshard._fields.schema import Schema
from pyshard._index.keys import index_chunks
from pyshard._order.plans import BatchShape
from pyshard._storage.cache import Cache
from pyshard._table.binding import Binding, Reading
from pyshard._table.selection import (
    Masked,
    Picked,
    Selection,
    Whole,
    Without,
    concatenate,
    group_rows,
)
from pyshard._table.unmatched import Unmatched


class Table:
    """The contents of a dataset: its shards, its fields, and which samples it has in what order.

    It is immutable. Each of its `bindings` pairs some indexed shards with their fields.

    ``a + b`` has the bindings of both datasets. `selection` maps an index of the dataset to a
    position among the samples of all those shards. `locate_bindings` also finds the binding that
    holds the sample, and the sample's number within that binding.
    """

    def __init__(
        self, bindings: list[Binding], selection: Selection, is_for_device: bool = False
    ) -> None:
        self.bindings = bindings
        self.selection = selection
        self._is_for_device = is_for_device
        self._variants: dict[tuple[BatchShape | None, tuple[Any, ...]], Table] = {}
        self._for_device: Table | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.bindings, self.selection, self._is_for_device)

    @property
    def cache(self) -> Cache:
        """The disk cache for results that are computed from the whole dataset, such as filters."""
        return self.bindings[0].index.storage.cache

    @property
    def schema(self) -> Schema:
        """The dataset's fields. For ``a + b`` they are those of `a`, as `b` has the same names."""
        return self.bindings[0].schema

    def fields(self) -> list[Field]:
        return [field for binding in self.bindings for field in binding.schema.fields.values()]

    def readers(self) -> list[FieldReader]:
        """Return the objects that decode each field, rebuilt if the user has edited a transform."""
        for binding in self.bindings:
            binding.refresh()
        return [reader for binding in self.bindings for reader in binding.readers.values()]

    def python_steps(self) -> list[object]:
        """Return the user's transforms that run in Python instead of in C++."""
        steps = [reader.python_step for reader in self.readers()]
        return [s for s in (*steps, *(b.transform for b in self.bindings)) if s is not None]

    def slot_shapes(self) -> dict[Any, SlotShape]:
        """Return the output shape of each field that can be decoded directly into a batch tensor.

        A field qualifies if its shape is fixed, and for ``a + b`` is the same in both datasets.
        """
        for binding in self.bindings:
            binding.refresh()
        first, *others = (
            {name: reader.work.slots for name, reader in b.readers.items()} for b in self.bindings
        )
        return {
            n: shape for n, shape in first.items() if shape and all(o[n] == shape for o in others)
        }

    @property
    def is_random(self) -> bool:
        return any(reader.work.is_random for reader in self.readers())

    @cached_property
    def bytes_per_sample(self) -> float:
        """The mean stored size of a sample, including tar headers and what `Joined` fields read.

        The default sample order of ``shuffle=Blocks()`` depends on this value, so its formula must
        not change.
        """
        terms = self.selection.terms
        total_bytes = total_samples = 0
        for binding, count in zip(self.bindings, terms.counts, strict=True):
            size = binding.index.size
            total_samples += count * size
            for index in binding.indexes():
                total_bytes += count * (
                    int(index.native.sizes().sum()) * size // max(index.size, 1)
                )
        return total_bytes / max(total_samples, 1)

    @cached_property
    def is_remote(self) -> bool:
        return any(index.is_remote for binding in self.bindings for index in binding.indexes())

    def through(self, selection: Selection) -> "Table":
        """Return a copy with the same shards and fields, which has the samples in `selection`."""
        return Table(self.bindings, selection.with_bounded_depth())

    def transformed(self, transform: Callable[[Any], Any] | None) -> "Table":
        """Return a copy of the dataset's contents with another transform for whole samples."""
        bindings = [dataclasses.replace(binding, transform=transform) for binding in self.bindings]
        return Table(bindings, self.selection)

    def for_device(self) -> "Table":
        """Return a copy whose batches may leave the conversion of images to floats for a device."""
        self._for_device = self._for_device or Table(self.bindings, self.selection, True)
        return self._for_device

    def for_batch(self, shape: BatchShape | None) -> "Table":
        """Return the table that loads one batch. With buckets, its images all have `shape`."""
        table = self._variant(shape, ())
        return self._variant(shape, table._convertible_fields()) if self._is_for_device else table

    def _variant(self, shape: BatchShape | None, converted_later: tuple[Any, ...]) -> "Table":
        if shape is None and not converted_later:
            return self
        if (key := (shape, converted_later)) not in self._variants:
            bindings = [
                dataclasses.replace(binding, shape=shape, converted_later=converted_later)
                for binding in self.bindings
            ]
            self._variants[key] = Table(bindings, self.selection)
        return self._variants[key]

    def _convertible_fields(self) -> tuple[Any, ...]:
        """Return the fields of one shape whose last step is the same conversion in all samples."""
        if any(binding.transform is not None for binding in self.bindings):
            return ()
        return tuple(
            name
            for name in self.slot_shapes()
            if self.bindings[0].readers[name].conversions
            if len({binding.readers[name].conversions for binding in self.bindings}) == 1
        )

    def followed_by(self, other: "Table") -> "Table":
        """Concatenate the contents of two datasets, for ``a + b``. Shared parts are stored once."""
        both = self.bindings + other.bindings
        distinct = {id(binding): binding for binding in both}
        numbers = {key: number for number, key in enumerate(distinct)}
        selection = concatenate(self.selection, other.selection, [numbers[id(b)] for b in both])
        return Table(list(distinct.values()), selection)

    def settle_missing(self, *, quietly: bool = False) -> "Table":
        """Drop the selected samples that lack a field, or raise, according to `on_missing`."""
        members = [MissingMembers(b.index, b.schema.fields, b.readers) for b in self.bindings]
        by_binding = [each.samples() for each in members]
        lacking = np.concatenate([start + by_binding[number] for number, start in self._terms()])
        indices = self.selection.indices_of(lacking)
        for number, samples, _ in self.locate_bindings(indices):
            if not self.bindings[number].drops_missing:
                raise members[number].error(int(samples[0]))
            members[number].check_dropped(samples)
            if not quietly:
                logger.info("left out %d samples that lack a field", len(samples))
        table = self.through(Without(self.selection, indices)) if len(indices) else self
        table = table._without_unmatched(quietly)
        if self.selection.size > table.selection.size == 0 and not quietly:
            warn(
                f"all {self.selection.size} samples lack one of the fields and were dropped, so "
                "the dataset has no samples. Check the fields, or give them a default="
            )
        return table

    def _without_unmatched(self, quietly: bool) -> "Table":
        """Drop the samples whose key finds no value in a `Column`'s table or a `Joined`'s shards.

        Those may be most of the samples, so they are stored as a mask instead of as a list.
        """
        null_test_of = functools.cache(lambda source: source.null_test())  # Bindings share sources.
        unmatched = [Unmatched(binding, null_test_of) for binding in self.bindings]
        if not any(unmatched):
            return self
        bits = [np.empty(0, np.uint8)]
        for chunk in index_chunks(self.selection.size):
            kept = np.empty(len(chunk), np.bool_)
            for number, samples, rows in self.locate_bindings(chunk):
                kept[rows] = ~unmatched[number].among(samples)
            bits.append(np.packbits(kept, bitorder="little"))
        view = Masked(self.selection, np.concatenate(bits))
        if (dropped := self.selection.size - view.size) and not quietly:
            logger.info("left out %d samples for which a Column or Joined has no value", dropped)
        return self.through(view) if dropped else self

    def by_binding(self) -> Iterator[tuple["Table", Ints]]:
        """Split ``a + b`` into a `Table` per set of shards. Yield each with its indices here."""
        for binding, samples, indices in self.locate(np.arange(self.selection.size)):
            whole = Whole(binding.index.size, binding.index.fingerprint)
            is_all = np.array_equal(samples, np.arange(whole.size))
            yield Table([binding], whole if is_all else Picked(whole, samples)), indices

    def locate_reads(self, indices: Ints) -> Iterator[tuple[tuple[int, int], Reading, Ints, Ints]]:
        """Group dataset indices by the set of shards to read, including those of `Joined` fields.

        Each item holds a pair of numbers that identifies the set of shards, the `Reading` that says
        what to read from them, the samples' numbers in them, and the samples' positions in
        `indices`.
        """
        for number, own, rows in self.locate_bindings(indices):
            for position, reading in enumerate(self.bindings[number].readings):
                if (exists := (samples := reading.samples_for(own)) >= 0).any():
                    yield (number, position), reading, samples[exists], rows[exists]

    def locate_bindings(self, indices: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Group dataset indices by the set of shards that holds each sample, as ``a + b`` needs.

        Each item holds the set's position in `bindings`, the samples' numbers within that set, and
        their positions in `indices`.
        """
        if len(indices) == 0:
            return
        samples, terms = self.selection.samples(indices), self.selection.terms
        if len(terms.bindings) == 1:
            yield 0, samples, np.arange(len(samples))
            return
        term = np.searchsorted(terms.starts, samples, "right") - 1
        samples = samples - terms.starts[term]
        for number, rows in group_rows(terms.bindings[term]):
            yield number, samples[rows], rows

    def locate(self, indices: Ints) -> Iterator[tuple[Binding, Ints, Ints]]:
        """Group dataset indices by the set of shards that holds each sample.

        Each item holds the `Binding` (those shards with their fields), the samples' numbers within
        it, and their positions in `indices`.
        """
        for number, samples, rows in self.locate_bindings(indices):
            yield self.bindings[number], samples, rows

    def _terms(self) -> Iterator[tuple[int, int]]:
        """For each dataset in ``a + b + ...``, yield its place in `bindings` and where it starts.

        The start is a position among the samples of all the datasets' shards.
        """
        terms = self.selection.terms
        return zip(terms.bindings.tolist(), terms.starts.tolist(), strict=False)

    def shard_bounds(self) -> Ints:
        """Return the number of samples that precede each shard, followed by the total."""
        firsts = [start + self.bindings[n].index.starts[:-1] for n, start in self._terms()]
        return np.concatenate([*firsts, self.selection.terms.starts[-1:]])

    def shard_names(self) -> list[str]:
        """Return the name of each shard. For ``a + b``, a shard may be listed several times."""
        return [name for n, _ in self._terms() for name in self.bindings[n].index.names]

    def keys_at(self, indices: Ints) -> list[str]:
        keys = np.empty(len(indices), object)
        for binding, samples, rows in self.locate(indices):
            keys[rows] = binding.index.native.keys(samples)
        return list(keys)

    @cached_property
    def key_hashes(self) -> tuple[NDArray[np.uint64], Ints]:
        """The sorted hashes of all samples' keys, and the dataset index that each belongs to."""
        hashes = np.empty(self.selection.size, np.uint64)
        for chunk in index_chunks(self.selection.size):
            for binding, samples, rows in self.locate(chunk):
                hashes[chunk[rows]] = binding.index.native.hash_keys(samples)
        order = np.argsort(hashes, kind="stable")
        return hashes[order], order
