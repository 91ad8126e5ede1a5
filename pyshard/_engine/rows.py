"""One native job, and the values that the fields make of its results."""

import time
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.errors import CancelledError, DataError, OutOfMemoryError, ShardError, describe
from pyshard._base.types import Ints
from pyshard._engine.fetch import Fetch, PackedFetch, on_demand
from pyshard._engine.memory import Memory, PrivateMemory, RawBytes
from pyshard._fields.field import IN_SLOT, Rows, SlotShape
from pyshard._order.plans import BatchPlan
from pyshard._table.binding import Binding


class FieldBatch:
    """One field of a batch. A value that is IN_SLOT is that row of `slots`, one for each view."""

    def __init__(self, name: Any, size: int, shape: SlotShape | None, memory: Memory) -> None:
        self.values: list[Any] = [None] * size
        self._name, self._memory = name, memory
        self._rooms: dict[Hashable, tuple[Sequence[torch.Tensor], RawBytes]] = {}
        self._is_list = shape is not None and shape.is_list
        made = (
            [
                memory.empty((name, view), (size, *dimensions), dtype, shape.channels_last)
                for view, (dimensions, dtype) in enumerate(shape.views)
            ]
            if shape
            else []
        )
        self._slots = [tensor for tensor, _ in made]
        self.slot_bytes = tuple(memory for _, memory in made)

    def room(
        self,
        row: int,
        key: Hashable | None,
        shape: Sequence[int],
        dtype: torch.dtype,
        channels_last: bool,
    ) -> tuple[torch.Tensor, RawBytes]:
        """For values whose shape shows only in Python. The first of each key decides it."""
        if key is not None:
            key = key, channels_last
            if key not in self._rooms:
                size = len(self.values), *shape
                batch, memory = self._memory.empty((self._name, key), size, dtype, channels_last)
                self._rooms[key] = batch.unbind(), memory
            tensors, memory = self._rooms[key]
            if tensors[row].shape == shape and tensors[row].dtype == dtype:
                return tensors[row], memory[row]
        batch, memory = PrivateMemory().empty(None, (1, *shape), dtype, channels_last)
        return batch[0], memory[0]

    def whole(self) -> Any:
        """The field's batch, if all of it is in the slots; otherwise None."""
        if not all(value is IN_SLOT for value in self.values):
            return None
        return self._slots if self._is_list else self._slots[0]

    def by_sample(self) -> list[Any]:
        if not self._slots:
            return self.values
        rows = zip(self.values, *map(torch.unbind, self._slots), strict=True)
        return [
            (views if self._is_list else views[0]) if value is IN_SLOT else value
            for value, *views in rows
        ]

    def copy_first_of(self, other: "FieldBatch", row: int) -> None:
        self.values[row] = other.values[0]
        for mine, theirs in zip(self.slot_bytes, other.slot_bytes, strict=True):
            mine[row] = theirs[0]


class JobRows(Rows):
    """Reads `samples` of one binding into `rows` of a batch."""

    def __init__(
        self,
        binding: Binding,
        samples: Ints,
        rows: Ints,
        plan: BatchPlan,
        batches: dict[Any, FieldBatch],
        ahead: list[Fetch] | PackedFetch | None,
        pool: _core.ThreadPool | None,
        threads: int,
    ) -> None:
        self.binding, self.samples, self.threads = binding, samples, threads
        self.fields, self.native = binding.schema.fields, binding.native
        self.seeds, self.valid = plan.seeds[rows], plan.valid[rows]
        self.rows: list[int] = rows.tolist()
        self.failures: dict[int, ShardError] = {}  # The first of each row.
        self.helping_seconds = 0.0  # What `finish` spent on native work, or waiting for it.
        self._batches, self._pool = batches, pool
        self._started: deque[tuple[int, str, _core.Job]] = deque()
        self._numbers = {name: number for number, name in enumerate(self.fields)}
        self._geometry: dict[Any, list[list[tuple[int, ...]]]] = {}
        self._cancelled = False
        if isinstance(ahead, PackedFetch):
            ahead = [ahead.unpack(binding, samples)]
        self._fetches = ahead or ([on_demand(binding, samples)] if binding.index.is_remote else [])
        slots = tuple(batch.slot_bytes for batch in batches.values())
        natives = [fetch.native for fetch in self._fetches]
        self.job = _core.BatchJob(binding.spec, samples, self.seeds, rows, slots, natives)

    def work(self) -> None:
        """Do the native job on this thread. Python handles signals until its bytes are there."""
        for fetch in self._fetches:
            fetch.wait()
        self.job.work()

    def cancel(self) -> None:
        self._cancelled = True
        self.job.cancel()

    def wait(self) -> None:
        while not self.job.has_ended(100):  # Python handles signals in between.
            pass

    def finish(self) -> None:
        self.wait()
        self.job.wait(0)  # Raises what the job failed with.
        if (sample := self.job.sample_with_bad_seek_table()) >= 0:
            self.binding.index.warn_of_seek_table(sample)
        for name in self.binding.schema.finishing_order:
            column = self._batches[name].values
            for row, value in zip(self.rows, self.fields[name]._finish(self, name), strict=True):
                column[row] = value
            self._end_started(0)

    def keys(self) -> list[str]:
        return self.binding.index.native.keys(self.samples)

    def outcomes(self, name: Any) -> list[Any]:
        return self.job.take_outcomes(self._numbers[name])

    def sources(self, name: Any) -> list[str]:
        return [self.fields[name]._sources[n] for n in self.job.sources(self._numbers[name])]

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

    def geometry(self, name: Any) -> list[list[tuple[int, ...]]]:
        if name not in self._geometry:
            self._geometry[name] = self.job.geometry(self._numbers[name])
        return self._geometry[name]

    def fail(self, i: int, where: str, error: Exception) -> None:
        self.check_cancelled()
        if isinstance(error, MemoryError):  # That is no fault of the sample's.
            cause = f"{where}: out of memory; allow the process more, or lower num_threads"
            raise self.binding.index.error(int(self.samples[i]), cause, OutOfMemoryError) from error
        if self.rows[i] not in self.failures:
            failure = self.binding.index.error(int(self.samples[i]), f"{where}: {describe(error)}")
            # A traceback leads back here, and that cycle would keep the batch's buffers from reuse.
            if not self.binding.replaces_bad:
                failure.__cause__ = error.__cause__ if isinstance(error, DataError) else error
            self.failures[self.rows[i]] = failure

    def check_cancelled(self) -> None:
        if self._cancelled:
            raise CancelledError
