"""webdataset's pipeline classes, which replace the stages that they recognise in each pass."""

import functools
import itertools
import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import webdataset
from torch.utils.data import DataLoader, IterableDataset, default_collate
from webdataset import filters, reraise_exception, shardlists, single_node_only, split_by_worker
from webdataset.compat import FluidInterface

from pyshard._base import checks
from pyshard._base.errors import ShardError
from pyshard._base.launch import group_rank
from pyshard._base.released import public
from pyshard._storage.cache import PathLike
from pyshard.compat import tariterators
from pyshard.compat._batching import Batching, Collation
from pyshard.compat._decoding import xdecode_step
from pyshard.compat._images import image_steps
from pyshard.compat._reader import Reader, reader_of
from pyshard.compat._shares import Consumer
from pyshard.compat._source import Source
from pyshard.compat._stages import Count, ShardShuffle, Stage, Step, count_after, members_used
from pyshard.compat.tariterators import Handler

_ITERATION_METHODS = "__iter__", "iterator", "iterator1", "invoke"


class _UnknownLengthError(TypeError):
    """The number of items in a pass cannot be known in advance. The message says why."""


@public
class DataPipeline(webdataset.DataPipeline):  # type: ignore[misc]
    """A sequence of stages, as in webdataset. Its `repr` shows which of them run natively."""

    _parent_ranks: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group, so it learns the ranks from its parent.
        return {**vars(self), "_parent_ranks": group_rank() or self._parent_ranks}

    def __repr__(self) -> str:
        steps = self._steps() if hasattr(self, "pipeline") else []  # close() deletes the stages.
        lines = "".join(f"\n    {step.name}: {step.note}" for step in steps)
        return f"{type(self).__name__}({lines}\n)"

    def iterator1(self) -> Any:
        """Return an iterator over one pass."""
        first, *others = self._steps()
        items = self.invoke(first.run)
        for step in others:
            items = self.invoke(step.run, items)
        return items

    def iterator(self) -> Iterator[Any]:
        """Yield the items of all repetitions. A pass without items ends them, in any version."""
        for _ in range(self.repetitions):
            items = iter(self.iterator1())
            if not (first := list(itertools.islice(items, 1))):
                return
            yield first.pop()
            yield from items

    def with_length(self, n: int | None = None, silent: bool = False) -> Any:
        """Give the pipeline a `len`. Without `n`, it is the number of this rank's items in a pass.

        That number assumes that no `map` returns None, and that no handler drops a sample.
        """
        if n is None:
            self._count(is_exact=False)  # Raises if the length is unknown.
        self.size = n
        if not hasattr(type(self), "__len__"):
            base: Any = type(self)
            self.__class__ = _with_len(base)
        return self

    def _length(self) -> int:
        if (size := vars(self).get("size")) is not None:
            return size  # type: ignore[no-any-return]
        return self._count(is_exact="size" not in vars(self)).items

    def _stages(self) -> list[Stage]:
        """Return the stages. If the first is a plain pipeline, its stages take its place."""
        stages = list(self.pipeline)
        while stages and _is_plain_pipeline(stages[0]) and stages[0].repetitions == 1:
            stages[:1] = stages[0].pipeline
        return list(map(Stage.of, stages))

    def _source(self, stages: Sequence[Stage], **worker: int) -> Source | None:
        consumer = Consumer.current(self._parent_ranks)._replace(**worker)  # type: ignore[arg-type]
        return Source.of(stages, consumer, is_repeated=self.repetitions == sys.maxsize)

    def _steps(self) -> list[Step]:
        stages, steps = self._stages(), []
        if source := self._source(stages):
            steps.append(source.step())
            stages = source.later
        batchings = [Batching.of(stage) for stage in stages]
        position = 0
        while position < len(stages):
            batching = next(filter(None, batchings[position:]), None)
            steps += (new := _steps_from(stages[position:], batching))
            position += len(new)
        return steps

    def _count(self, *, is_exact: bool, **worker: int) -> Count:
        """Count the items that this rank, or one of its workers, yields in a pass."""
        limit = self.nsamples if self.repetitions != 1 and self.nsamples > 0 else None
        if self.repetitions == sys.maxsize:
            if limit is None:
                raise _UnknownLengthError("the pipeline is endless. End it with with_epoch(n)")
            return Count(limit)
        first, *later = stages = self._stages()
        if isinstance(first.original, DataLoader):
            count = _count_batches(first.original, is_exact)
        elif source := self._source(stages, **worker):
            size, later = source.count(may_download=not is_exact), source.later
            if size is None:
                raise _UnknownLengthError(
                    "the pipeline resamples its shards, or streams them without an index. Pass a "
                    "number to with_length(n), or end each pass with with_epoch(n)"
                )
            count = Count(size)
        elif isinstance(first.original, DataPipeline) and _is_plain_pipeline(first.original):
            count = first.original._count(is_exact=is_exact, **worker)
        else:
            raise _UnknownLengthError(_may_drop(first, is_exact=False))
        if isinstance(found := count_after(later, count, is_exact=is_exact), Stage):
            is_assumed = isinstance(count_after(later, count, is_exact=False), Count)
            raise _UnknownLengthError(_may_drop(found, is_assumed))
        items = found.items * self.repetitions
        if limit is not None and limit < items:
            return Count(limit)
        return Count(items, found.inside and found.inside * self.repetitions)


