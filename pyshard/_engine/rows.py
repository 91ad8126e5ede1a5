"""The native jobs of one binding, and the values that the fields make of their results."""

import functools
import time
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.errors import CancelledError, DataError, OutOfMemoryError, ShardError, describe
from pyshard._base.types import Ints
from pyshard._engine.fetch import Fetch, PackedFetch, on_demand
from pyshard._engine.field_batch import FieldBatch
from pyshard._engine.memory import RawBytes
from pyshard._fields.field import Fill, Rows
from pyshard._order.plans import BatchPlan
from pyshard._table.binding import Binding, Reading


class ReadingJob:
    """The native job of one reading. Its samples are those of that reading's index, or -1."""

    def __init__(
        self,
        reading: Reading,
        samples: Ints,
        ahead: list[Fetch] | PackedFetch | None,
        seeds: NDArray[np.uint64],
        rows: Ints,
        slots: tuple[tuple[RawBytes, ...], ...],
        sparing: bool,
    ) -> None:
        self.index, self.samples = reading.index, samples
        if isinstance(ahead, PackedFetch):
            ahead = [ahead.unpack(reading, samples[samples >= 0])]
        elif not ahead and reading.index.is_remote:
            ahead = [on_demand(reading, samples[samples >= 0], sparing)]
        self._fetches = ahead or []
        natives = [fetch.native for fetch in self._fetches]
        self.native = _core.BatchJob(reading.spec, samples, seeds, rows, slots, natives)

    def work(self) -> None:
        """Do it on this thread. Python handles signals until its bytes are there."""
        for fetch in self._fetches:
            fetch.wait()
        self.native.work()

    def wait(self) -> None:
        while not self.native.has_ended(100):  # Python handles signals in between.
            pass

    def check(self) -> None:
        self.wait()
        self.native.wait(0)  # Raises what the job failed with.
        if (sample := self.native.sample_with_bad_seek_table()) >= 0:
            self.index.warn_of_seek_table(sample)


class JobRows(Rows):
    """Reads `samples` of one binding into `rows` of a batch."""

    def __init__(
        self,
        binding: Binding,
        samples: Ints,
        rows: Ints,
        plan: BatchPlan,
        batches: dict[Any, FieldBatch],
        ahead: Mapping[int, list[Fetch] | PackedFetch],
        pool: _core.ThreadPool | None,
        threads: int,
    ) -> None:
        self.binding, self.samples, self.threads = binding, samples, threads
        self.fields, self.native = binding.schema.fields, binding.native
        self.indices, self.seeds, self.valid = (
            plan.indices[rows],
            plan.seeds[rows],
            plan.valid[rows],
        )
        self.rows: list[int] = rows.tolist()
        self.failures: dict[int, ShardError] = {}  # The first of each row.
        self.helping_seconds = 0.0  # What `finish` spent on native work, or waiting for it.
        self._batches, self._pool = batches, pool
        self._started: deque[tuple[int, str, _core.Job]] = deque()
        self._numbers = {name: number for number, name in enumerate(self.fields)}
        self._geometry: dict[Any, list[list[_core.Geometry]]] = {}
        self._cancelled = False
        slots = tuple(batch.slot_bytes for batch in batches.values())
        self.jobs = [
            ReadingJob(
                reading,
                reading.samples_for(samples),
                ahead.get(n),
                self.seeds,
                rows,
                slots,
                plan.spares is not None,
            )
            for n, reading in enumerate(binding.readings)
        ]
        pairs = zip(binding.readings, self.jobs, strict=True)
        self._job_of = {name: job for reading, job in pairs for name in reading.names}
        self._blamed = self.jobs[0]  # Its shards are those that a failure names.

    def cancel(self) -> None:
        self._cancelled = True
        for job in self.jobs:
            job.native.cancel()

    def finish(self) -> None:
        for job in self.jobs:
            job.check()
        for name in self.binding.schema.finishing_order:
            self._blamed = self._job_of[name]
            self._batches[name].put(self.rows, self.fields[name]._finish(self, name))
            self._end_started(0)
        self._blamed = self.jobs[0]

    def keys(self) -> list[str]:
        return self.binding.index.native.keys(self.samples)

    def outcomes(self, name: Any) -> list[Any]:
        return self._job_of[name].native.take_outcomes(self._numbers[name])

    def sources(self, name: Any) -> list[str]:
        sources = self.fields[name]._sources
        return [sources[n] for n in self._job_of[name].native.sources(self._numbers[name])]

    def encoded(self, name: Any) -> list[bytes]:
        return self._job_of[name].native.take_encoded(self._numbers[name])

    def member_counts(self, name: Any) -> list[int]:
        return self._job_of[name].native.cell_counts(self._numbers[name])

    def alike(self, name: Any, most: int) -> tuple[bytes, int, Fill] | None:
        job, number = self._job_of[name].native, self._numbers[name]
        found = job.alike_members(number, most)
        return found and (*found, functools.partial(job.take_ends, number))

    def matched(self, name: Any) -> tuple[Any, Ints]:
        match = self.binding.matches[name]
        return match.side, match.rows[self.samples]

    def slots(self, name: Any, i: int) -> tuple[NDArray[np.uint8], ...]:
        return tuple(view[self.rows[i]] for view in self._batches[name].slot_bytes)

    def room(
        self, name: Any, i: int, key: Hashable | None, shape: Sequence[int], dtype: torch.dtype
    ) -> tuple[torch.Tensor, RawBytes]:
        channels_last = self.fields[name]._channels_last
        return self._batches[name].room(self.rows[i], key, shape, dtype, channels_last)

    def start(self, i: int, where: str, job: _core.Job) -> None:
        self.check_cancelled()
        self._started.append((i, where, job))
        if self._pool is not None:
            self._pool.submit(job, first=True)
        self._end_started(0 if self._pool is None else 2 * self.threads)

    def _end_started(self, left: int) -> None:
        """The oldest are done here, if the pool's threads are busy with another batch."""
        begin = time.perf_counter()
        while len(self._started) > left:
            i, where, job = self._started.popleft()
            if not job.has_ended(0):
                job.work()
            try:
                while not job.wait(100):
                    pass
            except Exception as error:
                self.fail(i, where, error)
        self.helping_seconds += time.perf_counter() - begin

    def geometry(self, name: Any) -> list[list[_core.Geometry]]:
        if name not in self._geometry:
            self._geometry[name] = self._job_of[name].native.geometry(self._numbers[name])
        return self._geometry[name]

    def fail(self, i: int, where: str, error: Exception) -> None:
        self.check_cancelled()
        job = self._blamed if self._blamed.samples[i] >= 0 else self.jobs[0]
        if isinstance(error, MemoryError):  # That is no fault of the sample's.
            cause = f"{where}: out of memory; allow the process more, or lower num_threads"
            raise job.index.error(int(job.samples[i]), cause, OutOfMemoryError) from error
        if self.rows[i] not in self.failures:
            failure = job.index.error(int(job.samples[i]), f"{where}: {describe(error)}")
            # A traceback leads back here, and that cycle would keep the batch's buffers from reuse.
            if not self.binding.replaces_bad:
                failure.__cause__ = error.__cause__ if isinstance(error, DataError) else error
            self.failures[self.rows[i]] = failure

    def check_cancelled(self) -> None:
        if self._cancelled:
            raise CancelledError
