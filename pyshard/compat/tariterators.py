"""webdataset's `tariterators` module, with a C++ parser for tar streams.

Every name that is not defined here is webdataset's own.
"""

import contextlib
import functools
import importlib.util
import inspect
import io
import itertools
import os
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import webdataset
from webdataset import reraise_exception
from webdataset import tariterators as _original
from webdataset.gopen import Pipe
from webdataset.tariterators import group_by_keys as group_by_keys

from pyshard import _core
from pyshard._base.errors import DataError, ShardError, ShardNotFoundError, StreamError
from pyshard._storage import urls
from pyshard._storage.cache import Cache
from pyshard._storage.file_types import ChunkReader, decompressor_for, describe_non_tar
from pyshard._storage.naming.patterns import without_secrets
from pyshard._storage.storage import Storage

Handler = Callable[[Exception], object]
Sample = dict[str, Any]

_CHUNK_BYTES = 1 << 18
_MAGIC_BYTES = 16


class _EndOfShard(Sample):
    """The empty dict that webdataset 1.0 puts after each shard's files.

    Readers that were written for older versions look up "fname" and "data" in it. They get a file
    without a name, which they skip.
    """

    def __missing__(self, key: str) -> str | bytes:
        return b"" if key == "data" else ""


_HAS_END_OF_SHARD = "eof_value" in inspect.signature(_original.tar_file_expander).parameters
_END_OF_SHARD = _EndOfShard() if _HAS_END_OF_SHARD else None


def has_own_store(url: str) -> bool:
    """Return True if pyshard can read a URL or a command, and the user has not redirected it."""
    scheme = url.partition(":")[0]
    opener = webdataset.gopen_schemes.get(scheme)
    is_default = opener is None or (
        getattr(opener, "__module__", "") == "webdataset.gopen" and "ais" not in opener.__name__
    )
    if scheme in ("s3", "gs", "az") and opener and not importlib.util.find_spec("obstore"):
        return False
    return is_default and scheme in (*urls.SCHEMES, "pipe") and "GOPEN_REWRITE" not in os.environ


@contextlib.contextmanager
def _as_read_error(url: str | None = None) -> Iterator[None]:
    """Raise the OSError of one of webdataset's streams as a `ReadError` that is an OSError too."""
    try:
        yield
    except ShardError:
        raise
    except OSError as error:
        kind = ShardNotFoundError if isinstance(error, FileNotFoundError) else StreamError
        converted = kind(urls.scrub(str(error)), url and without_secrets(url))
        converted.errno = error.errno
        raise converted from None


def _open(url: str, options: dict[str, Any]) -> Any:
    if options or url.startswith(urls.PIPE) or not has_own_store(url):
        with _as_read_error(url):
            return webdataset.gopen(url, **options)

    def download() -> Iterator[bytes]:
        storage = Storage(None, Cache(None))
        with storage.interruptible() as stop, storage.stream(storage.register(url), stop) as file:
            yield from file.chunks

    chunks = download()
    first = next(chunks, b"")  # A missing shard must fail here, and not at the first read.
    return io.BufferedReader(ChunkReader(itertools.chain([first], chunks)))


def url_opener(
    data: Iterable[Sample], handler: Handler = reraise_exception, **kw: Any
) -> Iterator[Sample]:
    """Add an open "stream" to each dict that has a "url"."""
    for shard in data:
        url = shard["url"]
        try:
            shard["stream"] = _open(url, kw)
        except Exception as error:
            if not handler(error):
                return
        else:
            yield shard


def _files(stream: Any) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each regular file in a tar, which may be compressed."""

    def read() -> Any:
        with _as_read_error():
            chunk = stream.read(_CHUNK_BYTES)
            if not chunk and isinstance(stream, Pipe):
                stream.wait_for_child()  # A command's output ends before its status is known.
            return chunk

    chunks = iter(read, b"")
    head = b""
    while len(head) < _MAGIC_BYTES and (chunk := next(chunks, b"")):
        head += chunk
    chunks = itertools.chain([head], chunks)
    if decompressor := decompressor_for(head):
        plain = decompressor(io.BufferedReader(ChunkReader(chunks)))
        chunks, head = iter(functools.partial(plain.read1, _CHUNK_BYTES), b""), b"?"
    parser, files = _core.TarParser(), list[tuple[str, bytes]]()
    try:
        for chunk in chunks:
            has_ended = parser.feed(chunk, files)
            yield from files
            files.clear()
            if has_ended:
                return
        parser.finish()
    except DataError as error:
        yield from files  # These ended before the damage.
        is_first_header = error.cause.endswith("(offset 0)")
        cause = (is_first_header and describe_non_tar(head[:512])) or error.cause
        raise tarfile.ReadError(cause) from None


def tar_file_iterator(
    fileobj: Any,
    skip_meta: str | None = r"__[^/]*__($|/)",
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
) -> Iterator[Sample]:
    """Yield a dict with "fname" and "data" for each file in a tar stream."""
    skipped = None if skip_meta is None else re.compile(skip_meta)
    for name, data in _files(fileobj):
        is_metadata = name.startswith("__") and name.endswith("__") and "/" not in name
        if is_metadata or (skipped and skipped.match(name)):
            continue
        try:
            name = rename_files(name) if rename_files else name
            if select_files is not None and not select_files(name):
                continue
        except Exception as error:
            if not handler(error):
                return
        else:
            yield {"fname": name, "data": data}


def tar_file_expander(
    data: Iterable[Sample],
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
    eof_value: Any = _END_OF_SHARD,
) -> Iterator[Sample]:
    """Yield the files of each open shard, with their "__url__", and then `eof_value`."""
    for shard in data:
        origin = {"__url__": shard["url"]}
        if shard.get("local_path") is not None:
            origin["__local_path__"] = shard["local_path"]
        try:
            for file in tar_file_iterator(
                shard["stream"],
                handler=handler,
                select_files=select_files,
                rename_files=rename_files,
            ):
                file.update(origin)
                yield file
        except Exception as error:
            url = shard["url"]
            error.args += (urls.name_of(url) if has_own_store(url) else urls.scrub(url),)
            if not handler(error):
                return
        if eof_value is not None:
            yield eof_value


def tarfile_samples(
    src: Iterable[Sample],
    handler: Handler = reraise_exception,
    select_files: Callable[[str], bool] | None = None,
    rename_files: Callable[[str], str] | None = None,
) -> Iterator[Sample]:
    """Yield the samples in each shard of a stream of dicts that have a "url"."""
    streams = url_opener(src, handler=handler)
    files = tar_file_expander(
        streams, handler=handler, select_files=select_files, rename_files=rename_files
    )
    samples: Iterator[Sample] = group_by_keys(files, handler=handler)
    return samples


tarfile_to_samples = webdataset.pipelinefilter(tarfile_samples)


__all__ = [name for name in vars(_original) if name[0] != "_"]


def __getattr__(name: str) -> Any:
    return getattr(_original, name)


_UNPATCHED = {
    name: globals().get(name) or getattr(_original, name)
    for name in ("url_opener", "tar_file_iterator", "tar_file_expander", "group_by_keys")
}


def is_patched() -> bool:
    """Return True if a script has monkey-patched a function here, such as `group_by_keys`."""
    return any(globals()[name] is not function for name, function in _UNPATCHED.items())
