"""The stage that finds a pipeline's shards, and either streams them or opens their index."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import webdataset
from webdataset.gopen import rewrite_url

from pyshard._index.shard_index import ShardIndex
from pyshard._storage import urls
from pyshard._storage.cache import Cache, PathLike
from pyshard._storage.disk_cache.unpacked import DEFAULT_LIMIT_GB
from pyshard._storage.naming.patterns import Shards, expand_patterns, local_path, parse_patterns
from pyshard._storage.naming.resolver import Manifest, Tar, resolve
from pyshard._storage.storage import Storage
from pyshard.compat import tariterators
from pyshard.compat._stages import Stage
from pyshard.compat.tariterators import Handler, Sample

_PLAIN_NAME = re.compile(r"[^*?\[]*\.(tar(\.\w+)?|tgz)")


@dataclasses.dataclass
class Reader:
    """The pipeline stage that turns shard names into samples. A call reads each tar in order."""

    handler: Handler = webdataset.reraise_exception
    select_files: Any = None
    rename_files: Any = None
    cache_dir: PathLike | None = None
    cache_size: int = -1
    url_to_name: Callable[[str], str] | None = None
    adds_local_path: bool = False
    checks_empty: bool = False
    # The names that were resolved from a published index, and what they were resolved from.
    published: tuple[list[str], list[Tar | Manifest]] | None = None

    @functools.cached_property
    def storage(self) -> Storage:
        keeps_downloads = self.cache_dir is not None and self.cache_size != 0
        limit_gb = self.cache_size / 1e9 if self.cache_size > 0 else DEFAULT_LIMIT_GB
        options = {"disk_cache_gb": limit_gb} if keeps_downloads else None
        return Storage(options, Cache(self.cache_dir))

    def expand(self, shards: Shards) -> list[str]:
        """Expand the `urls` argument of a `WebDataset` to a list of shard URLs or paths.

        It also accepts what `pyshard.ShardDataset` does, such as a folder or a manifest.
        """
        names, sources = [], list[Tar | Manifest]()
        for name in _expanded(shards):
            is_foreign = urls.is_url(name) and not tariterators.has_own_store(name)
            if (
                is_foreign
                or is_rewritten(name)
                or name == "-"
                or name.startswith(urls.PIPE)
                or _PLAIN_NAME.fullmatch(name)
            ):
                # webdataset would take the part of a path before a colon for a scheme.
                has_colon = ":" in name and not urls.is_url(name)
                names.append(name := local_path(name) if has_colon else os.path.expanduser(name))
                sources.append(Tar(name))
                continue
            for source in resolve(name, self.storage):
                is_tar = isinstance(source, Tar)
                found = [source.path] if is_tar else ShardIndex([source], self.storage).names
                names += map(self.storage.url_of, found)
                sources.append(source)
        if any(isinstance(source, Manifest) for source in sources):
            self.published = list(names), sources
        return names

    def is_published(self, names: list[str]) -> bool:
        return self.published is not None and self.published[0] == names

    def open_index(self, names: list[str], skipped: Iterable[str | None] = ()) -> "OpenShards":
        """Index the shards, except those in `skipped`. Each iteration over them does it again."""
        storage = self.storage.afresh()

        def registered(name: str) -> str:
            return storage.register(name) if urls.is_url(name) else local_path(name)

        given = {registered(name): name for name in names}
        sources: list[Tar | Manifest] = [Tar(registered(name)) for name in names]
        if self.published and self.is_published(names):
            sources = [
                Tar(registered(s.path)) if isinstance(s, Tar) and urls.is_url(s.path) else s
                for s in self.published[1]
            ]
            for source in sources:
                storage.register(self.storage.url_of(source.path))
        index = ShardIndex([s for s in sources if s.path not in skipped], storage)
        return index, [given.get(name, name) for name in index.names]

    def __call__(self, shards: Iterable[Sample], members: set[str] | None = None) -> Any:
        streams = self._open(shards)
        files = tariterators.tar_file_expander(
            streams,
            handler=self.handler,
            select_files=self.select_files,
            rename_files=self.rename_files,
        )
        options = {}
        if members is not None and not tariterators.is_patched():
            options["suffixes"] = {*members, "__bad__"}  # A sample with that member is dropped.
        samples = tariterators.group_by_keys(files, handler=self.handler, **options)
        # A worker other than the first is empty if there are fewer shards than workers.
        is_first_worker = webdataset.utils.pytorch_worker_info()[2] == 0
        return non_empty(samples) if self.checks_empty and is_first_worker else samples

    def _open(self, shards: Iterable[Sample]) -> Iterator[Sample]:
        shards = ({"url": shard} if isinstance(shard, str) else shard for shard in shards)
        options: dict[str, Any] = {"cache_dir": self.cache_dir, "cache_size": self.cache_size}
        if self.cache_dir is None or self.cache_size == 0:
            opened = tariterators.url_opener(shards, handler=self.handler)
            opener = getattr(webdataset.cache, "StreamingOpen", None)
            if opener and self.adds_local_path and "GOPEN_REWRITE" in os.environ:
                # In these versions, a WebDataset rewrites URLs but not paths.
                opened = opener(handler=self.handler)(shards)
        elif hasattr(webdataset.cache, "FileCache"):
            if to_name := self.url_to_name:  # This cache refuses names with a slash.
                options["url_to_name"] = lambda url: to_name(url).replace("/", "%2F")
            opened = webdataset.cache.FileCache(handler=self.handler, **options)(shards)
        else:
            options["url_to_name"] = self.url_to_name or webdataset.cache.pipe_cleaner
            opened = webdataset.cache.cached_url_opener(shards, self.handler, **options)
        for shard in opened:
            if self.adds_local_path and not urls.is_url(shard["url"]):
                shard.setdefault("local_path", shard["url"].removeprefix("file://"))
            yield shard


OpenShards = tuple[ShardIndex, list[str]]  # An index, and its shards' names as the user wrote them.


def is_rewritten(name: str) -> bool:
    """Return True if $GOPEN_REWRITE makes webdataset open something else in place of a shard."""
    return bool(rewrite_url(name) != name)


def _expanded(shards: Shards) -> Iterator[str]:
    """Expand variables, braces and `::` in shard names.

    As in webdataset, a "pipe:" command inside a list is not expanded.
    """
    for pattern in parse_patterns("urls", shards):
        if pattern.startswith(urls.PIPE) and not isinstance(shards, str):
            yield pattern
        else:
            yield from expand_patterns("urls", re.sub(r"\$\{(\w+)\}", _variable, pattern))


def _variable(found: re.Match[str]) -> str:
    """Return the environment variable WDS_NAME, to replace ${NAME} in a shard name.

    If it is not set, a "pipe:" command keeps ${NAME} for its shell, and any other name raises.
    """
    if (value := os.environ.get(f"WDS_{found[1]}")) is None and urls.PIPE not in found.string:
        raise ValueError(
            f"a shard name contains {found[0]}, but the environment variable that supplies its "
            f"value is missing; set $WDS_{found[1]}"
        )
    return found[0] if value is None else value


def non_empty(samples: Iterator[Sample]) -> Iterator[Sample]:
    if (first := next(samples, None)) is None:
        raise ValueError(
            "No samples found in dataset: this rank's shards are empty, or there are fewer shards "
            "than ranks. To allow that, pass empty_check=False to WebDataset"
        )
    yield first
    yield from samples


def reader_of(stage: Stage) -> Reader | None:
    if isinstance(stage.original, Reader):
        return stage.original
    return Reader(**stage.kw) if stage.kind == "tarfile_to_samples" else None
