"""The processes of one launch, which share the output of `pipe:` commands through the cache.

Each launch has a folder in the disk cache, with a file that holds a random token. Every member
keeps a shared lock on that file until it exits. A folder whose file nobody has locked belongs to a
launch that has ended, so it is deleted. A later launch with the same identity gets a new token.

The locks are POSIX record locks, which forked children do not inherit. A process loses such a lock
when it closes any descriptor of the file, so it never opens the file of its own launch again.
"""

import atexit
import contextlib
import fcntl
import multiprocessing
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import NamedTuple

from pyshard._storage.cache import digest
from pyshard._storage.remote.ledger import Ledger, locked

# For each launcher: the variable that counts its processes, and those that identify a launch.
_LAUNCHERS = {
    "SLURM_STEP_NUM_TASKS": ("SLURM_JOB_ID", "SLURM_STEP_ID"),
    "OMPI_COMM_WORLD_SIZE": ("PMIX_NAMESPACE",),
    "HOROVOD_SIZE": ("HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
    "WORLD_SIZE": ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
}
_LOOPBACK = re.compile(r"localhost(\..*)?|127(\.\d+){3}|0\.0\.0\.0|\[?::1\]?", re.IGNORECASE)


class Launch(NamedTuple):
    name: str  # The cached outputs of this launch have it in their file names.
    token: str
    folder: Path  # For other files that must not outlive the launch.


_joined: dict[tuple[int, Path], Launch] = {}  # By process id and cache folder.


def join(ledger: Ledger) -> Launch:
    """Make this process a member of its launch, and delete what finished launches have left."""
    place = os.getpid(), ledger.folder
    if place in _joined:
        return _joined[place]
    name = digest(_identity())
    launch = Launch(name, uuid.uuid4().hex, ledger.folder / "launches" / name)
    try:
        launch.folder.parent.mkdir(parents=True, exist_ok=True)
        with locked(ledger.folder / "launches.lock"):
            if place not in _joined:  # Another thread may have joined meanwhile.
                _remove_finished(ledger)
                launch.folder.mkdir(exist_ok=True)
                members = os.open(launch.folder / "members", os.O_RDWR | os.O_CREAT, 0o666)
                fcntl.lockf(members, fcntl.LOCK_SH)
                if not os.fstat(members).st_size:
                    os.write(members, launch.token.encode())
                    os.fsync(members)
                _joined[place] = launch._replace(token=os.pread(members, 64, 0).hex())
                atexit.register(_leave, place, ledger, members)
    except OSError:
        pass  # With a token of its own, this process runs the commands itself.
    return _joined.setdefault(place, launch)


def _identity() -> list[object]:
    """A value that the processes of this launch share, and no other running launch has."""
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
    if parent := multiprocessing.parent_process():  # As under torch.multiprocessing.spawn.
        return [os.uname().nodename, parent.pid]
    return [uuid.uuid4()]


def _leave(place: tuple[int, Path], ledger: Ledger, members: int) -> None:
    with contextlib.suppress(OSError), locked(ledger.folder / "launches.lock"):
        os.close(members)
        del _joined[place]
        _remove_finished(ledger)


def _remove_finished(ledger: Ledger) -> None:
    own = {
        os.path.realpath(launch.folder)
        for (pid, _), launch in list(_joined.items())
        if pid == os.getpid()
    }
    for folder in (ledger.folder / "launches").iterdir():
        if os.path.realpath(folder) not in own:
            with contextlib.suppress(OSError):
                with open(folder / "members", "ab") as members:
                    fcntl.lockf(members, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Fails if one is alive.
                ledger.discard(f"whole/*-{folder.name}*")
                shutil.rmtree(folder)
