"""An output folder that is built under a hidden name, and moved into place when it is complete."""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from pyshard._base.errors import logger

# While a folder has only some of its files, this one makes readers refuse it.
_MARKER = "incomplete.tar.part"


@contextlib.contextmanager
def staged(out: Path, option: str, check: Callable[[Path], None]) -> Iterator[tuple[Path, Path]]:
    """A folder that becomes `out` if the block succeeds, and another for scratch files.

    `option` is how the user named it. `check` raises if what it holds must not be replaced.
    """
    _check(out, option, check)
    out.parent.mkdir(parents=True, exist_ok=True)
    with _termination_interrupts():
        try:
            work = Path(tempfile.mkdtemp(".part", ".pyshard-pack-", out.parent))
        except OSError as error:
            raise OSError(
                f"cannot write in {out.parent} ({error.strerror}); give {option} a new folder "
                "within one that you may write in"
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
            _check(out, option, check)  # Hours may have passed.
            _replace(out, new, old)
        except (OSError, ValueError) as error:
            raise OSError(f"{error}. {_how_to_finish(out, new, old)}") from error
        except KeyboardInterrupt:
            logger.warning("%s", _how_to_finish(out, new, old))
            raise
        shutil.rmtree(work, ignore_errors=True)


def _replace(out: Path, new: Path, old: Path) -> None:
    try:
        if out.exists():
            with contextlib.suppress(OSError):  # Mounted buckets have no modes.
                shutil.copymode(out, new)
            _move(out, old)
        _move(new, out)
    finally:
        if old.exists() and not out.exists():
            _move(old, out)


def _move(source: Path, target: Path) -> None:
    """Rename a folder. Where only files can be renamed, as on gcsfuse, move those one by one."""
    with contextlib.suppress(OSError):
        source.rename(target)
        return
    target.mkdir()
    names = sorted(os.listdir(source), key=lambda name: ((source / name).is_dir(), name))
    try:
        for folder in (target, source):
            (folder / _MARKER).touch()
        for name in names:
            if (source / name).is_dir():
                _move(source / name, target / name)
            else:
                (source / name).rename(target / name)
    except BaseException:
        with contextlib.suppress(OSError):
            if set(os.listdir(target)) <= {_MARKER}:  # Nothing was moved, so the source is intact.
                (source / _MARKER).unlink(missing_ok=True)
                shutil.rmtree(target)
        raise
    for folder in (source, target):
        (folder / _MARKER).unlink()
    source.rmdir()


def _how_to_finish(out: Path, new: Path, old: Path) -> str:
    earlier = f" The earlier output is in {old}." if old.exists() else ""
    if (old / _MARKER).exists():
        earlier = f" The earlier output is now partly in {out} and partly in {old}."
    if (new / _MARKER).exists():
        return (
            f"Some of the finished files are still in {new}; move them into {out}, and delete "
            f"{_MARKER} there.{earlier}"
        )
    return f"The finished files are kept in {new}; move them into an empty folder.{earlier}"


def _check(out: Path, option: str, check: Callable[[Path], None]) -> None:
    if not os.path.lexists(out):
        return
    if not out.is_dir():
        raise ValueError(f"{out} is not a folder; give {option} a new or empty one")
    if os.path.ismount(out) or Path.cwd().is_relative_to(out):
        raise ValueError(
            f"{out} is a mount point or holds the current folder, so it cannot be replaced in one "
            f"step; name a new folder within it, as {option} {out / 'shards'}"
        )
    if not os.access(out, os.W_OK):
        raise ValueError(f"{out} is read-only; give {option} another folder")
    check(out)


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
