"""Progress bars on stderr."""

import sys
import threading
import time
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from tqdm import tqdm

Show = Literal["always", "if slow", "never"]


class Progress:
    """A progress bar. With `show="if slow"`, it appears after two seconds, only on a terminal."""

    def __init__(self, title: str, total: int, unit: str, show: Show) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._bar: tqdm[None] | None = None
        self._show_at = float("inf")
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty()
        if show == "always" and sys.stderr is not None:
            self._show_at = 0.0
        elif show == "if slow" and self._on_terminal:
            self._show_at = time.monotonic() + 2

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def set(self, done: int) -> None:
        if self._bar is None and time.monotonic() >= self._show_at:
            from tqdm import tqdm

            # tqdm's default lock would set multiprocessing's start method for the whole program,
            # and its monitor would start a thread.
            bar = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
            self._bar = bar(
                desc=self._title,
                total=self._total,
                unit=self._unit,
                unit_scale=self._unit == "B",
                mininterval=0.1 if self._on_terminal else 10,  # A log file keeps each update.
            )
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
