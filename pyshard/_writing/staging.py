"""An output folder that appears whole, or not at all."""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path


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
            _check(out, option, check)  # Hours may have passed.
            if out.exists():
                shutil.copymode(out, new)
                out.rename(old)
            new.rename(out)
        finally:
            if old.exists() and new.exists():
                old.rename(out)
            shutil.rmtree(work, ignore_errors=True)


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
