"""Opens the index of a list of shards, and reports problems with those shards."""

import contextlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.errors import ReadError, ShardError, warn
from pyshard._base.launch import default_threads
from pyshard._base.progress import Show
from pyshard._index.catalog import Catalog, Entry, native_index
from pyshard._index.published import open_published
from pyshard._index.remote import remote_entries
from pyshard._index.remote_seek import RemoteSection, RemoteSeekTables
from pyshard._index.sample_cache import seek_table_cache
from pyshard._index.seek import (
    NoSeekTablesError,
    SeekTables,
    cached_seek_files,
    remove_if_damaged,
    warn_unusable,
)
from pyshard._storage.cache import Cache
from pyshard._storage.disk_cache.unpacked import LocalUnpacker, damage_of
from pyshard._storage.file_types import describe_non_tar, is_compressed, read_head
from pyshard._storage.naming.parts import advice_for_part
from pyshard._storage.naming.resolver import Manifest, Tar
from pyshard._storage.storage import RemoteFile, Storage
from pyshard._storage.stores.local import map_paths, version_of, versions_of
from pyshard._storage.urls import is_url

# The only scan warning that does not mean lost members. Published indexes store this exact text.
_JOINED_TARS = "members follow an end marker: tars were joined, or a range was zeroed"
# The prefixes of warnings about links. A scan reports its first warning and counts the rest, and
# only warnings about links can follow the one about joined tars.
_LINK_WARNINGS = "link '", f"{_JOINED_TARS}; and "
_REPEATED_NAME = "repeats the key and field of an earlier one"
_NAME_LIMIT = "total name size limit"
_MAX_WARNINGS = 5


class OpenIndex(NamedTuple):
    """The open index files of a `ShardIndex`. They are not pickled, but opened again."""

    names: list[str]
    paths: list[str]  # The uncompressed tar that each shard is read from, or "" if it is remote.
    entries: list[Entry]
    native: _core.Index
    remote_seek: dict[int, RemoteSection]  # By the shard's number.
    published: set[int]  # The shards whose entries come from a published index.


