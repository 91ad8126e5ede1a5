"""CPU time and memory of the calling process and its descendants. Linux only."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from pathlib import Path

import psutil

SAMPLE_INTERVAL_S = 0.02


def cpu_seconds() -> float:
    """User plus system time. The descendants must stay alive between the readings compared."""
    children = [child.cpu_times() for child in psutil.Process().children(recursive=True)]
    return time.process_time() + float(sum(times.user + times.system for times in children))


def serial_seconds() -> float:
    """CPU time of the calling thread and of the Loader's background thread, which share the GIL."""
    threads = (t for t in threading.enumerate() if t.name == "pyshard")
    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threads if thread.ident]
    return time.thread_time() + sum(map(time.clock_gettime, clocks))


def memory_bytes() -> int:
    """Anonymous and shared PSS, for a process forked by `isolation.Server`.

    Mapped files are left out: they are page cache, which other processes share and which a loader
    that calls `read` fills just as much.
    """
    pids = [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]
    # The server's share of the pages that it has in common with this tree is really the tree's.
    server = _rollup(os.getppid())
    anonymous = server["Pss_Anon"] - server["Private_Dirty"]
    mapped = 0
    held: dict[tuple[int, int], int] = {}
    for pid in pids:
        with contextlib.suppress(OSError, KeyError):  # it has just ended
            rollup = _rollup(pid)
            anonymous += rollup["Pss_Anon"]
            mapped += rollup["Pss_Shmem"]
            held.update(_shared_memory_files(pid))
    # A batch that waits in a DataLoader's queue is mapped by nobody: only a descriptor holds it.
    return anonymous + max(mapped, sum(held.values()))


def private_bytes() -> int:
    """All of this process that is resident and not a mapped file."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024


class PeakMemory:
    """Samples `memory_bytes` on a thread. That slows the tree down, so time nothing meanwhile."""

    def __init__(self) -> None:
        self.bytes = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self) -> PeakMemory:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        done = False
        while not done:
            done = self._done.wait(SAMPLE_INTERVAL_S)
            self.bytes = max(self.bytes, memory_bytes())

    def wait_for_prefetch(self, limit_s: float = 5.0) -> None:
        """Returns when the tree has gone idle, as it does behind a slow training step."""
        assert self._thread.ident is not None
        sampler = time.pthread_getcpuclockid(self._thread.ident)
        deadline = time.perf_counter() + limit_s
        while time.perf_counter() < deadline:
            before = cpu_seconds() - time.clock_gettime(sampler)
            time.sleep(0.1)
            if cpu_seconds() - time.clock_gettime(sampler) - before < 0.025:
                return


def _rollup(pid: int) -> dict[str, int]:
    rows = (line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:])
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows}


def _shared_memory_files(pid: int) -> dict[tuple[int, int], int]:
    sizes = {}
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):  # it has just been closed
            target = os.readlink(descriptor)
            if target.startswith(("/dev/shm/", "/memfd:")) and target.endswith(" (deleted)"):
                status = descriptor.stat()
                sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
    return sizes
