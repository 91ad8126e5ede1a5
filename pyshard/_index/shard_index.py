"""The index of a list of shards."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.cpus import default_threads
from pyshard._base.errors import ShardError, warn
from pyshard._base.progress import Show
from pyshard._index import build, published, remote, seek_files
from pyshard._index.catalog import Catalog, Entry, native_index
from pyshard._index.remote_seek import Place, RemoteSeekTables
from pyshard._index.seek import NoSeekTablesError, SeekTables
from pyshard._storage import compression, unpack
from pyshard._storage.files import for_each, head_of, version_of, versions_of
from pyshard._storage.impostors import what_is
from pyshard._storage.names import Manifest, Tar
from pyshard._storage.remote.storage import RemoteShard, Storage
from pyshard._storage.remote.urls import is_url

# The only remark of a scan that does not mean lost members. Published indexes store this text.
_JOINED_TARS = "members follow an end marker: tars were joined, or a range was zeroed"
# A scan reports its first remark and counts the rest. Only links are reported after joined tars.
_LINK_REMARKS = "link '", f"{_JOINED_TARS}; and "


class Opened(NamedTuple):
    names: list[str]
    paths: list[str]  # Other than the name where a shard was unpacked. Empty for a remote one.
    entries: list[Entry]
    native: _core.Index
    remote_seek: dict[int, Place]  # By shard.
    published: set[int]  # The shards whose entries come from a published index.


class ShardIndex:
    """Numbers the samples of shards. Pickled, it carries paths, and opens again on first use."""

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
        self._warned_of_seek_table = False
        self._downloads_seek_tables = False
        self._remote_seek: RemoteSeekTables | None = None
        self._times_of_parent: dict[int, int] = {}

    @cached_property
    def opened(self) -> Opened:
        opened = _open(self.sources, self.storage, self._threads or default_threads(), "never")
        if opened.native.fingerprint() != self.fingerprint:
            raise ShardError("the shards have changed since the dataset was made; make it again")
        opened.native.expect_times(self._times_of_parent)
        return opened

    @property
    def native(self) -> _core.Index:
        return self.opened.native

    @property
    def names(self) -> list[str]:
        return self.opened.names

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        """The number of each shard's first sample, and then the number of samples."""
        return self.native.starts()

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in self.__dict__.items() if k not in ("opened", "starts")}
        # Any other pickle may go to a machine with its own copy of the shards.
        times = self.native.times_seen() if get_spawning_popen() else {}
        return {**state, "_times_of_parent": times, "_remote_seek": None}

    def __deepcopy__(self, memo: object) -> "ShardIndex":
        return self

    def remote(self, shard: int) -> RemoteShard:
        return RemoteShard(self.names[shard], *self.native.stamp(shard))

    def counts(self) -> dict[str, int]:
        return dict(zip(self.names, np.diff(self.starts).tolist(), strict=True))

    def error(self, sample: int, cause: str, kind: type[ShardError] = ShardError) -> ShardError:
        shard = int(np.searchsorted(self.starts, sample, side="right")) - 1
        return kind(cause, self.names[shard], self.native.keys(np.array([sample]))[0])

    def get_seek_tables(self) -> None:
        """Make those that local shards lack, and download those of remote ones from now on."""
        paths, published = self.opened.paths, self.opened.remote_seek
        self._downloads_seek_tables = bool(published)
        lacking = [n for n in range(len(paths)) if not self.native.has_seek_section(n)]
        if far := [n for n in lacking if not paths[n] and n not in published]:
            warn(
                f"seek_tables=True has no effect on {len(far):,} remote shards, such as "
                f"{self.names[far[0]]}. Run `pyshard index --seek --out` where they are on a disk, "
                "upload that index with them, and open its manifest"
            )
        if near := [n for n in lacking if paths[n]]:
            tables = SeekTables(self.native, self.storage.cache, near)
            try:
                tables.complete(self._threads or default_threads(), "if slow")
            except NoSeekTablesError as error:
                warn(f"{error}. Images are decoded without them, which is only slower")
            self.native.attach(tables.files())

    def remote_seek_tables(self) -> RemoteSeekTables | None:
        if self._downloads_seek_tables and getattr(self._remote_seek, "pid", 0) != os.getpid():
            self._remote_seek = RemoteSeekTables(self.native, self.opened.remote_seek, self.storage)
        return self._remote_seek

    def warn_of_seek_table(self, sample: int) -> None:
        if not self._warned_of_seek_table:
            self._warned_of_seek_table = True
            error = self.error(sample, "its seek table is damaged, or was made for other bytes")
            warn(seek_files.unusable(str(error)))

    def damage(self) -> list[ShardError]:
        """What is wrong with each bad shard."""
        causes = {
            shard: cause
            for shard, damage, remark in self.native.complaints()
            if (cause := damage or ("" if self._only_warns(shard, remark) else remark))
        }
        for shard, (name, path) in enumerate(zip(self.names, self.opened.paths, strict=True)):
            if path not in (name, "") and (damage := unpack.damage_of(path)):
                causes[shard] = damage
        return [ShardError(self._told(n, causes[n]), self.names[n]) for n in sorted(causes)]

    def _only_warns(self, shard: int, remark: str) -> bool:
        """Whoever published an index accepted the remarks of its scan, so it must keep opening."""
        return remark == _JOINED_TARS or shard in self.opened.published

    def copies(self) -> Iterator[ShardError]:
        """An error for each compressed shard whose unpacked copy is listed too."""
        numbers = {name: number for number, name in enumerate(self.names)}
        for name, number in numbers.items():
            plain = re.sub(r"\.(tar\.(gz|bz2|xz|zstd?)|tgz|tbz2?|txz|tzst)$", ".tar", name)
            if (
                plain != name
                and plain in numbers
                and self._outline(number) == self._outline(numbers[plain])
            ):
                yield ShardError(
                    f"{plain} is listed too and has the same keys, so each sample would come "
                    "twice. Name only one kind, as with a glob that ends in *.tar",
                    name,
                )

    def _outline(self, shard: int) -> tuple[int, list[str]]:
        """The number of its samples, and its first keys."""
        begin, end = self.starts[shard : shard + 2].tolist()
        return end - begin, self.native.keys(np.arange(begin, min(end, begin + 16)))

    def _told(self, shard: int, damage: str) -> str:
        """Where no sample was found, the file may be something else, or the remedy is the same."""
        if damage.startswith(_LINK_REMARKS):
            return f"{damage}. To include linked files, create the tar with `tar --dereference`"
        if self.starts[shard] < self.starts[shard + 1] or "sparse" in damage:
            return damage
        head = None
        if damage.endswith("(offset 0)") or "more zeros" in damage:
            with contextlib.suppress(OSError, ShardError):
                path = self.opened.paths[shard]
                head = head_of(path) if path else self.storage.head_of(self.remote(shard))
        found = None if head is None else what_is(head)
        return found or f"{damage}. It has no whole sample, so download or make it again"

    def doubts(self) -> Iterator[ShardError]:
        """What deserves a warning, although the shards can be used."""
        for shard, _, warning in self.native.complaints():
            if warning and self._only_warns(shard, warning):
                yield ShardError(warning, self.names[shard])
        for name, times in Counter(self.names).items():
            if times > 1:
                yield ShardError(f"it is listed {times} times, so its samples repeat", name)
        listed = [s for s in self.sources if isinstance(s, Tar) and s.listed_count is not None]
        counts = self.counts() if listed else {}
        for tar in listed:
            if tar.listed_count != counts[tar.path]:
                yield ShardError(
                    f"the counts file says {tar.listed_count} samples, but it has "
                    f"{counts[tar.path]}, and that is the number used",
                    tar.path,
                )

    def report(self, *, salvage: bool, remedy: str) -> None:
        """Raise for a bad shard unless it is to be salvaged, and warn of the rest."""
        damage = self.damage()
        if damage and not salvage:
            others = f" ({len(damage) - 1} more shards are bad too)" if damage[1:] else ""
            whole = self.counts()[damage[0].shard or ""]
            fetch = "" if damage[0].cause.startswith(_LINK_REMARKS) else "fetch it again, "
            offer = f"; {fetch}or {remedy} keeps its {whole:,} whole samples" * bool(whole)
            raise ShardError(f"{damage[0].cause}{offer}{others}", damage[0].shard)
        if copy := next(self.copies(), None):
            raise copy
        _warn_briefly("only the whole samples of a bad shard are kept: ", damage)
        _warn_briefly("", list(self.doubts()))


