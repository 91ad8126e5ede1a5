"""The map-style `ShardDataset`, and the base class of all datasets that a `Loader` accepts."""

import copy
import operator
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset, get_worker_info

from pyshard import _core
from pyshard._base import checks
from pyshard._base.checks import Ints
from pyshard._base.errors import warn
from pyshard._base.launch import default_threads
from pyshard._base.released import public
from pyshard._base.torch_utils import plain_modes
from pyshard._computed.filter import Filter
from pyshard._computed.values import Values
from pyshard._datasets.copying import write_view
from pyshard._datasets.joining import report_defaults, with_schema
from pyshard._datasets.subset import choose
from pyshard._engine.batch import Batch, ReplacementLog
from pyshard._engine.memory import PooledMemory
from pyshard._fields.field import Field
from pyshard._fields.joined import key_field
from pyshard._fields.sample_info import Index, Key
from pyshard._fields.schema import Fields, Schema
from pyshard._fields.transform_guard import TransformGuard
from pyshard._fields.value import field_of
from pyshard._order import callers
from pyshard._order.order import Order
from pyshard._order.plans import plan_for_indices
from pyshard._storage.cache import Cache, PathLike
from pyshard._storage.naming.patterns import Shards
from pyshard._storage.storage import Storage
from pyshard._table.binding import Binding, open_shards
from pyshard._table.keys import Keys, check_matches, find_keys
from pyshard._table.selection import Whole, split_by_sample, split_by_shard
from pyshard._table.table import Table
from pyshard.transforms._step import Step
from pyshard.transforms._watch import settings_of

_NOT_GIVEN = Key()
# For each DataLoader with persistent workers, the transforms that its workers were started with.
_settings_in_workers: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()

LoadableT = TypeVar("LoadableT", bound="Loadable")


class RefusesTransform(TransformGuard):
    """A base class that refuses ``dataset.transform = ...``, which would have no effect."""

    _transform_advice = (
        "Give it to a field, as in pyshard.{field}(transform=...), and pass the fields to "
        "ShardDataset() or to dataset.with_fields()"
    )


class DatasetOrder(Order):
    """An `Order` that also knows the fingerprint, sample size and stored order of the dataset."""

    dataset: "Loadable"

    def fingerprint(self) -> str:
        return self.dataset._table.selection.fingerprint

    def bytes_per_sample(self) -> float:
        table = self.dataset._table  # An item of a packed dataset has several samples.
        return table.bytes_per_sample * (table.selection.size / max(len(self.dataset), 1))

    def is_in_stored_order(self) -> bool:
        return self.dataset._table.selection.ascending


class Loadable(RefusesTransform):
    """The base class of the datasets that a `Loader` accepts: plain, mixed, bucketed and so on.

    Code outside this package uses `table_of`, `with_table`, `num_threads_of` and `Order.of`.
    """

    _order_type: type[Order] = DatasetOrder
    _works_with_sampler = True
    # The error for a use that would bypass the order. It contains "{action}", such as "indexed".
    _bypass_error: str

    def __init__(self, table: Table, num_threads: int | None) -> None:
        self._table, self._num_threads = table, num_threads

    def __len__(self) -> int:
        return self._table.selection.size

    def __getitem__(self, index: Any) -> Any:
        raise TypeError(self._bypass_error.format(action="indexed"))


