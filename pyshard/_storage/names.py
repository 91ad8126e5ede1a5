"""Every way of naming shards, resolved to a list of files."""

import contextlib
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

from pyshard._base.errors import ShardError, ShardNotFoundError, logger, warn
from pyshard._storage import globs, listings
from pyshard._storage.cache import PathLike
from pyshard._storage.files import head_of
from pyshard._storage.remote import urls
from pyshard._storage.remote.storage import Storage

Shards: TypeAlias = PathLike | Iterable[PathLike]

MANIFEST_NAME = "pyshard-index.json"
MANIFEST_FORMAT = "pyshard-index"
BRACE_LIMIT = 1_000_000
_TAR = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)
_LISTING = re.compile(r"\.(json|txt|list|lst)$", re.IGNORECASE)
_SIDE_FILE = re.compile(
    r"\.(parquet|arrow|jsonl|csv|tsv|md|idx|index|ya?ml|np[yz]|log|md5|sha\d+|py|sh)$|/[A-Z][A-Z\d]+$"
)
_SPLIT = re.compile(r"(.*\.json(?:\?[^#]*)?)#([\w.+-]+)")
_UNFINISHED = re.compile(r"\.tar(\.\w+)?\.(part|partial|crdownload|download|incomplete|aria2|tmp)$")
_BLANKS = " \t\r\n\ufeff\xa0"


@dataclass(frozen=True)
class Tar:
    path: str
    listed_count: int | None = None  # From a counts file.


@dataclass(frozen=True)
class Manifest:
    path: str


def resolve(shards: Shards, storage: Storage) -> list[Tar | Manifest]:
    """List what `shards` names, by absolute path or by `storage`'s name. Shards are not checked."""
    names = [name for pattern in listed("shards", shards) for name in _expand(pattern)]
    found = []
    for name in _without_side_files(names, storage):
        if (split := _SPLIT.fullmatch(name)) and not os.path.exists(name):
            file = storage.register(split[1]) if urls.is_url(name) else _local(split[1])
            found += _listing(file, storage, split[2])
        else:
            found += (_resolve_url if urls.is_url(name) else _resolve_one)(name, storage)
    return found


def listed(argument: str, names: Shards) -> tuple[str, ...]:
    """The paths and patterns that were given."""
    if isinstance(names, (str, os.PathLike)):
        names = [names]
    if not isinstance(names, Iterable) or isinstance(names, bytes):
        raise TypeError(f"{argument} must be a path, a pattern or a list of these, not {names!r}")
    for item in (names := list(names)):
        if not isinstance(item, (str, os.PathLike)):
            raise TypeError(f"each of {argument} must be a path or a pattern, not {item!r}")
        if not isinstance(item, str) and re.match(r"(https?|s3|gs|az|hf):/", os.fspath(item)):
            raise TypeError("a Path drops a slash of a URL; give the URL as a string")
    lines = tuple(line for name in names for line in _lines_of(os.fspath(name)))
    if not lines:
        raise ShardNotFoundError(
            "a shard's name is empty" if len(names) == 1 else f"the list of {argument} is empty"
        )
    return lines


def _lines_of(name: str) -> list[str]:
    """As `readlines` or `read` gives them."""
    if (name == name.strip(_BLANKS) != "" and "\n" not in name) or os.path.exists(name):
        return [name]
    if name.startswith(urls.PIPE):  # A command may have several lines.
        return [name]
    return list(filter(None, (line.strip(_BLANKS) for line in name.splitlines())))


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
    is_file = _TAR.search(path) or _LISTING.search(path)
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
    return _listing(name, storage) if _LISTING.search(urls.path_of(url)) else [Tar(name)]


def _resolve_one(name: str, storage: Storage) -> list[Tar | Manifest]:
    path = _local(name)
    if _is_glob(name, path):
        return _matches(name, storage)
    if not _TAR.search(path):  # Saves a system call for each shard of a long list.
        if os.path.isdir(path):
            return _choose(path, sorted(os.listdir(path)))
        if _LISTING.search(path) and not (os.path.isfile(path) and b"ustar" in head_of(path)[257:]):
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
    _warn_of_unfinished(paths)
    if tars := [path for path in paths if _TAR.search(path)]:
        return [Tar(path) for path in tars]
    return [item for path in paths for item in _resolve_one(path, storage)]


