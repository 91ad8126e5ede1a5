"""Times pyshard's indexing beside listing the members with `tarfile`, on one thread each."""

from __future__ import annotations

import contextlib
import math
import os
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyshard
from bench.data.task import Workload


def measure(workload: Workload, *, least_members: int, rounds: int) -> dict[str, object]:
    # Counting, and a first index that is thrown away, warm both up.
    members = _list_members(workload.shards)
    samples = _index(workload.shards)
    repeats = 1 if workload.source == "given shards" else math.ceil(least_members / members)

    tarfile_s, pyshard_s = [], []
    with _repeated(workload.shards, repeats) as shards:
        for _ in range(rounds):
            start = time.perf_counter()
            listed = _list_members(shards)
            tarfile_s.append(time.perf_counter() - start)

            start = time.perf_counter()
            indexed = _index(shards)
            pyshard_s.append(time.perf_counter() - start)
            assert (listed, indexed) == (members * repeats, samples * repeats)
    return {
        "workload": workload.name,
        "members": members * repeats,
        "tarfile_s": tarfile_s,
        "pyshard_s": pyshard_s,
    }


def _list_members(shards: Sequence[str]) -> int:
    count = 0
    for shard in shards:
        with tarfile.open(shard, "r:") as tar:
            count += len(tar.getmembers())
    return count


def _index(shards: Sequence[str]) -> int:
    return len(pyshard.ShardDataset(list(shards), cache_dir=tempfile.mkdtemp(), num_threads=1))


@contextlib.contextmanager
def _repeated(shards: Sequence[str], repeats: int) -> Iterator[Sequence[str]]:
    """Hard links give more members to scan without more data to write."""
    if repeats == 1:
        yield shards
        return
    with tempfile.TemporaryDirectory(dir=Path(shards[0]).parent) as folder:
        links = [os.path.join(folder, f"{number}.tar") for number in range(len(shards) * repeats)]
        for number, link in enumerate(links):
            os.link(shards[number % len(shards)], link)
        yield links
