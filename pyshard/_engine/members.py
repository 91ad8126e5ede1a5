"""Reads samples' members as bytes. `stream_batches` would need torch."""

import itertools
import types
from collections.abc import Iterator, Sequence

import numpy as np

from pyshard import _core
from pyshard._base.cpus import default_threads
from pyshard._base.member_names import to_bytes
from pyshard._base.types import Ints
from pyshard._engine.fetch import Fetch, on_demand
from pyshard._index.shard_index import ShardIndex

_LOT_BYTES = 4_000_000  # They stay in the CPU's cache.
_REMOTE_LOT_BYTES = 32_000_000
_LOT_SAMPLES = 1024

Member = bytes | str | None  # Its bytes, why it cannot be read, or None if it is missing.


def read_members(
    index: ShardIndex, samples: Ints, fields: Sequence[str], threads: int | None
) -> Iterator[tuple[Member, ...]]:
    """Yield each sample's members, one for each field. It holds two small lots at a time."""
    spec = _core.ReadSpec(index.native, [_core.FieldSpec([to_bytes(field)]) for field in fields])
    source = types.SimpleNamespace(index=index, spec=spec)
    bytes_per_sample = int(index.native.sizes().sum()) // max(index.size, 1) + 1
    lot_bytes = _REMOTE_LOT_BYTES if index.is_remote else _LOT_BYTES
    step = min(lot_bytes // bytes_per_sample + 1, _LOT_SAMPLES)
    pool = _core.ThreadPool(threads or default_threads())

    def start(first: int) -> tuple[_core.BatchJob, list[Fetch]]:
        lot = samples[first : first + step]
        fetches = [on_demand(source, lot)] if index.is_remote else []
        seeds, rows = np.zeros(len(lot), np.uint64), np.arange(len(lot))
        natives = [fetch.native for fetch in fetches]
        job = _core.BatchJob(spec, lot, seeds, rows, ((),) * len(fields), natives)
        pool.submit(job)
        return job, fetches

    try:
        started = map(start, range(0, len(samples), step))
        for lot, _ in itertools.pairwise(itertools.chain(started, [None])):
            assert lot is not None
            while not lot[0].wait(100):  # Python handles signals in between.
                pass
            yield from zip(*map(lot[0].take_outcomes, range(len(fields))), strict=True)
    finally:
        pool.close()
