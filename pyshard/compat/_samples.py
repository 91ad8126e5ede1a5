"""Reads the members that a pipeline uses, and takes each sample through its stages."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pyshard._batch import FAILURES_IN_A_ROW_LIMIT, Batch
from pyshard._cpus import default_threads
from pyshard._dataset import ShardDataset
from pyshard._errors import ShardError, describe
from pyshard._fields import ABSENT, Bytes, Field, Key
from pyshard._memory import Memory
from pyshard._modes import plain_modes
from pyshard._order import Order, Place
from pyshard._picks import Picks
from pyshard._remote.urls import is_url
from pyshard._stream import stream_here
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
        for member in dataset._contents.parts[0].index.native.field_counts():
            if needed is None or member in needed:
                native = None if decode is None else decode.native_field(member, ABSENT)
                fields[member] = native or Bytes([member], default=ABSENT)
        self._contents = dataset.with_fields(fields)._contents
        self._shards = self._contents.shard_names()
        self._bounds = self._contents.shard_bounds()

    def of_worker(self, order: Order, epoch: int, worker: int, workers: int) -> Iterator[Any]:
        """The order's batches are dealt to the workers in turn."""
        share = order.share(Place(epoch, 0))
        steps = range(worker, share.steps, workers)
        stream = stream_here(
            self._contents,
            order,
            share,
            steps,
            self._finish,
            memory=Memory(),
            threads=default_threads(),
            depth=1,  # The images are at their full size.
        )
        with contextlib.closing(stream):
            for made in stream:
                made.value.reverse()
                while made.value:
                    yield self._staged(*made.value.pop())

    def _finish(self, batch: Batch) -> list[Read]:
        failures, indices = batch.failures(), batch.picks.indices
        shards = np.searchsorted(self._bounds, self._contents.view.samples(indices), "right") - 1
        reads: list[Read] = []
        for row, sample in enumerate(batch._samples()):
            url = sample["__url__"] = self._shards[shards[row]]
            if not is_url(url):
                sample["__local_path__"] = url
            reads.append((int(indices[row]), failures.get(row, sample)))
        return reads

    def _read(self, index: int) -> dict[str, Any] | ShardError:
        picks = Picks(np.array([index], np.int64), np.zeros(1, np.uint64), np.zeros(1, np.bool_))
        return self._finish(Batch(self._contents, picks, Memory()))[0][1]

    @plain_modes()
    def _staged(self, index: int, read: dict[str, Any] | ShardError) -> Any:
        """What the stages make of this sample, or else of the next one that works."""
        size = self._contents.view.size
        tries = min(FAILURES_IN_A_ROW_LIMIT, size)
        for step in range(tries):
            value, error = self._attempt(self._read((index + step) % size) if step else read)
            if error is None:
                return value
        assert error is not None
        raise ShardError(
            f"{tries} samples in a row failed, so none can replace a bad one; "
            f"the last with {describe(error)}"
        ) from error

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
