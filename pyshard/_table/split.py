"""Cutting a selection into parts of given fractions."""

import itertools
import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from pyshard import _core
from pyshard._base.types import Ints
from pyshard._table.selection import Ranges, Selection, Shuffled


def by_sample(
    selection: Selection, fractions: Sequence[float], seed: int | None
) -> list[Selection]:
    source = selection if seed is None else Shuffled(selection, seed)
    return [
        Ranges(source, np.array([start]), np.array([stop]))
        for start, stop in _cuts(selection.size, fractions, "samples")
    ]


def by_shard(
    selection: Selection, bounds: Ints, fractions: Sequence[float], seed: int | None
) -> list[Selection]:
    """The fractions are of the number of shards, so a shard's part does not depend on sizes."""
    empty = np.diff(bounds) == 0
    shards = np.flatnonzero((selection.count_between(bounds) > 0) | empty)
    if seed is not None:
        shards = shards[_core.permute(len(shards), seed, np.arange(len(shards)))]
    parts = [np.sort(shards[start:stop]) for start, stop in _cuts(len(shards), fractions, "shards")]
    return [selection.within(bounds[part], bounds[part + 1]) for part in parts]


def check_fractions(fractions: Sequence[float]) -> list[float]:
    try:
        values = list(fractions)
    except TypeError:
        values = []
    if not (
        all(isinstance(value, Real) and value >= 0 for value in values)
        and math.isclose(sum(values), 1, abs_tol=1e-6)
    ):
        raise ValueError(f"fractions must add up to 1, as (0.9, 0.1) does, not {fractions!r}")
    return [float(value) for value in values]


def _cuts(total: int, fractions: Sequence[float], unit: str) -> list[tuple[int, int]]:
    """Round by largest remainder, and leave no part empty unless its fraction is 0."""
    fractions = check_fractions(fractions)
    wanted = [number for number, fraction in enumerate(fractions) if fraction > 0]
    if len(wanted) > total:
        raise ValueError(
            f"{total} {unit} cannot be split into {len(wanted)} parts"
            + ('; add shards, or split with by="sample"' if unit == "shards" else "")
        )
    exact = [fraction / sum(fractions) * total for fraction in fractions]
    sizes = [max(int(share), 1) if share else 0 for share in exact]
    while sum(sizes) < total:
        sizes[max(wanted, key=lambda part: exact[part] - sizes[part])] += 1
    while sum(sizes) > total:
        sizes[sizes.index(max(sizes))] -= 1
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
