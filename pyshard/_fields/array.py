"""The array field."""

from collections.abc import Sequence
from typing import Any

import torch

from pyshard._base.errors import DataError
from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._fields import decoding
from pyshard._fields.field import NO_DEFAULT, Fill, Rows, Stack
from pyshard._fields.value import ValueField

_LONGEST_HEADER = 256


@public
class Array(ValueField, extensions=("npy",)):
    """An .npy member as a tensor. An array of objects is refused, never unpickled."""

    def __init__(
        self,
        source: str | Sequence[str] = "npy",
        *,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)

    def _decode(self, data: bytes) -> torch.Tensor:
        return decoding.array(data)

    def _finish(self, rows: Rows, name: Any) -> list[Any] | Stack:
        alike = rows.alike(name, _LONGEST_HEADER) if self._transform is None else None
        return (alike and self._stack(*alike)) or super()._finish(rows, name)

    def _stack(self, data: bytes, equal_bytes: int, fill: Fill) -> Stack | None:
        """Arrays with one header are alike, so only the first is parsed."""
        try:
            first = self._decode(data)
        except DataError:
            return None
        header = data[: 10 + int.from_bytes(data[8:10], "little")]
        is_plain = header[6] == 1 and b"'fortran_order': False" in header and b">" not in header
        if is_plain and len(header) <= equal_bytes and 0 < first.nbytes == len(data) - len(header):
            return Stack(tuple(first.shape), first.dtype, fill)
        return None

    def _default_value(self) -> torch.Tensor:
        value = super()._default_value()
        tensor = torch.as_tensor(value)
        if tensor.dtype == torch.get_default_dtype() and not hasattr(value, "dtype"):
            return torch.as_tensor(value, dtype=torch.float32)
        return tensor
