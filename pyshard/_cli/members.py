"""Chooses samples, and reads their members as bytes, without torch."""

import argparse
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._cpus import default_threads
from pyshard._index.names import resolve
from pyshard._index.shard_index import ShardIndex

# Those of pyshard.Image, less "img" and "image", which name no format.
IMAGE_EXTENSIONS = (
    *("jpg", "jpeg", "png", "webp", "jfif", "jpe", "gif", "bmp", "tif", "tiff"),
    *("avif", "jp2", "ppm", "pgm", "pbm", "pnm"),
)
JPEG_EXTENSIONS = ("jpg", "jpeg", "jpe", "jfif")
_LOT_BYTES = 64_000_000
_LOT_SAMPLES = 256

Member = bytes | str | None  # Its bytes, why it cannot be read, or None if it is missing.


def open_index(options: argparse.Namespace) -> ShardIndex:
    storage = options.storage
    return ShardIndex(resolve(options.shards, storage), storage, options.threads, options.show)


def is_image(field: str) -> bool:
    return field.rpartition(".")[2] in (*IMAGE_EXTENSIONS, "img", "image")


def at_random(size: int, count: int, seed: int) -> NDArray[np.int64]:
    """Distinct samples. A larger count gives the same ones first."""
    positions = np.arange(min(count, size))
    return _core.permute(size, seed, positions) if size else positions


def read_members(
    index: ShardIndex, samples: NDArray[np.int64], fields: Sequence[str], threads: int | None
) -> Iterator[tuple[Member, ...]]:
    """Yield each sample's members, one for each field. It holds only a few samples at a time."""
    names = [field.encode(errors="surrogateescape") for field in fields]
    plan = _core.Plan(index.native, [([name], None) for name in names])
    bytes_per_sample = int(index.native.sizes().sum()) // max(index.size, 1) + 1
    step = min(_LOT_BYTES // bytes_per_sample + 1, _LOT_SAMPLES)
    pool = _core.ThreadPool(threads or default_threads())
    try:
        for first in range(0, len(samples), step):
            lot = samples[first : first + step]
            stretches = [_download(index, plan, lot, pool)] if index.is_remote else []
            seeds, rows = np.zeros(len(lot), np.uint64), np.arange(len(lot))
            job = _core.BatchJob(plan, lot, seeds, rows, ((),) * len(fields), stretches)
            pool.submit(job)
            while not job.wait(100):  # Python handles signals in between.
                pass
            yield from zip(*map(job.take_outcomes, range(len(fields))), strict=True)
    finally:
        pool.close()


def _download(
    index: ShardIndex, plan: _core.Plan, samples: NDArray[np.int64], pool: _core.ThreadPool
) -> _core.Stretch:
    stretch = _core.Stretch(plan, samples, samples, _core.BufferPool(1))
    pool.submit(stretch)  # For the local shards among them.
    storage = index.storage
    with storage.interruptible() as stop:

        def fetch(shard: int, begin: int, end: int) -> Any:
            needs = functools.partial(stretch.needs, shard)
            (data,) = storage.read_each(index.remote(shard), [(begin, end)], stop, needs)
            return data

        reads = [
            (p, storage.threads.submit(fetch, *place)) for p, *place in stretch.remote_pieces()
        ]
        for piece, read in reads:
            stretch.fill(piece, read.result())
    return stretch
