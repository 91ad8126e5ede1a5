"""Keys as users give them, millions at a time, in a form that can be matched to an index."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.strings import Strings
from pyshard._base.types import Ints

CHUNK = 1 << 16


def key_set(keys: Iterable[Any], *, by_number: bool = False) -> tuple[_core.KeySet, Ints]:
    """The distinct keys, and the number that each given one has among them."""
    wanted = _core.KeySet(by_number)
    return wanted, np.concatenate(
        [np.empty(0, np.int64), *(wanted.add(*lot) for lot in _lots(keys))]
    )


def lots_of(size: int) -> Iterator[Ints]:
    return (np.arange(first, min(first + CHUNK, size)) for first in range(0, size, CHUNK))


def keys_of(index: _core.Index, samples: Ints) -> Strings:
    return Strings(*_core.pack_keys(index, samples))


def is_arrow(values: object) -> bool:
    return type(values).__module__.startswith("pyarrow.")


def _lots(keys: Any) -> Iterator[Strings]:
    if is_arrow(keys):
        for chunk in getattr(keys, "chunks", [keys]):
            yield from (
                Strings.of_arrow(chunk.slice(n, CHUNK)) for n in range(0, len(chunk), CHUNK)
            )
    elif isinstance(keys, np.ndarray):
        if keys.ndim != 1:
            raise ValueError(
                f"an array of keys must have one dimension, not the shape {keys.shape}"
            )
        for lot in (keys[first : first + CHUNK] for first in range(0, len(keys), CHUNK)):
            text = lot.astype("S") if keys.dtype.kind in "iu" else lot
            yield Strings.of((_hex_digits(lot) if keys.dtype.kind == "V" else text).tolist())
    else:
        rest = iter(keys)
        while chunk := list(itertools.islice(rest, CHUNK)):
            yield Strings.of(chunk)


def _hex_digits(uids: NDArray[Any]) -> NDArray[np.bytes_]:
    """Of pairs of 64-bit integers, the high half first."""
    halves = [uids[name] for name in uids.dtype.names or ()]
    if [(half.dtype.kind, half.itemsize, half.ndim) for half in halves] != [("u", 8, 1)] * 2:
        raise TypeError(f'a structured array of uids must have dtype "u8,u8", not {uids.dtype}')
    return np.frombuffer(np.stack(halves, axis=1).astype(">u8").tobytes().hex().encode(), "S32")
