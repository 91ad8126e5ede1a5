"""Converts lists and arrays of sample keys, the names of samples, to compact forms for lookup."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.strings import Strings

CHUNK_SIZE = 1 << 16


def key_set(keys: Iterable[Any], *, by_number: bool = False) -> tuple[_core.KeySet, Ints]:
    """Put sample keys (the samples' names) into a hash set that numbers the distinct ones.

    Returns the set, and the number that it gave to each item of `keys`. With `by_number`, keys that
    consist of digits are compared as integers, so "007" equals "7".
    """
    distinct = _core.KeySet(by_number)
    positions = [distinct.add(*chunk) for chunk in _key_chunks(keys)]
    return distinct, np.concatenate([np.empty(0, np.int64), *positions])


def index_chunks(size: int) -> Iterator[Ints]:
    """Yield the integers from 0 to `size` - 1, in arrays of at most `CHUNK_SIZE`."""
    starts = range(0, size, CHUNK_SIZE)
    return (np.arange(start, min(start + CHUNK_SIZE, size)) for start in starts)


def keys_of(index: _core.Index, samples: Ints) -> Strings:
    """Return the keys (names) of the given samples in one buffer, not as Python strings."""
    return Strings(*_core.pack_keys(index, samples))


def is_arrow(values: object) -> bool:
    """Return whether the object comes from pyarrow, without importing pyarrow."""
    return type(values).__module__.startswith("pyarrow.")


def _key_chunks(keys: Any) -> Iterator[Strings]:
    if is_arrow(keys):
        for array in getattr(keys, "chunks", [keys]):
            for start in range(0, len(array), CHUNK_SIZE):
                yield Strings.of_arrow(array.slice(start, CHUNK_SIZE))
    elif isinstance(keys, np.ndarray):
        if keys.ndim != 1:
            raise ValueError(
                f"an array of keys must have one dimension, but this one has shape {keys.shape}"
            )
        for start in range(0, len(keys), CHUNK_SIZE):
            chunk = keys[start : start + CHUNK_SIZE]
            text = chunk.astype("S") if keys.dtype.kind in "iu" else chunk
            yield Strings.of((_hex_digits(chunk) if keys.dtype.kind == "V" else text).tolist())
    else:
        remaining = iter(keys)
        while items := list(itertools.islice(remaining, CHUNK_SIZE)):
            yield Strings.of(items)


def _hex_digits(uids: NDArray[Any]) -> NDArray[np.bytes_]:
    """Convert 128-bit sample IDs, stored as (high, low) pairs of uint64, to 32 hex digits each."""
    halves = [uids[name] for name in uids.dtype.names or ()]
    if [(half.dtype.kind, half.itemsize, half.ndim) for half in halves] != [("u", 8, 1)] * 2:
        raise TypeError(
            'sample keys in a structured numpy array must be 128-bit IDs with dtype "u8,u8", not '
            f"{uids.dtype}"
        )
    return np.frombuffer(np.stack(halves, axis=1).astype(">u8").tobytes().hex().encode(), "S32")
