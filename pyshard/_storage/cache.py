"""The cache folder, which many processes on many nodes may use at once, without locks."""

import contextlib
import fcntl
import hashlib
import os
import socket
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

_STALE_SECONDS = 600


def cache_folder(given: PathLike | None) -> Path:
    if chosen := given or os.environ.get("PYSHARD_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return cache_folder(os.path.join(os.environ.get("XDG_CACHE_HOME") or default, "pyshard"))


def digest(parts: Iterable[object]) -> str:
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=12).hexdigest()


def temporary_in(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex}{_host_tag()}.part"


@contextlib.contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """A name to write to, and then to rename from. Whatever is left under it is removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_in(path.parent)
    try:
        yield temporary
    finally:
        remove(temporary)


def hold(temporary: BinaryIO) -> None:
    """Until it is closed, or this process is killed, `remove_abandoned` leaves the file alone."""
    with contextlib.suppress(OSError):  # Where there are no locks, it leaves every file alone.
        fcntl.flock(temporary, fcntl.LOCK_EX)


def remove_abandoned(temporaries: Iterable[Path]) -> None:
    """Of files that are held from before their first byte until they are renamed."""
    for path in temporaries:
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            status = os.fstat(file.fileno())
            is_local = path.stem.endswith(_host_tag())
            # Another node's lock may not show here.
            if status.st_size and (is_local or time.time() - status.st_mtime > _STALE_SECONDS):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def _host_tag() -> str:
    return f".{digest([socket.gethostname()])[:8]}"


def flush_to_disk(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """Readers see all of the file or none. What has a checksum need not be `durable`."""
    with temporary_beside(path) as temporary:
        try:
            with open(temporary, "wb") as file:
                file.write(content)
                if durable:
                    flush_to_disk(file)
            os.replace(temporary, path)
        except OSError as error:
            if error.errno:
                error.filename = str(path)  # The temporary name would tell the user nothing.
            raise


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