@public
class ShardDataset(Loadable, Dataset[Any]):
    """A dataset of the samples in WebDataset tar shards, with a length and random access.

    The shards are indexed once, and the index is cached. Each file in a tar is a member, and the
    members whose names share a key, such as "001.jpg" and "001.txt", form a sample. `subset`,
    `filter`, `split`, `with_fields`, ``a + b`` and ``sum(datasets)`` return views: new datasets
    that read the same shards and copy no data.

    Args:
        shards: A path, URL, folder, glob, brace pattern or ``a::b``; a list of these; a manifest
            written by ``pyshard index``; or a text or JSON file that lists shards.
        fields: What each sample contains. With a dict, samples are dicts, and with a tuple they are
            tuples. Each entry is a field object, or file extensions such as "jpg;png". With None,
            samples contain every member and "__key__".
        transform: A Python callable that is applied to each whole decoded sample. Image transforms
            belong in the image field, where they run in C++.
        on_missing: What to do with a sample that lacks a field. "drop" leaves it out.
        on_bad_shard: What to do with a damaged tar. "salvage" keeps its complete samples.
        on_error: What to do when decoding or a transform fails. "replace" substitutes the next
            sample that loads without an error.
        cache_dir: The folder in which the index is cached. The default is $PYSHARD_CACHE_DIR, or
            else the user's cache folder.
        num_threads: The number of threads for indexing and decoding. The default is this process's
            share of the CPUs.
        storage_options: Credentials, timeouts and caching for remote shards, and how far to read
            ahead. docs/reference/storage.md lists them.
        seek_tables: If True, JPEG seek tables are stored on disk, so that the first epoch gains
            from them too. By default they are only kept in memory. The tables take 3% of the
            images' size in the cache. Missing tables are built now, which reads those shards once.
            For a remote shard, they are downloaded from the index that ``pyshard index`` wrote,
            when the shard is first read.

    Example:
        dataset = pyshard.ShardDataset("demo/shards", {"caption": "txt", "label": "cls"})
        assert len(dataset) == 96
        assert dataset[1] == {"caption": "green discs", "label": 1}
    """

    def __init__(
        self,
        shards: Shards,
        fields: Fields | None = None,
        *,
        transform: Callable[[Any], Any] | None = None,
        on_missing: Literal["raise", "drop"] = "raise",
        on_bad_shard: Literal["raise", "salvage"] = "raise",
        on_error: Literal["raise", "replace"] = "raise",
        cache_dir: PathLike | None = None,
        num_threads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        seek_tables: bool = False,
    ) -> None:
        if isinstance(transform, (list, tuple, Step)):
            raise TypeError(
                "transform must be one callable that takes a whole sample; "
                "an image transform belongs in pyshard.Image(transform=...)"
            )
        checks.optional_callable("transform", transform)
        checks.choice("on_missing", on_missing, ("raise", "drop"))
        checks.choice("on_bad_shard", on_bad_shard, ("raise", "salvage"))
        checks.choice("on_error", on_error, ("raise", "replace"))
        checks.flag("seek_tables", seek_tables)
        self._num_threads = checks.thread_count(num_threads)
        schema = None if fields is None else Schema(fields)

        storage = Storage(storage_options, Cache(cache_dir))
        salvages = on_bad_shard == "salvage"
        index = open_shards(shards, storage, self._num_threads, salvages, seeks=False)
        schema = schema or Schema.of_members(index.native.field_counts())
        binding = Binding(
            index,
            schema,
            transform,
            on_missing == "drop",
            on_error == "replace",
            salvages,
            seek_tables,
        )
        table = Table([binding], Whole(index.size, index.fingerprint))
        self._table = with_schema(table, schema, self._num_threads).settle_missing()
        report_defaults(self._table, self._num_threads, count_all=False)
        sources = [match.source for match in self._table.bindings[0].matches.values()]
        storage.options.check_used(
            index.names + [name for source in sources for name in source.files]
        )
        self._reader = _Reader(self._num_threads)
        if seek_tables:
            index.get_seek_tables()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A DataLoader prefers __getitems__, which would bypass a subclass's own __getitem__.
        for base in cls.__mro__:
            if "__getitems__" in vars(base):
                break
            if "__getitem__" in vars(base):
                cls.__getitems__ = None  # type: ignore[assignment, method-assign]
                break

    def __len__(self) -> int:
        # This is the only call that torch's samplers make in the main process when a pass starts.
        caller = sys._getframe(1)
        if (
            caller.f_code.co_name == "__iter__"
            and caller.f_globals.get("__package__") == "torch.utils.data"
        ):
            check_persistent_workers()
        return self._table.selection.size

    def __getitem__(self, index: Any) -> Any:
        """Return the sample with an index or a key, or a collated batch for a list or a slice."""
        if isinstance(index, slice):
            index = range(len(self))[index]
        if (
            isinstance(index, (str, bytes))
            or not isinstance(index, Iterable)
            or getattr(index, "ndim", 1) == 0
        ):
            return self._read([index], Batch.samples)[0]
        if len(index := _as_sequence(index)) == 0:
            raise ValueError("a batch needs at least one index")
        return self._read(index, Batch.collated)

    def __getitems__(self, indices: Iterable[Any]) -> list[Any]:
        """Return a list of samples, which are decoded together into one batch buffer."""
        indices = _as_sequence(indices)
        samples: list[Any] = self._read(indices, Batch.samples) if len(indices) else []
        return samples

    def __add__(self, other: Dataset[Any]) -> Any:
        if not isinstance(other, ShardDataset):
            return super().__add__(other)
        mine, theirs = self._table.schema, other._table.schema
        if not mine.is_compatible(theirs):
            raise ValueError(
                f"datasets with the fields {mine!r} and {theirs!r} cannot be added; use "
                "with_fields() to give them the same field names and types, in the same order"
            )
        if type(self).__getitem__ is not type(other).__getitem__:
            return super().__add__(other)
        table = self._table.followed_by(other._table)
        check_matches(table)
        return with_table(self, table)

    def __radd__(self, other: int) -> "ShardDataset":
        """Return this dataset for ``0 + dataset``, which is the first step of ``sum(datasets)``."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __repr__(self) -> str:
        bindings = self._table.bindings
        shards = sum(len(binding.index.names) for binding in bindings)
        fields = " + ".join(dict.fromkeys(repr(binding.schema) for binding in bindings))
        return f"{type(self).__name__}({len(self)} samples, {shards} shards, fields={fields})"

    def keys(self) -> Sequence[str]:
        """Return each sample's key (its file name without the extension), as a lazy sequence."""
        return Keys(self._table)

    def shard_counts(self) -> dict[str, int]:
        """Return the number of this dataset's samples in each shard, keyed by absolute path."""
        counts = dict.fromkeys(names := self._table.shard_names(), 0)
        found = self._table.selection.count_between(self._table.shard_bounds())
        for name, count in zip(names, found.tolist(), strict=True):
            counts[name] += count
        return counts

    def subset(
        self,
        indices_or_keys: Iterable[Any],
        *,
        on: Field | str = _NOT_GIVEN,
        on_missing: Literal["raise", "drop"] = "raise",
    ) -> "ShardDataset":
        """Return a dataset of the given samples, in the given order. There may be millions.

        Args:
            indices_or_keys: Indices, keys, or a mask of booleans, in a list or in a numpy, torch,
                Arrow or pandas array. A set gives the samples in the dataset's order. An array of
                dtype "u8,u8", as DataComp uses for its uids, represents keys of 32 hex digits.
            on: A field to match instead of the key, such as ``Json(path="uid")``. Each value
                selects all samples that have it, and integers are values rather than indices. A
                "u8,u8" array then gives its samples in the dataset's order.
            on_missing: "drop" skips the keys that no sample has, and logs how many there were.
        """
        drops = checks.choice("on_missing", on_missing, ("raise", "drop")) == "drop"
        table, threads = self._table, self._num_threads
        field = None if on is _NOT_GIVEN else key_field(on)
        view = choose(table, indices_or_keys, field, drops, self._indices, threads)
        return with_table(self, table.through(view))

    def write(
        self, folder: PathLike, *, shuffle: bool = False, seed: int = 0, shard_mb: float = 500
    ) -> Path:
        """Copy the samples to new, indexed shards, and return the path of the file that lists them.

        Each sample keeps its key and all its files, byte for byte. Transforms are not applied. A
        dataset with a `Column` or a `Joined` field raises an error, because those values are not
        stored in its shards. Use a `Writer` to store them.

        Args:
            folder: A new or empty folder. The output appears there completely or not at all.
            shuffle: If True, the samples are written in a random order, which `seed` determines.
            shard_mb: The maximum size of a shard in megabytes, unless a single sample is larger.
        """
        seed = checks.integer("seed", seed, 0, 2**64 - 1)
        order = seed if checks.flag("shuffle", shuffle) else None
        return write_view(self._table, folder, order, shard_mb, self._num_threads)

    def values(self, field: Field | str, *, cache_key: str | None = None) -> NDArray[Any]:
        """Return a read-only array with the value of `field` for each sample, in order.

        The values may be numbers, arrays of one shape, or strings. Strings give an array of
        objects. A sample that `on_missing` would drop or `on_error` would replace gets NaN, or None
        if the values are strings. Processes share the work and the result through the cache.

        Args:
            field: A field or an extension. The dataset's `transform` is not applied.
            cache_key: The name under which to cache the result, if the field runs your own code.
                The result is computed again when that code changes, as for `filter`.
        """
        _check_cache_key(cache_key)
        schema = Schema({"values": field_of("field", field)})
        table = with_schema(self._table, schema, self._num_threads)
        table.settle_missing(quietly=True)
        report_defaults(table, self._num_threads, count_all=True)
        return Values(table, table.cache, cache_key, self._num_threads).array()

    def filter(
        self,
        predicate: Callable[[Any], Any],
        fields: Fields | Field | str | None,
        *,
        cache_key: str | None = None,
    ) -> "ShardDataset":
        """Return a dataset of the samples for which `predicate` is true, with the same fields.

        Every sample is tested now, so the result has an exact length. `on_missing` applies to
        `fields` too. With on_error="replace", a sample that fails to decode is left out.

        Args:
            predicate: A function that takes one sample with `fields`. The dataset's `transform` is
                not applied. The function must return the same result in every process.
            fields: The fields that are read for the predicate, as a dict or a tuple. With a single
                field or extension, the predicate receives just that field's value.
            cache_key: The name under which to cache the result, for later runs and other ranks. The
                result is computed again if the predicate's code or a value that it reads has
                changed, or if its result differs for one of a few hundred samples that are tested
                again at each call.
        """
        if not callable(predicate):
            raise TypeError(f"predicate must be a callable that takes a sample, not {predicate!r}")
        _check_cache_key(cache_key)
        is_bare = isinstance(fields, (str, Field))
        fields = (fields,) if isinstance(fields, (str, Field)) else fields
        tested = view_with_fields(self, fields, counts_all_defaults=True)
        _check_indices_kept(self, tested)
        table, threads = tested._table, self._num_threads
        view = Filter(table, table.cache, predicate, is_bare, cache_key, threads).selection()
        if len(tested) and not view.size:
            warn(
                f"filter() kept none of the {len(tested)} samples; check that the predicate "
                "returns a value, because None counts as false"
            )
        return with_table(self, self._table.through(view))

    def split(
        self,
        fractions: Sequence[float],
        *,
        by: Literal["sample", "shard"] = "sample",
        seed: int | None = 0,
    ) -> list["ShardDataset"]:
        """Split the dataset into disjoint datasets that together hold every sample.

        Args:
            fractions: The fraction of the dataset that each part gets. They must add up to 1.
            by: With "shard", shards stay whole, and the fractions apply to the number of shards.
            seed: The seed of the random assignment. With None, the samples or shards are assigned
                in their listed order.
        """
        seed = checks.optional_integer("seed", seed, 0, 2**64 - 1)
        table = self._table
        if checks.choice("by", by, ("sample", "shard")) == "sample":
            views = split_by_sample(table.selection, fractions, seed)
        else:
            views = split_by_shard(table.selection, table.shard_bounds(), fractions, seed)
        return [with_table(self, table.through(view)) for view in views]

    def with_fields(self, fields: Fields | None) -> "ShardDataset":
        """Return a dataset of the same samples that reads other fields from them.

        Samples that lack one of the new fields raise or are dropped, as the dataset's `on_missing`
        says. If samples are dropped and one of the fields is `Index`, this raises an error, because
        the indices would no longer be those of this dataset.
        """
        view = view_with_fields(self, fields)
        _check_indices_kept(self, view)
        return view

    def _indices(self, given: Sequence[Any]) -> Ints:
        if len(given) and all(isinstance(key, (str, bytes)) for key in given):
            return find_keys(self._table, given, is_one_of_many=True)
        if isinstance(given, np.ndarray) and given.ndim == 1 and given.dtype.kind in "iu":
            numbers = given
        else:
            numbers = np.array(list(map(_index, given)), object)
        size = len(self)
        if (outside := (numbers < -size) | (numbers >= size)).any():
            raise IndexError(f"index {numbers[outside][0]} is out of range for {size} samples")
        return numbers.astype(np.int64) % max(size, 1)

    @plain_modes()
    def _read(self, given: Sequence[Any], finish: Callable[[Batch], Any]) -> Any:
        plan = plan_for_indices(self._indices(given), given, self._table.is_random)
        reader = self._reader
        pool, threads = reader.threads() if len(given) > 1 else (None, 1)
        batch = Batch(self._table, plan, None, reader.memory, pool, threads)
        if get_worker_info() is not None:
            plan.seed_generators()
        result = finish(batch)
        reader.log.add(batch.replaced)
        return result


