"""Threads that wait for servers. Unlike ThreadPoolExecutor's, they don't hold up an exit."""

import atexit
import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

THREAD_NAME = "pyshard-fetch"
_IDLE_SECONDS = 2.0
_POLL_SECONDS = 0.05


class Threads:
    """Up to `most`, which start as calls come, take those in order, and end when idle."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()  # Guards the counts.
        self._threads = 0
        self._unfinished = 0

    def submit(self, function: Callable[..., T], *arguments: Any) -> "Future[T]":
        future: Future[T] = Future()
        with self._lock:
            self._unfinished += 1
            self._calls.put((functools.partial(function, *arguments), future))
            if self._threads < min(self._unfinished, self._most):
                threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True).start()
                self._threads += 1
        return future

    def _serve(self) -> None:
        while True:
            try:
                call, future = self._calls.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._calls.empty():
                        self._threads -= 1
                        return
                continue
            _busy.add(threading.current_thread())
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
            del call, future
            _busy.discard(threading.current_thread())
            with self._lock:
                self._unfinished -= 1


class Stop:
    """Cancels the calls that were given it. It is set at exit, so that they tidy up.

    Finalisers set it, on whichever thread the collector runs. So, unlike an Event, it has no lock.
    """

    def __init__(self) -> None:
        self._is_set = False
        _stops[id(self)] = self

    def set(self) -> None:
        self._is_set = True

    def is_set(self) -> bool:
        return self._is_set

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._is_set and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))
        return self._is_set


_busy: set[threading.Thread] = set()
_stops: "weakref.WeakValueDictionary[int, Stop]" = weakref.WeakValueDictionary()


@atexit.register
def _stop_all() -> None:
    for stop in filter(None, (reference() for reference in _stops.valuerefs())):
        stop.set()
    deadline = time.monotonic() + 1
    while any(thread.is_alive() for thread in _busy.copy()) and time.monotonic() < deadline:
        time.sleep(0.01)
