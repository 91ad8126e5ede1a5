"""Decodes the samples of one batch, and replaces those that fail if on_error="replace"."""

import bisect
import copy
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from pyshard import _core
from pyshard._base.errors import ShardError, logger
from pyshard._engine.collate import Pack, collate_into, holds_only_arrays, stack
from pyshard._engine.fetch import Fetched
from pyshard._engine.memory import FieldBatch, Memory
from pyshard._engine.reading import BatchPart
from pyshard._fields.field import ABSENT
from pyshard._order.plans import SPARES, BatchPlan
from pyshard._table.selection import Selection
from pyshard._table.table import Table
from pyshard.transforms._program import FloatConversion

FAILURES_IN_A_ROW_LIMIT = 100


class Timings(NamedTuple):
    """The time spent on a batch. `seconds` and `reading_seconds` are sums over the C++ threads."""

    samples: int = 0
    seconds: float = 0
    reading_seconds: float = 0
    slow_reads: float = 0
    seek_table_hits: float = 0
    pixel_cache_hits: float = 0
    python_seconds: float = 0
    gil_seconds: float = 0  # The CPU time of the Python work, if it ran in the consumer's process.
    threads: int = 1


_NO_TIMINGS = Timings()
_PLAIN_MEMORY = Memory()


@dataclass
class BatchResult:
    """A loaded batch, or the error that occurred while loading it."""

    plan: BatchPlan
    value: Any = None
    replaced: Sequence[ShardError] = ()
    timings: Timings = _NO_TIMINGS
    error: BaseException | None = None

    def pop_error(self) -> BaseException:
        """Remove and return the batch's error.

        A stored error would form a reference cycle through its traceback, which would keep the
        loader's threads alive.
        """
        error, self.error = self.error, None
        assert error is not None
        return error


@dataclass
class Unconverted:
    """A batch of 8-bit images, which become floats when they reach their device."""

    pixels: torch.Tensor
    conversion: FloatConversion


def _unconverted(pixels: Any, conversions: Sequence[FloatConversion]) -> Any:
    if not isinstance(pixels, torch.Tensor):
        return [_unconverted(view, [own]) for view, own in zip(pixels, conversions, strict=True)]
    # Replacements from outside a bucket have no fixed shape, and are floats already.
    return Unconverted(pixels, conversions[0]) if pixels.dtype == torch.uint8 else pixels


Finish = Callable[["Batch"], Any]


