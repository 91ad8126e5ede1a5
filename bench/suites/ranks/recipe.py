"""The baseline for the suite ranks: a common hand-written way to spread webdataset over ranks.

Its faults are what is being measured. Each rank decodes every sample, and keeps every W-th of an
order that it shuffled on its own, so the ranks' shares overlap and leave gaps.
"""

from __future__ import annotations

import json
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
import webdataset as wds
from torch.utils.data import DataLoader, IterableDataset

from bench.contenders.with_webdataset import image_transform
from bench.data.task import BATCH_SIZE, Task


def write_counts(shards: Sequence[str], path: Path) -> None:
    counts = {}
    for shard in shards:
        with tarfile.open(shard) as tar:
            counts[shard] = len({name.partition(".")[0] for name in tar.getnames()})
    path.write_text(json.dumps(counts))


class EveryWthSample(IterableDataset[tuple[Any, ...]]):
    def __init__(self, counts_file: Path, task: Task) -> None:
        self.counts: dict[str, int] = json.loads(counts_file.read_text())
        self.fields = task.workload.fields
        self.transform = image_transform(task.column)

    def __len__(self) -> int:
        return sum(self.counts.values()) // dist.get_world_size()

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        samples = (
            wds.WebDataset(list(self.counts), shardshuffle=len(self.counts), nodesplitter=None)
            .shuffle(1000)
            .decode("pil")
            .to_tuple(*self.fields, "__key__")
        )
        rank, world_size = dist.get_rank(), dist.get_world_size()
        for number, (image, *rest) in enumerate(samples):
            if number % world_size == rank:
                yield self.transform(image), *rest


def loader(task: Task) -> DataLoader[tuple[Any, ...]]:
    counts_file = Path(tempfile.mkdtemp(), "counts.json")
    write_counts(task.workload.shards, counts_file)
    return DataLoader(EveryWthSample(counts_file, task), BATCH_SIZE)
