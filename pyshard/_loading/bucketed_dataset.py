"""The `buckets` dataset, which groups samples by image shape or by label.

The grouping is computed once, cached and memory-mapped, and takes 4 bytes per sample.
`_order/bucket_order.py` forms the batches.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyshard._base import checks
from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError
from pyshard._base.launch import Ranks
from pyshard._base.released import public
from pyshard._computed.digests import settings_digest
from pyshard._computed.values import Values
from pyshard._datasets.dataset import (
    Loadable,
    ShardDataset,
    num_threads_of,
    require_shard_dataset,
    samples_of,
    table_of,
    with_table,
)
from pyshard._datasets.grouping import Grouping, as_array, hash_array, write_grouping
from pyshard._datasets.joining import with_schema
from pyshard._datasets.mix import Mix
from pyshard._datasets.weighted import Weighted
from pyshard._fields.schema import BucketShapes, Schema, output_shapes, size_field
from pyshard._index.keys import index_chunks
from pyshard._loading.sampler import BucketSampler
from pyshard._order.blocks import Blocks
from pyshard._order.bucket_draws import Stream, streams_of
from pyshard._order.bucket_order import Bucketing, BucketOrder
from pyshard._order.order import Order
from pyshard._order.plans import BatchShape
from pyshard._storage.cache import digest
from pyshard._table.binding import Binding
from pyshard._table.table import Table

BatchSizes: TypeAlias = Mapping[Any, int] | Callable[[Any], int]

_CACHE_FOLDER = "buckets-v2"
_CHECKED_SIZES = 4096


class _BucketsOrder(BucketOrder):
    dataset: "Buckets"

    def fingerprint(self) -> str:
        samples = self.dataset._source_order.fingerprint()
        return digest(["buckets", samples, self.dataset._groups.fingerprint])

    def sources(self) -> Sequence[tuple[int, int]]:
        return self.dataset._source_order.sources()

    def sample_weights(self) -> tuple[Ints, ...]:
        return self.dataset._source_order.sample_weights()

    def bucketing(self) -> Bucketing:
        return self.dataset._bucketing

    def streams(self) -> Sequence[Stream]:
        return self.dataset._streams


@public
class Buckets(Loadable):
    """A dataset whose batches each hold samples of one image shape or one label.

    Create it with `buckets`, and load it with `Loader`, `IterableShardDataset` or its own
    `batch_sampler`. It cannot be indexed. An `Index` field gives a sample's index in the original
    dataset.
    """

    _order_type = _BucketsOrder
    _works_with_sampler = False
    _bypass_error = (
        "a bucketed dataset cannot be {action}, because that would ignore the buckets. Pass it to "
        "pyshard.Loader, or write "
        "DataLoader(bucketed, batch_sampler=bucketed.batch_sampler(batch_size))"
    )

    def __init__(
        self,
        dataset: Loadable,
        groups: Grouping,
        field: Any,
        sizes: BatchSizes | None,
        are_global: bool = False,
    ) -> None:
        super().__init__(table_of(dataset), num_threads_of(dataset))
        self._dataset, self._source_order = samples_of(dataset), Order.of(dataset)
        self._groups, self._are_global = groups, are_global
        self._labels = [tuple(x) if isinstance(x, list) else x for x in groups.labels.tolist()]
        self._shapes = [None if field is None else BatchShape(field, x) for x in self._labels]
        option = "global_batch_size" if are_global else "batch_size"
        self._batch_sizes = _batch_sizes(option, self._labels, sizes)

    @property
    def _bucketing(self) -> Bucketing:
        settings = self._labels, self._shapes, self._batch_sizes, self._are_global
        return Bucketing(self._groups.members, self._groups.counts, *settings)

    @functools.cached_property
    def _streams(self) -> list[Stream]:
        order, groups = self._source_order, self._groups
        sources = order.sources() or [(len(self), 1)]
        return streams_of(groups.members, groups.counts, sources, order.sample_weights())

    def __repr__(self) -> str:
        counts = f"{len(self)} samples in {len(self._labels)} buckets"
        return f"buckets({counts}, fields={self._table.schema!r})"

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        if not all(getattr(index, "bucket", None) for index in indices):
            action = "used in a DataLoader without its batch_sampler()"
            raise TypeError(self._bypass_error.format(action=action))
        return self._dataset.__getitems__(indices)

    def counts(self) -> dict[Any, int]:
        """Return the number of samples in each bucket, keyed by the bucket's shape or label."""
        return dict(zip(self._labels, self._groups.counts.tolist(), strict=True))

    def batch_sampler(
        self,
        batch_size: int,
        *,
        shuffle: bool | Blocks = True,
        seed: int = 0,
        drop_last: bool = False,
        samples_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> BucketSampler:
        """Return a batch sampler for ``DataLoader(dataset, batch_sampler=...)``.

        The options are those of `ShardSampler`.
        """
        order = Order.of(
            self,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            samples_per_epoch=samples_per_epoch,
            ranks=Ranks(rank, world_size),
        )
        return BucketSampler(order)


@public
def buckets(
    dataset: ShardDataset | Mix | Weighted,
    by: str | int | ArrayLike,
    *,
    sizes: ArrayLike | None = None,
    batch_size: BatchSizes | None = None,
    global_batch_size: BatchSizes | None = None,
) -> Buckets:
    """Return a dataset whose batches each contain samples of one image shape or one label.

    Pass the result to `Loader` or `IterableShardDataset`, or use its ``batch_sampler()`` with a
    DataLoader. At each step all ranks load from the same bucket, so the last batch of each bucket
    is padded.

    Args:
        dataset: The dataset whose samples are grouped. With a `mix`, a `weighted` dataset or a
            loader's `samples_per_epoch`, every batch is full. Each sample then gets its share over
            several epochs, and not exactly in each one.
        by: The name of an image field, to group by the (height, width) after its transform. Or an
            array with a label for each sample: a number, a string, or a row of numbers.
        sizes: An N x 2 array of the stored images' heights and widths, which avoids reading their
            headers. An image that turns out to have a different shape is treated as a bad sample.
        batch_size: A dict or a function that maps a shape or a label to its batch size per rank.
            Buckets that a dict omits use the loader's batch size.
        global_batch_size: The same, but over all ranks, so that a run can resume on another number
            of ranks.

    Example:
        dataset = pyshard.ShardDataset("demo/mixed", {"image": "jpg"})
        buckets = pyshard.buckets(dataset, "image")
        assert buckets.counts() == {(120, 200): 10, (160, 160): 10, (200, 120): 10}
    """
    if not isinstance(dataset, (Mix, Weighted)):
        require_shard_dataset(dataset, "buckets", "Call it on the dataset of single samples")
    if Order.of(dataset).packs():
        raise TypeError("packs cannot be put into buckets; use either packed() or buckets()")
    if batch_size is not None and global_batch_size is not None:
        raise ValueError("give buckets() either batch_size or global_batch_size, not both")
    batching = (batch_size, False) if global_batch_size is None else (global_batch_size, True)
    table = table_of(dataset)
    if isinstance(by, (str, Integral)):
        groups, table = _group_by_shape(table, by, sizes, num_threads_of(dataset))
        return Buckets(with_table(dataset, table), groups, by, *batching)
    if sizes is not None:
        raise ValueError(
            "sizes can be used only if the by= of buckets() names an image field; leave sizes out "
            "when you group by labels"
        )
    return Buckets(dataset, _group_by_label(table, by), None, *batching)


def _batch_sizes(option: str, labels: list[Any], given: BatchSizes | None) -> list[int | None]:
    if given is None:
        return [None] * len(labels)
    if isinstance(given, Mapping):
        if labels and given and not given.keys() & set(labels):
            raise ValueError(
                f"{option} has the keys {list(given)[:3]}, and none of them is a bucket. Use the "
                f"buckets' shapes or labels as keys, such as {labels[0]!r}"
            )
        given = given.get  # type: ignore[assignment]
    if not callable(given):
        raise TypeError(
            f"the {option} of buckets() must be a dict or a function that gives each bucket's "
            f"size, not {given!r}; pass a single size for all buckets to the loader"
        )
    return [checks.optional_integer(f"{option} for {x!r}", given(x), 1, 2**31) for x in labels]


def _group_by_label(table: Table, given: Any) -> Grouping:
    checks.positional("by", given)
    labels = as_array(given)
    if labels.dtype == object and all(isinstance(label, str) for label in labels.flat):
        labels = labels.astype(str)
    if labels.ndim not in (1, 2) or len(labels) != table.selection.size:
        raise ValueError(
            "by must name an image field, or have a label for each of the "
            f"{table.selection.size:,} samples, as dataset.values() does; "
            f"its shape is {labels.shape}"
        )
    if labels.dtype.kind not in "biufUS" or (labels.dtype.kind == "f" and np.isnan(labels).any()):
        raise ValueError(
            "bucket labels must be all numbers or all text, with no missing values; give the field "
            "a default=, or fill in the missing values, for example with np.nan_to_num()"
        )
    return _cached_grouping(
        table, ["labels", hash_array(labels)], lambda: labels, lambda found: found
    )


def _group_by_shape(
    table: Table, name: Any, given: Any, threads: int | None
) -> tuple[Grouping, Table]:
    """Group samples into buckets by the shape that an image field has after its transform.

    Also returns the dataset's contents, changed to raise if a later edit of that transform changes
    the shapes.
    """
    fields = [binding.schema.fields.get(name) for binding in table.bindings]
    if any(field is None or size_field(field) is None for field in fields):
        raise ValueError(
            f"by={name!r} must name an image field of {table.schema!r}. To group by anything else, "
            "pass a label for each sample, such as dataset.values(pyshard.Size('mp4'))"
        )
    sizes = _read_sizes(table, name, threads) if given is None else _check_sizes(table, given)
    steps = [settings_digest(binding.schema.fields[name]) for binding in table.bindings]
    identity = ["shapes-v2", hash_array(sizes), *steps, table.selection.fingerprint]

    def decode_shapes(codes: Ints) -> Ints:
        return np.stack([codes >> 32, codes & 0xFFFFFFFF], axis=1)

    groups = _cached_grouping(
        table, identity, lambda: _shape_codes(table, name, sizes), decode_shapes
    )
    return groups, _with_bucket_shapes(table, name, sizes, groups)


def _with_bucket_shapes(table: Table, name: Any, sizes: NDArray[Any], groups: Grouping) -> Table:
    """Make a dataset raise if its image transform is later edited to give other output shapes.

    The samples were grouped into buckets by those shapes. To keep the check cheap, it covers only a
    few thousand image sizes.
    """
    first_of_each = groups.members[np.cumsum(groups.counts) - groups.counts]
    chosen = np.concatenate([sizes[:: len(sizes) // _CHECKED_SIZES + 1], sizes[first_of_each]])
    chosen = np.unique(np.nan_to_num(chosen).astype(np.int64), axis=0)
    bindings = []
    for binding in table.bindings:
        shapes = BucketShapes(chosen, _shapes_for(binding, name, chosen))
        bindings.append(dataclasses.replace(binding, schema=binding.schema.for_buckets(shapes)))
    return Table(bindings, table.selection)


def _shapes_for(binding: Binding, name: Any, sizes: NDArray[Any]) -> Ints:
    binding.refresh()
    return output_shapes(binding.readers[name], np.nan_to_num(sizes).astype(np.int64))


def _check_sizes(table: Table, given: Any) -> NDArray[Any]:
    checks.positional("sizes", given)
    sizes = as_array(given)
    if sizes.shape != (table.selection.size, 2) or sizes.dtype.kind not in "iuf":
        raise ValueError(
            f"sizes must hold a height and a width for each of the {table.selection.size:,} "
            f"samples, as np.stack([heights, widths], axis=1) does, "
            f"not {sizes.shape} of {sizes.dtype}"
        )
    if sizes.size and not 1 <= sizes.min() <= sizes.max() < 2**31:
        index = int(np.argmin(((sizes >= 1) & (sizes < 2**31)).all(axis=1)))
        raise ValueError(
            f"sizes[{index}] is {sizes[index].tolist()}, which is not a valid height and width; "
            "remove such samples with subset()"
        )
    return sizes


def _read_sizes(table: Table, name: Any, threads: int | None) -> NDArray[Any]:
    """Read each image's height and width from its header.

    Both are NaN for a sample whose image is unreadable with on_error="replace", or is missing and
    has a default.
    """

    def read(part: Table) -> NDArray[Any]:
        field = size_field(part.schema.fields[name])
        assert field is not None
        part = with_schema(part, Schema({"values": field}), threads)
        try:
            sizes = Values(part, part.cache, None, threads).array()
        except ShardError as error:
            if type(error) is not ShardError or error.key is None:
                raise
            cause = f'{error.cause}; to continue without such samples, pass on_error="replace"'
            raise ShardError(cause, error.shard, error.key) from error.__cause__
        return sizes if sizes.ndim == 2 else np.full((len(sizes), 2), np.nan)

    if len(table.bindings) == 1:
        return read(table)
    sizes = np.empty((table.selection.size, 2), np.float32)
    for part, indices in table.by_binding():
        sizes[indices] = read(part)
    return sizes


def _shape_codes(table: Table, name: Any, sizes: NDArray[Any]) -> Ints:
    """Return the shape of each sample's image after its transform, as ``height << 32 | width``.

    A sample without a usable image joins the largest bucket. Its error appears when it is loaded.
    """
    codes = np.empty(table.selection.size, np.int64)
    for chunk in index_chunks(len(codes)):
        for binding, _, rows in table.locate(chunk):
            codes[chunk[rows]] = _shapes_for(binding, name, sizes[chunk[rows]])
    if (codes < 0).any():
        raise ValueError(
            f"the output shapes of {table.schema.fields[name]!r} depend on its random draws, so "
            "they cannot be grouped into buckets; replace the steps that choose a random size or "
            "aspect ratio with ResizeToBucket or ResizeToPatches"
        )
    if not codes.all():
        known, counts = np.unique(codes[codes > 0], return_counts=True)
        if len(known) == 0:
            raise ValueError(f"no sample has an image that {table.schema.fields[name]!r} can load")
        codes[codes == 0] = known[np.argmax(counts)]
    return codes


def _cached_grouping(
    table: Table,
    identity: list[str],
    compute: Callable[[], NDArray[Any]],
    as_labels: Callable[[NDArray[Any]], NDArray[Any]],
) -> Grouping:
    """Return which samples are in each bucket, from the cache. Builds a missing or damaged entry.

    Args:
        identity: Everything that the grouping depends on.
        compute: A function that returns the value by which each sample is grouped.
        as_labels: A function that converts those values to the labels that users see.
    """

    def write(file: BinaryIO) -> None:
        labels = compute()
        order = (
            np.argsort(labels, kind="stable") if labels.ndim == 1 else np.lexsort(labels.T[::-1])
        )
        ordered = labels[order]
        differs = ordered[1:] != ordered[:-1]
        is_first = np.append(True, differs if labels.ndim == 1 else differs.any(axis=1))
        starts = np.flatnonzero(is_first[: len(labels)])
        counts = np.diff(np.append(starts, len(labels)))
        write_grouping(file, counts, order, as_labels(ordered[starts]))

    key = f"{_CACHE_FOLDER}/{digest(identity)}"
    return Grouping(table.cache, key, table.cache.get_or_build(key, write))
