"""All that an order knows of a dataset."""

from collections.abc import Callable, Sequence, Sized
from typing import NamedTuple

from pyshard._base.types import Ints


class Population(NamedTuple):
    size: int
    fingerprint: Callable[[], str]  # For resume states. It may take a pass over a selection.
    bytes_per_sample: float = 0  # 0 if unknown.
    is_in_stored_order: bool = True
    sources: Sequence[tuple[int, int]] = ()  # A mix's sizes and weights.
    sample_weights: Sequence[Ints] = ()  # By source, their running sums; empty if all are equal.


def population_of(dataset: Sized) -> Population:
    """Of anything with a length. pyshard's own datasets tell more."""
    if describe := getattr(dataset, "_population", None):
        return describe()  # type: ignore[no-any-return]
    return Population(len(dataset), lambda: f"{len(dataset)} samples")
