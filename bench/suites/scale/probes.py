"""The measurements of the suite scale. Each runs in a process forked by `isolation.Server`."""

from __future__ import annotations

import contextlib
import io
import itertools
import tempfile
import time
from pathlib import Path

import pyshard
from bench.contenders.with_pyshard import steps_for
from bench.data.task import BATCH_SIZE, COLUMNS
from bench.harness import page_cache
from bench.harness.isolation import MeasurementError
from bench.harness.usage import PeakMemory, memory_bytes
from pyshard._cli import main

_LABEL_BATCH = 1024
_LABEL_BATCHES = 200


def indexing(shards: list[str], threads: int) -> dict[str, float]:
    """Indexes all but the last shard, then all, and reads from them."""
    cache = tempfile.mkdtemp()

    def index(some: list[str]) -> float:
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            status = main(["index", *some, "--cache-dir", cache, f"--threads={threads}", "--quiet"])
        if status != 0:
            raise MeasurementError("pyshard index failed")
        return time.perf_counter() - start

    before = memory_bytes()
    with PeakMemory() as peak:
        seconds = index(shards[:-1])
    adding = index(shards)

    dataset = pyshard.ShardDataset(shards, ("cls",), cache_dir=cache)
    length = 2 * _LABEL_BATCH * _LABEL_BATCHES
    loader = pyshard.Loader(
        dataset, _LABEL_BATCH, shuffle=True, samples_per_epoch=length, num_threads=threads
    )
    batches = iter(loader)
    list(itertools.islice(batches, _LABEL_BATCHES))  # Each table is checked at its first use.
    start = time.process_time()
    count = sum(len(labels) for (labels,) in batches)
    return {
        "index_s": seconds,
        "index_mb": (peak.bytes - before) / 1e6,
        "adding_s": adding,
        "read_us": (time.process_time() - start) / count * 1e6,
    }


def first_batch(
    manifest: Path, threads: int, *, share_done: float, blocks: bool, cold: bool
) -> dict[str, float]:
    """Opens the index and takes one batch of train uint8, perhaps after a resume."""
    (page_cache.evict if cold else page_cache.warm)(manifest.parent.iterdir())
    fields = pyshard.Image("jpg", transform=steps_for(COLUMNS["train-uint8"])), "txt"
    before = memory_bytes()
    start = time.perf_counter()
    dataset = pyshard.ShardDataset(manifest, fields, cache_dir=tempfile.mkdtemp())
    shuffle = pyshard.Blocks() if blocks else True
    loader = pyshard.Loader(dataset, BATCH_SIZE, shuffle=shuffle, num_threads=threads)
    if share_done:
        position = int(len(dataset) * share_done)
        loader.load_state_dict({**loader.state_dict(), "epoch": 3, "position": position})
    batches = iter(loader)
    next(batches)
    seconds = time.perf_counter() - start
    with PeakMemory() as peak:
        peak.wait_for_prefetch()
    return {"seconds": seconds, "private_mb": (peak.bytes - before) / 1e6}
