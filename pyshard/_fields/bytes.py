"""The field that decodes nothing."""

from collections.abc import Sequence
from typing import Any

from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._fields.field import NO_DEFAULT
from pyshard._fields.value import ValueField


@public
class Bytes(ValueField):
    """A member's bytes, exactly as they are stored."""

    _unpacks = False

    def __init__(
        self,
        source: str | Sequence[str],
        *,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)

    def _decode(self, data: bytes) -> bytes:
        return data


class UnpackedBytes(Bytes):
    """What a name such as "bin.gz" stands for."""

    __module__ = "pyshard._fields"
    _unpacks = True
