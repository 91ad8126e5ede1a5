"""Batches made ahead of their consumer, in order and in bounded number."""

import atexit
import contextlib
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from pyshard import _core
from pyshard._batch import Batch, Effort
from pyshard._contents import Contents
from pyshard._errors import CancelledError, ShardError
from pyshard._memory import Memory
from pyshard._read_ahead import ReadAhead


class Made(NamedTuple):
    """A finished batch, or the error that it ended in."""

    value: Any
    replaced: list[ShardError]
    error: BaseException | None = None
    effort: Effort = Effort()


Finish = Callable[[Batch], Any]


def make(batch: Batch, finish: Finish) -> Made:
    try:
        batch.wait()
        start = time.perf_counter()
        value = finish(batch)
        return Made(value, batch.replaced, effort=batch.effort(time.perf_counter() - start))
    except Exception as error:
        return Made(None, [], error)


class Prefetcher:
    """Keeps `depth` batches requested, beyond those that have been taken.

    Native threads decode them. `finish` is the Python that remains; with `in_background` it runs
    ahead too, on one thread, so that transforms see the batches in order.
    """

    def __init__(
        self,
        contents: Contents,
        requests: ReadAhead,
        memory: Memory,
        finish: Finish,
        *,
        threads: int,
        depth: int,
        in_background: bool,
    ) -> None:
        self._contents, self._requests, self._memory = contents, requests, memory
        self._finish, self._threads, self._depth = finish, threads, depth
        self._pid = os.getpid()
        self._consumer = threading.current_thread()
        self._pool = _core.ThreadPool(threads)
        self._pending: deque[tuple[Batch, Future[Made]]] = deque()
        self._closed = False
        self._tasks: queue.SimpleQueue[tuple[Batch, Future[Made]] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        _live[id(self)] = self
        if in_background:
            _stop_if_exiting()
            thread = threading.Thread(
                target=_serve, args=(self._tasks, finish), name="pyshard", daemon=True
            )
            thread.start()
            self._thread = _threads[id(thread)] = thread

    def take(self) -> Made:
        """The next batch. There must be one."""
        if os.getpid() != self._pid:
            raise RuntimeError("this iterator was started before a fork; call iter() again")
        self._consumer = threading.current_thread()
        pending = self._pending  # Another thread may close this at any point.
        self._request_more()
        self._check_open()
        batch, future = pending[0]
        made = make(batch, self._finish) if self._thread is None else future.result()
        self._check_open()
        pending.popleft()
        del batch, future
        self._requests.observe(made.effort)
        self._request_more()
        return made

    def close(self, patience_seconds: float = 1.0) -> None:
        """Stop. A Python step that is under way is waited for only briefly."""
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        for batch, _ in list(self._pending):
            batch.cancel()
        self._tasks.put(None)
        self._requests.close()
        self._pool.close()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(patience_seconds)
        self._pending = deque()

    def __del__(self) -> None:
        try:  # noqa: SIM105  At exit, contextlib may be gone already.
            self.close()
        except AttributeError:  # The constructor was interrupted.
            pass

    def _check_open(self) -> None:
        _stop_if_exiting()
        if self._closed:
            raise CancelledError("the loader was closed; call iter() again")

    def _request_more(self) -> None:
        while not self._closed and len(self._pending) < self._depth:
            try:
                if (picks := next(self._requests, None)) is None:
                    return
                batch = Batch(self._contents, picks, self._memory, self._pool, self._threads)
            except BaseException:
                self.close()  # Going on would leave a batch out.
                raise
            task: tuple[Batch, Future[Made]] = batch, Future()
            self._pending.append(task)
            if self._thread is not None:
                self._tasks.put(task)


def _serve(tasks: "queue.SimpleQueue[tuple[Batch, Future[Made]] | None]", finish: Finish) -> None:
    while task := tasks.get():
        try:
            task[1].set_result(make(task[0], finish))
        except BaseException as error:  # Such as SystemExit, from a transform.
            task[1].set_result(Made(None, [], error))
        del task


# A daemon thread that is inside torch while the interpreter finalises aborts the process. So at
# exit, our threads are stopped, and so are the user's daemon threads that are reading from us.
_live: "weakref.WeakValueDictionary[int, Prefetcher]" = weakref.WeakValueDictionary()
_threads: "weakref.WeakValueDictionary[int, threading.Thread]" = weakref.WeakValueDictionary()
_exiting = False


def _stop_if_exiting() -> None:
    if _exiting and threading.current_thread().daemon:
        raise SystemExit


@atexit.register
def _stop_all() -> None:
    global _exiting
    _exiting = True
    # Unlike iteration, valuerefs() is safe while other threads add more.
    for prefetcher in filter(None, (reference() for reference in _live.valuerefs())):
        was_open = not prefetcher._closed
        prefetcher.close()
        if was_open and prefetcher._consumer.daemon:
            with contextlib.suppress(RuntimeError, AssertionError):  # Not one of Python's threads.
                prefetcher._consumer.join(0.5)
    for thread in filter(None, (reference() for reference in _threads.valuerefs())):
        thread.join(10)
