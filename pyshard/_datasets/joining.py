"""Sets a dataset's fields, and matches its samples by key to outside tables or shards.

`Column` and `Joined` fields need that matching. This module also warns about fields for which
nearly every sample gets the default.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError, warn
from pyshard._computed.chunks import cheap_indices
from pyshard._computed.values import FieldKeys, Values
from pyshard._engine.batch import Batch
from pyshard._fields.field import NO_DEFAULT, Field
from pyshard._fields.joined import Join, JoinContext
from pyshard._fields.sample_info import is_plain_key
from pyshard._fields.schema import Schema, default_of, has_path_field
from pyshard._index.keys import index_chunks
from pyshard._order.plans import plan_for_indices
from pyshard._table.binding import Binding, open_shards
from pyshard._table.keys import check_matches
from pyshard._table.match import Match, OwnKeys, SampleKeys
from pyshard._table.selection import Whole
from pyshard._table.source_keys import SourceKeys
from pyshard._table.table import Table
from pyshard._table.unmatched import report_mismatches

# A default is suspicious if at most this share of the samples have a value of their own.
_SUSPICIOUS_SHARE = 0.1
# Random samples are checked in rounds of these sizes, until one round finds enough values.
_SPOT_CHECK_SIZES = 8, 256


def with_schema(table: Table, schema: Schema, threads: int | None) -> Table:
    """Return a dataset's contents with other fields. Samples that lack a field are kept."""
    return _Binder(threads).with_schema(table, schema)


def keys_in(table: Table, on: Field, threads: int | None) -> FieldKeys:
    """Read the field `on` of each sample, to use its value as a lookup key.

    A sample gets no key if it lacks the field, or if it fails to load with on_error="replace".
    """
    return _Binder(threads).keys_in(table, on)


class _Binder:
    """Sets a dataset's fields, and finds the row that each sample looks up by its key.

    A `Column` field looks up rows in a table, and a `Joined` field in other shards. The datasets in
    ``a + b`` share that work: those files are opened once, and their keys are hashed once.
    """

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._contexts: list[tuple[object, JoinContext]] = []  # Their settings cannot be hashed.
        self._source_keys: dict[tuple[int, Field], SourceKeys] = {}

    def with_schema(self, table: Table, schema: Schema, *, frees_keys: bool = True) -> Table:
        """Return a dataset's contents, `table`, with the fields in `schema`.

        With `frees_keys`, the lookup keys of each `Column` or `Joined` field are freed before those
        of the next are read, which saves memory.
        """
        # Bindings that differ only in their old fields become one object, which a sum stores once.
        distinct = {_settings_of(binding): binding for binding in table.bindings}
        matches: dict[object, dict[Any, Match]] = {settings: {} for settings in distinct}
        for name, join in schema.joins.items():
            for settings, binding in distinct.items():
                matches[settings][name] = self._match(binding, schema.fields[name], join)
            for source_keys in self._source_keys.values() if frees_keys else ():
                source_keys.free_memory()
        bound = {
            settings: dataclasses.replace(binding, schema=schema, matches=matches[settings])
            for settings, binding in distinct.items()
        }
        table = Table([bound[_settings_of(binding)] for binding in table.bindings], table.selection)
        report_mismatches(table.bindings)
        check_matches(table)
        return table

    def keys_in(self, table: Table, on: Field, *, frees_keys: bool = True) -> FieldKeys:
        lenient = [dataclasses.replace(binding, drops_missing=True) for binding in table.bindings]
        table = Table(lenient, table.selection)
        table = self.with_schema(table, Schema({"on": on}), frees_keys=frees_keys)
        table.settle_missing(quietly=True)
        return FieldKeys(table, table.cache, self._threads)

    def _match(self, binding: Binding, field: Field, join: Join) -> Match:
        index, context = binding.index, self._context_for(binding)
        if (source := (id(context), field)) not in self._source_keys:
            self._source_keys[source] = SourceKeys(join.open(context))
        keys: SampleKeys = OwnKeys(index)
        if not is_plain_key(join.on):
            whole = Table([binding], Whole(index.size, index.fingerprint))
            keys = self.keys_in(whole, join.on, frees_keys=False)
        match = Match(index, keys, self._source_keys[source], index.storage.cache)
        keys.free_memory()
        return match

    def _context_for(self, binding: Binding) -> JoinContext:
        """Return the dataset's storage settings, for opening a `Column`'s or `Joined`'s files."""
        storage = binding.index.storage
        settings = storage.options, storage.cache.folder, binding.salvages, binding.seeks
        for other_settings, context in self._contexts:
            if other_settings == settings:
                return context
        storage = storage.afresh()
        open_joined_shards = functools.partial(
            open_shards,
            storage=storage,
            threads=self._threads,
            salvages=binding.salvages,
            seeks=binding.seeks,
        )
        self._contexts.append((settings, context := JoinContext(storage, open_joined_shards, {})))
        return context


