"""The stored results of a filter: a file for each piece, with a checksum and a bit a sample."""

import contextlib
import hashlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pyshard._base.errors import warn
from pyshard._datasets.digests import code_digest, settings_digest
from pyshard._storage.cache import digest, write_atomically
from pyshard._storage.files import for_each, version_of
from pyshard._storage.remote.urls import is_url
from pyshard._table.selection import Bits
from pyshard._table.table import Table

VERSION = 1
_CHECKSUM_BYTES = 16


class FilterCache:
    def __init__(self, table: Table, cache_key: str, predicate: object, is_bare: bool) -> None:
        cache = table.bindings[0].index.storage.cache
        self.folder = (
            cache / f"filters-v{VERSION}" / digest([is_bare, *_identity(table, cache_key)])
        )
        self._writable = True
        # The code is no part of the identity: the key says that a harmless edit keeps the result.
        self._code = code_digest(predicate, table.schema.fields).encode()
        self._code_path = self.folder / f"code.{sys.implementation.cache_tag}"
        with contextlib.suppress(OSError):
            if self._code_path.read_bytes() != self._code and any(self.folder.glob("*.bits")):
                warn(
                    f"the result stored under cache_key={cache_key!r} is used, but it came from "
                    "other code or constants than this predicate and its fields have. To judge "
                    f"the samples anew, change cache_key, or delete {self.folder}"
                )

    def read(self, piece: range) -> Bits | None:
        """None if it is missing or damaged."""
        try:
            content = self._path(piece).read_bytes()
        except OSError:
            return None
        checksum, bits = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return np.frombuffer(bits, np.uint8) if checksum == self._checksum(piece, bits) else None

    def write(self, piece: range, bits: Bits) -> None:
        if not self._writable:
            return
        content = bits.tobytes()
        try:
            if piece.start == 0:
                write_atomically(self._code_path, self._code, durable=False)
            write_atomically(
                self._path(piece), self._checksum(piece, content) + content, durable=False
            )
        except OSError as error:
            self._writable = False
            warn(
                f"the filter's result cannot be stored in {self.folder} ({error}), so each process "
                "works it out anew; set cache_dir= or PYSHARD_CACHE_DIR"
            )

    def _path(self, piece: range) -> Path:
        return self.folder / f"{piece.start}-{piece.stop}.bits"

    def _checksum(self, piece: range, bits: bytes) -> bytes:
        name = f"{self.folder.name}/{self._path(piece).name}".encode()
        return hashlib.blake2b(name + bits, digest_size=_CHECKSUM_BYTES).digest()


def _identity(table: Table, cache_key: str) -> Iterator[object]:
    """All that the result depends on, with the key standing in for the predicate."""
    yield from (repr(cache_key), table.selection.fingerprint, table.schema.is_dict)
    yield from ((name, settings_digest(field)) for name, field in table.schema.fields.items())
    counts = table.selection.count_between(table.shard_bounds()) if table.is_remote else ()
    in_view = set(itertools.compress(table.shard_names(), counts))
    for binding in table.bindings:
        index = binding.index
        yield binding.replaces_bad
        yield from zip(index.names, index.native.seek_keys(False), strict=True)
        # A published index holds no times, so the files themselves are asked.
        yield from for_each(version_of, list(filter(None, index.opened.paths)))
        if index.is_remote:
            shards = map(index.remote, range(len(index.names)))
            published = [s.name for s in shards if is_url(s.name) and not s.version]
            yield from index.storage.info(name for name in published if name in in_view)
