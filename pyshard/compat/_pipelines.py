"""webdataset's pipeline classes, which swap in pyshard's faster stages on each iteration."""

import functools
import inspect
import itertools
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.context import get_spawning_popen
from typing import Any, TypeVar, cast

import webdataset
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info
from webdataset import filters, reraise_exception, shardlists, single_node_only, split_by_worker
from webdataset.compat import FluidInterface

from pyshard._base import checks
from pyshard._base.errors import ShardError
from pyshard._base.image_formats import PluginCarrier
from pyshard._base.launch import group_rank
from pyshard._base.released import public
from pyshard._order import callers, job_store
from pyshard._storage.cache import PathLike
from pyshard.compat import tariterators
from pyshard.compat._agreement import SplitCheck
from pyshard.compat._batching import Batching, Collation
from pyshard.compat._decoding import xdecode_step
from pyshard.compat._images import image_steps
from pyshard.compat._reader import Reader, reader_of
from pyshard.compat._shares import Batches, Consumer
from pyshard.compat._source import Source
from pyshard.compat._stages import Count, ShardShuffle, Stage, Step, count_after, members_used
from pyshard.compat.tariterators import Handler

_ITERATION_METHODS = "__iter__", "iterator", "iterator1", "invoke"
# The parameters of the installed version's WebDataset, whose order differs between versions.
_PARAMETERS = list(inspect.signature(webdataset.WebDataset.__init__).parameters)[1:]

F = TypeVar("F", bound=Callable[..., None])


class _UnknownLengthError(TypeError):
    """The number of items that a pipeline yields is not known in advance. The message says why."""