class _Reader:
    """The threads and buffers for ``dataset[i]``. A dataset shares them with its subsets."""

    def __init__(self, num_threads: int | None) -> None:
        self._num_threads = num_threads
        self._pool: tuple[int, _core.ThreadPool, int] | None = None
        self.memory = PooledMemory(most_kept=2)
        self.log = ReplacementLog()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reader, (self._num_threads,)

    def threads(self) -> tuple[_core.ThreadPool, int]:
        if self._pool is None or self._pool[0] != os.getpid():
            threads = self._num_threads or default_threads()
            self._pool = os.getpid(), _core.ThreadPool(threads), threads
        return self._pool[1:]


def _check_indices_kept(dataset: ShardDataset, view: ShardDataset) -> None:
    dropped = len(dataset) - len(view)
    if dropped and any(isinstance(field, Index) for field in view._table.fields()):
        raise ValueError(
            f"{dropped:,} of the {len(dataset):,} samples lack one of the fields and would be "
            "dropped, so Index() would not give this dataset's indices. To keep all samples, "
            "give those fields a default=. Or drop them first: call with_fields() without "
            "Index(), and use the dataset that it returns in place of this dataset"
        )


def _check_cache_key(cache_key: object) -> None:
    if cache_key is not None and not (isinstance(cache_key, str) and cache_key):
        raise TypeError(f'cache_key must be a name such as "long-captions-v1", not {cache_key!r}')


