"""Lets each rank publish a string to the others, through torch.distributed's key-value store.

No call waits for another rank. If the store fails, for example because the rank that hosts it has
exited, all further calls do nothing.
"""

import contextlib
import datetime
import os
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import get_worker_info

from pyshard._base.errors import logger
from pyshard._base.launch import group_rank

dist: Any = torch.distributed  # Its classes are absent from builds without distributed support.

_ABSENT = "-"
# Earlier versions create the result of compare_set() without the GIL, which can crash the process.
_HAS_SAFE_COMPARE_SET = torch.__version__ >= "2.4"
_CONNECT_TIMEOUT = datetime.timedelta(seconds=10)


class JobStore:
    """A connection to the process group's store, which DataLoader workers can also use."""

    def __init__(self, store: Any) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._pid = os.getpid()
        base = _without_prefixes(store)
        self._address = (base.host, base.port) if isinstance(base, dist.TCPStore) else None
        # Several jobs may share a server under their own prefixes, and torchrun may keep its server
        # when it restarts the ranks. Neither may see the other's values.
        job = store.compare_set("pyshard/job", "", uuid.uuid4().hex).decode()
        self._prefix = f"pyshard/{job}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/"
        self._prefix += f"{base.add(f'{self._prefix}launches/{self.rank}', 1)}/"
        # A reference to any other store would keep its server running after the group is destroyed.
        hosted = os.environ.get("MASTER_ADDR"), int(os.environ.get("MASTER_PORT") or 0)
        is_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self.outlives_ranks = is_torchrun and self._address == hosted
        self._clients: dict[int, Any] = {self._pid: base} if self.outlives_ranks else {}
        self._group: weakref.ref[Any] | None = weakref.ref(dist.group.WORLD)
        self._has_failed = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clients": {}, "_group": None, "_pid": 0}

    @property
    def is_owner(self) -> bool:
        """True in the process that created this connection, and False in its children."""
        return self._pid == os.getpid()

    def read(self, rank: int) -> str | None:
        found = self._exchange(rank, _ABSENT, _ABSENT)
        return None if found == _ABSENT else found

    def update(self, change: Callable[[str | None], str]) -> None:
        """Replace the string that this rank has published by `change(old_string)`.

        The update is atomic among the rank's threads and DataLoader workers.
        """
        while not self._has_failed:
            new = change(old := self.read(self.rank))
            if self._exchange(self.rank, old or "", new) == new:
                return

    def is_of_current_group(self) -> bool:
        return self._group is not None and self._group() is dist.group.WORLD is not None

    def _exchange(self, rank: int, expected: str, desired: str) -> str | None:
        # Unlike get(), compare_set() does not wait for an absent key.
        try:
            if not self._has_failed and (client := self._client()) is not None:
                return str(client.compare_set(f"{self._prefix}{rank}", expected, desired).decode())
        except (RuntimeError, OSError) as error:
            logger.debug(
                "pyshard stops checking that all ranks load the same data, because the process "
                "group's store failed: %s",
                error,
            )
        self._has_failed = True
        return None

    def _client(self) -> Any:
        pid = os.getpid()
        if pid not in self._clients and not self.is_owner and self._address is not None:
            # A forked worker must not write to its parent's socket.
            options: dict[str, Any] = {"timeout": _CONNECT_TIMEOUT, "wait_for_workers": False}
            self._clients[pid] = dist.TCPStore(*self._address, **options)
        if pid in self._clients:
            return self._clients[pid]
        return _without_prefixes(_default_store()) if self.is_of_current_group() else None


_connected: JobStore | None = None
_inherited_group: object = None
_connects_before_forks = False


def job_store() -> JobStore | None:
    """Connect to torch.distributed's key-value store, which all ranks share.

    Returns None if there is no such store, or in a child of a rank, such as a DataLoader worker.
    """
    global _connected
    if get_worker_info() is not None or not _HAS_SAFE_COMPARE_SET:
        return None
    has_group = group_rank() is not None
    own = _connected if _connected and _connected.is_owner else None
    # After the group is destroyed, torchrun's variables still split the data.
    if own and (own.is_of_current_group() if has_group else own.outlives_ranks):
        return own
    if not has_group or dist.group.WORLD is _inherited_group:
        return None
    _connected, store = None, _default_store()
    if isinstance(_without_prefixes(store), (dist.TCPStore, dist.FileStore)):
        with contextlib.suppress(RuntimeError, OSError):
            _connected = JobStore(store)
    return _connected


def connected_store() -> JobStore | None:
    """Return the existing connection to torch.distributed's key-value store, or None.

    A forked process gets the connection of its parent.
    """
    is_alive = _connected is not None and (
        _connected.outlives_ranks or _connected.is_of_current_group()
    )
    return _connected if is_alive else None


def collective_count() -> int:
    """Return 1 plus the number of collective operations, such as all-reduces, issued so far.

    Only the default process group counts. The result is 0 if the number is unknown.
    """
    try:
        return int(dist.group.WORLD._get_sequence_number_for_group()) + 1
    except (AttributeError, RuntimeError):  # There is no group, or its backend does not count.
        return 0


def connect_before_forks() -> None:
    """Make this process connect to the process group's store before it forks any workers.

    A fork hook is needed because a DataLoader calls no method of an iterable dataset beforehand.
    """
    global _connects_before_forks
    _connects_before_forks = True


def _before_fork() -> None:
    if _connects_before_forks and (group_rank() or (0, 1))[1] > 1:
        job_store()


def _after_fork_in_child() -> None:
    global _inherited_group
    _inherited_group = dist.group.WORLD if group_rank() else None


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


def _default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _without_prefixes(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store
