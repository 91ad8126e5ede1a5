"""Runs the C++ jobs that read and decode samples, and passes their results to the fields.

This module does not import torch, so that the command-line tools can read samples without it.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.errors import (
    CancelledError,
    DataError,
    NeedsPillowError,
    OutOfMemoryError,
    ReadError,
    ShardError,
    TransformError,
    describe,
)
from pyshard._base.formats import to_bytes
from pyshard._base.launch import default_threads
from pyshard._engine.fetch import Fetch, PackedFetch, Readable, on_demand
from pyshard._engine.member_file import MemberFile
from pyshard._index.shard_index import ShardIndex

if TYPE_CHECKING:
    import torch

    from pyshard._engine.memory import FieldBatch
    from pyshard._order.plans import BatchPlan
    from pyshard._table.binding import Binding

# `read_members` reads this much in each job. Local chunks stay in the CPU's cache.
_CHUNK_BYTES = 4_000_000
_REMOTE_CHUNK_BYTES = 32_000_000
_MAX_CHUNK_SAMPLES = 1024

Member = bytes | _core.Failure | None  # None stands for a missing member.


class ReadJob:
    """A C++ job that reads and decodes some samples from one set of shards.

    The sample number -1 stands for a sample that is not in these shards, and so has no files.
    """

    def __init__(
        self,
        reading: Readable,
        samples: Ints,
        seeds: NDArray[np.uint64],
        rows: Ints,
        slots: tuple[tuple[NDArray[np.uint8], ...], ...],
        fetched: list[Fetch] | PackedFetch | None = None,
        sparing: bool = False,
    ) -> None:
        self.index, self.samples = reading.index, samples
        if isinstance(fetched, PackedFetch):
            fetched = [fetched.unpack(reading, samples[samples >= 0])]
        elif not fetched and reading.index.is_remote:
            fetched = [on_demand(reading, samples[samples >= 0], sparing)]
        self._fetches = fetched or []
        natives = [fetch.native for fetch in self._fetches]
        self.native = _core.BatchJob(reading.spec, samples, seeds, rows, slots, natives)

    def start(self, pool: _core.ThreadPool | None) -> None:
        """Submit the job to `pool`. Without a pool, run it now on this thread."""
        if pool is not None:
            pool.submit(self.native)
            return
        for fetch in self._fetches:  # Python can handle signals while it waits for these.
            fetch.wait()
        self.native.work()

    def wait(self) -> None:
        while not self.native.has_ended(100):  # Python handles signals in between.
            pass

    def check(self) -> None:
        """Wait for the job, and raise its error if a shard could not be read."""
        self.wait()
        self.native.wait(0)
        if (sample := self.native.sample_with_bad_seek_table()) >= 0:
            self.index.warn_of_seek_table(sample)


class BatchPart:
    """The samples of a batch that come from one of the datasets in a sum or a mix.

    `rows` are their positions in the batch.
    """

    def __init__(
        self,
        binding: Binding,
        samples: Ints,
        rows: Ints,
        plan: BatchPlan,
        batches: Mapping[Any, FieldBatch],
        fetched: Mapping[int, list[Fetch] | PackedFetch],
        pool: _core.ThreadPool | None,
        threads: int,
    ) -> None:
        self.binding, self.samples, self.pool, self.threads = binding, samples, pool, threads
        self.indices, self.seeds = plan.indices[rows], plan.seeds[rows]
        self.valid = plan.valid[rows]
        self.rows: list[int] = rows.tolist()
        self.failures: dict[int, ShardError] = {}  # The first error in each row of the batch.
        self.native_seconds = 0.0  # The time that `finish` spent on native jobs, or waiting.
        self.is_cancelled = False
        self._batches, self._readers = batches, binding.readers
        self._geometry: dict[Any, list[list[_core.Geometry]]] = {}
        slots = tuple(batch.slot_bytes for batch in batches.values())
        self.jobs: list[ReadJob] = []  # The first one reads the binding's own shards.
        self._job_of: dict[Any, ReadJob] = {}
        for n, reading in enumerate(binding.readings):
            numbers, sparing = reading.samples_for(samples), plan.spares is not None
            job = ReadJob(reading, numbers, self.seeds, rows, slots, fetched.get(n), sparing)
            self.jobs.append(job)
            self._job_of.update(dict.fromkeys(reading.names, job))
        self._field_numbers = {name: number for number, name in enumerate(batches)}

    def cancel(self) -> None:
        self.is_cancelled = True
        for job in self.jobs:
            job.native.cancel()

    def check_cancelled(self) -> None:
        if self.is_cancelled:
            raise CancelledError

    def finish(self) -> None:
        """Wait for the C++ decoding, run each field's Python code, and store the values."""
        for job in self.jobs:
            job.check()
        for name, reader in self._readers.items():
            batch = self._batches[name]
            samples = _FieldSamples(self, self._job_of[name], self._results(name), batch)
            values = reader.finish(samples)
            try:
                batch.put(self.rows, values)
            except DataError as error:
                raise ValueError(
                    f"field {name!r}, {self.binding.schema.fields[name]!r}: {error}. Make it "
                    "return one value for each sample, even for a sample that failed to decode"
                ) from None
            samples.wait_for_jobs(0)

    def geometry(self, name: Any) -> list[list[_core.Geometry]]:
        if name not in self._geometry:
            self._geometry[name] = self._results(name).geometry()
        return self._geometry[name]

    def fail(self, row: int, where: str, error: Exception, job: ReadJob | None = None) -> None:
        """Record that a sample failed to load, as an error that names its shard and its key."""
        self.check_cancelled()
        job = job if job is not None and job.samples[row] >= 0 else self.jobs[0]
        sample = int(job.samples[row])
        if isinstance(error, MemoryError):  # The sample itself may be good.
            cause = f"{where}: out of memory; give the process more memory, or lower num_threads"
            raise job.index.error(sample, cause, OutOfMemoryError) from error
        if isinstance(error, ReadError):
            raise error
        if self.rows[row] not in self.failures:
            failure = job.index.error(sample, f"{where}: {describe(error)}")
            # A traceback refers to this object, and that cycle would keep the buffers from reuse.
            if not self.binding.replaces_bad:
                failure.__cause__ = error.__cause__ if isinstance(error, DataError) else error
            self.failures[self.rows[row]] = failure

    def _results(self, name: Any) -> _core.FieldResults:
        return _core.FieldResults(self._job_of[name].native, self._field_numbers[name])


