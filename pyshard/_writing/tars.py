"""The bytes of a tar, which depend on nothing but its members' names and bytes."""

import tarfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

END = bytes(2 * tarfile.BLOCKSIZE)
_CHUNK_BYTES = 1 << 20
_PADDING = [bytes(-size % tarfile.BLOCKSIZE) for size in range(tarfile.BLOCKSIZE)]
# Of a member with no name, no size, no time and no owner.
_BLANK = tarfile.TarInfo("").tobuf(tarfile.PAX_FORMAT)
_BLANK_SUM = int(_BLANK[148:154], 8) - sum(_BLANK[124:135])
_MODE, _TIME, _REST = _BLANK[100:124], _BLANK[135:148], _BLANK[154:]

Members = Iterable[tuple[str, bytes | Path]]  # Each extension, with its bytes or their file.


class _File(NamedTuple):
    path: Path
    size: int


class Sample(NamedTuple):
    """As it will lie in a tar."""

    key: str
    parts: list[bytes | _File]
    size: int
    has_files: bool


def laid_out(key: str, members: Members) -> Sample:
    parts: list[bytes | _File] = []
    total, has_files = 0, False
    for extension, source in members:
        content: bytes | _File
        if isinstance(source, bytes):
            content, size = source, len(source)
        else:
            content, has_files = _File(source, size := source.stat().st_size), True
        header, padding = _header(f"{key}.{extension}", size), _PADDING[size % tarfile.BLOCKSIZE]
        parts += header, content, padding
        total += len(header) + size + len(padding)
    return Sample(key, parts, total, has_files)


def _header(name: str, size: int) -> bytes:
    """tarfile gives the same bytes, but is much slower."""
    if len(name) > tarfile.LENGTH_NAME or not name.isascii() or size >= 8**11:
        info = tarfile.TarInfo(name)
        info.size = size
        return info.tobuf(tarfile.PAX_FORMAT, "utf-8")
    text, digits = name.encode(), b"%011o" % size
    checksum = _BLANK_SUM + sum(text) + sum(digits)
    return b"%b%b%b%b%06o%b" % (text.ljust(100, b"\0"), _MODE, digits, _TIME, checksum, _REST)


class Tar:
    """Gathers samples, and hands them to `put` with their offset.

    After an interrupt, it hands the same bytes over again, at the same offset.
    """

    def __init__(self, put: Callable[[bytes, int], object]) -> None:
        self._put = put
        self.keys: dict[str, None] = {}
        self.size = 0
        self._held: tuple[list[bytes], int] = [], 0  # And their offset.

    def add(self, sample: Sample) -> None:
        if sample.key in self.keys:
            raise RepeatedKeyError(
                f"the key {sample.key!r} is in this shard already, and readers would join the two "
                "samples; give each its own key"
            )
        self.keys[sample.key] = None
        self.size += sample.size
        if not sample.has_files:
            self._held[0].extend(sample.parts)  # type: ignore[arg-type]
        else:
            for part in sample.parts:
                self._held[0].append(part) if isinstance(part, bytes) else self._copy(part)
        if self.size - self._held[1] >= _CHUNK_BYTES:
            self._flush()

    def end(self) -> None:
        self._flush()
        self._put(END, self._held[1])

    def _flush(self) -> None:
        parts, offset = self._held
        self._put(data := b"".join(parts), offset)
        self._held = [], offset + len(data)

    def _copy(self, source: _File) -> None:
        with open(source.path, "rb") as file:
            left = source.size
            while left and (chunk := file.read(min(left, _CHUNK_BYTES))):
                self._held[0].append(chunk)
                if left := left - len(chunk):
                    self._flush()
            if left or file.read(1):
                raise OSError(f"{source.path} changed while it was read; pack it again")


class RepeatedKeyError(ValueError):
    pass
