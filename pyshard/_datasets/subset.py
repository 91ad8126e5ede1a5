"""Finds the samples that the argument of `ShardDataset.subset` names: indices, keys or a mask."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard._base import checks
from pyshard._base.checks import Ints
from pyshard._base.errors import warn
from pyshard._datasets.joining import keys_in
from pyshard._fields.field import Field
from pyshard._fields.sample_info import Key, is_plain_key
from pyshard._index.keys import is_arrow, key_set
from pyshard._table.keys import find_collision, find_keys, report_absent
from pyshard._table.selection import Masked, Picked, Selection
from pyshard._table.table import Table


def choose(
    table: Table,
    given: Any,
    on: Field | None,
    drops_missing: bool,
    as_indices: Callable[[Sequence[Any]], Ints],
    threads: int | None,
) -> Selection:
    """Return the samples that the argument of `subset()` names by indices, keys or a mask.

    `given` is that argument. `as_indices` converts and checks a list of indices.
    """
    if isinstance(given, (str, bytes)):
        raise TypeError(
            "subset() takes a list of keys, but got a single string. For one key, write "
            f"[{given!r}]. If the string names a file of keys, load that file first"
        )
    if hasattr(given, "columns"):
        raise TypeError('subset() was given a whole table. Pass one column, such as table["key"]')
    if not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        raise TypeError(
            f"subset() takes a list of indices or keys, not {given!r}. "
            "For the first n samples, write subset(range(n))"
        )
    has_order = not isinstance(given, (set, frozenset))
    if isinstance(given, Mapping) and _are_flags(given.values()):
        raise TypeError(
            "subset() was given a dict of booleans, and would ignore its values. To keep the keys "
            "whose value is true, pass [key for key, keep in flags.items() if keep]. To keep all "
            "of them, pass list(flags)"
        )
    original, (given, kind) = given, _normalize(given)
    if kind == "b":
        if on is not None:
            raise TypeError(
                "subset() was given a mask of booleans together with on=. A mask selects samples "
                "by position, so leave out on="
            )
        checks.positional("the mask", original)
        return _masked(table.selection, given)
    if kind in "SUTV" and (on is None or is_plain_key(on)):
        indices = find_keys(table, given, drops_missing=drops_missing)
    elif on is not None:
        has_order = has_order and kind != "V"  # DataComp sorts its lists by uid.
        indices = _with_values(table, given, kind, on, drops_missing, threads)
    elif drops_missing and len(given):
        raise TypeError(
            "subset() treats integers as indices, but on_missing only applies to keys. If the "
            'integers are keys, pass on="__key__". Otherwise leave out on_missing'
        )
    else:
        indices = as_indices(given)
        may_be_mask = len(indices) == table.selection.size or checks.has_own_index(original)
        if may_be_mask and len(indices) > 2 and indices.max() <= 1:
            raise ValueError(
                f"subset() was given {len(indices):,} integers that are all 0 or 1, which could "
                "be a mask or indices. For a mask, pass booleans, such as `values == 1`. To repeat "
                "the first two samples, use dataset.subset([0, 1]).subset(list(values))"
            )
    if not has_order:
        indices.sort()
    if len(indices) == 0:
        warn("subset() was given no indices or keys, so the result has no samples")
    return Picked(table.selection, indices)


def _normalize(given: Any) -> tuple[Any, str]:
    """Convert `subset()`'s argument from torch, pandas or Arrow, and find its element type.

    Returns the values and a numpy `dtype.kind` letter, such as "b" for a mask or "U" for keys.
    """
    if isinstance(given, torch.Tensor):
        given = given.cpu().numpy()
    elif hasattr(given, "isna"):  # A pandas Series, Index or array.
        has_nulls = given.isna().any()
        if given.dtype.kind == "b" or (has_nulls and _are_booleans(given.dropna().tolist())):
            return given.to_numpy(bool, na_value=False), "b"
        if has_nulls:
            raise ValueError("subset() was given nulls. Remove them first, with dropna()")
        given = given.to_numpy()
    elif is_arrow(given):
        return _from_arrow(given)
    if isinstance(given, np.ndarray) and given.dtype != object:
        return given, given.dtype.kind
    rest = iter(given)
    head = list(itertools.islice(rest, 1))
    if head and isinstance(head[0], (str, bytes)):
        return itertools.chain(head, rest), "U"
    values = [*head, *rest]
    if _are_booleans([value for value in values if value is not None]):
        return np.array(values, np.bool_), "b"
    return values, "O"


def _are_booleans(values: list[Any]) -> bool:
    return bool(values) and all(isinstance(value, (bool, np.bool_)) for value in values)


def _are_flags(values: Collection[Any]) -> bool:
    """Return True if a dict's values are booleans, or a mix of 0s and 1s.

    Values that are all 1 do not count, because a `Counter` of distinct keys has those.
    """
    flags = set()
    for value in values:
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        if value is not None:
            if not isinstance(value, (int, float)) or value not in (0, 1):
                return False
            flags.add(isinstance(value, bool) or value == 0)
    return any(flags)


def _from_arrow(array: Any) -> tuple[Any, str]:
    import pyarrow as pa

    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if pa.types.is_boolean(array.type):
        return np.asarray(array.fill_null(False)), "b"
    if array.null_count:
        raise ValueError(
            f"subset() was given {array.null_count:,} nulls. Remove them first, with drop_null()"
        )
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        return _normalize(np.asarray(array))
    return array, "U"


def _masked(selection: Selection, mask: NDArray[np.bool_]) -> Selection:
    if mask.shape != (selection.size,):
        raise ValueError(
            f"a mask needs one value for each of the {selection.size:,} samples, but this one has "
            f"the shape {mask.shape}. Compute the mask from this dataset's values()"
        )
    if selection.size and not mask.any():
        warn("subset() was given a mask that is all false, so the result has no samples")
    return Masked(selection, np.packbits(mask, bitorder="little"))


def _with_values(
    table: Table, given: Any, kind: str, on: Field, drops_missing: bool, threads: int | None
) -> Ints:
    """Return the indices of the samples whose field `on` has one of the `given` values.

    Samples with the same value are adjacent, in the order of `given`.
    """
    if kind == "O" and all(isinstance(value, (int, np.integer)) for value in given):
        given, kind = map(str, given), "i"
    if kind not in "SUTViu":
        raise TypeError(f"with on=, subset() takes text or integers, not {given[0]!r}")
    keys = keys_in(table, on, threads)
    keys.prepare()
    wanted, requested = key_set(given, by_number=kind in "iu" or keys.are_integers())
    parts, first = [np.empty((2, 0), np.int64)], 0
    for chunk in keys.chunks():
        numbers = wanted.find(*chunk)
        positions = np.flatnonzero((numbers >= 0) & (chunk.lengths() > 0))
        parts.append(np.stack([numbers[positions], first + positions]))
        first += len(numbers)
    numbers, indices = np.concatenate(parts, axis=1)
    counts = np.bincount(numbers, minlength=len(wanted))
    if len(absent := np.flatnonzero(counts == 0)):
        nonempty = (list(filter(None, chunk.tolist())) for chunk in keys.chunks())
        examples = next(filter(None, nonempty), [])[:3]
        report_absent(wanted, absent, drops_missing, f"the first values of {on!r} are {examples}")
    if isinstance(on, Key):
        is_shared = counts[numbers] > 1
        suspects, targets = indices[is_shared], numbers[is_shared]
        if collision := find_collision(table, suspects, targets, compare_keys=not is_plain_key(on)):
            raise KeyError(
                f"{collision}. Choose samples by something unique, such as "
                "on=Json(path='uid'), or by their indices"
            )
    repeats = np.bincount(requested, minlength=len(wanted))
    if len(ambiguous := np.flatnonzero((repeats > 1) & (counts > 1))):
        number = int(ambiguous[0])
        raise ValueError(
            f"subset() was given the value {wanted.key(number)!r} {repeats[number]:,} times, and "
            f"{counts[number]:,} samples have that value for {on!r}. To take each of those "
            "samples once, pass a set or np.unique(values). To repeat them, add several subsets "
            "with +"
        )
    # Group the indices by value, and concatenate the groups in the requested order.
    indices = indices[np.argsort(numbers, kind="stable")]
    starts, counts = (np.cumsum(counts) - counts)[requested], counts[requested]
    positions = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    chosen: Ints = indices[positions]
    return chosen
