"""The cache folder, which many processes on many nodes can use at the same time.

An entry is a file that is written under a temporary name and then published, which gives it its
final name. After that it never changes. Its key is its path inside the cache folder, such as
``f"matches-v3/{digest(inputs)}"``, and must cover everything that the content depends on. Before a
process builds an entry, it claims it: it creates a small file that tells the others to wait.

`Cache` has three groups of methods:

- `get_or_build`, `get`, `put` and `entry` handle entries that the cache verifies with a checksum.
- `put_file` and `path` handle files whose format has its own checks, and which are opened by path.
- `share_work` divides the building of many entries of either kind among processes.

Code that opens a file by its path calls `keep` or `use` first, so that `pyshard cache` leaves it.

Note [Shared caches]: the cache may be on NFS, where file locks can be missing and a client
remembers "no such file" for up to a minute. So correctness never depends on a lock. A claim only
avoids duplicate work, and a file is published with `link`, which fails on the server if the name
exists. The first file therefore stays, and is never replaced under a process that has mapped it.
"""

import contextlib
import fcntl
import hashlib
import io
import math
import mmap
import os
import socket
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.errors import ShardError, warn
from pyshard._storage.temporaries import remove_abandoned, temporary_in
from pyshard._storage.threads import Threads
from pyshard._storage.usage import journal_for

T = TypeVar("T")
PathLike: TypeAlias = str | os.PathLike[str]
Build: TypeAlias = Callable[[BinaryIO], object]

_CANCEL_SECONDS = 0.5
_CHECKSUM_BYTES = 24
_CHUNK_BYTES = 1 << 20
_CLAIM_EXPIRY_SECONDS = 10.0
_POLL_SECONDS = 0.05

# Whether each large entry's checksum matched, by its folder, key, inode, size and times.
_is_intact: dict[tuple[object, ...], bool] = {}
_warned_folders: set[Path] = set()  # The cache folders that were reported as unwritable.


