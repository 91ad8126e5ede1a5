"""Replaces a pipeline's source: its shard list, splitters, shuffles and tar reader.

The source is read through the index where that adds something: a shuffle of all samples, equal
steps on all ranks, or work for more workers than there are shards. Otherwise the shards are
streamed one by one, as in webdataset, which needs no scan.
"""

import contextlib
import itertools
import os
import random
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from webdataset import shardlists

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
from pyshard._order import callers
from pyshard._order.blocks import Blocks
from pyshard._order.order import Order
from pyshard._order.plans import EpochOffset
from pyshard._storage import urls
from pyshard._table.binding import Binding
from pyshard._table.selection import Ranges, Selection, Shuffled, Whole
from pyshard._table.table import Table
from pyshard.compat import tariterators
from pyshard.compat._reader import OpenShards, Reader, non_empty, reader_of
from pyshard.compat._shares import Consumer, Cutting, DealtShards, share_of
from pyshard.compat._stages import (
    ONE_BY_ONE,
    Count,
    Stage,
    Step,
    count_after,
    leading,
    members_used,
)
from pyshard.compat.tariterators import Sample

# Indexing a remote or compressed shard reads all of it, so a longer list of those is streamed.
MAX_COPIED_SHARDS = 32
# An endless pipeline may read only a small part of its shards, so it never waits for a long scan.
MAX_RESAMPLED_SHARDS = 1024

_ENDLESS = 2**40
_READ_BYTES = 4 << 20
_MAX_READ_SAMPLES = 256
_NEIGHBOURS = "the pipeline takes each shard's samples in their stored order"
_SPLITTERS = {"single_node_only", "split_by_node", "split_by_worker"}


