"""The iterable dataset, for the standard DataLoader."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from pyshard._base.errors import warn
from pyshard._base.ranks import Ranks
from pyshard._base.released import public
from pyshard._datasets.arrangement import Arrangement, require_loadable
from pyshard._datasets.dataset import ShardDataset
from pyshard._datasets.transform_guard import RefusesTransform
from pyshard._engine.batch import Batch
from pyshard._loading.batch_maker import BatchMaker, SampleSource
from pyshard._order.blocks import Blocks
from pyshard._order.order import Order
from pyshard._order.plans import Plans
from pyshard._order.shared_position import SharedPosition


@public
class IterableShardDataset(RefusesTransform, IterableDataset[Any]):
    """This rank's samples, for a DataLoader with the same `batch_size`.

    Whole batches are dealt to the DataLoader's workers in turn, so its length is exact and its
    batches do not depend on their number. Native threads decode ahead wherever it runs.

    The arguments are those of `Loader`. Set `drop_last` here; on the DataLoader it is not needed.
    Over `buckets` it yields whole batches, for a DataLoader with ``batch_size=None``.

    Example:
        dataset = pyshard.ShardDataset("demo/shards", ("jpg", "cls"))
        stream = pyshard.IterableShardDataset(dataset, batch_size=8, shuffle=True)
        loader = torch.utils.data.DataLoader(stream, 8, num_workers=2, collate_fn=pyshard.collate)
        assert len(loader) == 12
    """

    def __init__(
        self,
        dataset: ShardDataset | Arrangement,
        batch_size: int,
        *,
        shuffle: bool | Blocks = False,
        seed: int = 0,
        drop_last: bool = False,
        samples_per_epoch: int | None = None,
        repeats: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        prefetch_batches: int = 2,
    ) -> None:
        require_loadable(dataset, "IterableShardDataset")
        order = Order.of(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            samples_per_epoch=samples_per_epoch,
            repeats=repeats,
            ranks=Ranks(rank, world_size),
        )
        self._position = SharedPosition(order)
        self._maker = BatchMaker(dataset, num_threads, prefetch_batches)

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_second_split()  # A spawned worker cannot see its parent's stack.
        return self.__dict__

    @property
    def dataset(self) -> ShardDataset | Arrangement:
        return self._maker.dataset

    @property
    def batch_size(self) -> int:
        return self._position.order.batch_size

    def __len__(self) -> int:
        """This rank's samples in a full epoch."""
        return self._position.order.length().items

    def __iter__(self) -> Iterator[Any]:
        return self._position.iterate(self._open)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, also for persistent workers."""
        self._position.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where this process's samples so far end. With workers, use StatefulDataLoader's."""
        return self._position.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`."""
        self._position.load_state_dict(state)

    def _refuse_second_split(self) -> None:
        self._position.refuse_second_split("IterableShardDataset", ", or pass rank=0, world_size=1")

    def _open(self, plans: Plans) -> SampleSource:
        self._refuse_second_split()
        order, workers = self._position.order, plans.steps.step
        if workers > 1 and plans.steps.start == 0 and order.blocks is not None:
            warn(
                f"each of {workers} workers needs only some samples of each run of Blocks, "
                "so reads are small; pyshard.Loader(num_workers=...) reads once for all its workers"
            )
        stream = self._maker.stream(plans, functools.partial(_finish, order.yields_batches))
        return SampleSource(stream, self._maker.log)


def _finish(as_one: bool, batch: Batch) -> list[Any]:
    if get_worker_info() is not None:
        batch.plan.seed_generators()
    return [batch.collated()] if as_one else batch.samples()
