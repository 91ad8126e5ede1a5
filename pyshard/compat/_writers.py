"""webdataset's writers, on pyshard's."""

import bz2
import contextlib
import errno
import gzip
import lzma
import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pyshard._base.formats import FORMAT_EXTENSIONS
from pyshard._base.released import public
from pyshard._storage.file_types import zstd  # type: ignore[attr-defined]
from pyshard._writing import members
from pyshard._writing.shards import (
    Compress,
    ShardFile,
    TarBuilder,
    TarSample,
    sequential_writer,
    serialize_sample,
)
from pyshard._writing.writer import local_folder

_COMPRESSIONS: dict[str, Compress] = {
    "gz": lambda file: gzip.GzipFile("", "wb", fileobj=file, mtime=0),
    "bz2": lambda file: bz2.open(file, "wb"),  # noqa: SIM115
    "xz": lambda file: lzma.open(file, "wb"),  # noqa: SIM115
    "zst": lambda file: zstd.open(file, "wb"),
}


@public
class TarWriter:
    """Writes dicts with a "__key__" into one tar: a new file, which appears whole, or a stream.

    `user`, `group`, `mode`, `mtime` and `format` have no effect.
    """

    def __init__(
        self,
        fileobj: Any,
        user: str = "bigdata",
        group: str = "bigdata",
        mode: int = 0o444,
        compress: bool | str | None = None,
        encoder: Any = True,
        keep_meta: bool = False,
        mtime: float | None = None,
        format: object = None,
    ) -> None:
        fileobj = sys.stdout.buffer if fileobj == "-" else fileobj
        is_path = isinstance(fileobj, (str, os.PathLike))
        if compress is None and is_path:
            compress = next(filter(os.fspath(fileobj).endswith, _COMPRESSIONS), None)
        if compress not in (None, False, True, *_COMPRESSIONS):
            raise ValueError(f"compress must be one of {list(_COMPRESSIONS)}, not {compress!r}")
        wrap = _COMPRESSIONS["gz" if compress is True else compress] if compress else None
        self._encoder, self._keeps_meta = encoder, keep_meta
        self._target = _File(fileobj, wrap) if is_path else _Stream(fileobj, wrap)
        weakref.finalize(self, self._target.close)

    def write(self, obj: Mapping[str, Any]) -> int:
        """Returns the bytes of the members."""
        sample = dict(self._encoder(obj) if callable(self._encoder) else obj)
        if "__key__" not in sample:
            raise ValueError('a sample must have a "__key__"')
        key = members.validate_key(sample.pop("__key__"))
        own = {name.lower(): self._value(name, v) for name, v in sample.items() if name[:1] != "_"}
        found = members.encode_members(key, own)
        if self._keeps_meta:
            found += [
                (name, members.encode_value("txt", v))
                for name, v in sample.items()
                if name[:1] == "_"
            ]
        self._target.add(serialize_sample(key, sorted(found)))
        return sum(len(content) for _, content in found)

    def close(self) -> None:
        self._target.close()

    def __enter__(self) -> "TarWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _value(self, name: str, value: Any) -> Any:
        """Where webdataset encodes otherwise than `pyshard.Writer`."""
        kind = name.lower().removesuffix(".gz").rpartition(".")[2]
        if self._encoder is not True and not isinstance(self._encoder, Mapping):
            return value
        if isinstance(value, str):
            value = value.encode()
        elif (
            isinstance(self._encoder, Mapping)
            and kind in self._encoder
            and not isinstance(value, bytes)
        ):
            value = self._encoder[kind](value)
        elif kind in FORMAT_EXTENSIONS:
            is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
            if is_float and -0.001 < value.min() <= value.max() < 1.001:
                value = (value.clip(0, 1) * 255).astype(np.uint8)
            value = members.encode_value(kind, value, quality=100)
        is_to_pack = isinstance(value, bytes) and name.lower().endswith(".gz")
        return gzip.compress(value, mtime=0) if is_to_pack else value


class _Target(ABC):
    def __init__(self, tar: TarBuilder) -> None:
        self._tar, self._pid, self._lock = tar, os.getpid(), threading.Lock()
        self._is_open, self.is_whole = True, False

    def add(self, sample: TarSample) -> None:
        if not self._is_open or self._pid != os.getpid():
            raise ValueError("this writer is closed, or is another process's; make a new one")
        with self._lock, self._given_up_on_failure():
            self._tar.add(sample)

    def close(self) -> None:
        if self._is_open and self._pid == os.getpid():
            with self._lock, self._given_up_on_failure():
                self._finish()
                self._is_open, self.is_whole = False, True

    @contextlib.contextmanager
    def _given_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self._is_open = False
            self._discard()
            raise

    @abstractmethod
    def _finish(self) -> None: ...

    def _discard(self) -> None:
        return


class _File(_Target):
    def __init__(self, name: Any, wrap: Compress | None) -> None:
        self._path = local_folder(name)
        if os.path.lexists(self._path):
            text = "no shard is overwritten; delete it, or choose another name"
            raise FileExistsError(errno.EEXIST, text, str(self._path))
        self._shard = ShardFile(self._path.parent, wrap)
        super().__init__(self._shard.tar)

    def _finish(self) -> None:
        self._shard.publish(iter([self._path]))

    def _discard(self) -> None:
        self._shard.discard()


class _Stream(_Target):
    def __init__(self, stream: Any, wrap: Compress | None) -> None:
        out = wrap(stream) if wrap else stream
        self._end = out.close if wrap else out.flush
        super().__init__(TarBuilder(sequential_writer(out.write)))

    def _finish(self) -> None:
        self._tar.end()
        self._end()


@public
class ShardWriter:
    """Writes dicts with a "__key__" into the shards ``pattern % 0``, ``pattern % 1`` and so on.

    A shard ends once it has `maxcount` samples, or `maxsize` bytes of members. `post` then gets its
    name. `opener` makes a stream of a name. The other keywords are `TarWriter`'s.
    """

    def __init__(
        self,
        pattern: str,
        maxcount: int = 100_000,
        maxsize: float = 3e9,
        post: Callable[[str], object] | None = None,
        start_shard: int = 0,
        verbose: int = 1,
        opener: Callable[[str], Any] | None = None,
        **kw: Any,
    ) -> None:
        self.pattern, self.maxcount, self.maxsize = os.fspath(pattern), maxcount, maxsize
        self.post, self.verbose, self.shard = post, verbose, start_shard
        self._opener, self._options = opener, kw
        self._writer: TarWriter | None = None
        self.total = 0
        self.next_stream()

    def next_stream(self) -> None:
        self.finish()
        self.fname = self.pattern % self.shard
        if self.verbose:
            print(f"# writing {self.fname}, after {self.total} samples")
        self._stream = self._opener and self._opener(self.fname)
        self._writer = TarWriter(self._stream or self.fname, **self._options)
        self.shard += 1
        self.count = self.size = 0

    def write(self, obj: Mapping[str, Any]) -> None:
        if self._writer is None or self.count >= self.maxcount or self.size >= self.maxsize:
            self.next_stream()
        assert self._writer is not None
        self.size += self._writer.write(obj)
        self.count += 1
        self.total += 1

    def finish(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.close()
            if self._stream:
                self._stream.close()
            if self.post and writer._target.is_whole:
                self.post(self.fname)

    def close(self) -> None:
        self.finish()

    def __enter__(self) -> "ShardWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
