"""Orders an epoch so that each batch comes from one bucket: samples of one shape or label.

Each bucket is permuted and cut into global batches, and then the batches of all buckets are
permuted together. A position in this order counts those batches instead of samples. Saved resume
states depend on every random draw in this file. `bucket_draws.py` has the order for weights.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.errors import warn
from pyshard._order.bucket_draws import Draws, Stream
from pyshard._order.order import Length, Order
from pyshard._order.plans import (
    SPARES,
    BatchPlan,
    BatchShape,
    EpochOffset,
    Plans,
    SampledIndex,
    gathered_rows,
)

# The permutations take their seeds from positions that no sample has, starting with this one.
_PERMUTATION_POSITION = 2**63


class Bucketing(NamedTuple):
    """The division of a dataset into buckets, which are groups of samples of one shape or label.

    Every attribute that is a sequence, except `members`, has one entry for each bucket.
    """

    members: NDArray[Any]  # The indices of all samples, sorted by bucket.
    counts: Ints
    labels: Sequence[Any]
    shapes: Sequence[BatchShape | None]
    batch_sizes: Sequence[int | None]  # None means the loader's batch size.
    are_global: bool  # True if those sizes are over all ranks.


@dataclasses.dataclass(frozen=True)
class BucketPlans(Plans):
    buckets: Bucketing
    starts: Ints  # Where each bucket starts in `members`, followed by the number of samples.
    sizes: Ints  # Each bucket's batch size per rank.
    ends: Ints  # The cumulative numbers of batches in the buckets.
    consumed: int  # The number of the epoch's batches that come before step 0.
    seed: int
    ranks: tuple[int, int]
    is_gathered: bool

    is_scattered = True

    def at(self, step: int) -> BatchPlan:
        return self._picks(step)[0]

    def offset_at(self, step: int, taken: int = 0) -> EpochOffset:
        return EpochOffset(self.epoch, min(self.consumed + step, int(self.ends[-1])))

    def sampled_indices(self, seed: int) -> list[list[int]]:
        return list(map(self._sampled_batch, self.steps))

    def _sampled_batch(self, step: int) -> list[int]:
        plan, positions = self._picks(step)
        rows = zip(plan.indices.tolist(), positions.tolist(), plan.valid.tolist(), strict=True)
        bucket = plan.shape, plan.spares
        return [SampledIndex(i, self.seed, self.epoch, at, valid, bucket) for i, at, valid in rows]

    def _picks(self, step: int) -> tuple[BatchPlan, Ints]:
        """Choose the samples of this rank's batch number `step`.

        Returns the batch's `BatchPlan`, and each sample's position in the epoch, from which its
        random seed is computed.
        """
        (number,) = self._permuted(int(self.ends[-1]), 0, np.array([self.consumed + step]))
        bucket = int(np.searchsorted(self.ends, number, "right"))
        start, stop = self.starts[bucket : bucket + 2].tolist()
        (rank, world_size), count = self.ranks, stop - start
        global_size = int(self.sizes[bucket]) * world_size
        first = int(number - (self.ends[bucket - 1] if bucket else 0)) * global_size
        real = min(global_size, count - first)
        if self.is_gathered:
            rows = gathered_rows(real, global_size // world_size, self.ranks, bool(self.shuffle))
        else:
            rows = range(rank, real + -real % world_size, world_size)
        own, per_rank = first + np.arange(rows.start, rows.stop, rows.step), len(rows)
        spare = first + global_size + np.arange(min(SPARES, count))
        offsets = self._permuted(count, 1 + bucket, np.concatenate([own, spare]) % count)
        indices = self.buckets.members[start + offsets].astype(np.int64)
        # The positions of padding come after the positions of all real samples.
        padding = self.starts[-1] + bucket * world_size + own - count
        positions = np.where(own < count, start + own, padding)
        plan = BatchPlan(
            indices[:per_rank],
            _core.draw_seeds(self.seed, self.epoch, positions.astype(np.uint64)),
            own < count,
            step=step,
            end=self.offset_at(step + 1),
            shape=self.buckets.shapes[bucket],
            spares=indices[per_rank:],
            remainder=real if self.is_gathered and real < per_rank * world_size else 0,
        )
        return plan, positions

    def _permuted(self, size: int, stream: int, positions: Ints) -> Ints:
        if not self.shuffle:
            return positions
        seed = _core.draw_seed(self.seed, self.epoch, _PERMUTATION_POSITION + stream)
        return _core.permute(size, seed, positions)


@dataclasses.dataclass(frozen=True)
class DrawnPlans(BucketPlans):
    """Batches that are all full, because each bucket starts again when it runs out."""

    draws: Draws

    def _picks(self, step: int) -> tuple[BatchPlan, Ints]:
        number, (rank, world_size) = self.consumed + step, self.ranks
        bucket, places = self.draws.batch(self.epoch, number)
        indices, size = self.buckets.members[places].astype(np.int64), self.draws.sizes[bucket]
        rows = np.arange(rank, size, world_size)
        if self.is_gathered:
            rows = np.array(gathered_rows(size, size // world_size, self.ranks, bool(self.shuffle)))
        positions = number * max(self.draws.sizes) + rows
        plan = BatchPlan(
            indices[rows],
            _core.draw_seeds(self.seed, self.epoch, positions.astype(np.uint64)),
            np.ones(len(rows), np.bool_),
            step=step,
            end=self.offset_at(step + 1),
            shape=self.buckets.shapes[bucket],
            spares=np.unique(indices),
        )
        return plan, positions


class BucketOrder(Order, ABC):
    """A sample order in which each batch comes from one bucket: samples of one shape or label.

    A subclass implements `bucketing` to say which samples each bucket has.
    """

    yields_batches = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.repeats > 1:
            raise ValueError(
                "repeats cannot be used with buckets. Call buckets() on a subset(), which may "
                "repeat indices"
            )
        if not isinstance(self.shuffle, bool):
            warn(
                "with buckets, Blocks means shuffle=True: shuffle=Blocks() cannot read "
                "neighbouring samples together, because the samples of a bucket are not stored "
                "next to each other. Pass shuffle=True to get the same order without this warning"
            )
            vars(self).update(shuffle=True)

    @abstractmethod
    def bucketing(self) -> Bucketing: ...

    @abstractmethod
    def streams(self) -> Sequence[Stream]: ...

    @property
    def _is_drawn(self) -> bool:
        return bool(self.samples_per_epoch or self.sources() or self.is_weighted)

    def _draws(self) -> Draws:
        known: dict[int, Draws] = vars(self).setdefault("_draws_by_world_size", {})
        if (ranks := self.world_size) not in known:
            sizes = (self._batch_sizes() * ranks).tolist()
            samples = self.samples_per_epoch or len(self.dataset)
            known[ranks] = Draws(self.streams(), sizes, samples, bool(self.shuffle), self.seed)
        return known[ranks]

    def _batch_sizes(self) -> Ints:
        """Return each bucket's batch size per rank."""
        buckets = self.bucketing()
        ranks = self.world_size if buckets.are_global else 1
        for label, size in zip(buckets.labels, buckets.batch_sizes, strict=True):
            if size and size % ranks:
                raise ValueError(
                    f"the global_batch_size of bucket {label!r} is {size}, which {ranks} ranks "
                    f"cannot share equally. Make it a multiple of {ranks}"
                )
        sizes = [size // ranks if size else self.batch_size for size in buckets.batch_sizes]
        return np.array(sizes, np.int64)

    @property
    def global_batch_size(self) -> int:
        buckets = self.bucketing()
        if buckets.are_global and all(buckets.batch_sizes):  # The loader's own size has no effect.
            return max(filter(None, buckets.batch_sizes), default=1)
        return super().global_batch_size

    def _batch_counts(self) -> Ints:
        counts, global_size = self.bucketing().counts, self._batch_sizes() * self.world_size
        return counts // global_size if self.drop_last else -(-counts // global_size)

    @property
    def epoch_size(self) -> int:
        return self._draws().steps if self._is_drawn else int(self._batch_counts().sum())

    def length(self, position: int = 0) -> Length:
        return Length(steps := self.epoch_size - position, steps)

    def _plans(self, start: EpochOffset) -> BucketPlans:
        buckets, sizes = self.bucketing(), self._batch_sizes()
        counts = [self.epoch_size] if self._is_drawn or not len(sizes) else self._batch_counts()
        common = (
            range(self.length(start.position).steps),
            start.epoch,
            int(sizes.max(initial=1)),
            (0, len(self.dataset)),
            self.shuffle,
            buckets,
            np.append(0, np.cumsum(buckets.counts)),
            sizes,
            np.cumsum(counts),
            start.position,
            self.seed,
            self.ranks.resolve(),
            self.is_gathered,
        )
        return DrawnPlans(*common, self._draws()) if self._is_drawn else BucketPlans(*common)

    def warn_if_empty(self) -> None:
        buckets = self.bucketing()
        if not self._is_drawn and len(too_small := np.flatnonzero(self._batch_counts() == 0)):
            labels = [buckets.labels[number] for number in too_small[:5]]
            warn(
                f"with drop_last=True, {buckets.counts[too_small].sum():,} samples are never "
                f"loaded, because their {len(too_small)} buckets, such as {labels}, cannot fill a "
                "global batch. Use fewer buckets, a smaller batch_size for those buckets, or "
                "drop_last=False"
            )
        elif len(self.dataset) == 0:
            warn("the dataset has no samples, so the epoch is empty")

    def _extra_state(self) -> dict[str, Any]:
        global_size = self._batch_sizes() * self.world_size
        batches = _core.hash_bytes(global_size.astype("<i8").tobytes() + bytes([self.drop_last]))
        return {"steps": self.epoch_size, "batches": f"{batches:016x}"}

    def _resumed_position(self, state: Mapping[str, Any], position: int) -> int:
        if position and position >= state["steps"]:
            return self.epoch_size
        if position and state["batches"] != self._extra_state()["batches"]:
            raise ValueError(
                "a loader with buckets can resume in mid-epoch only with the same global batch "
                "sizes and drop_last. The state has "
                f"global_batch_size={state['global_batch_size']} and "
                f"drop_last={state['drop_last']}. Keep the product of each batch size and the "
                "world size unchanged, as buckets(global_batch_size=...) does, or start a new "
                "epoch without the state"
            )
        return position

    def changes_steps(self, state: Mapping[str, Any]) -> bool:
        return False
