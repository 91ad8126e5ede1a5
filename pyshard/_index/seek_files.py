"""The files that hold seek tables. docs/reference/formats.md has their format."""

import contextlib
import hashlib
import os
from collections.abc import Container, Iterable
from pathlib import Path

from pyshard import _core
from pyshard._base.errors import DataError, ShardError, ShardNotFoundError, warn
from pyshard._storage.cache import flush_to_disk, hold, remove, temporary_beside

SUFFIX = ".seek"


def folder_in(cache: Path) -> Path:
    return cache / f"seek-v{_core.SEEK_VERSION}"


def write(folder: Path, sections: Iterable[tuple[int, bytes]]) -> str:
    """Store sections under their keys, holding one at a time. Returns the file's name."""
    encoder = _core.SeekFileEncoder()
    with temporary_beside(folder / SUFFIX) as temporary, open(temporary, "wb") as file:
        hold(file)
        file.write(encoder.head())
        for key, section in sections:
            file.write(section)
            encoder.add(key, section)
        file.write(tail := encoder.tail())
        flush_to_disk(file)
        name = hashlib.blake2b(tail, digest_size=12).hexdigest() + SUFFIX
        os.replace(temporary, folder / name)
    return name


def cached(cache: Path, seen: Container[Path] = ()) -> dict[Path, _core.SeekFile]:
    """All those of a cache, which is rid of the ones that can't be opened."""
    files = {}
    with contextlib.suppress(OSError):
        for path in folder_in(cache).glob(f"*{SUFFIX}"):
            try:
                if path not in seen:
                    files[path] = _core.SeekFile(os.fsencode(path))
            except DataError as error:
                warn(unusable(f"{path}: {error.cause}"))
                remove(path)
            except ShardError:
                continue
    return files


def published(paths: Iterable[str]) -> list[_core.SeekFile]:
    """A copy of the data may leave these out."""
    files = []
    for path in paths:
        try:
            files.append(_core.SeekFile(os.fsencode(path)))
        except ShardNotFoundError:
            continue
        except ShardError as error:
            warn(unusable(f"{path}: {error.cause}"))
    return files


def unusable(cause: str) -> str:
    return (
        f"{cause}. Images are decoded without those seek tables, which is only slower; "
        f"delete the cache's {folder_in(Path()).name} folder, and seek_tables=True or "
        "`pyshard index --seek` gets them anew"
    )
