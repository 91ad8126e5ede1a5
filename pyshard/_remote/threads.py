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

_IDLE_SECONDS = 2.0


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
                threading.Thread(target=self._serve, name="pyshard-fetch", daemon=True).start()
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


_busy: set[threading.Thread] = set()
_stops: "weakref.WeakValueDictionary[int, threading.Event]" = weakref.WeakValueDictionary()


def new_stop() -> threading.Event:
    """An event that cancels calls. It is set at exit, so that they end commands and tidy up."""
    stop = threading.Event()
    _stops[id(stop)] = stop
    return stop


@atexit.register
def _stop_all() -> None:
    for stop in filter(None, (reference() for reference in _stops.valuerefs())):
        stop.set()
    deadline = time.monotonic() + 1
    while any(thread.is_alive() for thread in _busy.copy()) and time.monotonic() < deadline:
        time.sleep(0.01)
