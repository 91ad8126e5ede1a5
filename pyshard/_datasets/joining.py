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
from pyshard._table.shared_keys import check_matches
from pyshard._table.table import Table
from pyshard._table.unmatched import report_mismatches


def with_schema(table: Table, schema: Schema, threads: int | None) -> Table:
    """Samples that lack a field are still in it."""
    bindings = [
        dataclasses.replace(
            binding,
            schema=schema.among(binding.index.native.field_counts),
            matches=_matches(binding, schema, threads),
        )
        for binding in table.bindings
    ]
    report_mismatches(bindings)
    table = Table(bindings, table.selection)
    check_matches(table)
    return table


def keys_in(table: Table, on: Field, threads: int | None) -> FieldKeys:
    """A sample for which `on` is missing has no key, nor has one that would be replaced."""
    lenient = [dataclasses.replace(b, drops_missing=True) for b in table.bindings]
    table = with_schema(Table(lenient, table.selection), Schema({"on": on}), threads)
    table.settle_missing(quietly=True)
    return FieldKeys(table, threads)


def _matches(binding: Binding, schema: Schema, threads: int | None) -> dict[Any, Match]:
    if not schema.keyed:
        return {}
    index, matches = binding.index, {}
    storage = index.storage.afresh()
    shards = functools.partial(
        open_shards,
        storage=storage,
        threads=threads,
        salvages=binding.salvages,
        seeks=binding.seeks,
    )
    opening = Opening(storage, shards, {})
    whole = Table([binding], Whole(index.size, index.fingerprint))
    for name, field in schema.keyed.items():
        side = field._open(opening)
        keys: SampleKeys = (
            OwnKeys(index) if field._on._is_key else keys_in(whole, field._on, threads)
        )
        matches[name] = Match(index, keys, side)
        keys.forget()
    return matches