class ShardIndex:
    """Numbers the samples in a list of tar shards, and records where each sample's files are.

    A pickled copy contains only the shards' names, and opens the index again on first use.
    """

    def __init__(
        self,
        sources: list[Tar | Manifest],
        storage: Storage,
        threads: int | None = None,
        show: Show = "if slow",
    ) -> None:
        self.sources = sources
        self.storage = storage
        self._threads = threads
        self.opened = _open(self.sources, self.storage, threads or default_threads(), show)
        self.fingerprint = self.native.fingerprint()
        self.size = int(self.starts[-1])
        self.is_remote = "" in self.opened.paths
        self._bad_seek_shards: set[int] = set()
        self._downloads_seek_tables = False
        self._remote_seek: RemoteSeekTables | None = None
        self._parent_mtimes: dict[int, int] = {}

    @cached_property
    def opened(self) -> OpenIndex:
        opened = _open(self.sources, self.storage, self._threads or default_threads(), "never")
        if opened.native.fingerprint() != self.fingerprint:
            raise ReadError(
                "the samples in the shards have changed since the dataset was created. Create "
                "the dataset again"
            )
        opened.native.expect_times(self._parent_mtimes)
        return opened

    @cached_property
    def seek_table_cache(self) -> _core.SampleCache | None:
        """The memory for the JPEG seek tables that are made while images are decoded."""
        return seek_table_cache(self.fingerprint, self.size, int(self.native.sizes().sum()))

    @property
    def native(self) -> _core.Index:
        return self.opened.native

    @property
    def names(self) -> list[str]:
        return self.opened.names

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """The number of each shard's first sample, followed by the total number of samples."""
        return self.native.starts()

    def __getstate__(self) -> dict[str, Any]:
        left_out = "opened", "starts", "seek_table_cache"
        state = {k: v for k, v in self.__dict__.items() if k not in left_out}
        # Only a spawned worker gets the modification times. Any other pickle may be loaded on a
        # machine that has its own copy of the shards.
        times = self.native.times_seen() if get_spawning_popen() else {}
        return {**state, "_parent_mtimes": times, "_remote_seek": None}

    def __deepcopy__(self, memo: object) -> "ShardIndex":
        return self

    def remote(self, shard: int) -> RemoteFile:
        return RemoteFile(self.names[shard], *self.native.stamp(shard))

    def counts(self) -> dict[str, int]:
        """Return the number of samples in each shard, by the shard's name."""
        return dict(zip(self.names, np.diff(self.starts).tolist(), strict=True))

    def error(self, sample: int, cause: str, kind: type[ShardError] = ShardError) -> ShardError:
        """Create an exception that names a sample's shard and key."""
        name = self.names[self._shard_of(sample)]
        return kind(cause, name, self.native.keys(np.array([sample]))[0])

    def _shard_of(self, sample: int) -> int:
        return int(np.searchsorted(self.starts, sample, side="right")) - 1

    def get_seek_tables(self) -> None:
        """Prepare the seek tables that speed up JPEG cropping.

        Missing tables of local shards are built now. Those of remote shards are downloaded later.
        """
        paths, published = self.opened.paths, self.opened.remote_seek
        self._downloads_seek_tables = bool(published)
        missing = [n for n in range(len(paths)) if not self.native.has_seek_section(n)]
        if remote := [n for n in missing if not paths[n] and n not in published]:
            warn(
                f"seek_tables=True has no effect on {len(remote):,} remote shards, such as "
                f"{self.names[remote[0]]}, because they have no published seek tables, which speed "
                "up the cropping of JPEGs. To create these, run `pyshard index --seek --out` on a "
                "local copy of the shards, upload that index with them, and open its "
                "pyshard-index.json"
            )
        if local := [n for n in missing if paths[n]]:
            tables = SeekTables(self.native, self.storage.cache, local)
            try:
                tables.complete(self._threads or default_threads(), "if slow")
            except NoSeekTablesError as error:
                warn(
                    f"{error}. Seek tables only speed up the cropping of JPEGs, so the images are "
                    "the same without them"
                )
            self.native.attach(tables.files())

    def remote_seek_tables(self) -> RemoteSeekTables | None:
        """Return the object that downloads JPEG seek tables for this process, or None if unused."""
        if self._downloads_seek_tables and getattr(self._remote_seek, "pid", 0) != os.getpid():
            self._remote_seek = RemoteSeekTables(self.native, self.opened.remote_seek, self.storage)
        return self._remote_seek

    def warn_of_seek_table(self, sample: int) -> None:
        """Warn that a JPEG's seek table, which speeds up cropping, is damaged, and replace it.

        Only the first such sample causes a warning. Damaged tables of a remote shard are downloaded
        again. Those of a local shard are removed from the cache, so that they can be rebuilt.
        """
        if (shard := self._shard_of(sample)) in self._bad_seek_shards:
            return
        is_first = not self._bad_seek_shards
        self._bad_seek_shards.add(shard)
        if self.opened.paths[shard]:
            remove_if_damaged(self.storage.cache, self.native.seek_keys(False)[shard])
        elif downloader := self.remote_seek_tables():
            downloader.repair(shard)
        if is_first:
            cause = "its seek table is damaged, or was built for a different image"
            warn_unusable(str(self.error(sample, cause)))

    def damage(self) -> list[ShardError]:
        """Return an error for each damaged shard, in the order of the shards."""
        causes = {
            shard: cause
            for shard, damage, warning in self.native.complaints()
            if (cause := damage or ("" if self._is_tolerated(shard, warning) else warning))
        }
        for shard, (name, path) in enumerate(zip(self.names, self.opened.paths, strict=True)):
            if path not in (name, "") and (damage := damage_of(path)):
                causes[shard] = damage
        return [ShardError(self._explain(n, causes[n]), self.names[n]) for n in sorted(causes)]

    def _is_tolerated(self, shard: int, warning: str) -> bool:
        """Return True if an oddity that was found in a tar should cause a warning, not an error.

        That is so for concatenated tars, and for any shard in an index from `pyshard index --out`,
        whose author has already seen the problem.
        """
        return warning == _JOINED_TARS or shard in self.opened.published

    def copies(self) -> Iterator[ShardError]:
        """Yield an error for each compressed shard whose uncompressed copy is also listed."""
        numbers = {name: number for number, name in enumerate(self.names)}
        for name, number in numbers.items():
            plain = re.sub(r"\.(tar\.(gz|bz2|xz|zstd?)|tgz|tbz2?|txz|tzst)$", ".tar", name)
            if (
                plain != name
                and plain in numbers
                and self._summary(number) == self._summary(numbers[plain])
            ):
                yield ShardError(
                    f"the uncompressed shard {plain} is also listed and has the same keys, so each "
                    "sample would appear twice. List only one of them, for example with a glob "
                    "that ends in *.tar",
                    name,
                )

    def _summary(self, shard: int) -> tuple[int, list[str]]:
        """Return a shard's number of samples and its first few keys."""
        begin, end = self.starts[shard : shard + 2].tolist()
        return end - begin, self.native.keys(np.arange(begin, min(end, begin + 16)))

    def _explain(self, shard: int, damage: str) -> str:
        """Return a damaged shard's error message with advice, or say that it is not a tar."""
        if damage.startswith(_LINK_WARNINGS):
            return f"{damage}. To include linked files, create the tar with `tar --dereference`"
        if _REPEATED_NAME in damage:
            return (
                f"{damage}. The tar has several files with one name, because samples were written "
                "with the same key or files were appended. Salvage keeps only the last file of "
                "each name, so it loses the earlier ones and may combine files of different "
                "samples. Write the shard again with a different key for each sample"
            )
        if _NAME_LIMIT in damage:
            return f"{damage}. Write the shard again with shorter names, or as several tars"
        if advice := advice_for_part(self.names[shard]):
            return f"{damage}; {advice}"
        if self.starts[shard] < self.starts[shard + 1] or "sparse" in damage:
            return damage
        head = None
        if damage.endswith("(offset 0)") or "more zeros" in damage:
            with contextlib.suppress(OSError, ShardError):
                path = self.opened.paths[shard]
                head = read_head(path) if path else self.storage.head_of(self.remote(shard))
        found = None if head is None else describe_non_tar(head)
        advice = "The shard has no complete sample, so download or create it again"
        return found or f"{damage}. {advice}"

    def doubts(self) -> Iterator[ShardError]:
        """Yield the problems that deserve a warning, but do not prevent the use of the shards."""
        for shard, _, warning in self.native.complaints():
            if warning and self._is_tolerated(shard, warning):
                yield ShardError(warning, self.names[shard])
        for name, times in Counter(self.names).items():
            if times > 1:
                yield ShardError(f"the shard is listed {times} times, so its samples repeat", name)
        listed = [s for s in self.sources if isinstance(s, Tar) and s.listed_count is not None]
        counts = self.counts() if listed else {}
        for tar in listed:
            if tar.listed_count != counts[tar.path]:
                yield ShardError(
                    f"the file that lists this shard says {tar.listed_count} samples, but the "
                    f"shard has {counts[tar.path]}. The shard's actual number is used",
                    tar.path,
                )

    def report(self, *, salvage: bool, remedy: str) -> None:
        """Raise an error if a shard is damaged or duplicated, and warn about smaller problems.

        Args:
            salvage: If True, a damaged shard causes only a warning.
            remedy: The option that the error message suggests for turning `salvage` on.
        """
        damage = self.damage()
        if damage and not salvage:
            message, shard = damage[0].cause, damage[0].shard
            if (count := self.counts()[shard or ""]) and not advice_for_part(shard or ""):
                has_fix = message.startswith(_LINK_WARNINGS) or any(
                    cause in message for cause in (_REPEATED_NAME, _NAME_LIMIT)
                )
                message += ", or" if has_fix else ". Download the shard again, or"
                message += f" pass {remedy} to keep its {count:,} complete samples"
            if damage[1:]:
                message += f" ({len(damage) - 1} more shards are also damaged)"
            raise ShardError(message, shard)
        if copy := next(self.copies(), None):
            raise copy
        _warn_briefly("only the complete samples of a damaged shard are kept: ", damage)
        _warn_briefly("", list(self.doubts()))


