"""Recognises webdataset's stages, and works out what a sequence of them does to its samples.

A stage is recognised by the identity of its function or class, never by its name.
"""

import dataclasses
import itertools
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import webdataset
from torch.utils.data import get_worker_info
from webdataset import autodecode, filters, handlers, shardlists

from pyshard.compat import tariterators
from pyshard.transforms._program import step_name

_READER_PARAMETERS = "handler select_files rename_files"
# For each function that webdataset wraps as a stage: its kind, and its positional parameters.
_FUNCTIONS = {
    filters._associate: ("associate", ""),
    filters._batched: ("batched", "batchsize collation_fn partial"),
    filters._decode: ("decode", ""),
    filters._extract_keys: ("extract_keys", ""),
    filters._info: ("info", ""),
    filters._log_keys: ("log_keys", ""),
    filters._map: ("map", "f handler"),
    filters._map_dict: ("map_dict", "handler"),
    filters._map_tuple: ("map_tuple", ""),
    filters._rename: ("rename", "handler keep"),
    filters._rename_keys: ("rename_keys", ""),
    filters._rsample: ("rsample", ""),
    filters._select: ("select", ""),
    filters._shuffle: ("shuffle", "bufsize initial rng seed"),
    filters._to_tuple: ("to_tuple", ""),
    filters._unbatched: ("unbatched", ""),
    filters._unlisted: ("unlisted", ""),
    filters._xdecode: ("xdecode", ""),
    itertools.islice: ("slice", ""),
    tariterators.tarfile_samples: ("tarfile_to_samples", _READER_PARAMETERS),
    webdataset.tarfile_samples: ("tarfile_to_samples", _READER_PARAMETERS),
    webdataset.tariterators.tar_file_expander: ("tar_file_expander", _READER_PARAMETERS),
}
_BARE_FUNCTIONS = {
    shardlists.single_node_only: "single_node_only",
    shardlists.split_by_node: "split_by_node",
    shardlists.split_by_worker: "split_by_worker",
    tariterators.tarfile_samples: "tarfile_to_samples",
    webdataset.tarfile_samples: "tarfile_to_samples",
}

# These stages turn each sample into at most one sample, without looking at its neighbours.
ONE_BY_ONE = {
    *("associate", "decode", "extract_keys", "info", "log_keys", "map", "map_dict", "map_tuple"),
    *("rename", "rename_keys", "rsample", "select", "to_tuple", "xdecode"),
}
FILTERS = {"rsample", "select"}
RAISING_HANDLERS = filters.reraise_exception, handlers.reraise_exception


class ShardShuffle(webdataset.PipelineStage):  # type: ignore[misc]
    """Shuffles the shards of a `WebDataset` that was given no seed.

    As in webdataset, seeding the global random generators reproduces the order. Unlike in
    webdataset, the order changes with each iteration over the shards if `varies` is true.
    """

    def __init__(self, bufsize: int, seed: int, varies: bool) -> None:
        self.bufsize, self._seed, self._varies, self._passes = bufsize, seed, varies, 0

    def next_generator(self) -> random.Random:
        self._passes += 1
        # A worker counts passes only if it is persistent. Otherwise each pass has a new seed.
        # All workers get the same order, because they may divide the samples in a later stage.
        loader_seed = worker.seed - worker.id if (worker := get_worker_info()) else None
        varies = self._varies or webdataset.utils.pytorch_worker_info()[1] == 1
        return random.Random(f"{self._seed} {self._passes} {loader_seed}" if varies else self._seed)

    def run(self, shards: Iterator[Any]) -> Any:
        return filters._shuffle(shards, self.bufsize, rng=self.next_generator())


class Step(NamedTuple):
    """What runs in place of one or more stages, and the line that `repr` shows for it."""

    run: Any  # Anything that `DataPipeline.invoke` accepts.
    name: str
    note: str


