"""Reads the members that a pipeline uses, and takes each sample through its stages."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pyshard._base.errors import ShardError, describe
from pyshard._base.torch_utils import plain_modes
from pyshard._datasets.dataset import ShardDataset, table_of
from pyshard._engine.batch import Batch, ReplacementLog, replacement_plans
from pyshard._engine.stream import stream_batches
from pyshard._fields.field import ABSENT, Field
from pyshard._fields.sample_info import Key
from pyshard._fields.value import Bytes
from pyshard._loading.iterable import SampleSource
from pyshard._order.plans import Plans, plan_for_indices
from pyshard._order.position import Pass
from pyshard._storage.urls import is_url
from pyshard.compat._decoders import Decode
from pyshard.compat._handlers import Handler, consult
from pyshard.compat._stages import Names, Stage, not_none

Read = tuple[int, dict[str, Any] | ShardError]  # An index, and its sample or why there is none.

_ALWAYS_THERE = {"__key__", "__url__", "__local_path__"}


def without_incomplete(dataset: ShardDataset, before: Sequence[Stage], new: Stage) -> ShardDataset:
    """Leave out the samples that the index shows `new` to fail on, if its handler agrees."""
    fields = {}
    for choice in new.required:
        names: Names = set(choice)
        for stage in reversed(before):
            names = None if names is None else stage.origins(names)
        if names and not names & _ALWAYS_THERE:
            fields[";".join(choice)] = Bytes(sorted(names))
    complete = dataset.with_fields(fields) if fields else dataset
    if lacking := len(dataset) - len(complete):
        cause = (
            f"{lacking} of {len(dataset)} samples lack one of {list(fields)}; "
            "a handler that continues, as warn_and_continue, leaves them out"
        )
        consult(new.handler, ShardError(cause))
    return complete


class Samples:
    def __init__(self, dataset: ShardDataset, stages: Sequence[Stage], handler: Handler) -> None:
        first = stages[0] if stages else None
        decode = first if isinstance(first, Decode) else None
        self._steps: list[tuple[Any, Handler]] = [(stage, stage.handler) for stage in stages]
        self._read_handler = handler if decode is None else decode.handler
        if decode is not None:
            self._steps[0] = decode.after_native, decode.handler

        needed: Names = None
        for stage in reversed(stages):
            needed = stage.needs(needed)
        fields: dict[str, Field] = {"__key__": Key()}
        for member in table_of(dataset).bindings[0].index.native.field_counts():
            if needed is None or member in needed:
                native = None if decode is None else decode.native_field(member, ABSENT)
                fields[member] = native or Bytes([member], default=ABSENT)
        self._table = table_of(dataset.with_fields(fields))
        self._shards = self._table.shard_names()
        self._bounds = self._table.shard_bounds()

    def source(self, plans: Plans) -> SampleSource:
        # Only one batch is made ahead, because the images are at their full size.
        stream = stream_batches(self._table, plans, self._finish, depth=1)
        return SampleSource(stream, ReplacementLog())

    def staged(self, reads: Pass) -> Iterator[Any]:
        with contextlib.closing(reads):
            for index, read in reads:
                yield self._staged(index, read)

    def _finish(self, batch: Batch) -> list[Read]:
        failures, indices = batch.failures(), batch.plan.indices
        shards = np.searchsorted(self._bounds, self._table.selection.samples(indices), "right") - 1
        reads: list[Read] = []
        for row, sample in enumerate(batch.unreplaced()):
            url = sample["__url__"] = self._shards[shards[row]]
            if not is_url(url):
                sample["__local_path__"] = url
            reads.append((int(indices[row]), failures.get(row, sample)))
        return reads

    @plain_modes()
    def _staged(self, index: int, read: dict[str, Any] | ShardError) -> Any:
        """What the stages make of this sample, or else of the next one that works."""
        value, error = self._attempt(read)
        plans, bad = (
            replacement_plans(
                self._table.selection, plan_for_indices(np.array([index]), (), False), 0
            ),
            1,
        )
        while error is not None:
            if (plan := next(plans, None)) is None:
                raise ShardError(
                    f"{bad} samples in a row failed, so none can replace a bad one; "
                    f"the last with {describe(error)}"
                ) from error
            value, error = self._attempt(self._finish(Batch(self._table, plan))[0][1])
            bad += 1
        return value

    def _attempt(self, value: Any) -> tuple[Any, Exception | None]:
        if isinstance(value, ShardError):
            consult(self._read_handler, value)
            return None, value
        for function, handler in self._steps:
            try:
                value = function(value)
            except Exception as error:
                consult(handler, error)
                return None, error
            not_none(value)
        return value, None
