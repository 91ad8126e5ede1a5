"""A dataset that is sampled in proportion to weights. csrc/order/weights.h has the algorithm."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from pyshard._base import checks
from pyshard._base.checks import Ints
from pyshard._base.released import public
from pyshard._datasets.dataset import DatasetOrder, Loadable, ShardDataset, require_shard_dataset
from pyshard._table.selection import WithWeights

_CHUNK = 1 << 20
_COARSE_BITS = 20


class _WeightedOrder(DatasetOrder):
    dataset: "Weighted"

    def sample_weights(self) -> tuple[Ints, ...]:
        return (self.dataset._ends,)


@public
class Weighted(Loadable):
    """A dataset from which a loader draws each sample in proportion to that sample's weight.

    Create it with `weighted`, and pass it to `Loader`, `IterableShardDataset`, `ShardSampler` or
    `mix`. It cannot be indexed. An `Index` field gives a sample's index in the original dataset.
    """

    _order_type = _WeightedOrder
    _bypass_error = (
        "a weighted dataset cannot be {action}, because that would ignore the weights. Pass it to "
        "pyshard.Loader, or write "
        "DataLoader(dataset, sampler=pyshard.ShardSampler(weighted(dataset, weights)))"
    )

    def __init__(self, dataset: ShardDataset, ends: Ints) -> None:
        table = dataset._table.through(WithWeights(dataset._table.selection, ends))
        super().__init__(table, dataset._num_threads)
        self._ends = ends  # The cumulative weights.

    def __repr__(self) -> str:
        return f"weighted({len(self)} samples, fields={self._table.schema!r})"


@public
def weighted(dataset: ShardDataset, weights: ArrayLike) -> Weighted:
    """Return a dataset whose samples are drawn in proportion to their weights.

    Pass the result to `Loader`, `IterableShardDataset`, `ShardSampler` or `mix`. In an epoch of n
    samples, sample i appears ``n * weights[i] / sum(weights)`` times, rounded down or up. The
    rounding is random and unbiased, and changes in each epoch. n is the dataset's length, unless
    the loader has `samples_per_epoch`. With `repeats`, n is divided by the number of copies.

    Args:
        dataset: The dataset to draw from.
        weights: One number for each sample, for example from ``dataset.values()``. Only their
            ratios matter. A sample with weight 0 is never drawn.

    Example:
        dataset = pyshard.ShardDataset("demo/shards", ("jpg", "cls"))
        scores = dataset.values(pyshard.Json(path="similarity"))
        loader = pyshard.Loader(pyshard.weighted(dataset, scores), 32, shuffle=True)
    """
    advice = (
        "To weight a mix, call weighted() on each dataset before mix(). To weight buckets, call "
        "buckets() on the weighted dataset"
    )
    require_shard_dataset(dataset, "weighted", advice)
    checks.positional("weights", weights)
    return Weighted(dataset, _cumulative_weights(_check_weights(weights, len(dataset))))


def _check_weights(weights: Any, size: int) -> NDArray[Any]:
    if isinstance(weights, torch.Tensor) and not weights.is_complex():
        weights = weights.detach().cpu().double()
    array: NDArray[Any] = np.asarray(weights)
    if array.dtype.kind not in "biuf" or array.ndim != 1:
        raise TypeError(
            "weights must be a list or an array with a number for each sample, not "
            f"{type(weights).__name__} of {array.dtype} and shape {array.shape}"
        )
    if len(array) != size:
        raise ValueError(
            f"weighted got {len(array):,} weights for {size:,} samples; give one for each sample "
            "of this dataset, as dataset.values() does. If you have a weight for each class, index "
            "that array by the samples' labels, as in by_class[labels]"
        )
    if size and not 0 <= array.min() <= array.max() < np.inf:
        index = int(np.argmin(np.isfinite(array) & (array >= 0)))
        raise ValueError(
            f"weights[{index}] is {array[index]}, but weights must be finite and at least 0; use "
            "np.nan_to_num(weights, posinf=0).clip(0) to give such samples a weight of 0"
        )
    if not array.any():
        raise ValueError("no sample has a weight above 0, so there is nothing to draw")
    return array


def _cumulative_weights(weights: NDArray[Any]) -> Ints:
    """Scale weights to integers whose total is below 2^62, and return their cumulative sums.

    Saved resume states depend on the exact result. So no sum is computed in floating point, where
    it would depend on the machine.
    """
    largest = float(weights.max())
    chunks = [slice(start, start + _CHUNK) for start in range(0, len(weights), _CHUNK)]

    def scaled(chunk: slice, bits: int) -> Ints:
        ratios = weights[chunk].astype(np.float64) / largest
        return np.ceil(np.ldexp(ratios, bits)).astype(np.int64)

    coarse = sum(int(scaled(chunk, _COARSE_BITS).sum()) for chunk in chunks)
    ends = np.empty(len(weights), np.int64)
    for chunk in chunks:
        ends[chunk] = scaled(chunk, 62 - coarse.bit_length() + _COARSE_BITS)
    return np.cumsum(ends, out=ends)
