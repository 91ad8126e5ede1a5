"""Builds the output folder of `pack` and `dataset.write`, and moves it into place when complete.

`pack` also records which files it wrote, so that `--force` never replaces any other file.
"""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pyshard._base.errors import ShardError, logger
from pyshard._base.progress import Progress, Show
from pyshard._index.published import listed_files, publish
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.cache import Cache, write_atomically
from pyshard._storage.naming.resolver import MANIFEST_NAME, Tar
from pyshard._storage.storage import Storage
from pyshard._writing.shards import Members, ShardSeries, serialize_sample

# Readers refuse a folder that contains this file. It is there while files are moved one by one.
_INCOMPLETE_MARKER = "incomplete.tar.part"
_RECORD_NAME = "pyshard-pack.json"
_RECORD_FORMAT = "pyshard-pack"
_FINGERPRINT_BYTES = 1 << 16  # This much is hashed at each end of a file.


def write_indexed(
    samples: Iterable[tuple[str, Members]],
    count: int,
    shards: ShardSeries,
    scratch: Path,
    show: Show,
) -> tuple[ShardIndex, Path]:
    """Write `count` samples to tar shards, and write an index of the shards next to them.

    Returns the index, and the path of its pyshard-index.json.
    """
    try:
        with Progress("Writing", count, " samples", show) as progress:
            for done, sample in enumerate(samples, 1):
                shards.add(serialize_sample(*sample))
                progress.set(done)
        shards.close()
    finally:
        shards.discard()
    # The shards are about to move, so their index must not go into the user's cache.
    storage = Storage(None, Cache(scratch))
    index = ShardIndex([Tar(str(path)) for path in shards.paths], storage, None, show)
    if (damage := index.damage()) or index.size != count:
        cause = damage[0].cause if damage else f"they hold {index.size:,} samples"
        raise ShardError(
            f"the {count:,} samples cannot be read back from the new shards ({cause}); check the "
            "disk, and write them again"
        )
    folder = shards.paths[0].with_name("index")
    return index, publish(index.names, index.opened.entries, folder, None, storage)


@contextlib.contextmanager
def staged_folder(
    out: Path, option: str, check: Callable[[Path], None]
) -> Iterator[tuple[Path, Path]]:
    """Yield two temporary folders: one that is renamed to `out` on success, and one for scratch.

    Args:
        option: The argument through which the user chose `out`, for error messages.
        check: Called if `out` exists. It raises if the folder's contents must not be replaced.
    """
    _check_destination(out, option, check)
    out.parent.mkdir(parents=True, exist_ok=True)
    with _interrupt_on_termination():
        try:
            work = Path(tempfile.mkdtemp(".part", ".pyshard-pack-", out.parent))
        except OSError as error:
            raise OSError(
                f"cannot write in {out.parent} ({error.strerror}); give {option} a new folder "
                "inside a writable one"
            ) from error
        new, scratch, old = work / "new", work / "scratch", work / "old"
        try:
            new.mkdir()
            scratch.mkdir()
            yield new, scratch
        except BaseException:
            shutil.rmtree(work, ignore_errors=True)
            raise
        # From here on the work is finished, so a failure must not delete it.
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            _check_destination(out, option, check)  # It may have changed during the writing.
            _replace(out, new, old)
        except (OSError, ValueError) as error:
            raise OSError(f"{error}. {_recovery_advice(out, new, old)}") from error
        except KeyboardInterrupt:
            logger.warning("%s", _recovery_advice(out, new, old))
            raise
        shutil.rmtree(work, ignore_errors=True)


def _replace(out: Path, new: Path, old: Path) -> None:
    try:
        if out.exists():
            with contextlib.suppress(OSError):  # Mounted buckets have no permission bits.
                shutil.copymode(out, new)
            _move(out, old)
        _move(new, out)
    finally:
        if old.exists() and not out.exists():
            _move(old, out)


def _move(source: Path, target: Path) -> None:
    """Rename a folder, or move its files one by one if that is not supported, as on gcsfuse."""
    with contextlib.suppress(OSError):
        os.rename(source, target)
        return
    target.mkdir()
    names = sorted(os.listdir(source), key=lambda name: ((source / name).is_dir(), name))
    try:
        for folder in (target, source):
            (folder / _INCOMPLETE_MARKER).touch()
        for name in names:
            if (source / name).is_dir():
                _move(source / name, target / name)
            else:
                os.rename(source / name, target / name)
    except BaseException:
        with contextlib.suppress(OSError):
            # If nothing was moved, the source is still complete.
            if set(os.listdir(target)) <= {_INCOMPLETE_MARKER}:
                (source / _INCOMPLETE_MARKER).unlink(missing_ok=True)
                shutil.rmtree(target)
        raise
    for folder in (source, target):
        (folder / _INCOMPLETE_MARKER).unlink()
    source.rmdir()


