"""Lists a dataset's keys, finds samples by key, and detects keys that several samples share."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError, logger
from pyshard._base.formats import to_bytes
from pyshard._fields.field import field_label
from pyshard._fields.joined import JoinSource
from pyshard._fields.sample_info import Key, is_plain_key
from pyshard._index.keys import index_chunks, key_set, keys_of
from pyshard._table.match import Match
from pyshard._table.table import Table


class Keys(Sequence[str]):
    """The keys of a dataset's samples. They are read from the shard index on demand."""

    def __init__(self, table: Table) -> None:
        self._table = table

    def __len__(self) -> int:
        return self._table.selection.size

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return self._table.keys_at(np.arange(*index.indices(len(self))))
        return self._table.keys_at(np.array([range(len(self))[index]]))[0]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), 4096):
            yield from self[start : start + 4096]

    def __repr__(self) -> str:
        return f"<{len(self)} keys: {', '.join(map(repr, self[:3]))}{', ...' * (len(self) > 3)}>"


def find_keys(
    table: Table, keys: Iterable[Any], *, is_one_of_many: bool = False, drops_missing: bool = False
) -> Ints:
    """Look up samples by their keys (file names without extensions), and return their indices.

    A sample that the dataset repeats gives its first index. By default this scans all keys once.
    With `is_one_of_many`, it builds and keeps a table of the keys' hashes, so that later calls only
    compare a few keys.
    """
    wanted, numbers = key_set(keys)
    selection = table.selection
    found = np.full(len(wanted), selection.size, np.int64)
    chunks = [_with_same_hashes(table, wanted)] if is_one_of_many else index_chunks(selection.size)
    for indices, matches in _search(table, wanted, chunks):
        np.minimum.at(found, matches, indices)
        later = found[matches] != indices  # A view may hold one sample twice.
        others = selection.samples(found[matches[later]]) != selection.samples(indices[later])
        if others.any():
            raise _ambiguous_key_error(table, wanted.key(int(matches[later][others][0])))
    if len(missing := np.flatnonzero(found == selection.size)):
        hint = f"the dataset's first keys are {Keys(table)[:3]}"
        report_absent(wanted, missing, drops_missing, hint)
    del wanted  # Frees its memory before the result is allocated.
    found = found.take(numbers)
    return found[found < selection.size] if len(missing) else found


def report_absent(wanted: _core.KeySet, absent: Ints, drops_missing: bool, hint: str) -> None:
    """Raise a KeyError for requested keys that no sample has.

    With `drops_missing`, it only logs a warning, provided that at least one key was found.
    """
    examples = [wanted.key(number) for number in absent[:3].tolist()]
    if len(wanted) == 1:
        raise KeyError(f"no sample has the key {examples[0]!r}; {hint}")
    cause = f"found no sample for {len(absent):,} of the {len(wanted):,} keys, such as {examples}"
    cause += f"; {hint}"
    if len(absent) == len(wanted):
        raise KeyError(f"{cause}. To match another field, use subset(..., on=Json(path='uid'))")
    if not drops_missing:
        raise KeyError(f"{cause}. To skip the missing keys, use subset(..., on_missing='drop')")
    logger.warning("subset() skipped missing keys: %s", cause)


def _with_same_hashes(table: Table, wanted: _core.KeySet) -> Ints:
    """Return the indices of the samples whose key has the same hash as a key in `wanted`."""
    hashes, order = table.key_hashes
    own = np.array(
        [_core.hash_bytes(to_bytes(wanted.key(n))) for n in range(len(wanted))], np.uint64
    )
    bounds = zip(np.searchsorted(hashes, own), np.searchsorted(hashes, own, "right"), strict=True)
    return np.concatenate([order[first:last] for first, last in bounds])


def _search(
    table: Table, wanted: _core.KeySet, chunks: Iterable[Ints]
) -> Iterator[tuple[Ints, Ints]]:
    """Yield the indices of samples whose key is in `wanted`, and each key's place in that set."""
    for chunk in chunks:
        for binding, samples, rows in table.locate(chunk):
            numbers = wanted.find(*keys_of(binding.index.native, samples))
            yield chunk[rows[numbers >= 0]], numbers[numbers >= 0]


def _ambiguous_key_error(table: Table, key: str) -> KeyError:
    found = _search(table, key_set([key])[0], index_chunks(table.selection.size))
    samples = np.unique(table.selection.samples(np.concatenate([at for at, _ in found])))
    first, second = _shards_of(table, samples[:2])
    return KeyError(
        f"the key {key!r} is ambiguous: {len(samples)} samples have it, for example in {first} "
        f"and {second}. Use the sample's index instead of its key"
    )


def _shards_of(table: Table, samples: Ints) -> list[str]:
    names = table.shard_names()
    return [names[shard] for shard in np.searchsorted(table.shard_bounds(), samples, "right") - 1]


def check_matches(table: Table) -> None:
    """Raise if a sample's key has two values, or if two different samples would share one row.

    This concerns `Column` and `Joined` fields, which look values up in a table or in other shards.
    """
    bindings_by_source = defaultdict(list)
    for number, binding in enumerate(table.bindings):
        for name, join in binding.schema.joins.items():
            if len(conflicts := binding.matches[name].conflicts()):
                _check_conflicts(table, number, name, conflicts)
            if isinstance(join.on, Key) and not join.allows_shared_keys:
                source = binding.matches[name].source
                identity = name, source.keys_identity, source.values_identity, source.name
                bindings_by_source[identity].append(number)
    for (name, *_), numbers in bindings_by_source.items():
        if _may_share_rows(table, name, numbers):
            _check_selected_samples(table, name, numbers)