class Batch:
    """Starts to decode one batch on C++ threads. Call `samples` or `collated` to get the result.

    Without a thread pool, the decoding runs on the thread that creates the batch.
    """

    def __init__(
        self,
        table: Table,
        plan: BatchPlan,
        fetched: Fetched | None = None,
        memory: Memory = _PLAIN_MEMORY,
        pool: _core.ThreadPool | None = None,
        threads: int = 1,
    ) -> None:
        self.plan = plan
        self.replaced: list[ShardError] = []
        self._table_for_any_shape, table = table, table.for_batch(plan.shape)
        self._table, self._memory, self._threads = table, memory, threads
        self._transformed: dict[int, Any] = {}  # The results of the dataset's transform, by row.
        shapes = table.slot_shapes()
        self._readers = table.bindings[0].readers
        self._fields = {
            name: FieldBatch(name, len(plan.indices), shapes.get(name), memory)
            for name in table.schema.fields
        }
        self._parts = []
        for number, samples, rows in table.locate_bindings(plan.indices):
            own = {n: some for (owner, n), some in (fetched or {}).items() if owner == number}
            binding = table.bindings[number]
            part = BatchPart(binding, samples, rows, plan, self._fields, own, pool, threads)
            self._parts.append(part)
        self._jobs = [job for part in self._parts for job in part.jobs]
        for job in self._jobs:
            job.start(pool)

    def wait(self) -> None:
        """Wait for the C++ decoding to end. Its errors are raised later, when the batch is used."""
        for job in self._jobs:
            job.wait()

    def make(self, finish: Finish) -> BatchResult:
        """Wait for the C++ decoding, and return the result of ``finish(self)`` or its error."""
        try:
            self.wait()
            start, cpu_start = time.perf_counter(), time.thread_time()
            value = finish(self)
            timings = self._timings(time.perf_counter() - start, time.thread_time() - cpu_start)
            return BatchResult(self.plan, value, self.replaced, timings)
        except Exception as error:
            return BatchResult(self.plan, error=error)

    def _timings(self, finish_seconds: float, finish_cpu_seconds: float) -> Timings:
        sums = np.sum([(0,) * 5, *(job.native.timings() for job in self._jobs)], axis=0)
        timings = Timings(len(self.plan.indices), *sums.tolist())
        native = sum(part.native_seconds for part in self._parts)
        python_seconds = max(finish_seconds - native, 0)
        return timings._replace(
            seconds=timings.seconds + native,
            python_seconds=python_seconds,
            gil_seconds=min(finish_cpu_seconds, python_seconds),
            threads=self._threads,
        )

    def cancel(self) -> None:
        for part in self._parts:
            part.cancel()

    def samples(self) -> list[Any]:
        """Return the samples as a list. Images of one shape are views of one buffer."""
        if (sizes := self.plan.pack_sizes) is not None:
            packs, owners = [Pack() for _ in sizes], np.repeat(range(len(sizes)), sizes)
            for row, sample in self.good_samples().items():
                packs[owners[row]].append(sample)
            return packs
        self._replace_bad()
        return self.unreplaced()

    def collated(self) -> Any:
        """Return the batch as one tuple or dict, with the values of each field stacked."""
        if self.plan.pack_sizes is not None:
            return self.samples()
        self._replace_bad()
        schema, readers = self._table.schema, self._readers
        if self._transformed:
            samples = self.unreplaced()
            kept = samples[0] if schema.is_dict and isinstance(samples[0], dict) else ()
            lists = [name for name in kept if name in readers and readers[name].batches_as_list]
            plain = [name for name in lists if not holds_only_arrays(samples[0][name])]
            return collate_into(self._memory, samples, plain, {})
        batch: list[Any] = []
        for name, own in self._fields.items():
            reader = readers[name]
            if reader.batches_as_list and all(value is not ABSENT for value in own.values):
                batch.append(own.by_sample())
            elif (whole := own.whole()) is not None:
                batch.append(whole)
            else:
                batch.append(stack(self._memory, repr(name), own.by_sample(), reader.channels_last))
            if name in self._table.bindings[0].converted_later:
                batch[-1] = _unconverted(batch[-1], reader.conversions)
        return schema.pack(batch)

    def good_samples(self) -> dict[int, Any]:
        """Return the samples by position in the batch, without those that failed to decode."""
        failures = self._skip_bad()
        return {row: sample for row, sample in enumerate(self.unreplaced()) if row not in failures}

    def good_values(self, name: Any) -> Any:
        """Return one field's value for each sample. With on_error="replace", failures are None."""
        failures, own = self._skip_bad(), self._fields[name]
        if not failures and isinstance(whole := own.whole(), torch.Tensor):
            return whole
        values = own.by_sample()
        for row in failures:
            values[row] = None
        return values

    def failures(self) -> dict[int, ShardError]:
        """Finish decoding and transforming, and return the failed samples' errors by position."""
        failures = {}
        for part in self._parts:
            part.finish()
        samples = None
        for part in self._parts:
            if part.binding.transform is not None:
                samples = samples or self.unreplaced()
                self._transform(part, samples)
            failures.update(part.failures)
        return dict(sorted(failures.items()))

    def unreplaced(self) -> list[Any]:
        """Return the batch's samples without replacing failed ones, which hold arbitrary values.

        Call `failures` first, which finishes the decoding.
        """
        by_field = map(FieldBatch.by_sample, self._fields.values())
        samples = list(map(self._table.schema.pack, zip(*by_field, strict=True)))
        for row, sample in self._transformed.items():
            samples[row] = sample
        return samples

    def _transform(self, part: BatchPart, samples: list[Any]) -> None:
        assert part.binding.transform is not None
        for i, row in enumerate(part.rows):
            part.check_cancelled()
            if row not in part.failures:
                try:
                    self._transformed[row] = part.binding.transform(samples[row])
                except Exception as error:
                    part.fail(i, "the dataset's transform", error)

    def _tolerated_failures(self) -> Iterator[tuple[int, ShardError]]:
        """Yield each failed sample's position and error. Without on_error="replace", raise."""
        for row, failure in self.failures().items():
            if not any(row in part.failures and part.binding.replaces_bad for part in self._parts):
                raise self._detached(failure)
            yield row, failure
            self.replaced.append(failure)

    def _skip_bad(self) -> set[int]:
        return {row for row, _ in self._tolerated_failures()}

    def _replace_bad(self) -> None:
        for row, failure in self._tolerated_failures():
            self._replace(row, failure)

    def _detached(self, failure: ShardError) -> ShardError:
        """Copy a sample's error, because raising the stored one would form a reference cycle."""
        raised = copy.copy(failure)
        raised.__cause__ = failure.__cause__
        for part in self._parts:
            for kept in part.failures.values():
                kept.__cause__ = None
        return raised

    def _replace(self, row: int, failure: ShardError) -> None:
        bad = 1
        for plan in replacement_plans(self._table.selection, self.plan, row):
            self._parts[0].check_cancelled()
            if (other := Batch(self._table_for_any_shape, plan)).failures():
                bad += 1
                continue
            for name, own in self._fields.items():
                own.copy_first_of(other._fields[name], row)
            if other._transformed:
                self._transformed[row] = other._transformed[0]
            return
        cause = (
            f'{failure.cause}. on_error="replace" found no sample to use instead, because {bad} '
            "samples in a row are bad. Fix this error, which is probably in the field's settings "
            "or in many samples"
        )
        raise ShardError(cause, failure.shard, failure.key)


