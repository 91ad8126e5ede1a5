"""Names as users give them: lists, lines, braces, globs and paths."""

import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import TypeAlias
from urllib.parse import quote, unquote, urlsplit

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
    """The paths and patterns that were given, as strings that can be passed in again.

    An existing file or a `Path` is spelled so that it can never be taken for a command.
    """
    if isinstance(names, (str, os.PathLike)):
        names = [names]
    if not isinstance(names, Iterable) or isinstance(names, bytes):
        raise TypeError(f"{argument} must be a path, a pattern or a list of these, not {names!r}")
    lines: list[str] = []
    for item in (names := list(names)):
        if isinstance(item, str):
            lines += _lines_of(item)
        elif isinstance(item, os.PathLike):
            lines.append(_spelling_of_path(os.fspath(item)))
        else:
            raise TypeError(f"each of {argument} must be a path or a pattern, not {item!r}")
    if not lines:
        raise ShardNotFoundError(
            "a shard's name is empty" if len(names) == 1 else f"the list of {argument} is empty"
        )
    return tuple(lines)


def _spelling_of_path(path: str) -> str:
    """A `Path` may have braces and wildcards, but is never split and is always local."""
    if re.match(r"(https?|s3|gs|az|hf):/", path):
        raise TypeError("a Path drops a slash of a URL; give the URL as a string")
    if (path.startswith(urls.PIPE) or "::" in path or "\n" in path) and not _exists(path):
        return "file:" + quote(path, safe="/{},*[]", errors="surrogateescape")
    return _prefer_file(path)


def _lines_of(text: str) -> list[str]:
    """Accepts what `readlines` or `read` returns for a file of names."""
    if (text == text.strip(_BLANKS) != "" and "\n" not in text) or _exists(text):
        return [_prefer_file(text)]
    lines = [_prefer_file(line.strip(_BLANKS)) for line in text.splitlines() if line.strip(_BLANKS)]
    if text.startswith(urls.PIPE) and lines[0].startswith(urls.PIPE):
        return [text]  # A command may have several lines.
    _refuse_embedded_commands(lines[0] if lines else "", lines)
    return lines


def _exists(name: str) -> bool:
    return os.path.lexists(os.path.expanduser(name))


def _prefer_file(name: str) -> str:
    return f"./{name}" if name.startswith((urls.PIPE, "file:")) and _exists(name) else name


def _refuse_embedded_commands(text: str, names: list[str]) -> None:
    """Text that starts as a path or a URL may come from a listing, so it never runs a command."""
    if not text.startswith(urls.PIPE) and any(name.startswith(urls.PIPE) for name in names):
        raise ShardError(
            "a pipe: command runs only if the string starts with it. To combine commands with "
            "other shards, pass a list in which each command is a separate string",
            shown(text.partition(urls.PIPE)[0]),
        )


def names_in(argument: str, given: Shards) -> Iterator[str]:
    """Each name that the user gave, after `::` and braces are expanded."""
    for pattern in listed(argument, given):
        if ("::" not in pattern and "{" not in pattern) or _exists(pattern):
            yield pattern
            continue
        names = list(map(_prefer_file, expanded(pattern)))
        _refuse_embedded_commands(pattern, names)
        yield from names


def shown(pattern: str) -> str:
    """Without its secrets."""
    return urls.name_of(pattern) if pattern.startswith(urls.PIPE) else urls.scrub(pattern)


def expanded(pattern: str) -> Iterator[str]:
    """Split at `::` and expand braces, without looking at any file."""
    if "::" not in pattern and "{" not in pattern:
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
        name = unquote(urlsplit(name).path, errors="surrogateescape")
    name = os.path.expanduser(name)
    # After a symbolic link, only the file system knows where ".." leads.
    folder, dots, rest = name.rpartition("../")
    if dots and (not folder or folder.endswith("/")):
        name = os.path.join(os.path.realpath(folder + dots), rest)
    return os.path.abspath(name)


def is_glob(name: str, path: str) -> bool:
    return bool(re.search(r"[*?[]", name)) and not os.path.lexists(path)


def globbed(pattern: str) -> list[str]:
    local = local_path(pattern) if pattern.startswith("file:") else os.path.expanduser(pattern)
    matches = glob.glob(local, recursive=True)
    if paths := sorted(local_path(os.path.join(os.curdir, match)) for match in matches):
        return paths
    raise ShardNotFoundError("no file matches this pattern", pattern)


def files_named(names: Shards, storage: Storage, kind: re.Pattern[str], noun: str) -> list[str]:
    """As `resolve`, for other files. Of a folder or a glob, it takes those that are of `kind`."""
    found = []
    for name in names_in(noun, names):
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
