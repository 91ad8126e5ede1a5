"""Replaces the start of a webdataset pipeline: its shard list, splitters, shuffles and tar reader.

Samples are read through an index of their tar offsets where that adds something: a shuffle of all
samples, the same number of batches on all ranks, or work for more workers than there are shards.
Otherwise the shards are streamed one by one, as in webdataset, which needs no scan.
"""

import functools
import itertools
import os
import random
import sys
from collections.abc import Iterator, Sequence

import numpy as np
from webdataset import handlers, shardlists

from pyshard._order import callers
from pyshard._storage import urls
from pyshard._table.selection import Selection, Whole
from pyshard.compat import tariterators
from pyshard.compat._agreement import SplitCheck
from pyshard.compat._indexed import IndexedShards, has_samples_of_webdataset
from pyshard.compat._reader import Reader, is_rewritten, non_empty, reader_of
from pyshard.compat._shares import WHOLE_SHARDS, Batches, Consumer, Needs, Share
from pyshard.compat._stages import (
    ONE_BY_ONE,
    RAISING_HANDLERS,
    Count,
    Stage,
    Step,
    count_after,
    leading,
    members_used,
)
from pyshard.compat.tariterators import Handler, Sample

# Indexing a remote or compressed shard reads all of it, so a longer list of those is streamed.
MAX_COPIED_SHARDS = 32
# An endless pipeline may read only a small part of its shards, so it never waits for a long scan.
MAX_RESAMPLED_SHARDS = 1024

_NEIGHBOURS = "the pipeline takes each shard's samples in their stored order"
_SPLITTERS = {"single_node_only", "split_by_node", "split_by_worker"}


