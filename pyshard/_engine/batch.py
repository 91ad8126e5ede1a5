"""Decodes these samples into this batch. The datasets and the loader only choose the samples."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from pyshard import _core
from pyshard._base.errors import ShardError
from pyshard._engine.collate import collate_into, holds_only_arrays, stack
from pyshard._engine.fetch import Fetched
from pyshard._engine.field_batch import FieldBatch
from pyshard._engine.memory import Memory
from pyshard._engine.replacing import stand_ins
from pyshard._engine.rows import JobRows
from pyshard._fields.field import ABSENT
from pyshard._order.plans import BatchPlan
from pyshard._table.table import Table


class Timings(NamedTuple):
    """What a batch took. The first times are summed over the native threads."""

    samples: int = 0
    seconds: float = 0
    reading_seconds: float = 0
    slow_reads: float = 0
    python_seconds: float = 0
    threads: int = 1


_NO_TIMINGS = Timings()
_PLAIN_MEMORY = Memory()


@dataclass
class BatchResult:
    """A finished batch, or the error that it ended in."""

    plan: BatchPlan
    value: Any = None
    replaced: Sequence[ShardError] = ()
    timings: Timings = _NO_TIMINGS
    error: BaseException | None = None

    def pop_error(self) -> BaseException:
        """Its traceback will lead back here, and that cycle would keep the loader's threads."""
        error, self.error = self.error, None
        assert error is not None
        return error


Finish = Callable[["Batch"], Any]


class Producer(Protocol):
    """Makes the batches of some steps, ahead and in order."""

    upcoming: int | None  # The step that `take` would give. None once an exception has spoilt it.

    def take(self) -> BatchResult: ...
    def close(self) -> None: ...


