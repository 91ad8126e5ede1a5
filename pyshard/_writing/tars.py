"""Writes samples into tars that depend on nothing but their names and bytes."""

import math
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pyshard._base.progress import Progress
from pyshard._storage.cache import flush_to_disk
from pyshard._writing.image_folder import Sample

_END = bytes(2 * tarfile.BLOCKSIZE)
_CHUNK_BYTES = 1 << 20


class _Member(NamedTuple):
    header: bytes
    size: int
    source: Path | bytes

    @property
    def padding(self) -> int:
        return -self.size % tarfile.BLOCKSIZE


def write_shards(
    samples: Iterator[Sample],
    folder: Path,
    most_samples: int | None,
    most_bytes: float | None,
    progress: Progress,
) -> list[Path]:
    """A sample of more than `most_bytes` gets a shard of its own."""
    planned = ([_member(*item) for item in sample.items()] for sample in samples)
    paths: list[Path] = []
    done = 0
    members = next(planned, None)
    while members:
        paths.append(folder / f"{len(paths):05}.tar")
        last = done + (most_samples or math.inf)
        with open(paths[-1], "xb") as tar:
            while members and done < last:
                size = sum(len(m.header) + m.size + m.padding for m in members)
                if most_bytes and tar.tell() and tar.tell() + size + len(_END) > most_bytes:
                    break
                for member in members:
                    _write(member, tar)
                progress.set(done := done + 1)
                members = next(planned, None)
            tar.write(_END)
            flush_to_disk(tar)
    return paths


def _member(name: str, source: Path | bytes) -> _Member:
    info = tarfile.TarInfo(name)  # With no time and no owner.
    info.size = len(source) if isinstance(source, bytes) else source.stat().st_size
    return _Member(info.tobuf(tarfile.PAX_FORMAT, "utf-8"), info.size, source)


def _write(member: _Member, tar: BinaryIO) -> None:
    tar.write(member.header)
    if isinstance(member.source, bytes):
        tar.write(member.source)
    else:
        with open(member.source, "rb") as file:
            left = member.size
            while left and (chunk := file.read(min(left, _CHUNK_BYTES))):
                left -= tar.write(chunk)
            if left or file.read(1):
                raise OSError(f"{member.source} changed while it was read; pack it again")
    tar.write(bytes(member.padding))
