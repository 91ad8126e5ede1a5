"""The label field."""

from collections.abc import Sequence
from typing import Any

from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._fields import decoding
from pyshard._fields.field import NO_DEFAULT
from pyshard._fields.value import ValueField


@public
class Label(ValueField, extensions=("cls", "cls2", "index", "inx", "id")):
    """A member that holds one integer."""

    def __init__(
        self,
        source: str | Sequence[str] = "cls",
        *,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)

    def _decode(self, data: bytes) -> int:
        return decoding.label(data)

    def _decode_all(self, outcomes: list[Any]) -> list[Any] | None:
        are_bytes = set(map(type, outcomes)) == {bytes}
        if are_bytes and all(map(bytes.isdigit, outcomes)) and max(map(len, outcomes)) < 19:
            return list(map(int, outcomes))
        return None
