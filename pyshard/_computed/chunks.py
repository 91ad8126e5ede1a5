"""Computes a result for every sample of a dataset, as `filter` and `values` need.

The samples are divided into chunks, so that processes can share the work through the cache.
"""

import contextlib
import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np

from pyshard._base.checks import Ints
from pyshard._base.image_formats import image_extensions
from pyshard._base.progress import Progress
from pyshard._computed.digests import callables_in, code_digests, settings_digest
from pyshard._engine.batch import Batch, BatchResult, ReplacementLog
from pyshard._engine.stream import stream_batches
from pyshard._index.shard_index import ShardIndex
from pyshard._order.order import sequential_plans
from pyshard._order.plans import Plans
from pyshard._storage.cache import Cache, digest
from pyshard._storage.stores.local import map_paths, version_of
from pyshard._storage.urls import is_url
from pyshard._table.table import Table

VERSION = 2

# A chunk is the range of samples that one process claims, computes and stores. Its size is a
# multiple of _CHUNK_UNIT, so that it holds a whole number of batches.
_CHUNK_UNIT = 8192
_MAX_CHUNKS = 256

_MAX_BATCH_SIZE = 512
_MAX_IMAGE_BATCH_SIZE = 32  # Decoded images may be far larger than they are in the shard.
_BATCH_BYTES = 32 << 20

# The spot check runs the user's code at each launch, on at least this many evenly spaced runs of
# consecutive samples. It notices changes that the digest of the code cannot see.
_CHECKED_RUNS = 32
_CHECKED_RUN_LENGTH = 8