def _may_drop(stage: Stage, is_exact: bool) -> str:
    fix = "call with_length() to assume that it does not" if is_exact else "call with_length(n)"
    return f"the length is unknown, because the stage {stage.name} may drop or add items; {fix}"


def _is_plain_pipeline(stage: Any) -> bool:
    """Return True for a pipeline of either package that iterates in the usual way."""
    return isinstance(stage, webdataset.DataPipeline) and all(
        getattr(type(stage), name)
        in (getattr(DataPipeline, name), getattr(webdataset.DataPipeline, name))
        for name in _ITERATION_METHODS
    )


def _steps_from(stages: Sequence[Stage], batching: Batching | None) -> list[Step]:
    """Return the steps for the first stage, and for any others that are replaced with it."""
    stage = stages[0]
    if stage.kind == "decode":
        return image_steps(stages, batching)
    if stage.kind == "xdecode":
        return [xdecode_step(stage)]
    if batching is not None and batching.stage is stage:
        return [batching.step()]
    if stage.kind == "batched":
        return [stage.in_python("it has a collation_fn of its own")]
    streamed = "native, streamed, because pyshard does not recognise how the shards are chosen"
    if reader := reader_of(stage):
        run = functools.partial(reader, members=members_used(stages[1:]))
        return [Step(run, "tarfile_to_samples", streamed)]
    if stage.kind == "tar_file_expander":
        run = filters.FilterFunction(tariterators.tar_file_expander, **stage.kw)
        return [Step(run, stage.kind, streamed)]
    return [stage.in_python()]


def _count_batches(loader: "DataLoader[Any]", is_exact: bool) -> Count:
    """Count what a DataLoader yields. Each of its workers forms its own batches."""
    dataset, workers = loader.dataset, max(loader.num_workers, 1)
    if not isinstance(dataset, IterableDataset):
        return Count(len(loader))
    if not (isinstance(dataset, DataPipeline) and _is_plain_pipeline(dataset)):
        raise _UnknownLengthError(
            "the length of this loader's dataset is unknown; call with_length(n)"
        )
    counts = [dataset._count(is_exact=is_exact, worker=n, workers=workers) for n in range(workers)]
    if loader.batch_size is not None:
        counts = [count.batched(loader.batch_size, not loader.drop_last) for count in counts]
    inside = [count.inside for count in counts if count.inside is not None]
    has_own_collation = not isinstance(loader.collate_fn, Collation) and loader.batch_size
    is_inside_known = len(inside) == workers and not (is_exact and has_own_collation)
    return Count(sum(count.items for count in counts), sum(inside) if is_inside_known else None)


@functools.cache
def _with_len(base: Any) -> type[DataPipeline]:
    """Return a subclass that has `__len__`. Frameworks treat any dataset with one as sized."""

    def reduce(self: DataPipeline, protocol: int) -> tuple[Any, ...]:
        return _new_with_len, (base,), self.__getstate__()

    return type(base.__name__, (base,), {"__len__": base._length, "__reduce_ex__": reduce})


def _new_with_len(base: Any) -> DataPipeline:
    return object.__new__(_with_len(base))


