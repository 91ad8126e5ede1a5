"""Recognizes the parts of one tar that `split` has cut up, and explains how to join them."""

import fnmatch
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable

from pyshard._base.errors import ShardError
from pyshard._storage import urls
from pyshard._storage.file_types import TAR_HEADER_BYTES, decompressor_for, read_head
from pyshard._storage.naming.patterns import TAR_NAME

# The groups are the name of the whole tar, the text after it, and the part's counter.
_PART_NAMES = (
    re.compile(r"(.+?)([._-]part[._-]?)(\d{1,9}|[a-z]{2}|a[a-z]{2})"),
    re.compile(
        r"(.+\.(?:tar(?:\.(?:gz|bz2|xz|zstd?))?|tgz))([._-]?)(\d{1,9}|[a-z]{2}|a[a-c][a-z])"
    ),
)
_MAX_NAMES_SHOWN = 8


def check_listed_parts(files: list[str]) -> None:
    """Raise if the files of a folder or a glob include a split tar, but not the joined one."""
    present = set(files)
    for (whole, _), parts in _families(files).items():
        if not {whole, _joined_name(whole)} & present:
            _check(whole, parts)


def check_named_parts(shards: Iterable[str]) -> None:
    """Raise if one of the local shards is a part of a split tar."""
    named = _families(shard for shard in shards if not urls.is_url(shard))
    for folder in sorted({os.path.dirname(whole) for whole, _ in named}):
        try:
            beside = _families(os.path.join(folder, name) for name in os.listdir(folder))
        except OSError:
            continue  # Opening the shard reports the problem.
        for family in sorted(named.keys() & beside.keys()):
            _check(family[0], beside[family])


def advice_for_part(shard: str) -> str | None:
    """Return advice for a damaged shard that is named like a part, whose others are not at hand."""
    found = _match(shard)
    if not found or len(found[3]) < 2:  # wget names a second download NAME.tar.1.
        return None
    name, joined = os.path.basename(found[1] + found[2]), os.path.basename(_joined_name(found[1]))
    return (
        "this file is named like one part of a tar that was split. Put all the parts in one local "
        f"folder, join them there with `cat ./{shlex.quote(name)}{_wildcard(found[3])} > "
        f"{shlex.quote(joined)}`, and open the result"
    )


def _match(path: str) -> re.Match[str] | None:
    if TAR_NAME.search(path) or path.startswith(urls.PIPE):
        return None
    return next(filter(None, (pattern.fullmatch(path) for pattern in _PART_NAMES)), None)


def _families(files: Iterable[str]) -> dict[tuple[str, str], dict[str, str]]:
    """Group the files that are named like parts of the same tar. Each group is by counter."""
    families: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for found in filter(None, map(_match, files)):
        families[found[1], found[2]][found[3]] = found[0]
    return families


def _check(whole: str, by_counter: dict[str, str]) -> None:
    counters = sorted(by_counter, key=_number)
    parts = [by_counter[counter] for counter in counters]
    is_remote = urls.is_url(whole)
    if len(parts) < 2 or not (TAR_NAME.search(whole) if is_remote else _is_split(whole, parts)):
        return
    if is_remote:
        raise ShardError(advice_for_part(parts[-1]) or "download and join the parts", parts[0])
    cause, joined = (
        f"this is one of {len(parts):,} parts of a tar that was split",
        _joined_name(whole),
    )
    first, last = _number(counters[0]), _number(counters[-1])
    if last - first >= len(parts) or first > (1 if counters[0].isdigit() else 0):
        cause += ", and other parts are missing. Get those, and join all the parts with `cat`"
    elif os.path.lexists(joined):
        cause += (
            f". If {joined} is the joined tar, open that. Otherwise, move it away and try again"
        )
    else:
        names = shlex.join(parts)
        start, wildcard = parts[0].removesuffix(counters[0]), _wildcard(counters[0])
        folder, prefix = os.path.split(start)
        others = (
            name.removeprefix(prefix) for name in os.listdir(folder) if name.startswith(prefix)
        )
        if parts[_MAX_NAMES_SHOWN:] and sorted(fnmatch.filter(others, wildcard)) == counters:
            names = shlex.quote(start) + wildcard
        cause += f". Join them with `cat {names} > {shlex.quote(joined)}`, and open the result"
    raise ShardError(cause, parts[0])


def _is_split(whole: str, parts: list[str]) -> bool:
    """Return False if numbered local files are each a whole tar, or are not tars at all."""
    try:
        first, second = map(read_head, parts[:2])
        if decompressor_for(first):
            # In a name such as meta.csv.gz, the extension before the last says what it holds.
            may_be_tar = TAR_NAME.search(whole) or not re.search(r"\.[a-z]\w+\.\w+$", whole, re.I)
            return bool(may_be_tar) and not decompressor_for(second)
        if first[257:262] != b"ustar":
            return bool(TAR_NAME.search(whole))
        with open(parts[0], "rb") as file:
            file.seek(-TAR_HEADER_BYTES, os.SEEK_END)
            return any(file.read()) or second[257:262] != b"ustar"
    except OSError:
        return False


def _joined_name(whole: str) -> str:
    return whole if TAR_NAME.search(whole) else f"{whole}.tar"


def _number(counter: str) -> int:
    if counter.isdigit():
        return int(counter)
    return sum((ord(letter) - ord("a")) * 26**n for n, letter in enumerate(reversed(counter)))


def _wildcard(counter: str) -> str:
    return ("[0-9]" if counter.isdigit() else "[a-z]") * len(counter)
