"""The output folder of `pyshard pack`: it appears whole, and replaces only an earlier pack."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from pyshard._index.published import files_of
from pyshard._storage.cache import write_atomically
from pyshard._storage.names import MANIFEST_NAME
from pyshard._storage.remote.storage import Storage

_RECORD_NAME = "pyshard-pack.json"
_RECORD_FORMAT = "pyshard-pack"
_END_BYTES = 1 << 16


@contextlib.contextmanager
def staged(out: Path, force: bool) -> Iterator[tuple[Path, Path]]:
    """A folder that becomes `out` if the block succeeds, and another for scratch files."""
    _check(out, force)
    out.parent.mkdir(parents=True, exist_ok=True)
    with _termination_interrupts():
        try:
            work = Path(tempfile.mkdtemp(".part", ".pyshard-pack-", out.parent))
        except OSError as error:
            raise OSError(
                f"cannot write in {out.parent} ({error.strerror}); give --out a new folder "
                "within one that you may write in"
            ) from error
        new, scratch, old = work / "new", work / "scratch", work / "old"
        try:
            new.mkdir()
            scratch.mkdir()
            yield new, scratch
            files = {name: _mark(new / name) for name in _files_in(new)}
            record = {"format": _RECORD_FORMAT, "version": 1, "files": files}
            write_atomically(new / _RECORD_NAME, json.dumps(record, indent=1).encode() + b"\n")
            _check(out, force)  # Hours may have passed.
            if out.exists():
                shutil.copymode(out, new)
                out.rename(old)
            new.rename(out)
        finally:
            if old.exists() and new.exists():
                old.rename(out)
            shutil.rmtree(work, ignore_errors=True)


def _check(out: Path, force: bool) -> None:
    if not os.path.lexists(out):
        return
    if not out.is_dir():
        raise ValueError(f"{out} is not a folder; give --out a new or empty one")
    if os.path.ismount(out) or Path.cwd().is_relative_to(out):
        raise ValueError(
            f"{out} is a mount point or holds the current folder, so it cannot be replaced in one "
            f"step; name a new folder within it, as --out {out / 'shards'}"
        )
    if not os.access(out, os.W_OK):
        raise ValueError(f"{out} is read-only; give --out another folder")
    own = _recorded(out)
    # `pyshard index` may have written the index again, with seek tables.
    index = files_of(out / "index" / MANIFEST_NAME, Storage(None, out))
    unmarked = {_RECORD_NAME, *(f"index/{name}" for name in (MANIFEST_NAME, *index))}
    for name in _files_in(out):
        path = out / name
        if own and name in unmarked:
            continue
        if name not in own or path.is_symlink() or not path.is_file() or own[name] != _mark(path):
            raise ValueError(
                f"{path} is not output of `pyshard pack`, or was changed, and even --force keeps "
                "such files; move it away, or give --out a new folder"
            )
    if own and not force:
        raise ValueError(f"{out} holds an earlier pack; choose another --out, or pass --force")


def _recorded(folder: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / _RECORD_NAME).read_bytes())
        if (record["format"], record["version"]) == (_RECORD_FORMAT, 1):
            return dict(record["files"])
    return {}


def _files_in(folder: Path, prefix: str = "") -> Iterator[str]:
    """All that it holds, but for the index's folder itself."""
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if prefix + name == "index" and path.is_dir() and not path.is_symlink():
            yield from _files_in(path, "index/")
        else:
            yield prefix + name


def _mark(path: Path) -> str:
    """Tells a file from another of its name, by its size and its two ends."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        head = file.read(_END_BYTES)
        file.seek(max(size - _END_BYTES, 0))
        return f"{size}-{hashlib.blake2b(head + file.read(), digest_size=12).hexdigest()}"


@contextlib.contextmanager
def _termination_interrupts() -> Iterator[None]:
    """So that a job which is cancelled, or loses its terminal, cleans up as on Ctrl-C."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGHUP) if in_main else ()
    taken = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
