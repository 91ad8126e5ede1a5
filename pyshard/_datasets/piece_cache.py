"""The stored pieces of a pass over a view: a file for each, with a checksum."""

import contextlib
import hashlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

from pyshard._base.errors import warn
from pyshard._datasets.digests import code_digest, settings_digest
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.cache import digest, remove, write_atomically
from pyshard._storage.files import for_each, version_of
from pyshard._storage.remote.urls import is_url
from pyshard._table.table import Table

VERSION = 1
_CHECKSUM_BYTES = 16


class PieceCache:
    def __init__(
        self, table: Table, kind: str, cache_key: str | None, predicate: object, settings: object
    ) -> None:
        cache = table.bindings[0].index.storage.cache
        identity = digest([settings, *_identity(table, cache_key)])
        self.folder = cache / f"{kind}-v{VERSION}" / identity
        self._writable = True
        # The code is no part of the identity: the key says that a harmless edit keeps the result.
        self._code = code_digest(predicate, table.schema.fields).encode()
        self._code_path = self.folder / f"code.{sys.implementation.cache_tag}"
        with contextlib.suppress(OSError):
            is_used = any(self.folder.glob("*.piece")) or any(self.folder.glob("*.npy"))
            if cache_key is not None and self._code_path.read_bytes() != self._code and is_used:
                warn(
                    f"the result stored under cache_key={cache_key!r} is used, but it came from "
                    "other code or constants than there are now. To work it out anew, change "
                    f"cache_key, or delete {self.folder}"
                )

    def has(self, piece: range) -> bool:
        return self.read(piece) is not None

    def read(self, piece: range) -> bytes | None:
        """None if it is missing or damaged."""
        try:
            stored = self._path(piece).read_bytes()
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return content if checksum == self._checksum(piece, content) else None

    def write(self, piece: range, content: bytes) -> bool:
        """Returns whether it could."""
        try:
            if self._writable and piece.start == 0:
                write_atomically(self._code_path, self._code, durable=False)
            if self._writable:
                stored = self._checksum(piece, content) + content
                write_atomically(self._path(piece), stored, durable=False)
        except OSError as error:
            self._writable = False
            warn(
                f"the result cannot be stored in {self.folder} ({error}), so each process works it "
                "out anew; set cache_dir= or PYSHARD_CACHE_DIR"
            )
        return self._writable

    def remove(self) -> None:
        for path in self.folder.glob("*.piece"):
            remove(path)

    def _path(self, piece: range) -> Path:
        return self.folder / f"{piece.start}-{piece.stop}.piece"

    def _checksum(self, piece: range, content: bytes) -> bytes:
        checksum = hashlib.sha256(f"{self.folder.name}/{self._path(piece).name}".encode())
        checksum.update(content)
        return checksum.digest()[:_CHECKSUM_BYTES]


def _identity(table: Table, cache_key: str | None) -> Iterator[object]:
    """All that the result depends on, with the key standing in for the user's code."""
    yield from (repr(cache_key), table.selection.fingerprint, table.schema.is_dict)
    yield from ((name, settings_digest(field)) for name, field in table.schema.fields.items())
    counts = table.selection.count_between(table.shard_bounds()) if table.is_remote else ()
    in_view = set(itertools.compress(table.shard_names(), counts))
    for binding in table.bindings:
        yield binding.replaces_bad
        yield from _versions(binding.index, in_view)
        for name, match in binding.matches.items():
            yield name, match.identity, match.side.values_identity
            if (shards := match.side.shards) is not None:
                yield from _versions(shards, set(shards.names))


def _versions(index: ShardIndex, in_view: set[str]) -> Iterator[object]:
    yield from zip(index.names, index.native.seek_keys(False), strict=True)
    # A published index holds no times, so the files themselves are asked.
    yield from for_each(version_of, list(filter(None, index.opened.paths)))
    if index.is_remote:
        shards = map(index.remote, range(len(index.names)))
        published = [s.name for s in shards if is_url(s.name) and not s.version]
        yield from index.storage.info(name for name in published if name in in_view)
