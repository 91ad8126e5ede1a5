"""Batch plans, which say which samples each batch holds and which random seeds they get."""

import dataclasses
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._order.blocks import Blocks

SPARES = 64  # The maximum number of samples that a plan lists as replacements for bad samples.


class EpochOffset(NamedTuple):
    """An epoch, and the number of its samples that all ranks together have consumed.

    With buckets, the number counts global batches instead of samples.
    """

    epoch: int
    position: int


class BatchShape(NamedTuple):
    """The height and width that the images of one field have in every sample of a batch."""

    field: Any
    size: tuple[int, int]


class BatchPlan(NamedTuple):
    """Describes one batch to load: the indices of its samples, their random seeds and padding.

    Attributes:
        seeds: The seed of each sample's random augmentation.
        valid: False for samples that are only padding.
        from_order: True if the seeds were computed from positions in an epoch.
        source_bounds: The index at which each dataset of a `mix` starts, followed by the total
            length. A sample that fails to load is replaced by one from the same dataset.
        end: The epoch and position after every rank has received this batch.
        spares: The only samples that may replace one that fails to load, such as others of the same
            image shape. None means that any sample may.
        remainder: For `GatheredPlans`, the row at which the padding starts when the batches of all
            ranks are concatenated. It is 0 if there is no padding.
        pack_sizes: For a batch of packs, the number of consecutive samples in each.
    """

    indices: Ints
    seeds: NDArray[np.uint64]
    valid: NDArray[np.bool_]
    from_order: bool = True
    source_bounds: tuple[int, ...] | None = None
    step: int = 0
    end: EpochOffset = EpochOffset(0, 0)
    shape: BatchShape | None = None
    spares: Ints | None = None
    remainder: int = 0
    pack_sizes: Ints | None = None

    def seed_generators(self) -> None:
        """Seed the global random generators, so that Python transforms are reproducible too.

        Call this only in a worker process, where no other code uses those generators.
        """
        if self.from_order:
            seed = int(self.seeds[0])
            random.seed(seed)
            np.random.seed([seed & 0xFFFFFFFF, seed >> 32])
            torch.default_generator.manual_seed(seed)


class SampledIndex(int):
    """An int from a sampler that also carries the seed, the epoch and its position in the epoch.

    The dataset uses those to seed the sample's random augmentation.
    """

    seed: int
    epoch: int
    position: int
    valid: bool
    bucket: tuple[BatchShape | None, Ints | None] | None  # The `shape` and `spares` of its plan.

    def __new__(
        cls, index: int, seed: int, epoch: int, position: int, valid: bool, bucket: Any = None
    ) -> "SampledIndex":
        self = super().__new__(cls, index)
        self.seed, self.epoch, self.position, self.valid = seed, epoch, position, valid
        self.bucket = bucket
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = int(self), self.seed, self.epoch, self.position, self.valid, self.bucket
        return SampledIndex, arguments


def plan_for_indices(indices: Ints, given: Sequence[Any], is_random: bool) -> BatchPlan:
    """Return a `BatchPlan` (indices and random seeds) for samples that a user or a sampler chose.

    Args:
        indices: The indices of the samples.
        given: The same samples as they were passed in. A `SampledIndex` supplies its own seed.
        is_random: True if the dataset has random transforms. Samples that were given as plain
            indices then get their seeds from torch's global generator.
    """
    count = len(indices)
    sampled = [(row, index) for row, index in enumerate(given) if isinstance(index, SampledIndex)]
    seeds, valid = np.zeros(count, np.uint64), np.ones(count, np.bool_)
    if is_random and len(sampled) < count:
        seeds[:] = torch.randint(2**63 - 1, (count,), device="cpu").numpy()
    for row, index in sampled:
        seeds[row] = _core.draw_seed(index.seed, index.epoch, index.position)
        valid[row] = index.valid
    bucket = sampled[0][1].bucket if len(sampled) == count > 0 else None
    is_one_bucket = bucket is not None and all(index.bucket is bucket for _, index in sampled)
    shape, spares = bucket if bucket and (is_one_bucket or bucket[0] is None) else (None, None)
    return BatchPlan(indices, seeds, valid, len(sampled) == count, shape=shape, spares=spares)