class Cache:
    """A cache folder. The object can be pickled, and used by several threads.

    Args:
        folder: The user's ``cache_dir``. None selects ``PYSHARD_CACHE_DIR``, or else the user's
            cache folder. Nothing is created until an entry is looked up.
    """

    def __init__(self, folder: PathLike | None) -> None:
        self.folder = cache_folder(folder)
        self._unpublished: dict[str, memoryview] = {}  # Entries that only this process has.
        self._cleaned: set[Path] = set()
        self._journal = journal_for(self.folder)

    def __getstate__(self) -> dict[str, Any]:
        # Any pickle other than a spawned worker's may be loaded on a machine with other files.
        inherited = {"is_intact": _is_intact.copy(), "warned_folders": _warned_folders.copy()}
        return {"folder": self.folder, **(inherited if get_spawning_popen() else {})}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Cache.__init__(self, state["folder"])
        _is_intact.update(state.get("is_intact", {}))
        _warned_folders.update(state.get("warned_folders", ()))

    def __deepcopy__(self, memo: object) -> "Cache":
        return self

    def get_or_build(self, key: str, build: Build) -> memoryview:
        """Return an entry's content, and build the entry first if it is missing or damaged.

        One process builds the entry while the others wait. See `put` for the meaning of `build`.
        """
        content = None

        def is_stored(key: str) -> bool:
            nonlocal content
            content = self.get(key)
            return content is not None

        def store(key: str) -> None:
            nonlocal content
            content = self.put(key, build)

        self.share_work({key: key}, is_stored, store)
        assert content is not None
        return content

    def get(self, key: str) -> memoryview | None:
        """Return an entry's read-only content, or None if the entry is missing or damaged.

        A large entry is memory-mapped, so `load_array`, `numpy.frombuffer` and
        `pyarrow.py_buffer` do not copy it. Its checksum is verified only once by a process and
        the workers that it starts afterwards, unless the file changes.
        """
        if key in self._unpublished:
            return self._unpublished[key]
        self.keep(key)
        try:
            with open(self.path(key), "rb") as file:
                status = os.fstat(file.fileno())
                size = status.st_size - _CHECKSUM_BYTES
                times = status.st_mtime_ns, status.st_ctime_ns
                version = (self.folder, key, status.st_ino, size, *times)
                if (is_intact := _is_intact.get(version)) is None:
                    stored = os.pread(file.fileno(), _CHECKSUM_BYTES, max(size, 0))
                    is_intact = stored == _checksum(key, file, size)
                    if size > _CHUNK_BYTES:
                        _is_intact[version] = is_intact
                self._journal.mark_used(key)
                return _content_of(file, size) if is_intact else None
        except OSError:
            return None

    def put(self, key: str, build: Build | bytes) -> memoryview:
        """Store a cache entry without waiting for other processes, and return its read-only bytes.

        If another process has already published an intact entry, that content is returned.
        If the cache cannot be written, a warning is issued and this object keeps the entry for
        the current process.

        Args:
            build: The content, or a function that writes it to an empty, seekable file and leaves
                that file open. If the function raises an OSError other than a ShardError, it is
                called once more with an anonymous temporary file.
        """
        write = (lambda file: file.write(build)) if isinstance(build, bytes) else build
        own_copy: memoryview | None = None

        def write_with_checksum(file: BinaryIO) -> str:
            nonlocal own_copy
            write(file)
            file.flush()
            size = file.seek(0, os.SEEK_END)
            own_copy = _content_of(file, size)
            file.write(_checksum(key, file, size))
            return name

        folder, _, name = key.rpartition("/")
        self._unpublished.pop(key, None)
        try:
            self.put_file(
                folder, write_with_checksum, lambda _: self.get(key) is None, durable=False
            )
        except OSError as error:
            if isinstance(error, ShardError):
                raise
            if own_copy is None:
                own_copy = memoryview(build) if isinstance(build, bytes) else _build_private(build)
            self.warn_unwritable(error)
        if (content := self.get(key)) is None:
            assert own_copy is not None
            content = self._unpublished[key] = own_copy
        return content

    def entry(self, key: str, build: Build, load: Callable[[memoryview], T]) -> "CacheEntry[T]":
        """Return a `CacheEntry`, which reads or builds the cached value only when it is first used.

        Args:
            build: Writes the content, as in `put`.
            load: Converts the content to the value that the handle returns, as `load_array` does.
        """
        return CacheEntry(self, key, build, load)

    def put_file(
        self,
        folder: str,
        write: Callable[[BinaryIO], str],
        is_damaged: Callable[[Path], bool] = lambda _: False,
        *,
        durable: bool = True,
    ) -> Path:
        """Add a file to the cache atomically, without appending a checksum, and return its path.

        There is no fallback: the caller handles the OSError of an unwritable cache.

        Args:
            folder: The part of the key before the file's name.
            write: Writes the content and returns the file's name, which may depend on the content.
            is_damaged: Decides whether an existing file of that name is replaced.
            durable: Whether to flush the file to the disk first, so that a crash cannot damage
                it. A file whose checks cover every byte does not need that.
        """
        self.keep(folder)
        parent = self.path(folder)
        if parent not in self._cleaned:
            self._cleaned.add(parent)
            remove_abandoned(parent.glob(".*.part"))
        with temporary_beside(parent / "new") as temporary, open(temporary, "w+b") as file:
            hold(file)
            path = parent / write(file)
            self.keep(f"{folder}/{path.name}")
            if durable:
                flush_to_disk(file)
            else:
                file.flush()
                os.close(os.dup(file.fileno()))  # NFS sends the content to the server on close.
            # A file that this node cannot see yet is not known to be damaged.
            if not link_or_rename(temporary, path) and os.path.exists(path) and is_damaged(path):
                os.replace(temporary, path)
        return path

    def keep(self, key: str) -> None:
        """Protect a key from pruning while this object exists. See Note [Results in use]."""
        self._journal.keep(key)

    def use(self, key: str) -> None:
        """Call `keep`, and record the time of use, for files whose own times do not show it."""
        self._journal.keep(key)
        self._journal.mark_used(key)

    def warn_unwritable(self, error: Exception) -> None:
        """Warn that the cache folder cannot be written. Each folder is reported only once."""
        if self.folder not in _warned_folders:
            _warned_folders.add(self.folder)
            warn(
                f"Cache entries cannot be stored in {self.folder} ({error}), so each process "
                "builds its own temporary copy. Set cache_dir= or PYSHARD_CACHE_DIR to a writable "
                "folder with free space."
            )

    def path(self, key: str) -> Path:
        """Return the path of a file or subfolder in the cache, whether or not it exists."""
        return self.folder / key

    def keys_in(self, folder: str) -> list[str]:
        """Return the sorted keys of the entries directly inside a folder, without verifying any."""
        keys = {key for key in list(self._unpublished) if key.rpartition("/")[0] == folder}
        with contextlib.suppress(OSError), os.scandir(self.path(folder)) as files:
            keys.update(f"{folder}/{f.name}" for f in files if f.name[0] != "." and f.is_file())
        return sorted(keys)

    def remove(self, key: str) -> None:
        """Delete a cached file if it exists. Memory maps of it on this node stay valid."""
        self._unpublished.pop(key, None)
        remove(self.path(key))

    def share_work(
        self,
        tasks: Mapping[str, T],
        is_done: Callable[[T], bool],
        run: Callable[[T], object],
        *,
        threads: int = 0,
        poll: Callable[[], object] = lambda: None,
        cancel: Callable[[], object] = lambda: None,
        progress: Callable[[], object] = time.monotonic,
    ) -> None:
        """Divide tasks among the processes that share this cache, and wait until all are done.

        A task is taken over if its process dies or stops responding, so it can run twice.

        Args:
            tasks: The tasks, by a key that identifies each one in every process. That is usually
                the key of the entry that the task builds.
            is_done: Returns whether a task's result is stored. It is called repeatedly on the
                calling thread, until it returns True or the task is run here.
            run: Does a task and stores the result, with `put` or `put_file`.
            threads: The number of tasks to run at once on new threads. With 0, they run one at a
                time on the calling thread.
            poll: Called on the calling thread between tasks and while it waits, for example to
                update a progress bar. It can raise an exception to stop waiting.
            cancel: Called after an error or an interrupt, to make the running tasks return early.
                A task that is blocked, for example by a silent server, is left to end by itself.
            progress: Returns a value that changes while the work advances. If it stays the same
                for ten seconds, other processes take over. By default they wait for as long as
                this process responds.
        """
        waiting = deque((key, task) for key, task in tasks.items() if not is_done(task))
        if not waiting:
            return
        running: dict[Future[object], str] = {}
        pool = Threads(threads, idle_seconds=0)
        with _Claims(self.folder, progress) as claims:
            try:
                while waiting or running:
                    for _ in range(len(waiting)):
                        if threads and len(running) == threads:
                            break
                        key, task = waiting.popleft()
                        is_claimed = claims.acquire(key)
                        # This comes second, because the previous holder may have just finished.
                        if is_done(task):
                            claims.release(key)
                        elif not is_claimed:
                            waiting.append((key, task))
                        elif threads:
                            running[pool.submit(run, task)] = key
                        else:
                            run(task)
                            claims.release(key)
                        poll()
                    if running:
                        for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                            future.result()
                            claims.release(running.pop(future))
                    elif waiting:
                        time.sleep(_POLL_SECONDS)
                    poll()
            except BaseException:
                cancel()
                wait(running, _CANCEL_SECONDS)
                raise