def _warn_of_unfinished(names: list[str]) -> None:
    if found := list(filter(_UNFINISHED.search, names)):
        warn(f"{len(found)} downloads of shards are unfinished, such as {found[0]}; finish them")


def _choose(folder: str, names: list[str]) -> list[Tar | Manifest]:
    _warn_of_unfinished(names)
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

    content = _content_of(path, storage)
    try:
        return json.loads(content, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise ShardError(f"this cannot be read as JSON: {error}", path) from error


def _listing(path: str, storage: Storage, split: str | None = None) -> list[Tar | Manifest]:
    if _is_json(path):
        content = read_json(path, storage)
        if isinstance(content, dict) and content.get("format") == MANIFEST_FORMAT:
            return [Manifest(path)]
        entries = listings.of_json(content, path, split)
    else:
        entries = listings.of_text(_content_of(path, storage), path)
    tars: list[Tar | Manifest] = []
    for entry, count in entries:
        for name in _expand(entry) if count is None else [entry]:
            if url := listed_url(path, name, storage):
                tars.append(Tar(url, count))
            else:
                found = _listed_path(path, name)
                tars += _matches(found, storage) if _is_glob(name, found) else [Tar(found, count)]
    return tars


def _listed_path(listing: str, name: str) -> str:
    """A relative path is meant from the file's folder or, as scripts write it, from here."""
    folder, name = os.path.dirname(listing), os.path.expanduser(name)
    places = [folder, os.getcwd(), *[os.path.dirname(folder)] * folder.endswith("/.nv-meta")]
    spellings = dict.fromkeys([name, name.replace("\\", "/")])
    paths = [
        _local(n if n.startswith("file:") else os.path.join(at, n))
        for n in spellings
        for at in places
    ]
    if len(set(paths)) == 1:
        return paths[0]
    return next((p for p in paths if os.path.exists(p) or glob.glob(p, recursive=True)), paths[0])


def _is_json(name: str) -> bool:
    return (
        (urls.path_of(name.partition("#")[0]) if urls.is_url(name) else name)
        .lower()
        .endswith(".json")
    )


def _content_of(path: str, storage: Storage) -> bytes:
    if urls.is_url(path):
        return storage.small_file(path)
    try:
        return Path(path).read_bytes()
    except FileNotFoundError:
        raise ShardNotFoundError("there is no such file", path) from None
    except (OSError, ValueError) as error:
        raise ShardError(f"this cannot be read: {error}", path) from error


def _without_side_files(names: list[str], storage: Storage) -> list[str]:
    """A shell's `dir/*` brings all that lies beside the tars."""
    tars = (
        {_local(name) for name in names if _TAR.search(name) and not urls.is_url(name)}
        if not all(map(_TAR.search, names))
        else set()
    )
    folders = set(map(os.path.dirname, tars))

    def is_beside(name: str) -> bool:
        if (
            urls.is_url(name)
            or _TAR.search(name)
            or os.path.dirname(path := _local(name)) not in folders
        ):
            return False
        if os.path.isfile(path) and not _LISTING.search(path):
            return bool(_SIDE_FILE.search(path))
        if not os.path.exists(path):
            return False
        try:
            found = _resolve_one(path, storage)
            own = {shard for source in found for shard in _shards_of(source, storage)}
        except ShardError:
            return True
        return bool(own & tars) or not any(map(_TAR.search, own))

    kept = [name for name in names if not (folders and is_beside(name))]
    if len(kept) < len(names):
        logger.info("left out %d names that lie beside the tars", len(names) - len(kept))
    return kept


def _shards_of(source: Tar | Manifest, storage: Storage) -> list[str]:
    if isinstance(source, Tar):
        return [source.path]
    try:
        segments, folder = read_json(source.path, storage)["segments"], os.path.dirname(source.path)
        return [os.path.normpath(os.path.join(folder, n)) for s in segments for n in s["shards"]]
    except (KeyError, TypeError):
        return []
