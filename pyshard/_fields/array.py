"""The array field."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from pyshard._base.errors import DataError
from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._fields import decoding
from pyshard._fields.field import NO_DEFAULT, Stack
from pyshard._fields.value import ValueField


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

    def _decode_all(self, outcomes: list[Any]) -> Stack | None:
        """Arrays with one header are alike, so only the first is parsed."""
        if set(map(type, outcomes)) != {bytes} or len(set(map(len, outcomes))) > 1:
            return None
        try:
            first = self._decode(outcomes[0])
        except DataError:
            return None
        start = 10 + int.from_bytes(outcomes[0][8:10], "little")
        header = outcomes[0][:start]
        is_plain = header[6] == 1 and b"'fortran_order': False" in header and b"'>" not in header
        is_plain = is_plain and 0 < first.nbytes == len(outcomes[0]) - start
        if not is_plain or not all(data.startswith(header) for data in outcomes):
            return None
        content = [np.frombuffer(data, np.uint8, -1, start) for data in outcomes]
        return Stack(tuple(first.shape), first.dtype, content)

    def _default_value(self) -> torch.Tensor:
        value = super()._default_value()
        tensor = torch.as_tensor(value)
        if tensor.dtype == torch.get_default_dtype() and not hasattr(value, "dtype"):
            return torch.as_tensor(value, dtype=torch.float32)
        return tensor
