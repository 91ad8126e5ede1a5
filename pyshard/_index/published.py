"""Writes and reads published indexes, which are distributed together with the shards.

A published index has index files (segments), optional files of JPEG seek tables, and a JSON file
that lists them (the manifest). It refers to local shards by relative paths, so the folder can be
moved. docs/reference/formats.md describes the format.
"""

import functools
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from pyshard import _core
from pyshard._base.errors import ShardError, ShardNotFoundError, warn
from pyshard._base.progress import Show
from pyshard._index.catalog import SEGMENT_SUFFIX, Entry, grouped, native_index, segment_name
from pyshard._index.remote import download_segments
from pyshard._index.remote_seek import RemoteSection
from pyshard._index.seek import (
    SEEK_SUFFIX,
    SeekTables,
    open_seek_file,
    warn_unusable,
    write_seek_file,
)
from pyshard._storage import urls
from pyshard._storage.cache import flush_to_disk, remove, temporary_beside, write_atomically
from pyshard._storage.naming.lists import read_json
from pyshard._storage.naming.resolver import MANIFEST_FORMAT, MANIFEST_NAME, listed_url
from pyshard._storage.storage import Storage
from pyshard._storage.stores.local import version_of

_MAX_CHECKED_SHARDS = 256


class _Listing(NamedTuple):
    """One item of pyshard-index.json: an index file, its shards, and their JPEG seek table file."""

    file: str
    shards: list[str]
    seek: str | None


class PublishedIndex(NamedTuple):
    shards: list[tuple[str, Entry | None]]  # The shards of a damaged segment have no entries.
    seek_files: list[_core.SeekFile]
    remote_seek: dict[int, RemoteSection]  # By the shard's position in `shards`.
    times: dict[str, int]  # The modification times of the shards that were checked, by path.


def publish(
    paths: list[str], entries: list[Entry], folder: Path, seek: SeekTables | None, storage: Storage
) -> Path:
    """Write the index of some uncompressed shards to a folder, and return the manifest's path.

    An index that is already in the folder is replaced.
    """
    folder.mkdir(parents=True, exist_ok=True)
    manifest = folder / MANIFEST_NAME
    earlier = listed_files(manifest, storage)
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
            segments[-1]["seek"] = _publish_seek_file(folder, sections)
    document = {"format": MANIFEST_FORMAT, "version": _core.INDEX_VERSION, "segments": segments}
    write_atomically(manifest, json.dumps(document, indent=1).encode() + b"\n")
    for name in earlier - listed_files(manifest, storage):
        remove(folder / name)
    return manifest


def listed_files(manifest: Path, storage: Storage) -> set[str]:
    """Return the names of the files that a pyshard-index.json lists, or none if it is damaged."""
    try:
        listings = _read_manifest(str(manifest), storage)
    except ShardError:
        return set()
    return {name for file, _, seek in listings for name in (file, seek) if name}


def _publish_seek_file(folder: Path, sections: Iterable[tuple[int, bytes]]) -> str:
    with temporary_beside(folder / MANIFEST_NAME) as temporary, open(temporary, "wb") as file:
        name = write_seek_file(file, sections)
        flush_to_disk(file)
        os.replace(temporary, folder / name)
    return name


def _relative(path: str, folder: Path) -> str:
    if urls.is_url(path):
        return path
    # A shard that is itself a link keeps its name, as in a Hugging Face snapshot.
    parent, name = os.path.split(path)
    return os.path.relpath(os.path.join(os.path.realpath(parent), name), folder.resolve())


