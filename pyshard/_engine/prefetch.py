"""Prepares a bounded number of batches ahead of the consumer, on threads or in worker processes."""

import _thread
import atexit
import contextlib
import functools
import gc
import operator
import os
import pickle
import queue
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, Dataset

from pyshard import _core
from pyshard._base.errors import CancelledError, describe
from pyshard._engine.batch import Batch, BatchResult, Finish, Timings
from pyshard._engine.fetch import Fetched, PackedFetch
from pyshard._engine.memory import Memory, PinnedMemory, current_gpu, gpu_in_use
from pyshard._engine.read_ahead import BatchRequest, ReadAhead
from pyshard._order import callers
from pyshard._order.blocks import Blocks
from pyshard._order.plans import BatchPlan, Plans
from pyshard._table.table import Table

CLOSED_MESSAGE = "the loader was closed. Call iter() on it again to get more batches."
_SAMPLES_PER_STORAGE_CHECK = 64
_FINISH_THREAD_NAME = "pyshard"


class Producer(Protocol):
    """Loads a sequence of batches ahead of the training loop, and returns them in order."""

    def wait(self) -> None:
        """Wait for the next batch without taking it. Unlike `take`, this is safe to interrupt."""

    def take(self) -> BatchResult:
        """Return the next batch, which must exist. If this raises, do not use this object again."""

    def close(self) -> None:
        """Stop all work on batches. Any thread may call this method."""


class Requests(Iterator[BatchRequest]):
    """Yields which samples each batch holds, and prefetches their bytes if the storage is slow.

    Bytes are always prefetched for remote shards and for ``shuffle=Blocks()``. Otherwise the
    decoding threads read their own samples, which is cheapest from the page cache, until `observe`
    finds that reads are slow.
    """

    def __init__(self, table: Table, plans: Plans) -> None:
        self._table, self._plans, self._steps = table, plans, plans.steps
        needs_read_ahead = table.is_remote or isinstance(plans.shuffle, Blocks)
        self._read_ahead = ReadAhead(table, plans) if needs_read_ahead else None
        self._recent = Timings()  # The sums since the storage was last checked.

    def __next__(self) -> BatchRequest:
        if self._read_ahead is not None:
            return next(self._read_ahead)
        if not self._steps:
            raise StopIteration
        step, self._steps = self._steps[0], self._steps[1:]
        return BatchRequest(self._plans.at(step), {})

    def observe(self, timings: Timings) -> None:
        """Record the timings of a batch, and start reading ahead if recent reads were slow."""
        if self._read_ahead is not None:
            return
        self._recent = total = Timings(*map(operator.add, self._recent, timings))
        if total.samples < _SAMPLES_PER_STORAGE_CHECK:
            return
        self._recent = Timings()
        # Both conditions are needed, because even on fast storage a busy machine makes a few reads
        # slow, and small samples make many reads count as slow.
        if total.slow_reads > total.samples / 16 and total.reading_seconds > total.seconds / 3:
            self._read_ahead = ReadAhead(self._table, self._plans.over(self._steps))

    def close(self) -> None:
        if self._read_ahead is not None:
            self._read_ahead.close()


