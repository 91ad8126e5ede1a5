"""Chooses samples, and reads their members as bytes. `stream_batches` would need torch."""

import argparse
import types
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.cpus import default_threads
from pyshard._base.member_names import IMAGE_EXTENSIONS, to_bytes
from pyshard._engine.fetch import on_demand
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.names import resolve

_LOT_BYTES = 64_000_000
_LOT_SAMPLES = 256

Member = bytes | str | None  # Its bytes, why it cannot be read, or None if it is missing.


def open_index(options: argparse.Namespace) -> ShardIndex:
    storage = options.storage
    return ShardIndex(resolve(options.shards, storage), storage, options.threads, options.show)


def is_image(field: str) -> bool:
    return field.rpartition(".")[2] in IMAGE_EXTENSIONS


def at_random(size: int, count: int, seed: int) -> NDArray[np.int64]:
    """Distinct samples. A larger count gives the same ones first."""
    positions = np.arange(min(count, size))
    return _core.permute(size, seed, positions) if size else positions


def read_members(
    index: ShardIndex, samples: NDArray[np.int64], fields: Sequence[str], threads: int | None
) -> Iterator[tuple[Member, ...]]:
    """Yield each sample's members, one for each field. It holds only a few samples at a time."""
    spec = _core.ReadSpec(index.native, [_core.FieldSpec([to_bytes(field)]) for field in fields])
    source = types.SimpleNamespace(index=index, spec=spec)
    bytes_per_sample = int(index.native.sizes().sum()) // max(index.size, 1) + 1
    step = min(_LOT_BYTES // bytes_per_sample + 1, _LOT_SAMPLES)
    pool = _core.ThreadPool(threads or default_threads())
    try:
        for first in range(0, len(samples), step):
            lot = samples[first : first + step]
            fetches = [on_demand(source, lot)] if index.is_remote else []
            seeds, rows = np.zeros(len(lot), np.uint64), np.arange(len(lot))
            natives = [fetch.native for fetch in fetches]
            job = _core.BatchJob(spec, lot, seeds, rows, ((),) * len(fields), natives)
            pool.submit(job)
            while not job.wait(100):  # Python handles signals in between.
                pass
            yield from zip(*map(job.take_outcomes, range(len(fields))), strict=True)
    finally:
        pool.close()