@public
class DataPipeline(webdataset.DataPipeline):  # type: ignore[misc]
    """A sequence of stages, as in webdataset. Its `repr` shows which run natively (in C++)."""

    _site: object = None  # Identifies this pipeline, and those composed from it, on all ranks.
    _loader_batches: Batches | None = None
    _parent_ranks: tuple[int, int] | None = None
    _parent_store: job_store.JobStore | None = None

    def __init__(self, *args: Any, **kw: Any) -> None:
        super().__init__(*args, **kw)
        self._site = _new_site()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has neither its parent's process group nor its parent's call stack.
        return {
            **vars(self),
            "_plugins": PluginCarrier(),
            "_loader_batches": self._batches_of(callers.data_loader()),
            "_parent_ranks": group_rank() or self._parent_ranks,
            "_parent_store": job_store.job_store() if get_spawning_popen() else None,
        }

    def __iter__(self) -> Any:
        if (loader := callers.data_loader()) is not None or get_worker_info() is None:
            self._loader_batches = self._batches_of(loader)
        return super().__iter__()

    def __repr__(self) -> str:
        steps = self._steps() if hasattr(self, "pipeline") else []  # close() deletes the stages.
        lines = "".join(f"\n    {step.name}: {step.note}" for step in steps)
        return f"{type(self).__name__}({lines}\n)"

    def iterator1(self) -> Any:
        """Return an iterator that goes through the pipeline's data once, without repeating."""
        first, *others = self._steps()
        items = self.invoke(first.run)
        for step in others:
            items = self.invoke(step.run, items)
        return items

    def iterator(self) -> Iterator[Any]:
        """Yield the pipeline's items, going through the data once for each repetition.

        An empty repetition ends the iteration, whichever version of webdataset is installed.
        """
        for _ in range(self.repetitions):
            items = iter(self.iterator1())
            if not (first := list(itertools.islice(items, 1))):
                return
            yield first.pop()
            yield from items

    def with_length(self, n: int | None = None, silent: bool = False) -> Any:
        """Give the pipeline a `len` of `n`, or by default of the items in this rank's epoch.

        The default assumes that no `map` returns None, and that no error handler drops a sample.
        """
        if n is None:
            self._count(is_exact=False, may_download=True)  # Raises if the length is unknown.
        self.size = n
        if getattr(type(self), "__len__", None) is not DataPipeline._length:
            base: Any = type(self)
            self.__class__ = _with_len(base)
        return self

    def _length(self) -> int:
        if (size := vars(self).get("size")) is not None:
            return size  # type: ignore[no-any-return]
        is_requested = "size" in vars(self)
        return self._count(is_exact=not is_requested, may_download=is_requested).items

    def _batches_of(self, loader: "DataLoader[Any] | None") -> Batches | None:
        """Return how a DataLoader batches this pipeline's items, or None if it does not."""
        if loader is None or loader.dataset is not self or loader.batch_size is None:
            return None
        return Batches(loader.batch_size, not loader.drop_last)

    def _nested(self) -> list[Any]:
        """Return this pipeline, then the pipeline that is its first stage, and so on inwards.

        The list stops before a pipeline that repeats, or that overrides how it is iterated.
        """
        found = [self]
        while found[-1].pipeline and _is_plain_pipeline(first := found[-1].pipeline[0]):
            if first.repetitions != 1:
                break
            found.append(first)
        return found

    def _stages(self) -> list[Stage]:
        """Return this pipeline's stages, with a nested pipeline at the start replaced by its own.

        A nested pipeline that repeats, or that overrides how it is iterated, stays a single stage.
        """
        *outer, innermost = self._nested()
        later = (stage for each in reversed(outer) for stage in each.pipeline[1:])
        return list(map(Stage.of, [*innermost.pipeline, *later]))

    def _source(self, stages: Sequence[Stage], **worker: Any) -> Source | None:
        consumer = Consumer.current(self._parent_ranks)._replace(**worker)
        return Source.of(stages, consumer, is_repeated=self.repetitions == sys.maxsize)

    def _split_check(self) -> SplitCheck | None:
        """Return a check that all ranks split the samples alike, or None if not distributed."""
        store = None
        if get_worker_info() is not None:
            store = self._parent_store or job_store.connected_store()
        elif (group_rank() or (0, 1))[1] > 1:
            store = job_store.job_store()
        sites = [each._site for each in self._nested() if getattr(each, "_site", None)]
        return SplitCheck(store, sites[-1]) if store and sites else None

    def _steps(self) -> list[Step]:
        stages, steps = self._stages(), []
        if source := self._source(stages, loader_batches=self._loader_batches):
            steps.append(source.step(self._split_check()))
            stages = source.later
        batchings = [Batching.of(stage) for stage in stages]
        position = 0
        while position < len(stages):
            batching = next(filter(None, batchings[position:]), None)
            steps += (new := _steps_from(stages[position:], batching))
            position += len(new)
        return steps

    def _count(self, *, is_exact: bool, may_download: bool = False, **worker: Any) -> Count:
        """Count the items that this rank, or one of its DataLoader workers, yields in an epoch."""
        limit = self.nsamples if self.repetitions != 1 and self.nsamples > 0 else None
        if self.repetitions != sys.maxsize:
            once = self._count_once(is_exact, may_download, worker)
            items = once.items * self.repetitions
            if limit is not None and limit < items:
                return Count(limit)
            return Count(items, once.inside and once.inside * self.repetitions)
        if limit is None:
            raise _UnknownLengthError("the pipeline is endless. End it with with_epoch(n)")
        try:  # A worker that has no samples ends at once.
            return Count(limit if self._count_once(is_exact, False, worker).items else 0)
        except (_UnknownLengthError, ShardError):
            if is_exact and not _resamples(self):
                raise
            return Count(limit)

    def _count_once(self, is_exact: bool, may_download: bool, worker: dict[str, Any]) -> Count:
        """Count the items that the pipeline yields when it goes through its data once."""
        first, *later = stages = self._stages()
        options: dict[str, Any] = {"is_exact": is_exact, "may_download": may_download}
        if isinstance(first.original, DataLoader):
            count = _count_batches(first.original, options)
        elif source := self._source(stages, **worker):
            later = source.later
            if is_exact:
                _count_through(later, Count(0), is_exact)  # This may raise, and so save a scan.
            if (size := source.count(**options)) is None:
                raise _UnknownLengthError(
                    "the pipeline resamples its shards, or streams them without an index. Pass a "
                    "number to with_length(n)"
                )
            if size == 0:
                return Count(0, 0)
            count = Count(size)
        elif isinstance(first.original, DataPipeline) and _is_plain_pipeline(first.original):
            count = first.original._count(**{**worker, **options, "loader_batches": None})
        else:
            raise _UnknownLengthError(_may_drop(first, can_be_assumed=False))
        return _count_through(later, count, is_exact)


def _new_site() -> object:
    """Return an identifier for a new pipeline, and let its workers reach the other ranks."""
    job_store.connect_before_forks()
    return callers.new_call_site()


def _resamples(stage: Any) -> bool:
    """Return True for an endless list of shards, or a pipeline or loader that starts with one."""
    if isinstance(stage, DataLoader):
        return _resamples(stage.dataset)
    if _is_plain_pipeline(stage):
        return _resamples(stage.pipeline[0])
    return type(stage) is shardlists.ResampledShards and stage.nshards == sys.maxsize


def _count_through(stages: Sequence[Stage], count: Count, is_exact: bool) -> Count:
    """Return how many items the stages make of `count` items, or raise if that is unknown."""
    if isinstance(found := count_after(stages, count, is_exact=is_exact), Stage):
        can_be_assumed = isinstance(count_after(stages, count, is_exact=False), Count)
        raise _UnknownLengthError(_may_drop(found, can_be_assumed))
    return found


def _may_drop(stage: Stage, can_be_assumed: bool) -> str:
    fix = "with_length() to assume that it does not" if can_be_assumed else "with_length(n)"
    return f"the length is unknown: the stage {stage.name} may drop or add items; call {fix}"


def _is_plain_pipeline(stage: Any) -> bool:
    """Return True for a webdataset or pyshard `DataPipeline` with no custom iteration methods."""
    return isinstance(stage, webdataset.DataPipeline) and all(
        getattr(type(stage), name)
        in (getattr(DataPipeline, name), getattr(webdataset.DataPipeline, name))
        for name in _ITERATION_METHODS
    )