def _check_conflicts(table: Table, binding_number: int, name: Any, conflicts: Ints) -> None:
    """Raise if one of a dataset's samples uses the first row of a pair in `conflicts`."""
    binding = table.bindings[binding_number]
    match, source = binding.matches[name], binding.matches[name].source
    is_ambiguous = np.zeros(source.size + 1, np.bool_)
    is_ambiguous[conflicts[:, 0]] = True
    for indices in index_chunks(table.selection.size):
        for number, samples, _ in table.locate_bindings(indices):
            if number == binding_number and (found := is_ambiguous[match.rows[samples]]).any():
                sample = int(samples[np.argmax(found)])
                rows = conflicts[np.argmax(conflicts[:, 0] == match.rows[sample])]
                first, second = _files_of(source, rows)
                cause = f"the key {match.keys.at(sample)!r} is in two {source.row_noun}s, "
                cause += f"both in {first}" if first == second else f"in {first} and in {second}"
                cause += f", so {field_label(name, binding.schema.fields)} has two values. "
                if first != second:
                    cause += (
                        "If the keys restart in each shard, name each of these files after its "
                        "shard, or open each shard with its own file and add the datasets with +. "
                    )
                cause += source.advice_for_repeats()
                raise binding.index.error(sample, cause)


def _files_of(source: JoinSource, rows: Ints) -> list[str]:
    """Return the name of the file that holds each of a source's `rows`."""
    files, sizes = zip(*((c.file, len(c.keys.lengths())) for c in source.key_chunks()), strict=True)
    return [files[chunk] for chunk in np.searchsorted(np.cumsum(sizes), rows, "right")]


def _may_share_rows(table: Table, name: Any, binding_numbers: list[int]) -> bool:
    """Return True if any two samples look up the same row for the `Column` or `Joined` `name`.

    This tests all samples of the shards, even those outside a subset. It is quick, and saves nearly
    every dataset from a slower scan of the samples that it really has.
    """
    distinct: dict[object, Match] = {}
    for binding in (table.bindings[number] for number in binding_numbers):
        match = binding.matches[name]
        distinct[match.identity, tuple(binding.index.names)] = match
    if any(match.matched_samples > match.matched_rows for match in distinct.values()):
        return True
    first, *others = distinct.values()
    used = first.used_rows
    for match in others:
        if (used & match.used_rows).any():
            return True
        used = used | match.used_rows
    return False


def _check_selected_samples(table: Table, name: Any, binding_numbers: list[int]) -> None:
    matches = {number: table.bindings[number].matches[name] for number in binding_numbers}
    rows = np.full(table.selection.size, -1, np.int64)
    for indices in index_chunks(len(rows)):
        for number, samples, positions in table.locate_bindings(indices):
            if number in matches:
                rows[indices[positions]] = matches[number].rows[samples]
    uses = np.bincount(rows + 1, minlength=1)
    uses[0] = 0  # The first bin counts the samples without a row.
    suspects = np.flatnonzero((uses > 1)[rows + 1])
    schemas = [table.bindings[number].schema for number in binding_numbers]
    has_transform = not all(is_plain_key(schema.joins[name].on) for schema in schemas)
    if collision := find_collision(table, suspects, rows[suspects], compare_keys=has_transform):
        source, field = matches[binding_numbers[0]].source, schemas[0].fields[name]
        raise ShardError(
            f"{collision}. Both would get the same {source.row_noun}'s value for "
            f"{field_label(name, schemas[0].fields)}. "
            'Match on something unique, such as on=pyshard.Json(path="uid"), or '
            "give each set of shards its own table or joined shards and add the datasets with +. "
            "If such samples should get the same value, pass allow_shared_keys=True to "
            f"{type(field).__name__}"
        )


def find_collision(table: Table, indices: Ints, targets: Ints, *, compare_keys: bool) -> str | None:
    """Return text for an error if two different samples have the same lookup result, or None.

    `targets` holds the result for each sample in `indices`: a row of a table, or a key that the
    user asked for. With `compare_keys`, the two samples must also have the same key. That allows a
    transform of the key to map many keys to one target on purpose.
    """
    # A shard may be listed several times. Its samples are identified by their first numbers.
    bounds, first_starts = table.shard_bounds(), dict[str, int]()
    shards = zip(table.shard_names(), bounds.tolist(), strict=False)
    shifts = np.array([start - first_starts.setdefault(name, start) for name, start in shards])

    identities = np.empty(len(indices), np.int64)
    columns: list[NDArray[Any]] = [targets]
    if compare_keys:
        columns.append(np.empty(len(indices), np.uint64))
    for chunk in index_chunks(len(indices)):
        numbers = table.selection.samples(indices[chunk])
        identities[chunk] = numbers - shifts[np.searchsorted(bounds, numbers, "right") - 1]
        for binding, samples, rows in table.locate(indices[chunk]) if compare_keys else ():
            columns[1][chunk[rows]] = binding.index.native.hash_keys(samples)
    order = np.lexsort(columns)
    collides = np.diff(identities[order]) != 0
    for column in columns:
        collides &= np.diff(column[order]) == 0
    if not collides.any():
        return None
    pair = indices[order[np.argmax(collides) :][:2]]
    keys, names = table.keys_at(pair), _shards_of(table, table.selection.samples(pair))
    return (
        f"two different samples share a key: {keys[0]!r} in {names[0]}, and {keys[1]!r} in "
        f"{names[1]}"
    )
