"""The iterable dataset, for the standard DataLoader."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from pyshard._base.errors import warn
from pyshard._base.launch import Ranks
from pyshard._base.released import public
from pyshard._datasets.dataset import Loadable, RefusesTransform, require_loadable
from pyshard._engine.batch import Batch, ReplacementLog
from pyshard._engine.stream import BatchStream
from pyshard._loading.loader import BatchMaker
from pyshard._order import callers
from pyshard._order.blocks import Blocks
from pyshard._order.order import Order
from pyshard._order.plans import Plans
from pyshard._order.shared_position import SharedPosition


@public
class IterableShardDataset(RefusesTransform, IterableDataset[Any]):
    """An iterable dataset of this rank's samples, for a DataLoader with the same `batch_size`.

    The DataLoader's workers get whole batches in turn, so its length is exact and its batches do
    not depend on the number of workers. C++ threads decode in advance, with or without workers.

    The arguments are those of `Loader`. Set `drop_last` here; the DataLoader does not need it. With
    `buckets`, this dataset yields whole batches, so give the DataLoader ``batch_size=None``.

    Example:
        dataset = pyshard.ShardDataset("demo/shards", ("jpg", "cls"))
        stream = pyshard.IterableShardDataset(dataset, batch_size=8, shuffle=True)
        loader = torch.utils.data.DataLoader(stream, 8, num_workers=2, collate_fn=pyshard.collate)
        assert len(loader) == 12
    """

    def __init__(
        self,
        dataset: Loadable,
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
        self._refuse_second_split()  # A spawned worker cannot see its parent's call stack.
        return self.__dict__

    @property
    def dataset(self) -> Loadable:
        return self._maker.dataset

    @property
    def batch_size(self) -> int:
        return self._position.order.batch_size

    def __len__(self) -> int:
        """Return the number of this rank's samples in a full epoch, or of batches for buckets."""
        return self._position.order.length().items

    def __iter__(self) -> Iterator[Any]:
        return self._position.iterate(self._open)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration over the dataset, even in persistent workers."""
        self._position.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the dataset's progress. With workers, save the state of a StatefulDataLoader."""
        return self._position.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration over the dataset continue from the saved `state`."""
        self._position.load_state_dict(state)

    def _refuse_second_split(self) -> None:
        world_size, fix = self._position.order.world_size, ", or pass rank=0, world_size=1"
        callers.refuse_second_split(world_size, "IterableShardDataset", fix)

    def _open(self, plans: Plans) -> "SampleSource":
        self._refuse_second_split()
        order, workers = self._position.order, plans.steps.step
        if workers > 1 and plans.steps.start == 0 and order.blocks is not None:
            warn(
                "shuffle=Blocks() is meant to read neighbouring samples together, but each of "
                f"{workers} workers in a DataLoader gets only some of them, so reads are small. "
                "Use pyshard.Loader(num_workers=...), which reads once for all its workers"
            )
        stream = self._maker.stream(plans, functools.partial(_finish, order.yields_batches))
        return SampleSource(stream, self._maker.log)


def _finish(as_batch: bool, batch: Batch) -> list[Any]:
    if get_worker_info() is not None:
        batch.plan.seed_generators()
    return [batch.collated()] if as_batch else batch.samples()


class SampleSource:
    """Gives `IterableShardDataset` its samples, from batches that are decoded in advance."""

    steps_per_batch = 1

    def __init__(self, stream: BatchStream, log: ReplacementLog) -> None:
        self._stream, self._log = stream, log

    def take(self, step: int) -> tuple[int, Sequence[Any]] | None:
        if (result := self._stream.take(step)) is None:
            return None
        self._log.add(result.replaced)
        return result.plan.step, result.value

    def close(self) -> None:
        self._stream.close()
