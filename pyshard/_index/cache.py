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


@contextlib.contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """A name to write to, and then to rename from. Whatever is left under it is removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}{_host_tag()}.part")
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


class Claims:
    """Marker files that say "somebody is working on this".

    They only save work: two processes that both hold a claim write the same result. A marker has
    expired when its owner is gone, or has not touched it for a while by the observer's own clock.
    """

    EXPIRY_SECONDS = 10.0

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "claims"
        self._held: set[str] = set()
        self._seen: dict[str, tuple[int, float]] = {}
        self._touched = time.monotonic()
        self._host = socket.gethostname()

    def __enter__(self) -> "Claims":
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self._held):
            self.release(name)

    def take(self, name: str) -> bool:
        """Whether the caller should do the work now. It should if markers cannot be written."""
        marker = self._folder / name
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                with open(marker, "x") as file:
                    file.write(f"{self._host} {os.getpid()}\n")
            except FileExistsError:
                if not self._expired(marker):
                    return False
                marker.write_text(f"{self._host} {os.getpid()}\n")
        except OSError:
            pass
        self._held.add(name)
        return True

    def release(self, name: str) -> None:
        self._held.discard(name)
        remove(self._folder / name)

    def keep_alive(self) -> None:
        if time.monotonic() - self._touched < 1:
            return
        self._touched = time.monotonic()
        for name in self._held:
            with contextlib.suppress(OSError):
                os.utime(self._folder / name)

    def _expired(self, marker: Path) -> bool:
        try:
            host, _, pid = marker.read_text(errors="replace").strip().rpartition(" ")
            touched = marker.stat().st_mtime_ns
            if host == self._host and pid.isdigit():
                with contextlib.suppress(PermissionError, OverflowError):
                    os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
        except FileNotFoundError:
            return False
        last, since = self._seen.get(marker.name, (None, 0.0))
        if touched != last:
            self._seen[marker.name] = (touched, time.monotonic())
            return False
        return time.monotonic() - since > self.EXPIRY_SECONDS
