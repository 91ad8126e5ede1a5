"""Reads a webdataset pipeline's samples in any order, using an index of their tar offsets."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pyshard._base.errors import MissingShardsError, ShardError, ShardNotFoundError, warn
from pyshard._base.launch import Ranks
from pyshard._datasets.dataset import Loadable
from pyshard._engine.batch import Batch
from pyshard._engine.stream import stream_batches
from pyshard._fields.field import ABSENT, Field
from pyshard._fields.sample_info import Key
from pyshard._fields.schema import Schema
from pyshard._fields.value import KEY, Bytes
from pyshard._index.shard_index import ShardIndex
from pyshard._order.blocks import Blocks
from pyshard._order.order import Order
from pyshard._order.plans import EpochOffset
from pyshard._storage import urls
from pyshard._table.binding import Binding
from pyshard._table.selection import Selection
from pyshard._table.table import Table
from pyshard.compat._reader import Reader
from pyshard.compat.tariterators import Handler, Sample

_ENDLESS = 2**40
_READ_BYTES = 4 << 20
_MAX_READ_SAMPLES = 256
# Every worker examines the index in every pass, so it looks at only some shards of a large dataset.
_MAX_EXAMINED_SAMPLES = 1_000_000
# webdataset skips links, stops at the end of the first tar, and lets a key start a second sample.
_OTHER_SAMPLES = "link '", "members follow an end marker", "repeats the key"


def has_samples_of_webdataset(index: ShardIndex) -> bool:
    """Return False if webdataset would group the tars' files into other samples than `index`."""
    native = index.native
    complaints = (damage + warning for _, damage, warning in native.complaints())
    examined = range(0, len(index.names), index.size // _MAX_EXAMINED_SAMPLES + 1)
    return (
        not any(text in complaint for complaint in complaints for text in _OTHER_SAMPLES)
        and all(name == name.lower() and name[:2] != "__" for name in native.field_counts())
        and all(map(native.is_sequential, examined))
    )


class IndexedShards(NamedTuple):
    """A list of shards whose samples can be read in any order."""

    reader: Reader
    shards: ShardIndex
    names: list[str]  # As the user wrote them.

    @classmethod
    def open(
        cls, reader: Reader, names: list[str], handler: Handler, *, needs_all: bool
    ) -> "IndexedShards | None":
        """Index the shards, and call `handler` with the error of each missing or damaged one.

        Returns None if the shards must be read sequentially instead. With `needs_all`, a missing
        shard also gives None, because another rank may have it.
        """
        missing = None
        try:
            index, given = reader.open_index(names)
        except ShardNotFoundError as error:
            gone = error.missing if isinstance(error, MissingShardsError) else {error.shard}
            if needs_all or len(gone) == len(set(names)):
                return None
            index, given = reader.open_index(names, gone)
            missing = error
        if not has_samples_of_webdataset(index) or (missing and not handler(missing)):
            return None
        tolerated = {index.names[n] for n, damage, _ in index.native.complaints() if not damage}
        for problem in index.damage():
            if problem.shard in tolerated and "compressed" not in problem.cause:
                warn(str(problem))
            elif not handler(problem):
                return None
        return cls(reader, index, given)

    def read(
        self, selection: Selection, members: set[str] | None, seed: int | None, is_endless: bool
    ) -> Iterator[Sample]:
        """Yield the selected samples as webdataset's dicts, shuffled if there is a `seed`.

        `members` lists the file extensions to read, or is None for all.
        """
        reader, index, names = self
        if selection.size == 0:
            return
        used = [name for name in index.native.field_counts() if name in (members or [name])]
        fields: dict[str, Field] = {KEY: Key()}
        fields |= {name: Bytes([name], default=ABSENT) for name in used}
        binding = Binding(index, Schema(fields), None, drops_missing=True, replaces_bad=True)
        table = Table([binding], selection)
        order = Order.of(
            Loadable(table, None),
            batch_size=int(min(_READ_BYTES // (table.bytes_per_sample + 1) + 1, _MAX_READ_SAMPLES)),
            shuffle=seed is not None and (Blocks() if index.is_remote else True),
            seed=seed or 0,
            samples_per_epoch=_ENDLESS // index.size * index.size if is_endless else None,
            ranks=Ranks(0, 1),
        )
        origins = [{"__url__": name} for name in names]
        for origin, name in zip(origins, names, strict=True):
            if reader.adds_local_path and not urls.is_url(name):
                origin["__local_path__"] = name.removeprefix("file://")

        def finish(batch: Batch) -> list[Sample | ShardError]:
            failures = batch.failures()
            numbers = table.selection.samples(batch.plan.indices)
            shards = (np.searchsorted(index.starts, numbers, "right") - 1).tolist()
            return [
                failures.get(row) or {KEY: sample[KEY], **origins[shard], **sample}
                for row, (sample, shard) in enumerate(zip(batch.unreplaced(), shards, strict=True))
            ]

        plans = order.plans(EpochOffset(0, 0))
        with contextlib.closing(stream_batches(table, plans, finish)) as stream:
            step = 0
            while True:
                try:
                    if (result := stream.take(step)) is None:
                        return
                except ShardError as error:  # The stream tries once more, and then skips the batch.
                    if reader.handler(error):
                        continue
                    return
                step = result.plan.step + 1
                for sample in result.value:
                    if not isinstance(sample, ShardError):
                        yield sample
                    elif not reader.handler(sample):
                        return
