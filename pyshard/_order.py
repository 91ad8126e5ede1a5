"""The settings that decide the order, the rank they apply to, and the resume state."""

import dataclasses
import itertools
import math
import os
import sys
from collections.abc import Mapping, Sized
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch.distributed
from torch.utils.data import get_worker_info

from pyshard import _checks, _core
from pyshard._blocks import Blocks, check_shuffle, completed, default_run, shuffle_of
from pyshard._errors import warn
from pyshard._mixed import Mix

STATE_VERSION = 1
LAST_EPOCH = 2**53
WARNINGS = _SHARED_LANES, _NOT_NEIGHBOURS = range(2)


class Place(NamedTuple):
    epoch: int
    position: int  # How many of the epoch's positions all ranks together have been handed.


class Notes(Protocol):
    """What an order learns as it is used. Its copies in workers need to share this."""

    saved_blocks: Blocks | None  # Those of the latest loaded state.

    def is_first(self, warning: int) -> bool:
        """True once for each of `WARNINGS`."""


class _OwnNotes:
    def __init__(self) -> None:
        self.saved_blocks: Blocks | None = None
        self._warned: set[int] = set()

    def is_first(self, warning: int) -> bool:
        first = warning not in self._warned
        self._warned.add(warning)
        return first


class Order:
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
    ) -> None:
        self.dataset = dataset
        self.batch_size = _checks.integer("batch_size", batch_size, 1, 2**31)
        self.shuffle = check_shuffle(shuffle)
        self.seed = _checks.integer("seed", seed, 0, 2**64 - 1)
        self.drop_last = _checks.flag("drop_last", drop_last)
        self.samples_per_epoch = _checks.optional_integer("samples_per_epoch", samples_per_epoch, 1)
        if samples_per_epoch is not None and len(dataset) == 0:
            raise ValueError("samples_per_epoch needs a dataset with at least one sample")
        self._world_size = _checks.optional_integer("world_size", world_size, 1, 2**24)
        self._rank = _checks.optional_integer("rank", rank, 0, (self._world_size or 2**24) - 1)
        self._parent_ranks: tuple[int, int] | None = None
        self.notes: Notes = _OwnNotes()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so it learns the ranks from its parent.
        return {**self.__dict__, "_parent_ranks": _ranks_of_group()}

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

    @property
    def blocks(self) -> Blocks | None:
        """The blocks with all their values: as given, else as loaded, else by default."""
        if not isinstance(self.shuffle, Blocks):
            return None
        saved = self.notes.saved_blocks
        return completed(
            self.shuffle, saved or Blocks(run=default_run(self.dataset), lanes=self.ranks()[1])
        )

    def share(self, place: Place) -> _core.Share:
        """This rank's part of the epoch from `place` on."""
        rank, world_size = self.ranks()
        blocks = self.blocks
        sources = []
        if isinstance(self.dataset, Mix):
            sources = list(zip(self.dataset._sizes, self.dataset._weights, strict=True))
        return _core.Share(
            dataset_size=len(self.dataset),
            epoch_size=self._epoch_size(),
            shuffle=bool(self.shuffle),
            seed=self.seed,
            drop_last=self.drop_last,
            batch_size=self.batch_size,
            rank=rank,
            world_size=world_size,
            epoch=place.epoch,
            consumed=place.position,
            blocks=None if blocks is None else dataclasses.astuple(blocks),
            sources=sources,
        )

    def source_bounds(self) -> tuple[int, ...]:
        """The index of each source's first sample, and then the length. A dataset is one source."""
        sizes = self.dataset._sizes if isinstance(self.dataset, Mix) else (len(self.dataset),)
        return 0, *itertools.accumulate(sizes)

    def full_share(self) -> _core.Share:
        return self.share(Place(0, 0))

    def is_end(self, place: Place) -> bool:
        return place.position > 0 and self.share(place).samples == 0

    def global_batch_size(self) -> int:
        return self.batch_size * self.ranks()[1]

    def state(self, place: Place) -> dict[str, Any]:
        blocks = self.blocks
        return {
            "version": STATE_VERSION,
            "fingerprint": self._fingerprint(),
            "shuffle": self.shuffle if blocks is None else dataclasses.asdict(blocks),
            "seed": self.seed,
            "drop_last": self.drop_last,
            "samples_per_epoch": self.samples_per_epoch,
            "global_batch_size": self.global_batch_size(),
            "epoch": place.epoch,
            "position": place.position,
        }

    def place_of(self, state: Mapping[str, Any]) -> Place:
        """Check that `state` belongs to this dataset and order, and adopt its blocks."""
        mine = self.state(Place(0, 0))
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError("this is not a pyshard state; pass what state_dict() returned")
        if state["version"] != STATE_VERSION:
            raise ValueError(
                f"the state has version {state['version']!r}, and this pyshard reads version "
                f"{STATE_VERSION}; upgrade pyshard"
            )
        if lacking := mine.keys() - state.keys():
            raise ValueError(f"the state lacks {sorted(lacking)}; pass what state_dict() returned")
        if state["fingerprint"] != mine["fingerprint"]:
            if isinstance(self.dataset, Mix):
                raise ValueError(
                    "the state is from another dataset or mix: the sources, their order or their "
                    "weights differ. Use the same ones, or start a new epoch without the state"
                )
            raise ValueError(
                "the state is from another dataset: the samples' keys, their order or the view "
                "differ. Use the same shards, or start a new epoch without the state"
            )
        shuffle = shuffle_of(state)
        if not _allows(self.shuffle, shuffle):
            raise _mismatch("shuffle", shuffle, self.shuffle)
        for name in ("seed", "samples_per_epoch"):
            if state[name] != mine[name]:
                raise _mismatch(name, state[name], mine[name])
        _checks.integer("the state's global_batch_size", state["global_batch_size"], 1)
        place = Place(
            _checks.integer("the state's epoch", state["epoch"], 0, LAST_EPOCH),
            _checks.integer("the state's position", state["position"], 0, self._epoch_size()),
        )
        if isinstance(shuffle, Blocks):
            self.notes.saved_blocks = shuffle
        # A finished epoch stays finished, even if its dropped tail would now fill a batch.
        if self._was_end(state) and not self.is_end(place):
            return Place(place.epoch, self._epoch_size())
        return place

    def batch_size_change(self, state: Mapping[str, Any]) -> str | None:
        """Describe it, if the global batch size changes in the middle of the state's epoch."""
        before, now = state["global_batch_size"], self.global_batch_size()
        if before == now or state["position"] == 0 or self._was_end(state):
            return None
        return f"the global batch size changes from {before} to {now} in mid-epoch"

    def warn_if_empty(self) -> None:
        self.warn_if_scattered()
        if self._epoch_size() == 0:
            warn("the dataset has no samples, so the epoch is empty")
        elif self.drop_last and self.full_share().samples == 0:
            warn(
                f"there are no steps: drop_last=True, and {self._epoch_size()} samples do not "
                f"fill a global batch of {self.global_batch_size()}"
            )

    def warn_if_scattered(self) -> None:
        """Say, once, what keeps blocks from being read whole and by one rank."""
        if (blocks := self.blocks) is None:
            return
        assert blocks.lanes is not None
        world_size = self.ranks()[1]
        readers = world_size // math.gcd(blocks.lanes, world_size)
        if readers > 1 and self.notes.is_first(_SHARED_LANES):
            warn(
                f"with lanes={blocks.lanes} on {world_size} ranks, {readers} ranks read each lane, "
                f"so its bytes may be fetched {readers} times. Use a world size that divides the "
                "lanes, or start a new epoch, without a saved state, with lanes=None"
            )
        contents = getattr(self.dataset, "_contents", None)
        in_order = contents is None or contents.view.ascending
        if not in_order and self.notes.is_first(_NOT_NEIGHBOURS):
            warn(
                "this dataset's samples are not in the order in which they are stored, so the "
                'runs of Blocks are not neighbours, and reads are small. Use split(by="shard"), '
                "or a subset of sorted indices"
            )

    def warn_if_split_again(self, what: str) -> None:
        """accelerate's prepare() leaves no mark on what it wraps, except on the call stack."""
        if "accelerate.data_loader" not in sys.modules or self.ranks()[1] == 1:
            return
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_globals.get("__name__") == "accelerate.data_loader":
                warn(
                    f"accelerator.prepare() splits this {what} over the ranks a second time, so "
                    f"only 1/{self.ranks()[1]} of the data arrives. Use pyshard.Loader, or leave "
                    "this DataLoader out of prepare(), or pass rank=0, world_size=1"
                )
                return
            frame = frame.f_back

    def _was_end(self, state: Mapping[str, Any]) -> bool:
        smallest_step = state["global_batch_size"] if state["drop_last"] else 1
        return bool(state["position"] and self._epoch_size() - state["position"] < smallest_step)

    def _epoch_size(self) -> int:
        return self.samples_per_epoch or len(self.dataset)

    def _fingerprint(self) -> str:
        if isinstance(self.dataset, Mix):
            return self.dataset._fingerprint
        contents = getattr(self.dataset, "_contents", None)
        return f"{len(self.dataset)} samples" if contents is None else contents.view.fingerprint


def _allows(given: bool | Blocks, saved: object) -> bool:
    if isinstance(given, Blocks) and isinstance(saved, Blocks):
        return completed(given, saved) == saved
    return given == saved


def _mismatch(name: str, saved: object, given: object) -> ValueError:
    return ValueError(
        f"the state was saved with {name}={saved!r}, not {given!r}; "
        "use the same value, or start a new epoch without the state"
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
