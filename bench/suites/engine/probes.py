"""The measurements of the suite engine. Each runs in a process forked by `isolation.Server`."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Iterator
from typing import Any

from bench.contenders import with_pyshard
from bench.contenders.with_pyshard import ENDLESS, open_dataset, open_loader
from bench.data.task import Task
from bench.harness.measure import rates
from bench.harness.usage import PeakMemory, memory_bytes

TIMED_BATCHES = 8


def rate(task: Task, *, seconds: float) -> dict[str, float]:
    batches = with_pyshard.loader(task)
    next(batches)
    return rates(batches, 1, seconds, task.workload.batch_size, serial=True)


def hold_the_gil(task: Task, *, prefetch_batches: int) -> dict[str, float]:
    """Times the wait for the batches in flight, with and without first holding the GIL."""
    dataset = open_dataset(task, num_threads=task.threads)
    loader = open_loader(
        dataset, task, prefetch_batches=prefetch_batches, samples_per_epoch=ENDLESS
    )
    batches = iter(loader)
    _wait_s(batches, prefetch_batches + 4)  # allocates the buffers, and leaves no batch ready
    usual_s = _wait_s(batches, TIMED_BATCHES) / TIMED_BATCHES * prefetch_batches

    # A Python loop would hand the GIL over every few milliseconds, and compete for a core. A
    # function called through PyDLL does neither.
    usleep = ctypes.PyDLL(None).usleep
    hold_s = max(4 * usual_s, 0.2)
    cpu_start = time.process_time()
    usleep(round(hold_s * 1e6))
    cpu_s = time.process_time() - cpu_start
    return {
        "held_ms": hold_s * 1e3,
        "cpu_while_held_ms": cpu_s * 1e3,
        "wait_after_ms": _wait_s(batches, prefetch_batches) * 1e3,
        "usual_wait_ms": usual_s * 1e3,
    }


def memory_by_epoch(task: Task, *, prefetch_batches: int, epochs: int) -> dict[str, Any]:
    """Each epoch's peak, beyond the imports and the index."""
    dataset = open_dataset(task, num_threads=task.threads)
    before = memory_bytes()
    loader = open_loader(dataset, task, prefetch_batches=prefetch_batches)
    peaks_mb, batch_bytes = [], 0
    for _ in range(epochs):
        with PeakMemory() as peak:
            for step, batch in enumerate(loader):
                batch_bytes = max(batch_bytes, batch[0].nbytes)
                if step % 16 == 1:
                    peak.wait_for_prefetch()
        peaks_mb.append((peak.bytes - before) / 1e6)
    return {"batch_mb": batch_bytes / 1e6, "peaks_mb": peaks_mb}


def _wait_s(batches: Iterator[Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        next(batches)
    return time.perf_counter() - start
