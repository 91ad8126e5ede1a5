"""Divides the samples of a finite webdataset pipeline among ranks and DataLoader workers.

The samples that one worker reads are called its share. A share depends on the shards, on the
numbers of ranks and workers, and on what the later stages need, such as whole batches. It never
depends on a seed or an epoch. The division among the ranks uses as few of those needs as it can,
because a script may add a stage on only one rank.
"""

import os
import random
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import webdataset
from torch.utils.data import get_worker_info

from pyshard._index.shard_index import ShardIndex
from pyshard._table.selection import Ranges, Selection, Shuffled, Whole

T = TypeVar("T")

WHOLE_SHARDS = "whole shards"
# A filter may leave less than one full batch of a share that has fewer batches than this.
_MIN_FILTERED_BATCHES = 32


class Batches(NamedTuple):
    """How a `batched` stage or a DataLoader groups samples."""

    size: int = 1
    keeps_partial: bool = True


class Consumer(NamedTuple):
    """One worker of one rank. A process without workers is worker 0 of 1."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1
    # True if only the parent process knows the rank, so that webdataset would see a single rank.
    is_rank_inherited: bool = False
    loader_batches: Batches | None = None

    @classmethod
    def current(cls, parent_ranks: tuple[int, int] | None) -> "Consumer":
        """Return the rank and the DataLoader worker number of this process.

        `parent_ranks` is the parent's (rank, world size), for a spawned worker, which has no
        process group.
        """
        found = cls(*webdataset.utils.pytorch_worker_info())
        is_unknown = found.ranks == 1 and "WORLD_SIZE" not in os.environ
        if is_unknown and parent_ranks and parent_ranks[1] > 1 and get_worker_info():
            return cls(*parent_ranks, found.worker, found.workers, is_rank_inherited=True)
        return found

    def whole_shards(self, shards: Sequence[T]) -> Sequence[T]:
        """Return the shards that `split_by_node` and `split_by_worker` give to this worker."""
        return shards[self.rank :: self.ranks][self.worker :: self.workers]


class Needs(NamedTuple):
    """The properties of a pipeline that affect how ranks and workers divide its samples."""

    batches: Batches  # Workers get whole batches, so that a rank has at most one partial batch.
    batches_neighbours: bool  # No sample shuffle comes before the batching.
    is_filtered: bool  # A stage before the batching may drop samples.
    shuffles_samples: bool
    shuffles_shards: bool
    equal_steps: bool
    is_training: bool  # Evaluation repeats as few samples as it can, but training fills its batch.
    is_repeated: bool  # The pipeline starts again at its end, so every worker must have samples.


class Share:
    """The samples that one DataLoader worker of one rank reads per iteration over the shards.

    Attributes:
        split: How the samples are divided among the ranks, in words. The ranks' shares fit
            together if this is the same on all of them.
        size: The number of samples, including those that are repeated as padding.
    """

    def __init__(self, index: ShardIndex, consumer: Consumer, needs: Needs) -> None:
        batch_size, keeps_partial = needs.batches
        # Shards that hold whole batches may have been written as buckets, which must stay intact.
        is_aligned = not (index.starts[:-1] % batch_size).any()
        is_bucketed = is_aligned and (index.size % batch_size == 0 or len(index.names) > 1)
        self._unit = batch_size if needs.batches_neighbours and is_bucketed else 1
        self._needs = needs

        pool, consumer, is_whole = _shards_to_divide(index, consumer, needs)
        self._parent: Selection = Whole(index.size, index.fingerprint)
        size, order = _size(pool), "in their stored order"
        if needs.shuffles_samples and not (index.is_remote or is_whole) and size:
            # A fixed permutation gives each consumer some of every class, even of sorted shards.
            self._parent = Shuffled(_Pieces(self._parent, pool), 0)
            pool, order = [range(size)], "in a mixed order"
        if not (keeps_partial or needs.shuffles_shards):
            size -= size % self._unit  # webdataset never delivers the last shard's short batch.
        cuts = f", cut at multiples of {self._unit}" if self._unit > 1 else ""
        dropped = f", without the last {tail}" if (tail := _size(pool) - size) else ""
        self.split = WHOLE_SHARDS
        if consumer.ranks > 1:
            self.split = f"an equal part of the samples {order}{cuts}{dropped}"

        self._own, self._padding = pool, list[range]()
        if not is_whole:
            own, padding = self._of_rank(consumer, size)
            part = self._of_worker(consumer, len(own) + len(padding))
            self._own = _cut(pool, own[part])
            start, stop = (max(n - len(own), 0) for n in (part.start, part.stop))
            self._padding = _cut(pool + pool, padding[start:stop])
        self.size = _size(self._own + self._padding)

    def selection(self, shard_seed: int | None) -> Selection:
        """Return the samples that this worker reads. `shard_seed` shuffles the order of shards."""
        own = list(self._own)
        if shard_seed is not None:
            random.Random(shard_seed).shuffle(own)
            own.sort(key=lambda piece: len(piece) % self._unit != 0)
        return _Pieces(self._parent, own + self._padding)

    def _of_rank(self, consumer: Consumer, size: int) -> tuple[range, range]:
        """Return which of `size` samples a rank reads, and which it repeats as padding."""
        rank, ranks, unit, needs = consumer.rank, consumer.ranks, self._unit, self._needs
        batch_size, keeps_partial = needs.batches
        # The last ranks get the extra units, so that a short last unit needs no padding.
        per_rank, extra = divmod(-(-size // unit), ranks)
        first = rank * per_rank + max(rank - (ranks - extra), 0)
        has_extra = rank >= ranks - extra
        own = range(size)[first * unit : (first + per_rank + has_extra) * unit]

        total = len(own)
        if needs.is_repeated and not own:
            total = unit
        elif needs.equal_steps and extra and not has_extra:
            total += unit if needs.is_training else 1
        # A remainder may be dropped only if a shuffle makes it a different one in each pass.
        drops_remainder = needs.shuffles_samples and total >= batch_size
        if not (keeps_partial or drops_remainder) and size >= batch_size:
            total += -total % batch_size
        start = rank * batch_size % max(size // unit * unit, 1)
        return own, range(start, start + total - len(own))

    def _of_worker(self, consumer: Consumer, total: int) -> slice:
        """Return a worker's part of its rank's `total` samples."""
        size, keeps_partial = self._needs.batches
        batches = max(-(-total // size) if keeps_partial else total // size, 1)
        busy = min(consumer.workers, batches)
        if consumer.worker >= busy and not self._needs.is_repeated:
            return slice(0, 0)
        worker = consumer.worker % busy
        begin, end = (-(-batches * n // busy) * size for n in (worker, worker + 1))
        return slice(begin, total if worker == busy - 1 else end)


def _shards_to_divide(
    index: ShardIndex, consumer: Consumer, needs: Needs
) -> tuple[list[range], Consumer, bool]:
    """Assign whole shards as webdataset does where possible, and return what is left to divide.

    The result has three items: the sample numbers of each shard to divide, this worker's position
    among the workers that divide them, and True if this worker takes all of those shards.
    """
    starts, ranks, workers = index.starts.tolist(), consumer.ranks, consumer.workers
    shards, sizes = list(map(range, starts, starts[1:])), np.diff(index.starts)
    rank_sizes = {sizes[rank::ranks].sum() for rank in range(ranks)}
    worker_sizes = (
        sizes[rank::ranks][worker::workers].sum()
        for rank in range(ranks)
        for worker in range(workers)
    )
    is_even = len(rank_sizes) == 1 and not needs.shuffles_samples and len(set(worker_sizes)) == 1
    is_small = index.size < _MIN_FILTERED_BATCHES * needs.batches.size * ranks * workers
    if is_even or (needs.is_filtered and not needs.batches.keeps_partial and is_small):
        return list(consumer.whole_shards(shards)), Consumer(), True
    if len(rank_sizes) == 1:
        return shards[consumer.rank :: ranks], consumer._replace(rank=0, ranks=1), False
    # The last shard, which is usually short, stays at the end.
    dealt = [shard for rank in range(ranks) for shard in shards[rank:-1:ranks]]
    return dealt + shards[-1:], consumer, False


def _size(pieces: list[range]) -> int:
    return sum(map(len, pieces))


def _cut(pieces: list[range], positions: range) -> list[range]:
    """Return the slice `positions` of the concatenated ranges `pieces`, as a list of ranges."""
    parts, offset = [], 0
    for piece in pieces:
        parts.append(piece[max(positions.start - offset, 0) : max(positions.stop - offset, 0)])
        offset += len(piece)
    return list(filter(None, parts))


class _Pieces(Ranges):
    """A subset of the samples in `parent`, given as ranges of positions in any order."""

    def __init__(self, parent: Selection, pieces: list[range]) -> None:
        starts, stops = np.array([(p.start, p.start + len(p)) for p in pieces]).reshape(-1, 2).T
        super().__init__(parent, starts.astype(np.int64), stops.astype(np.int64))
        self.ascending = False
