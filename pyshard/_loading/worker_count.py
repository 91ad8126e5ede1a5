"""How many worker processes a loader has, and how many would help it."""

import multiprocessing
from typing import Any, Literal

from pyshard._base import checks
from pyshard._base.cpus import rank_cpus
from pyshard.transforms._program import step_name


def worker_count(given: Any) -> int | Literal["auto"]:
    if not isinstance(given, str):
        return checks.integer("num_workers", given, 0)
    if given != "auto":
        raise TypeError(f'num_workers must be an integer or "auto", not {given!r}')
    return "auto"


def useful_workers() -> int:
    """One worker is no faster than none, and a daemon may have no children."""
    cpus = rank_cpus()
    return cpus if cpus > 1 and not multiprocessing.current_process().daemon else 0


def python_advice(steps: list[object], workers: int) -> str | None:
    """For a loader that waits for Python. None if more workers would not help."""
    if (useful := useful_workers()) <= max(workers, 1):
        return None
    names = ", ".join(dict.fromkeys(map(step_name, steps))) or "the decoding of the fields"
    setting = '"auto"' if steps else useful
    place = f"{workers} workers" if workers > 1 else "one thread"
    return (
        f"this loader is waiting for Python ({names}), which runs on {place}; "
        f"num_workers={setting} would spread it over {useful} processes"
    )
