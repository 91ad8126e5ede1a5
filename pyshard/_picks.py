"""Requests for samples."""

import random
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard._stretch import Parcel, Stretch
from pyshard._views import Ints


class Picks(NamedTuple):
    indices: Ints
    seeds: NDArray[np.uint64]  # Of each sample's augmentation.
    valid: NDArray[np.bool_]
    from_order: bool = True  # Whether the seeds come from positions in an epoch.
    ahead: Mapping[int, list[Stretch] | Parcel] | None = None  # What was read ahead, by part.
    source_bounds: tuple[int, ...] | None = None  # A replacement stays between two of these.

    def seed_generators(self) -> None:
        """Make Python transforms reproducible too. Only for a process that does nothing else."""
        if self.from_order:
            seed = int(self.seeds[0])
            random.seed(seed)
            np.random.seed([seed & 0xFFFFFFFF, seed >> 32])
            torch.default_generator.manual_seed(seed)


def picks_from(share: _core.Share, first: int, count: int) -> Picks:
    indices, _, seeds, valid = share.picks(first, count)
    return Picks(indices, seeds, valid)


class PlacedIndex(int):
    """An index that knows its place in an epoch, from which its augmentation is drawn."""

    seed: int
    epoch: int
    position: int
    valid: bool

    def __new__(
        cls, index: int, seed: int, epoch: int, position: int, valid: bool
    ) -> "PlacedIndex":
        self = super().__new__(cls, index)
        self.seed, self.epoch, self.position, self.valid = seed, epoch, position, valid
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return PlacedIndex, (int(self), self.seed, self.epoch, self.position, self.valid)


def picks_at(indices: Ints, given: Sequence[Any], draws: bool) -> Picks:
    """For `indices`, as the user or a sampler `given` them. Plain ones draw from torch."""
    count = len(indices)
    placed = [(row, index) for row, index in enumerate(given) if isinstance(index, PlacedIndex)]
    seeds, valid = np.zeros(count, np.uint64), np.ones(count, np.bool_)
    if draws and len(placed) < count:
        seeds[:] = torch.randint(2**63 - 1, (count,), device="cpu").numpy()
    for row, index in placed:
        seeds[row] = _core.draw_seed(index.seed, index.epoch, index.position)
        valid[row] = index.valid
    return Picks(indices, seeds, valid, from_order=len(placed) == count)