class _Task:
    """A batch being prefetched. A background thread sets `result`, then unlocks `busy`."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.result = BatchResult(batch.plan)
        # A Future is not safe here: its locking is Python code, which Ctrl-C can interrupt halfway.
        self.busy = threading.Lock()
        self.busy.acquire()
        # Each thread has its own current GPU, and a new thread starts on GPU 0.
        self.gpu = current_gpu()


class ThreadProducer:
    """Prefetches `depth` batches on C++ decoding threads in this process.

    `finish` is the Python work that follows the decoding of a batch. With `in_background` it also
    runs ahead of the consumer, on a single thread, so that transforms see the batches in order.
    """

    def __init__(
        self,
        table: Table,
        plans: Plans,
        finish: Finish,
        *,
        threads: int,
        depth: int,
        memory: Memory,
        in_background: bool,
    ) -> None:
        self._table, self._requests, self._memory = table, Requests(table, plans), memory
        self._finish, self._threads, self._depth = finish, threads, depth
        self._pid = os.getpid()
        self.consumer = threading.current_thread()
        self.is_closed = False
        self._pool = _core.ThreadPool(threads)
        self._pending: deque[_Task] = deque()
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._finish_thread: threading.Thread | None = None
        _thread_producers[id(self)] = self
        if in_background:
            stop_if_exiting()
            thread = threading.Thread(
                target=_run_tasks, args=(self._tasks, finish), name=_FINISH_THREAD_NAME, daemon=True
            )
            thread.start()
            self._finish_thread = thread
        self._start_batches()

    def wait(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError(
                "this iterator was started before the process forked, so the child process cannot "
                "use it. Call iter() on the loader again in the child."
            )
        self.consumer = threading.current_thread()
        pending = self._pending  # Another thread may call close(), which replaces the attribute.
        self._check_open()
        if self._finish_thread is None:
            pending[0].batch.wait()
        else:
            with pending[0].busy:
                pass

    def take(self) -> BatchResult:
        pending = self._pending
        self.wait()
        task = pending[0]
        result = task.batch.make(self._finish) if self._finish_thread is None else task.result
        self._check_open()
        pending.popleft()
        del task  # Free its buffers before the next batch allocates new ones.
        self._requests.observe(result.timings)
        self._start_batches()
        return result

    def close(self) -> None:
        """Cancel all prefetched batches. Wait at most a second for a running Python transform."""
        if self.is_closed or os.getpid() != self._pid:
            return
        self.is_closed = True
        for task in list(self._pending):
            task.batch.cancel()
        self._tasks.put(None)
        self._requests.close()
        self._pool.close()
        thread = self._finish_thread
        if thread is not None and thread is not threading.current_thread():
            thread.join(1)
        self._pending = deque()

    def __del__(self) -> None:
        try:  # noqa: SIM105  At interpreter exit, contextlib may already be gone.
            self.close()
        except AttributeError:  # The constructor was interrupted.
            pass

    def _check_open(self) -> None:
        stop_if_exiting()
        if self.is_closed:
            raise CancelledError(CLOSED_MESSAGE)

    def _start_batches(self) -> None:
        while not self.is_closed and len(self._pending) < self._depth:
            try:
                if (request := next(self._requests, None)) is None:
                    return
                task = _Task(Batch(self._table, *request, self._memory, self._pool, self._threads))
            except BaseException:
                self.close()
                raise
            self._pending.append(task)
            if self._finish_thread is not None:
                self._tasks.put(task)


def _run_tasks(tasks: "queue.SimpleQueue[_Task | None]", finish: Finish) -> None:
    while task := tasks.get():
        try:
            if task.gpu not in (None, current_gpu()):  # Selecting a GPU creates a context on it.
                torch.cuda.set_device(task.gpu)
            task.result = task.batch.make(finish)
        except BaseException as error:  # A transform may raise SystemExit, for example.
            task.result = BatchResult(task.batch.plan, error=error)
        task.busy.release()
        del task


class WorkerProducer:
    """Keeps `depth` batches in progress in each of several worker processes.

    torch's DataLoader manages the processes, and pins the batches that they return. Remote samples
    are downloaded in this process, and sent to the worker that decodes them.
    """

    def __init__(
        self,
        table: Table,
        plans: Plans,
        finish: Finish,
        *,
        threads: int,
        depth: int,
        workers: int,
        pin: bool,
    ) -> None:
        self._requests = Requests(table, plans)
        table.readers()  # After an edit this opens new caches, which must outlive the workers.
        loader = DataLoader(
            _WorkerDataset(table, finish, threads),
            batch_size=None,
            sampler=map(functools.partial(_pack_request, table), self._requests),
            num_workers=workers,
            collate_fn=_identity,
            pin_memory=pin,
            prefetch_factor=depth,
            generator=torch.Generator(),  # Otherwise it would advance the global generator.
        )
        # torch's pinning thread selects the GPU that is current here.
        with torch.cuda.device(gpu_in_use()) if pin else contextlib.nullcontext():
            self._iterator: list[Iterator[_Reply]] = [iter(loader)]  # It is empty once closed.
        # The finaliser's reference keeps the iterator out of any garbage cycle. In a cycle, its
        # queues could be closed before it had told the workers to stop.
        weakref.finalize(self, _stop_workers, self._iterator)

    def wait(self) -> None:
        """Return at once, because waiting for a DataLoader cannot safely be interrupted.

        An interrupt may lose a request or a reply, and Ctrl-C also ends the worker processes.
        """

    def take(self) -> BatchResult:
        if not self._iterator:
            raise CancelledError(CLOSED_MESSAGE)
        reply = next(self._iterator[0])
        self._requests.observe(reply.result.timings)
        if reply.result.error is not None:
            reply.result.error.__cause__ = _WorkerTraceback(reply.trace)
        return reply.result

    def close(self) -> None:
        self._requests.close()
        self._iterator.clear()


def _pack_request(table: Table, request: BatchRequest) -> tuple[BatchPlan, Fetched]:
    """Copy a batch's downloaded bytes to send to a worker. Workers read local files directly."""
    return request.plan, {
        key: PackedFetch.pack(reading, samples, request.fetches[key])
        for key, reading, samples, _ in table.locate_reads(request.plan.indices)
        if reading.index.is_remote
    }


def _identity(value: Any) -> Any:
    return value