@dataclasses.dataclass(frozen=True)
class Stage:
    """A stage of a pipeline. Its `kind` is webdataset's name for it, or "" if it is unknown."""

    original: Any
    kind: str = ""
    args: tuple[Any, ...] = ()
    kw: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, original: Any) -> "Stage":
        if type(original) in (filters.detshuffle, ShardShuffle):
            return cls(original, "shuffle", (), {"bufsize": original.bufsize})
        if type(original) is not filters.FilterFunction:
            return cls(original, next((k for f, k in _BARE_FUNCTIONS.items() if f is original), ""))
        kind, parameters = next((v for f, v in _FUNCTIONS.items() if f is original.f), ("", ""))
        names = parameters.split()
        kw = {**dict(zip(names, original.args, strict=False)), **original.kw}
        if kind == "map" and isinstance(kw.get("f"), autodecode.Decoder):
            kind = "decode"
        return cls(original, kind, original.args[len(names) :], kw)

    @property
    def name(self) -> str:
        return self.kind or step_name(getattr(self.original, "f", self.original))

    @property
    def handler(self) -> Any:
        return self.kw.get("handler", handlers.reraise_exception)

    @property
    def shuffles(self) -> bool:
        return self.kind == "shuffle" and self.kw.get("bufsize", 1000) > 1

    @property
    def batch_size(self) -> int:
        return int(self.kw.get("batchsize", 20))

    def with_arguments(self, *args: Any, **kw: Any) -> Any:
        """Return webdataset's stage with other positional arguments, and some other keywords."""
        return filters.FilterFunction(self.original.f, *args, **{**self.kw, **kw})

    def next_generator(self) -> random.Random:
        """Return the random generator that this shuffle stage would use for its next iteration."""
        original = self.original
        if isinstance(original, ShardShuffle):
            return original.next_generator()
        if isinstance(original, filters.detshuffle):
            original.epoch += 1
            return random.Random(original.seed + original.epoch)
        if self.kw.get("seed") is not None and not callable(self.kw["seed"]):
            return random.Random(self.kw["seed"])
        return self.kw.get("rng") or random.Random(os.urandom(16))

    def in_python(self, reason: str = "") -> Step:
        """Return the step that runs this stage as webdataset does."""
        run = self.original
        if self.kind == "shuffle" and self.kw.get("seed") is not None:
            run = self._run_seeded_shuffle  # Old versions of webdataset have no seed=.
        is_known = self.kind or isinstance(
            run, (shardlists.SimpleShardList, shardlists.ResampledShards)
        )
        reason = reason or ("" if is_known else "pyshard does not recognise this stage")
        return Step(run, self.name, f"in Python, because {reason}" if reason else "in Python")

    def _run_seeded_shuffle(self, items: Iterator[Any]) -> Any:
        sizes = {name: self.kw[name] for name in ("bufsize", "initial") if name in self.kw}
        return filters._shuffle(items, **sizes, rng=self.next_generator())


def leading(stages: Sequence[Stage], kinds: Iterable[str]) -> int:
    """Return how many stages at the start have one of these kinds."""
    return next((n for n, stage in enumerate(stages) if stage.kind not in kinds), len(stages))


def functions_of(stage: Stage) -> dict[Any, Any]:
    """Return the functions of a `map_dict` by key, or those of a `map_tuple` by position."""
    if stage.kind == "map_tuple":
        return dict(enumerate(stage.args))
    return {k: f for k, f in stage.kw.items() if k != "handler" and stage.kind == "map_dict"}


def members_used(stages: Sequence[Stage]) -> set[str] | None:
    """Return the keys of a sample dict that these stages can read, or None if they may read any."""
    used: set[str] | None = None
    for stage in reversed(stages):
        if stage.kind == "to_tuple":
            choices = stage.args
            if len(choices) == 1 and isinstance(choices[0], str):
                choices = tuple(choices[0].split())
            used = _alternatives(choices)
        elif stage.kind == "rename":
            renamed = _alternatives(v for k, v in stage.kw.items() if k not in ("handler", "keep"))
            if not stage.kw.get("keep", True):
                used = renamed
            elif used is not None:
                used |= renamed
        elif stage.kind == "map_dict":
            used = None if used is None else used | functions_of(stage).keys()
        elif stage.kind == "decode":
            is_subclass = type(stage.kw.get("f")) not in (autodecode.Decoder, type(None))
            used = None if is_subclass else used
        elif stage.kind not in ("shuffle", "slice", "rsample"):
            used = None
    return used


def _alternatives(choices: Iterable[Any]) -> set[str]:
    return {n for choice in choices for n in (choice.split(";") if type(choice) is str else choice)}


class Count(NamedTuple):
    """A number of items. If they are batches, `inside` is the number of items in all of them."""

    items: int
    inside: int | None = None

    def batched(self, size: int, keeps_partial: bool) -> "Count":
        kept = self.items if keeps_partial else self.items - self.items % size
        return Count(-(-kept // size), kept)


def count_after(stages: Sequence[Stage], count: Count, *, is_exact: bool) -> Count | Stage:
    """Return how many items the stages yield, or else the first stage that makes this unknown.

    Without `is_exact`, this assumes that no `map` returns None and that no handler drops a sample.
    """
    for stage in stages:
        if stage.kind == "batched":
            count = count.batched(stage.batch_size, stage.kw.get("partial", True))
            collation = stage.kw.get("collation_fn")
            if is_exact and collation not in (None, filters.default_collation_fn):
                count = Count(count.items)  # The user's function may leave samples out.
        elif stage.kind in ("unbatched", "unlisted") and count.inside is not None:
            count = Count(count.inside)
        elif stage.kind == "slice":
            count = Count(len(range(count.items)[slice(*stage.args)]))
        elif stage.kind in ONE_BY_ONE - FILTERS:
            if is_exact and (stage.kind == "map" or stage.handler not in RAISING_HANDLERS):
                return stage
            if is_exact and functions_of(stage):
                count = Count(count.items)  # The functions may change the size of a batch.
        elif stage.kind != "shuffle":
            return stage
    return count