class ChunkedComputation(ABC):
    """Base class that loads every sample of a dataset, and computes results chunk by chunk.

    A chunk is a range of consecutive samples. The dataset's transform is not applied. The results
    stay in this object's memory, unless the subclass calls `_store_in_cache`.
    """

    _progress_title: str
    _bad_sample_action: str  # The start of the log message about a bad sample.

    def __init__(self, table: Table, cache: Cache, threads: int | None) -> None:
        self.table = table.transformed(None)
        self._cache, self._threads = cache, threads
        size = table.selection.size
        step = _CHUNK_UNIT * max(math.ceil(size / _CHUNK_UNIT / _MAX_CHUNKS), 1)
        self.chunks = [range(start, min(start + step, size)) for start in range(0, size, step)]
        self._folder: str | None = None  # The folder of the chunks in the cache.
        self._uncached: dict[range, bytes] = {}  # The chunks, if there is no such folder.
        self._checked_outputs: bytes | None = None  # The result of the spot check, if one was run.
        self._log = ReplacementLog(self._bad_sample_action)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_uncached": {}}

    @abstractmethod
    def _finish(self, batch: Batch) -> Any:
        """Compute the results for one loaded batch, for `_evaluate` to combine with others."""

    @abstractmethod
    def _evaluate(self, results: Iterable[BatchResult]) -> bytes:
        """Combine the results of several batches, and serialize them to bytes."""

    def _agree(self, first: bytes, second: bytes) -> bool:
        """Return whether two runs on the same samples gave results that count as equal."""
        return first == second

    @abstractmethod
    def _differ_in_one_value(self, first: bytes, second: bytes) -> bool:
        """Return whether two runs on the same samples differ in only one boolean or integer."""

    def compute(self, is_obsolete: Callable[[], bool] = lambda: False) -> None:
        """Compute and cache each missing chunk of results. Processes share this work.

        Args:
            is_obsolete: Returns True once the chunks are no longer needed, because another process
                has already joined all chunks into one cached array.
        """
        done, has_computed = 0, False
        progress = Progress(self._progress_title, self.table.selection.size, " samples", "if slow")

        def advance(samples: int) -> None:
            nonlocal done
            progress.set(done := done + samples)

        def is_done(chunk: range) -> bool:
            if found := self._stored(chunk) is not None or is_obsolete():
                advance(len(chunk))
            return found

        def run(chunk: range) -> None:
            nonlocal has_computed
            if not has_computed:
                self._check_repeatable(is_final=False)  # Fail before the long pass, if possible.
            self._store(chunk, self._compute_chunk(chunk, advance))
            has_computed = True

        with progress:
            if self._folder is None:
                for chunk in itertools.filterfalse(is_done, self.chunks):
                    run(chunk)
            else:
                self._cache.share_work({self._key(c): c for c in self.chunks}, is_done, run)
        if has_computed:
            self._check_repeatable(is_final=True)

    def content(self, chunk: range) -> bytes | memoryview:
        """Return the serialized results for a range of samples, and compute them if necessary."""
        if (content := self._stored(chunk)) is None:
            self._store(chunk, content := self._compute_chunk(chunk, lambda _: None))
        return content

    def identity(self) -> str:
        """Return a string that changes whenever the samples' results would, for a cache key."""
        if self._folder is not None:
            return self._folder
        self.compute()  # Without a cache_key, the user's code is identified only by its output.
        content = hashlib.sha256()
        for chunk in self.chunks:
            content.update(self.content(chunk))
        return content.hexdigest()

    def free_memory(self) -> None:
        """Free the computed results that are not cached on disk. They are recomputed on demand."""
        self._uncached.clear()
        for key in map(self._key, self.chunks if self._folder else ()):
            if not self._cache.path(key).exists():  # An unwritable cache keeps entries in memory.
                self._cache.remove(key)

    def _store_in_cache(self, kind: str, settings: object, functions: list[Any] | None) -> None:
        """Cache the results on disk, in a folder named after a hash of everything they depend on.

        Args:
            kind: The name of the cache's top-level folder, without its version.
            settings: The inputs of the results other than the dataset and the user's code.
            functions: The user's functions other than those in the dataset's fields, or None if no
                user code takes part at all.
        """
        inputs = [settings, *_table_identity(self.table)]
        if functions is None:
            self._folder = f"{kind}-v{VERSION}/{digest(inputs)}"
            return
        functions = functions + callables_in(self.table.schema.fields)
        before = code_digests(functions)
        self._checked_outputs = outputs = self._spot_check()
        after = code_digests(functions)
        # A value that the functions change themselves, such as a count of calls, is not an input.
        inputs += [content for route, content in before.items() if after.get(route) == content]
        self._folder = self._folder_for_outputs(f"{kind}-v{VERSION}/{digest(inputs)}", outputs)

    def _folder_for_outputs(self, parent: str, outputs: bytes) -> str:
        """Return the cache folder of an earlier run that gave the same `outputs` on a few samples.

        If there is none, a new folder is created. A job thus never replaces results that another
        job is using.
        """
        cache, own = self._cache, f"{parent}/{hashlib.sha256(outputs).hexdigest()[:16]}.outputs"

        def find() -> str | None:
            for key in cache.keys_in(parent):
                if (stored := cache.get(key)) is not None and self._agree(bytes(stored), outputs):
                    return key
            return None

        # Ranks take turns, so that outputs which differ only by rounding lead to one folder.
        task = {f"{parent}/outputs": own}
        cache.share_work(task, lambda _: find() is not None, lambda key: cache.put(key, outputs))
        return (find() or own).removesuffix(".outputs")

    def _key(self, chunk: range) -> str:
        return f"{self._folder}/{chunk.start}-{chunk.stop}.chunk"

    def _stored(self, chunk: range) -> bytes | memoryview | None:
        if self._folder is None:
            return self._uncached.get(chunk)
        return self._cache.get(self._key(chunk))

    def _store(self, chunk: range, content: bytes) -> None:
        if self._folder is None:
            self._uncached[chunk] = content
        else:
            self._cache.put(self._key(chunk), content)

    def _remove_cached_chunks(self) -> None:
        for key in self._cache.keys_in(str(self._folder)):
            if key.endswith(".chunk"):
                self._cache.remove(key)

    def _compute_chunk(self, chunk: range, advance: Callable[[int], None]) -> bytes:
        """Compute the results for a range of samples, and report progress by calling `advance`."""

        def logged(results: Iterable[BatchResult]) -> Iterator[BatchResult]:
            for result in results:
                self._log.add(result.replaced)
                yield result
                advance(len(result.plan.indices))

        # Random draws depend only on a sample's position, so any process computes the same chunk.
        size = _batch_size(self.table)
        plans = sequential_plans(self.table.selection.size, size)
        plans = plans.over(range(chunk.start // size, math.ceil(chunk.stop / size)))
        with contextlib.closing(self._batches([plans])) as results:
            return self._evaluate(logged(results))

    def _batches(self, passes: Iterable[Plans]) -> Generator[BatchResult, None, None]:
        for plans in passes:
            stream = stream_batches(self.table, plans, self._finish, threads=self._threads)
            with contextlib.closing(stream):
                yield from stream

    def _spot_check(self) -> bytes:
        """Compute the results for a few hundred fixed samples, to compare them between runs."""
        if not self.chunks:
            return b""
        with contextlib.closing(self._batches(_spot_check_plans(self.table))) as results:
            return self._evaluate(results)

    def _check_repeatable(self, *, is_final: bool) -> None:
        """Raise if the user's function gives different results on a second run over a few samples.

        The results of a random or stateful function cannot be cached, because a later job could not
        check that they are still valid.
        """
        if (expected := self._checked_outputs) is None:
            return
        if self._agree(expected, outputs := self._spot_check()):
            return
        if is_final:
            # The function was repeatable before the pass. So one difference in hundreds of samples
            # is assumed to be a score that rounding has moved across a threshold.
            has_many = self.table.selection.size >= _CHECKED_RUNS * _CHECKED_RUN_LENGTH
            if has_many and self._differ_in_one_value(expected, outputs):
                return
            self._remove_cached_chunks()
        raise ValueError(
            "the result cannot be cached under cache_key=, because your function gave different "
            "results when it was run twice on the same samples. Make it depend only on the sample, "
            "and take any random numbers from a pyshard.Seed() field. Or leave out cache_key=, so "
            "that it runs once for each sample, and save the result yourself. If the function "
            "keeps state, such as a set of the samples seen, reset that state before you try "
            "again, because this check has already run the function"
        )


def cheap_indices(table: Table) -> Ints | None:
    """Return the indices of samples that are cheap to load for a quick check, or None if all are.

    If remote shards must be downloaded whole, these are the indices in the shard that has the most
    of the dataset's samples, so that the check downloads only one shard.
    """
    indexes = (index for binding in table.bindings for index in binding.indexes())
    if not any(
        not path and index.storage.is_packed(name)
        for index in indexes
        if index.is_remote
        for name, path in zip(index.names, index.opened.paths, strict=True)
    ):
        return None
    bounds = table.shard_bounds()
    shard = int(np.argmax(table.selection.count_between(bounds)))
    return table.selection.indices_within(bounds[[shard]], bounds[[shard + 1]])


def _spot_check_plans(table: Table) -> list[Plans]:
    size, indices = table.selection.size, cheap_indices(table)
    count = size if indices is None else len(indices)
    stride = max(math.ceil(count / _CHECKED_RUN_LENGTH) // _CHECKED_RUNS, 1)
    if indices is None:
        plans = sequential_plans(size, _CHECKED_RUN_LENGTH)
        return [plans.over(plans.steps[::stride])]
    # Each batch has one sample, because the next sample of the view may be in another shard.
    plans = sequential_plans(size, 1)
    indices = indices[np.arange(count) // _CHECKED_RUN_LENGTH % stride == 0]
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return [plans.over(range(run[0], run[-1] + 1)) for run in runs]


def _batch_size(table: Table) -> int:
    """Choose the batch size for loading every sample: a power of two that fits in memory."""
    work = [reader.work for reader in table.readers()]
    limit = _MAX_IMAGE_BATCH_SIZE if any(each.gives_pixels for each in work) else _MAX_BATCH_SIZE
    fitting = int(_BATCH_BYTES / max(table.bytes_per_sample, 1))
    size = min(1 << max(fitting.bit_length() - 1, 0), limit)
    # A probe gives no pixels, and rarely keeps its member's bytes.
    only_probes = all(each.operation and not each.gives_pixels for each in work)
    return min(4 * size, _CHUNK_UNIT) if only_probes else size


def _table_identity(table: Table) -> Iterator[object]:
    """Yield the parts of a cache key that describe a dataset: its shards, samples and fields."""
    yield from (table.selection.fingerprint, table.schema.is_dict)
    yield from ((name, settings_digest(field)) for name, field in table.schema.fields.items())
    counts = table.selection.count_between(table.shard_bounds()) if table.is_remote else ()
    in_view = set(itertools.compress(table.shard_names(), counts))
    for binding in table.bindings:
        yield binding.replaces_bad
        # A Pillow plugin can turn members of the shards into images.
        yield sorted(binding.index.native.field_counts().keys() & set(image_extensions()))
        yield from _shard_versions(binding.index, in_view)
        for name, match in binding.matches.items():
            yield name, match.identity, match.source.values_identity
            if (shards := match.source.shards) is not None:
                yield from _shard_versions(shards, set(shards.names))


def _shard_versions(index: ShardIndex, in_view: set[str]) -> Iterator[object]:
    """Yield values that change when a shard is rewritten, for use in a cache key.

    A remote shard's server is asked for its version only if the shard is in `in_view`.
    """
    yield from zip(index.names, index.native.seek_keys(False), strict=True)
    # A published index stores no modification times, so they are read from the shards themselves.
    yield from map_paths(version_of, list(filter(None, index.opened.paths)))
    if index.is_remote:
        shards = map(index.remote, range(len(index.names)))
        published = [s.name for s in shards if is_url(s.name) and not s.version]
        yield from index.storage.info(name for name in published if name in in_view)
