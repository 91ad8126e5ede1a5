"""Warns when nearly all samples get a field's default, which usually means a wrong name or key."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.errors import ShardError, warn
from pyshard._base.types import Ints
from pyshard._datasets.pieces import cheap_indices
from pyshard._datasets.values import Values
from pyshard._engine.batch import Batch
from pyshard._fields.field import NO_DEFAULT, Field
from pyshard._fields.joined import Joined
from pyshard._fields.json import HasPath, Json
from pyshard._fields.schema import Schema
from pyshard._index.keys import lots_of
from pyshard._order.plans import plan_of
from pyshard._table.table import Table

# A default is suspicious if at most this share of the samples have a value of their own.
_SUSPICIOUS_SHARE = 0.1
# Random samples are checked in rounds of these sizes, until one round finds enough values.
_ROUNDS = 8, 256


def report_defaults(table: Table, threads: int | None, *, count_all: bool) -> None:
    """Check a table whose bindings all have the same fields.

    With `count_all`, a suspicious JSON path is counted in every sample, and not only in some.
    Without it, nothing is read from remote shards.
    """
    for name, field in table.schema.fields.items():
        if field._default is not NO_DEFAULT and table.selection.size:
            if name in table.schema.keyed:
                _report_unmatched(table, name)
            if isinstance(field, Json) and field._path and (count_all or not table.is_remote):
                _report_absent_path(table, name, HasPath(field), threads, count_all)


def _report_unmatched(table: Table, name: Any) -> None:
    matches = [binding.matches[name] for binding in table.bindings]
    if not any(match.matched_samples for match in matches):
        return  # report_mismatches has already shown the keys of both sides.
    side = matches[0].side
    lacks = side.lacks()

    def has_value(indices: Ints) -> NDArray[Any]:
        rows = np.empty(len(indices), np.int64)
        for number, samples, places in table.locate_bindings(indices):
            rows[places] = matches[number].rows[samples]
        return rows >= 0 if lacks is None else (rows >= 0) & ~lacks(rows)

    if _sample(table, has_value) is not None:
        _warn_if_few(
            map(has_value, lots_of(table.selection.size)),
            "samples",
            table.schema.given[name],
            f"{side.name} has no value for them. Check that it covers these shards, and that its "
            "keys have the same form",
        )


def _report_absent_path(
    table: Table, name: Any, probe: Field, threads: int | None, count_all: bool
) -> None:
    field = table.schema.given[name]
    schema = Schema({name: field._with_reader(probe) if isinstance(field, Joined) else probe})
    bindings = [
        dataclasses.replace(
            binding,
            schema=schema,
            matches={keyed: binding.matches[keyed] for keyed in schema.keyed},
            transform=None,
            replaces_bad=True,
        )
        for binding in table.bindings
    ]
    probes = Table(bindings, table.selection)

    def has_value(indices: Ints) -> NDArray[Any]:
        try:
            found = Batch(probes, plan_of(indices, (), False)).good_values(name)
        except ShardError:  # The error is raised later, when the samples are loaded.
            found = []
        return np.array([value for value in found if value is not None], np.bool_)

    if (found := _sample(table, has_value, cheap_indices(probes))) is not None:
        noun = "samples" if table.selection.size <= _ROUNDS[-1] else "randomly chosen samples"
        if count_all:
            values = Values(probes, None, threads).array()
            found, noun = values[~np.isnan(values)], "samples"
        _warn_if_few([found], noun, field, "their JSON has no value at that path. Check the path")


def _sample(
    table: Table, has_value: Callable[[Ints], NDArray[Any]], among: Ints | None = None
) -> NDArray[Any] | None:
    """Whether some random samples have a value, or None if so many do that all is well."""
    size = table.selection.size if among is None else len(among)
    for count in _ROUNDS:
        chosen = np.sort(_core.permute(size, 0, np.arange(min(count, size))))
        found = has_value(chosen if among is None else among[chosen])
        if np.count_nonzero(found) > 3 * _SUSPICIOUS_SHARE * len(found):
            return None
    return found if len(found) else None


def _warn_if_few(chunks: Iterable[NDArray[Any]], noun: str, field: Field, cause: str) -> None:
    found = total = 0
    for chunk in chunks:
        found += int(np.count_nonzero(chunk))
        total += len(chunk)
    if found <= _SUSPICIOUS_SHARE * total:
        warn(f"{total - found:,} of {total:,} {noun} get the default of {field!r}, because {cause}")
