"""Where a loader's time goes."""

from dataclasses import dataclass
from typing import Any

from pyshard._engine.batch import Timings

PATIENCE_SECONDS = 5.0


@dataclass
class Stats:
    batches: int = 0
    samples: int = 0
    wait_seconds: float = 0.0
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    python_seconds: float = 0.0
    # Of the batches after each pass's first, for which nothing can have been made ahead.
    _waited: float = 0.0
    _away: float = 0.0
    _threads_a_maker: int = 1

    def add(self, samples: int, timings: Timings, waited: float, away: float | None) -> None:
        """`away` is the consumer's own time since the batch before, if there was one.

        A batch that failed has no samples, and only its times count.
        """
        self.batches += samples > 0
        self.samples += samples
        self.wait_seconds += waited
        self.read_seconds += timings.reading_seconds
        self.decode_seconds += timings.seconds - timings.reading_seconds
        self.python_seconds += timings.python_seconds
        self._threads_a_maker = timings.threads
        if away is not None:
            self._waited += waited
            self._away += away

    def as_dict(self) -> dict[str, Any]:
        totals = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return {**totals, "limit": self._limit()}

    def waits_for_python(self) -> bool:
        """For long enough to be sure, and to matter."""
        return self._waited > PATIENCE_SECONDS and self._limit() == "python"

    def _limit(self) -> str | None:
        if self._waited <= self._away / 10:
            return None
        native = self.read_seconds + self.decode_seconds
        if self.python_seconds > native / self._threads_a_maker:
            return "python"
        return "reading" if self.read_seconds > native / 3 else "decoding"
