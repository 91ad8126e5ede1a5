"""Chooses the encoding of text, and stores many strings without a Python object for each."""

import codecs
import json
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.checks import Ints

_FILE_NAME_ERRORS = "surrogateescape"
_BYTE_ORDER_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE


def text_encoding(data: bytes, default: str = "utf-8") -> str:
    """Return the encoding that a byte-order mark at the start of `data` indicates, or `default`.

    Decoding with the result drops the mark.
    """
    return json.detect_encoding(data) if data.startswith(_BYTE_ORDER_MARKS) else default


class Strings(NamedTuple):
    """A sequence of strings, stored as one buffer of UTF-8 bytes and an array of offsets."""

    bounds: Ints  # Offsets into `text`. There is one more offset than there are strings.
    text: NDArray[np.uint8]

    @classmethod
    def of(cls, strings: list[str | bytes], errors: str = _FILE_NAME_ERRORS) -> "Strings":
        return cls(*_core.pack_strings(strings, errors))

    @classmethod
    def of_arrow(cls, array: Any) -> "Strings":
        """Convert an Arrow array of text, bytes or integers. A null becomes an empty string."""
        import pyarrow as pa

        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if pa.types.is_integer(array.type):
            array = array.cast(pa.large_string())
        array = array.cast(pa.large_binary())
        if array.null_count:
            array = array.fill_null(b"")
        _, bounds, text = array.buffers()
        return cls(
            np.frombuffer(bounds, np.int64)[array.offset :][: len(array) + 1],
            np.frombuffer(text or b"", np.uint8),
        )

    def lengths(self) -> Ints:
        return np.diff(self.bounds)

    def at(self, i: int) -> str:
        return _core.unpack_strings(self.bounds[i : i + 2], self.text, _FILE_NAME_ERRORS)[0]

    def tolist(self, errors: str = _FILE_NAME_ERRORS) -> list[str]:
        return _core.unpack_strings(*self, errors)
