"""Finds millions of keys in one pass over the index, with no table of the dataset's own keys."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard._contents import Contents
from pyshard._views import Ints

_CHUNK = 1 << 16


def peek(given: Iterable[Any]) -> tuple[Iterable[Any], bool]:
    """The same values, and whether they are keys rather than indices."""
    if isinstance(given, torch.Tensor):
        return given, False
    if isinstance(given, np.ndarray) and given.dtype != object:
        return given, given.dtype.kind in "SUTV"
    rest = iter(given)
    head = list(itertools.islice(rest, 1))
    return itertools.chain(head, rest), bool(head) and isinstance(head[0], (str, bytes))


def find(contents: Contents, keys: Iterable[Any]) -> Ints:
    """The first index of each key's sample."""
    wanted = _core.KeySet()
    numbers = np.concatenate([np.empty(0, np.int64), *map(wanted.add, _chunks(keys))])
    view = contents.view
    found = np.full(len(wanted), view.size, np.int64)
    for indices, matches in _matches(contents, wanted):
        np.minimum.at(found, matches, indices)
        later = found[matches] != indices  # A view may hold one sample twice.
        others = view.samples(found[matches[later]]) != view.samples(indices[later])
        if others.any():
            raise _ambiguous(contents, wanted, int(matches[later][others][0]))
    if len(missing := np.flatnonzero(found == view.size)):
        examples = [wanted.key(number) for number in missing[:3].tolist()]
        raise contents.no_such_keys(examples, len(missing), len(wanted))
    del wanted
    return found.take(numbers)


def _matches(contents: Contents, wanted: "_core.KeySet") -> Iterator[tuple[Ints, Ints]]:
    """Lots of indices whose keys are wanted, with the numbers of those keys."""
    size = contents.view.size
    for first in range(0, size, _CHUNK):
        for part, samples, rows in contents.locate(np.arange(first, min(first + _CHUNK, size))):
            numbers = wanted.match(part.index.native, samples)
            yield first + rows[numbers >= 0], numbers[numbers >= 0]


def _ambiguous(contents: Contents, wanted: "_core.KeySet", number: int) -> KeyError:
    indices = np.concatenate([at[numbers == number] for at, numbers in _matches(contents, wanted)])
    return contents.ambiguous_key(wanted.key(number), np.unique(contents.view.samples(indices)))


def _chunks(keys: Iterable[Any]) -> Iterator[list[Any]]:
    if not isinstance(keys, np.ndarray):
        rest = iter(keys)
        while chunk := list(itertools.islice(rest, _CHUNK)):
            yield chunk
        return
    if keys.ndim != 1:
        raise ValueError(f"an array of keys must have one dimension, not the shape {keys.shape}")
    for first in range(0, len(keys), _CHUNK):
        lot = keys[first : first + _CHUNK]
        yield (_hex_digits(lot) if keys.dtype.kind == "V" else lot).tolist()


def _hex_digits(uids: NDArray[Any]) -> NDArray[np.bytes_]:
    """Of pairs of 64-bit integers, the high half first."""
    halves = [uids[name] for name in uids.dtype.names or ()]
    if [(half.dtype.kind, half.itemsize, half.ndim) for half in halves] != [("u", 8, 1)] * 2:
        raise TypeError(f'a structured array of uids must have dtype "u8,u8", not {uids.dtype}')
    return np.frombuffer(np.stack(halves, axis=1).astype(">u8").tobytes().hex().encode(), "S32")
