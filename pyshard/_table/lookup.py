"""From keys to indices."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pyshard import _core
from pyshard._base.errors import logger
from pyshard._base.member_names import to_bytes
from pyshard._base.types import Ints
from pyshard._index.keys import key_set, keys_of, lots_of
from pyshard._table.table import Keys, Table


def find(
    table: Table, keys: Iterable[Any], *, is_one_of_many: bool = False, drops_missing: bool = False
) -> Ints:
    """The first index of each key's sample.

    It takes one pass over the index. A look-up that is one of many only tries the samples whose
    keys have the same hashes, for which it makes and keeps a table.
    """
    wanted, numbers = key_set(keys)
    selection = table.selection
    found = np.full(len(wanted), selection.size, np.int64)
    lots = [_with_same_hashes(table, wanted)] if is_one_of_many else lots_of(selection.size)
    for indices, matches in _matches(table, wanted, lots):
        np.minimum.at(found, matches, indices)
        later = found[matches] != indices  # A view may hold one sample twice.
        others = selection.samples(found[matches[later]]) != selection.samples(indices[later])
        if others.any():
            raise _ambiguous(table, wanted.key(int(matches[later][others][0])))
    if len(missing := np.flatnonzero(found == selection.size)):
        report_absent(wanted, missing, drops_missing, f"the first keys are {Keys(table)[:3]}")
    del wanted
    found = found.take(numbers)
    return found[found < selection.size] if len(missing) else found


def report_absent(wanted: _core.KeySet, absent: Ints, drops_missing: bool, known: str) -> None:
    """Raise for keys that no sample has, unless some are there and the rest are to be dropped."""
    examples = [wanted.key(number) for number in absent[:3].tolist()]
    if len(wanted) == 1:
        raise KeyError(f"no sample has the key {examples[0]!r}; {known}")
    cause = f"no sample has {len(absent):,} of the {len(wanted):,} keys, as {examples}; {known}"
    if len(absent) == len(wanted):
        raise KeyError(f"{cause}. To match another field, use subset(..., on=Json(path='uid'))")
    if not drops_missing:
        raise KeyError(f"{cause}. To pass over those, use subset(..., on_missing='drop')")
    logger.warning("subset() passed over keys: %s", cause)


def _with_same_hashes(table: Table, wanted: _core.KeySet) -> Ints:
    hashes, order = table._key_table
    own = np.array(
        [_core.hash_bytes(to_bytes(wanted.key(n))) for n in range(len(wanted))], np.uint64
    )
    bounds = zip(np.searchsorted(hashes, own), np.searchsorted(hashes, own, "right"), strict=True)
    return np.concatenate([order[first:last] for first, last in bounds])


def _matches(
    table: Table, wanted: _core.KeySet, lots: Iterable[Ints]
) -> Iterator[tuple[Ints, Ints]]:
    """Those indices whose keys are wanted, with the numbers of the keys."""
    for lot in lots:
        for binding, samples, rows in table.locate(lot):
            numbers = wanted.find(*keys_of(binding.index.native, samples))
            yield lot[rows[numbers >= 0]], numbers[numbers >= 0]


def _ambiguous(table: Table, key: str) -> KeyError:
    found = _matches(table, key_set([key])[0], lots_of(table.selection.size))
    samples = np.unique(table.selection.samples(np.concatenate([at for at, _ in found])))
    names = table.shard_names()
    shards = np.searchsorted(table.shard_bounds(), samples[:2], "right") - 1
    return KeyError(
        f"the key {key!r} is ambiguous: {len(samples)} samples have it, as in "
        f"{names[shards[0]]} and {names[shards[1]]}; use an index"
    )
