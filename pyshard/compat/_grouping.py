"""Stages that regroup a stream. How many items come out depends only on how many go in."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from pyshard._base import checks

Collation = Callable[[list[Any]], Any]


def default_collation_fn(samples: list[Any]) -> Any:
    """Numbers become arrays, arrays and tensors are stacked, and all else is listed."""
    first = samples[0]
    if isinstance(first, (tuple, list)):
        return tuple(_column(n, list(v)) for n, v in enumerate(zip(*samples, strict=True)))
    if not isinstance(first, dict):
        return _column(0, samples)
    if odd := [sample for sample in samples if sample.keys() != first.keys()]:
        raise ValueError(
            f"samples with the fields {list(first)} and {list(odd[0])} cannot share a batch; "
            "choose the fields with to_tuple() or rename(keep=False)"
        )
    return {name: _column(name, [sample[name] for sample in samples]) for name in first}


def _column(name: object, values: list[Any]) -> Any:
    if isinstance(values[0], (int, float)):
        return np.array(values)
    if not isinstance(values[0], (torch.Tensor, np.ndarray)):
        return values
    if len(shapes := {tuple(value.shape) for value in values}) > 1:
        raise ValueError(
            f"field {name!r} has the shapes {sorted(shapes)[:3]} in one batch; "
            "resize before batched(), or give it a collation_fn"
        )
    return torch.stack(values) if isinstance(values[0], torch.Tensor) else np.stack(values)


class Batched:
    def __init__(self, size: int, collation: Collation | None, partial: bool) -> None:
        self.size = checks.integer("batchsize", size, 1, 2**31)
        self.partial = bool(partial)
        self._collation = checks.optional_callable("collation_fn", collation)

    def over(self, items: Iterable[Any]) -> Iterator[Any]:
        items = iter(items)
        while group := list(itertools.islice(items, self.size)):
            if self.partial or len(group) == self.size:
                yield group if self._collation is None else self._collation(group)

    def counts(self, items: int) -> tuple[int, int]:
        """The batches that so many items make, and the items in them."""
        kept = items if self.partial else items - items % self.size
        return -(-kept // self.size), kept


class Unbatched:
    def over(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            if isinstance(batch, Mapping):
                for row in zip(*batch.values(), strict=True):
                    yield dict(zip(batch, row, strict=True))
            elif isinstance(batch, (tuple, list)):
                yield from zip(*batch, strict=True)
            else:
                raise TypeError(f"unbatched needs tuples or dicts, not {type(batch).__name__}")


class Shuffled:
    """Mixes within a buffer."""

    def __init__(self, size: int, seed: int) -> None:
        self._size = size
        self._random = random.Random(seed)

    def over(self, items: Iterable[Any]) -> Iterator[Any]:
        items = iter(items)
        held = list(itertools.islice(items, self._size))
        for item in items:
            place = self._random.randrange(len(held))
            leaving, held[place] = held[place], item
            yield leaving
        self._random.shuffle(held)
        yield from held
