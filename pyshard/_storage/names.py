"""Every way of naming shards, resolved to a list of files."""

import contextlib
import functools
import glob
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyshard._base.errors import ShardError, ShardNotFoundError, warn
from pyshard._storage import globs, listings
from pyshard._storage.files import head_of
from pyshard._storage.patterns import (
    LISTING_NAME,
    TAR_NAME,
    Shards,
    expanded,
    globbed,
    is_glob,
    local_path,
    names_in,
)
from pyshard._storage.remote import urls
from pyshard._storage.remote.storage import Storage
from pyshard._storage.side_files import without_side_files

MANIFEST_NAME = "pyshard-index.json"
MANIFEST_FORMAT = "pyshard-index"
_SPLIT = re.compile(r"(.*\.json(?:\?[^#]*)?)#([\w.+-]+)")
# What an unfinished download or `split` leaves, and formats that cannot be read.
_UNFINISHED = re.compile(
    r"(.*\.tar(?:\.\w+)??)(\.(?:part\w*|crdownload|download|incomplete|aria2|tmp|lz4|\d+)|\?.*)"
)
_WRITERS_FILE = re.compile(r"\.[0-9a-f]{32}\.\w{8}\.part")


@dataclass(frozen=True)
class Tar:
    path: str
    listed_count: int | None = None  # From a counts file.


@dataclass(frozen=True)
class Manifest:
    path: str


def resolve(shards: Shards, storage: Storage) -> list[Tar | Manifest]:
    """List what `shards` names, by absolute path or by `storage`'s name. Shards are not checked."""
    names = list(names_in("shards", shards))
    found = []
    for name in without_side_files(names, functools.partial(_shards_at, storage)):
        if (split := _SPLIT.fullmatch(name)) and not os.path.lexists(name):
            file = storage.register(split[1]) if urls.is_url(name) else local_path(split[1])
            found += _listing(file, storage, split[2])
        else:
            found += (_resolve_url if urls.is_url(name) else _resolve_one)(name, storage)
    return found


def _resolve_url(url: str, storage: Storage) -> list[Tar | Manifest]:
    name = storage.register(url)
    if url.startswith(urls.PIPE):
        return [Tar(name)]
    path = urls.path_of(url)
    if globs.is_glob(url):
        found = globs.matches(url, storage)
        tars = [url for url in found if TAR_NAME.search(url)]
        return [item for url in tars or found for item in _resolve_file(url, storage)]
    is_file = TAR_NAME.search(path) or LISTING_NAME.search(path)
    if is_file or (urls.is_http(url) and not name.endswith("/")):
        return _resolve_file(url, storage)
    if urls.is_http(url):
        with contextlib.suppress(ShardError):  # The next line then says what HTTP can't do.
            return _resolve_file(urls.beside(url, MANIFEST_NAME), storage)
    files = storage.files_in(url, recursive=False)
    if not files and path and not url.endswith("/"):
        return [Tar(name)]
    return _choose(url.rstrip("/"), [url.rpartition("/")[2] for url in files])


def _resolve_file(url: str, storage: Storage) -> list[Tar | Manifest]:
    name = storage.register(url)
    return _listing(name, storage) if LISTING_NAME.search(urls.path_of(url)) else [Tar(name)]


def _resolve_one(name: str, storage: Storage, split: str | None = None) -> list[Tar | Manifest]:
    path = local_path(name)
    if is_glob(name, path):
        return _matches(name, storage)
    if not TAR_NAME.search(path):  # Saves a system call for each shard of a long list.
        if os.path.isdir(path):
            return _choose(path, sorted(os.listdir(path)))
        if LISTING_NAME.search(path) and not (
            os.path.isfile(path) and b"ustar" in head_of(path)[257:]
        ):
            return _listing(path, storage, split)
    return [Tar(path)]


def _matches(pattern: str, storage: Storage) -> list[Tar | Manifest]:
    paths = globbed(pattern)
    _check_finished(paths, pattern)
    if tars := [path for path in paths if TAR_NAME.search(path)]:
        return [Tar(path) for path in tars]
    return [item for path in paths for item in _resolve_one(path, storage)]


def _check_finished(names: list[str], place: str) -> None:
    """Refuse to pass over a shard of a folder or a glob because its download did not finish."""
    present = set(names)
    unfinished = [
        name
        for name in names
        if (found := _UNFINISHED.fullmatch(name))
        and not name.startswith(".")
        and not TAR_NAME.search(name)
        # aria2 writes to the tar itself, and deletes its control file when it is done.
        and (found[1] not in present or found[2] == ".aria2")
    ]
    if unfinished:
        raise ShardError(
            f"{len(unfinished):,} files look like shards that are unfinished or misnamed, such as "
            f"{unfinished[0]}. Finish or rename them; or, to use only the other shards, name those "
            "with a glob that ends in *.tar",
            place,
        )
    if written := list(filter(_WRITERS_FILE.fullmatch, names)):
        warn(
            f"{place} has {len(written):,} unfinished shards of writers that are still running or "
            f"were killed, such as {written[0]}. Their samples are not in the dataset. If a writer "
            "was killed, write its samples again and delete that file"
        )


