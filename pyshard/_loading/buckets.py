"""A dataset whose batches each hold one shape or label. `_order/buckets.py` has the order."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from pyshard._base import checks
from pyshard._base.ranks import Ranks
from pyshard._base.released import public
from pyshard._datasets import grouping
from pyshard._datasets.arrangement import Arrangement
from pyshard._datasets.dataset import ShardDataset, require_native_access
from pyshard._loading.sampler import BucketSampler
from pyshard._order.blocks import Blocks
from pyshard._order.buckets import BucketOrder
from pyshard._order.plans import BatchShape
from pyshard._order.population import Bucketing, Population
from pyshard._storage.cache import digest

BatchSizes: TypeAlias = Mapping[Any, int] | Callable[[Any], int]


@public
class Buckets(Arrangement):
    """What `buckets` returns. Its samples have the indices that they have in the dataset."""

    _order_type = BucketOrder

    def __init__(
        self, dataset: ShardDataset, groups: grouping.Grouping, field: Any, sizes: BatchSizes | None
    ) -> None:
        self._dataset, self._groups = dataset, groups
        self._table, self._num_threads = dataset._table, dataset._num_threads
        self._labels = [tuple(x) if isinstance(x, list) else x for x in groups.labels.tolist()]
        self._shapes = [None if field is None else BatchShape(field, x) for x in self._labels]
        self._batch_sizes = _batch_sizes(self._labels, sizes)

    def __repr__(self) -> str:
        counts = f"{len(self)} samples in {len(self._labels)} buckets"
        return f"buckets({counts}, fields={self._table.schema!r})"

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if not all(getattr(index, "bucket", None) for index in indices):
            raise self._refusal("a DataLoader without its batch_sampler()")
        return self._dataset.__getitems__(indices)

    def counts(self) -> dict[Any, int]:
        """How many samples each shape or label has."""
        return dict(zip(self._labels, self._groups.counts.tolist(), strict=True))

    def batch_sampler(
        self,
        batch_size: int,
        *,
        shuffle: bool | Blocks = True,
        seed: int = 0,
        drop_last: bool = False,
        samples_per_epoch: None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> BucketSampler:
        """For ``DataLoader(dataset, batch_sampler=...)``. It takes `ShardSampler`'s options."""
        order = BucketOrder(
            self,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            samples_per_epoch=samples_per_epoch,
            ranks=Ranks(rank, world_size),
        )
        return BucketSampler(order)

    def _population(self) -> Population:
        groups, selection = self._groups, self._table.selection
        parts = groups.members, groups.counts, self._labels, self._shapes, self._batch_sizes
        return self._table.population(len(self))._replace(
            fingerprint=lambda: digest(["buckets", selection.fingerprint, groups.fingerprint]),
            buckets=Bucketing(*parts),
        )

    def _refusal(self, user: str) -> TypeError:
        return TypeError(
            f"{user} would pass by the buckets. Give them to pyshard.Loader, or write "
            "DataLoader(dataset, batch_sampler=buckets(...).batch_sampler(batch_size))"
        )


@public
def buckets(
    dataset: ShardDataset,
    by: str | int | ArrayLike,
    *,
    sizes: ArrayLike | None = None,
    batch_size: BatchSizes | None = None,
) -> Buckets:
    """Stands for a dataset in `Loader` and `IterableShardDataset`. Each batch is of one bucket.

    At each step all ranks have the same bucket, so each bucket's last batch is padded. The result
    has ``counts()``, the samples of each bucket, and ``batch_sampler(batch_size, ...)``, which
    takes the options of `ShardSampler`.

    Args:
        dataset: The samples.
        by: The name of an image field, to group by the (height, width) that its steps give. Or an
            array with a label for each sample: a number, a string, or a row of numbers.
        sizes: The images' heights and widths, N x 2, which saves reading their headers. An image
            that then gives another shape is a bad sample.
        batch_size: A dict or a function that gives a shape's or a label's batch size on each rank.
            Those that a dict leaves out take the loader's.

    Example:
        dataset = pyshard.ShardDataset("demo/mixed", {"image": "jpg"})
        buckets = pyshard.buckets(dataset, "image")
        assert buckets.counts() == {(120, 200): 10, (160, 160): 10, (200, 120): 10}
    """
    if isinstance(dataset, Arrangement):
        raise TypeError(
            "buckets takes a ShardDataset, not a mix, weights or buckets. Add datasets with +, and "
            "to have samples come more often, repeat their indices in subset()"
        )
    require_native_access(dataset, "buckets")
    table = dataset._table
    if isinstance(by, (str, Integral)):
        groups, table = grouping.by_shape(table, by, sizes, dataset._num_threads)
        return Buckets(dataset._with(table), groups, by, batch_size)
    if sizes is not None:
        raise ValueError("sizes is for buckets by an image field; with labels, leave it out")
    return Buckets(dataset, grouping.by_label(table, by), None, batch_size)


def _batch_sizes(labels: list[Any], given: BatchSizes | None) -> list[int | None]:
    if given is None:
        return [None] * len(labels)
    if isinstance(given, Mapping):
        if labels and given and not given.keys() & set(labels):
            raise ValueError(
                f"batch_size has the keys {list(given)[:3]}, and none of them is a bucket. Use the "
                f"buckets' shapes or labels as keys, such as {labels[0]!r}"
            )
        given = given.get  # type: ignore[assignment]
    if not callable(given):
        raise TypeError(
            "batch_size maps each shape or label to its own; give one size for all to the loader"
        )
    return [checks.optional_integer(f"batch_size for {x!r}", given(x), 1, 2**31) for x in labels]
