"""WebDataset: the arguments, and which samples each rank and worker takes."""

import copy
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from pyshard import _core
from pyshard._base import checks
from pyshard._base.errors import MissingShardsError, ShardError
from pyshard._base.launch import Ranks
from pyshard._base.released import public
from pyshard._datasets.dataset import ShardDataset, table_of
from pyshard._loading.iterable import SampleSource
from pyshard._order import callers
from pyshard._order.blocks import Blocks
from pyshard._order.job_store import JobStore
from pyshard._order.order import Order
from pyshard._order.plans import Plans
from pyshard._order.shared_position import SharedPosition
from pyshard._storage.cache import Cache, PathLike
from pyshard._storage.naming.patterns import Shards, parse_patterns
from pyshard._storage.naming.resolver import resolve
from pyshard._storage.storage import Storage
from pyshard.compat import _handlers, _refusals
from pyshard.compat._fluent import Fluent
from pyshard.compat._grouping import Batched
from pyshard.compat._handlers import Handler, reraise_exception
from pyshard.compat._samples import Samples, without_incomplete
from pyshard.compat._splitters import single_node_only, split_by_worker, splits_ranks
from pyshard.compat._stages import Stage

_DEALT_TOGETHER = 16  # Where the batch size is unknown.
_ENDLESS = 2**40


class _Position(SharedPosition):
    single_rank_options = "nodesplitter=None"

    def peek_limit(self) -> int:
        return 0  # A WebDataset has no set_epoch, and a WebLoader may cut every pass short.

    def comparison_store(self) -> JobStore | None:
        # Ranks need not agree about a stream whose end is not the end of the data.
        return None if self.order.samples_per_epoch else super().comparison_store()


