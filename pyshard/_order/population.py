"""All that an order knows of a dataset."""

from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple

from numpy.typing import NDArray

from pyshard._base.types import Ints
from pyshard._order.plans import BatchShape


class Bucketing(NamedTuple):
    members: NDArray[Any]  # The indices, bucket by bucket.
    counts: Ints  # This and the rest are by bucket.
    labels: Sequence[Any]
    shapes: Sequence[BatchShape | None]
    batch_sizes: Sequence[int | None]  # On each rank. None is the loader's.


class Population(NamedTuple):
    size: int
    fingerprint: Callable[[], str]  # For resume states. It may take a pass over a selection.
    bytes_per_sample: float = 0  # 0 if unknown.
    is_in_stored_order: bool = True
    sources: Sequence[tuple[int, int]] = ()  # A mix's sizes and weights.
    sample_weights: Sequence[Ints] = ()  # By source, their running sums; empty if all are equal.
    buckets: Bucketing | None = None


def population_of(dataset: Sized) -> Population:
    """Of anything with a length. pyshard's own datasets tell more."""
    if describe := getattr(dataset, "_population", None):
        return describe()  # type: ignore[no-any-return]
    return Population(len(dataset), lambda: f"{len(dataset)} samples")
