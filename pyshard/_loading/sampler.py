"""The sampler for the map-style dataset."""

import dataclasses
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NoReturn

from torch.utils.data import DistributedSampler, SequentialSampler

from pyshard._base.released import public
from pyshard._datasets.arrangement import Arrangement
from pyshard._datasets.weighted import Weighted
from pyshard._order.blocks import Blocks
from pyshard._order.order import Order
from pyshard._order.passes import Passes
from pyshard._order.state import place_of, state_of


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
        self._order = Order(
            dataset, 1, shuffle, seed, drop_last, samples_per_epoch, rank, world_size, repeats
        )
        self._passes = Passes(self._order)

    # DistributedSampler's attributes.
    dataset = property(lambda self: self._order.dataset)
    shuffle = property(lambda self: self._order.shuffle)
    seed = property(lambda self: self._order.seed)
    drop_last = property(lambda self: self._order.drop_last)
    rank = property(lambda self: self._order.ranks()[0])
    num_replicas = property(lambda self: self._order.ranks()[1])
    num_samples = property(lambda self: len(self))
    total_size = property(lambda self: len(self) * self.num_replicas)
    epoch = property(
        lambda self: self._passes.cursor().place.epoch, lambda self, epoch: self.set_epoch(epoch)
    )

    def __len__(self) -> int:
        return self._order.full_share().samples

    def __iter__(self) -> Iterator[int]:
        self._passes.current = None
        return self._pass()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. Until this is called, each pass is the next epoch."""
        self._passes.choose(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the indices handed out so far end. StatefulDataLoader allows for its prefetch."""
        return state_of(self._order, self._passes.cursor().place)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, on any number of ranks."""
        self._passes.resume(place_of(self._order, state))

    def _pass(self) -> Iterator[int]:
        self._order.warn_if_split_again("ShardSampler")
        self._order.warn_if_empty()
        self._passes.current = None
        saved, cursor = self._passes.cursor(), self._passes.begin()
        plans = self._order.plans(cursor.place)
        # After a finished state, StatefulDataLoader may start a pass, prefetch, and throw it away.
        # So that one counts only at its end.
        self._order.epochs.count(cursor.ticket, saved.place.epoch)
        for taken, index in enumerate(plans.placed_indices(self._order.seed), 1):
            cursor.place = plans.place(taken)
            if taken == len(plans.steps):
                self._passes.count(cursor)
            yield index


class BucketSampler(ShardSampler):
    """A batch sampler: it gives a list of indices for each step."""

    def __init__(self, order: Order) -> None:
        self._order, self._passes = order, Passes(order)

    # Frameworks look for set_epoch on a batch sampler's own sampler.
    sampler = property(lambda self: self)


class LoaderSampler(ShardSampler):
    """A Loader's sampler. Iterating it shows the loader's next pass, and changes nothing."""

    def __init__(self, order: Order, passes: Passes) -> None:
        self._order, self._passes = order, passes

    def __iter__(self) -> Iterator[int]:
        start = self._passes.next_start()
        return self._order.plans(start).placed_indices(self._order.seed)


class _UnshuffledLoaderSampler(LoaderSampler, SequentialSampler):
    """Lightning's overfit_batches takes a loader only if its sampler is of this class."""


def loader_sampler(order: Order, passes: Passes) -> LoaderSampler:
    return (LoaderSampler if order.shuffle else _UnshuffledLoaderSampler)(order, passes)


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
