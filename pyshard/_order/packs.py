"""Turns batches of packs, which are lists of samples, into batches of their samples."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._order.plans import BatchPlan, EpochOffset, Plans


class Packs(NamedTuple):
    """The packs of one dataset. A mix has one of these for each of its datasets."""

    members: NDArray[Any]  # The indices of all samples, pack by pack.
    starts: NDArray[Any]  # Each pack's first place in `members`, and then the sample count.


@dataclasses.dataclass(frozen=True)
class PackPlans(Plans):
    """`of_packs` numbers packs as other plans number samples, and so do the epoch's positions."""

    of_packs: Plans
    packs: Sequence[Packs]

    @classmethod
    def of(cls, plans: Plans, packs: Sequence[Packs]) -> "PackPlans":
        bounds = 0, *np.cumsum([len(each.members) for each in packs]).tolist()
        mean = bounds[-1] // max(plans.source_bounds[-1], 1)
        size = plans.batch_size * max(mean, 1)
        return cls(plans.steps, plans.epoch, size, bounds, plans.shuffle, plans, packs)

    def at(self, step: int) -> BatchPlan:
        plan = self.of_packs.at(step)
        members = list(map(self._members, plan.indices.tolist()))
        sizes = np.array(list(map(len, members)))
        places = np.concatenate([np.arange(size, dtype=np.uint64) for size in sizes])
        return plan._replace(
            indices=np.concatenate(members),
            seeds=_core.draw_seeds(np.repeat(plan.seeds, sizes), 0, places),
            valid=np.repeat(plan.valid, sizes),
            source_bounds=self.source_bounds,
            pack_sizes=sizes,
        )

    def windows_at(self, step: int) -> Ints:
        sizes = self.at(step).pack_sizes
        assert sizes is not None
        return np.repeat(np.resize(self.of_packs.windows_at(step), len(sizes)), sizes)

    def offset_at(self, step: int, taken: int = 0) -> EpochOffset:
        return self.of_packs.offset_at(step, taken)

    def sampled_indices(self, seed: int) -> list[Any]:
        return self.of_packs.over(self.steps).sampled_indices(seed)

    def _members(self, pack: int) -> Ints:
        firsts = self.of_packs.source_bounds
        source = int(np.searchsorted(firsts, pack, "right")) - 1
        (members, starts), own = self.packs[source], pack - firsts[source]
        return members[starts[own] : starts[own + 1]].astype(np.int64) + self.source_bounds[source]