def _settings_of(binding: Binding) -> tuple[int, ...]:
    """Return a hashable value that identifies a dataset's shards and options, but not fields."""
    names = (attribute.name for attribute in dataclasses.fields(binding))
    return tuple(id(getattr(binding, name)) for name in names if name not in ("schema", "matches"))


def report_defaults(table: Table, threads: int | None, *, count_all: bool) -> None:
    """Warn if nearly all samples get a field's default, which suggests a wrong path or key.

    For ``a + b``, both datasets must have the same fields. With `count_all`, a suspicious JSON path
    is checked in every sample instead of in a random subset. Without it, remote shards are not
    read.
    """
    for name, field in table.schema.fields.items():
        if default_of(field) is not NO_DEFAULT and table.selection.size:
            if name in table.schema.joins:
                _report_unmatched(table, name)
            if (probe := has_path_field(field)) and (count_all or not table.is_remote):
                _report_absent_path(table, name, probe, threads, count_all)


def _report_unmatched(table: Table, name: Any) -> None:
    """Warn if a `Column` or a `Joined` field finds a value for only a few samples' keys."""
    matches = [binding.matches[name] for binding in table.bindings]
    if not any(match.matched_samples for match in matches):
        return  # report_mismatches has already warned, with example keys.
    source = matches[0].source
    lacks = source.null_test()

    def has_value(indices: Ints) -> NDArray[Any]:
        rows = np.empty(len(indices), np.int64)
        for number, samples, positions in table.locate_bindings(indices):
            rows[positions] = matches[number].rows[samples]
        return rows >= 0 if lacks is None else (rows >= 0) & ~lacks(rows)

    if _spot_check(table, has_value) is not None:
        _warn_if_few(
            map(has_value, index_chunks(table.selection.size)),
            "samples",
            table.schema.fields[name],
            f"{source.name} has no value for them. Check that it covers these shards, and that its "
            "keys have the same form",
        )


def _report_absent_path(
    table: Table, name: Any, probe: Field, threads: int | None, count_all: bool
) -> None:
    """Warn if only a few samples have a value at the path of a `Json` field."""
    field, schema = table.schema.fields[name], Schema({name: probe})
    bindings = [
        dataclasses.replace(
            binding,
            schema=schema,
            matches={joined: binding.matches[joined] for joined in schema.joins},
            transform=None,
            replaces_bad=True,
        )
        for binding in table.bindings
    ]
    probes = Table(bindings, table.selection)

    def has_value(indices: Ints) -> NDArray[Any]:
        try:
            found = Batch(probes, plan_for_indices(indices, (), False)).good_values(name)
        except ShardError:  # Loading these samples will raise the same error later.
            found = []
        return np.array([value for value in found if value is not None], np.bool_)

    if (found := _spot_check(table, has_value, cheap_indices(probes))) is not None:
        has_checked_all = table.selection.size <= _SPOT_CHECK_SIZES[-1]
        noun = "samples" if has_checked_all else "randomly chosen samples"
        if count_all:
            values = Values(probes, probes.cache, None, threads).array()
            found, noun = values[~np.isnan(values)], "samples"
        _warn_if_few([found], noun, field, "their JSON has no value at that path. Check the path")


def _spot_check(
    table: Table, has_value: Callable[[Ints], NDArray[Any]], among: Ints | None = None
) -> NDArray[Any] | None:
    """Test a few random samples for a field's value, to see if nearly all would get its default.

    Returns None if enough of them have a value, and otherwise a boolean for each tested sample.
    """
    size = table.selection.size if among is None else len(among)
    for count in _SPOT_CHECK_SIZES:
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
