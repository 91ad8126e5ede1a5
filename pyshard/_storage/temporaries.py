"""Names temporary files, and finds those that were left behind by processes that have died."""

import contextlib
import fcntl
import hashlib
import os
import socket
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

ABANDONED_SECONDS = 600


def temporary_in(folder: Path) -> Path:
    """Return a unique path for a hidden temporary file in a folder."""
    return folder / f".{uuid.uuid4().hex}{_host_tag()}.part"


def is_abandoned(path: Path, other_host_seconds: float = ABANDONED_SECONDS) -> bool:
    """Return True if the process that wrote a temporary file is known to have ended.

    A writer must lock the file before its first byte, and keep it open until it is published.
    """
    with contextlib.suppress(OSError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        is_local = path.stem.endswith(_host_tag())
        # Another node's lock may not be visible here, so its files must also be old.
        if status.st_size and (is_local or time.time() - status.st_mtime > other_host_seconds):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
    return False


def remove_abandoned(paths: Iterable[Path], other_host_seconds: float = ABANDONED_SECONDS) -> None:
    for path in paths:
        if is_abandoned(path, other_host_seconds):
            with contextlib.suppress(OSError):
                path.unlink()


def _host_tag() -> str:
    host = socket.gethostname().encode(errors="surrogatepass")
    return f".{hashlib.blake2b(host, digest_size=12).hexdigest()[:8]}"
