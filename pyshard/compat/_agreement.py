"""Checks that all distributed ranks split a pipeline's samples in the same way.

Each rank computes its split alone. It logs the splits that it has used in the key-value store of
torch.distributed, and reads the logs of the ranks before and after it. No rank waits for another.
Two ranks disagree only if each has finished reading under a split that the other has not even
begun, so a rank may peek at the data or fall behind.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple

from pyshard._order.job_store import JobStore
from pyshard._storage.cache import digest
from pyshard.compat._shares import Consumer
from pyshard.compat.tariterators import Sample

_MAX_PIPELINES = 32

_Splits = dict[str, bool]  # For each way of dividing that a rank has begun: whether it finished.


class _Logs(JobStore):
    """Each rank's log of how it has split the samples, in torch.distributed's key-value store.

    It shares the connection of another `JobStore`, under a separate key prefix.
    """

    def __init__(self, store: JobStore) -> None:
        vars(self).update(vars(store))
        self._prefix += "splits/"

    def splits(self, rank: int, key: str) -> _Splits:
        return dict(json.loads(self.read(rank) or "{}").get(key, {}))

    def add(self, key: str, split: str, is_finished: bool) -> None:
        def change(text: str | None) -> str:
            log = json.loads(text or "{}")
            log[key] = splits = log.pop(key, {})
            splits[split] = splits.get(split) or is_finished
            return json.dumps(dict(list(log.items())[-_MAX_PIPELINES:]))

        self.update(change)


class SplitCheck(NamedTuple):
    """Checks that all ranks split a pipeline's samples among themselves in the same way.

    `site` is the place in the user's script that created the pipeline, which identifies it on every
    rank.
    """

    store: JobStore
    site: object

    def watch(
        self, samples: Iterator[Sample], split: str, shards: list[str], consumer: Consumer
    ) -> Iterator[Sample]:
        """Yield the samples, then raise ValueError if an adjacent rank split them differently.

        `split` describes in words how this rank has divided the samples among the ranks.
        """
        rank, ranks = self.store.rank, self.store.world_size
        if (consumer.rank, consumer.ranks, consumer.worker) != (rank, ranks, 0):
            yield from samples
            return
        logs, key = _Logs(self.store), digest([self.site, shards])[:12]
        logs.add(key, split, is_finished=False)
        yield from samples
        logs.add(key, split, is_finished=True)
        mine = logs.splits(rank, key)
        for neighbour in sorted({(rank - 1) % ranks, (rank + 1) % ranks}):
            theirs = logs.splits(neighbour, key)
            others = [s for s, is_finished in theirs.items() if is_finished and s not in mine]
            if mine and others and split not in theirs:
                raise ValueError(
                    "the ranks divide the same shards in different ways, so samples are lost and "
                    f"repeated: rank {rank} takes {split}, but rank {neighbour} takes {others[0]}. "
                    "Give every rank the same stages, batch size and num_workers, and the same "
                    "shard files. To divide by whole shards on all ranks, as webdataset does, add "
                    "the stage wds.slice(None) after the reader"
                )
