"""The options that decide the order of an epoch, and the batch plans that follow from them."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sized
from typing import Any, ClassVar, NamedTuple

from pyshard import _core
from pyshard._base import checks
from pyshard._base.errors import warn
from pyshard._base.ranks import Ranks
from pyshard._order.blocks import Blocks, check_shuffle, completed, default_run
from pyshard._order.gathered import GatheredPlans
from pyshard._order.plans import Place, Plans, SharePlans
from pyshard._order.population import Population, population_of


class Length(NamedTuple):
    """How much one rank gets. Both numbers are equal on all ranks."""

    steps: int
    items: int  # Samples, or batches if the order yields batches.


@dataclasses.dataclass(frozen=True, eq=False)
class Order:
    """The docstring of `Loader` describes the options. Create an order with `Order.of`."""

    dataset: Sized
    _: dataclasses.KW_ONLY
    batch_size: int = 1
    shuffle: bool | Blocks = False
    seed: int = 0
    drop_last: bool = False
    samples_per_epoch: int | None = None
    repeats: int = 1
    ranks: Ranks = dataclasses.field(default_factory=Ranks)
    is_gathered: bool = False  # A framework joins the ranks' batches. See gathered.py.
    repeats_first_epoch: bool = False  # Every epoch has the samples and the draws of epoch 0.
    # These two come from a loaded state.
    loaded_blocks: Blocks | None = None
    version_1_epoch: int | None = None  # The epoch that rounds weights as version 1 did.

    # True if the iterable dataset must yield whole batches instead of single samples.
    yields_batches: ClassVar[bool] = False

    def __post_init__(self) -> None:
        vars(self).update(
            batch_size=checks.integer("batch_size", self.batch_size, 1, 2**31),
            shuffle=check_shuffle(self.shuffle),
            seed=checks.integer("seed", self.seed, 0, 2**64 - 1),
            drop_last=checks.flag("drop_last", self.drop_last),
            samples_per_epoch=checks.optional_integer(
                "samples_per_epoch", self.samples_per_epoch, 1
            ),
            repeats=checks.integer("repeats", self.repeats, 1, 2**31),
        )
        if self.samples_per_epoch is not None and len(self.dataset) == 0:
            raise ValueError("samples_per_epoch needs a dataset with at least one sample")

    @staticmethod
    def of(dataset: Sized, **options: Any) -> "Order":
        """The order of `dataset`, which may supply a subclass of its own."""
        kind: type[Order] = getattr(dataset, "_order_type", Order)
        return kind(dataset, **options)

    def with_options(self, **changes: Any) -> "Order":
        return dataclasses.replace(self, **changes)

    def on_ranks_of_framework(self, rank: int, world_size: int) -> "Order":
        """Use a framework's data-parallel ranks, unless the user has given ranks."""
        if self.ranks.rank is not None or self.ranks.world_size is not None:
            return self
        return self.with_options(ranks=Ranks(rank, world_size, from_framework=True))

    @property
    def population(self) -> Population:
        return population_of(self.dataset)

    @property
    def world_size(self) -> int:
        return self.ranks.resolve()[1]

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.world_size

    @property
    def epoch_size(self) -> int:
        """The number of positions in an epoch."""
        return self.samples_per_epoch or len(self.dataset)

    @property
    def is_weighted(self) -> bool:
        return any(map(len, self.population.sample_weights))

    @property
    def is_same_in_every_epoch(self) -> bool:
        """True if neither the epoch nor the seed decides which samples a rank gets."""
        is_whole = self.samples_per_epoch is None and self.repeats == 1
        return is_whole and not (self.shuffle or self.is_weighted or self.population.sources)

    @property
    def blocks(self) -> Blocks | None:
        """The blocks with all their values: as given, else as loaded, else by default."""
        if not isinstance(self.shuffle, Blocks):
            return None
        run = default_run(self.population.bytes_per_sample)
        return completed(self.shuffle, self.loaded_blocks or Blocks(run=run, lanes=self._stride()))

    def length(self, position: int = 0) -> Length:
        """What this rank gets of an epoch from `position` on."""
        share = self._share(Place(0, position), *self.ranks.resolve(), self.drop_last)
        return Length(share.steps, share.samples)

    def is_end(self, place: Place) -> bool:
        return place.position > 0 and self.length(place.position).steps == 0

    def plans(self, place: Place) -> Plans:
        """This rank's batches from `place` on."""
        return self._plans(place._replace(epoch=0) if self.repeats_first_epoch else place)

    def more_state(self) -> dict[str, Any]:
        """The keys that a state of this order has in addition to the usual ones."""
        return {}

    def place_in(self, state: Mapping[str, Any], epoch: int, position: int) -> Place:
        """Where a state of the same dataset and shuffle continues."""
        place = Place(epoch, checks.integer("the state's position", position, 0, self.epoch_size))
        # A finished epoch stays finished, even if its dropped tail would now fill a batch.
        if self._was_end(state) and not self.is_end(place):
            return Place(epoch, self.epoch_size)
        return place

    def changes_steps(self, state: Mapping[str, Any]) -> bool:
        """True if the rest of the state's epoch is now cut into other batches."""
        is_other = state["global_batch_size"] != self.global_batch_size
        return bool(is_other and state["position"] and not self._was_end(state))

    def warn_if_empty(self) -> None:
        if self.epoch_size == 0:
            warn("the dataset has no samples, so the epoch is empty")
        elif self.drop_last and self.length().steps == 0:
            warn(
                f"there are no steps: drop_last=True, and {self.epoch_size} samples do not "
                f"fill a global batch of {self.global_batch_size}"
            )

    def slow_reads(self) -> dict[int, str]:
        """The reasons why blocks are not read whole and by one rank, by a number below 2."""
        if (blocks := self.blocks) is None:
            return {}
        assert blocks.lanes is not None
        reasons = {}
        if (readers := self._stride() // math.gcd(blocks.lanes, self._stride())) > 1:
            reasons[0] = (
                f"with lanes={blocks.lanes} on {self.world_size} ranks, {readers} ranks read each "
                f"lane, so its bytes may be fetched {readers} times. Use a world size that divides "
                "the lanes, or start a new epoch, without a saved state, with lanes=None"
            )
        if not self.population.is_in_stored_order:
            reasons[1] = (
                "this dataset's samples are not in the order in which they are stored, so the "
                'runs of Blocks are not neighbours, and reads are small. Use split(by="shard"), '
                "or a subset of sorted indices"
            )
        return reasons

    def _stride(self) -> int:
        """The number of turns after which the ranks are dealt the same turns again."""
        return self.world_size // math.gcd(self.world_size, self.repeats)

    def _plans(self, place: Place) -> Plans:
        ranks, population = self.ranks.resolve(), self.population
        share = self._share(place, *ranks, self.drop_last)
        sizes = [size for size, _ in population.sources] or [population.size]
        bounds = 0, *itertools.accumulate(sizes)
        parts = range(share.steps), place.epoch, self.batch_size, bounds, self.shuffle, share
        if not self.is_gathered:
            return SharePlans(*parts, self.is_weighted)
        whole = self._share(Place(place.epoch, 0), 0, 1, False)
        return GatheredPlans(*parts, self.is_weighted, whole, ranks)

    def _share(self, place: Place, rank: int, world_size: int, drop_last: bool) -> _core.Share:
        blocks, population = self.blocks, self.population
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
            version_1_weights=place.epoch == self.version_1_epoch,
        )

    def _was_end(self, state: Mapping[str, Any]) -> bool:
        smallest_step = state["global_batch_size"] if state["drop_last"] else 1
        return bool(state["position"] and self.epoch_size - state["position"] < smallest_step)


def in_sequence(size: int, batch_size: int) -> Plans:
    """All samples, unshuffled, for one process."""
    return Order(range(size), batch_size=batch_size, ranks=Ranks(0, 1)).plans(Place(0, 0))
