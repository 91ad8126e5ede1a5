"""What marks a folder as the output of `pyshard pack`, so that nothing else is replaced."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from pyshard._index.published import files_of
from pyshard._storage.cache import write_atomically
from pyshard._storage.names import MANIFEST_NAME
from pyshard._storage.remote.storage import Storage

_RECORD_NAME = "pyshard-pack.json"
_RECORD_FORMAT = "pyshard-pack"
_END_BYTES = 1 << 16


def write_record(folder: Path) -> None:
    files = {name: _mark(folder / name) for name in _files_in(folder)}
    record = {"format": _RECORD_FORMAT, "version": 1, "files": files}
    write_atomically(folder / _RECORD_NAME, json.dumps(record, indent=1).encode() + b"\n")


def is_pack(folder: Path) -> bool:
    return bool(_recorded(folder))


def check_replaceable(out: Path, force: bool) -> None:
    own = _recorded(out)
    # `pyshard index` may have written the index again, with seek tables.
    index = files_of(out / "index" / MANIFEST_NAME, Storage(None, out))
    unmarked = {_RECORD_NAME, *(f"index/{name}" for name in (MANIFEST_NAME, *index))}
    for name in _files_in(out):
        path = out / name
        if own and name in unmarked:
            continue
        if name not in own or path.is_symlink() or not path.is_file() or own[name] != _mark(path):
            raise ValueError(
                f"{path} is not output of `pyshard pack`, or was changed, and even --force keeps "
                "such files; move it away, or give --out a new folder"
            )
    if own and not force:
        raise ValueError(f"{out} holds an earlier pack; choose another --out, or pass --force")


def _recorded(folder: Path) -> dict[str, str]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads((folder / _RECORD_NAME).read_bytes())
        if (record["format"], record["version"]) == (_RECORD_FORMAT, 1):
            return dict(record["files"])
    return {}


def _files_in(folder: Path, prefix: str = "") -> Iterator[str]:
    """All that it holds, but for the index's folder itself."""
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if prefix + name == "index" and path.is_dir() and not path.is_symlink():
            yield from _files_in(path, "index/")
        else:
            yield prefix + name


def _mark(path: Path) -> str:
    """Tells a file from another of its name, by its size and its two ends."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        head = file.read(_END_BYTES)
        file.seek(max(size - _END_BYTES, 0))
        return f"{size}-{hashlib.blake2b(head + file.read(), digest_size=12).hexdigest()}"
