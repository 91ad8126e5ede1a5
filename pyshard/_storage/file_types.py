"""Recognizes a file's type from its first bytes, and decompresses shards."""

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

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TAR_HEADER_BYTES = 512
# Decompression fails once the output exceeds both this multiple of the input and this size.
MAX_GROWTH = 500
GROWTH_FLOOR_BYTES = 1 << 30

# The outcomes of decompression. Each is also the suffix of the unpacked file.
COMPLETE, TRUNCATED, CORRUPT = ".tar", ".cut", ".corrupt"
DAMAGE = {
    COMPLETE: "",
    TRUNCATED: "the compressed file is cut short",
    CORRUPT: "the compressed data is corrupt",
}

_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    # pzstd starts with a skippable frame. The window size is the one that `zstd --long=31` needs.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": functools.partial(
        zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
}

_DOWNLOAD = "download the shard again"
_PACK = "use `pyshard pack` to create shards from a folder of images"
# Files that are often mistaken for tars: a pattern for their first bytes, and the error message.
_NOT_TARS = {
    rb"\Z": f"the file is empty, probably because its download failed; {_DOWNLOAD}",
    rb"version https://(git-lfs|hawser)": "this is a Git LFS pointer, not the tar itself; run "
    "`git lfs pull` in its repository, or download it from a /resolve/ URL and not a /raw/ one",
    rb"/annex/objects/": "this is a git-annex pointer, not the tar itself; run `git annex get`",
    rb"(\xef\xbb\xbf)?\s*<": "this is HTML or XML, not a tar, so a server probably sent a web page "
    f"or an error. Open the file to see why, and {_DOWNLOAD} from its direct link, with a login if "
    "it needs one. A folder on a web server cannot be listed, so pass the URL of its "
    "pyshard-index.json, or a brace pattern for its tars",
    rb"PK(\x03\x04|\x05\x06)": "this is a zip archive, not a tar; unzip it, and then pass the tars "
    "that it contains, or run `pyshard pack` on its images",
    rb"7z\xbc\xaf|Rar!\x1a": f"this is a 7z or RAR archive, not a tar; extract it, and {_PACK}",
    rb"\x04\x22\x4d\x18": "this file uses LZ4, which is not supported; decompress it with `lz4 -d`",
    rb"\x1f\x8b\x08": "this file is still gzip data after decompression, so it was compressed "
    "twice; run `gunzip` on it once",
    rb"PAR1|ARROW1": "this is a Parquet or Arrow table, not a tar; pass only tars as shards. Read "
    "a table of metadata with pyshard.Column, and download a table of URLs with img2dataset",
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP": f"this is an image, not a tar; {_PACK}",
    rb"\0{512}": "the file starts with more zeros than a tar can, so it is probably an unfinished "
    f"download; {_DOWNLOAD}",
    rb"[^\0]*[\s{][^\0]*\Z": "this is text, not a tar. If it is an error message from a server, "
    f"fix the cause and {_DOWNLOAD}. If it lists shards, save it as a .txt file with one path on "
    "each line",
}


def read_head(path: str) -> bytes:
    """Return the first 512 bytes of a local file, which is the size of a tar header."""
    with open(path, "rb", buffering=0) as file:
        return file.read(TAR_HEADER_BYTES)


def describe_non_tar(head: bytes) -> str | None:
    """Return an error message if a file's first 512 bytes show a known type other than tar."""
    if head[257:262] == b"ustar":
        return None
    return next((text for magic, text in _NOT_TARS.items() if re.match(magic, head, re.S)), None)


def is_compressed(path: str) -> bool:
    return decompressor_for(read_head(path)) is not None


def decompressor_for(head: bytes) -> Callable[[BinaryIO], Any] | None:
    """Return the function that opens a compressed file with these first bytes, or None."""
    return next((open_ for magic, open_ in _DECOMPRESSORS.items() if re.match(magic, head)), None)


def decompress(name: str, chunks: Iterator[bytes], write: Callable[[bytes], object]) -> str:
    """Pass a shard's bytes to `write`, decompressing them if they are compressed.

    Returns COMPLETE, TRUNCATED or CORRUPT. After CORRUPT the caller must discard the output,
    because a wrong checksum does not show which bytes are right.
    """
    head = b""
    while len(head) < 16 and (chunk := next(chunks, b"")):
        head += chunk
    source = ChunkReader(itertools.chain([head], chunks))
    open_: Callable[[BinaryIO], Any] = decompressor_for(head) or (lambda plain: plain)
    written, outcome = 0, COMPLETE
    with open_(io.BufferedReader(source, 1 << 20)) as stream:
        while True:
            try:
                if not (chunk := stream.read1(1 << 20)):
                    break
            except EOFError:
                return TRUNCATED
            except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                if getattr(error, "errno", None) or isinstance(error, ShardError):
                    raise
                outcome = CORRUPT
                break
            write(chunk)
            written += len(chunk)
            if written > max(GROWTH_FLOOR_BYTES, MAX_GROWTH * source.bytes_read):
                raise ShardError(
                    f"the shard decompresses to over the limit of {MAX_GROWTH} times its size; "
                    "if that is expected, decompress it yourself and pass the plain tar",
                    name,
                )
    # A command reports its failure after its last chunk, and that error is the more useful one.
    deque(chunks, maxlen=0)
    return outcome


class ChunkReader(io.RawIOBase):
    """Presents an iterator of byte strings as a readable file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")
        self.bytes_read = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        self.bytes_read += size
        return size