def _choose(folder: str, names: list[str]) -> list[Tar | Manifest]:
    _check_finished(names, folder)
    if tars := [name for name in names if TAR_NAME.search(name) and not name.startswith(".")]:
        return [Tar(os.path.join(folder, name)) for name in tars]
    if MANIFEST_NAME in names:
        return [Manifest(os.path.join(folder, MANIFEST_NAME))]
    raise ShardNotFoundError(
        f"this folder holds no tar; for those in folders below it, use '{folder}/**/*.tar', and "
        "for loose images, `pyshard pack`",
        folder,
    )


def listed_url(listing: str, entry: str, folder: str, storage: Storage) -> str | None:
    """The name of a shard in a manifest or a list, or None if it is a local file.

    `folder` is where the relative paths of a local list start.
    """
    if entry.startswith(urls.PIPE):
        if not urls.is_url(listing) and os.path.lexists(os.path.join(folder, entry)):
            return None
        raise ShardError(
            "it lists a pipe: command, and those run only when you pass them yourself", listing
        )
    if not urls.is_url(listing):
        return storage.register(entry) if urls.is_url(entry) else None
    if not urls.is_url(entry):
        return storage.register(urls.beside(storage.url_of(listing), entry))
    if urls.origin_of(entry) != urls.origin_of(listing):
        raise ShardError(
            f"it lists shards at {urls.origin_of(entry)}, which would be sent your credentials; "
            "if you trust it, download it and give its path",
            listing,
        )
    return storage.register(entry)


def read_json(path: str, storage: Storage) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            raise ValueError("it has the same key twice")
        return mapping

    content = _content_of(path, storage)
    try:
        return json.loads(content, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise ShardError(f"this cannot be read as JSON: {error}", path) from error


def _listing(path: str, storage: Storage, split: str | None = None) -> list[Tar | Manifest]:
    if re.search(r"\.json(#\w+)?$", path, re.IGNORECASE):  # A query's hash may follow.
        content = read_json(path, storage)
        if isinstance(content, dict) and content.get("format") == MANIFEST_FORMAT:
            return [Manifest(path)]
        entries = listings.of_json(content, path, split)
    else:
        entries = listings.of_text(_content_of(path, storage), path)
    folder = "" if urls.is_url(path) else _base_folder(path, entries)
    tars: list[Tar | Manifest] = []
    for entry, count in entries:
        for name in _names_of_entry(entry, count, folder):
            if url := listed_url(path, name, folder, storage):
                tars.append(Tar(url, count))
            elif count is None and is_glob(name, _listed_path(folder, name)):
                tars += _tars_matching(_listed_path(glob.escape(folder), name))
            else:
                tars.append(Tar(_listed_path(folder, name), count))
    return tars


def _names_of_entry(entry: str, count: int | None, folder: str) -> list[str]:
    names = list(expanded(entry)) if count is None else [entry]
    is_file = folder and names != [entry] and os.path.lexists(os.path.join(folder, entry))
    return [entry] if is_file else names


def _tars_matching(pattern: str) -> list[Tar]:
    if tars := list(map(Tar, filter(TAR_NAME.search, globbed(pattern)))):
        return tars
    raise ShardNotFoundError("no tar matches this pattern", pattern)


def _base_folder(listing: str, entries: list[listings.Entry]) -> str:
    """The one folder that all the relative paths of a local list start from.

    It is the list's own folder, unless that has none of them and the working folder has some.
    Choosing for each path would replace a missing shard with another of the same name.
    """
    folder = os.path.dirname(listing)
    relative = [item for item in entries if not re.match(r"[/~]|file:/|[\w+.-]+://", item[0])]

    def has_any(base: str) -> bool:
        return any(
            os.path.lexists(_listed_path(base, name))
            or glob.glob(_listed_path(glob.escape(base), name), recursive=True)
            for entry, count in relative
            for name in _names_of_entry(entry, count, base)
        )

    if not relative or has_any(folder):
        return folder
    if os.path.basename(folder) == ".nv-meta":  # Energon keeps its list in a subfolder.
        return os.path.dirname(folder)
    are_bare = not any("/" in entry for entry, _ in relative)
    if are_bare and any(map(TAR_NAME.search, os.listdir(folder))):
        return folder  # The list describes the shards beside it, and these are missing.
    return os.getcwd() if has_any(os.getcwd()) else folder


def _listed_path(folder: str, name: str) -> str:
    if name.startswith("file:/"):
        return local_path(name)
    path = os.path.join(folder, os.path.expanduser(name))
    if "\\" in name and not os.path.lexists(path):  # The list was written on Windows.
        path = os.path.join(folder, os.path.expanduser(name.replace("\\", "/")))
    return local_path(path)


def _content_of(path: str, storage: Storage) -> bytes:
    if urls.is_url(path):
        return storage.small_file(path)
    try:
        return Path(path).read_bytes()
    except FileNotFoundError:
        raise ShardNotFoundError("there is no such file", path) from None
    except (OSError, ValueError) as error:
        raise ShardError(f"this cannot be read: {error}", path) from error


def _shards_at(storage: Storage, path: str) -> Iterator[str]:
    """With those that a manifest lists."""
    for source in _resolve_one(path, storage, listings.ALL_SPLITS):
        if isinstance(source, Tar):
            yield source.path
            continue
        folder = os.path.dirname(source.path)
        for segment in read_json(source.path, storage).get("segments", ()):
            yield from (os.path.normpath(os.path.join(folder, name)) for name in segment["shards"])
