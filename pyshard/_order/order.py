"""The settings that decide the order, and the rank that they apply to."""

import dataclasses
import itertools
import math
import os
import sys
import traceback
from collections.abc import Mapping, Sized
from typing import Any

import torch.distributed
from torch.utils.data import get_worker_info

from pyshard import _core
from pyshard._base import checks
from pyshard._base.errors import warn
from pyshard._order.blocks import Blocks, check_shuffle, completed, default_run
from pyshard._order.epochs import NOT_NEIGHBOURS, SHARED_LANES, Epochs
from pyshard._order.gathered import GatheredPlans
from pyshard._order.plans import Place, Plans, SharePlans
from pyshard._order.population import Population, population_of


class Order:
    yields_batches = False  # Whether a face that gives single samples must give batches here.
    is_gathered = False

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        shuffle: bool | Blocks,
        seed: int,
        drop_last: bool,
        samples_per_epoch: int | None,
        rank: int | None,
        world_size: int | None,
        repeats: int = 1,
    ) -> None:
        self.dataset = dataset
        self.batch_size = checks.integer("batch_size", batch_size, 1, 2**31)
        self.shuffle = check_shuffle(shuffle)
        self.seed = checks.integer("seed", seed, 0, 2**64 - 1)
        self.drop_last = checks.flag("drop_last", drop_last)
        self.samples_per_epoch = checks.optional_integer("samples_per_epoch", samples_per_epoch, 1)
        if samples_per_epoch is not None and len(dataset) == 0:
            raise ValueError("samples_per_epoch needs a dataset with at least one sample")
        self.repeats = checks.integer("repeats", repeats, 1, 2**31)
        self._world_size = checks.optional_integer("world_size", world_size, 1, 2**24)
        self._rank = checks.optional_integer("rank", rank, 0, (self._world_size or 2**24) - 1)
        self._parent_ranks: tuple[int, int] | None = None
        self.epochs = Epochs()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so it learns the ranks from its parent.
        return {**self.__dict__, "_parent_ranks": _ranks_of_group()}

    @property
    def population(self) -> Population:
        return population_of(self.dataset)

    def ranks(self) -> tuple[int, int]:
        """This rank and the world size. They are asked anew each time: the group may come late."""
        rank, world_size = self._rank, self._world_size
        if rank is None or world_size is None:
            from_parent = self._parent_ranks if get_worker_info() is not None else None
            found = _ranks_of_group() or from_parent or _ranks_of_environment()
            if rank is None and world_size not in (None, 1, found[1]):
                raise ValueError(
                    f"world_size={world_size} is not the job's, {found[1]}, so give rank= too"
                )
            world_size = world_size or found[1]
            rank = min(found[0], world_size - 1) if rank is None else rank
        if rank >= world_size:
            raise ValueError(f"rank={rank} is not below the world size, {world_size}; give both")
        return rank, world_size

    def gather(self, ranks: tuple[int, int], *, splits_batches: bool) -> None:
        """Deal for a framework that joins the batches of `ranks`. Ranks that were given stay."""
        if self._rank is None and self._world_size is None:
            self._rank, self._world_size = ranks
        if splits_batches and not self.is_gathered:
            if self.batch_size % (world_size := self.ranks()[1]):
                raise ValueError(
                    f"with split_batches=True, batch_size={self.batch_size} counts over all "
                    f"{world_size} ranks, so make it a multiple of {world_size}"
                )
            self.batch_size //= world_size
        self.is_gathered = True

    @property
    def blocks(self) -> Blocks | None:
        """The blocks with all their values: as given, else as loaded, else by default."""
        if not isinstance(self.shuffle, Blocks):
            return None
        saved = self.epochs.saved_blocks
        return completed(
            self.shuffle,
            saved
            or Blocks(run=default_run(self.population.bytes_per_sample), lanes=self._stride()),
        )

    def _stride(self) -> int:
        """After how many turns the ranks are dealt the same ones again."""
        world_size = self.ranks()[1]
        return world_size // math.gcd(world_size, self.repeats)

    def share(self, place: Place) -> _core.Share:
        """This rank's part of the epoch from `place` on."""
        return self._share(place, *self.ranks(), self.drop_last)

    def _share(self, place: Place, rank: int, world_size: int, drop_last: bool) -> _core.Share:
        blocks = self.blocks
        population = self.population
        return _core.Share(
            dataset_size=population.size,
            epoch_size=self.epoch_size,
            shuffle=bool(self.shuffle),
            seed=self.seed,
            drop_last=drop_last,
            batch_size=self.batch_size,
            rank=rank,
            world_size=world_size,
            epoch=place.epoch,
            consumed=place.position,
            blocks=None if blocks is None else dataclasses.astuple(blocks),
            sources=population.sources,
            sample_weights=tuple(population.sample_weights),
            repeats=self.repeats,
        )

    def plans(self, place: Place) -> Plans:
        """This rank's batches from `place` on."""
        share, population = self.share(place), self.population
        sizes = [size for size, _ in population.sources] or [population.size]
        bounds = 0, *itertools.accumulate(sizes)
        parts = range(share.steps), place.epoch, self.batch_size, bounds, self.shuffle, share
        if not self.is_gathered:
            return SharePlans(*parts)
        return GatheredPlans(*parts, self._share(Place(place.epoch, 0), 0, 1, False), self.ranks())

    def full_share(self) -> _core.Share:
        return self.share(Place(0, 0))

    def is_end(self, place: Place) -> bool:
        return place.position > 0 and self.share(place).samples == 0

    def global_batch_size(self) -> int:
        return self.batch_size * self.ranks()[1]

    def more_state(self) -> dict[str, Any]:
        """What a state of this order holds, beyond those of all."""
        return {}

    def place_in(self, state: Mapping[str, Any], epoch: int, position: int) -> Place:
        """Where a state of the same dataset and shuffle goes on."""
        place = Place(epoch, checks.integer("the state's position", position, 0, self.epoch_size))
        # A finished epoch stays finished, even if its dropped tail would now fill a batch.
        if self._was_end(state) and not self.is_end(place):
            return Place(epoch, self.epoch_size)
        return place

    def changes_steps(self, state: Mapping[str, Any]) -> bool:
        """Whether the rest of the state's epoch is now cut into other batches."""
        is_other = state["global_batch_size"] != self.global_batch_size()
        return bool(is_other and state["position"] and not self._was_end(state))

    def _was_end(self, state: Mapping[str, Any]) -> bool:
        smallest_step = state["global_batch_size"] if state["drop_last"] else 1
        return bool(state["position"] and self.epoch_size - state["position"] < smallest_step)

    def warn_if_empty(self) -> None:
        self.warn_if_scattered()
        if self.epoch_size == 0:
            warn("the dataset has no samples, so the epoch is empty")
        elif self.drop_last and self.full_share().samples == 0:
            warn(
                f"there are no steps: drop_last=True, and {self.epoch_size} samples do not "
                f"fill a global batch of {self.global_batch_size()}"
            )

    def warn_if_scattered(self) -> None:
        """Say, once, what keeps blocks from being read whole and by one rank."""
        if (blocks := self.blocks) is None:
            return
        assert blocks.lanes is not None
        world_size = self.ranks()[1]
        readers = self._stride() // math.gcd(blocks.lanes, self._stride())
        if readers > 1 and self.epochs.is_first(SHARED_LANES):
            warn(
                f"with lanes={blocks.lanes} on {world_size} ranks, {readers} ranks read each lane, "
                f"so its bytes may be fetched {readers} times. Use a world size that divides the "
                "lanes, or start a new epoch, without a saved state, with lanes=None"
            )
        if not self.population.is_in_stored_order and self.epochs.is_first(NOT_NEIGHBOURS):
            warn(
                "this dataset's samples are not in the order in which they are stored, so the "
                'runs of Blocks are not neighbours, and reads are small. Use split(by="shard"), '
                "or a subset of sorted indices"
            )

    def warn_if_split_again(self, what: str, *, takes_ranks: bool = True) -> None:
        if (world_size := self.ranks()[1]) > 1 and _is_split_by_accelerate():
            warn(
                f"accelerator.prepare() splits this {what} over the ranks a second time, so only "
                f"1/{world_size} of the data arrives. Give a pyshard.Loader to "
                "pyshard.accelerate.prepare, or leave this DataLoader out of prepare() and move "
                "its batches to the device" + (", or pass rank=0, world_size=1" * takes_ranks)
            )

    @property
    def epoch_size(self) -> int:
        return self.samples_per_epoch or len(self.dataset)


def in_sequence(size: int, batch_size: int) -> Plans:
    """All samples, unshuffled, for one process."""
    return Order(range(size), batch_size, False, 0, False, None, 0, 1).plans(Place(0, 0))


def _is_split_by_accelerate() -> bool:
    """It leaves no mark on what it wraps, and a user's dataset may lie between. The stack tells."""
    if (module := sys.modules.get("accelerate.data_loader")) is None:
        return False
    splitters = module.DataLoaderShard, module.DataLoaderDispatcher, module.IterableDatasetShard
    return any(
        frame.f_globals is vars(module) and isinstance(frame.f_locals.get("self"), splitters)
        for frame, _ in traceback.walk_stack(None)
    )


def _ranks_of_group() -> tuple[int, int] | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return None


def _ranks_of_environment() -> tuple[int, int]:
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if not rank or not world_size:
        return 0, 1
    if not (rank.isdigit() and world_size.isdigit() and int(rank) < int(world_size)):
        raise ValueError(f"RANK={rank} and WORLD_SIZE={world_size} do not name a rank")
    return int(rank), int(world_size)
