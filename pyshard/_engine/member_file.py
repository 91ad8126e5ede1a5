"""A seekable view of one file in a tar, which reads only the parts that are used."""

import io
from collections import OrderedDict
from typing import Any

from pyshard import _core
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.file_types import TAR_HEADER_BYTES
from pyshard._storage.stores.store import Stop

_LOCAL_BLOCK_BYTES, _REMOTE_BLOCK_BYTES = 1 << 17, 1 << 19
_KEPT_BYTES = 64 << 20


class MemberFile(io.RawIOBase):
    """Reads a member in blocks, and keeps the latest ones.

    Decoders read through C callbacks, which would lose an exception or blame the file for it. So a
    failed read looks like the end of the file, and its error is raised on leaving the `with` block.
    """

    def __init__(self, index: ShardIndex, member: _core.Member, extension: str) -> None:
        self.size, self.extension = member.size, extension
        self._index, self._member, self._position = index, member, 0
        self._block_bytes = _LOCAL_BLOCK_BYTES if member.is_local else _REMOTE_BLOCK_BYTES
        self._blocks: OrderedDict[int, memoryview] = OrderedDict()
        self._error: Exception | None = None

    def __exit__(self, *exception: object) -> None:
        self._blocks.clear()
        if (error := self._error) is not None:
            self._error = None
            raise error from None

    def close(self) -> None:
        """Stay open, so that another decoder can follow one that has closed the file."""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self.size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        out, first = memoryview(buffer).cast("B"), self._position
        end = min(first + len(out), self.size)
        while self._position < end and self._error is None:
            number, offset = divmod(self._position, self._block_bytes)
            try:
                part = self._block(number)[offset : offset + end - self._position]
            except Exception as error:
                self._error = error
                break
            out[self._position - first : self._position - first + len(part)] = part
            self._position += len(part)
        return self._position - first

    def _block(self, number: int) -> memoryview:
        if (block := self._blocks.get(number)) is not None:
            return block
        member, header = self._member, TAR_HEADER_BYTES * (number == 0)
        begin = member.offset + number * self._block_bytes
        end = min(begin + self._block_bytes, member.offset + self.size)
        if member.is_local:
            data = member.read_shard(begin - header, end)
        else:
            shard = self._index.remote(member.shard)
            data = self._index.storage.read(shard, begin - header, end, Stop())
        view = memoryview(data)
        if header:
            member.check_header(bytes(view[:header]))
        if len(self._blocks) * self._block_bytes >= _KEPT_BYTES:
            self._blocks.popitem(last=False)
        block = self._blocks[number] = view[header:]
        return block
