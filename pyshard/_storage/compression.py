"""From a shard's bytes, compressed or not, to those of its plain tar."""

import bz2
import functools
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from pyshard._base.errors import ShardError
from pyshard._storage.files import head_of

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    # pzstd starts with a frame that is to be skipped. The window is that of `zstd --long=31`.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": functools.partial(
        zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
}

# How the unpacking ended is part of the file's name.
WHOLE, CUT, CORRUPT = ".tar", ".cut", ".corrupt"
DAMAGE = {
    WHOLE: "",
    CUT: "the compressed file is cut short",
    CORRUPT: "the compressed data is corrupt",
}

GROWTH_LIMIT = 500
GROWTH_FLOOR_BYTES = 1 << 30


def opener_of(path: str) -> Callable[[BinaryIO], Any] | None:
    return opener_for(head_of(path))


def opener_for(head: bytes) -> Callable[[BinaryIO], Any] | None:
    """Tell the compression by content."""
    return next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), None)


def unpack_stream(name: str, chunks: Iterator[bytes], write: Callable[[bytes], object]) -> str:
    """Write the plain tar, whether or not it comes compressed. Returns how that ended."""
    head = b""
    while len(head) < 16 and (chunk := next(chunks, b"")):
        head += chunk
    source = _Chunks(itertools.chain([head], chunks))
    opener: Callable[[BinaryIO], Any] = opener_for(head) or (lambda plain: plain)
    written = 0
    with opener(io.BufferedReader(source, 1 << 20)) as stream:
        while True:
            try:
                chunk = stream.read1(1 << 20)
            except EOFError:
                return CUT
            except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                if getattr(error, "errno", None) or isinstance(error, ShardError):
                    raise
                deque(chunks, maxlen=0)  # A command that failed is the better explanation.
                return CORRUPT  # A wrong checksum does not say which bytes are right.
            if not chunk:
                deque(chunks, maxlen=0)  # A command reports its failure at the very end.
                return WHOLE
            write(chunk)
            if (written := written + len(chunk)) > max(
                GROWTH_FLOOR_BYTES, GROWTH_LIMIT * source.count
            ):
                raise ShardError(
                    f"it unpacks to over the limit of {GROWTH_LIMIT} times its size; "
                    "if that is right, unpack it yourself",
                    name,
                )


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        self.count += size
        return size
