"""Files in the cache that one process makes, and that all of them map."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from pyshard._base.errors import ShardError, warn
from pyshard._storage.cache import flush_to_disk, hold, remove_abandoned, temporary_beside
from pyshard._storage.claims import Claims

T = TypeVar("T")


class Stored(Generic[T]):
    """`write` makes the file, and `read` maps it. Pickled, it opens the file again on first use.

    The path must tell all that the content depends on.
    """

    def __init__(
        self, path: Path, write: Callable[[BinaryIO], None], read: Callable[[Path], T]
    ) -> None:
        self.path, self._write, self._read = path, write, read
        self._value: T | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_value": None}

    def __deepcopy__(self, memo: object) -> "Stored[T]":
        return self

    def is_there(self) -> bool:
        """A file that is cut short is as good as none."""
        if self._value is None:
            with contextlib.suppress(OSError, ValueError, EOFError):
                self._value = self._read(self.path)
        return self._value is not None

    def get(self) -> T:
        if self._value is None:
            with Claims(self.path.parent) as claims:
                for _, is_mine in claims.in_turn({self.path.name: self}, Stored.is_there):
                    if is_mine:
                        with claims.kept_alive():
                            self._make()
        assert self._value is not None
        return self._value

    def _make(self) -> None:
        try:
            self._write_file()
        except OSError as error:
            if isinstance(error, ShardError):
                raise
            warn(
                f"nothing can be stored in {self.path.parent} ({error}), so each process makes its "
                "own copy in a temporary folder; set cache_dir= or PYSHARD_CACHE_DIR"
            )
            self.path = Path(_temporary_folder().name, self.path.name)
            self._write_file()
        self._value = self._read(self.path)

    def _write_file(self) -> None:
        remove_abandoned(self.path.parent.glob(".*.part"))
        with temporary_beside(self.path) as temporary, open(temporary, "wb") as file:
            hold(file)
            self._write(file)
            flush_to_disk(file)
            os.replace(temporary, self.path)


def map_array(path: Path) -> NDArray[Any]:
    """Of an .npy file. It is read-only."""
    return np.asarray(np.lib.format.open_memmap(path, "r"))


@functools.cache
def _temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="pyshard-")