class Batch:
    """Native threads start on it at once. `samples` or `collated` waits, and does the rest.

    Without a pool, the native work is done by the thread that makes the batch.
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
        self._of_any_shape, table = table, table.shaped(plan.shape)
        self._table, self._memory, self._threads = table, memory, threads
        self._transformed: dict[int, Any] = {}
        shapes = table.slot_shapes()
        self._fields = {
            name: FieldBatch(name, len(plan.indices), shapes.get(name), memory)
            for name in table.schema.fields
        }
        self._rows = [
            JobRows(
                table.bindings[n],
                samples,
                rows,
                plan,
                self._fields,
                {place: some for (owner, place), some in (fetched or {}).items() if owner == n},
                pool,
                threads,
            )
            for n, samples, rows in table.locate_bindings(plan.indices)
        ]
        self._jobs = [job for rows in self._rows for job in rows.jobs]
        for job in self._jobs:
            if pool is None:
                job.work()
            else:
                pool.submit(job.native)

    def wait(self) -> None:
        """For the native work to end. `samples` and `collated` wait too, and raise its errors."""
        for job in self._jobs:
            job.wait()

    def make(self, finish: Finish) -> BatchResult:
        try:
            self.wait()
            start = time.perf_counter()
            value = finish(self)
            return BatchResult(
                self.plan, value, self.replaced, self.timings(time.perf_counter() - start)
            )
        except Exception as error:
            return BatchResult(self.plan, error=error)

    def timings(self, python_seconds: float) -> Timings:
        sums = np.sum([(0, 0, 0), *(job.native.timings() for job in self._jobs)], axis=0)
        seconds, reading_seconds, slow_reads = sums.tolist()
        helping = sum(rows.helping_seconds for rows in self._rows)
        seconds, python_seconds = seconds + helping, max(python_seconds - helping, 0)
        size = len(self.plan.indices)
        return Timings(size, seconds, reading_seconds, slow_reads, python_seconds, self._threads)

    def cancel(self) -> None:
        for rows in self._rows:
            rows.cancel()

    def samples(self) -> list[Any]:
        """The tensors of images that are all alike are views of one buffer."""
        self._finish()
        return self.unreplaced()

    def good_samples(self) -> dict[int, Any]:
        """By row. Where `samples` would replace a bad one, this leaves it out."""
        failures = self._left_out()
        return {row: sample for row, sample in enumerate(self.unreplaced()) if row not in failures}

    def good_values(self, name: Any) -> Any:
        """One field's, as a tensor or a list. A bad sample that would be replaced has None."""
        failures, own = self._left_out(), self._fields[name]
        if not failures and isinstance(whole := own.whole(), torch.Tensor):
            return whole
        values = own.by_sample()
        for row in failures:
            values[row] = None
        return values

    def _left_out(self) -> dict[int, ShardError]:
        failures = self.failures()
        for row, failure in failures.items():
            if not any(row in r.failures and r.binding.replaces_bad for r in self._rows):
                raise self._to_raise(failure)
        self.replaced += failures.values()
        return failures

    def collated(self) -> Any:
        self._finish()
        schema = self._table.schema
        if self._transformed:
            samples = self.unreplaced()
            kept = samples[0] if schema.is_dict and isinstance(samples[0], dict) else ()
            lists = [n for n in kept if n in schema.fields and schema.fields[n]._batches_as_list]
            plain = [n for n in lists if not holds_only_arrays(samples[0][n])]
            return collate_into(self._memory, samples, plain)
        batch: list[Any] = []
        for name, field in schema.fields.items():
            own = self._fields[name]
            if field._batches_as_list and all(value is not ABSENT for value in own.values):
                batch.append(own.by_sample())
            elif (whole := own.whole()) is not None:
                batch.append(whole)
            else:
                batch.append(stack(self._memory, repr(name), own.by_sample(), field._channels_last))
        return schema.pack(batch)

    def failures(self) -> dict[int, ShardError]:
        """Finish the samples, and tell by row which are bad."""
        failures = {}
        for rows in self._rows:
            rows.finish()
        samples = None
        for rows in self._rows:
            if rows.binding.transform is not None:
                samples = samples or self.unreplaced()
                self._transform(rows, samples)
            failures.update(rows.failures)
        return dict(sorted(failures.items()))

    def _transform(self, rows: JobRows, samples: list[Any]) -> None:
        assert rows.binding.transform is not None
        for i, row in enumerate(rows.rows):
            rows.check_cancelled()
            if row not in rows.failures:
                try:
                    self._transformed[row] = rows.binding.transform(samples[row])
                except Exception as error:
                    rows.fail(i, "the dataset's transform", error)

    def unreplaced(self) -> list[Any]:
        """The samples as they stand. After `failures`, the bad ones hold nothing of use."""
        pack = self._table.schema.pack
        samples = list(
            map(pack, zip(*map(FieldBatch.by_sample, self._fields.values()), strict=True))
        )
        for row, sample in self._transformed.items():
            samples[row] = sample
        return samples

    def _finish(self) -> None:
        for row, failure in self.failures().items():
            rows = next(rows for rows in self._rows if row in rows.failures)
            if not rows.binding.replaces_bad:
                raise self._to_raise(failure)
            self._replace(row, failure, rows)
            self.replaced.append(failure)

    def _to_raise(self, failure: ShardError) -> ShardError:
        """A copy, since tracebacks lead to this batch, which must not lead back to them."""
        raised = copy.copy(failure)
        raised.__cause__ = failure.__cause__
        for rows in self._rows:
            for kept in rows.failures.values():
                kept.__cause__ = None
        return raised

    def _replace(self, row: int, failure: ShardError, rows: JobRows) -> None:
        bad = 1
        for plan in stand_ins(self._table.selection, self.plan, row):
            rows.check_cancelled()
            if (other := Batch(self._of_any_shape, plan)).failures():
                bad += 1
                continue
            for name, mine in self._fields.items():
                mine.copy_first_of(other._fields[name], row)
            if other._transformed:
                self._transformed[row] = other._transformed[0]
            return
        cause = f"{failure.cause}. It cannot be replaced, because {bad} samples in a row are bad"
        raise ShardError(cause, failure.shard, failure.key)