class CacheEntry(Generic[T]):
    """A handle to one cache entry, which loads the entry on first use and keeps the value.

    A pickled handle contains the `build` and `load` functions but not the loaded value. So a
    spawned worker maps the file again, or rebuilds it if it is gone.
    """

    def __init__(
        self, cache: Cache, key: str, build: Build, load: Callable[[memoryview], T]
    ) -> None:
        self.cache, self.key = cache, key
        self._build, self._load = build, load
        self._value: T | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_value": None}

    def __deepcopy__(self, memo: object) -> "CacheEntry[T]":
        return self

    def exists(self) -> bool:
        """Return whether the entry is stored and intact, without building it."""
        if self._value is None and (content := self.cache.get(self.key)) is not None:
            self._value = self._load(content)
        return self._value is not None

    def get(self) -> T:
        """Return the entry's value, and build the entry first if it is missing or damaged."""
        if self._value is None:
            self._value = self._load(self.cache.get_or_build(self.key, self._build))
        return self._value


class _Claims:
    """Tells other processes which tasks this one is working on, with a marker file for each.

    A thread touches the markers every second. Another process's marker has expired if that
    process ran on this host and is gone, or if the marker has not been touched for ten seconds.
    The observer measures that time itself, so the nodes' clocks need not agree.

    The `filelock` package does not fit: its leases are renewed even while the work is stuck.
    """

    def __init__(self, folder: Path, progress: Callable[[], object]) -> None:
        self._folder, self._progress = folder, progress
        self._host = socket.gethostname()
        self._held: set[str] = set()
        self._observed: dict[Path, tuple[int, float]] = {}  # Each mtime, and when it first showed.
        self._closed = threading.Event()
        self._heartbeat = threading.Thread(target=self._renew, name="pyshard-claims", daemon=True)

    def __enter__(self) -> "_Claims":
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        for key in list(self._held):
            self.release(key)
        self._heartbeat.join()

    def acquire(self, key: str) -> bool:
        """Claim a task for this process with a marker file. Return False if another process has it.

        If the marker file cannot be written, this returns True, so that the task still runs.
        """
        marker, owner = self._marker(key), f"{self._host} {os.getpid()}\n"
        with contextlib.suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            try:
                with open(marker, "x") as file:
                    file.write(owner)
            except FileExistsError:
                if not self._has_expired(marker):
                    return False
                marker.write_text(owner)
        self._held.add(key)
        return True

    def release(self, key: str) -> None:
        if key in self._held:
            self._held.remove(key)
            remove(self._marker(key))

    def _marker(self, key: str) -> Path:
        folder, _, name = key.rpartition("/")
        return self._folder / folder / "claims" / name

    def _renew(self) -> None:
        previous: object = None
        while not self._closed.wait(1):
            if (current := self._progress()) != previous:
                previous = current
                for key in self._held.copy():
                    with contextlib.suppress(OSError):
                        os.utime(self._marker(key))

    def _has_expired(self, marker: Path) -> bool:
        try:
            host, _, pid = marker.read_text(errors="replace").strip().rpartition(" ")
            modified = marker.stat().st_mtime_ns
            if host == self._host and pid.isdigit():
                with contextlib.suppress(PermissionError, OverflowError):
                    os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
        except FileNotFoundError:
            return False
        previous, since = self._observed.get(marker, (None, 0.0))
        if modified != previous:
            self._observed[marker] = (modified, time.monotonic())
            return False
        return time.monotonic() - since > _CLAIM_EXPIRY_SECONDS


