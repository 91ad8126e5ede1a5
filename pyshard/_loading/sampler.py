"""The samplers for map-style datasets, and a `Loader`'s `sampler` and `batch_sampler`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NoReturn

from torch.utils.data import DistributedSampler, SequentialSampler

from pyshard._base.launch import Ranks
from pyshard._base.released import public
from pyshard._datasets.dataset import check_persistent_workers, require_sampler_support
from pyshard._order import callers
from pyshard._order.blocks import Blocks
from pyshard._order.order import Order
from pyshard._order.plans import Plans
from pyshard._order.position import Position

_STEPS_PER_CHUNK = 1024
_ASSUMED_BATCH_SIZE = 1024  # Used if the batch sampler is not torch's, so its size is unknown.


@public
class ShardSampler(DistributedSampler[int]):
    """A distributed sampler that computes this rank's indices as they are needed.

    Each index also carries its position in the epoch. That makes pyshard's C++ augmentation
    reproducible, and lets the ``Valid()`` field mark the samples that only pad the epoch.

    Args:
        dataset: A ShardDataset, a `weighted` one, or anything else with a length.
        drop_last: If True, the epoch is trimmed to a multiple of the world size instead of padded.
            Set it on the DataLoader too.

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
        require_sampler_support(dataset)
        # DistributedSampler's constructor is not called, because it needs the process group now.
        order = Order.of(
            dataset,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            samples_per_epoch=samples_per_epoch,
            repeats=repeats,
            ranks=Ranks(rank, world_size),
        )
        self._position = Position(order)

    # These are the attributes that a DistributedSampler has.
    dataset = property(lambda self: self._position.order.dataset)
    shuffle = property(lambda self: self._position.order.shuffle)
    seed = property(lambda self: self._position.order.seed)
    drop_last = property(lambda self: self._position.order.drop_last)
    rank = property(lambda self: self._position.order.ranks.resolve()[0])
    num_replicas = property(lambda self: self._position.order.world_size)
    num_samples = property(lambda self: len(self))
    total_size = property(lambda self: len(self) * self.num_replicas)
    epoch = property(
        lambda self: self._position.offset.epoch, lambda self, epoch: self.set_epoch(epoch)
    )

    def __len__(self) -> int:
        return self._position.order.length().items

    def __iter__(self) -> Iterator[int]:
        return self._position.iterate(self._open)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration over the sampler. Later ones count up from it."""
        self._position.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the sampler's progress, which includes indices that a DataLoader has prefetched.

        StatefulDataLoader corrects for that prefetching.
        """
        return self._position.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration continue from the saved `state`, on any number of ranks."""
        self._position.load_state_dict(state)

    def _open(self, plans: Plans) -> "_IndexSource":
        callers.refuse_second_split(
            self.num_replicas, "ShardSampler", ", or pass rank=0, world_size=1"
        )
        check_persistent_workers()
        return _IndexSource(self._position.order, plans)


class _IndexSource:
    """Produces a sampler's items: one index at a time or, for buckets, a list of indices."""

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
            items = self._plans.over(steps).sampled_indices(self._seed)
            self._chunk = steps, items
        return step, (items[step - steps.start],)

    def close(self) -> None:
        self._chunk = range(0), []


class BucketSampler(ShardSampler):
    """The batch sampler of a bucketed dataset, which yields a list of indices for each step."""

    def __init__(self, order: Order) -> None:
        self._position = Position(order)

    # Frameworks look for set_epoch on a batch sampler's own sampler.
    sampler = property(lambda self: self)


class LoaderSampler(ShardSampler):
    """A Loader's `sampler`. It yields the next epoch's indices without advancing the loader."""

    def __init__(self, position: Position) -> None:
        self._position = position

    def __iter__(self) -> Iterator[int]:
        order = self._position.order
        plans = order.plans(self._position.next_start)
        steps = (plans.over(range(step, step + 1)) for step in plans.steps)
        return (index for step in steps for index in step.sampled_indices(order.seed))


class _UnshuffledLoaderSampler(LoaderSampler, SequentialSampler):
    """A LoaderSampler that is also a SequentialSampler, as Lightning's overfit_batches requires."""


def loader_sampler(position: Position) -> LoaderSampler:
    varies = position.order.shuffle and not position.order.repeats_first_epoch
    return (LoaderSampler if varies else _UnshuffledLoaderSampler)(position)


@dataclasses.dataclass(frozen=True)
class Batching:
    """A stand-in for a DataLoader's batch sampler, with the attributes that frameworks read."""

    batch_size: int
    drop_last: bool
    sampler: ShardSampler

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "a pyshard.Loader forms its own batches, so a DataLoader cannot be built from its "
            "batch_sampler. To skip batches, use the loader's load_state_dict(), or pass the "
            "loader to pyshard.accelerate.prepare first"
        )
