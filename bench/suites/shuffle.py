"""Measures how well each shuffle mixes data that is stored in class order. It reads no files."""

from __future__ import annotations

import argparse
import math
import random
from collections.abc import Iterator

import numpy as np
import webdataset
from numpy.typing import NDArray

import pyshard

Ints = NDArray[np.int64]

CLASSES = 1000
SHARDS = 1024
SAMPLE_BYTES = 110_000
RUN = math.ceil(1_500_000 / SAMPLE_BYTES)  # The default of Blocks for such samples.
WINDOWS_HELD = 2  # The one in use, and the next, which is read ahead.
GLOBAL_BATCH = 256
STRETCH = 16  # In batches.
WORLD_SIZES = 1, 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_281_167, help="default: ImageNet's")
    size = parser.parse_args().samples
    if size < (least := 2 * STRETCH * GLOBAL_BATCH):
        parser.error(f"--samples must be at least {least}")

    headings = ["Shuffle", "Memory a rank"]
    for ranks in WORLD_SIZES:
        where = "1 rank" if ranks == 1 else f"{ranks} ranks"
        headings += [f"Classes a batch, {where}", f"In {STRETCH} batches, {where}"]
    print(f"| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}")

    for window in (None, 16, 64, 256):
        shuffle = True if window is None else pyshard.Blocks(run=RUN, window=window)
        name = "`True`" if window is None else f"`Blocks({window=})`"
        batches = [by_pyshard(size, ranks, shuffle) for ranks in WORLD_SIZES]
        print_row(name, WINDOWS_HELD * RUN * (window or 0), batches, size)
    for buffer in (1000, 5000):
        for workers in (1, 4):
            name = f"webdataset, buffer {buffer:,}, {workers} worker{'s' * (workers > 1)}"
            batches = [by_webdataset(size, ranks, workers, buffer) for ranks in WORLD_SIZES]
            print_row(name, buffer * workers, batches, size)


def by_pyshard(size: int, ranks: int, shuffle: bool | pyshard.Blocks) -> Ints:
    """The samples of an epoch's global batches, one batch a row."""
    samplers = (
        pyshard.ShardSampler(range(size), shuffle=shuffle, rank=rank, world_size=ranks)
        for rank in range(ranks)
    )
    return side_by_side([rows(np.fromiter(s, np.int64), GLOBAL_BATCH // ranks) for s in samplers])


def by_webdataset(size: int, ranks: int, workers: int, buffer: int) -> Ints:
    """The stages of `WebDataset(shardshuffle=SHARDS).shuffle(buffer)`, under a DataLoader."""
    shards = np.array_split(np.arange(size), SHARDS)
    of_ranks = []
    for rank in range(ranks):
        of_workers = []
        for worker in range(workers):
            seed = 2 * (rank * workers + worker)
            own = iter(shards[rank::ranks][worker::workers])
            own = webdataset.shuffle(SHARDS, initial=SHARDS, rng=random.Random(seed))(own)
            stream: Iterator[int] = (sample for shard in own for sample in shard.tolist())
            stream = webdataset.shuffle(buffer, rng=random.Random(seed + 1))(stream)
            of_workers.append(rows(np.fromiter(stream, np.int64), GLOBAL_BATCH // ranks))
        # A DataLoader takes whole batches from its workers in turn.
        of_ranks.append(side_by_side(of_workers).reshape(-1, GLOBAL_BATCH // ranks))
    return side_by_side(of_ranks)


def rows(values: Ints, width: int) -> Ints:
    return values[: len(values) // width * width].reshape(-1, width)


def side_by_side(tables: list[Ints]) -> Ints:
    height = min(map(len, tables))
    return np.hstack([table[:height] for table in tables])


def mean_distinct(table: Ints) -> float:
    return 1 + float((np.diff(np.sort(table), axis=1) != 0).sum(axis=1).mean())


def print_row(name: str, samples_held: int, epochs: list[Ints], size: int) -> None:
    cells = [name, f"{samples_held * SAMPLE_BYTES / 1e6:,.0f} MB"]
    for batches in epochs:
        labels = batches.ravel() * CLASSES // size
        cells += [f"{mean_distinct(rows(labels, n * GLOBAL_BATCH)):.0f}" for n in (1, STRETCH)]
    print(f"| {' | '.join(cells)} |", flush=True)
