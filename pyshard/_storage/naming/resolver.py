"""Resolves local and remote names of files, folders, globs and shard lists to single files."""

import contextlib
import functools
import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pyshard._base.errors import ShardError, ShardNotFoundError, logger, warn
from pyshard._storage import urls
from pyshard._storage.file_types import read_head
from pyshard._storage.naming import energon
from pyshard._storage.naming.lists import (
    ALL_SPLITS,
    LIST_NAME,
    TABLE_FORMATS,
    Entry,
    list_format,
    parse_json_list,
    read_json,
    read_line_list,
)
from pyshard._storage.naming.parts import check_listed_parts, check_named_parts
from pyshard._storage.naming.patterns import (
    MAX_SHARDS,
    TAR_NAME,
    Shards,
    check_expansion,
    expand_braces,
    expand_patterns,
    local_path,
    too_many_shards,
    without_secrets,
)
from pyshard._storage.storage import Storage
from pyshard._storage.stores.store import WILDCARD

MANIFEST_NAME = "pyshard-index.json"
MANIFEST_FORMAT = "pyshard-index"

_NAME_WITH_SPLIT = re.compile(
    r"(.*\.(?:jsonl?|ndjson|csv|tsv|yaml|txt|li?st)(?:\.gz)?(?:\?[^#]*)?)#([\w.+-]+)"
)
# The names that an unfinished download or `split` leaves, and those of unsupported formats.
_UNFINISHED_NAME = re.compile(
    r"(.*\.tar(?:\.\w+)??)(\.(?:part\w*|crdownload|download|incomplete|aria2|tmp|lz4|\d+)|\?.*)"
)
_WRITER_PART_NAME = re.compile(r".*/\.[0-9a-f]{32}\.\w{8}\.part")
_SIDECAR_NAME = re.compile(
    r"\.(parquet|arrow|md|idx|index|ya?ml|np[yz]|log|md5|sha\d+|py|sh)$"
    r"|/(README|LICEN[CS]E|\w+SUMS|_SUCCESS)$"
)


@dataclass(frozen=True)
class Tar:
    path: str
    listed_count: int | None = None  # The number of samples according to a shard list.


@dataclass(frozen=True)
class Manifest:
    path: str


def resolve(shards: Shards, storage: Storage) -> list[Tar | Manifest]:
    """Expand the `shards` argument to a list of tars and manifests, without opening the tars.

    A manifest is the pyshard-index.json file that `pyshard index --out` writes. Local paths are
    made absolute, and URLs are stripped of their secrets by `Storage.register`.
    """
    found = []
    for name in _without_sidecars(list(expand_patterns("shards", shards)), storage):
        if (split := _NAME_WITH_SPLIT.fullmatch(name)) and not os.path.lexists(name):
            file = storage.register(split[1]) if urls.is_url(name) else local_path(split[1])
            found += _resolve_list(file, storage, split[2])
        else:
            found += _resolve_name(name, storage)
        if len(found) > MAX_SHARDS:
            raise too_many_shards(without_secrets(name))
    check_named_parts(source.path for source in found)
    return found


def resolve_files(names: Shards, storage: Storage, suffix: re.Pattern[str], noun: str) -> list[str]:
    """Expand paths, folders and globs to a list of files that are not shards, such as CSV tables.

    From a folder or a glob, this takes the files that match `suffix`. `noun` is what error messages
    call these files.
    """
    found: list[str] = []
    for name in expand_patterns(noun, names):
        kind, files = _find(name, storage, suffix)
        matching = [file for file in files if suffix.search(file) and not _is_hidden(file)]
        if kind == "folder" and not matching:
            raise ShardNotFoundError(
                f"this folder contains no {noun}; to search its subfolders, use a glob with **",
                without_secrets(name),
            )
        found += map(storage.register, matching or files)
    return found


def _find(
    name: str, storage: Storage, suffix: re.Pattern[str]
) -> tuple[Literal["file", "folder", "glob"], list[str]]:
    """Return whether `name` is a file, a folder or a glob, and the paths or URLs of its files.

    To save a request, a URL that matches `suffix` is assumed to be a file.
    """
    is_remote = urls.is_url(name)
    location = name if is_remote else local_path(name)
    if is_remote:
        storage.register(name)  # This rejects invalid URLs.
    if _is_glob(name, location):
        return "glob", _glob(name, storage)
    path = urls.path_of(name) if is_remote else location
    is_file = TAR_NAME.search(path) or (is_remote and suffix.search(path))
    if not is_file and (files := storage.list_folder(location)) is not None:
        return "folder", files
    return "file", [location]


