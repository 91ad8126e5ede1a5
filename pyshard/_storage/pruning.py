"""Lists the files in a cache folder by kind, and deletes those that are no longer needed.

The folder may be one of the user's own. So a file counts as pyshard's only if its whole path has a
form that pyshard writes, and symbolic links are never followed. Note [Results in use] explains how
running jobs are protected.
"""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from pyshard import _core
from pyshard._storage import usage
from pyshard._storage.disk_cache.ledger import Ledger
from pyshard._storage.temporaries import ABANDONED_SECONDS, is_abandoned

Reason: TypeAlias = Literal["old_format", "leftover", "unused"]


class Kind(NamedTuple):
    description: str
    version: int  # The current format. It ends the folder's name, unless it is 0.
    files: str  # A pattern for the paths inside the folder, in any format. # stands for a hash.


_CHUNKS = r"#(/[0-9a-f]{16})?/(\d+-\d+\.(chunk|piece|bits)|values\.npy|\w+\.outputs|code\.\w+-\d+)"
KINDS = {
    "index": Kind("indexes of shards", _core.INDEX_VERSION, r"#\.idx|hints/#(/#)?\.json"),
    "published": Kind("copies of remote indexes", _core.INDEX_VERSION, r"#\.idx"),
    "seek": Kind("JPEG seek tables", _core.SEEK_VERSION, r"(remote/)?#\.seek"),
    "filters": Kind("results of filter()", 2, _CHUNKS),
    "values": Kind("results of values()", 2, _CHUNKS),
    "columns": Kind("columns of tables", 4, r"#\.arrow"),
    "matches": Kind("rows of Column and Joined", 4, r"#\.npy"),
    "buckets": Kind("results of buckets()", 2, r"#(\.np[yz])?"),
    "packs": Kind("results of packed()", 1, r"#"),
    "unpacked": Kind("decompressed shards", 0, r"#/#\.(tar|cut|corrupt|#-\d+\.used)"),
    "remote": Kind("downloads", 1, r"ranges/#-\d+/\d+-\d+|whole/#(-#)?\.(tar|cut|corrupt)"),
}
_HASH = "[0-9a-f]{24}"
_FOLDER = re.compile(r"([a-z]+)(?:-v([1-9]\d*))?")
_TEMPORARY = re.compile(r"(.*/)?\.[0-9a-f]{32}\.[0-9a-f]{8}\.part|parts/[0-9a-f]{32}")
_CLAIM = re.compile(rf"(.*/)?claims/({_HASH}[\w.-]*|\d+-\d+\.\w+|values\.npy|outputs|room)")
_RESULTS_PER_LOCK = 256  # Jobs that start wait while this many results are deleted.


class Item(NamedTuple):
    """A part of the cache folder that is deleted whole: a result, a temporary file or a claim."""

    kind: str
    name: str  # The item's path in the cache folder. A result's path ends at its first hash.
    files: list[Path]
    size: int
    reason: Reason | None  # Why the item can be deleted, if no job is using it.


def items_in(folder: Path, unused_seconds: float) -> Iterator[Item]:
    """Yield what pyshard has stored in a cache folder, without changing anything."""
    for name in sorted(os.listdir(folder)) if folder.exists() else ():
        found = _FOLDER.fullmatch(name)
        if found and found[1] in KINDS and bool(found[2]) == bool(KINDS[found[1]].version):
            yield from _items_of_kind(folder, name, found[1], int(found[2] or 0), unused_seconds)


def _items_of_kind(
    folder: Path, subfolder: str, kind: str, version: int, unused_seconds: float
) -> Iterator[Item]:
    pattern = re.compile(KINDS[kind].files.replace("#", _HASH))
    results: dict[str, dict[Path, os.stat_result]] = defaultdict(dict)
    for path, status in _files_under(folder / subfolder):
        name = path.relative_to(folder / subfolder).as_posix()
        key = f"{subfolder}/{name}"
        if pattern.fullmatch(name):
            results[usage.result_of(key) or key][path] = status
        elif _TEMPORARY.fullmatch(name) and (kind == "remote" or not name.startswith("parts/")):
            yield Item(
                kind, key, [path], status.st_size, "leftover" if is_abandoned(path) else None
            )
        elif _CLAIM.fullmatch(name):
            is_old = time.time() - status.st_mtime > ABANDONED_SECONDS
            yield Item(kind, key, [path], status.st_size, "leftover" if is_old else None)
    for result, files in results.items():
        times = [status.st_mtime for status in files.values()]
        with contextlib.suppress(FileNotFoundError):
            # The folder of a range is touched when the range is read.
            touched = {path.parent for path in files} if "/ranges/" in result else ()
            times += [path.stat().st_mtime for path in touched]
            times.append(usage.marker_of(folder, result).stat().st_mtime)
        reason: Reason | None = None
        if version < KINDS[kind].version:
            reason = "old_format"
        elif max(time.time() - max(times), 0) >= unused_seconds:
            reason = "unused"
        size = sum(status.st_size for status in files.values())
        yield Item(kind, result, list(files), size, reason)


def _files_under(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    if folder.is_symlink():
        return
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file() and not path.is_symlink():
                    yield path, path.stat()


def prune(folder: Path, items: Iterable[Item]) -> tuple[list[Item], list[Item]]:
    """Delete items, and return those that were deleted and those that running jobs are using."""
    deleted: list[Item] = []
    kept: list[Item] = []
    waiting = list(items)
    for start in range(0, len(waiting), _RESULTS_PER_LOCK):
        with usage.results_in_use(folder) as in_use:
            for item in waiting[start : start + _RESULTS_PER_LOCK]:
                if item.name in in_use:
                    kept.append(item)
                else:
                    _delete(folder, item, keeps_folders=usage.result_of(item.name) in in_use)
                    deleted.append(item)
    return deleted, kept


def _delete(folder: Path, item: Item, *, keeps_folders: bool) -> None:
    top = folder / item.name.partition("/")[0]
    if item.kind == "remote" and "/claims/" not in item.name:
        Ledger(top, 0).delete_files(item.files)
        return
    for path in item.files:
        path.unlink(missing_ok=True)
    if item.reason != "leftover":
        usage.marker_of(folder, item.name).unlink(missing_ok=True)
    # Jobs create files at any time in the folders that belong to no single result.
    parents = {parent for path in item.files for parent in path.parents if top in parent.parents}
    for parent in () if keeps_folders else sorted(parents, reverse=True):
        if usage.result_of(parent.relative_to(folder).as_posix()):
            for empty in (parent / "claims", parent):
                with contextlib.suppress(OSError):
                    empty.rmdir()