def open_published(manifest: str, storage: Storage, show: Show) -> PublishedIndex:
    """Open an index that `pyshard index --out` wrote, by the path or URL of its JSON file."""
    listings = _read_manifest(manifest, storage)
    is_remote = urls.is_url(manifest)
    folder = "" if is_remote else os.path.realpath(os.path.dirname(manifest))
    if is_remote:
        files = [listed_url(manifest, listing.file, folder, storage) or "" for listing in listings]
        segments = download_segments(files, storage, show)
    else:
        segments = [_open_segment(os.path.join(folder, listing.file)) for listing in listings]

    locate = _locator(manifest, folder, storage)
    shards: list[tuple[str, Entry | None]] = []
    sizes: list[tuple[str, int]] = []
    step = sum(len(listing.shards) for listing in listings) // _MAX_CHECKED_SHARDS + 1
    remote_seek: dict[int, RemoteSection] = {}
    for (file, names, seek), segment in zip(listings, segments, strict=True):
        paths = list(map(locate, names))
        stored = [] if isinstance(segment, ShardError) else segment.shards()
        if isinstance(segment, ShardError) or [shard[0] for shard in stored] != names:
            cause = getattr(
                segment, "cause", "it has different shards than pyshard-index.json lists"
            )
            warn(
                f"{manifest}: the index file {file} cannot be used, so its shards are scanned "
                f"again: {cause}. Run `pyshard index --out` again to repair the index"
            )
            shards.extend((path, None) for path in paths)
            continue
        if is_remote and seek and (url := listed_url(manifest, seek, folder, storage)):
            for number in range(len(names)):
                remote_seek[len(shards) + number] = RemoteSection(url, number, len(names))
        shards.extend((path, Entry(segment, number)) for number, path in enumerate(paths))
        sizes.extend((paths[n], stored[n][1]) for n in range(0, len(paths), step))
    # Every read checks its shard. Checking a few now reports missing or changed shards earlier.
    times = {}
    for path, size in sizes:
        if urls.is_url(path):
            continue
        if (version := version_of(path)).size != size:
            raise ShardError(
                f"the shard has changed since {manifest} was written. Run `pyshard index --out` "
                "again to update the index",
                path,
            )
        times[path] = version.modified
    seek_paths = [os.path.join(folder, name) for *_, name in listings if name and not is_remote]
    return PublishedIndex(shards, _open_seek_files(seek_paths), remote_seek, times)


def _open_seek_files(paths: Iterable[str]) -> list[_core.SeekFile]:
    files = []
    for path in paths:
        try:
            files.append(open_seek_file(path))
        except ShardNotFoundError:
            continue  # A copy of the dataset is allowed to leave out the seek files.
        except ShardError as error:
            warn_unusable(f"{path}: {error.cause}")
    return files


def _open_segment(path: str) -> _core.Segment | ShardError:
    try:
        return _core.Segment.open(os.fsencode(path), False)
    except ShardError as error:
        return error


def _locator(manifest: str, folder: str, storage: Storage) -> Callable[[str], str]:
    """Return a function that converts a shard's name in pyshard-index.json to its path or URL."""

    @functools.cache
    def local_folder(relative: str) -> str:
        return os.path.join(os.path.normpath(os.path.join(folder, relative)), "")

    def locate(name: str) -> str:
        if (not folder or ":" in name) and (url := listed_url(manifest, name, folder, storage)):
            return url
        relative, slash, file = name.rpartition("/")
        return local_folder(relative + slash) + file

    return locate


def _read_manifest(manifest: str, storage: Storage) -> list[_Listing]:
    document = read_json(manifest, storage)
    try:
        if document["version"] != _core.INDEX_VERSION:
            raise ShardError(
                f"the index has format version {document['version']!r}, and this pyshard reads "
                f"version {_core.INDEX_VERSION}. Upgrade pyshard, or run "
                "`pyshard index --out` again",
                manifest,
            )
        segments = [_Listing(s["file"], s["shards"], s.get("seek")) for s in document["segments"]]
        if all(
            _is_file_name(file, SEGMENT_SUFFIX)
            and (seek is None or _is_file_name(seek, SEEK_SUFFIX))
            and isinstance(names, list)
            and all(isinstance(name, str) for name in names)
            for file, names, seek in segments
        ):
            return segments
    except (KeyError, TypeError):
        pass
    raise ShardError(
        "the index manifest is damaged. Run `pyshard index --out` again to rewrite it", manifest
    )


def _is_file_name(file: str, suffix: str) -> bool:
    return file == os.path.basename(file) and file.endswith(suffix)
