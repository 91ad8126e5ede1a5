"""The sampler for the map-style dataset."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NoReturn

from torch.utils.data import DistributedSampler, SequentialSampler

from pyshard._base.ranks import Ranks
from pyshard._base.released import public
from pyshard._datasets.arrangement import Arrangement
from pyshard._datasets.dataset import check_persistent_workers
from pyshard._datasets.weighted import Weighted
from pyshard._order import callers
from pyshard._order.blocks import Blocks
from pyshard._order.order import Order
from pyshard._order.plans import Plans
from pyshard._order.position import Position

_STEPS_PER_CHUNK = 1024
_ASSUMED_BATCH_SIZE = 1024  # Under a batch sampler that is not torch's.


@public
class ShardSampler(DistributedSampler[int]):
    """This rank's indices, computed as they are needed.

    Each index also carries its place in the epoch, which makes native augmentation reproducible and
    tells ``Valid()`` about padding.

    Args:
        dataset: A ShardDataset, a `weighted` one, or anything else with a length.
        drop_last: Trim the epoch to a multiple of the world size rather than pad it. Set it on the
            DataLoader too.

    The other arguments are those of `Loader`.

    Example:
        dataset = pyshard.ShardDataset("demo/shards", ("jpg", "cls"))
        options = {"sampler": pyshard.ShardSampler(dataset), "collate_fn": pyshard.collate}
        loader = torch.utils.data.DataLoader(dataset, 8, **options)
        assert len(loader) == 12
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        shuffle: bool | Blocks = True,
        seed: int = 0,
        drop_last: bool = False,
        samples_per_epoch: int | None = None,
        repeats: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if isinstance(dataset, Arrangement) and not isinstance(dataset, Weighted):
            raise dataset._refusal("ShardSampler")
        # DistributedSampler's own constructor insists on a process group now.
        order = Order(
            dataset,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            samples_per_epoch=samples_per_epoch,
            repeats=repeats,
            ranks=Ranks(rank, world_size),
        )
        self._position = Position(order)

    # DistributedSampler's attributes.
    dataset = property(lambda self: self._position.order.dataset)
    shuffle = property(lambda self: self._position.order.shuffle)
    seed = property(lambda self: self._position.order.seed)
    drop_last = property(lambda self: self._position.order.drop_last)
    rank = property(lambda self: self._position.order.ranks.resolve()[0])
    num_replicas = property(lambda self: self._position.order.world_size)
    num_samples = property(lambda self: len(self))
    total_size = property(lambda self: len(self) * self.num_replicas)
    epoch = property(
        lambda self: self._position.place.epoch, lambda self, epoch: self.set_epoch(epoch)
    )

    def __len__(self) -> int:
        return self._position.order.length().items

    def __iter__(self) -> Iterator[int]:
        return self._position.iterate(self._open)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. The passes after it are the following epochs."""
        self._position.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the indices handed out so far end. StatefulDataLoader allows for its prefetch."""
        return self._position.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`, on any number of ranks."""
        self._position.load_state_dict(state)

    def _open(self, plans: Plans) -> "_IndexSource":
        self._position.refuse_second_split("ShardSampler", ", or pass rank=0, world_size=1")
        check_persistent_workers()
        return _IndexSource(self._position.order, plans)


class _IndexSource:
    """The items of a sampler's pass. A step is one index or, for buckets, one list of indices."""

    def __init__(self, order: Order, plans: Plans) -> None:
        self._plans, self._seed = plans, order.seed
        self._chunk_size = 1 if order.yields_batches else _STEPS_PER_CHUNK
        self._chunk: tuple[range, list[Any]] = range(0), []
        batch_size = callers.batch_size_of_data_loader() or _ASSUMED_BATCH_SIZE
        self.steps_per_batch = 1 if order.yields_batches else batch_size

    def take(self, step: int) -> tuple[int, Sequence[Any]] | None:
        steps, items = self._chunk
        if step not in steps:
            if not (steps := self._plans.steps[step : step + self._chunk_size]):
                return None
            items = self._plans.over(steps).placed_indices(self._seed)
            self._chunk = steps, items
        return step, (items[step - steps.start],)

    def close(self) -> None:
        self._chunk = range(0), []


class BucketSampler(ShardSampler):
    """A batch sampler: it gives a list of indices for each step."""

    def __init__(self, order: Order) -> None:
        self._position = Position(order)

    # Frameworks look for set_epoch on a batch sampler's own sampler.
    sampler = property(lambda self: self)


class LoaderSampler(ShardSampler):
    """A Loader's sampler. Iterating it shows the loader's next pass, and changes nothing."""

    def __init__(self, position: Position) -> None:
        self._position = position

    def __iter__(self) -> Iterator[int]:
        order = self._position.order
        plans = order.plans(self._position.next_start)
        steps = (plans.over(range(step, step + 1)) for step in plans.steps)
        return (index for step in steps for index in step.placed_indices(order.seed))


class _UnshuffledLoaderSampler(LoaderSampler, SequentialSampler):
    """Lightning's overfit_batches takes a loader only if its sampler is of this class."""


def loader_sampler(position: Position) -> LoaderSampler:
    varies = position.order.shuffle and not position.order.repeats_first_epoch
    return (LoaderSampler if varies else _UnshuffledLoaderSampler)(position)


@dataclasses.dataclass(frozen=True)
class Batching:
    """What frameworks read from a DataLoader's batch sampler."""

    batch_size: int
    drop_last: bool
    sampler: ShardSampler

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "a Loader makes its own batches, so no DataLoader can be built from its parts. To skip "
            "batches, use its load_state_dict(), or give it to pyshard.accelerate.prepare first"
        )