class _Fluent(FluidInterface):  # type: ignore[misc]
    """The chained calls that some versions of webdataset lack or get wrong."""

    def to_tuple(self, *args: Any, **kw: Any) -> Any:
        return self.compose(filters.to_tuple(*args, **kw))

    def listed(self, batchsize: int, partial: bool = True) -> Any:
        return self.compose(filters.batched(batchsize, collation_fn=None, partial=partial))


@public
class WebDataset(DataPipeline, _Fluent, webdataset.WebDataset):  # type: ignore[misc]
    """A pipeline that starts with the samples of some shards. It takes webdataset's arguments.

    `urls` may also be anything that `pyshard.ShardDataset` takes, such as a folder or a manifest.
    The default `nodesplitter` splits the samples among the ranks, where webdataset's raises.
    """

    def __init__(
        self,
        urls: Any,
        handler: Handler = reraise_exception,
        mode: str | None = None,
        resampled: bool = False,
        repeat: bool = False,
        shardshuffle: int | None = None,
        cache_size: int = -1,
        cache_dir: PathLike | None = None,
        url_to_name: object = None,
        detshuffle: bool = False,
        nodesplitter: Any = single_node_only,
        workersplitter: Any = split_by_worker,
        select_files: Any = None,
        rename_files: Any = None,
        empty_check: bool = True,
        verbose: bool = False,
        seed: int | None = None,
    ) -> None:
        # webdataset's own constructor builds other stages in each version.
        webdataset.DataPipeline.__init__(self)
        cache_dir = os.environ.get("WDS_CACHE", cache_dir)
        reader = Reader(
            handler,
            select_files,
            rename_files,
            cache_dir and os.path.expanduser(cache_dir),
            int(os.environ.get("WDS_CACHE_SIZE", cache_size)),
            adds_local_path=True,
            checks_empty=empty_check,
        )
        is_resampled = resampled or checks.choice("mode", mode, (None, "resampled"))
        if isinstance(urls, Mapping) or (
            isinstance(urls, str) and urls.endswith((".yaml", ".yml"))
        ):
            self.append(shardlists.MultiShardSample(urls))
        elif isinstance(urls, IterableDataset):
            self.append(urls)
            nodesplitter = workersplitter = shardshuffle = None
        else:
            shard_list = shardlists.ResampledShards if is_resampled else shardlists.SimpleShardList
            self.append(shard_list(reader.expand(urls)))
        self.pipeline += filter(None, [nodesplitter, workersplitter])

        if seed is None and "WDS_SEED" in os.environ:
            seed = int(os.environ["WDS_SEED"])
        self.seed = random.randint(0, 1_000_000) if seed is None else seed
        if shardshuffle and not is_resampled:
            size = 100 if shardshuffle is True else shardshuffle
            if detshuffle:
                self.append(filters.detshuffle(size, seed=seed or 0))
            elif seed is None:
                self.append(ShardShuffle(size, self.seed, varies=nodesplitter in _NODE_SPLITTERS))
            else:
                self.append(filters.shuffle(size, seed=seed))
        self.append(reader)

    def __enter__(self) -> "WebDataset":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_NODE_SPLITTERS = single_node_only, shardlists.split_by_node


@public
class FluidWrapper(DataPipeline, _Fluent, webdataset.FluidWrapper):  # type: ignore[misc]
    """Gives any iterable dataset the chained calls of a `WebDataset`."""


@public
class WebLoader(DataPipeline, _Fluent, webdataset.WebLoader):  # type: ignore[misc]
    """A DataLoader with chained calls, which run in the consumer's process.

    It has a `len` if that is known exactly, and otherwise `len` raises TypeError.
    """

    def __init__(self, dataset: Any, *args: Any, **kw: Any) -> None:
        loader = DataLoader(dataset, *args, **kw)
        if loader.collate_fn is default_collate:
            loader.collate_fn = Collation(default_collate)
        webdataset.DataPipeline.__init__(self, loader)

    def __len__(self) -> int:
        try:
            return self._length()
        except ShardError as error:  # `list` and frameworks ask for the length without needing it.
            raise _UnknownLengthError(f"the length is unknown: {error}") from error

    def __bool__(self) -> bool:
        return True
