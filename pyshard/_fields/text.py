"""The text field."""

import codecs
from collections.abc import Sequence
from typing import Any

from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._fields import decoding
from pyshard._fields.field import NO_DEFAULT
from pyshard._fields.value import ValueField


@public
class Text(ValueField, extensions=("txt", "text", "transcript")):
    """A member as a str. A byte-order mark overrides `encoding`, and is dropped."""

    def __init__(
        self,
        source: str | Sequence[str] = "txt",
        *,
        encoding: str = "utf-8",
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)
        try:
            self._encoding = codecs.lookup(encoding).name
            "".encode(encoding)
        except (LookupError, TypeError):
            raise ValueError(f'encoding must be a codec like "cp1252", not {encoding!r}') from None

    def _decode(self, data: bytes) -> str:
        return decoding.text(data, self._encoding, "; name its encoding with Text(encoding=...)")