def _as_sequence(values: Iterable[Any]) -> Any:
    if isinstance(values, torch.Tensor):
        return values.cpu().numpy()
    return values if isinstance(values, np.ndarray) else list(values)


def _index(value: Any) -> int:
    try:
        if isinstance(value, (bool, np.bool_)):
            raise TypeError
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"samples are selected by integers or by keys, not by {value!r:.60}; "
            "subset() also accepts a one-dimensional boolean mask"
        ) from None


def check_persistent_workers() -> None:
    """Raise RuntimeError if the calling DataLoader's workers still have an outdated transform."""
    loader = callers.persistent_data_loader()
    # A subclass is not checked, because it may repeat the edit in the workers.
    if loader is None or type(loader.dataset) is not ShardDataset:
        return
    settings = settings_of([reader.transform for reader in loader.dataset._table.readers()])
    if getattr(loader, "_iterator", None) is None:  # The workers have just started.
        _settings_in_workers[loader] = settings
    elif _settings_in_workers.get(loader, settings) != settings:
        raise RuntimeError(
            "a field's transform was edited, but a DataLoader with persistent_workers=True never "
            "sends the edit to its workers. Create a new DataLoader after each edit, pass "
            "persistent_workers=False, or use pyshard.Loader"
        )


def table_of(dataset: Loadable) -> Table:
    return dataset._table


