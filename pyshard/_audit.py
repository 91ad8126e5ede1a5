"""Decodes every member of every sample, to find those that are bad."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from pyshard import _core
from pyshard._batch import Batch
from pyshard._contents import Contents
from pyshard._errors import ShardError
from pyshard._index.shard_index import ShardIndex
from pyshard._memory import Memory
from pyshard._part import Part
from pyshard._picks import picks_at
from pyshard._schema import Schema
from pyshard._views import Whole


def audit(index: ShardIndex, threads: int) -> Iterator[tuple[int, list[ShardError]]]:
    """Yield, lot by lot, how many samples were tried, and the errors of the bad ones."""
    schema = Schema.of_members(index.native.field_counts())
    part = Part(index, schema, None, drops_missing=False, replaces_bad=True)
    contents = Contents([part], Whole(index.size, index.fingerprint))
    pool = _core.ThreadPool(threads)
    size = max(8, 2 * threads)  # Small, because the images are kept whole.

    def start(first: int, count: int) -> Batch:
        indices = np.arange(first, min(first + count, index.size))
        return Batch(contents, picks_at(indices, (), False), Memory(), pool, threads)

    def failures_of(batch: Batch) -> list[ShardError]:
        samples = batch.picks.indices.tolist()
        try:
            return list(batch.failures().values())
        except ShardError as error:  # A failed read stops a whole batch, so go one by one.
            if len(samples) == 1:
                return [error.with_traceback(None)]
            return [error for sample in samples for error in failures_of(start(sample, 1))]

    pending: deque[Batch] = deque()
    for first in range(0, index.size, size):
        pending.append(start(first, size))
        while pending and (len(pending) > 2 or first + size >= index.size):
            batch = pending.popleft()
            yield len(batch.picks.indices), failures_of(batch)
