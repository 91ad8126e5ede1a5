"""Gives a table its fields, and matches those that come from elsewhere to its samples."""

import dataclasses
import functools
from typing import Any

from pyshard._datasets.values import FieldKeys
from pyshard._fields.field import Field
from pyshard._fields.schema import Schema
from pyshard._fields.side import Opening
from pyshard._table.binding import Binding, open_shards
from pyshard._table.match import Match, OwnKeys, SampleKeys
from pyshard._table.selection import Whole
from pyshard._table.table import Table
from pyshard._table.unmatched import report_mismatches


def with_schema(table: Table, schema: Schema, threads: int | None) -> Table:
    """Samples that lack a field are still in it."""
    openings: dict[int, Opening] = {}
    bindings = []
    for binding in table.bindings:
        storage = binding.index.storage
        shards = functools.partial(
            open_shards,
            storage=storage,
            threads=threads,
            salvages=binding.salvages,
            seeks=binding.seeks,
        )
        opening = openings.setdefault(id(storage), Opening(storage, shards, {}))
        matches = _matches(binding, schema, opening, threads)
        bindings.append(dataclasses.replace(binding, schema=schema, matches=matches))
    report_mismatches(bindings)
    return Table(bindings, table.selection)


def keys_in(table: Table, on: Field, threads: int | None) -> FieldKeys:
    """A sample for which `on` is missing or fails has no key."""
    lenient = [
        dataclasses.replace(b, drops_missing=True, replaces_bad=True) for b in table.bindings
    ]
    table = with_schema(Table(lenient, table.selection), Schema({"on": on}), threads)
    table.settle_missing(quietly=True)
    return FieldKeys(table, threads)


def _matches(
    binding: Binding, schema: Schema, opening: Opening, threads: int | None
) -> dict[Any, Match]:
    index, matches = binding.index, {}
    whole = Table([binding], Whole(index.size, index.fingerprint))
    for name, field in schema.keyed.items():
        side = field._open(opening)
        keys: SampleKeys = (
            OwnKeys(index) if field._on._is_key else keys_in(whole, field._on, threads)
        )
        matches[name] = Match(index, keys, side)
        keys.forget()
    return matches
