"""Every way of naming shards, resolved to a list of files."""

import glob
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote, urlsplit

import braceexpand

from pyshard._base.errors import ShardError, ShardNotFoundError
from pyshard._storage import globs
from pyshard._storage.cache import PathLike
from pyshard._storage.remote import urls
from pyshard._storage.remote.storage import Storage

Shards: TypeAlias = PathLike | Iterable[PathLike]

MANIFEST_NAME = "pyshard-index.json"
MANIFEST_FORMAT = "pyshard-index"
BRACE_LIMIT = 1_000_000
_TAR = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|tbz2?|txz)$", re.IGNORECASE)


@dataclass(frozen=True)
class Tar:
    path: str
    listed_count: int | None = None  # From a counts file.


@dataclass(frozen=True)
class Manifest:
    path: str


def resolve(shards: Shards, storage: Storage) -> list[Tar | Manifest]:
    """List what `shards` names, by absolute path or by `storage`'s name. Shards are not checked."""
    return [
        item
        for pattern in listed("shards", shards)
        for name in _expand(pattern)
        for item in (_resolve_url if urls.is_url(name) else _resolve_one)(name, storage)
    ]


def listed(argument: str, names: Shards) -> tuple[str, ...]:
    """The paths and patterns that were given."""
    if isinstance(names, (str, os.PathLike)):
        names = [names]
    if not isinstance(names, Iterable) or isinstance(names, bytes):
        raise TypeError(f"{argument} must be a path, a pattern or a list of these, not {names!r}")
    for item in (names := list(names)):
        if not isinstance(item, (str, os.PathLike)):
            raise TypeError(f"each of {argument} must be a path or a pattern, not {item!r}")
    if not names:
        raise ShardNotFoundError(f"the list of {argument} is empty")
    return tuple(os.fspath(name) for name in names)


def shown(pattern: str) -> str:
    """Without its secrets."""
    return urls.name_of(pattern) if pattern.startswith(urls.PIPE) else urls.scrub(pattern)


def files_named(names: Shards, storage: Storage, kind: re.Pattern[str], noun: str) -> list[str]:
    """As `resolve`, for other files. Of a folder or a glob, it takes those that are of `kind`."""
    found = []
    for name in (name for pattern in listed(noun, names) for name in _expand(pattern)):
        files, is_folder = _files_of(name, storage, kind)
        fitting = [f for f in files if kind.search(f) and not os.path.basename(f).startswith(".")]
        if is_folder and not fitting:
            raise ShardNotFoundError(
                f"this folder holds no {noun}; for those in folders below it, use a glob with **",
                shown(name),
            )
        found += [storage.register(f) if urls.is_url(f) else f for f in fitting or files]
    return found


def _files_of(name: str, storage: Storage, kind: re.Pattern[str]) -> tuple[list[str], bool]:
    """Those that it may mean, and whether they are a folder's."""
    if not urls.is_url(name):
        if os.path.isdir(path := _local(name)):
            return [os.path.join(path, each) for each in sorted(os.listdir(path))], True
        return (_glob(name) if _is_glob(name, path) else [path]), False
    registered = storage.register(name)
    if name.startswith(urls.PIPE):
        return [name], False
    if globs.is_glob(name):
        return globs.matches(name, storage), False
    if kind.search(urls.path_of(name)) or (urls.is_http(name) and not registered.endswith("/")):
        return [name], False
    files = storage.files_in(name, recursive=False)
    return (files, True) if files or name.endswith("/") else ([name], False)


def _expand(pattern: str) -> Iterator[str]:
    if ("::" not in pattern and "{" not in pattern) or os.path.exists(pattern):
        yield pattern
        return
    for part in re.split(r"::(?![0-9a-fA-F:]*\])", pattern):  # Not within an IPv6 address.
        names: list[str] = []
        shown = urls.name_of(part) if urls.is_url(part) else part
        ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?\d+)?\}", part)
        # A range is held in memory whole, so a long one is refused before it is expanded.
        too_long = any(abs(int(last) - int(first)) >= BRACE_LIMIT for first, last in ranges)
        try:
            if not too_long:
                expanded = braceexpand.braceexpand(part, escape=False)
                names = list(itertools.islice(expanded, BRACE_LIMIT + 1))
        except ValueError:
            raise ShardError("the pattern's braces are unbalanced", shown) from None
        if too_long or len(names) > BRACE_LIMIT:
            raise ShardError(f"the brace pattern is over the limit of {BRACE_LIMIT} shards", shown)
        yield from names


