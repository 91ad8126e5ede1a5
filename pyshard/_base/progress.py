"""Progress bars on stderr."""

import sys
import threading
import time
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from tqdm import tqdm

Show = Literal["always", "if slow", "never"]


class Progress:
    """A bar that, with "if slow", appears on a terminal once the work has taken two seconds."""

    def __init__(self, title: str, total: int, unit: str, show: Show) -> None:
        self._title, self._total, self._unit = title, total, unit
        self._bar: tqdm[None] | None = None
        self._due = float("inf")
        self._on_terminal = sys.stderr is not None and sys.stderr.isatty()
        if show == "always" and sys.stderr is not None:
            self._due = 0.0
        elif show == "if slow" and self._on_terminal:
            self._due = time.monotonic() + 2

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def set(self, done: int) -> None:
        if self._bar is None and time.monotonic() >= self._due:
            from tqdm import tqdm

            # tqdm's own lock would fix multiprocessing's start method, and its monitor is a thread.
            bar = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
            self._bar = bar(
                desc=self._title,
                total=self._total,
                unit=self._unit,
                unit_scale=self._unit == "B",
                mininterval=0.1 if self._on_terminal else 10,  # A log keeps every update.
            )
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