def _is_glob(name: str, location: str) -> bool:
    if not WILDCARD.search(name) or name.startswith(urls.PIPE):
        return False
    if not urls.is_url(location):
        return not os.path.lexists(location)
    path = urls.path_of(location)
    return "*" in path if urls.is_http(location) else bool(WILDCARD.search(path))


def _glob(pattern: str, storage: Storage) -> list[str]:
    if urls.is_url(pattern):
        matches = storage.glob(pattern)
    else:
        local = local_path(pattern) if pattern.startswith("file:") else os.path.expanduser(pattern)
        matches = [local_path(os.path.join(os.curdir, path)) for path in storage.glob(local)]
    if not matches:
        cause = "no file matches this pattern"
        if "[" in pattern:
            cause += ". In a pattern, [...] matches one character; for a [ in a name, write [[]"
        raise ShardNotFoundError(cause, pattern)
    return sorted(matches)


def _is_hidden(path: str) -> bool:
    return path.rpartition("/")[2].startswith(".")


def _resolve_name(name: str, storage: Storage, split: str | None = None) -> list[Tar | Manifest]:
    if urls.is_http(name) and urls.name_of(name).endswith("/"):
        with contextlib.suppress(ShardError):  # `_find` then explains that HTTP cannot list files.
            return _resolve_file(urls.join(name, MANIFEST_NAME), storage)
    kind, files = _find(name, storage, LIST_NAME)
    if kind == "file":
        return _resolve_file(files[0], storage, split)
    location = name.rstrip("/") if urls.is_url(name) or kind == "glob" else local_path(name)
    _check_unfinished(files, location)
    if tars := [f for f in files if TAR_NAME.search(f) and (kind == "glob" or not _is_hidden(f))]:
        # The listing of a bucket shows no subfolders, but Energon also writes .idx files.
        is_energon = any(file.endswith(("/.nv-meta", ".tar.idx")) for file in files)
        if kind == "folder" and is_energon:
            info = f"{location}/.nv-meta/.info.json"
            return _energon_split(info, storage, split) or list(map(Tar, tars))
        return list(map(Tar, tars))
    if kind == "glob":  # Only a local glob can match folders.
        resolve_match = _resolve_file if urls.is_url(name) else _resolve_name
        return [source for file in files for source in resolve_match(file, storage)]
    if (manifest := os.path.join(location, MANIFEST_NAME)) in files:
        return [Manifest(manifest)]
    raise ShardNotFoundError(
        f"this folder contains no tar files. To search its subfolders, use '{location}/**/*.tar'. "
        "To create shards from image files, run `pyshard pack`",
        location,
    )


def _resolve_file(file: str, storage: Storage, split: str | None = None) -> list[Tar | Manifest]:
    name = storage.register(file)
    if urls.is_url(file):
        is_list = not file.startswith(urls.PIPE) and bool(LIST_NAME.search(urls.path_of(file)))
    else:
        is_list = bool(LIST_NAME.search(file)) and not (
            os.path.isfile(file) and b"ustar" in read_head(file)[257:]
        )
    is_list = is_list or _is_energon_file(name, storage)
    return _resolve_list(name, storage, split) if is_list else [Tar(name)]


def _check_unfinished(files: list[str], location: str) -> None:
    """Raise an error if a folder or a glob would skip a shard whose download did not finish."""
    check_listed_parts(files)
    present = set(files)
    others = [file for file in files if not TAR_NAME.search(file)]
    unfinished = [
        file
        for file in others
        if (found := _UNFINISHED_NAME.fullmatch(os.path.basename(file)))
        and not _is_hidden(file)
        # aria2 writes to the tar itself, and deletes its control file when it is done.
        and (file.removesuffix(found[2]) not in present or found[2] == ".aria2")
    ]
    if unfinished:
        raise ShardError(
            f"{len(unfinished):,} files look like shards that are unfinished or misnamed, such as "
            f"{unfinished[0]}. Finish downloading them or rename them. To use only the other "
            "shards, pass a glob that ends in *.tar",
            location,
        )
    if parts := list(filter(_WRITER_PART_NAME.fullmatch, others)):
        warn(
            f"{location} has {len(parts):,} unfinished shards, such as "
            f"{os.path.basename(parts[0])}, whose samples are not in the dataset. A pyshard.Writer "
            "is still writing them, or was killed. If it was killed, write its samples again and "
            "delete that file"
        )


