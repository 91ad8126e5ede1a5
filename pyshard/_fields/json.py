"""The JSON field."""

from collections.abc import Sequence
from typing import Any

import torch

from pyshard._base.errors import DataError
from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._fields import decoding
from pyshard._fields.field import NO_DEFAULT
from pyshard._fields.value import NO_VALUE, ValueField


@public
class Json(ValueField, extensions=("json", "jsn")):
    """A JSON member, or the value at a dotted `path` in it, as "faces.0.box".

    With `dtype`, the value becomes a tensor. `default` also stands in where the path leads
    nowhere and, with `dtype`, for null.
    """

    def __init__(
        self,
        source: str | Sequence[str] = "json",
        *,
        path: str | None = None,
        dtype: torch.dtype | None = None,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
    ) -> None:
        super().__init__(source, transform, default)
        if path is not None and not (isinstance(path, str) and path):
            raise ValueError(f'path must be like "size.width", not {path!r}')
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch dtype, as torch.float32, not {dtype!r}")
        self._path = [] if path is None else path.split(".")
        self._dtype = dtype
        self._batches_as_list = dtype is None and transform is None

    def _decode(self, data: bytes) -> Any:
        value = decoding.json_value(data)
        for name in self._path:
            if isinstance(value, dict) and name in value:
                value = value[name]
            elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
                value = value[int(name)]
            else:
                return self._instead(f"it has no {'.'.join(self._path)!r}")
        if value is None and self._dtype is not None:
            return self._instead(f"null cannot become {self._dtype}")
        return self._typed(value)

    def _instead(self, cause: str) -> Any:
        if self._default is NO_DEFAULT:
            raise DataError(f"{cause}; give Json(default=...) for such samples")
        return NO_VALUE

    def _default_value(self) -> Any:
        return self._typed(super()._default_value())

    def _typed(self, value: Any) -> Any:
        if self._dtype is None:
            return value
        try:
            tensor = torch.as_tensor(value, dtype=self._dtype)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise DataError(f"{value!r:.60} cannot become {self._dtype} ({error})") from error
        if not tensor.is_complex():
            exact = torch.as_tensor(value, dtype=torch.double)
            overflows = not torch.equal(tensor.isinf(), exact.isinf())
            if overflows or not (tensor.is_floating_point() or torch.equal(tensor.double(), exact)):
                raise DataError(f"{value!r:.60} does not fit {self._dtype}")
        return tensor
