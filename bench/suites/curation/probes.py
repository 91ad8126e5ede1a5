"""The measurements of the suite curation. Each runs in a process forked by `isolation.Server`."""

from __future__ import annotations

import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import pyshard
from bench.contenders.with_pyshard import steps_for
from bench.data.task import BATCH_SIZE, COLUMNS
from bench.harness.isolation import MeasurementError
from bench.harness.measure import rates
from bench.harness.usage import PeakMemory, memory_bytes, private_bytes

_ENDLESS = 10**9
_BATCHES_FOR_MEMORY = 500
_VALUE_BATCH = 256


def index(shards: list[str], cache: Path) -> None:
    pyshard.ShardDataset(shards, ("cls",), cache_dir=cache)


def launch(shards: list[str], tables: Path | None, cache: Path, threads: int) -> dict[str, float]:
    """Gives the shards a text Column, if there are tables, and loads from them."""
    dataset = pyshard.ShardDataset(shards, ("cls",), cache_dir=cache, num_threads=threads)
    start = time.perf_counter()
    if tables is not None:
        dataset = dataset.with_fields(("cls", pyshard.Column(tables, "text")))
    seconds = time.perf_counter() - start
    batches = iter(pyshard.Loader(dataset, BATCH_SIZE, shuffle=True))
    for labels, *captions in itertools.islice(batches, _BATCHES_FOR_MEMORY):
        if captions and int(captions[0][0].split()[1]) != labels[0]:
            raise MeasurementError("a sample has the caption of another")
    return {"seconds": seconds, "private_mb": private_bytes() / 1e6}


def matching_memory(shards: list[str], tables: Path, cache: Path) -> float:
    """In MB. It is a call of its own, because sampling slows the work down."""
    dataset = pyshard.ShardDataset(shards, ("cls",), cache_dir=cache)
    before = memory_bytes()
    with PeakMemory() as peak:
        dataset.with_fields((pyshard.Column(tables, "text"),))
    return (peak.bytes - before) / 1e6


def values(shards: Any, kind: str, tables: Path, cache: Path, threads: int) -> dict[str, float]:
    dataset = pyshard.ShardDataset(shards, ("__key__",), cache_dir=cache, num_threads=threads)
    field = {
        "json": pyshard.Json(path="width"),
        "size": pyshard.Size(),
        "column": pyshard.Column(tables, "score"),
    }[kind]
    cpu, start = time.process_time(), time.perf_counter()
    if not np.isfinite(dataset.values(field)).all():
        raise MeasurementError("a sample has no value")
    cpu, seconds = time.process_time() - cpu, time.perf_counter() - start
    return {"cpu_us": cpu / len(dataset) * 1e6, "wall_us": seconds / len(dataset) * 1e6}


def loading(
    folder: Path,
    tables: Path,
    names: list[str],
    order: str,
    cache: Path,
    threads: int,
    seconds: float,
) -> dict[str, float]:
    """`order` is "shuffle", "blocks" or "weighted"."""
    fields = {
        "image": pyshard.Image(transform=steps_for(COLUMNS["train-float32"])),
        "txt": pyshard.Text(),
        "column": pyshard.Column(tables, "text"),
        "npy": pyshard.Array(),
        "joined": pyshard.Joined(folder / "latents", pyshard.Array()),
        "json": pyshard.Json(path="width", dtype=torch.float32),
        "label": pyshard.Label(),
        "bytes": pyshard.Bytes("npy"),
        "index": pyshard.Index(),
    }
    chosen = [fields[name] for name in names]
    dataset: Any = pyshard.ShardDataset(folder / "both", chosen, cache_dir=cache)
    if order == "weighted":
        dataset = pyshard.weighted(dataset, np.random.default_rng(0).exponential(size=len(dataset)))
    size = BATCH_SIZE if "image" in names else _VALUE_BATCH
    loader = pyshard.Loader(
        dataset,
        size,
        shuffle=pyshard.Blocks() if order == "blocks" else True,
        samples_per_epoch=_ENDLESS,
        num_threads=threads,
        pin_memory=False,
    )
    next(batches := iter(loader))
    return rates(batches, threads, seconds, size, serial=True)


def drawing(samples: int, shards: list[str], cache: Path) -> dict[str, float]:
    """What weights add to the order, where they do not fit in the CPU's caches."""
    dataset = pyshard.ShardDataset(shards, ("cls",), cache_dir=cache)
    weights = np.random.default_rng(0).exponential(size=samples)
    start = time.process_time()
    source = pyshard.weighted(dataset, weights)
    making = time.process_time() - start
    taken = []
    for each in (dataset, source):
        start = time.process_time()
        count = sum(1 for _ in itertools.islice(pyshard.ShardSampler(each), 200_000))
        taken.append((time.process_time() - start) / count * 1e6)
    return {"making_s": making, "draw_us": taken[1] - taken[0]}
