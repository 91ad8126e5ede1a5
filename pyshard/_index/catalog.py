"""The cached segments, and which of them holds the entry of each shard."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pyshard import _core
from pyshard._base.errors import ShardError, warn
from pyshard._storage.cache import digest, remove, write_atomically
from pyshard._storage.files import Version
from pyshard._storage.remote.urls import is_url

SUFFIX = ".idx"
_MOST_OPEN = 2048
# By segment. It saves a process that opens many datasets from reading each one's segments again.
_PATHS_IN: dict[str, frozenset[str]] = {}


class Entry(NamedTuple):
    segment: _core.Segment
    number: int


def segment_name(content: bytes) -> str:
    """A segment starts with the hash of its directory, which holds those of its tables."""
    return hashlib.blake2b(content[:4096], digest_size=12).hexdigest() + SUFFIX


def native_index(
    entries: Iterable[Entry],
    names: Iterable[str],
    paths: Iterable[str],
    seek_files: Sequence[_core.SeekFile] = (),
) -> _core.Index:
    shards = zip(entries, map(os.fsencode, names), map(os.fsencode, paths), strict=True)
    return _core.Index(((*entry, name, path) for entry, name, path in shards), seek_files)


class Catalog:
    """Finds the entries of `shards` in a cache. Segments are immutable and named by content."""

    def __init__(self, cache: Path, shards: Sequence[Version]) -> None:
        self.folder = cache / f"index-v{_core.INDEX_VERSION}"
        self._wanted = {shard.path: shard for shard in shards}
        self._places: dict[str, tuple[str, int]] = {}
        self._seen: set[str] = set()
        self._open: dict[str, _core.Segment] = {}
        self._writable = True
        # The manifest saves opening the segments of other datasets. It is only a hint.
        self._manifest = self.folder / "manifests" / f"{digest(self._wanted)}.json"
        self._listed: list[str] = []
        with contextlib.suppress(OSError, ValueError, TypeError):
            self._listed = [os.path.basename(n) for n in json.loads(self._manifest.read_bytes())]
        for name in self._listed:
            self._read(name)

    def missing(self, shards: Iterable[Version]) -> list[Version]:
        return [shard for shard in shards if shard.path not in self._places]

    def segments_of(self, shards: Iterable[Version]) -> set[str]:
        return {self._places[shard.path][0] for shard in shards}

    def entry(self, shard: Version) -> Entry:
        name, number = self._places[shard.path]
        return Entry(self._open.get(name) or self._open_file(name), number)

    def refresh(self) -> None:
        """Look at the segments that have appeared since the last time, the largest first."""
        sizes = {}
        with contextlib.suppress(OSError):
            for name in set(os.listdir(self.folder)) - self._seen:
                known = _PATHS_IN.get(name)
                if name.endswith(SUFFIX) and not (known and self._wanted.keys().isdisjoint(known)):
                    with contextlib.suppress(OSError):
                        sizes[name] = os.stat(self.folder / name).st_size
        for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
            self._read(name)

    def add(self, content: bytes) -> None:
        """Store a segment, and use it for all of its shards."""
        name = segment_name(content)
        segment = None
        if self._writable:
            try:
                write_atomically(self.folder / name, content, durable=False)
                segment = self._open_file(name)
            except (OSError, ShardError) as error:
                self._writable = False
                warn(
                    f"the index cannot be stored in {self.folder} ({error}), so it lives in memory "
                    "and each process builds it anew; set cache_dir= or PYSHARD_CACHE_DIR"
                )
        self._seen.add(name)
        self._open[name] = segment = segment or _core.Segment.of(content)
        for number, (path, *_) in enumerate(segment.shards()):
            self._places[path] = (name, number)

    def save_manifest(self) -> None:
        names = sorted(self.segments_of(self._wanted.values()))
        if names != self._listed and self._writable:
            with contextlib.suppress(OSError):
                write_atomically(self._manifest, json.dumps(names).encode(), durable=False)

    def _open_file(self, name: str) -> _core.Segment:
        return _core.Segment.open(os.fsencode(self.folder / name), True)

    def _read(self, name: str) -> None:
        try:
            segment = self._open_file(name)
        except ShardError:
            return  # Gone, or damaged and now removed. Its shards are scanned again.
        self._seen.add(name)
        shards = segment.shards()
        _PATHS_IN[name] = frozenset(shard[0] for shard in shards)
        outdated = 0
        for number, shard in enumerate(shards):
            wanted = self._wanted.get(shard[0])
            if wanted and _is_same(wanted, shard) and shard[0] not in self._places:
                self._places[shard[0]] = (name, number)
                if len(self._open) < _MOST_OPEN:
                    self._open[name] = segment
            elif wanted is not None and shard[3] < wanted.changed:
                outdated += 1
        if outdated == len(shards):
            remove(self.folder / name)


def _is_same(shard: Version, stored: tuple[str, int, int, int]) -> bool:
    """A packed remote shard is stored with the size of its plain tar."""
    return shard == stored or (
        shard.changed == 0 and shard[2:] == stored[2:] and is_url(shard.path)
    )
