"""The measurements of the suite storage. Each runs in a process forked by `isolation.Server`."""

from __future__ import annotations

import itertools
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyshard
from bench.contenders import with_webdataset
from bench.contenders.with_pyshard import steps_for
from bench.data.task import Task
from bench.harness import page_cache
from bench.harness.isolation import MeasurementError
from bench.harness.measure import rates
from bench.suites.storage.slow_server import SlowServer, serving
from pyshard._engine.prefetch import Requests

MANIFEST = "index/pyshard-index.json"
RANKS = 4


def epoch(
    task: Task, delay_s: float, *, where: str, blocks: bool, reads_ahead: bool = True
) -> dict[str, float]:
    """One whole epoch, from its start. `where` is "warm", "cold" or "http"."""
    warnings.simplefilter("ignore")
    if not reads_ahead:
        Requests.observe = lambda *_: None  # type: ignore[method-assign]
    (page_cache.evict if where == "cold" else page_cache.warm)(task.workload.shards)
    with serving(_folder(task), delay_s) as server:
        loader = _loader(task, server if where == "http" else None, blocks=blocks)
        before, start, cpu_start = server.totals(), time.perf_counter(), time.process_time()
        count = sum(len(images) for images, _ in loader)
        seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
        served = server.totals().since(before)
    if count != len(loader.dataset):
        raise MeasurementError(f"{count} of {len(loader.dataset)} samples arrived")
    return {
        "images_per_s": count / seconds,
        "without_server": count / (seconds - served.cpu_seconds / task.threads),
        "cpu_us_per_image": cpu / count * 1e6,
    }


def webdataset(task: Task, delay_s: float, *, seconds: float) -> dict[str, float]:
    page_cache.warm(task.workload.shards)
    with serving(_folder(task), delay_s) as server:
        urls = tuple(f"{server.url}/{Path(shard).name}" for shard in task.workload.shards)
        batches = with_webdataset.stream(
            replace(task, workload=replace(task.workload, shards=urls))
        )
        next(batches)
        before, start = server.totals(), time.perf_counter()
        figures = rates(batches, task.threads, seconds)
        busy = server.totals().since(before).cpu_seconds / (time.perf_counter() - start)
    figures["cpu_us_per_image"] -= busy / figures["images_per_s"] * 1e6  # The server is a child.
    return {**figures, "without_server": figures["images_per_s"] / (1 - busy / task.threads)}


def downloads(task: Task, delay_s: float) -> dict[str, float]:
    """Counts what ranks download, one after another: in an epoch, and after a resume."""
    size = sum(Path(shard).stat().st_size for shard in task.workload.shards)
    with serving(_folder(task), delay_s) as server:

        def run(state: Any = None, **storage_options: Any) -> tuple[float, float, int]:
            before, count = server.totals(), 0
            for rank in range(RANKS):
                ranks = {"rank": rank, "world_size": RANKS}
                loader = _loader(task, server, blocks=True, options=storage_options, **ranks)
                if state:
                    loader.load_state_dict(state)
                count += sum(len(images) for images, _ in loader)
            served = server.totals().since(before)
            return served.bytes, served.requests, count

        whole, requests, samples = run()
        loader = _loader(task, None, blocks=True, rank=0, world_size=RANKS)
        list(map(len, itertools.islice(loader, len(loader) * 3 // 5)))
        state = loader.state_dict()
        resumed, _, left = run(state)
        cache = {"disk_cache_gb": 2 * size / 1e9, "disk_cache_dir": tempfile.mkdtemp()}
        run(None, **cache)
        cached, _, _ = run({**state, "epoch": 1, "position": 0}, **cache)
    window = state["shuffle"]["run"] * state["shuffle"]["window"]
    return {
        "epoch_share": whole / size,
        "mean_request_mb": whole / requests / 1e6,
        "resume_windows_a_lane": (resumed / whole * samples - left) / window / RANKS,
        "cached_epoch_share": cached / size,
    }


def _folder(task: Task) -> Path:
    return Path(task.workload.shards[0]).parent


def _loader(
    task: Task, server: SlowServer | None, *, blocks: bool, options: Any = None, **ranks: Any
) -> pyshard.Loader:
    image = pyshard.Image("jpg", transform=steps_for(task.column), native=True)
    dataset = pyshard.ShardDataset(
        f"{server.url if server else _folder(task)}/{MANIFEST}",
        (image, *task.workload.fields[1:]),
        cache_dir=tempfile.mkdtemp(),
        storage_options=options,
    )
    return pyshard.Loader(
        dataset,
        task.workload.batch_size,
        shuffle=pyshard.Blocks() if blocks else True,
        num_threads=task.threads,
        pin_memory=False,
        **ranks,
    )
