"""A mix of several datasets in fixed proportions. csrc/order/mixture.h has the algorithm."""

import functools
import hashlib
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence, Set
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from pyshard._base.checks import Ints
from pyshard._base.released import public
from pyshard._datasets.dataset import DatasetOrder, Loadable, ShardDataset, require_shard_dataset
from pyshard._datasets.packed import Packed
from pyshard._datasets.weighted import Weighted
from pyshard._order.order import Order
from pyshard._order.packs import Packs
from pyshard._table.keys import check_matches
from pyshard._table.table import Table

# Proportions are rounded to multiples of 1 / _PARTS, so that [0.7, 0.3] and [7, 3] are the same
# mix. Decimals and small fractions stay exact. Saved resume states depend on this number.
_PARTS = 10**9 * 3**2 * 7 * 11 * 13


class _MixOrder(DatasetOrder):
    dataset: "Mix"

    fingerprint_error = (
        "the state is from another dataset or mix: the mixed datasets, their order or their "
        "weights differ. Use the same ones, or start a new epoch without the state"
    )

    def fingerprint(self) -> str:
        pairs = zip(self.dataset._selections, self.dataset._weights, strict=True)
        text = "mix" + "".join(f" {view.fingerprint}:{weight}" for view, weight in pairs)
        text += "".join(Order.of(source).fingerprint() for source in self.dataset._packed)
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    def sources(self) -> Sequence[tuple[int, int]]:
        return list(zip(self.dataset._sizes, self.dataset._weights, strict=True))

    def sample_weights(self) -> tuple[Ints, ...]:
        return self.dataset._sample_weights

    def packs(self) -> Sequence[Packs]:
        return [Order.of(source).packs()[0] for source in self.dataset._packed]

    def is_in_stored_order(self) -> bool:
        packed = (Order.of(source).is_in_stored_order() for source in self.dataset._packed)
        return super().is_in_stored_order() and all(packed)


@public
class Mix(Loadable):
    """A dataset that draws its samples from several datasets in fixed proportions.

    Create it with `mix`, and load it with `Loader` or `IterableShardDataset`. It cannot be indexed.
    An `Index` field numbers the samples of the first dataset, then those of the second, and so on.
    """

    _order_type = _MixOrder
    _works_with_sampler = False
    _bypass_error = (
        "a mix cannot be {action}, because that would ignore its weights. Pass it to "
        "pyshard.Loader, or wrap it in a pyshard.IterableShardDataset for a DataLoader"
    )

    def __init__(self, sources: list[ShardDataset | Weighted | Packed], weights: list[int]) -> None:
        tables = [source._table for source in sources]
        num_threads = next(filter(None, (source._num_threads for source in sources)), None)
        super().__init__(functools.reduce(Table.followed_by, tables), num_threads)
        check_matches(self._table)
        self._selections = [table.selection for table in tables]
        equal = (np.empty(0, np.int64),)
        self._sample_weights = tuple((Order.of(s).sample_weights() or equal)[0] for s in sources)
        self._sizes = tuple(map(len, sources))
        self._weights = tuple(weights)
        self._packed = [source for source in sources if isinstance(source, Packed)]

    def __len__(self) -> int:
        return sum(self._sizes)

    def __repr__(self) -> str:
        total = sum(self._weights)
        shares = ", ".join(
            f"{100 * weight / total:.4g}% from {size} {'packs' if self._packed else 'samples'}"
            for size, weight in zip(self._sizes, self._weights, strict=True)
        )
        return f"mix({shares}; fields={self._table.schema!r})"


@public
def mix(datasets: Iterable[ShardDataset | Weighted | Packed], weights: Iterable[float]) -> Mix:
    """Return a dataset that draws from several datasets in fixed proportions.

    Pass the result to `Loader` or `IterableShardDataset`. Each dataset starts again when it runs
    out, and the next epoch continues where it stopped. An epoch is as long as all the datasets
    together, unless the loader has `samples_per_epoch`.

    Args:
        datasets: The datasets to mix, which may be `weighted`, or all `packed`. Their fields must
            have the same names and types.
        weights: The proportion of samples to draw from each dataset, regardless of its size. Only
            the ratios of the weights matter.

    Example:
        small = pyshard.ShardDataset("demo/shards/part-00000.tar", ("txt",))
        large = pyshard.ShardDataset("demo/shards/part-{00001..00003}.tar", ("txt",))
        loader = pyshard.Loader(pyshard.mix([small, large], [0.5, 0.5]), 32, shuffle=True)
    """
    sources, given = _as_list("datasets", datasets), _as_list("weights", weights)
    if not sources:
        raise ValueError("mix needs at least one dataset")
    if len(given) != len(sources):
        raise ValueError(
            f"mix got {len(sources)} datasets and {len(given)} weights; give one weight for each"
        )
    for number, source in enumerate(sources):
        if isinstance(source, Mix):
            raise TypeError("a mix cannot be mixed again; list all the datasets in one mix")
        if isinstance(source, Packed) != isinstance(sources[0], Packed):
            raise TypeError("packs cannot be mixed with single samples; call packed() on each one")
        if not isinstance(source, (Weighted, Packed)):
            advice = "Buckets cannot be mixed; mix the datasets first, as in buckets(mix(...), ...)"
            require_shard_dataset(source, "mix", advice)
        if len(source) == 0:
            raise ValueError(f"datasets[{number}] has no samples; leave it out of the mix")
        first, own = sources[0]._table.schema, source._table.schema
        if not first.is_compatible(own):
            raise ValueError(
                f"datasets with the fields {first!r} and {own!r} cannot be mixed; use "
                "with_fields() to give them the same field names and types, in the same order"
            )
    return Mix(sources, _integer_weights(given))


def _as_list(name: str, values: Any) -> list[Any]:
    if isinstance(values, (np.ndarray, torch.Tensor)):
        values = values.tolist()
    if not isinstance(values, Iterable) or isinstance(values, (str, bytes, Mapping, Set)):
        raise TypeError(
            f"{name} must be a list, not {type(values).__name__}; write mix([a, b], [0.7, 0.3])"
        )
    return list(values)


def _integer_weights(weights: list[Any]) -> list[int]:
    """Return the smallest integers that have the same ratios as the weights."""
    exact = [_fraction(f"weights[{number}]", weight) for number, weight in enumerate(weights)]
    total = sum(exact)
    parts = [round(weight * _PARTS / total) for weight in exact]
    if 0 in parts:
        number = parts.index(0)
        raise ValueError(
            f"weights[{number}]={weights[number]!r} is too small, relative to the other weights, "
            "for its dataset ever to be drawn; increase it, or leave that dataset out"
        )
    divisor = math.gcd(*parts)
    return [part // divisor for part in parts]


def _fraction(name: str, weight: Any) -> Fraction:
    if isinstance(weight, bool) or not isinstance(weight, numbers.Real):
        raise TypeError(f"{name} must be a number, not {weight!r}")
    value = float(weight)
    if not 0 < value < math.inf:
        raise ValueError(
            f"{name} must be finite and above 0, not {weight!r}; "
            "to take nothing from a dataset, leave it out"
        )
    return Fraction(value)
