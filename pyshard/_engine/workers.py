"""Batches, made in worker processes."""

import _thread
import contextlib
import functools
import gc
import pickle
import threading
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from pyshard import _core
from pyshard._base.errors import CancelledError, describe
from pyshard._base.modes import plain_modes
from pyshard._engine.batch import Batch, BatchResult, Finish
from pyshard._engine.fetch import Fetched
from pyshard._engine.memory import Memory, PinnedMemory
from pyshard._engine.read_ahead import ReadAhead
from pyshard._order.plans import BatchPlan
from pyshard._table.table import Table


class Workers:
    """Takes the place of a Prefetcher. torch's DataLoader runs the processes and pins."""

    def __init__(
        self,
        table: Table,
        requests: ReadAhead,
        finish: Finish,
        workers: int,
        threads: int,
        depth: int,
        pin: bool,
    ) -> None:
        loader = DataLoader(
            _Worker(table, finish, threads),
            batch_size=None,
            sampler=requests,
            num_workers=workers,
            collate_fn=_unchanged,
            worker_init_fn=functools.partial(_start_worker, gc.isenabled()),
            pin_memory=pin,
            prefetch_factor=depth,
            generator=torch.Generator(),  # Or it would take a draw from the global one.
        )
        self._requests = requests
        self.upcoming: int | None = requests.steps.start
        with plain_modes(), _collector_paused():  # A forked worker keeps the modes of this thread.
            self._open: list[Iterator[_Reply]] = [iter(loader)]
        # The finaliser keeps the iterator out of any garbage cycle, in which its queues would be
        # closed before it has told its workers to stop.
        weakref.finalize(self, _let_go, self._open)

    def take(self) -> BatchResult:
        if not self._open:
            raise CancelledError("the loader was closed; call iter() again")
        # An interrupted DataLoader may have lost a request or an answer, and Ctrl-C ends workers.
        step, self.upcoming = self.upcoming, None
        assert step is not None
        with plain_modes():  # Tensors are rebuilt on this thread.
            reply = next(self._open[0])
        self._requests.observe(reply.result.timings)
        if reply.result.error is not None:
            reply.result.error.__cause__ = _WorkerTraceback(reply.trace)
        self.upcoming = step + self._requests.steps.step
        return reply.result

    def close(self) -> None:
        self._requests.close()
        self._open.clear()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A forked worker then starts with the collector off, until `_start_worker` has run."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _start_worker(collects: bool, worker_id: int) -> None:
    """Keep the collector away from the parent's garbage.

    Its finalisers may wait for threads that exist only in the parent, as PyAV's do.
    """
    gc.freeze()
    if collects:
        gc.enable()


def _let_go(held: list[Any]) -> None:
    """Stopping workers takes the locks of their queues.

    The collector may run on a queue's own thread, while that holds one.
    """
    if not held or threading.get_ident() == threading.main_thread().ident:
        held.clear()
    else:
        _thread.start_new_thread(held.clear, ())  # Thread.start() takes locks too.


class _WorkerTraceback(Exception):
    pass


@dataclass
class _Reply:
    """Errors travel as values, because the DataLoader would keep only their text."""

    result: BatchResult
    trace: str = ""

    def pin_memory(self) -> "_Reply":
        self.result.value = PinnedMemory().pin(self.result.value)
        return self


class _Worker(Dataset[_Reply]):
    def __init__(self, table: Table, finish: Finish, threads: int) -> None:
        self._table, self._finish, self._threads = table, finish, threads
        self._pool: _core.ThreadPool | None = None

    def __getitem__(self, request: tuple[BatchPlan, Fetched]) -> _Reply:
        if self._pool is None:
            self._pool = _core.ThreadPool(self._threads)
        plan = request[0]
        try:  # A worker that was not forked opens the index here, which can fail.
            batch = Batch(self._table, *request, Memory(), self._pool, self._threads)
        except Exception as error:
            result = BatchResult(plan, error=error)
        else:
            plan.seed_generators()
            result = batch.make(self._finish)
        if result.error is None:
            return _Reply(result)
        trace = "in a worker process\n" + "".join(traceback.format_exception(result.error))
        try:
            sendable = pickle.loads(pickle.dumps(result.error))
        except Exception:
            sendable = RuntimeError(describe(result.error))
        return _Reply(BatchResult(plan, error=sendable), trace)


def _unchanged(value: Any) -> Any:
    return value
