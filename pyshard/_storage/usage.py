"""Records which cached results are in use, and when each was last used, for `pyshard cache`.

A result is the part of a key up to the end of its first hash, such as "values-v2/HASH". It may
have many files.

Note [Results in use]: a worker that starts late opens cached files by name, and cannot rebuild all
of them. So before a process looks at a result, it appends the result's name to its own journal,
which stays locked while any of its `Cache` objects for that folder exists. Pruning skips what the
locked journals name. Appending takes a shared lock on the gate file. Pruning takes an exclusive
one from reading the journals until it has deleted the files, so it cannot miss a new line. Without
lock support, no journal is written, and pruning refuses to run.
"""

import contextlib
import fcntl
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path

from pyshard._storage.temporaries import is_abandoned, remove_abandoned, temporary_in

FOLDER = "usage-v1"
# Another host's lock may not be visible, so its journal counts for this long after its last line.
OTHER_HOST_SECONDS = 7 * 24 * 3600
_RESULT = re.compile(r".*?[0-9a-f]{24}")


def result_of(key: str) -> str | None:
    found = _RESULT.match(key)
    return found[0] if found else None


def marker_of(cache_folder: Path, result: str) -> Path:
    """Return the path of an empty file whose modification time is a result's last use."""
    return cache_folder / FOLDER / "used" / result.replace("/", "+")


@contextlib.contextmanager
def _gate(cache_folder: Path) -> Iterator[int]:
    (cache_folder / FOLDER).mkdir(parents=True, exist_ok=True)
    gate = os.open(cache_folder / FOLDER / "gate", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        yield gate
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(gate, fcntl.LOCK_UN)  # Otherwise a forked child would keep the lock.
        os.close(gate)


@contextlib.contextmanager
def results_in_use(cache_folder: Path) -> Iterator[set[str]]:
    """Yield the results that running jobs use. No job can start to use another in the block."""
    with _gate(cache_folder) as gate:
        try:
            fcntl.flock(gate, fcntl.LOCK_EX)
        except OSError as error:
            raise OSError(
                f"the file system of {cache_folder} has no locks ({error.strerror}), so running "
                "jobs cannot be protected. Delete the folder yourself while no job is using it"
            ) from None
        results: set[str] = set()
        for journal in (cache_folder / FOLDER).glob(".*.part"):
            with contextlib.suppress(FileNotFoundError):
                if not is_abandoned(journal, OTHER_HOST_SECONDS):
                    results.update(journal.read_text(errors="replace").split())
        yield results


class Journal:
    """Lists the results that this process uses. See Note [Results in use].

    Errors are ignored, because the cache may be read-only.
    """

    def __init__(self, cache_folder: Path) -> None:
        self._folder = cache_folder
        self._kept: set[str] = set()
        self._marked: set[str] = set()
        self._files: list[int] = []  # The open journal. It is closed at exit, but may be reopened.

    def keep(self, key: str) -> None:
        """Protect a key's result from pruning, whether or not it exists yet."""
        if (result := result_of(key)) is None or result in self._kept:
            return
        with contextlib.suppress(OSError), _gate(self._folder) as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)
            if not self._files:
                self._files.append(self._create())
            os.write(self._files[0], f"{result}\n".encode())
            os.close(os.dup(self._files[0]))  # NFS sends the content to the server on close.
        self._kept.add(result)

    def mark_used(self, key: str) -> None:
        """Record the time at which this process first used a key's result."""
        if (result := result_of(key)) is None or result in self._marked:
            return
        self._marked.add(result)
        marker = marker_of(self._folder, result)
        with contextlib.suppress(OSError):
            marker.parent.mkdir(exist_ok=True)
            marker.touch()

    def _create(self) -> int:
        remove_abandoned((self._folder / FOLDER).glob(".*.part"), OTHER_HOST_SECONDS)
        path = temporary_in(self._folder / FOLDER)
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        weakref.finalize(self, _close, file, path, self._files)
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        return file


def _close(file: int, path: Path, open_files: list[int]) -> None:
    """Close a journal, and delete it unless a forked process still holds its lock."""
    open_files.clear()
    os.close(file)
    remove_abandoned([path])


_journals: "weakref.WeakValueDictionary[Path, Journal]" = weakref.WeakValueDictionary()


def journal_for(cache_folder: Path) -> Journal:
    return _journals.setdefault(cache_folder, Journal(cache_folder))