@public
class WebDataset(Fluent, IterableDataset[Any]):
    """This rank's samples as dicts of bytes, with "__key__" and "__url__".

    Each pass is the next epoch, and all ranks take the same number of steps in it.

    Args:
        urls: Whatever `pyshard.ShardDataset` takes.
        handler: If it continues, the whole samples of a damaged shard are kept.
        resampled: An endless chain of shuffled epochs. So is ``mode="resampled"``.
        shardshuffle: Any true value shuffles all samples, as `shuffle` does.
        cache_dir: Where the index is kept.
        nodesplitter: With None, each rank sees every sample.
        empty_check: Raise if the shards hold no samples.
        seed: The same on all ranks. By default $WDS_SEED, or 0.

    `repeat`, `cache_size`, `url_to_name`, `detshuffle` and `verbose` have no effect.
    """

    def __init__(
        self,
        urls: Shards,
        handler: Handler = reraise_exception,
        mode: str | None = None,
        resampled: bool = False,
        repeat: bool = False,
        shardshuffle: int | None = None,
        cache_size: int = -1,
        cache_dir: PathLike | None = None,
        url_to_name: object = None,
        detshuffle: bool = False,
        nodesplitter: object = single_node_only,
        workersplitter: object = split_by_worker,
        select_files: None = None,
        rename_files: None = None,
        empty_check: bool = True,
        verbose: bool = False,
        seed: int | None = None,
    ) -> None:
        if select_files is not None or rename_files is not None:
            raise ValueError(
                "select_files and rename_files are not offered: to_tuple() and "
                "rename(keep=False) read only the members that they name, as do the fields of "
                "a pyshard.ShardDataset"
            )
        if isinstance(urls, Mapping) or str(urls).endswith((".yaml", ".yml")):
            raise ValueError(f"a specification of several datasets is not read; {_refusals.MIX}")
        mode = checks.choice("mode", mode, (None, "resampled"))
        self._endless = bool(resampled or mode)
        self._splits_ranks = splits_ranks(nodesplitter, workersplitter, self._endless)
        self._shuffles = bool(self._endless or shardshuffle)
        self._seed = _seed(int(os.environ.get("WDS_SEED", 0)) if seed is None else seed)
        self._handler = _handlers.check(handler)
        self._dataset = _open(urls, handler, cache_dir)
        if empty_check and len(self._dataset) == 0:
            raise ValueError("the shards hold no samples; to allow that, pass empty_check=False")
        self._stages: tuple[Stage, ...] = ()
        self._batching: Batched | None = None
        self._batch_stages: tuple[Stage, ...] = ()
        self._loader_batch_size: int | None = None
        self._ranks = Ranks()
        self._position = _Position(Order.of(self._dataset))

    def __enter__(self) -> "WebDataset":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Nothing needs closing: threads and files go with the iterator."""

    def shuffle(
        self,
        size: int,
        *,
        initial: int | None = None,
        rng: object = None,
        seed: int | None = None,
        handler: Handler | None = None,
    ) -> "WebDataset":
        """Shuffle all samples, if `size` is at least 1. Of the rest, only `seed` has an effect."""
        if size < 1:
            return self
        result = self._copy()
        result._shuffles = True
        result._seed = self._seed if seed is None else _seed(seed)
        return result

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        samples = Samples(self._dataset, self._stages, self._handler)

        def set_order() -> None:
            self._position.order = self._order(worker.num_workers if worker else 1)

        def open_source(plans: Plans) -> SampleSource:
            callers.refuse_second_split(
                self._position.order.world_size, "WebDataset", ", or pass nodesplitter=None"
            )
            return samples.source(plans)

        reads = self._position.iterate(open_source)
        reads.on_start = set_order  # WebLoaders share the position, but each has its own order.
        return self._items(samples.staged(reads))

    def _items(self, items: Iterator[Any]) -> Iterator[Any]:
        if self._batching is not None:
            items = self._batching.over(items)
        for stage in self._batch_stages:
            items = stage.over(items)
        yield from items

    def _order(self, workers: int) -> Order:
        rank, world_size = self._ranks.resolve()
        seed = self._seed
        if not self._splits_ranks:
            seed, rank, world_size = _core.draw_seed(seed, 0, rank), 0, 1
        batching, items, size = self._batching, self._epoch_items, len(self._dataset)

        together = batching.size if batching else self._loader_batch_size
        if together is None:  # A divisor, so that each worker gets exactly `items`.
            together = max(n for n in range(1, _DEALT_TOGETHER + 1) if (items or n) % n == 0)
        samples = None
        if size and items:
            samples = items * (batching.size if batching else 1) * workers * world_size
        elif size and self._endless:
            samples = _ENDLESS // size * size  # Each pass starts a permutation of its own.

        shuffle = Blocks() if self._shuffles and table_of(self._dataset).is_remote else None
        drop_last = batching is not None and not batching.partial
        return Order.of(
            self._dataset,
            batch_size=together,
            shuffle=shuffle or self._shuffles,
            seed=seed,
            drop_last=drop_last,
            samples_per_epoch=samples,
            ranks=self._ranks if self._splits_ranks else Ranks(rank, world_size),
            repeats_first_epoch=not self._shuffles,
        )

    def _true_length(self) -> int | None:
        if self._endless and self._epoch_items is None:
            return None
        length = self._order(1).length()
        return length.steps if self._batching else length.items

    def _copy(self) -> "WebDataset":
        result = copy.copy(self)
        result._position = _Position(Order.of(self._dataset))  # Its passes are counted apart.
        return result

    def _then(self, stage: Stage | Batched) -> "WebDataset":
        result = self._copy()
        if isinstance(stage, Batched):
            if self._batching is not None:
                raise ValueError("the dataset is batched already; batch it again on a WebLoader")
            result._batching = stage
        elif self._batching is not None:
            result._batch_stages += (stage,)
        else:
            result._dataset = without_incomplete(self._dataset, self._stages, stage)
            result._stages += (stage,)
        return result


def _seed(value: int) -> int:
    return checks.integer("seed", value, 0, 2**64 - 1)


def _open(urls: Shards, handler: Handler, cache_dir: PathLike | None) -> ShardDataset:
    """The handler hears once of missing shards, and once of damaged ones."""
    names = [re.sub(r"\$\{(\w+)\}", _variable, name) for name in parse_patterns("urls", urls)]
    options: dict[str, Any] = {"on_missing": "drop", "cache_dir": cache_dir}
    while True:
        try:
            return ShardDataset(names, **options)
        except MissingShardsError as error:
            storage = Storage(None, Cache(cache_dir))
            found = [s.path for s in resolve(names, storage) if s.path not in error.missing]
            if not found:
                raise
            _handlers.consult(handler, error)
            names = list(map(storage.url_of, found))
        except ShardError as error:
            if isinstance(error, FileNotFoundError) or "on_bad_shard" in options:
                raise
            _handlers.consult(handler, error)
            options["on_bad_shard"] = "salvage"


def _variable(found: re.Match[str]) -> str:
    """Without it, a command's shell may know the name."""
    if (value := os.environ.get(f"WDS_{found[1]}")) is None and "pipe:" not in found.string:
        raise ValueError(f"the shards' name holds {found[0]}, so set $WDS_{found[1]}")
    return found[0] if value is None else value
