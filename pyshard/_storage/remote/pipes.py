"""The output of a `pipe:` command."""

import contextlib
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Generator

from pyshard._base.errors import CancelledError, ShardError
from pyshard._storage.remote import urls
from pyshard._storage.remote.threads import Stop

_ERROR_BYTES = 500


def output_of(url: str, timeout_seconds: float, stop: Stop) -> Generator[bytes, None, None]:
    """Yield it in chunks, and raise unless the command succeeds. Closing ends the command."""
    name = urls.name_of(url)
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            url.removeprefix(urls.PIPE),
            shell=True,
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