class _FieldSamples:
    """What a field needs to finish one batch in Python: the C++ results, and output memory.

    The `Samples` protocol documents the methods.
    """

    def __init__(
        self, part: BatchPart, job: ReadJob, results: _core.FieldResults, batch: FieldBatch
    ) -> None:
        self.numbers, self.indices, self.results = part.samples, part.indices, results
        self.seeds, self.valid, self.pool = part.seeds, part.valid, part.pool
        self._part, self._job, self._batch = part, job, batch
        self._submitted: deque[tuple[int, str, _core.Job, Callable[[], _core.Job]]] = deque()

    def for_each(
        self,
        work: Callable[[int], None],
        where: Callable[[int], str],
        rows: Iterable[int] | None = None,
        *,
        parallel: bool = False,
    ) -> None:
        part = self._part

        def run(rows: Iterable[int]) -> None:
            for row in rows:
                if part.is_cancelled:
                    raise CancelledError
                try:
                    work(row)
                except (TransformError, ReadError):
                    raise
                except Exception as error:
                    part.fail(row, where(row), error, self._job)

        rows = range(len(part.rows)) if rows is None else list(rows)
        start = time.perf_counter()
        if parallel and len(rows) > 1 and part.threads > 1:
            with ThreadPoolExecutor(part.threads) as pool:
                list(pool.map(run, ([row] for row in rows)))
        else:
            run(rows)
        if parallel and part._readers[self._batch.name].work.is_streamed:
            part.native_seconds += time.perf_counter() - start  # Workers would not speed it up.

    def open(self, row: int, extensions: Sequence[str]) -> MemberFile | None:
        index, sample = self._job.index, int(self._job.samples[row])
        sources = list(map(to_bytes, extensions))
        member = None if sample < 0 else _core.find_member(index.native, sample, sources)
        return None if member is None else MemberFile(index, member, extensions[member.source])

    def read_again(self, rows: list[int], extensions: Sequence[str]) -> list[Any]:
        if not rows:
            return []
        index, field = self._job.index, _core.FieldSpec(list(map(to_bytes, extensions)))
        members = _Members(index, _core.ReadSpec(index.native, [field]))
        samples, seeds = self._job.samples[rows], self.seeds[rows]
        job = ReadJob(members, samples, seeds, np.arange(len(rows)), ((),), sparing=True)
        job.start(None)
        job.check()
        return _core.FieldResults(job.native, 0).take()

    def geometry(self, name: Any) -> list[list[_core.Geometry]]:
        return self._part.geometry(name)

    def slots(self, row: int) -> tuple[NDArray[np.uint8], ...]:
        return tuple(view[self._part.rows[row]] for view in self._batch.slot_bytes)

    def allocate(
        self, row: int, key: Hashable | None, shape: Sequence[int], dtype: torch.dtype
    ) -> tuple[torch.Tensor, NDArray[np.uint8]]:
        channels_last = self._part._readers[self._batch.name].channels_last
        return self._batch.allocate(self._part.rows[row], key, shape, dtype, channels_last)

    def submit(self, row: int, where: str, job: _core.Job, retry: Callable[[], _core.Job]) -> None:
        part = self._part
        part.check_cancelled()
        self._submitted.append((row, where, job, retry))
        if part.pool is not None:
            part.pool.submit(job, first=True)
        self.wait_for_jobs(0 if part.pool is None else 2 * part.threads)

    def wait_for_jobs(self, max_left: int) -> None:
        """Wait until at most `max_left` of the field's C++ jobs remain, and help to run them."""
        start = time.perf_counter()
        while len(self._submitted) > max_left:
            row, where, job, retry = self._submitted.popleft()
            try:
                try:
                    _complete(job)
                except NeedsPillowError:
                    _complete(retry())
            except Exception as error:
                self._part.fail(row, where, error, self._job)
        self._part.native_seconds += time.perf_counter() - start