class Source:
    """The first stages of a pipeline, up to its reader, as one consumer sees them.

    Args:
        stages: All stages of the pipeline. `Source.of` checks that they start with a known source.
        is_repeated: True if the pipeline starts again at its end, as under `with_epoch`.
    """

    def __init__(
        self, stages: Sequence[Stage], reader: Reader, consumer: Consumer, is_repeated: bool
    ) -> None:
        self.size = 2 + leading(stages[1:], {*_SPLITTERS, "shuffle"})  # The number of stages.
        self._list, self._reader, self._is_repeated = stages[0].original, reader, is_repeated
        self._stages, self.later = stages[1 : self.size - 1], list(stages[self.size :])
        self._shuffles = [stage for stage in self._stages if stage.shuffles]
        self._is_resampled = type(self._list) is shardlists.ResampledShards
        self._members = members_used(self.later)

        kinds = {stage.kind for stage in self._stages}
        self._is_ambiguous = consumer.is_rank_inherited and "single_node_only" in kinds
        if not kinds & {"single_node_only", "split_by_node"}:
            consumer = consumer._replace(rank=0, ranks=1)
        if "split_by_worker" not in kinds:
            consumer = consumer._replace(worker=0, workers=1)
        self._consumer = consumer

        position = leading(self.later, ONE_BY_ONE)
        self._next = self.later[position] if position < len(self.later) else None
        self._sample_shuffle = self._next if self._next and self._next.shuffles else None
        keeps_count = isinstance(count_after(self.later, Count(0), is_exact=False), Count)
        self._needs_equal_steps = consumer.ranks > 1 and keeps_count and not is_repeated
        self._reason_to_stream = self._why_streamed()

    @classmethod
    def of(cls, stages: Sequence[Stage], consumer: Consumer, is_repeated: bool) -> "Source | None":
        """Return the source of a pipeline, or None unless all of its stages are known."""
        known_lists = shardlists.SimpleShardList, shardlists.ResampledShards
        if not stages or type(stages[0].original) not in known_lists:
            return None
        rest = stages[1 + leading(stages[1:], {*_SPLITTERS, "shuffle"}) :]
        reader = reader_of(rest[0]) if rest else None
        return None if reader is None else cls(stages, reader, consumer, is_repeated)

    def step(self) -> Step:
        """Return the step that yields the samples. It may take a sample shuffle out of `later`."""
        name = type(self._list).__name__ + " to samples"
        if self._reason_to_stream:
            return Step(self._stream, name, f"native, streamed, because {self._reason_to_stream}")
        self.later = [stage for stage in self.later if stage is not self._sample_shuffle]
        shuffle = ", with a shuffle of all samples" if self._sample_shuffle else ""
        return Step(self._read, name, f"native, through the index{shuffle}")

    def count(self, *, may_download: bool) -> int | None:
        """Return the number of samples in one pass, or None if it is not known."""
        if self._is_resampled or self._why_not_indexed(may_download):
            return None
        if self._reason_to_stream:
            index, _ = self._reader.open_index(self._list.urls)
            if index.native.complaints():
                return None
            return int(sum(self._consumer.whole_shards(np.diff(index.starts).tolist())))
        if (shards := self._open()) is None:
            return None
        return sum(map(len, share_of(self._consumer, shards[0].size, self._cutting(shards[0]))))

    def _why_streamed(self) -> str:
        """Return the reason for not reading through the index, or an empty string."""
        consumer, has_copies = self._consumer, any(map(_must_be_copied, self._list.urls))
        is_published = self._reader.is_published(self._list.urls)
        if self._is_resampled:
            if self._list.nshards != sys.maxsize:
                return "the pipeline takes a fixed number of shards"
            if has_copies:
                return "an endless pipeline does not scan remote or compressed shards"
            if len(self._list.urls) > MAX_RESAMPLED_SHARDS and not is_published:
                return f"an endless pipeline does not scan over {MAX_RESAMPLED_SHARDS} shards"
            return self._why_not_indexed() if self._sample_shuffle else _NEIGHBOURS
        has_too_few = len(self._list.urls) < consumer.ranks * consumer.workers
        if self._next and not self._next.kind:
            return f"the stage {self._next.name} may rely on getting whole shards"
        if self._needs_equal_steps or has_too_few:
            return self._why_not_indexed()
        if not self._sample_shuffle:
            return _NEIGHBOURS
        if has_copies and not is_published:
            return "remote or compressed shards are not scanned just for a shuffle"
        return self._why_not_indexed()

    def _why_not_indexed(self, may_download: bool = False) -> str:
        reader, names = self._reader, self._list.urls
        if reader.select_files or reader.rename_files or tariterators.is_patched():
            return "your own code chooses, renames or groups the files"
        if reader.is_published(names):
            return ""
        if copied := list(filter(_must_be_copied, names)):
            if not all(tariterators.has_own_store(n) for n in copied if urls.is_url(n)):
                return "only webdataset can open these URLs"
            if len(copied) > MAX_COPIED_SHARDS and not may_download:
                return f"over {MAX_COPIED_SHARDS} remote or compressed shards would need a scan"
        if len(names) == 1 and (names[0] == "-" or _is_pipe_or_device(names[0])):
            return "the shard is not a regular file"
        return ""

    def _check_split(self) -> None:
        if self._is_resampled:
            return
        if self._is_ambiguous:
            raise ValueError(
                "this WebDataset has no nodesplitter=, and it runs in a spawned worker where "
                "webdataset cannot see the ranks. If all ranks have the same list of shards, pass "
                "nodesplitter=wds.split_by_node. If each has its own list, pass nodesplitter=None"
            )
        fix = ", or remove split_by_node and pass nodesplitter=None"
        callers.refuse_second_split(self._consumer.ranks, "WebDataset", fix)

    def _stream(self) -> Iterator[Sample]:
        self._check_split()
        rank, ranks, worker, workers, _ = self._consumer
        is_alone = ranks == workers == 1
        shards = iter(self._list) if self._is_resampled or is_alone else None
        if shards is None:  # The split comes before any shuffle, whose seed may depend on the rank.
            names = list(self._consumer.whole_shards(self._list.urls))
            if self._list.seed is not None:
                random.Random(self._list.seed).shuffle(names)
            shards = ({"url": name} for name in names)
        elif self._is_resampled:
            shards = itertools.islice(shards, rank + ranks * worker, None, ranks * workers)
        for stage in self._shuffles:
            run = stage.in_python().run
            shards = getattr(run, "run", run)(shards)
        samples: Iterator[Sample] = self._reader(shards, self._members)
        return samples

    def _open(self) -> OpenShards | None:
        """Index the shards and tell the handler of bad ones. None means that they must stream."""
        reader, names = self._reader, self._list.urls
        try:
            index, given = reader.open_index(names)
        except ShardNotFoundError as error:
            missing = error.missing if isinstance(error, MissingShardsError) else {error.shard}
            if not reader.handler(error) or len(missing) == len(set(names)):
                return None
            index, given = reader.open_index(names, missing)
        complaints = index.native.complaints()
        # webdataset takes a key that comes up again later in a shard for a new sample.
        if any("repeats the key" in damage for _, damage, _ in complaints):
            return None
        tolerated = {index.names[shard] for shard, damage, _ in complaints if not damage}
        for problem in index.damage():
            if problem.shard in tolerated and "compressed" not in problem.cause:
                warn(str(problem))
            elif not reader.handler(problem):
                return None
        return index, given

    def _read(self) -> Iterator[Sample]:
        if (shards := self._open()) is None:
            samples = self._stream()
            run = self._sample_shuffle.in_python().run if self._sample_shuffle else iter
            yield from getattr(run, "run", run)(samples)
            return
        self._check_split()
        index, given = shards
        if index.size == 0:
            yield from non_empty(iter(())) if self._reader.checks_empty else ()
            return
        members = [m for m in index.native.field_counts() if m in (self._members or [m])]
        fields: dict[str, Field] = {KEY: Key()}
        fields |= {member: Bytes([member], default=ABSENT) for member in members}
        binding = Binding(index, Schema(fields), None, drops_missing=True, replaces_bad=True)
        table = Table([binding], self._selection(index))
        if table.selection.size == 0:
            return
        order = Order.of(
            Loadable(table, None),
            batch_size=int(min(_READ_BYTES // (table.bytes_per_sample + 1) + 1, _MAX_READ_SAMPLES)),
            shuffle=bool(self._sample_shuffle) and (Blocks() if index.is_remote else True),
            seed=self._next_seed() if self._sample_shuffle else 0,
            samples_per_epoch=_ENDLESS // index.size * index.size if self._is_resampled else None,
            ranks=Ranks(0, 1),
        )
        origins = [{"__url__": name} for name in given]
        for origin, name in zip(origins, given, strict=True):
            if self._reader.adds_local_path and not urls.is_url(name):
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
                    if self._reader.handler(error):
                        continue
                    return
                step = result.plan.step + 1
                for sample in result.value:
                    if not isinstance(sample, ShardError):
                        yield sample
                    elif not self._reader.handler(sample):
                        return

    def _cutting(self, index: ShardIndex) -> Cutting:
        batched = next((stage for stage in self.later if stage.kind == "batched"), None)
        batch_size = batched.batch_size if batched else 1
        # Shards that hold whole batches may have been written as buckets, which must stay intact.
        has_whole_batches = batched is self._next and not (index.starts[:-1] % batch_size).any()
        unit = (
            batch_size
            if has_whole_batches and (index.starts[-1] % batch_size == 0 or len(index.names) > 1)
            else 1
        )
        # Evaluation should repeat as few samples as possible, but training should fill the batch.
        is_training = self._shuffles or any(stage.shuffles for stage in self.later)
        padding = (unit if is_training else 1) if self._needs_equal_steps else 0
        keeps_partial = batched.kw.get("partial", True) if batched else True
        return Cutting(batch_size, keeps_partial, unit, padding, self._is_repeated)

    def _selection(self, index: ShardIndex) -> Selection:
        """Return this consumer's samples. Without a sample shuffle, this is their final order."""
        whole = Whole(index.size, index.fingerprint)
        if self._is_resampled:
            return whole
        rules = self._cutting(index)
        own, padding = share_of(self._consumer, index.size, rules)
        if self._sample_shuffle and not index.is_remote:
            # A fixed permutation gives each consumer some of every class, even of sorted shards.
            return _Pieces(Shuffled(whole, 0), [own, padding])
        dealt = DealtShards(index.starts, self._consumer, index.size % rules.unit != 0)
        pieces = dealt.pieces(own)
        if not self._sample_shuffle and (self._shuffles or self._list.seed is not None):
            random.Random(self._next_seed()).shuffle(pieces)
            pieces.sort(key=lambda piece: len(piece) % rules.unit != 0)
        return _Pieces(whole, pieces + dealt.pieces(padding))

    def _next_seed(self) -> int:
        """Return a seed that is fresh, unless all of the source's random stages have seeds."""
        shuffles = filter(None, [*self._shuffles, self._sample_shuffle])
        parts: list[object] = [stage.next_generator().random() for stage in shuffles]
        shards = self._list
        if not self._is_resampled:
            parts.append(shards.seed)
        elif shards.deterministic:
            shards.epoch += 1
            parts += shards.worker_seed(), shards.epoch, getattr(shards, "seed", 0), self._consumer
        else:
            parts.append(os.urandom(16))
        return random.Random(repr(parts)).getrandbits(63)


class _Pieces(Ranges):
    """The parent's samples in several ranges, which may be in any order."""

    def __init__(self, parent: Selection, pieces: list[range]) -> None:
        starts, stops = np.array([(p.start, p.start + len(p)) for p in pieces]).reshape(-1, 2).T
        super().__init__(parent, starts.astype(np.int64), stops.astype(np.int64))
        self.ascending = False


def _must_be_copied(name: str) -> bool:
    return urls.is_url(name) or urls.is_sequential(f"file:///{name}")


def _is_pipe_or_device(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)
