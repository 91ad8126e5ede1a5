"""Decodes every member of every sample, to find those that are bad."""

import contextlib
from collections.abc import Iterator

from pyshard._base.errors import ShardError
from pyshard._engine.batch import Batch
from pyshard._engine.stream import stream_batches
from pyshard._fields.schema import Schema
from pyshard._index.shard_index import ShardIndex
from pyshard._order.order import in_sequence
from pyshard._order.plans import plan_of
from pyshard._table.binding import Binding
from pyshard._table.selection import Whole
from pyshard._table.table import Table


def audit(index: ShardIndex, threads: int) -> Iterator[tuple[int, list[ShardError]]]:
    """Yield, lot by lot, how many samples were tried, and the errors of the bad ones."""
    schema = Schema.of_members(index.native.field_counts(), only_checks=True)
    binding = Binding(index, schema, None, drops_missing=False, replaces_bad=True)
    table = Table([binding], Whole(index.size, index.fingerprint))

    def failures_of(batch: Batch) -> list[ShardError]:
        try:
            return list(batch.failures().values())
        except ShardError as error:  # A failed read stops a whole batch, so go one by one.
            if len(indices := batch.plan.indices) == 1:
                return [error.with_traceback(None)]
        alone = (Batch(table, plan_of(index, (), False)) for index in indices.reshape(-1, 1))
        return [error for batch in alone for error in failures_of(batch)]

    plans = in_sequence(index.size, max(8, 2 * threads))  # Small, because images are kept whole.
    with contextlib.closing(stream_batches(table, plans, failures_of, threads=threads)) as stream:
        yield from ((len(result.plan.indices), result.value) for result in stream)
