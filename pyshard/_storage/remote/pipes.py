"""Runs `pipe:` commands, and decides when an earlier run's output may be reused."""

import contextlib
import itertools
import os
import re
import select
import signal
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from pyshard._base.errors import CancelledError, ShardError
from pyshard._storage.cache import digest
from pyshard._storage.remote import urls
from pyshard._storage.remote.launches import Launch
from pyshard._storage.remote.threads import Stop

_ERROR_BYTES = 500
_TAR_PATH = re.compile(r"[^\s'\"<>|;&=]+\.(?:tar(?:\.\w+)?|tgz)\b")

# How many datasets of this process have used each command.
_openings: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
_shared_opening = ContextVar("shared_opening", default="")


class Run(NamedTuple):
    """One run of a command. Processes that have equal runs share one output."""

    tag: str
    working_folder: str
    launch: Launch | None  # None if later launches may reuse the output.


def run_for(url: str, launch: Launch | None) -> Run:
    """The run that a new dataset reads.

    The ranks of a launch open the same datasets, so they agree on the number of each opening.
    """
    folder = os.getcwd()
    variables = [os.environ.get(name) for name in re.findall(r"\$\{?(\w+)", url)]
    files = map(_size_and_time, _TAR_PATH.findall(url.removeprefix(urls.PIPE)))
    if launch is None:
        return Run(digest([folder, *variables, *files]), folder, None)
    command = digest([url, folder, *variables, *files, launch.token])
    opening = _shared_opening.get() or next(_openings[command])
    return Run(digest([command, opening]), folder, launch)


@contextlib.contextmanager
def run_once() -> Iterator[None]:
    """Within this block, all datasets share one run of each command."""
    previous = _shared_opening.set(f"block {next(_openings['block'])}")
    try:
        yield
    finally:
        _shared_opening.reset(previous)


def _size_and_time(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(os.path.expanduser(os.path.expandvars(path)))
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def output_of(
    url: str, run: Run, timeout_seconds: float, stop: Stop
) -> Generator[bytes, None, None]:
    """Yield it in chunks, and raise unless the command succeeds. Closing ends the command."""
    name = urls.name_of(url)
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            url.removeprefix(urls.PIPE),
            shell=True,
            # A pickled dataset may be on a machine that lacks the folder.
            cwd=run.working_folder if os.path.isdir(run.working_folder) else None,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            start_new_session=True,  # So that all its children can be ended with it.
        )
        assert process.stdout is not None
        try:
            output = select.poll()
            output.register(process.stdout, select.POLLIN)
            deadline = time.monotonic() + timeout_seconds
            while True:
                if stop.is_set():
                    raise CancelledError
                if time.monotonic() > deadline:
                    raise ShardError(
                        "the command sent nothing for too long; see timeout_seconds", name
                    )
                if not output.poll(100):
                    continue
                if chunk := os.read(process.stdout.fileno(), 1 << 20):
                    yield chunk
                    deadline = time.monotonic() + timeout_seconds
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
            errors.seek(max(errors.seek(0, os.SEEK_END) - 64 * _ERROR_BYTES, 0))
            said = urls.scrub(errors.read().decode(errors="replace")).strip()[-_ERROR_BYTES:]
            cause = f"the command failed with exit status {process.returncode}"
            raise ShardError(f"{cause}: {said}" if said else cause, name)
