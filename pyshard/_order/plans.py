"""What an order yields: plans of batches, and indices that know their place."""

import dataclasses
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.types import Ints
from pyshard._order.blocks import Blocks

SPARES = 64  # How many samples of its bucket a batch may take replacements from.


class Place(NamedTuple):
    epoch: int
    position: int  # How many of the epoch's positions all ranks together have been handed.


class BatchShape(NamedTuple):
    """The height and width that one field has in all samples of a batch."""

    field: Any
    size: tuple[int, int]


class BatchPlan(NamedTuple):
    """Which samples make a batch. Nothing downstream works out a position again."""

    indices: Ints
    seeds: NDArray[np.uint64]  # Of each sample's augmentation.
    valid: NDArray[np.bool_]
    from_order: bool = True  # Whether the seeds come from positions in an epoch.
    source_bounds: tuple[int, ...] | None = None  # A replacement stays between two of these.
    step: int = 0
    end: Place = Place(0, 0)  # Where the epoch stands once every rank has had its batch.
    shape: BatchShape | None = None
    spares: Ints | None = None  # In a batch of one bucket, the samples to take replacements from.
    remainder: int = (
        0  # In a gathered order, where the padding starts in all ranks' joined batches.
    )

    def seed_generators(self) -> None:
        """Make Python transforms reproducible too. Only for a process that does nothing else."""
        if self.from_order:
            seed = int(self.seeds[0])
            random.seed(seed)
            np.random.seed([seed & 0xFFFFFFFF, seed >> 32])
            torch.default_generator.manual_seed(seed)


class PlacedIndex(int):
    """An index that knows its place in an epoch, from which its augmentation is drawn."""

    seed: int
    epoch: int
    position: int
    valid: bool
    bucket: tuple[BatchShape | None, Ints | None] | None  # Its plan's shape and spares.

    def __new__(
        cls, index: int, seed: int, epoch: int, position: int, valid: bool, bucket: Any = None
    ) -> "PlacedIndex":
        self = super().__new__(cls, index)
        self.seed, self.epoch, self.position, self.valid = seed, epoch, position, valid
        self.bucket = bucket
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return PlacedIndex, (
            int(self),
            self.seed,
            self.epoch,
            self.position,
            self.valid,
            self.bucket,
        )


@dataclasses.dataclass(frozen=True)
class Plans(ABC):
    """Some steps of a rank's share of an epoch. A batch's plan is made when it is asked for."""

    steps: range
    epoch: int
    batch_size: int  # The largest.
    source_bounds: tuple[int, ...]  # The index of each source's first sample, and then the length.
    shuffle: bool | Blocks

    is_scattered: ClassVar[bool] = False  # Whether samples never come with their neighbours.

    def over(self, steps: range) -> "Plans":
        return dataclasses.replace(self, steps=steps)

    @abstractmethod
    def at(self, step: int) -> BatchPlan: ...

    def windows_at(self, step: int) -> Ints:
        """Under Blocks, a number for each sample that names its round and its window."""
        raise TypeError("this order has no Blocks")

    @abstractmethod
    def place(self, step: int, taken: int = 0) -> Place:
        """Where the epoch stands after the steps before `step`, and `taken` more samples."""

    @abstractmethod
    def placed_indices(self, seed: int) -> list[Any]:
        """What a sampler yields for these steps: indices or, for buckets, a list for each step."""


@dataclasses.dataclass(frozen=True)
class SharePlans(Plans):
    share: _core.Share
    is_weighted: bool

    def at(self, step: int) -> BatchPlan:
        indices, _, seeds, valid = self.share.picks(step * self.batch_size, self.batch_size)
        return BatchPlan(
            indices, seeds, valid, True, self.source_bounds, step, self.place(step + 1)
        )

    def windows_at(self, step: int) -> Ints:
        return self.share.windows(step * self.batch_size, self.batch_size)

    def place(self, step: int, taken: int = 0) -> Place:
        samples = min(step * self.batch_size + taken, self.share.samples)
        return Place(self.epoch, self.share.consumed_after(samples))

    def placed_indices(self, seed: int) -> list[int]:
        first, count = self.steps.start * self.batch_size, len(self.steps) * self.batch_size
        return self._placed(seed, self.share.picks(first, count))

    def _placed(self, seed: int, picks: Sequence[NDArray[Any]]) -> list[int]:
        indices, positions, _, valid = picks
        # The dataset does not know the sampler's weights, so it cannot choose replacements itself.
        batch = (None, indices[:SPARES]) if self.is_weighted and len(indices) > 1 else None
        rows = zip(indices.tolist(), positions.tolist(), valid.tolist(), strict=True)
        return [PlacedIndex(i, seed, self.epoch, at, is_valid, batch) for i, at, is_valid in rows]


def plan_of(indices: Ints, given: Sequence[Any], draws: bool) -> BatchPlan:
    """For `indices`, as the user or a sampler `given` them. Plain ones draw from torch."""
    count = len(indices)
    placed = [(row, index) for row, index in enumerate(given) if isinstance(index, PlacedIndex)]
    seeds, valid = np.zeros(count, np.uint64), np.ones(count, np.bool_)
    if draws and len(placed) < count:
        seeds[:] = torch.randint(2**63 - 1, (count,), device="cpu").numpy()
    for row, index in placed:
        seeds[row] = _core.draw_seed(index.seed, index.epoch, index.position)
        valid[row] = index.valid
    bucket = placed[0][1].bucket if len(placed) == count > 0 else None
    is_one = bucket is not None and all(index.bucket is bucket for _, index in placed)
    shape, spares = bucket if bucket and (is_one or bucket[0] is None) else (None, None)
    return BatchPlan(indices, seeds, valid, len(placed) == count, shape=shape, spares=spares)
