"""Decodes a sample's text, label, JSON, array and gzip files. Invalid data raises DataError."""

import gzip
import io
import json
import re
import zlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard._base.errors import DataError
from pyshard._base.strings import text_encoding

JSON_DEPTH_LIMIT = 200
UNPACKED_MEMBER_LIMIT = 1 << 30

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


def json_value(data: bytes) -> Any:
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
    except (ValueError, TypeError, MemoryError) as error:
        raise DataError(f"the file is not an .npy array of numbers ({error})") from error


def array(data: bytes) -> torch.Tensor:
    values = numpy_array(data)
    try:
        return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), "C", copy=False))
    except (ValueError, TypeError, MemoryError) as error:
        raise DataError(f"the file is not an .npy array of numbers ({error})") from error


def gunzip(data: bytes) -> bytes:
    chunks, size = [], 0
    try:
        with gzip.open(io.BytesIO(data)) as stream:
            while chunk := stream.read(1 << 20):
                chunks.append(chunk)
                size += len(chunk)
                if size > UNPACKED_MEMBER_LIMIT:
                    raise DataError(
                        f"the file unpacks to over the limit of {UNPACKED_MEMBER_LIMIT} bytes"
                    )
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"the file is not valid gzip ({error})") from error
    return b"".join(chunks)