def replacement_plans(selection: Selection, plan: BatchPlan, row: int) -> Iterator[BatchPlan]:
    """Yield the samples to try, each as a one-sample batch, in place of one that failed to load.

    With `buckets` they come from the same bucket, and with `mix` from the same dataset. Otherwise
    they are the samples that follow the failed one.
    """
    index, seeds = int(plan.indices[row]), plan.seeds[row : row + 1]
    if plan.spares is None:
        others = _following(selection, index, plan.source_bounds or (0, selection.size))
    else:
        spares = plan.spares[plan.spares != index]
        others = iter(np.roll(spares, int(seeds[0]) % max(len(spares), 1)).tolist())
    for other in itertools.islice(others, FAILURES_IN_A_ROW_LIMIT - 1):
        yield BatchPlan(np.array([other]), seeds, np.zeros(1, np.bool_), shape=plan.shape)
    if plan.spares is not None and len(plan.spares) < SPARES:
        # Every sample of this small bucket is bad, so all rows of the batch get here. They take the
        # same sample from outside the bucket, so that they have one shape.
        others = _following(selection, int(plan.spares.min()), (0, selection.size))
        for other in itertools.islice(others, FAILURES_IN_A_ROW_LIMIT - 1):
            yield BatchPlan(np.array([other]), seeds, np.zeros(1, np.bool_))


def _following(selection: Selection, index: int, bounds: Sequence[int]) -> Iterator[int]:
    following = bisect.bisect_right(bounds, index)
    first, stop, other = bounds[following - 1], bounds[following], index
    while True:
        if other + 1 == stop or (other := selection.first_drawn(other + 1)) == stop:
            other = selection.first_drawn(first)
        if other == index:
            return
        yield other


class ReplacementLog:
    """Logs samples that failed to load: each of the first 20, then the 32nd, the 64th and so on."""

    _ALWAYS_WARNS_UP_TO = 20

    def __init__(self, verb: str = "replaced") -> None:
        self.count = 0
        self._verb = verb

    def add(self, failures: Sequence[ShardError]) -> None:
        for failure in failures:
            self.count += 1
            if self.count <= self._ALWAYS_WARNS_UP_TO:
                logger.warning("%s a bad sample: %s", self._verb, failure)
            elif self.count.bit_count() == 1:
                logger.warning(
                    "%s %d bad samples so far; the latest: %s", self._verb, self.count, failure
                )
            else:
                logger.debug("%s a bad sample: %s", self._verb, failure)