def num_threads_of(dataset: Loadable) -> int | None:
    return dataset._num_threads


def with_table(dataset: LoadableT, table: Table) -> LoadableT:
    """Return a shallow copy of a dataset whose shards, fields and samples come from `table`."""
    view = copy.copy(dataset)
    view._table = table
    return view


def samples_of(dataset: Loadable) -> ShardDataset:
    """Return a plain dataset of the samples that a mix or a weighted dataset draws from."""
    if isinstance(dataset, ShardDataset):
        return dataset
    view = ShardDataset.__new__(ShardDataset)
    Loadable.__init__(view, dataset._table, dataset._num_threads)
    view._reader = _Reader(dataset._num_threads)
    return view


def view_with_fields(
    dataset: ShardDataset, fields: Fields | None, *, counts_all_defaults: bool = False
) -> ShardDataset:
    """Return a dataset of the same samples with other fields.

    Unlike `ShardDataset.with_fields`, it allows an `Index` field even if samples are dropped.
    """
    if fields is None:
        bindings = dataset._table.bindings
        members = {member for binding in bindings for member in binding.index.native.field_counts()}
    schema = Schema.of_members(sorted(members)) if fields is None else Schema(fields)
    table = with_schema(dataset._table, schema, dataset._num_threads).settle_missing()
    report_defaults(table, dataset._num_threads, count_all=counts_all_defaults)
    return with_table(dataset, table)


def require_shard_dataset(dataset: object, caller: str, advice: str = "") -> None:
    """Raise TypeError unless `dataset` is a ShardDataset that overrides none of its indexing.

    Args:
        caller: The name of the public function or class, for the error message.
        advice: What the error message recommends if `dataset` is a mix, weighted or bucketed.
    """
    if not isinstance(dataset, ShardDataset):
        if not isinstance(dataset, Loadable):
            advice = (
                "Instead of torch's Subset, random_split and ConcatDataset, use the dataset's "
                "subset(), split() and +"
            )
        raise TypeError(
            f"{caller} needs a pyshard.ShardDataset, not {type(dataset).__name__}. {advice}"
        )
    if any(
        getattr(type(dataset), name) is not getattr(ShardDataset, name)
        for name in ("__getitem__", "__getitems__", "__len__")
    ):
        raise TypeError(
            f"{caller} would bypass the methods that {type(dataset).__name__} overrides; move that "
            "code to transform=, or use a DataLoader with a ShardSampler"
        )


def require_loadable(dataset: object, caller: str) -> None:
    """Raise TypeError unless `Loader` and `IterableShardDataset` can load `dataset`."""
    if isinstance(dataset, ShardDataset) or not isinstance(dataset, Loadable):
        require_shard_dataset(dataset, caller)


def require_sampler_support(dataset: object) -> None:
    """Raise TypeError for a mixed or bucketed dataset, which a ShardSampler cannot sample."""
    if isinstance(dataset, Loadable) and not dataset._works_with_sampler:
        raise TypeError(dataset._bypass_error.format(action="passed to ShardSampler"))
