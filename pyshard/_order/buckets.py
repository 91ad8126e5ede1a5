"""The order of batches that each come from one bucket.

A bucket is permuted and cut into global batches, and the batches of all buckets are permuted
together. A position counts those batches. Resume states depend on every draw here.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from pyshard import _core
from pyshard._base.errors import warn
from pyshard._base.types import Ints
from pyshard._order.gathered import gathered_rows
from pyshard._order.order import Length, Order
from pyshard._order.plans import SPARES, BatchPlan, Place, PlacedIndex, Plans
from pyshard._order.population import Bucketing

_ORDER_POSITION = 2**63  # No sample has it, so its seed is apart from theirs.


@dataclasses.dataclass(frozen=True)
class BucketPlans(Plans):
    buckets: Bucketing
    starts: Ints  # Of each bucket among the members, and then their number.
    sizes: Ints  # Each bucket's batch size on a rank.
    ends: Ints  # The running sums of the buckets' batches.
    consumed: int
    seed: int
    ranks: tuple[int, int]
    is_gathered: bool

    is_scattered = True

    def at(self, step: int) -> BatchPlan:
        return self._picks(step)[0]

    def place(self, step: int, taken: int = 0) -> Place:
        return Place(self.epoch, min(self.consumed + step, int(self.ends[-1])))

    def placed_indices(self, seed: int) -> list[list[int]]:
        return list(map(self._placed_batch, self.steps))

    def _placed_batch(self, step: int) -> list[int]:
        plan, positions = self._picks(step)
        rows = zip(plan.indices.tolist(), positions.tolist(), plan.valid.tolist(), strict=True)
        bucket = plan.shape, plan.spares
        return [PlacedIndex(i, self.seed, self.epoch, at, valid, bucket) for i, at, valid in rows]

    def _picks(self, step: int) -> tuple[BatchPlan, Ints]:
        (number,) = self._permuted(int(self.ends[-1]), 0, np.array([self.consumed + step]))
        bucket = int(np.searchsorted(self.ends, number, "right"))
        start, stop = self.starts[bucket : bucket + 2].tolist()
        (rank, world_size), count = self.ranks, stop - start
        whole = int(self.sizes[bucket]) * world_size
        first = int(number - (self.ends[bucket - 1] if bucket else 0)) * whole
        real = min(whole, count - first)
        if self.is_gathered:
            rows = gathered_rows(real, whole // world_size, self.ranks, bool(self.shuffle))
        else:
            rows = range(rank, real + -real % world_size, world_size)
        own, each = first + np.arange(rows.start, rows.stop, rows.step), len(rows)
        spare = first + whole + np.arange(min(SPARES, count))
        places = self._permuted(count, 1 + bucket, np.concatenate([own, spare]) % count)
        indices = self.buckets.members[start + places].astype(np.int64)
        # Padding lies past all samples' positions.
        padding = self.starts[-1] + bucket * world_size + own - count
        positions = np.where(own < count, start + own, padding)
        plan = BatchPlan(
            indices[:each],
            _core.draw_seeds(self.seed, self.epoch, positions.astype(np.uint64)),
            own < count,
            step=step,
            end=self.place(step + 1),
            shape=self.buckets.shapes[bucket],
            spares=indices[each:],
            remainder=real if self.is_gathered and real < each * world_size else 0,
        )
        return plan, positions

    def _permuted(self, size: int, stream: int, positions: Ints) -> Ints:
        if not self.shuffle:
            return positions
        seed = _core.draw_seed(self.seed, self.epoch, _ORDER_POSITION + stream)
        return _core.permute(size, seed, positions)


class BucketOrder(Order):
    yields_batches = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samples_per_epoch is not None or self.repeats > 1:
            raise ValueError(
                "an epoch of buckets holds every sample once, so it takes no samples_per_epoch or "
                "repeats. Stop a pass early, or make the buckets of a subset, which may "
                "repeat indices"
            )
        if not isinstance(self.shuffle, bool):
            warn(
                "the samples of a bucket are not neighbours, so Blocks means shuffle=True here, "
                "and each sample is a read of its own"
            )
            vars(self).update(shuffle=True)

    @property
    def _buckets(self) -> Bucketing:
        buckets = self.population.buckets
        assert buckets is not None
        return buckets

    def _sizes(self) -> Ints:
        return np.array([size or self.batch_size for size in self._buckets.batch_sizes], np.int64)

    def _batches(self) -> Ints:
        counts, whole = self._buckets.counts, self._sizes() * self.world_size
        return counts // whole if self.drop_last else -(-counts // whole)

    @property
    def epoch_size(self) -> int:
        return int(self._batches().sum())

    def length(self, position: int = 0) -> Length:
        return Length(steps := self.epoch_size - position, steps)

    def _plans(self, place: Place) -> BucketPlans:
        buckets, sizes = self._buckets, self._sizes()
        return BucketPlans(
            range(self.length(place.position).steps),
            place.epoch,
            int(sizes.max(initial=1)),
            (0, len(self.dataset)),
            self.shuffle,
            buckets,
            np.append(0, np.cumsum(buckets.counts)),
            sizes,
            np.cumsum(self._batches()) if len(sizes) else np.zeros(1, np.int64),
            place.position,
            self.seed,
            self.ranks.resolve(),
            self.is_gathered,
        )

    def warn_if_empty(self) -> None:
        buckets = self._buckets
        if len(never := np.flatnonzero(self._batches() == 0)):
            labels = [buckets.labels[number] for number in never[:5]]
            warn(
                f"with drop_last=True, {buckets.counts[never].sum():,} samples never come: their "
                f"{len(never)} buckets, as {labels}, cannot fill a global batch. Use fewer "
                "buckets, a smaller batch_size for those, or drop_last=False"
            )
        elif len(self.dataset) == 0:
            warn("the dataset has no samples, so the epoch is empty")

    def more_state(self) -> dict[str, Any]:
        whole = self._sizes() * self.world_size
        batches = _core.hash_bytes(whole.astype("<i8").tobytes() + bytes([self.drop_last]))
        return {"steps": self.epoch_size, "batches": f"{batches:016x}"}

    def place_in(self, state: Mapping[str, Any], epoch: int, position: int) -> Place:
        if position and position >= state["steps"]:
            return Place(epoch, self.epoch_size)
        if position and state["batches"] != self.more_state()["batches"]:
            raise ValueError(
                "buckets resume in mid-epoch only with the same global batch sizes and drop_last; "
                f"the state has global_batch_size={state['global_batch_size']} and "
                f"drop_last={state['drop_last']}. Keep each batch size times the number of "
                "ranks as it was, or start a new epoch without the state"
            )
        return Place(epoch, position)

    def changes_steps(self, state: Mapping[str, Any]) -> bool:
        return False
