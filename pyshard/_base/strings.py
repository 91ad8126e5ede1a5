"""Many strings without an object for each."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.types import Ints

_AS_NAMES = "surrogateescape"


class Strings(NamedTuple):
    bounds: Ints  # In `text`. There is one more than there are strings.
    text: NDArray[np.uint8]

    @classmethod
    def of(cls, strings: list[str | bytes], errors: str = _AS_NAMES) -> "Strings":
        return cls(*_core.pack_strings(strings, errors))

    @classmethod
    def of_arrow(cls, array: Any) -> "Strings":
        """Of text, bytes or integers. A null becomes an empty string."""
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
        return _core.unpack_strings(self.bounds[i : i + 2], self.text, _AS_NAMES)[0]

    def tolist(self, errors: str = _AS_NAMES) -> list[str]:
        return _core.unpack_strings(*self, errors)