@dataclasses.dataclass(frozen=True)
class Plans(ABC):
    """A sequence of one rank's batches in an epoch. A step is the number of a batch.

    `at(step)` computes on demand which samples that batch holds.
    """

    steps: range
    epoch: int
    batch_size: int  # The maximum, if the batches differ in size.
    source_bounds: tuple[int, ...]  # As in `BatchPlan`.
    shuffle: bool | Blocks

    # True if samples that are stored next to each other are never loaded together.
    is_scattered: ClassVar[bool] = False

    def over(self, steps: range) -> "Plans":
        return dataclasses.replace(self, steps=steps)

    @abstractmethod
    def at(self, step: int) -> BatchPlan: ...

    def windows_at(self, step: int) -> Ints:
        """For each sample of batch `step`, return the number of its shuffle window.

        A window is a group of samples that ``shuffle=Blocks()`` reads and shuffles together.
        """
        raise TypeError("samples are shuffled in windows only with shuffle=Blocks()")

    @abstractmethod
    def offset_at(self, step: int, taken: int = 0) -> EpochOffset:
        """Return the epoch and position to resume from after `taken` samples of batch `step`."""

    @abstractmethod
    def sampled_indices(self, seed: int) -> list[Any]:
        """Return the sample indices of these batches for a sampler: flat, or a list per batch."""


@dataclasses.dataclass(frozen=True)
class SharePlans(Plans):
    """One rank's batches in an epoch whose samples are dealt to the ranks in turn, like cards."""

    share: _core.Share
    is_weighted: bool

    def at(self, step: int) -> BatchPlan:
        (indices, _, seeds, valid), remainder = self._picks(step)
        end = self.offset_at(step + 1)
        return BatchPlan(
            indices, seeds, valid, True, self.source_bounds, step, end, remainder=remainder
        )

    def windows_at(self, step: int) -> Ints:
        return self.share.windows(step * self.batch_size, self.batch_size)

    def offset_at(self, step: int, taken: int = 0) -> EpochOffset:
        samples = min(step * self.batch_size + taken, self.share.samples)
        return EpochOffset(self.epoch, self.share.consumed_after(samples))

    def sampled_indices(self, seed: int) -> list[int]:
        first, count = self.steps.start * self.batch_size, len(self.steps) * self.batch_size
        return self._sampled(seed, self.share.picks(first, count))

    def _picks(self, step: int) -> tuple[Any, int]:
        """Choose the samples of this rank's batch number `step`.

        The first result is four arrays: each sample's index in the dataset, its position in the
        epoch, its random seed, and False if it is only padding. The second result is the row at
        which padding starts if all ranks' batches are concatenated, or 0.
        """
        return self.share.picks(step * self.batch_size, self.batch_size), 0

    def _sampled(self, seed: int, picks: Sequence[NDArray[Any]]) -> list[int]:
        indices, positions, _, valid = picks
        # The dataset does not know the sampler's weights, so it cannot choose replacements itself.
        batch = (None, indices[:SPARES]) if self.is_weighted and len(indices) > 1 else None
        rows = zip(indices.tolist(), positions.tolist(), valid.tolist(), strict=True)
        return [SampledIndex(i, seed, self.epoch, at, is_valid, batch) for i, at, is_valid in rows]


@dataclasses.dataclass(frozen=True)
class GatheredPlans(SharePlans):
    """One rank's batches, arranged so that padding comes last when all ranks' are concatenated.

    accelerate's `gather_for_metrics` needs that, because it cuts the padding off the end. At each
    step, the ranks together get the same samples and seeds as with `SharePlans`. Only the
    assignment to ranks differs, so both classes have the same resume states.
    """

    whole_epoch: _core.Share  # The epoch from its start, as a job with one rank would load it.
    ranks: tuple[int, int]

    def sampled_indices(self, seed: int) -> list[int]:
        return [index for step in self.steps for index in self._sampled(seed, self._picks(step)[0])]

    def _picks(self, step: int) -> tuple[Any, int]:
        first, size = self.offset_at(step).position, self.whole_epoch.samples
        real = min(self.batch_size * self.ranks[1], size - first)
        rows = gathered_rows(real, self.batch_size, self.ranks, bool(self.shuffle))
        if rows.step > 1:
            return super()._picks(step)
        if len(rows) * self.ranks[1] == real:
            return self.whole_epoch.picks(first + rows.start, len(rows)), 0
        picks = [self.whole_epoch.picks((first + row) % size, 1) for row in rows]
        indices, positions, seeds, _ = map(np.concatenate, zip(*picks, strict=True))
        return (indices, positions, seeds, np.array(rows) < real), real


def gathered_rows(real: int, batch_size: int, ranks: tuple[int, int], shuffled: bool) -> range:
    """Return the rows of a global batch that one rank loads. Rows from `real` on are padding.

    In a shuffled order the ranks take turns where possible, so that with `Blocks` each rank keeps
    reading its own part of the dataset. In an unshuffled order each rank takes consecutive rows, so
    that the concatenated batches follow the dataset. Those batches are padded to full size, because
    the transformers Trainer weights each rank's loss as if its batch were full.
    """
    rank, world_size = ranks
    if world_size == 1 or (shuffled and real % world_size == 0):
        return range(rank, real, world_size)
    per_rank = -(-real // world_size) if shuffled else batch_size
    return range(rank * per_rank, (rank + 1) * per_rank)
