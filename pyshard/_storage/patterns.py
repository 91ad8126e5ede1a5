"""Names as users give them: lists, lines, braces, globs and paths."""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import TypeAlias
from urllib.parse import unquote, urlsplit

import braceexpand

from pyshard._base.errors import ShardError, ShardNotFoundError
from pyshard._storage import globs
from pyshard._storage.cache import PathLike
from pyshard._storage.remote import urls
from pyshard._storage.remote.storage import Storage

Shards: TypeAlias = PathLike | Iterable[PathLike]

BRACE_LIMIT = 1_000_000
TAR_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)
LISTING_NAME = re.compile(r"\.(json|txt|list|lst)$", re.IGNORECASE)
_BLANKS = " \t\r\n\ufeff\xa0"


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


def expanded(pattern: str) -> Iterator[str]:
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
                every = braceexpand.braceexpand(part, escape=False)
                names = list(itertools.islice(every, BRACE_LIMIT + 1))
        except ValueError:
            raise ShardError("the pattern's braces are unbalanced", shown) from None
        if too_long or len(names) > BRACE_LIMIT:
            raise ShardError(f"the brace pattern is over the limit of {BRACE_LIMIT} shards", shown)
        yield from names


def local_path(name: str) -> str:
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


def is_glob(name: str, path: str) -> bool:
    return bool(re.search(r"[*?[]", name)) and not os.path.exists(path)


def globbed(pattern: str) -> list[str]:
    local = local_path(pattern) if pattern.startswith("file:") else os.path.expanduser(pattern)
    if paths := sorted(map(local_path, glob.glob(local, recursive=True))):
        return paths
    raise ShardNotFoundError("no file matches this pattern", pattern)


def files_named(names: Shards, storage: Storage, kind: re.Pattern[str], noun: str) -> list[str]:
    """As `resolve`, for other files. Of a folder or a glob, it takes those that are of `kind`."""
    found = []
    for name in (name for pattern in listed(noun, names) for name in expanded(pattern)):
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
        if os.path.isdir(path := local_path(name)):
            return [os.path.join(path, each) for each in sorted(os.listdir(path))], True
        return (globbed(name) if is_glob(name, path) else [path]), False
    registered = storage.register(name)
    if name.startswith(urls.PIPE):
        return [name], False
    if globs.is_glob(name):
        return globs.matches(name, storage), False
    if kind.search(urls.path_of(name)) or (urls.is_http(name) and not registered.endswith("/")):
        return [name], False
    files = storage.files_in(name, recursive=False)
    return (files, True) if files or name.endswith("/") else ([name], False)
