"""Packs, which are lists of samples that fit a budget. csrc/order/packing.h has the algorithm."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from pyshard import _core
from pyshard._base import checks
from pyshard._base.checks import Ints
from pyshard._base.released import public
from pyshard._datasets.dataset import DatasetOrder, Loadable, ShardDataset, require_shard_dataset
from pyshard._datasets.grouping import Grouping, as_array, hash_array, write_grouping
from pyshard._order.packs import Packs
from pyshard._storage.cache import digest

_CACHE_FOLDER = "packs-v1"


class _PackedOrder(DatasetOrder):
    dataset: "Packed"

    fingerprint_error = (
        "the state is from another dataset, or from other packs: the samples, their lengths, the "
        "budget or the seed of packed() differ. Use the same ones, or start a new epoch without "
        "the state"
    )

    def fingerprint(self) -> str:
        return digest(["packs", super().fingerprint(), self.dataset._groups.fingerprint])

    def is_in_stored_order(self) -> bool:
        return self.dataset._keeps_order and super().is_in_stored_order()

    def packs(self) -> Sequence[Packs]:
        groups = self.dataset._groups
        return [Packs(groups.members, groups.starts)]


@public
class Packed(Loadable):
    """A dataset whose samples are lists of another dataset's samples.

    Create it with `packed`, and pass it to `Loader`, `IterableShardDataset` or `mix`. It cannot be
    indexed. An `Index` field gives a sample's index in the original dataset.
    """

    _order_type = _PackedOrder
    _works_with_sampler = False
    _bypass_error = (
        "a packed dataset cannot be {action}. Pass it to pyshard.Loader, or wrap it in a "
        "pyshard.IterableShardDataset for a DataLoader"
    )

    def __init__(self, dataset: ShardDataset, groups: Grouping, keeps_order: bool) -> None:
        super().__init__(dataset._table, dataset._num_threads)
        self._groups, self._keeps_order = groups, keeps_order

    def __len__(self) -> int:
        return len(self._groups.counts)

    def __repr__(self) -> str:
        counts = f"{len(self._groups.members)} samples in {len(self)} packs"
        return f"packed({counts}, fields={self._table.schema!r})"


@public
def packed(
    dataset: ShardDataset, lengths: ArrayLike, budget: int, *, seed: int | None = 0
) -> Packed:
    """Return a dataset whose samples are packs: lists of samples whose lengths fit a budget.

    The packs are planned once and cached, so their number is the dataset's length, and shuffling,
    `mix` and resuming work as for single samples. A batch is a list of packs, which you join in a
    `collate_fn`. With ``on_error="replace"``, a bad sample is left out of its pack.

    Args:
        dataset: The dataset whose samples are packed.
        lengths: An integer for each sample, such as its number of tokens, from ``values()``.
        budget: The most that the lengths in one pack add up to. A longer sample raises an error.
        seed: Decides which samples meet in a pack. With None, each pack holds samples that are
            stored near each other, as ``shuffle=Blocks()`` needs, and packs are a little less full.

    Example:
        dataset = pyshard.ShardDataset("demo/shards", {"caption": "txt"})
        packs = pyshard.packed(dataset, [len(text) for text in dataset.values("txt")], 64)
        (pack,) = next(iter(pyshard.Loader(packs, 1, shuffle=True)))
        assert sum(len(sample["caption"]) for sample in pack) <= 64
    """
    advice = "Pack each dataset, and then mix the results. Or join the datasets with +"
    require_shard_dataset(dataset, "packed", advice)
    budget = checks.integer("budget", budget, 1, 2**53)
    seed = checks.optional_integer("seed", seed, 0, 2**64 - 1)
    sizes = _checked_lengths(lengths, dataset, budget)

    def write(file: BinaryIO) -> None:
        members, counts = _core.pack(sizes, budget, seed)
        write_grouping(file, counts, members, np.empty(0))

    cache = dataset._table.cache
    key = f"{_CACHE_FOLDER}/{digest([hash_array(sizes), budget, seed])}"
    return Packed(dataset, Grouping(cache, key, cache.get_or_build(key, write)), seed is None)


def _checked_lengths(given: Any, dataset: ShardDataset, budget: int) -> Ints:
    checks.positional("lengths", given)
    lengths = as_array(given)
    if lengths.shape != (len(dataset),) or lengths.dtype.kind not in "iuf":
        raise ValueError(
            f"lengths must hold a number for each of the {len(dataset):,} samples, as "
            f"dataset.values() does, not {lengths.shape} of {lengths.dtype}"
        )
    is_whole = lengths.dtype.kind != "f" or (lengths == np.floor(lengths)).all()
    if len(lengths) and not (is_whole and lengths.min() >= 0):
        index = int(np.argmin((lengths >= 0) & (lengths == np.floor(lengths))))
        raise ValueError(
            f"lengths[{index}] is {lengths[index]}, but lengths must be whole numbers of at least "
            "0. Round them up with np.ceil, and remove samples that have none with subset()"
        )
    if len(lengths) and lengths.max() > budget:
        index = int(np.argmax(lengths))
        raise ValueError(
            f"{int((lengths > budget).sum()):,} samples are longer than the budget of {budget:,}, "
            f"such as {dataset.keys()[index]!r} with {lengths[index]}. Raise the budget, or leave "
            "them out, as in lengths = np.asarray(lengths); "
            "packed(dataset.subset(lengths <= budget), lengths[lengths <= budget], budget)"
        )
    return np.ascontiguousarray(lengths, np.int64)
