"""A dataset whose samples come in proportion to weights. csrc/order/weights.h says how."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from pyshard._base import checks
from pyshard._base.released import public
from pyshard._base.types import Ints
from pyshard._datasets.arrangement import Arrangement
from pyshard._datasets.dataset import ShardDataset, require_native_access
from pyshard._order.population import Population
from pyshard._table.selection import Weighed

_CHUNK = 1 << 20
_COARSE_BITS = 20


@public
class Weighted(Arrangement):
    """What `weighted` returns. Its samples have the indices that they have in the dataset."""

    def __init__(self, dataset: ShardDataset, ends: Ints) -> None:
        self._table = dataset._table.through(Weighed(dataset._table.selection, ends))
        self._ends = ends
        self._num_threads = dataset._num_threads

    def __repr__(self) -> str:
        return f"weighted({len(self)} samples, fields={self._table.schema!r})"

    def _population(self) -> Population:
        return self._table.population(len(self))._replace(sample_weights=[self._ends])

    def _refusal(self, user: str) -> TypeError:
        return TypeError(
            f"{user} would pass by the weights. Give weighted(...) to pyshard.Loader, or write "
            "DataLoader(dataset, sampler=pyshard.ShardSampler(weighted(dataset, weights)))"
        )


@public
def weighted(dataset: ShardDataset, weights: ArrayLike) -> Weighted:
    """Stands for a dataset in `Loader`, `IterableShardDataset`, `ShardSampler` and `mix`.

    In an epoch of n, sample i comes ``n * weights[i] / sum(weights)`` times, rounded down or up.
    Which way is drawn anew in each epoch, without bias. n is the dataset's length, unless the
    loader has `samples_per_epoch`; with `repeats`, it counts the groups of copies.

    Args:
        dataset: The samples.
        weights: One for each sample, as from ``dataset.values()``. Only their ratios matter. A
            sample of weight 0 never comes.

    Example:
        dataset = pyshard.ShardDataset("demo/shards", ("jpg", "cls"))
        scores = dataset.values(pyshard.Json(path="similarity"))
        loader = pyshard.Loader(pyshard.weighted(dataset, scores), 32, shuffle=True)
    """
    if isinstance(dataset, Arrangement):
        raise TypeError(
            "weighted takes a ShardDataset. In a mix, give weights to each source; with buckets, "
            "repeat indices in subset()"
        )
    require_native_access(dataset, "weighted")
    checks.positional("weights", weights)
    return Weighted(dataset, _running_sums(_checked(weights, len(dataset))))


def _checked(weights: Any, size: int) -> NDArray[Any]:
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
            "of this view, as dataset.values() does. For weights by class, write by_class[labels]"
        )
    if size and not 0 <= array.min() <= array.max() < np.inf:
        index = int(np.argmin(np.isfinite(array) & (array >= 0)))
        raise ValueError(
            f"weights[{index}] is {array[index]}, and weights must be finite and at least 0; "
            "np.nan_to_num(weights).clip(0) gives such samples no weight"
        )
    if not array.any():
        raise ValueError("no sample has a weight above 0, so there is nothing to draw")
    return array


def _running_sums(weights: NDArray[Any]) -> Ints:
    """Of whole numbers in the same ratios, below 2^62 together. Resume states depend on them.

    No sum is taken in floating point, where its result would depend on the machine.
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
