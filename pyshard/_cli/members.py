"""Opens shards, and chooses samples."""

import argparse

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.member_names import IMAGE_EXTENSIONS
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.names import resolve


def open_index(options: argparse.Namespace) -> ShardIndex:
    storage = options.storage
    index = ShardIndex(resolve(options.shards, storage), storage, options.threads, options.show)
    storage.options.check_used(index.names)
    return index


def is_image(field: str) -> bool:
    return field.rpartition(".")[2] in IMAGE_EXTENSIONS


def at_random(size: int, count: int, seed: int) -> NDArray[np.int64]:
    """Distinct samples. A larger count gives the same ones first."""
    positions = np.arange(min(count, size))
    return _core.permute(size, seed, positions) if size else positions
