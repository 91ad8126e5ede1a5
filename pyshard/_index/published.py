"""An index that travels with the data: a manifest and its segments, with relative paths."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pyshard import _core
from pyshard._base.errors import ShardError, warn
from pyshard._base.progress import Show
from pyshard._index import remote, seek_files
from pyshard._index.build import grouped
from pyshard._index.catalog import SUFFIX, Entry, native_index, segment_name
from pyshard._index.remote_seek import Place
from pyshard._index.seek import SeekTables
from pyshard._storage.cache import remove, write_atomically
from pyshard._storage.files import version_of
from pyshard._storage.names import MANIFEST_FORMAT, MANIFEST_NAME, listed_url, read_json
from pyshard._storage.remote import urls
from pyshard._storage.remote.storage import Storage

_SHARDS_CHECKED = 256


class _Listing(NamedTuple):
    file: str
    shards: list[str]
    seek: str | None


class Published(NamedTuple):
    shards: list[tuple[str, Entry | None]]  # Those of a damaged segment have no entries.
    seek_files: list[_core.SeekFile]
    remote_seek: dict[int, Place]  # By the shard's place in `shards`.
    times: dict[str, int]  # Of modification, for the shards that were looked at.


def publish(
    paths: list[str], entries: list[Entry], folder: Path, seek: SeekTables | None, storage: Storage
) -> Path:
    """Write the index of plain tars into `folder`, replacing an earlier one."""
    folder.mkdir(parents=True, exist_ok=True)
    manifest = folder / MANIFEST_NAME
    earlier = files_of(manifest, storage)
    segments: list[dict[str, Any]] = []
    for group in grouped(range(len(paths))):
        group_paths = [paths[shard] for shard in group]
        names = [_relative(path, folder) for path in group_paths]
        index = native_index((entries[shard] for shard in group), group_paths, group_paths)
        content = index.encode([os.fsencode(name) for name in names])
        segments.append({"file": segment_name(content), "shards": names})
        write_atomically(folder / segments[-1]["file"], content)
        if seek:
            sections = zip(index.seek_keys(True), map(seek.section, group), strict=True)
            segments[-1]["seek"] = seek_files.write(folder, sections)
    document = {"format": MANIFEST_FORMAT, "version": _core.INDEX_VERSION, "segments": segments}
    write_atomically(manifest, json.dumps(document, indent=1).encode() + b"\n")
    for name in earlier - files_of(manifest, storage):
        remove(folder / name)
    return manifest


def files_of(manifest: Path, storage: Storage) -> set[str]:
    """The names of the files beside it that it lists."""
    try:
        listings = _segments(str(manifest), storage)
    except ShardError:
        return set()
    return {name for file, _, seek in listings for name in (file, seek) if name}


def _relative(path: str, folder: Path) -> str:
    if urls.is_url(path):
        return path
    # A shard that is itself a link keeps its name, as in a Hugging Face snapshot.
    parent, name = os.path.split(path)
    return os.path.relpath(os.path.join(os.path.realpath(parent), name), folder.resolve())


def read(manifest: str, storage: Storage, show: Show) -> Published:
    listings = _segments(manifest, storage)
    is_remote = urls.is_url(manifest)
    folder = "" if is_remote else os.path.realpath(os.path.dirname(manifest))
    if is_remote:
        files = [listed_url(manifest, listing.file, folder, storage) or "" for listing in listings]
        segments = remote.copy_segments(files, storage, show)
    else:
        segments = [_open_segment(os.path.join(folder, listing.file)) for listing in listings]

    locate = _locator(manifest, folder, storage)
    shards: list[tuple[str, Entry | None]] = []
    sizes: list[tuple[str, int]] = []
    step = sum(len(listing.shards) for listing in listings) // _SHARDS_CHECKED + 1
    remote_seek: dict[int, Place] = {}
    for (file, names, tables), segment in zip(listings, segments, strict=True):
        paths = list(map(locate, names))
        stored = [] if isinstance(segment, ShardError) else segment.shards()
        if isinstance(segment, ShardError) or [shard[0] for shard in stored] != names:
            cause = getattr(segment, "cause", "it lists other shards than the manifest")
            warn(f"{manifest}: the shards of {file} are scanned again: {cause}")
            shards.extend((path, None) for path in paths)
            continue
        if is_remote and tables and (url := listed_url(manifest, tables, folder, storage)):
            remote_seek |= {len(shards) + n: Place(url, n, len(names)) for n in range(len(names))}
        shards.extend((path, Entry(segment, number)) for number, path in enumerate(paths))
        sizes.extend((paths[n], stored[n][1]) for n in range(0, len(paths), step))
    # Every read checks its shard. Checking some now tells early of data that was left behind.
    times = {}
    for path, size in sizes:
        if urls.is_url(path):
            continue
        if (version := version_of(path)).size != size:
            raise ShardError(
                f"the shard has changed since {manifest} was written; run `pyshard index` again",
                path,
            )
        times[path] = version.modified
    seek = [os.path.join(folder, name) for *_, name in listings if name and not is_remote]
    return Published(shards, seek_files.published(seek), remote_seek, times)


def _open_segment(path: str) -> _core.Segment | ShardError:
    try:
        return _core.Segment.open(os.fsencode(path), False)
    except ShardError as error:
        return error


def _locator(manifest: str, folder: str, storage: Storage) -> Callable[[str], str]:
    @functools.cache
    def local_folder(relative: str) -> str:
        return os.path.join(os.path.normpath(os.path.join(folder, relative)), "")

    def locate(name: str) -> str:
        if (not folder or ":" in name) and (url := listed_url(manifest, name, folder, storage)):
            return url
        relative, slash, file = name.rpartition("/")
        return local_folder(relative + slash) + file

    return locate


def _segments(manifest: str, storage: Storage) -> list[_Listing]:
    document = read_json(manifest, storage)
    try:
        if document["version"] != _core.INDEX_VERSION:
            raise ShardError(
                f"the index has format version {document['version']!r}, and this pyshard reads "
                f"version {_core.INDEX_VERSION}; upgrade pyshard, or run `pyshard index` again",
                manifest,
            )
        segments = [_Listing(s["file"], s["shards"], s.get("seek")) for s in document["segments"]]
        if all(
            _is_name(file, SUFFIX)
            and (seek is None or _is_name(seek, seek_files.SUFFIX))
            and isinstance(names, list)
            and all(isinstance(name, str) for name in names)
            for file, names, seek in segments
        ):
            return segments
    except (KeyError, TypeError):
        pass
    raise ShardError("the manifest is damaged; run `pyshard index` again", manifest)


def _is_name(file: str, suffix: str) -> bool:
    return file == os.path.basename(file) and file.endswith(suffix)
