"""Parses the shard paths and patterns that users pass, such as "a-{00..99}.tar::b.tar"."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import TypeAlias
from urllib.parse import quote, unquote, urlsplit

import braceexpand

from pyshard._base.errors import ShardError, ShardNotFoundError
from pyshard._storage import urls
from pyshard._storage.cache import PathLike

Shards: TypeAlias = PathLike | Iterable[PathLike]

MAX_SHARDS = 5_000_000
TAR_NAME = re.compile(r"\.(tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|tzst)$", re.IGNORECASE)
_MAX_NAME_CHARACTERS = 1 << 30  # In all the names that patterns expand to.
_MAX_BRACE_DEPTH = 32
_BRACE_TOKEN = re.compile(
    r"\{(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?\d+)?\}|[{},]|[^{},]+", re.ASCII
)
_SEPARATOR = re.compile(r"::(?![0-9a-fA-F:]{0,45}\])")  # This skips IPv6 addresses.
_WHITESPACE = " \t\r\n\ufeff\xa0"
_EMPTY_NAME = "the name of a shard is empty; pass a path, a URL or a pattern"


def parse_patterns(argument: str, names: Shards) -> tuple[str, ...]:
    """Validate an argument that gives paths or patterns, and return them as a tuple of strings.

    The result can be parsed again without changing its meaning. An existing file or a `Path` is
    escaped so that it is never mistaken for a `pipe:` command. `argument` is the name of the
    parameter, for error messages.
    """
    if isinstance(names, (str, os.PathLike)):
        names = [names]
    if not isinstance(names, Iterable) or isinstance(names, bytes):
        raise TypeError(f"{argument} must be a path, a pattern or a list of these, not {names!r}")
    patterns: list[str] = []
    for item in (names := list(names)):
        if isinstance(item, str):
            patterns += _split_lines(item)
        elif isinstance(item, os.PathLike):
            patterns.append(_escape_path(os.fspath(item)))
        else:
            raise TypeError(f"each item of {argument} must be a path or a pattern, not {item!r}")
    if not patterns:
        empty_list = f"the list of {argument} is empty; pass at least one path, URL or pattern"
        raise ShardNotFoundError(_EMPTY_NAME if len(names) == 1 else empty_list)
    return tuple(patterns)


def expand_patterns(argument: str, given: Shards) -> Iterator[str]:
    """Yield the paths in an argument, split at `::` and with braces expanded. Wildcards stay."""
    patterns = parse_patterns(argument, given)
    check_expansion(pattern for pattern in patterns if "{" not in pattern or not _exists(pattern))
    for pattern in patterns:
        if ("::" not in pattern and "{" not in pattern) or _exists(pattern):
            yield pattern
            continue
        if not pattern.startswith(urls.PIPE) and (variable := re.search(r"\$\{\w+\}", pattern)):
            raise ShardNotFoundError(
                f"pyshard does not replace environment variables such as {variable[0]}; pass "
                "os.path.expandvars(pattern), or write the value in the pattern",
                _shown(pattern),
            )
        names = list(map(_prefer_file, expand_braces(pattern)))
        _reject_embedded_commands(pattern, names)
        yield from names


def expand_braces(pattern: str) -> Iterator[str]:
    """Split a pattern at `::` and expand its braces. Call `check_expansion` first."""
    if "::" not in pattern and "{" not in pattern:
        yield pattern
        return
    for part in _SEPARATOR.split(pattern):
        try:
            yield from braceexpand.braceexpand(part, escape=False)
        except ValueError:
            cause = "the pattern's braces are unbalanced; close each { with a }"
            raise ShardError(cause, _shown(part)) from None


def check_expansion(patterns: Iterable[str], listing: str | None = None) -> None:
    """Raise if patterns would expand to too many or too long names, without expanding them.

    `listing` is the file that holds the patterns, if any.
    """
    names = characters = 0
    for pattern in patterns:
        for part in _SEPARATOR.split(pattern) if "::" in pattern else (pattern,):
            count, length = _expanded_size(part) if "{" in part else (1, len(part))
            names, characters = names + count, characters + length
            if names > MAX_SHARDS:
                raise too_many_shards(listing or _shown(part))
            if characters > _MAX_NAME_CHARACTERS:
                raise ShardError(
                    f"the shards' names expand to over the limit of {_MAX_NAME_CHARACTERS:,} "
                    "characters in total; check the brace patterns",
                    listing or _shown(part),
                )


def too_many_shards(name: str) -> ShardError:
    return ShardError(
        f"the names and patterns add up to over the limit of {MAX_SHARDS:,} shards; check the "
        "ranges in braces, and look for repeated lines",
        name,
    )


def _expanded_size(pattern: str) -> tuple[int, int]:
    """Return upper bounds for the number of names in a brace pattern, and for their total length.

    The step of a range is ignored, because braceexpand may hold the whole range in memory.
    """
    # For each open brace, the size of the text before it, and that of its finished alternatives.
    outer: list[tuple[int, int, int, int]] = []
    names, length = 1, 0
    for token in _BRACE_TOKEN.finditer(pattern):
        text, first, last = token[0], token[1], token[2]
        if text == "{":
            if len(outer) == _MAX_BRACE_DEPTH:
                cause = f"the braces are nested deeper than the limit of {_MAX_BRACE_DEPTH} levels"
                raise ShardError(cause, _shown(pattern))
            outer.append((names, length, 0, 0))
            names, length = 1, 0
            continue
        if text == "," and outer:
            *before, other_names, other_length = outer.pop()
            outer.append((before[0], before[1], other_names + names, other_length + length))
            names, length = 1, 0
            continue
        if text == "}" and outer:
            count, size = names + outer[-1][2], length + outer[-1][3]
            names, length = outer.pop()[:2]
        elif first:
            ends = [ord(end) if end.isalpha() else float(end) for end in (first, last)]
            count = int(min(MAX_SHARDS, abs(ends[1] - ends[0]))) + 1
            size = count * max(len(first), len(last))
        else:
            count, size = 1, len(text)
        names, length = names * count, length * count + size * names
        if names > MAX_SHARDS:
            break
    return names, length


def _shown(pattern: str) -> str:
    return (urls.name_of(pattern) if urls.is_url(pattern) else pattern)[:1000]


def without_secrets(pattern: str) -> str:
    """Return a pattern or a command in a form that is safe to show in a message."""
    return urls.name_of(pattern) if pattern.startswith(urls.PIPE) else urls.scrub(pattern)


def local_path(name: str) -> str:
    """Return the absolute path for a local name, which may use `~` or be a file: URL."""
    if not name:
        raise ShardNotFoundError(_EMPTY_NAME)
    if name.startswith("file:"):
        name = unquote(urlsplit(name).path, errors="surrogateescape")
    name = os.path.expanduser(name)
    # After a symbolic link, only the file system knows where ".." leads.
    folder, dots, rest = name.rpartition("../")
    if dots and (not folder or folder.endswith("/")):
        name = os.path.join(os.path.realpath(folder + dots), rest)
    return os.path.abspath(name)


def _escape_path(path: str) -> str:
    """Escape a `Path` so that it is not split at `::` or line breaks, or run as a `pipe:` command.

    Braces and wildcards in it are still expanded.
    """
    if re.match(r"(https?|s3|gs|az|hf):/", path):
        raise TypeError(
            "a URL cannot be passed as a pathlib.Path, which changes its // to /; pass the URL as "
            "a string"
        )
    if (path.startswith(urls.PIPE) or "::" in path or "\n" in path) and not _exists(path):
        return "file:" + quote(path, safe="/{},*[]", errors="surrogateescape")
    return _prefer_file(path)


def _split_lines(text: str) -> list[str]:
    """Split a string into shard names, one for each line, and strip the whitespace around them."""
    if (text == text.strip(_WHITESPACE) != "" and "\n" not in text) or _exists(text):
        return [_prefer_file(text)]
    stripped = (line.strip(_WHITESPACE) for line in text.splitlines())
    lines = [_prefer_file(line) for line in stripped if line]
    if text.startswith(urls.PIPE) and lines[0].startswith(urls.PIPE):
        return [text]  # A command may have several lines.
    _reject_embedded_commands(lines[0] if lines else "", lines)
    return lines


def _exists(name: str) -> bool:
    return os.path.lexists(os.path.expanduser(name))


def _prefer_file(name: str) -> str:
    return f"./{name}" if name.startswith((urls.PIPE, "file:")) and _exists(name) else name


def _reject_embedded_commands(text: str, names: list[str]) -> None:
    """Raise if a `pipe:` command follows a path or URL in one string.

    Such a string may have been built from file names, which must never run as commands.
    """
    if not text.startswith(urls.PIPE) and any(name.startswith(urls.PIPE) for name in names):
        raise ShardError(
            "a pipe: command runs only if the string starts with it. To combine commands with "
            "other shards, pass a list in which each command is a separate string",
            without_secrets(text.partition(urls.PIPE)[0]),
        )