def _warn_briefly(opening: str, errors: list[ShardError], most: int = 5) -> None:
    for error in errors[:most]:
        warn(f"{opening}{error}")
    if errors[most:]:
        warn(f"{opening}and {len(errors) - most} more; `pyshard check` lists them all")


def _open(sources: list[Tar | Manifest], storage: Storage, threads: int, show: Show) -> Opened:
    listed: list[tuple[str, Entry | None]] = []
    seek: list[_core.SeekFile] = []
    remote_seek: dict[int, Place] = {}
    times: dict[str, int] = {}
    for source in sources:
        if isinstance(source, Tar):
            listed.append((source.path, None))
        else:
            manifest = published.read(source.path, storage, show)
            remote_seek |= {len(listed) + n: place for n, place in manifest.remote_seek.items()}
            listed += manifest.shards
            seek += manifest.seek_files
            times |= manifest.times
    seek += seek_files.cached(storage.cache).values()

    unknown = [name for name, entry in listed if entry is None]
    found = _from_cache(
        [name for name in unknown if not is_url(name)], storage.cache, threads, show
    )
    if far := list(filter(is_url, unknown)):
        found.update((n, ("", entry)) for n, entry in remote.entries_of(far, storage, show).items())
    names = [name for name, _ in listed]
    paths = [found[n][0] if entry is None else ("" if is_url(n) else n) for n, entry in listed]
    entries = [entry or found[name][1] for name, entry in listed]
    native = native_index(entries, names, paths, seek)
    native.expect_times({n: times[name] for n, name in enumerate(names) if name in times})
    from_manifests = {n for n, (_, entry) in enumerate(listed) if entry is not None}
    return Opened(names, paths, entries, native, remote_seek, from_manifests)


def _from_cache(
    names: list[str], cache: Path, threads: int, show: Show
) -> dict[str, tuple[str, Entry]]:
    """Find or make the entry of each shard, with the path of the plain tar that it describes."""
    if not names:
        return {}
    shards = versions_of(names)
    catalog = Catalog(cache, shards)
    if catalog.missing(shards):
        catalog.refresh()
    unknown = catalog.missing(shards)
    openers = for_each(compression.opener_of, [shard.path for shard in unknown])
    if packed := [shard for shard, opener in zip(unknown, openers, strict=True) if opener]:
        plain = unpack.Unpacker(cache).unpack(packed, threads, show)
        shards = [version_of(plain[s.path]) if s.path in plain else s for s in shards]
        catalog = Catalog(cache, shards)
    build.complete(catalog, shards, threads, show)
    return {n: (s.path, catalog.entry(s)) for n, s in zip(names, shards, strict=True)}
