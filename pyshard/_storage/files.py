"""Asking the file system about many shards."""

import os
import stat
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from pyshard._base.errors import MissingShardsError, ShardError, ShardNotFoundError

T = TypeVar("T")

_SLICE = 128


class Version(NamedTuple):
    """One version of one file."""

    path: str
    size: int
    modified: int
    changed: int  # 0 for a remote one, whose `modified` is a hash of all that tells its version.


def version_of(path: str) -> Version:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        link = ", only a link that leads nowhere; mend or delete that" * os.path.islink(path)
        raise ShardNotFoundError(f"there is no such file{link}", path) from None
    except (OSError, ValueError) as error:
        raise ShardError(str(error), path) from error
    if not stat.S_ISREG(status.st_mode):
        raise ShardError("a shard must be a regular file", path)
    return Version(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def head_of(path: str) -> bytes:
    """As much as a tar's first header takes."""
    with open(path, "rb", buffering=0) as file:
        return file.read(512)


def versions_of(paths: Sequence[str]) -> list[Version]:
    """Its error counts all that are missing."""

    def ask(path: str) -> Version | ShardNotFoundError:
        try:
            return version_of(path)
        except ShardNotFoundError as error:
            return error.with_traceback(None)

    found = for_each(ask, paths)
    if missing := [error for error in found if isinstance(error, ShardNotFoundError)]:
        raise MissingShardsError.of(missing, len(paths)) if paths[1:] else missing[0]
    return [version for version in found if isinstance(version, Version)]


def for_each(ask: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """Ask about each path, on threads if there are many: a network disk answers slowly."""

    def ask_slice(start: int) -> list[T]:
        answers = []
        for path in paths[start : start + _SLICE]:
            try:
                answers.append(ask(path))
            except ShardError:
                raise
            except OSError as error:
                raise ShardError(str(error), path) from error
        return answers

    if len(paths) <= _SLICE:
        return ask_slice(0)
    with ThreadPoolExecutor(8) as pool:
        slices = pool.map(ask_slice, range(0, len(paths), _SLICE))
        return [answer for answers in slices for answer in answers]