def _steps_from(stages: Sequence[Stage], batching: Batching | None) -> list[Step]:
    """Return what runs in place of `stages[0]`, and of any later stages replaced along with it."""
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


def _count_batches(loader: "DataLoader[Any]", options: dict[str, Any]) -> Count:
    """Count what a DataLoader yields. Each of its workers forms its own batches."""
    dataset, workers = loader.dataset, max(loader.num_workers, 1)
    if not isinstance(dataset, IterableDataset):
        return Count(len(loader))
    if not (isinstance(dataset, DataPipeline) and _is_plain_pipeline(dataset)):
        raise _UnknownLengthError(
            "the length of this loader's dataset is unknown; call with_length(n)"
        )
    options = {**options, "workers": workers, "loader_batches": dataset._batches_of(loader)}
    counts = [dataset._count(**options, worker=n) for n in range(workers)]
    if loader.batch_size is not None:
        counts = [count.batched(loader.batch_size, not loader.drop_last) for count in counts]
    inside = [count.inside for count in counts if count.inside is not None]
    has_own_collation = not isinstance(loader.collate_fn, Collation) and loader.batch_size
    is_inside_known = len(inside) == workers and not (options["is_exact"] and has_own_collation)
    return Count(sum(count.items for count in counts), sum(inside) if is_inside_known else None)


@functools.cache
def _with_len(base: Any) -> type[DataPipeline]:
    """Return a subclass of the pipeline class `base` that has `__len__`.

    `base` itself has none, because frameworks assume that any dataset with `__len__` has a known
    size.
    """

    def reduce(self: DataPipeline, protocol: int) -> tuple[Any, ...]:
        return _new_with_len, (base,), self.__getstate__()

    return type(base.__name__, (base,), {"__len__": base._length, "__reduce_ex__": reduce})


def _new_with_len(base: Any) -> DataPipeline:
    return object.__new__(_with_len(base))


class _Fluent(FluidInterface):  # type: ignore[misc]
    """The chainable pipeline methods that some versions of webdataset lack or get wrong."""

    def to_tuple(self, *args: Any, **kw: Any) -> Any:
        return self.compose(filters.to_tuple(*args, **kw))

    def listed(self, batchsize: int, partial: bool = True) -> Any:
        return self.compose(filters.batched(batchsize, collation_fn=None, partial=partial))


def _with_installed_order(init: F) -> F:
    """Make a constructor take positional arguments in the order of the installed WebDataset."""

    @functools.wraps(init)
    def by_keyword(self: Any, *args: Any, **kw: Any) -> None:
        if len(args) > len(_PARAMETERS):
            raise TypeError(f"WebDataset takes at most {len(_PARAMETERS)} positional arguments")
        init(self, **dict(zip(_PARAMETERS, args, strict=False)), **kw)

    return cast(F, by_keyword)


@public
class WebDataset(DataPipeline, _Fluent, webdataset.WebDataset):  # type: ignore[misc]
    """A pipeline that starts with the samples of some shards. It takes webdataset's arguments.

    `urls` may also be anything that `pyshard.ShardDataset` takes, such as a folder or a manifest.
    The default `nodesplitter` splits the samples among the ranks, whereas webdataset's default
    raises an error if there are several ranks.
    """

    @_with_installed_order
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
        url_to_name: Callable[[str], str] | None = None,
        detshuffle: bool = False,
        nodesplitter: Any = single_node_only,
        workersplitter: Any = split_by_worker,
        select_files: Any = None,
        rename_files: Any = None,
        empty_check: bool = "empty_check" in _PARAMETERS,
        verbose: bool = False,
        seed: int | None = None,
    ) -> None:
        # webdataset's own constructor builds other stages in each version.
        webdataset.DataPipeline.__init__(self)
        self._site = _new_site()
        cache_dir = os.environ.get("WDS_CACHE", cache_dir)
        reader = Reader(
            handler,
            select_files,
            rename_files,
            cache_dir and os.path.expanduser(cache_dir),
            int(os.environ.get("WDS_CACHE_SIZE", cache_size)),
            url_to_name,
            adds_local_path=True,
            checks_empty=empty_check,
        )
        is_resampled = resampled or checks.choice("mode", mode or None, (None, "resampled"))
        if isinstance(urls, IterableDataset) and "workersplitter" in _PARAMETERS:
            # These versions of webdataset list the names once, and split them like any other list.
            names = iter(urls)
            urls = [first, *names] if isinstance(first := next(names, None), str) else urls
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
    """Gives any iterable dataset the chainable methods of a `WebDataset`, such as `map`."""


@public
class WebLoader(DataPipeline, _Fluent, webdataset.WebLoader):  # type: ignore[misc]
    """A DataLoader with chainable methods such as `map`, which run in the main process.

    `len` gives the number of items if that is known exactly, and otherwise raises TypeError.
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