# Sidecar files: the tables, indexes and notes that a shell's `folder/*` passes along with the tars.


def _without_sidecars(names: list[str], storage: Storage) -> list[str]:
    if all(map(TAR_NAME.search, names)):
        return names
    paths = {name: local_path(name) for name in names if not urls.is_url(name)}
    tars = set(filter(TAR_NAME.search, paths.values()))
    folders = set(map(os.path.dirname, tars))
    sidecars = {
        name
        for name, path in paths.items()
        if path not in tars
        and os.path.dirname(path) in folders
        and _is_sidecar(path, tars, storage)
    }
    if sidecars:
        logger.info("ignored %d files and folders that are next to the tars", len(sidecars))
    return [name for name in names if name not in sidecars]


def _is_sidecar(path: str, tars: set[str], storage: Storage) -> bool:
    """Return True if a path that was given along with `tars` holds no other shards.

    Such a file or folder can be ignored. If it is unreadable and may hold other shards, this
    returns False, so that the caller tries to open it and reports the error.
    """
    is_folder = os.path.isdir(path)
    if not is_folder and not (os.path.isfile(path) and LIST_NAME.search(path)):
        return os.path.isfile(path) and bool(_SIDECAR_NAME.search(path))
    is_table = not is_folder and list_format(path) in TABLE_FORMATS
    if is_table and not re.search(rb"\.tar|\.tgz|shard", read_head(path), re.IGNORECASE):
        return True  # A table of metadata may be large, so it is not read.
    try:
        shards = set(_all_shards_in(path, storage))
    except (ShardError, KeyError, TypeError):
        if is_folder:
            return not any(TAR_NAME.search(n) for *_, names in os.walk(path) for n in names)
        with open(path, "rb") as file:
            return is_table or b'.tar"' not in file.read(1 << 20)
    others = [shard for shard in shards - tars if urls.is_url(shard) or os.path.isfile(shard)]
    names_no_tars = not any(map(TAR_NAME.search, shards))
    return not others and (is_table or bool(shards & tars) or names_no_tars)


def _all_shards_in(path: str, storage: Storage) -> Iterator[str]:
    """Yield the shards that a local folder holds or a file lists, whatever their split."""
    for source in _resolve_name(path, storage, ALL_SPLITS):
        if isinstance(source, Tar):
            yield source.path
            continue
        folder = os.path.dirname(source.path)
        for segment in read_json(source.path, storage).get("segments", ()):
            yield from (os.path.normpath(os.path.join(folder, name)) for name in segment["shards"])


# Shard lists: finding the files that their entries name.


def listed_url(listing: str, entry: str, folder: str, storage: Storage) -> str | None:
    """Return the URL, without secrets, of a shard that the file `listing` names as `entry`.

    Returns None if the shard is a local file. `folder` is the folder that the relative paths in a
    local `listing` start from.
    """
    if entry.startswith(urls.PIPE):
        if not urls.is_url(listing) and os.path.lexists(os.path.join(folder, entry)):
            return None
        raise ShardError(
            "this file lists a pipe: command, but commands run only when you pass them yourself",
            listing,
        )
    if not urls.is_url(listing):
        return storage.register(entry) if urls.is_url(entry) else None
    if not urls.is_url(entry):
        return storage.register(urls.join(storage.url_of(listing), entry))
    if urls.origin_of(entry) != urls.origin_of(listing):
        raise ShardError(
            f"this file lists shards on another host, {urls.origin_of(entry)}, which would be sent "
            "your credentials; if you trust that host, download the file and pass its local path",
            listing,
        )
    return storage.register(entry)


def _is_energon_file(name: str, storage: Storage) -> bool:
    path = urls.path_of(storage.url_of(name)) if urls.is_url(name) else name
    return not name.startswith(urls.PIPE) and bool(energon.METADATA_NAME.search(path))