class _WorkerFork(threading.local):
    """Keeps the garbage collector of any DataLoader's worker away from the objects it inherits.

    Their finalisers may wait for threads that exist only in the parent process, as PyAV's do.
    """

    is_worker = collects = False

    def before(self) -> None:
        self.is_worker, self.collects = callers.data_loader() is not None, gc.isenabled()
        if self.is_worker:
            gc.disable()

    def after(self, *, in_child: bool) -> None:
        if self.is_worker and in_child:
            gc.freeze()
        if self.is_worker and self.collects:
            gc.enable()


_worker_fork = _WorkerFork()
os.register_at_fork(
    before=_worker_fork.before,
    after_in_parent=functools.partial(_worker_fork.after, in_child=False),
    after_in_child=functools.partial(_worker_fork.after, in_child=True),
)


def _stop_workers(iterator: list[Any]) -> None:
    """Release a DataLoader iterator, which stops its worker processes, without risking a deadlock.

    Stopping takes the locks of the workers' queues. The garbage collector may call this function on
    a queue's own thread, while that thread holds such a lock. A new thread then does the stopping.
    """
    if not iterator or threading.get_ident() == threading.main_thread().ident:
        iterator.clear()
    else:
        _thread.start_new_thread(iterator.clear, ())  # Thread.start() would take locks too.


class _WorkerTraceback(Exception):
    pass


@dataclass
class _Reply:
    """A batch or an exception that a worker process sends back.

    The exception is returned, because a DataLoader passes on only the text of one that is raised.
    """

    result: BatchResult
    trace: str = ""

    def pin_memory(self) -> "_Reply":
        self.result.value = PinnedMemory().pin(self.result.value)
        return self


class _WorkerDataset(Dataset[_Reply]):
    """Runs in each worker process, and builds one whole batch for each request."""

    def __init__(self, table: Table, finish: Finish, threads: int) -> None:
        self._table, self._finish, self._threads = table, finish, threads
        self._pool: _core.ThreadPool | None = None

    def __getitem__(self, request: tuple[BatchPlan, Fetched]) -> _Reply:
        if self._pool is None:
            self._pool = _core.ThreadPool(self._threads)
        plan, fetched = request
        try:  # A worker that was not forked opens the index here, which can fail.
            batch = Batch(self._table, plan, fetched, Memory(), self._pool, self._threads)
        except Exception as error:
            result = BatchResult(plan, error=error)
        else:
            plan.seed_generators()
            result = batch.make(self._finish)
            result.timings = result.timings._replace(gil_seconds=0)
        if result.error is None:
            return _Reply(result)
        trace = "raised in a worker process\n" + "".join(traceback.format_exception(result.error))
        try:
            picklable = pickle.loads(pickle.dumps(result.error))
        except Exception:
            picklable = RuntimeError(describe(result.error))
        return _Reply(BatchResult(plan, error=picklable), trace)


# Note [Interpreter exit]
#
# The process aborts if a daemon thread is inside torch while the interpreter finalises. So at exit,
# pyshard stops its own threads, and the user's daemon threads that are iterating over a loader.
_thread_producers: weakref.WeakValueDictionary[int, ThreadProducer] = weakref.WeakValueDictionary()
_is_exiting = False
_ITERATOR_MODULES = "pyshard._loading.", "pyshard._order."


def stop_if_exiting() -> None:
    """End the calling thread if it is a daemon and the interpreter is shutting down."""
    if _is_exiting and threading.current_thread().daemon:
        raise SystemExit


def _iterating_daemons() -> list[threading.Thread]:
    """Return the user's daemon threads that are currently inside one of pyshard's iterators."""
    frames = sys._current_frames()
    return [
        thread
        for thread in threading.enumerate()
        if thread.daemon and not thread.name.startswith("pyshard") and thread.ident in frames
        if any(
            frame.f_globals.get("__name__", "").startswith(_ITERATOR_MODULES)
            for frame, _ in traceback.walk_stack(frames[thread.ident])
        )
    ]


def _join(thread: threading.Thread, seconds: float) -> None:
    # A thread cannot be joined if Python did not create it, or if it has not started yet.
    with contextlib.suppress(RuntimeError, AssertionError):
        thread.join(seconds)


@atexit.register
def _stop_threads() -> None:
    global _is_exiting
    _is_exiting = True
    daemons = _iterating_daemons()
    # Unlike iteration, valuerefs() is safe while other threads add entries.
    for producer in filter(None, (reference() for reference in _thread_producers.valuerefs())):
        was_open = not producer.is_closed
        producer.close()
        if was_open and producer.consumer.daemon:
            _join(producer.consumer, 0.5)
    for thread in daemons:  # These threads may not have created their producer yet.
        _join(thread, 2)
    for thread in threading.enumerate():
        if thread.name == _FINISH_THREAD_NAME:
            _join(thread, 10)
