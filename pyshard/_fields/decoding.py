"""Decodes a sample's text, label, JSON, array and gzip files. Invalid data raises DataError."""

import contextlib
import gzip
import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard._base.errors import DataError
from pyshard._base.strings import text_encoding

JSON_DEPTH_LIMIT = 200
JSON_BYTES_LIMIT = 128 << 20  # Python's objects take up to 30 times the size of the text.
UNPACKED_MEMBER_LIMIT = 1 << 30

_UNPACKED_CHUNK_BYTES = 1 << 20
_MAX_UNMEASURED_BYTES = 64 << 20  # A larger gzip file is measured before it is kept in memory.

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_JSON_STRING = re.compile(r'"(?:[^"\\]+|\\.)*"?', re.DOTALL)


def text(data: bytes, encoding: str = "utf-8", advice: str = "") -> str:
    encoding = text_encoding(data, encoding)
    try:
        decoded = data.decode(encoding)
    except UnicodeError as error:
        raise DataError(f"the file is not valid {encoding} ({error}){advice}") from error
    if "\0" in decoded and decoded.count("\0") * 3 > len(decoded):
        raise DataError(
            f"the text is full of NULs (zero bytes), like UTF-16 without a byte-order mark{advice}"
        )
    return decoded


def label(data: bytes) -> int:
    if len(data) < 19 and data.isdigit():
        return int(data)
    digits = text(data).strip()
    if not _INTEGER.fullmatch(digits) or not -(2**63) <= int(digits) < 2**63:
        raise DataError(f"a label must be a 64-bit integer, not {digits[:40]!r}")
    return int(digits)


def check_json_size(data: bytes) -> None:
    if len(data) > JSON_BYTES_LIMIT:
        raise DataError(
            f"the file has {len(data)} bytes, over the JSON size limit of {JSON_BYTES_LIMIT}. "
            "Store large arrays as .npy, or parse the file yourself with Bytes(transform=...)"
        )


def json_value(data: bytes) -> Any:
    check_json_size(data)
    source = text(data)
    if source.count("[") + source.count("{") > JSON_DEPTH_LIMIT:
        marks = np.frombuffer(_JSON_STRING.sub("", source).encode(), np.uint8) | 0x20  # [ is {
        steps = (marks == ord("{")).view(np.int8) - (marks == ord("}")).view(np.int8)
        if np.cumsum(steps[steps != 0]).max(initial=0) > JSON_DEPTH_LIMIT:
            raise DataError(f"the file is nested over the JSON depth limit of {JSON_DEPTH_LIMIT}")
    try:
        return json.loads(source)
    except ValueError as error:
        raise DataError(f"the file is not valid JSON ({error})") from error


def typed(value: Any, dtype: torch.dtype) -> torch.Tensor:
    """Convert numbers to a tensor. Raises if a value would change, except by rounding a float."""
    try:
        tensor = torch.as_tensor(value, dtype=dtype)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise DataError(f"{value!r:.60} cannot become {dtype} ({error})") from error
    if not tensor.is_complex():
        exact = torch.as_tensor(value, dtype=torch.double)
        overflows = not torch.equal(tensor.isinf(), exact.isinf())
        if overflows or not (tensor.is_floating_point() or torch.equal(tensor.double(), exact)):
            raise DataError(f"{value!r:.60} does not fit {dtype}")
    return tensor


def all_typed(values: Any, dtype: torch.dtype) -> torch.Tensor | None:
    """Convert a batch's numbers to one tensor, or return None if they are ragged or invalid."""
    try:
        batch = typed(values, dtype)
    except DataError:
        return None
    return batch if batch.numel() else None  # torch ignores the rest if the first is empty.


def check_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch dtype, such as torch.float32, not {dtype!r}")
    return dtype


def numpy_array(data: bytes) -> NDArray[Any]:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # numpy parses the header as Python, which raises many types.
        _check_npy_length(data)
        raise DataError(f"the file is not an .npy array of numbers ({error})") from error


def _check_npy_length(data: bytes) -> None:
    """Raise if the header of an .npy file describes more data than the file holds."""
    stream, npy = io.BytesIO(data), np.lib.format
    try:
        is_version_1 = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    except Exception:
        return
    stated, held = math.prod(shape) * dtype.itemsize, len(data) - stream.tell()
    if stated > held and not dtype.hasobject:
        raise DataError(
            f"the file is not an .npy array of numbers: its header describes {stated} bytes of "
            f"data, but the file holds only {held}"
        )


def array(data: bytes) -> torch.Tensor:
    values = numpy_array(data)
    try:
        return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), "C", copy=False))
    except (ValueError, TypeError, MemoryError) as error:
        raise DataError(f"the file is not an .npy array of numbers ({error})") from error


def _check_unpacked_size(size: int) -> None:
    if size > UNPACKED_MEMBER_LIMIT:
        raise DataError(f"the file unpacks to over the limit of {UNPACKED_MEMBER_LIMIT} bytes")


def gunzip(data: bytes) -> bytes:
    chunks, size = [], 0
    try:
        with gzip.open(io.BytesIO(data)) as stream:
            while chunk := stream.read(_UNPACKED_CHUNK_BYTES):
                _check_unpacked_size(size := size + len(chunk))
                chunks.append(chunk)
                if size > _MAX_UNMEASURED_BYTES:
                    chunks.clear()
            if size <= _MAX_UNMEASURED_BYTES:
                return b"".join(chunks)
            stream.seek(0)
            return stream.read(size)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"the file is not valid gzip ({error})") from error


@contextlib.contextmanager
def open_zip(data: bytes, extension: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataError(
            f"the file is not a valid {extension} file: it is damaged, or holds more or less data "
            f"than it states ({error})"
        ) from error


def check_zip_entries(entries: Sequence[zipfile.ZipInfo]) -> None:
    """Raise unless reading the stated size of each entry stays within the unpacking limit."""
    _check_unpacked_size(sum(entry.file_size for entry in entries))
    if any(e.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for e in entries):
        raise DataError(
            "the file uses a compression other than deflate, so its unpacked size cannot be "
            "limited. Write it with numpy.savez_compressed"
        )
