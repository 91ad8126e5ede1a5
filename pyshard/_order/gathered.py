"""Steps dealt for a framework that joins the ranks' batches, and cuts padding off the end.

A step holds the same samples, with the same draws, as when ranks take turns. So the states of the
two ways are the same.
"""

import dataclasses
from typing import Any

import numpy as np

from pyshard import _core
from pyshard._order.plans import BatchPlan, SharePlans


def gathered_rows(real: int, batch_size: int, ranks: tuple[int, int], shuffled: bool) -> range:
    """Which of a step's `real` samples a rank takes. Those past the last are padding.

    Shuffled ranks take turns if they can, so that each stays in its lane of Blocks. Unshuffled
    batches join in the dataset's order. They are all full, since transformers' Trainer weighs each
    rank's loss as that of a full batch.
    """
    rank, world_size = ranks
    if world_size == 1 or (shuffled and real % world_size == 0):
        return range(rank, real, world_size)
    each = -(-real // world_size) if shuffled else batch_size
    return range(rank * each, (rank + 1) * each)


@dataclasses.dataclass(frozen=True)
class GatheredPlans(SharePlans):
    whole: _core.Share  # The epoch from its start, as a single rank would have it.
    ranks: tuple[int, int]

    def at(self, step: int) -> BatchPlan:
        (indices, _, seeds, valid), remainder = self._picks(step)
        end = self.place(step + 1)
        return BatchPlan(
            indices, seeds, valid, True, self.source_bounds, step, end, remainder=remainder
        )

    def placed_indices(self, seed: int) -> list[int]:
        return [index for step in self.steps for index in self._placed(seed, self._picks(step)[0])]

    def _picks(self, step: int) -> tuple[Any, int]:
        first, size = self.place(step).position, self.whole.samples
        real = min(self.batch_size * self.ranks[1], size - first)
        rows = gathered_rows(real, self.batch_size, self.ranks, bool(self.shuffle))
        if rows.step > 1:
            return self.share.picks(step * self.batch_size, self.batch_size), 0
        if len(rows) * self.ranks[1] == real:
            return self.whole.picks(first + rows.start, len(rows)), 0
        picks = [self.whole.picks((first + row) % size, 1) for row in rows]
        indices, positions, seeds, _ = map(np.concatenate, zip(*picks, strict=True))
        return (indices, positions, seeds, np.array(rows) < real), real