def _recovery_advice(out: Path, new: Path, old: Path) -> str:
    """Tell the user where the finished files are after a move has failed, and what to do."""
    earlier = f" The earlier output is in {old}." if old.exists() else ""
    if (old / _INCOMPLETE_MARKER).exists():
        earlier = f" The earlier output is now partly in {out} and partly in {old}."
    if (new / _INCOMPLETE_MARKER).exists():
        return (
            f"Some of the finished files are still in {new}; move them into {out}, and delete "
            f"{_INCOMPLETE_MARKER} there.{earlier}"
        )
    return f"The finished files are kept in {new}; move them into an empty folder.{earlier}"


def _check_destination(out: Path, option: str, check: Callable[[Path], None]) -> None:
    if not os.path.lexists(out):
        return
    if not out.is_dir():
        raise ValueError(f"{out} is not a folder; give {option} a new or empty folder")
    if os.path.ismount(out) or Path.cwd().is_relative_to(out):
        raise ValueError(
            f"{out} is a mount point or contains the working directory, so it cannot be replaced "
            f"atomically; give {option} a new folder inside it, such as {out / 'shards'}"
        )
    if not os.access(out, os.W_OK):
        raise ValueError(f"{out} is read-only; give {option} another folder")
    check(out)


@contextlib.contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C, so that a cancelled job deletes its partial output."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGHUP) if in_main else ()
    replaced = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in replaced:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in replaced:
            signal.signal(number, signal.SIG_DFL)


def write_pack_record(folder: Path) -> None:
    """List the files in `folder` and their hashes in a JSON file, so `--force` may replace them."""
    files = {name: _fingerprint(folder / name) for name in _files_in(folder)}
    record = {"format": _RECORD_FORMAT, "version": 1, "files": files}
    write_atomically(folder / _RECORD_NAME, json.dumps(record, indent=1).encode() + b"\n")


def is_pack(folder: Path) -> bool:
    return bool(_read_pack_record(folder))


def check_replaceable(out: Path, force: bool) -> None:
    """Raise unless `out` is empty, or `force` is set and it holds only unchanged `pack` output."""
    recorded = _read_pack_record(out)
    # `pyshard index` may have written the index again, with seek tables.
    index = listed_files(out / "index" / MANIFEST_NAME, Storage(None, Cache(out)))
    unrecorded = {_RECORD_NAME, *(f"index/{name}" for name in (MANIFEST_NAME, *index))}
    for name in _files_in(out):
        path = out / name
        if recorded and name in unrecorded:
            continue
        is_plain_file = path.is_file() and not path.is_symlink()
        if name not in recorded or not is_plain_file or recorded[name] != _fingerprint(path):
            raise ValueError(
                f"{path} is not output of `pyshard pack`, or was changed afterwards. Even --force "
                "does not delete such files; move it away, or give --out a new folder"
            )
    if recorded and not force:
        raise ValueError(
            f"{out} holds the output of an earlier `pyshard pack`; choose another --out, or pass "
            "--force to replace it"
        )


def _read_pack_record(folder: Path) -> dict[str, str]:
    """Return the size and hash that `pyshard pack` recorded for each file it wrote in `folder`."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / _RECORD_NAME).read_bytes())
        if (record["format"], record["version"]) == (_RECORD_FORMAT, 1):
            return dict(record["files"])
    return {}


def _files_in(folder: Path, prefix: str = "") -> Iterator[str]:
    """Yield the names in `folder`. Its subfolder `index` is listed as index/NAME for each file."""
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if prefix + name == "index" and path.is_dir() and not path.is_symlink():
            yield from _files_in(path, "index/")
        else:
            yield prefix + name


def _fingerprint(path: Path) -> str:
    """Return a string that identifies a file by its size and a hash of its start and its end."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        head = file.read(_FINGERPRINT_BYTES)
        file.seek(max(size - _FINGERPRINT_BYTES, 0))
        return f"{size}-{hashlib.blake2b(head + file.read(), digest_size=12).hexdigest()}"
