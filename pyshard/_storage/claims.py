"""Dividing work among the processes, on any nodes, that share a cache."""

import contextlib
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from pyshard._storage.cache import remove

T = TypeVar("T")


class Claims:
    """Marker files that say "somebody is working on this".

    They only save work: two processes that both hold a claim write the same result. A marker has
    expired when its owner is gone, or has not touched it for a while by the observer's own clock.
    """

    EXPIRY_SECONDS = 10.0

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "claims"
        self._held: set[str] = set()
        self._seen: dict[str, tuple[int, float]] = {}
        self._touched = time.monotonic()
        self._host = socket.gethostname()

    def fresh(self) -> "Claims":
        """Another holder, as for another thread, that knows how long these markers have stood."""
        other = Claims(self._folder.parent)
        other._seen = self._seen
        return other

    def __enter__(self) -> "Claims":
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self._held):
            self.release(name)

    def take(self, name: str) -> bool:
        """Whether the caller should do the work now. It should if markers cannot be written."""
        marker = self._folder / name
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                with open(marker, "x") as file:
                    file.write(f"{self._host} {os.getpid()}\n")
            except FileExistsError:
                if not self._expired(marker):
                    return False
                marker.write_text(f"{self._host} {os.getpid()}\n")
        except OSError:
            pass
        self._held.add(name)
        return True

    def in_turn(self, work: dict[str, T], is_done: Callable[[T], bool]) -> Iterator[tuple[T, bool]]:
        """Each item, in any order, and whether it is for the caller to do, under its claim."""
        waiting = deque(work.items())
        while waiting:
            name, item = waiting.popleft()
            if is_done(item):
                yield item, False
            elif self.take(name):
                yield item, not is_done(item)  # The claim's last holder may have just finished.
                self.release(name)
            else:
                waiting.append((name, item))
                time.sleep(0.05 / len(waiting))

    def release(self, name: str) -> None:
        self._held.discard(name)
        remove(self._folder / name)

    def keep_alive(self) -> None:
        if time.monotonic() - self._touched < 1:
            return
        self._touched = time.monotonic()
        for name in self._held:
            with contextlib.suppress(OSError):
                os.utime(self._folder / name)

    @contextlib.contextmanager
    def kept_alive(self) -> Iterator[None]:
        """For work that takes no claim meanwhile, and has no place to call `keep_alive` from."""
        done = threading.Event()

        def touch() -> None:
            while not done.wait(1):
                self.keep_alive()

        thread = threading.Thread(target=touch, name="pyshard-claims", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _expired(self, marker: Path) -> bool:
        try:
            host, _, pid = marker.read_text(errors="replace").strip().rpartition(" ")
            touched = marker.stat().st_mtime_ns
            if host == self._host and pid.isdigit():
                with contextlib.suppress(PermissionError, OverflowError):
                    os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
        except FileNotFoundError:
            return False
        last, since = self._seen.get(marker.name, (None, 0.0))
        if touched != last:
            self._seen[marker.name] = (touched, time.monotonic())
            return False
        return time.monotonic() - since > self.EXPIRY_SECONDS
