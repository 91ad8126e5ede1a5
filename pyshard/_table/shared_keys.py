"""Finds different samples that have the same key, which cannot be matched by that key."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard._base.errors import ShardError
from pyshard._base.types import Ints
from pyshard._fields.key import Key
from pyshard._fields.side import KeyedField
from pyshard._index.keys import lots_of
from pyshard._table.match import Match
from pyshard._table.table import Table


def check_matches(table: Table) -> None:
    """Raise if two samples of the view get the same row of a side because they share a key."""
    numbers_by_source = defaultdict(list)
    for number, binding in enumerate(table.bindings):
        for name, field in binding.schema.keyed.items():
            if isinstance(field._on, Key) and not field._allows_shared_keys:
                side = binding.matches[name].side
                source = name, side.keys_identity, side.values_identity, side.name
                numbers_by_source[source].append(number)
    for (name, *_), numbers in numbers_by_source.items():
        if _may_share_rows(table, name, numbers):
            _check_view(table, name, numbers)


def find_collision(
    table: Table, indices: Ints, targets: Ints, *, compare_keys: bool
) -> tuple[int, int] | None:
    """The indices of two different samples that were matched to the same target, if there are any.

    With `compare_keys`, the two must also have the same key. That allows a transform of the key to
    map many keys to one target on purpose.
    """
    columns: list[NDArray[Any]] = [targets]
    if compare_keys:
        columns.append(np.empty(len(indices), np.uint64))
    origins, origin_of = np.empty(len(indices), np.int64), _Origins(table)
    for places in lots_of(len(indices)):
        origins[places] = origin_of(table.selection.samples(indices[places]))
        for binding, samples, rows in table.locate(indices[places]) if compare_keys else ():
            columns[1][places[rows]] = binding.index.native.hash_keys(samples)
    order = np.lexsort(columns)
    collides = np.diff(origins[order]) != 0
    for column in columns:
        collides &= np.diff(column[order]) == 0
    if not collides.any():
        return None
    first, second = indices[order[np.argmax(collides) :][:2]].tolist()
    return first, second


def describe_collision(table: Table, pair: Sequence[int]) -> str:
    indices, names = np.array(pair), table.shard_names()
    shards = np.searchsorted(table.shard_bounds(), table.selection.samples(indices), "right") - 1
    first, second = (
        f"{key!r} in {names[shard]}"
        for key, shard in zip(table.keys_at(indices), shards, strict=True)
    )
    return f"two different samples share a key: {first}, and {second}"


class _Origins:
    """Gives a sample one number, even if its shard is in the table more than once."""

    def __init__(self, table: Table) -> None:
        self._bounds = table.shard_bounds()
        first_start: dict[str, int] = {}
        shards = zip(table.shard_names(), self._bounds.tolist(), strict=False)
        self._shifts = np.array([start - first_start.setdefault(n, start) for n, start in shards])

    def __call__(self, samples: Ints) -> Ints:
        origins: Ints = samples - self._shifts[np.searchsorted(self._bounds, samples, "right") - 1]
        return origins


def _may_share_rows(table: Table, name: Any, numbers: list[int]) -> bool:
    """A quick test on the whole shards, which spares nearly every dataset a pass over its view."""
    distinct: dict[object, Match] = {}
    for binding in (table.bindings[number] for number in numbers):
        match = binding.matches[name]
        distinct[match.identity, tuple(binding.index.names)] = match
    if any(match.matched_samples > match.matched_rows for match in distinct.values()):
        return True
    first, *others = distinct.values()
    taken = first.used_rows
    for match in others:
        if (taken & match.used_rows).any():
            return True
        taken = taken | match.used_rows
    return False


def _check_view(table: Table, name: Any, numbers: list[int]) -> None:
    rows = np.full(table.selection.size, -1, np.int64)
    for indices in lots_of(len(rows)):
        for number, samples, places in table.locate_bindings(indices):
            if number in numbers:
                rows[indices[places]] = table.bindings[number].matches[name].rows[samples]
    uses = np.bincount(rows + 1, minlength=1)
    uses[0] = 0  # That counts the samples without a row.
    suspects = np.flatnonzero((uses > 1)[rows + 1])
    fields: list[KeyedField] = [table.bindings[number].schema.keyed[name] for number in numbers]
    has_transform = not all(field._on._is_key for field in fields)
    if pair := find_collision(table, suspects, rows[suspects], compare_keys=has_transform):
        side = table.bindings[numbers[0]].matches[name].side
        raise ShardError(
            f"{describe_collision(table, pair)}. Both would get the same {side.row_noun}'s value "
            f"for field {name!r}, {fields[0]!r}. Match on something unique, such as "
            'on=pyshard.Json(path="uid"), or open each set of shards with its own source of values '
            "and add the datasets with +. If such samples should get the same value, pass "
            f"allow_shared_keys=True to {type(fields[0]).__name__}"
        )