def _complete(job: _core.Job) -> None:
    if not job.has_ended(0):
        job.work()
    while not job.wait(100):
        pass


@dataclass
class _Members:
    index: ShardIndex
    spec: _core.ReadSpec


def read_members(
    index: ShardIndex, samples: Ints, extensions: Sequence[str], threads: int | None
) -> Iterator[tuple[Member, ...]]:
    """For each sample, yield the undecoded bytes of its file with each of the `extensions`."""
    fields = [_core.FieldSpec([to_bytes(extension)]) for extension in extensions]
    for results in _read_chunks(index, samples, fields, threads):
        columns: list[Any] = [column.take() for column in results]
        yield from zip(*columns, strict=True)


def read_all_members(
    index: ShardIndex, samples: Ints, threads: int | None
) -> Iterator[list[tuple[str, Member]]]:
    """For each sample, yield the extension and the bytes of each file, sorted by extension."""
    extensions = sorted(index.native.field_counts())
    field = _core.FieldSpec(list(map(to_bytes, extensions)), None, None, True)
    for (results,) in _read_chunks(index, samples, [field], threads):
        names, counts = [extensions[n] for n in results.sources()], results.member_counts()
        contents: list[Any] = results.take()
        members = zip(names, contents, strict=True)
        yield from (list(itertools.islice(members, count)) for count in counts)


def _read_chunks(
    index: ShardIndex, samples: Ints, fields: list[_core.FieldSpec], threads: int | None
) -> Iterator[list[_core.FieldResults]]:
    members = _Members(index, _core.ReadSpec(index.native, fields))
    bytes_per_sample = int(index.native.sizes().sum()) // max(index.size, 1) + 1
    chunk_bytes = _REMOTE_CHUNK_BYTES if index.is_remote else _CHUNK_BYTES
    step = min(chunk_bytes // bytes_per_sample + 1, _MAX_CHUNK_SAMPLES)
    pool = _core.ThreadPool(threads or default_threads())

    def start(first: int) -> ReadJob:
        chunk = samples[first : first + step]
        seeds, rows = np.zeros(len(chunk), np.uint64), np.arange(len(chunk))
        (job := ReadJob(members, chunk, seeds, rows, ((),) * len(fields))).start(pool)
        return job

    try:
        jobs = map(start, range(0, len(samples), step))
        for job, _ in itertools.pairwise(itertools.chain(jobs, [None])):  # One job runs ahead.
            assert job is not None
            job.check()
            yield [_core.FieldResults(job.native, n) for n in range(len(fields))]
    finally:
        pool.close()
