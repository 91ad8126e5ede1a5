"""The stored pieces of a pass over a view: a file for each, with a checksum."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from pyshard._base.errors import warn
from pyshard._datasets.digests import settings_digest
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.cache import digest, remove, write_atomically
from pyshard._storage.claims import Claims
from pyshard._storage.files import for_each, version_of
from pyshard._storage.remote.urls import is_url
from pyshard._table.table import Table

VERSION = 1
_CHECKSUM_BYTES = 16
_OUTPUTS = "outputs"


class PieceCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writable = True

    @classmethod
    def of(cls, table: Table, kind: str, settings: object) -> "PieceCache":
        """The cache of a result that depends only on the table and on `settings`."""
        cache = table.bindings[0].index.storage.cache
        return cls(cache / f"{kind}-v{VERSION}" / digest([settings, *_identity(table)]))

    def for_code(self, code: str, outputs: bytes, agrees: Callable[[bytes], bool]) -> "PieceCache":
        """The cache of one version of the user's code, which gave `outputs` for some samples.

        Each version has its own folder, so a job never replaces a result that another is using.
        A stored version is used if it has the same `code`, and `agrees` accepts its outputs.
        """
        prefix = digest([self.folder.name, code])
        caches = []

        def is_stored(_: object) -> bool:
            with contextlib.suppress(OSError):
                for folder in sorted(self.folder.parent.glob(f"{prefix}-*")):
                    stored = (cache := PieceCache(folder))._read(_OUTPUTS)
                    if stored is not None and agrees(stored):
                        caches.append(cache)
                        return True
            return False

        # Ranks take turns, so that outputs which differ by rounding lead to one folder.
        with Claims(self.folder.parent) as claims:
            for _, is_mine in claims.in_turn({prefix: None}, is_stored):
                if is_mine:
                    suffix = hashlib.sha256(outputs).hexdigest()[:16]
                    caches.append(PieceCache(self.folder.with_name(f"{prefix}-{suffix}")))
                    caches[0]._write(_OUTPUTS, outputs)
        return caches[0]

    def has(self, piece: range) -> bool:
        return self.read(piece) is not None

    def read(self, piece: range) -> bytes | None:
        """None if it is missing or damaged."""
        return self._read(_file_name(piece))

    def write(self, piece: range, content: bytes) -> bool:
        """Returns whether it could be stored."""
        return self._write(_file_name(piece), content)

    def remove(self) -> None:
        for path in self.folder.glob("*.piece"):
            remove(path)

    def _read(self, name: str) -> bytes | None:
        try:
            stored = (self.folder / name).read_bytes()
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return content if checksum == self._checksum(name, content) else None

    def _write(self, name: str, content: bytes) -> bool:
        try:
            if self._writable:
                stored = self._checksum(name, content) + content
                write_atomically(self.folder / name, stored, durable=False)
        except OSError as error:
            self._writable = False
            warn(
                f"the result cannot be stored in {self.folder} ({error}), so each process computes "
                "it again; set cache_dir= or PYSHARD_CACHE_DIR"
            )
        return self._writable

    def _checksum(self, name: str, content: bytes) -> bytes:
        checksum = hashlib.sha256(f"{self.folder.name}/{name}".encode())
        checksum.update(content)
        return checksum.digest()[:_CHECKSUM_BYTES]


def _file_name(piece: range) -> str:
    return f"{piece.start}-{piece.stop}.piece"


def _identity(table: Table) -> Iterator[object]:
    """Everything about the table that a result depends on, apart from the user's code."""
    yield from (table.selection.fingerprint, table.schema.is_dict)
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