def read_array(content: memoryview, offset: int = 0) -> tuple[NDArray[Any], int]:
    """Return the array that `numpy.save` wrote at an offset, and the offset at which it ends.

    The array is a read-only view of `content`.
    """
    header = io.BytesIO(content[offset : offset + (1 << 16)])
    np.lib.format.read_magic(header)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(header)
    start = offset + header.tell()
    array = np.frombuffer(content, dtype, math.prod(shape), start)
    return array.reshape(shape, order="F" if is_fortran else "C"), start + array.nbytes


def load_array(content: memoryview) -> NDArray[Any]:
    """Return a read-only view of the array in an entry that has the .npy format."""
    return read_array(content)[0]


def _checksum(key: str, file: BinaryIO, size: int) -> bytes:
    """Hash the first `size` bytes of a cached file and its name, to detect damage or a rename."""
    chunks = (
        os.pread(file.fileno(), min(_CHUNK_BYTES, size - start), start)
        for start in range(0, size, _CHUNK_BYTES)
    )
    return digest([key, *map(_core.hash_bytes, chunks)]).encode()


def _content_of(file: BinaryIO, size: int) -> memoryview:
    """Return the first `size` bytes of a file, memory-mapped if they are many.

    Small files are read into memory instead, because each memory map keeps a file descriptor open.
    """
    if size <= _CHUNK_BYTES:
        return memoryview(os.pread(file.fileno(), size, 0))
    # FUSE with direct_io refuses shared mappings.
    return memoryview(mmap.mmap(file.fileno(), size, mmap.MAP_PRIVATE, mmap.PROT_READ))


def _build_private(build: Build) -> memoryview:
    """Build an entry in a file without a name, which disappears even if the process is killed."""
    with tempfile.TemporaryFile(prefix="pyshard-") as file:
        build(file)
        file.flush()
        return _content_of(file, file.seek(0, os.SEEK_END))


def link_or_rename(temporary: Path, path: Path) -> bool:
    """Give a finished file its final name, and return False if that name is already taken.

    The caller removes the temporary name, if it still exists.
    """
    try:
        os.link(temporary, path)
    except FileExistsError:
        return False
    except OSError:
        # Without hard links, as on exFAT and mounted buckets, the check and the rename can race.
        if os.path.lexists(path):
            return False
        os.replace(temporary, path)
    return True


def cache_folder(given: PathLike | None) -> Path:
    """Return the absolute path of the given cache folder, or of the default one."""
    if chosen := given or os.environ.get("PYSHARD_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return cache_folder(os.path.join(os.environ.get("XDG_CACHE_HOME") or default, "pyshard"))


def digest(parts: Iterable[object]) -> str:
    """Hash the string forms of some values to 24 hexadecimal digits, to name a cached file."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=12).hexdigest()


@contextlib.contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """Yield a temporary path in the folder of `path`, and remove any file left there on exit."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_in(path.parent)
    try:
        yield temporary
    finally:
        remove(temporary)


def hold(temporary: BinaryIO) -> None:
    """Lock a temporary file until it is closed, so that no process deletes it as abandoned."""
    with contextlib.suppress(OSError):  # Without lock support, no file is ever removed.
        fcntl.flock(temporary, fcntl.LOCK_EX)


def flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Create or replace a file so that readers never see a part of it.

    With `durable`, the content is flushed to the disk first, so that a crash cannot damage it.
    """
    with temporary_beside(path) as temporary:
        try:
            with open(temporary, "wb") as file:
                file.write(content)
                if durable:
                    flush_to_disk(file)
            os.replace(temporary, path)
        except OSError as error:
            if error.errno:
                error.filename = str(path)  # The temporary name would mean nothing to the user.
            raise


def remove(path: Path) -> None:
    """Remove a file, and ignore any failure."""
    with contextlib.suppress(OSError):
        path.unlink()
