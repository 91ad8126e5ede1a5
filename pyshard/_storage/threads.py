"""The thread pool that runs downloads and builds cache entries."""

import functools
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from pyshard._base.errors import with_callers_location

T = TypeVar("T")

THREAD_NAME = "pyshard-fetch"

_busy_threads: set[threading.Thread] = set()


class Threads:
    """A pool whose threads start on demand, and end after `idle_seconds` without a call.

    Calls start in the order of submission. Unlike ThreadPoolExecutor, the pool does not delay an
    exit, and still accepts calls after the main thread has ended.
    """

    def __init__(self, max_threads: int, idle_seconds: float = 2.0) -> None:
        self._max_threads, self._idle_seconds = max_threads, idle_seconds
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # This guards the two counts.
        self._threads = 0
        self._unfinished = 0

    def submit(self, function: Callable[..., T], *arguments: Any) -> "Future[T]":
        future: Future[T] = Future()
        call = with_callers_location(functools.partial(function, *arguments))
        with self._lock:
            self._unfinished += 1
            self._calls.put((call, future))
            if self._threads < min(self._unfinished, self._max_threads):
                threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True).start()
                self._threads += 1
        return future

    def _serve(self) -> None:
        while True:
            try:
                call, future = self._calls.get(timeout=self._idle_seconds)
            except queue.Empty:
                with self._lock:
                    if self._calls.empty():
                        self._threads -= 1
                        return
                continue
            _busy_threads.add(threading.current_thread())
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            del call, future
            _busy_threads.discard(threading.current_thread())
            with self._lock:
                self._unfinished -= 1


def wait_for_running_calls(seconds: float) -> None:
    """Wait until no thread of any pool is running a call, or until the time is up."""
    deadline = time.monotonic() + seconds
    while any(thread.is_alive() for thread in _busy_threads.copy()) and time.monotonic() < deadline:
        time.sleep(0.01)
