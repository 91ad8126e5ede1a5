"""The sampler for the map-style dataset."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any

from torch.utils.data import DistributedSampler

from pyshard._blocks import Blocks
from pyshard._epochs import Epochs
from pyshard._mixed import Mix, refusal
from pyshard._order import Order, Place
from pyshard._picks import PlacedIndex

_CHUNK = 1024


class ShardSampler(DistributedSampler[int]):
    """This rank's indices, computed as they are needed.

    Each index also carries its place in the epoch, which makes native augmentation reproducible and
    tells ``Valid()`` about padding.

    Args:
        dataset: A ShardDataset, or anything else with a length.
        shuffle: Permute the whole dataset, anew in each epoch. `Blocks` suits network storage.
        seed: The same on every rank.
        drop_last: Trim the epoch to a multiple of the world size rather than pad it. Set it on the
            DataLoader too.
        samples_per_epoch: The length of an epoch over all ranks, if it is not the dataset's.
        rank: By default from ``torch.distributed``, or else $RANK.
        world_size: By default from ``torch.distributed``, or else $WORLD_SIZE.
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        shuffle: bool | Blocks = True,
        seed: int = 0,
        drop_last: bool = False,
        samples_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if isinstance(dataset, Mix):
            raise refusal("ShardSampler")
        # DistributedSampler's own constructor insists on a process group now.
        self._bind(Order(dataset, 1, shuffle, seed, drop_last, samples_per_epoch, rank, world_size))

    def _bind(self, order: Order) -> None:
        self._order = order
        self._epochs = Epochs(order)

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
        lambda self: self._epochs.place().epoch, lambda self, epoch: self.set_epoch(epoch)
    )

    def __len__(self) -> int:
        return self._order.full_share().samples

    def __iter__(self) -> Iterator[int]:
        self._epochs.forget_pass()
        return self._pass()

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. Until this is called, each pass is the next epoch."""
        self._epochs.choose(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the indices handed out so far end. StatefulDataLoader allows for its prefetch."""
        return self._order.state(self._epochs.place())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, on any number of ranks."""
        self._epochs.resume(self._order.place_of(state))

    def _pass(self) -> Iterator[int]:
        self._order.warn_if_split_again("ShardSampler")
        self._order.warn_if_empty()
        this = self._epochs.begin()
        share = self._order.share(this.place)
        # After a finished state, StatefulDataLoader may start a pass, prefetch, and throw it away.
        # So that one counts only at its end.
        if this.rolled_over:
            self._epochs.skip_saved_end()
        else:
            self._epochs.count(this)
        for taken, index in enumerate(self._indices(this.place), 1):
            this.advance_to(share.consumed_after(taken))
            if taken == share.samples:
                self._epochs.count(this)
            yield index

    def _indices(self, start: Place) -> Iterator[int]:
        share = self._order.share(start)
        for first in range(0, share.samples, _CHUNK):
            indices, positions, _, valid = (part.tolist() for part in share.picks(first, _CHUNK))
            for index, position, is_valid in zip(indices, positions, valid, strict=True):
                yield PlacedIndex(index, self._order.seed, start.epoch, position, is_valid)


class LoaderSampler(ShardSampler):
    """A Loader's sampler. Iterating it shows the loader's next pass, and changes nothing."""

    def __init__(self, order: Order) -> None:
        self._bind(order)

    def __iter__(self) -> Iterator[int]:
        return self._indices(self._epochs.next_start())
