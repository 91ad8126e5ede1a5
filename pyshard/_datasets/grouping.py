"""A cached division of a dataset's samples into groups, which are buckets or packs."""

import copy
import functools
import hashlib
from multiprocessing.context import get_spawning_popen
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError
from pyshard._storage.cache import Cache, digest, read_array


class Grouping:
    """Lists which samples are in each group. The lists are read from the cached file `key`."""

    def __init__(self, cache: Cache, key: str, content: memoryview | bytes | None = None) -> None:
        if content is None and (content := cache.get(key)) is None:
            raise ShardError(
                f"the cached buckets or packs in {cache.path(key)} were removed or damaged while a "
                "worker was starting; call pyshard.buckets() or packed() again to rebuild them"
            )
        self._cache, self._key, self._content = cache, key, memoryview(content)
        self.counts, end = read_array(self._content)
        self.members, end = read_array(self._content, end)  # The samples' indices, group by group.
        self.labels, end = read_array(self._content, end)
        self.fingerprint = str(read_array(self._content, end)[0])

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker maps the file if there is one. A copy of the cache sees only files.
        if get_spawning_popen() and copy.copy(self._cache).get(self._key) is not None:
            return Grouping, (self._cache, self._key)
        return Grouping, (self._cache, self._key, bytes(self._content))

    @functools.cached_property
    def starts(self) -> Ints:
        """Where each group starts in `members`, followed by the number of samples."""
        return np.append(0, np.cumsum(self.counts))


def write_grouping(file: BinaryIO, counts: Ints, members: Ints, labels: NDArray[Any]) -> None:
    sizes, indices = counts.astype("<i8"), members.astype("<u4" if len(members) < 2**32 else "<u8")
    fingerprint = np.array(digest([hash_array(sizes), hash_array(indices)]))
    for array in (sizes, indices, labels, fingerprint):
        np.save(file, array)


def hash_array(array: NDArray[Any]) -> str:
    content = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    content.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return content.hexdigest()


def as_array(given: Any) -> NDArray[Any]:
    return given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)
