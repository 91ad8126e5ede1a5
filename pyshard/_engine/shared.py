"""Shared memory for the batches of a DataLoader worker, reused once the consumer is done with it.

Faulting in and freeing fresh shared pages costs as much as decoding the images that go into them.
But a worker cannot see its consumer's references, and must not overwrite a batch that is in use.
So the kernel does the counting. Each tensor gets its own open file description of the buffer, with
an flock on it. torch sends that description to the consumer, and the lock lasts until its last
descriptor and mapping have gone, in whichever process.
"""

import ctypes
import fcntl
import mmap
import os
import weakref

import numpy as np
import torch
import torch.multiprocessing
from numpy.typing import NDArray

_MOST_TRACKED = 16
_MOST_FREE = 3
_LIBC = ctypes.CDLL(None)  # conda's builds of Python have no os.memfd_create.
_MFD_CLOEXEC = 1


class _Buffer:
    def __init__(self, size: int) -> None:
        self.size = size
        self._descriptor = _LIBC.memfd_create(b"pyshard-batch", _MFD_CLOEXEC)
        if self._descriptor < 0:
            raise OSError("memfd_create failed")
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        os.ftruncate(self._descriptor, size)
        # The worker writes through this mapping, whose pages stay faulted in.
        self.bytes = np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8)

    def is_free(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return True

    def lend(self, size: int) -> torch.UntypedStorage:
        description = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDWR | os.O_CLOEXEC)
        try:
            fcntl.flock(description, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if self.is_free():
                raise OSError("this system's flock does not tell open file descriptions apart")
            return torch.UntypedStorage._new_shared_fd_cpu(description, size)  # type: ignore[attr-defined, no-any-return]
        finally:
            os.close(description)


class SharedPool:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._buffers: list[_Buffer] = []  # The most recently lent is last.
        # torch has no public way to make a storage that it sends as a given descriptor.
        self._works = hasattr(_LIBC, "memfd_create") and hasattr(
            torch.UntypedStorage, "_new_shared_fd_cpu"
        )

    def take(self, size: int) -> tuple[torch.UntypedStorage, NDArray[np.uint8]] | None:
        """A storage, with a faster way to write to it. None where buffers cannot be reused."""
        if not self._works or torch.multiprocessing.get_sharing_strategy() != "file_descriptor":  # type: ignore[no-untyped-call]
            return None
        if self._pid != os.getpid():
            self._pid, self._buffers = os.getpid(), []
        try:
            free = [buffer for buffer in self._buffers if buffer.is_free()]
            fitting = [buffer for buffer in free if size <= buffer.size < 2 * size]
            chosen = fitting[-1] if fitting else _Buffer(size)
            storage = chosen.lend(size)
        except OSError:
            self._works, self._buffers = False, []
            return None
        gone = [chosen, *free[:-_MOST_FREE]]
        self._buffers = [*(b for b in self._buffers if b not in gone), chosen][-_MOST_TRACKED:]
        return storage, chosen.bytes[:size]
