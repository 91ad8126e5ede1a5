"""Batches made ahead of their consumer, in order and in bounded number."""

import atexit
import contextlib
import os
import queue
import sys
import threading
import traceback
import weakref
from collections import deque

import torch

from pyshard import _core
from pyshard._base.errors import CancelledError
from pyshard._base.modes import plain_modes
from pyshard._engine.batch import Batch, BatchResult, Finish
from pyshard._engine.delivery import current_gpu
from pyshard._engine.memory import Memory
from pyshard._engine.read_ahead import ReadAhead
from pyshard._table.table import Table


class _Task:
    """A batch, and what the background thread has made of it once it has released `busy`."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.result = BatchResult(batch.plan)
        self.busy = threading.Lock()  # A Future's locking is Python, which an interrupt can split.
        self.busy.acquire()
        # Each thread has its own current GPU, and a new thread's is the first.
        self.gpu = current_gpu()


class Prefetcher:
    """Keeps `depth` batches requested, beyond those that have been taken.

    Native threads decode them. `finish` is the Python that remains; with `in_background` it runs
    ahead too, on one thread, so that transforms see the batches in order.
    """

    def __init__(
        self,
        table: Table,
        requests: ReadAhead,
        finish: Finish,
        memory: Memory,
        threads: int,
        depth: int,
        in_background: bool,
    ) -> None:
        self._table, self._requests, self._memory = table, requests, memory
        self._finish, self._threads, self._depth = finish, threads, depth
        self.upcoming: int | None = requests.steps.start
        self._pid = os.getpid()
        self._consumer = threading.current_thread()
        self._pool = _core.ThreadPool(threads)
        self._pending: deque[_Task] = deque()
        self._closed = False
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        _live[id(self)] = self
        if in_background:
            stop_if_exiting()
            thread = threading.Thread(
                target=_serve, args=(self._tasks, finish), name="pyshard", daemon=True
            )
            thread.start()
            self._thread = _threads[id(thread)] = thread

    def take(self) -> BatchResult:
        """The next batch. There must be one."""
        if os.getpid() != self._pid:
            raise RuntimeError("this iterator was started before a fork; call iter() again")
        self._consumer = threading.current_thread()
        step, self.upcoming = self.upcoming, None
        assert step is not None
        pending = self._pending  # Another thread may close this at any point.
        with plain_modes():
            self._request_more()
            self._check_open()
            task = pending[0]
            self.upcoming = step  # Only the waiting can be interrupted, and taken up again.
            self._wait_for(task)
            self.upcoming = None
            result = task.batch.make(self._finish) if self._thread is None else task.result
            self._check_open()
            pending.popleft()
            del task
            self._requests.observe(result.timings)
            self._request_more()
        self.upcoming = step + self._requests.steps.step
        return result

    def close(self) -> None:
        """Stop. A Python step that is under way is waited for only briefly."""
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        for task in list(self._pending):
            task.batch.cancel()
        self._tasks.put(None)
        self._requests.close()
        self._pool.close()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(1)
        self._pending = deque()

    def __del__(self) -> None:
        try:  # noqa: SIM105  At exit, contextlib may be gone already.
            self.close()
        except AttributeError:  # The constructor was interrupted.
            pass

    def _check_open(self) -> None:
        stop_if_exiting()
        if self._closed:
            raise CancelledError("the loader was closed; call iter() again")

    def _wait_for(self, task: _Task) -> None:
        if self._thread is None:
            task.batch.wait()
            return
        with task.busy:
            pass

    def _request_more(self) -> None:
        while not self._closed and len(self._pending) < self._depth:
            try:
                if (request := next(self._requests, None)) is None:
                    return
                task = _Task(Batch(self._table, *request, self._memory, self._pool, self._threads))
            except BaseException:
                self.close()
                raise
            self._pending.append(task)
            if self._thread is not None:
                self._tasks.put(task)


def _serve(tasks: "queue.SimpleQueue[_Task | None]", finish: Finish) -> None:
    while task := tasks.get():
        try:
            if task.gpu is not None:
                torch.cuda.set_device(task.gpu)
            task.result = task.batch.make(finish)
        except BaseException as error:  # Such as SystemExit, from a transform.
            task.result = BatchResult(task.batch.plan, error=error)
        task.busy.release()
        del task


# A daemon thread that is inside torch while the interpreter finalises aborts the process. So at
# exit, our threads are stopped, and so are the user's daemon threads that are reading from us.
_live: "weakref.WeakValueDictionary[int, Prefetcher]" = weakref.WeakValueDictionary()
_threads: "weakref.WeakValueDictionary[int, threading.Thread]" = weakref.WeakValueDictionary()
_exiting = False
_ITERATING_MODULES = "pyshard._loading.", "pyshard._order."


def stop_if_exiting() -> None:
    if _exiting and threading.current_thread().daemon:
        raise SystemExit


def _daemons_within_pyshard() -> list[threading.Thread]:
    frames = sys._current_frames()
    return [
        thread
        for thread in threading.enumerate()
        if thread.daemon and not thread.name.startswith("pyshard") and thread.ident in frames
        if any(
            frame.f_globals.get("__name__", "").startswith(_ITERATING_MODULES)
            for frame, _ in traceback.walk_stack(frames[thread.ident])
        )
    ]


@atexit.register
def _stop_all() -> None:
    global _exiting
    _exiting = True
    readers = _daemons_within_pyshard()
    # Unlike iteration, valuerefs() is safe while other threads add more.
    for prefetcher in filter(None, (reference() for reference in _live.valuerefs())):
        was_open = not prefetcher._closed
        prefetcher.close()
        if was_open and prefetcher._consumer.daemon:
            with contextlib.suppress(RuntimeError, AssertionError):  # Not one of Python's threads.
                prefetcher._consumer.join(0.5)
    for thread in readers:  # They may not have a prefetcher yet.
        with contextlib.suppress(RuntimeError, AssertionError):
            thread.join(2)
    for thread in filter(None, (reference() for reference in _threads.valuerefs())):
        thread.join(10)