class Source:
    """A webdataset pipeline's stages from shard list to tar reader, for one rank's worker.

    Args:
        stages: All stages of the pipeline. `Source.of` checks that they start with a known source.
        is_repeated: True if the pipeline starts again at its end, as under `with_epoch`.
    """

    def __init__(
        self, stages: Sequence[Stage], reader: Reader, consumer: Consumer, is_repeated: bool
    ) -> None:
        source_stages = 2 + leading(stages[1:], {*_SPLITTERS, "shuffle"})
        self._list, self._reader, self._is_repeated = stages[0].original, reader, is_repeated
        self._stages, self.later = stages[1 : source_stages - 1], list(stages[source_stages:])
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
        self._needs = self._find_needs()
        self._reason_to_stream = self._why_streamed()

    @classmethod
    def of(cls, stages: Sequence[Stage], consumer: Consumer, is_repeated: bool) -> "Source | None":
        """Return the replacement for a pipeline's first stages, from shard list to tar reader.

        Returns None if pyshard does not recognise one of those stages.
        """
        known_lists = shardlists.SimpleShardList, shardlists.ResampledShards
        if not stages or type(stages[0].original) not in known_lists:
            return None
        rest = stages[1 + leading(stages[1:], {*_SPLITTERS, "shuffle"}) :]
        reader = reader_of(rest[0]) if rest else None
        return None if reader is None else cls(stages, reader, consumer, is_repeated)

    def step(self, check: SplitCheck | None) -> Step:
        """Return the pipeline step that reads the shards and yields the samples.

        If that step shuffles all samples itself, the user's shuffle stage is removed from `later`,
        the list of the remaining stages.
        """
        name = "reading the shards"
        run = functools.partial(self._samples, check)
        if self._reason_to_stream:
            return Step(run, name, f"native, streamed, because {self._reason_to_stream}")
        self.later = [stage for stage in self.later if stage is not self._sample_shuffle]
        shuffle = ", with a shuffle of all samples" if self._sample_shuffle else ""
        return Step(run, name, f"native, through the index{shuffle}")

    def count(self, *, is_exact: bool, may_download: bool) -> int | None:
        """Return how many samples this worker reads per iteration over the shards, or None.

        None means that the number is unknown. This never calls the user's error handler. Without
        `is_exact`, it assumes that the handler skips bad shards. Without `may_download`, it does
        not download or decompress a shard that iteration would only stream.
        """
        if self._is_resampled or self._why_not_indexed(may_download):
            return None
        if not self._reason_to_stream:
            raises = is_exact or self._reader.handler in RAISING_HANDLERS
            indexed = self._open(handlers.reraise_exception if raises else lambda _: True)
            if indexed is not None:
                return Share(indexed.shards, self._consumer, self._needs).size
        elif self._needs_copies() and not may_download:
            return None
        index, _ = self._reader.open_index(self._list.urls)
        if index.native.complaints() or not has_samples_of_webdataset(index):
            return None
        return int(sum(self._consumer.whole_shards(np.diff(index.starts).tolist())))

    def _find_needs(self) -> Needs:
        later, consumer = self.later, self._consumer
        position = next((n for n, s in enumerate(later) if s.kind == "batched"), len(later))
        batched = later[position] if position < len(later) else None
        batches = batched and Batches(batched.batch_size, batched.kw.get("partial", True))
        return Needs(
            batches=batches or consumer.loader_batches or Batches(),
            batches_neighbours=batched is self._next,
            is_filtered=not _keeps_count(later[:position]),
            shuffles_samples=self._sample_shuffle is not None,
            shuffles_shards=bool(self._shuffles) or getattr(self._list, "seed", None) is not None,
            equal_steps=_keeps_count(later) and not self._is_repeated,
            is_training=any(stage.shuffles for stage in [*self._stages, *later]),
            is_repeated=self._is_repeated,
        )

    def _needs_copies(self) -> bool:
        """Return True if indexing the shards means downloading or decompressing some of them."""
        names = self._list.urls
        return any(map(_must_be_copied, names)) and not self._reader.is_published(names)

    def _why_streamed(self) -> str:
        """Return why the shards must be read sequentially, or "" if an index can be used."""
        consumer, names, needs = self._consumer, self._list.urls, self._needs
        if self._is_resampled:
            if self._list.nshards != sys.maxsize:
                return "the pipeline takes a fixed number of shards"
            if any(map(_must_be_copied, names)):
                return "an endless pipeline does not scan remote or compressed shards"
            if len(names) > MAX_RESAMPLED_SHARDS and not self._reader.is_published(names):
                return f"an endless pipeline does not scan over {MAX_RESAMPLED_SHARDS} shards"
            return self._why_not_indexed() if self._sample_shuffle else _NEIGHBOURS
        if self._next and not self._next.kind:
            return f"the stage {self._next.name} may rely on getting whole shards"
        if by_position := [stage for stage in self.later if stage.kind in {"slice", *_SPLITTERS}]:
            return f"the stage {by_position[0].name} chooses samples by their position"
        if needs.is_filtered and not (needs.batches.keeps_partial or needs.shuffles_samples):
            return "a different split would change which samples are dropped with partial batches"
        has_too_few = len(names) < consumer.ranks * consumer.workers
        # Ranks divide the samples even without equal steps, so that a later stage changes nothing.
        if has_too_few or (consumer.ranks > 1 and not self._is_repeated):
            return self._why_not_indexed()
        if not self._sample_shuffle:
            return _NEIGHBOURS
        if self._needs_copies():
            return "remote or compressed shards are not scanned just for a shuffle"
        return self._why_not_indexed()

    def _why_not_indexed(self, may_download: bool = False) -> str:
        reader, names = self._reader, self._list.urls
        if reader.select_files or reader.rename_files or tariterators.is_patched():
            return "your own code chooses, renames or groups the files"
        if any(map(is_rewritten, names)):
            return "GOPEN_REWRITE redirects the shards"
        if reader.is_published(names):
            return ""
        if copied := list(filter(_must_be_copied, names)):
            if not all(tariterators.has_own_store(n) for n in copied if urls.is_url(n)):
                return "only webdataset can open these URLs"
            if reader.url_to_name and reader.cache_dir:
                return "url_to_name= names the downloaded shards"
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

    def _samples(self, check: SplitCheck | None) -> Iterator[Sample]:
        self._check_split()
        split, shuffle = WHOLE_SHARDS, None
        if self._reason_to_stream:
            samples = self._stream()
        elif indexed := self._open(self._reader.handler):
            samples, split = self._read(indexed)
        else:
            samples, shuffle = self._stream(), self._sample_shuffle
        if check and not self._is_resampled:
            samples = check.watch(samples, split, self._list.urls, self._consumer)
        return _run(shuffle, samples) if shuffle else samples

    def _stream(self) -> Iterator[Sample]:
        rank, ranks, worker, workers, *_ = self._consumer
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
            shards = _run(stage, shards)
        samples: Iterator[Sample] = self._reader(shards, self._members)
        return samples

    def _open(self, handler: Handler) -> IndexedShards | None:
        needs_all = self._consumer.ranks > 1 and not self._is_resampled
        return IndexedShards.open(self._reader, self._list.urls, handler, needs_all=needs_all)

    def _read(self, indexed: IndexedShards) -> tuple[Iterator[Sample], str]:
        """Return this worker's samples, and a description of how the ranks divide all samples."""
        index, needs = indexed.shards, self._needs
        seed = self._next_seed() if needs.shuffles_samples or needs.shuffles_shards else None
        sample_seed, shard_seed = (seed, None) if needs.shuffles_samples else (None, seed)
        selection: Selection = Whole(index.size, index.fingerprint)
        split = WHOLE_SHARDS
        if not self._is_resampled:
            share = Share(index, self._consumer, needs)
            selection, split = share.selection(shard_seed), share.split
        samples = indexed.read(selection, self._members, sample_seed, self._is_resampled)
        is_refused = index.size == 0 and self._reader.checks_empty
        return non_empty(samples) if is_refused else samples, split

    def _next_seed(self) -> int:
        """Return the seed that shuffles the shards or samples for the iteration that starts now.

        It is reproducible only if all the random stages that it replaces have seeds.
        """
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


def _run(stage: Stage, items: Iterator[Sample]) -> Iterator[Sample]:
    run = stage.in_python().run
    results: Iterator[Sample] = getattr(run, "run", run)(items)
    return results


def _keeps_count(stages: Sequence[Stage]) -> bool:
    """Return True if the number of items after these stages follows from the number before."""
    return isinstance(count_after(stages, Count(0), is_exact=False), Count)


def _must_be_copied(name: str) -> bool:
    return urls.is_url(name) or urls.is_sequential(f"file:///{name}")


def _is_pipe_or_device(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)
