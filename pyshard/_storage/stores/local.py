"""The store for local files, and fast checks of many local files at once."""

import contextlib
import glob
import os
import stat
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from pyshard._base.errors import MissingShardsError, ReadError, ShardError, ShardNotFoundError
from pyshard._storage.stores.store import CHUNK_BYTES, Content, FileInfo, Listing, Span, Stop, Store

T = TypeVar("T")

_PATHS_PER_TASK = 128


class Version(NamedTuple):
    """Identifies one version of one file."""

    path: str
    size: int
    modified: int  # For a remote file, this is a hash of its size and version tag.
    changed: int  # For a remote file, this is 0.


class LocalStore(Store):
    """Reads and lists local files. Unlike a remote listing, a local one includes subfolders."""

    def stat(self, url: str, stop: Stop) -> FileInfo:
        status = _stat(url)
        return FileInfo(status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")

    @contextlib.contextmanager
    def read(self, url: str, stop: Stop, span: Span | None = None) -> Iterator[Content]:
        assert span is None, "the extension reads ranges of local files"
        with contextlib.closing(_read_chunks(url)) as chunks:
            yield Content(self.stat(url, stop), chunks)

    def list(self, url: str, stop: Stop, recursive: bool = False) -> Listing | None:
        assert not recursive, "`glob` searches local subfolders"
        if not os.path.isdir(url):
            return None
        return {os.path.join(url, name): None for name in os.listdir(url)}

    def glob(self, pattern: str, stop: Stop) -> Listing:
        """Match a pattern with Python's `glob`, which only visits the folders that can match."""
        return dict.fromkeys(glob.glob(pattern, recursive=True))


def _read_chunks(path: str) -> Generator[bytes, None, None]:
    try:
        with open(path, "rb") as file:
            yield from iter(lambda: file.read(CHUNK_BYTES), b"")
    except OSError as error:
        raise _shard_error(path, error) from None


def _stat(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except (OSError, ValueError) as error:
        raise _shard_error(path, error) from None


def _shard_error(path: str, error: Exception) -> ShardError:
    if not isinstance(error, FileNotFoundError):
        return ReadError(f"the file cannot be read: {error}", path)
    link = ", only a broken symbolic link; fix or delete the link" if os.path.islink(path) else ""
    return ShardNotFoundError(f"there is no such file{link}", path)


def version_of(path: str) -> Version:
    status = _stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ShardError("a shard must be a regular file, not a folder, pipe or device", path)
    return Version(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def versions_of(paths: Sequence[str]) -> list[Version]:
    """Return the version of each local file, or raise one error that counts all missing files."""

    def check(path: str) -> Version | ShardNotFoundError:
        try:
            return version_of(path)
        except ShardNotFoundError as error:
            return error.with_traceback(None)

    found = map_paths(check, paths)
    if missing := [error for error in found if isinstance(error, ShardNotFoundError)]:
        raise MissingShardsError.of(missing, len(paths)) if paths[1:] else missing[0]
    return [version for version in found if isinstance(version, Version)]


def map_paths(function: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """Call `function` on each path. Long lists use threads, because network disks reply slowly."""

    def run_task(start: int) -> list[T]:
        results = []
        for path in paths[start : start + _PATHS_PER_TASK]:
            try:
                results.append(function(path))
            except ShardError:
                raise
            except OSError as error:
                raise _shard_error(path, error) from error
        return results

    if len(paths) <= _PATHS_PER_TASK:
        return run_task(0)
    with ThreadPoolExecutor(8) as pool:
        tasks = pool.map(run_task, range(0, len(paths), _PATHS_PER_TASK))
        return [result for results in tasks for result in results]
