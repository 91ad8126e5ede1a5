"""The array field."""

from collections.abc import Sequence
from typing import Any

import torch

from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._fields import decoding
from pyshard._fields.field import NO_DEFAULT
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

    def _default_value(self) -> torch.Tensor:
        value = super()._default_value()
        tensor = torch.as_tensor(value)
        if tensor.dtype == torch.get_default_dtype() and not hasattr(value, "dtype"):
            return torch.as_tensor(value, dtype=torch.float32)
        return tensor
