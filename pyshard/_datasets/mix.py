"""Several datasets in fixed shares. csrc/order/mixture.h says how they take turns."""

import functools
import hashlib
import math
import numbers
from collections.abc import Iterable, Mapping, Set
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from pyshard._base.released import public
from pyshard._datasets.arrangement import Arrangement
from pyshard._datasets.dataset import ShardDataset, require_native_access
from pyshard._datasets.weighted import Weighted
from pyshard._order.population import Population
from pyshard._table.shared_keys import check_matches
from pyshard._table.table import Table

# Shares are rounded to whole parts of this, so that [0.7, 0.3] and [7, 3] are one mix. Decimals and
# small fractions divide it. Saved states depend on it.
_PARTS = 10**9 * 3**2 * 7 * 11 * 13


@public
class Mix(Arrangement):
    """What `mix` returns. Its samples are numbered through the sources in turn."""

    def __init__(self, sources: list[ShardDataset | Weighted], weights: list[int]) -> None:
        tables = [source._table for source in sources]
        self._table = functools.reduce(Table.followed_by, tables)
        check_matches(self._table)
        self._selections = [each.selection for each in tables]
        self._sizes = tuple(map(len, sources))
        self._weights = tuple(weights)
        equal = np.empty(0, np.int64)
        self._sample_weights = [(s._population().sample_weights or [equal])[0] for s in sources]
        self._num_threads = next(filter(None, (source._num_threads for source in sources)), None)

    def __repr__(self) -> str:
        total = sum(self._weights)
        shares = ", ".join(
            f"{100 * weight / total:.4g}% from {size} samples"
            for size, weight in zip(self._sizes, self._weights, strict=True)
        )
        return f"mix({shares}; fields={self._table.schema!r})"

    def _population(self) -> Population:
        sources = list(zip(self._sizes, self._weights, strict=True))
        return self._table.population(len(self))._replace(
            fingerprint=self._fingerprint, sources=sources, sample_weights=self._sample_weights
        )

    def _fingerprint(self) -> str:
        pairs = zip(self._selections, self._weights, strict=True)
        text = "mix" + "".join(f" {view.fingerprint}:{weight}" for view, weight in pairs)
        return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

    def _refusal(self, user: str) -> TypeError:
        return TypeError(
            f"{user} does not work on a mix; pass it to pyshard.Loader, or give the DataLoader a "
            "pyshard.IterableShardDataset of it"
        )


@public
def mix(datasets: Iterable[ShardDataset | Weighted], weights: Iterable[float]) -> Mix:
    """Datasets in fixed shares, for `Loader` and `IterableShardDataset` in place of a dataset.

    Each source is gone through again and again, at its own pace and across epochs. An epoch is as
    long as the sources together, unless the loader has `samples_per_epoch`.

    Args:
        datasets: The sources, which may be `weighted`. Their fields have the same names and types.
        weights: Each source's share of the samples, whatever its size. Only their ratios matter.

    Example:
        small = pyshard.ShardDataset("demo/shards/part-00000.tar", ("txt",))
        large = pyshard.ShardDataset("demo/shards/part-{00001..00003}.tar", ("txt",))
        loader = pyshard.Loader(pyshard.mix([small, large], [0.5, 0.5]), 32, shuffle=True)
    """
    sources, given = _listed("datasets", datasets), _listed("weights", weights)
    if not sources:
        raise ValueError("mix needs at least one dataset")
    if len(given) != len(sources):
        raise ValueError(
            f"mix got {len(sources)} datasets and {len(given)} weights; give one weight for each"
        )
    for number, source in enumerate(sources):
        if isinstance(source, Mix):
            raise TypeError("a mix cannot be mixed again; list all the datasets in one mix")
        if isinstance(source, Arrangement) and not isinstance(source, Weighted):
            raise TypeError("buckets cannot be mixed; make the buckets of the datasets' sum, a + b")
        if not isinstance(source, Weighted):
            require_native_access(source, "mix")
        if len(source) == 0:
            raise ValueError(f"datasets[{number}] has no samples; leave it out of the mix")
        first, own = sources[0]._table.schema, source._table.schema
        if not first.goes_with(own):
            raise ValueError(
                f"datasets with the fields {first!r} and {own!r} cannot be mixed; give them the "
                "same names and types, in the same order, through with_fields()"
            )
    return Mix(sources, _whole_numbers(given))


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, (np.ndarray, torch.Tensor)):
        values = values.tolist()
    if not isinstance(values, Iterable) or isinstance(values, (str, bytes, Mapping, Set)):
        raise TypeError(
            f"{name} must be a list, not {type(values).__name__}; write mix([a, b], [0.7, 0.3])"
        )
    return list(values)


def _whole_numbers(weights: list[Any]) -> list[int]:
    """The smallest ones in the same ratios."""
    exact = [_fraction(f"weights[{number}]", weight) for number, weight in enumerate(weights)]
    total = sum(exact)
    parts = [round(weight * _PARTS / total) for weight in exact]
    if 0 in parts:
        number = parts.index(0)
        raise ValueError(
            f"weights[{number}]={weights[number]!r} is too small beside the others ever to be "
            "drawn; raise it, or leave its dataset out"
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