def _local(name: str) -> str:
    if not name:
        raise ShardNotFoundError("a shard's name is empty")
    if name.startswith("file:"):
        name = unquote(urlsplit(name).path)
    name = os.path.expanduser(name)
    # After a symbolic link, only the file system knows where ".." leads.
    folder, dots, rest = name.rpartition("../")
    if dots and (not folder or folder.endswith("/")):
        name = os.path.join(os.path.realpath(folder + dots), rest)
    return os.path.abspath(name)


def _resolve_url(url: str, storage: Storage) -> list[Tar | Manifest]:
    name = storage.register(url)
    if url.startswith(urls.PIPE):
        return [Tar(name)]
    path = urls.path_of(url)
    if globs.is_glob(url):
        found = globs.matches(url, storage)
        tars = [url for url in found if _TAR.search(url)]
        return [item for url in tars or found for item in _resolve_file(url, storage)]
    is_file = _TAR.search(path) or path.lower().endswith(".json")
    if is_file or (urls.is_http(url) and not name.endswith("/")):
        return _resolve_file(url, storage)
    files = storage.files_in(url, recursive=False)
    if not files and not url.endswith("/"):
        return [Tar(name)]
    return _choose(url.rstrip("/"), [url.rpartition("/")[2] for url in files])


def _resolve_file(url: str, storage: Storage) -> list[Tar | Manifest]:
    name = storage.register(url)
    return _listing(name, storage) if urls.path_of(url).lower().endswith(".json") else [Tar(name)]


def _resolve_one(name: str, storage: Storage) -> list[Tar | Manifest]:
    path = _local(name)
    if _is_glob(name, path):
        return _matches(name, storage)
    if not _TAR.search(path):  # Saves a system call for each shard of a long list.
        if os.path.isdir(path):
            return _choose(path, sorted(os.listdir(path)))
        if path.lower().endswith(".json"):
            return _listing(path, storage)
    return [Tar(path)]


def _is_glob(name: str, path: str) -> bool:
    return bool(re.search(r"[*?[]", name)) and not os.path.exists(path)


def _glob(pattern: str) -> list[str]:
    local = _local(pattern) if pattern.startswith("file:") else os.path.expanduser(pattern)
    if paths := sorted(map(_local, glob.glob(local, recursive=True))):
        return paths
    raise ShardNotFoundError("no file matches this pattern", pattern)


def _matches(pattern: str, storage: Storage) -> list[Tar | Manifest]:
    paths = _glob(pattern)
    if tars := [path for path in paths if _TAR.search(path)]:
        return [Tar(path) for path in tars]
    return [item for path in paths for item in _resolve_one(path, storage)]


def _choose(folder: str, names: list[str]) -> list[Tar | Manifest]:
    if tars := [name for name in names if _TAR.search(name) and not name.startswith(".")]:
        return [Tar(os.path.join(folder, name)) for name in tars]
    if MANIFEST_NAME in names:
        return [Manifest(os.path.join(folder, MANIFEST_NAME))]
    raise ShardNotFoundError(
        f"this folder holds no tar; for those in folders below it, use '{folder}/**/*.tar'", folder
    )


def listed_url(listing: str, entry: str, storage: Storage) -> str | None:
    """The name of what a manifest or a counts file lists, unless that is a local file."""
    if entry.startswith(urls.PIPE):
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

    content = storage.small_file(path) if urls.is_url(path) else None
    try:
        content = Path(path).read_bytes() if content is None else content
        return json.loads(content, object_pairs_hook=without_repeats)
    except FileNotFoundError:
        raise ShardNotFoundError("there is no such file", path) from None
    except (OSError, ValueError, RecursionError) as error:
        raise ShardError(f"this cannot be read as JSON: {error}", path) from error


def _listing(path: str, storage: Storage) -> list[Tar | Manifest]:
    content = read_json(path, storage)
    if isinstance(content, dict) and content.get("format") == MANIFEST_FORMAT:
        return [Manifest(path)]
    if not isinstance(content, dict) or not content:
        raise ShardError('expected shard paths with their counts, as {"0.tar": 1000}', path)
    tars: list[Tar | Manifest] = []
    for name, count in content.items():
        if not re.fullmatch(r"\d{1,18}(\.0*)?", str(count).strip()):
            raise ShardError(f"the count of {name!r} is {count!r}, not a whole number", path)
        if url := listed_url(path, name, storage):
            tars.append(Tar(url, int(float(count))))
            continue
        # A relative path is meant from the file's folder or, as scripts write it, from here.
        beside = _local(os.path.join(os.path.dirname(path), name))
        here = _local(name)
        use_here = here != beside and not os.path.exists(beside) and os.path.exists(here)
        tars.append(Tar(here if use_here else beside, int(float(count))))
    return tars
