"""Puts files into the page cache, and takes them out."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path


def warm(paths: Iterable[str | Path]) -> None:
    buffer = bytearray(1 << 22)
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(paths: Iterable[str | Path]) -> None:
    """A virtual machine's host may still have them in a cache of its own."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
