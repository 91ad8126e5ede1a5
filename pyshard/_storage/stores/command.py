"""The store for `pipe:` commands, and the rules for when a command's output is reused.

A launch is one start of a job, with all its ranks and workers. Its processes share the output of
each command through the disk cache. Each launch has a folder there, with a file that contains a
random token, and every process of the launch keeps a shared lock on that file until it exits. If
nobody has the file locked, the launch has ended and its folder is deleted. A later launch with the
same identity gets a new token.

These are POSIX record locks, which forked children do not inherit. A process loses such a lock when
it closes any descriptor of the file, so it never opens the file of its own launch again.
"""

import atexit
import contextlib
import fcntl
import itertools
import multiprocessing
import os
import re
import select
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from pyshard._base.errors import CancelledError, ReadError
from pyshard._storage import urls
from pyshard._storage.cache import digest
from pyshard._storage.options import Options
from pyshard._storage.stores.store import (
    CHUNK_BYTES,
    Content,
    FileInfo,
    Listing,
    RangesUnsupportedError,
    Span,
    Stop,
    Store,
)

_MAX_STDERR_CHARACTERS = 500
_TAR_PATH = re.compile(r"[^\s'\"<>|;&=]+\.(?:tar(?:\.\w+)?|tgz)\b")
_LOOPBACK = re.compile(r"localhost(\..*)?|127(\.\d+){3}|0\.0\.0\.0|\[?::1\]?", re.IGNORECASE)
# For each launcher: the variable that counts its processes, and those that identify a launch.
_LAUNCHERS = {
    "SLURM_STEP_NUM_TASKS": ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    "OMPI_COMM_WORLD_SIZE": ("PMIX_NAMESPACE",),
    "HOROVOD_SIZE": ("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
    "WORLD_SIZE": ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
}


class Launch(NamedTuple):
    """One start of a job, whose processes share the output of `pipe:` commands."""

    name: str  # The file names of the launch's cached outputs contain this.
    token: str
    folder: Path  # This holds other files that must be deleted when the launch ends.


class Run(NamedTuple):
    """Identifies one execution of a `pipe:` command. Datasets with the same one share output."""

    tag: str
    working_folder: str
    launch: Launch | None  # None if later launches may reuse the output.


_joined_launches: dict[tuple[int, Path], Launch] = {}  # By process id and cache folder.
# For each command, this counts the datasets of this process that have used it.
_use_counts: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
_shared_use = ContextVar("shared_use", default="")


class CommandStore(Store):
    """Treats the standard output of a `pipe:` command as a file that can only be streamed."""

    def __init__(self, options: Options, runs: dict[str, Run], launches: "Launches") -> None:
        self._options, self._runs, self._launches = options, runs, launches

    def stat(self, url: str, stop: Stop) -> FileInfo:
        return FileInfo(0, self.run_of(url).tag)

    @contextlib.contextmanager
    def read(self, url: str, stop: Stop, span: Span | None = None) -> Iterator[Content]:
        if span:
            raise RangesUnsupportedError
        with contextlib.closing(self._stream(url, stop)) as chunks:
            yield Content(self.stat(url, stop), chunks)

    def list(self, url: str, stop: Stop, recursive: bool = False) -> Listing | None:
        return None

    def run_of(self, url: str) -> Run:
        """Decide whether this dataset reuses a `pipe:` command's cached output or runs it again.

        The ranks of a job open the same datasets in the same order, so they get the same `Run`.
        """
        if url not in self._runs:
            folder = os.getcwd()
            variables = [os.environ.get(name) for name in re.findall(r"\$\{?(\w+)", url)]
            files = map(_size_and_mtime, _TAR_PATH.findall(url.removeprefix(urls.PIPE)))
            if self._options.disk_cache_gb is not None:
                self._runs[url] = Run(digest([folder, *variables, *files]), folder, None)
            else:
                launch = self._launches.join()
                command = digest([url, folder, *variables, *files, launch.token])
                use = _shared_use.get() or next(_use_counts[command])
                self._runs[url] = Run(digest([command, use]), folder, launch)
        return self._runs[url]

    def _stream(self, url: str, stop: Stop) -> Generator[bytes, None, None]:
        """Run a command and yield its output. Closing the generator kills the command."""
        name, folder = urls.name_of(url), self.run_of(url).working_folder
        timeout = self._options.timeout_seconds
        with tempfile.TemporaryFile() as stderr:
            process = subprocess.Popen(
                url.removeprefix(urls.PIPE),
                shell=True,
                # A pickled dataset may be on a machine that lacks the folder.
                cwd=folder if os.path.isdir(folder) else None,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,  # This lets us kill the command's children too.
            )
            assert process.stdout is not None
            try:
                output = select.poll()
                output.register(process.stdout, select.POLLIN)
                deadline = time.monotonic() + timeout
                while True:
                    if stop.is_set():
                        raise CancelledError
                    if time.monotonic() > deadline:
                        raise ReadError(
                            "the command sent nothing for too long; if it is only slow, increase "
                            "timeout_seconds in storage_options",
                            name,
                        )
                    if not output.poll(100):
                        continue
                    if chunk := os.read(process.stdout.fileno(), CHUNK_BYTES):
                        yield chunk
                        deadline = time.monotonic() + timeout
                        continue
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(0.1)
                        break
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
                process.stdout.close()
            if process.returncode != 0:
                # Secrets are removed from a longer text, so that the cut cannot split a URL.
                stderr.seek(max(stderr.seek(0, os.SEEK_END) - 64 * _MAX_STDERR_CHARACTERS, 0))
                text = urls.scrub(stderr.read().decode(errors="replace")).strip()
                cause = f"the command failed with exit status {process.returncode}"
                raise ReadError(
                    f"{cause}: {text[-_MAX_STDERR_CHARACTERS:]}" if text else cause, name
                )


@contextlib.contextmanager
def run_once() -> Iterator[None]:
    """Run each `pipe:` command only once for all the datasets opened in this `with` block."""
    previous = _shared_use.set(f"block {next(_use_counts['block'])}")
    try:
        yield
    finally:
        _shared_use.reset(previous)


class Launches:
    """Tracks the running jobs that use a disk cache, and deletes finished jobs' command output."""

    def __init__(self, cache_folder: Path, delete_outputs: Callable[[str], None]) -> None:
        self._folder = cache_folder / "launches"
        self._delete_outputs = delete_outputs  # It takes the name of a launch.

    def join(self) -> Launch:
        """Register this process with its job, so that the job's cached `pipe:` output is kept."""
        key = os.getpid(), self._folder
        if key in _joined_launches:
            return _joined_launches[key]
        name = digest(_launch_identity())
        launch = Launch(name, uuid.uuid4().hex, self._folder / name)
        # After an error, this process keeps a token of its own and runs the commands itself.
        with contextlib.suppress(OSError), self._lock():
            if key not in _joined_launches:  # Another thread may have joined in the meantime.
                self._delete_finished()
                launch.folder.mkdir(exist_ok=True)
                members = os.open(launch.folder / "members", os.O_RDWR | os.O_CREAT, 0o666)
                fcntl.lockf(members, fcntl.LOCK_SH)
                if not os.fstat(members).st_size:
                    os.write(members, launch.token.encode())
                    os.fsync(members)
                _joined_launches[key] = launch._replace(token=os.pread(members, 64, 0).hex())
                atexit.register(self._leave, key, members)
        return _joined_launches.setdefault(key, launch)

    def _lock(self) -> Any:
        from filelock import FileLock  # Imported late, because local datasets never need it.

        self._folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self._folder.with_suffix(".lock"))

    def _leave(self, key: tuple[int, Path], members: int) -> None:
        if not self._folder.exists():  # The cache was deleted, and should not be created again.
            return
        with contextlib.suppress(OSError), self._lock():
            os.close(members)
            del _joined_launches[key]
            self._delete_finished()

    def _delete_finished(self) -> None:
        own = {
            os.path.realpath(launch.folder)
            for (pid, _), launch in list(_joined_launches.items())
            if pid == os.getpid()
        }
        for folder in self._folder.iterdir():
            if os.path.realpath(folder) not in own:
                with contextlib.suppress(OSError):
                    with open(folder / "members", "ab") as members:
                        # This fails if any member of the launch is still alive.
                        fcntl.lockf(members, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._delete_outputs(folder.name)
                    shutil.rmtree(folder)


def _launch_identity() -> list[object]:
    """Return a value that all ranks of this job share, and that no other running job has."""
    values = [
        (name, os.environ[name])
        for count, names in _LAUNCHERS.items()
        if os.environ.get(count, "1") != "1"
        for name in names
        if name in os.environ
    ]
    if values:
        # Jobs on other hosts may have the same loopback address, and share the cache.
        is_local = any(_LOOPBACK.fullmatch(value) for _, value in values)
        return [*values, os.environ.get("SLURM_JOB_ID"), os.uname().nodename if is_local else None]
    if parent := multiprocessing.parent_process():  # This covers torch.multiprocessing.spawn.
        return [os.uname().nodename, parent.pid]
    return [uuid.uuid4()]


def _size_and_mtime(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(os.path.expanduser(os.path.expandvars(path)))
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
