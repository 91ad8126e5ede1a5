"""Divides the samples of a finite pipeline among ranks and workers.

A share depends only on the shards and on the numbers of ranks and workers, never on a seed or an
epoch. The ranks therefore need not agree on anything else.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import webdataset
from torch.utils.data import get_worker_info

from pyshard._base.checks import Ints

T = TypeVar("T")


class Consumer(NamedTuple):
    """One worker of one rank. A process without workers is worker 0 of 1."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1
    # True if only the parent process knows the rank, so that webdataset would see a single rank.
    is_rank_inherited: bool = False

    @classmethod
    def current(cls, parent_ranks: tuple[int, int] | None) -> "Consumer":
        """Return this process. `parent_ranks` is for a spawned worker, which has no group."""
        found = cls(*webdataset.utils.pytorch_worker_info())
        is_unknown = found.ranks == 1 and "WORLD_SIZE" not in os.environ
        if is_unknown and parent_ranks and parent_ranks[1] > 1 and get_worker_info():
            return cls(*parent_ranks, found.worker, found.workers, is_rank_inherited=True)
        return found

    def whole_shards(self, shards: Sequence[T]) -> Sequence[T]:
        """Return the shards that webdataset's splitters give to this consumer."""
        return shards[self.rank :: self.ranks][self.worker :: self.workers]


class Cutting(NamedTuple):
    """The rules for cutting a sequence of samples into shares.

    Attributes:
        batch_size: Workers get whole batches of this size, so that a rank has one partial batch.
        keeps_partial: False if the pipeline drops partial batches.
        unit: Ranks get multiples of this many samples. It is 1 or `batch_size`.
        padding: The number of repeated samples for a rank that has a unit less than the others.
        needs_samples: True if the pipeline repeats, so that every worker must have some samples.
    """

    batch_size: int
    keeps_partial: bool
    unit: int
    padding: int
    needs_samples: bool


def share_of(consumer: Consumer, size: int, rules: Cutting) -> tuple[range, range]:
    """Return a consumer's positions in a sequence of `size` samples, and those of its padding."""
    rank, ranks, worker, workers, _ = consumer
    unit, batch_size = rules.unit, rules.batch_size
    units = -(-size // unit) if rules.keeps_partial else size // unit
    # The last ranks get the extra units, so that a short last unit is never followed by padding.
    per_rank, extra = divmod(units, ranks)
    first = rank * per_rank + max(rank - (ranks - extra), 0)
    is_short = rank < ranks - extra
    own = range(size)[first * unit : (first + per_rank + (not is_short)) * unit]
    needs_padding = (extra and is_short) or (rules.needs_samples and not own)
    padding = rules.padding or (unit if not own and rules.needs_samples else 0)
    if not rules.keeps_partial and unit > 1 and rules.padding:
        own, needs_padding = own[: per_rank * unit], False  # The pipeline allows dropping a tail.
    start = rank * unit % max(size // unit * unit, 1)
    repeated = range(size)[start : start + padding] if needs_padding else range(0)

    total = len(own) + len(repeated)
    batches = max(-(-total // batch_size) if rules.keeps_partial else total // batch_size, 1)
    busy = min(workers, batches)
    if worker >= busy and not rules.needs_samples:
        return range(0), range(0)
    worker %= busy
    begin, end = (-(-batches * n // busy) * batch_size for n in (worker, worker + 1))
    end = total if worker == busy - 1 else end
    return own[begin:end], repeated[max(begin - len(own), 0) : max(end - len(own), 0)]


class DealtShards:
    """The samples of all shards in one sequence, with the shards in the order of their consumers.

    If webdataset's splitters would give equal shares, cutting this sequence gives the same ones.
    """

    def __init__(self, starts: Ints, consumer: Consumer, keeps_last: bool) -> None:
        """With `keeps_last`, the last shard, which is usually short, stays at the end."""
        shards = range(len(starts) - 1)
        order = [
            shard
            for rank in range(min(consumer.ranks, len(shards)))
            for worker in range(consumer.workers)
            for shard in consumer._replace(rank=rank, worker=worker).whole_shards(shards)
        ]
        if keeps_last:
            order.sort(key=lambda shard: shard == shards[-1])
        self._starts, self._sizes = starts[order], np.diff(starts)[order]
        self._positions = np.cumsum(self._sizes) - self._sizes

    def pieces(self, positions: range) -> list[range]:
        """Return the sample numbers at these positions, as one range for each shard."""
        begins = np.clip(positions.start - self._positions, 0, self._sizes) + self._starts
        ends = np.clip(positions.stop - self._positions, 0, self._sizes) + self._starts
        has_samples = begins < ends
        return list(map(range, begins[has_samples].tolist(), ends[has_samples].tolist()))