def _energon_split(file: str, storage: Storage, split: str | None) -> list[Tar | Manifest]:
    """Return the shards of a split, or none if no splits are defined in the folder of `file`."""
    if split == ALL_SPLITS or not (found := energon.split_shards(file, split, storage)):
        return []
    listing, names = found
    if urls.is_url(listing):
        return [Tar(storage.register(urls.join(file, f"../{name}"))) for name in names]
    return [Tar(_listed_path(os.path.dirname(os.path.dirname(listing)), name)) for name in names]


def _resolve_list(path: str, storage: Storage, split: str | None) -> list[Tar | Manifest]:
    if _is_energon_file(path, storage):
        file = storage.url_of(path) if urls.is_url(path) else path
        if chosen := _energon_split(file, storage, split):
            return chosen
    if list_format(path) == "json":
        content = read_json(path, storage)
        if isinstance(content, dict) and content.get("format") == MANIFEST_FORMAT:
            return [Manifest(path)]
        entries = parse_json_list(content, path, split)
    else:
        entries = read_line_list(path, storage, split)
    if list_format(path) == "jsonl" and not urls.is_url(path):
        # Early versions of open_lm list the file shard_0001.tar as "0001".
        beside, first = os.path.dirname(path), entries[0][0]
        if [os.path.lexists(f"{beside}/{prefix}{first}") for prefix in ("", "shard_")] == [0, 1]:
            entries = [(f"shard_{name}", count) for name, count in entries]
    check_expansion((entry for entry, _ in entries), path)
    folder = "" if urls.is_url(path) else _base_folder(path, entries)

    @functools.cache
    def tars_matching(name: str) -> list[Tar]:
        pattern = _listed_path(glob.escape(folder), name)
        if not (matches := list(filter(TAR_NAME.search, _glob(pattern, storage)))):
            raise ShardNotFoundError("no tar matches this pattern", pattern)
        return list(map(Tar, matches))

    tars: list[Tar | Manifest] = []
    for entry, count in entries:
        for name in _expand_entry(entry, count, folder):
            if url := listed_url(path, name, folder, storage):
                tars.append(Tar(url, count))
            elif count is None and _is_glob(name, _listed_path(folder, name)):
                tars += tars_matching(name)
            else:
                tars.append(Tar(_listed_path(folder, name), count))
            if len(tars) > MAX_SHARDS:
                raise too_many_shards(path)
    return tars


def _expand_entry(entry: str, count: int | None, folder: str) -> list[str]:
    names = list(expand_braces(entry)) if count is None else [entry]
    is_file = folder and names != [entry] and os.path.lexists(os.path.join(folder, entry))
    return [entry] if is_file else names


def _base_folder(listing: str, entries: list[Entry]) -> str:
    """Return the folder that the relative paths in a local file of shard paths start from.

    It is that file's own folder, unless none of the shards are there and some are in the working
    directory. All paths use the same folder, so that a missing shard is never replaced by another
    of the same name.
    """
    folder = os.path.dirname(listing)
    relative = [item for item in entries if not re.match(r"[/~]|file:/|[\w+.-]+://", item[0])]

    def has_any(base: str) -> bool:
        return any(
            os.path.lexists(_listed_path(base, name))
            or glob.glob(_listed_path(glob.escape(base), name), recursive=True)
            for entry, count in relative
            for name in _expand_entry(entry, count, base)
        )

    if not relative or has_any(folder):
        return folder
    if os.path.basename(folder) == ".nv-meta":  # Energon keeps its list in a subfolder.
        return os.path.dirname(folder)
    are_bare = not any("/" in entry for entry, _ in relative)
    if are_bare and any(map(TAR_NAME.search, os.listdir(folder))):
        return folder  # The list describes the shards next to it, and these are missing.
    return os.getcwd() if has_any(os.getcwd()) else folder


def _listed_path(folder: str, name: str) -> str:
    if name.startswith("file:/"):
        return local_path(name)
    path = os.path.join(folder, os.path.expanduser(name))
    if "\\" in name and not os.path.lexists(path):  # The list was written on Windows.
        path = os.path.join(folder, os.path.expanduser(name.replace("\\", "/")))
    return local_path(path)
