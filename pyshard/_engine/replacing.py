"""Which samples stand in for a bad one, and telling the user."""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from pyshard._base.errors import ShardError, logger
from pyshard._order.plans import SPARES, BatchPlan
from pyshard._table.selection import Selection

FAILURES_IN_A_ROW_LIMIT = 100


def stand_ins(selection: Selection, plan: BatchPlan, row: int) -> Iterator[BatchPlan]:
    """A plan for each sample to try: the next of the view, of a mix's source or of a bucket."""
    index, seeds = int(plan.indices[row]), plan.seeds[row : row + 1]
    if plan.spares is None:
        others = _following(selection, index, plan.source_bounds or (0, selection.size))
    else:
        spares = plan.spares[plan.spares != index]
        others = iter(np.roll(spares, int(seeds[0]) % max(len(spares), 1)).tolist())
    for other in itertools.islice(others, FAILURES_IN_A_ROW_LIMIT - 1):
        yield BatchPlan(np.array([other]), seeds, np.zeros(1, np.bool_), shape=plan.shape)
    if plan.spares is not None and len(plan.spares) < SPARES:
        # All of a small bucket is bad, and so is this batch. Each row takes the same other sample.
        others = _following(selection, int(plan.spares.min()), (0, selection.size))
        for other in itertools.islice(others, FAILURES_IN_A_ROW_LIMIT - 1):
            yield BatchPlan(np.array([other]), seeds, np.zeros(1, np.bool_))


def _following(selection: Selection, index: int, bounds: Sequence[int]) -> Iterator[int]:
    following = bisect.bisect_right(bounds, index)
    first, stop, other = bounds[following - 1], bounds[following], index
    while True:
        if other + 1 == stop or (other := selection.first_drawn(other + 1)) == stop:
            other = selection.first_drawn(first)
        if other == index:
            return
        yield other


class ReplacementLog:
    """Logs the first replacements, and then ever fewer."""

    _ALL_UP_TO = 20

    def __init__(self, verb: str = "replaced") -> None:
        self.count = 0
        self._verb = verb

    def add(self, failures: Sequence[ShardError]) -> None:
        for failure in failures:
            self.count += 1
            if self.count <= self._ALL_UP_TO:
                logger.warning("%s a bad sample: %s", self._verb, failure)
            elif self.count.bit_count() == 1:
                logger.warning(
                    "%s %d bad samples so far; the latest: %s", self._verb, self.count, failure
                )
            else:
                logger.debug("%s a bad sample: %s", self._verb, failure)