def _warn_briefly(prefix: str, errors: list[ShardError]) -> None:
    for error in errors[:_MAX_WARNINGS]:
        warn(f"{prefix}{error}")
    if others := len(errors[_MAX_WARNINGS:]):
        warn(f"{prefix}{others} more shard warnings are hidden. Run `pyshard check` to see them")


def _open(sources: list[Tar | Manifest], storage: Storage, threads: int, show: Show) -> OpenIndex:
    listed: list[tuple[str, Entry | None]] = []
    seek: list[_core.SeekFile] = []
    remote_seek: dict[int, RemoteSection] = {}
    times: dict[str, int] = {}
    for source in sources:
        if isinstance(source, Tar):
            listed.append((source.path, None))
        else:
            manifest = open_published(source.path, storage, show)
            for number, section in manifest.remote_seek.items():
                remote_seek[len(listed) + number] = section
            listed += manifest.shards
            seek += manifest.seek_files
            times |= manifest.times
    seek += (cached_seek := cached_seek_files(storage.cache)).values()

    unknown = [name for name, entry in listed if entry is None]
    found = _local_entries(
        [name for name in unknown if not is_url(name)], storage.cache, threads, show
    )
    for name, entry in remote_entries(list(filter(is_url, unknown)), storage, show).items():
        found[name] = "", entry
    names = [name for name, _ in listed]
    paths = [found[n][0] if entry is None else ("" if is_url(n) else n) for n, entry in listed]
    entries = [entry or found[name][1] for name, entry in listed]
    native = native_index(entries, names, paths, seek)
    own_tables = set(native.seek_keys(False) if cached_seek else ())
    for key, file in cached_seek.items():
        if not own_tables.isdisjoint(file.keys()):
            storage.cache.use(key)
    native.expect_times({n: times[name] for n, name in enumerate(names) if name in times})
    from_manifests = {n for n, (_, entry) in enumerate(listed) if entry is not None}
    return OpenIndex(names, paths, entries, native, remote_seek, from_manifests)


def _local_entries(
    names: list[str], cache: Cache, threads: int, show: Show
) -> dict[str, tuple[str, Entry]]:
    """Return each local shard's uncompressed tar and index. Decompress and scan as needed."""
    if not names:
        return {}
    shards = versions_of(names)
    catalog = Catalog(cache, shards)
    unknown = catalog.missing(shards)
    are_compressed = map_paths(is_compressed, [shard.path for shard in unknown])
    if compressed := list(itertools.compress(unknown, are_compressed)):
        plain = LocalUnpacker(cache).unpack(compressed, threads, show)
        shards = [version_of(plain[s.path]) if s.path in plain else s for s in shards]
        catalog = Catalog(cache, shards)
    catalog.complete(threads, show)
    return {n: (s.path, catalog.entry(s)) for n, s in zip(names, shards, strict=True)}
