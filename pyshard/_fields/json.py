"""The JSON field."""

import re
from collections.abc import Sequence
from typing import Any, Literal

import torch

from pyshard import _core
from pyshard._base import checks
from pyshard._base.errors import DataError
from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._fields import decoding
from pyshard._fields.field import NO_DEFAULT, NativeWork, Setting, Stack
from pyshard._fields.value import NO_VALUE, ValueField, findings

_NUMBER = re.compile(r"[+-]?[0-9]{1,40}(\.[0-9]*)?([eE][+-]?[0-9]{1,2})?")


@public
class Json(ValueField, extensions=("json", "jsn")):
    """A JSON member, or the value at a dotted `path` in it, as "faces.0.box".

    With `dtype`, the value becomes a tensor, also if its numbers are in quotes. `default` also
    stands in where the path leads nowhere, and for null with `dtype` or ``on_null="default"``.
    If nearly all samples would get the default, a warning counts them.

    Example:
        score = pyshard.Json(path="similarity", dtype=torch.float32, default=0.0)
        assert pyshard.ShardDataset("demo/shards", {"score": score})[50]["score"] == 0.5
    """

    _keeps_null = True

    def __init__(
        self,
        source: str | Sequence[str] = "json",
        *,
        path: str | None = None,
        dtype: torch.dtype | None = None,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
        on_null: Literal["keep", "default"] = "keep",
    ) -> None:
        super().__init__(source, transform, default)
        if path is not None and not (isinstance(path, str) and path):
            raise ValueError(f'path must be like "size.width", not {path!r}')
        self._path = [] if path is None else path.split(".")
        self._dtype = decoding.check_dtype(dtype)
        if checks.choice("on_null", on_null, ("keep", "default")) == "default":
            self._keeps_null = False
        self._batches_as_list = dtype is None and transform is None

    def _arguments(self) -> list[str]:
        return super()._arguments() + [f"path={'.'.join(self._path)!r}"] * bool(self._path)

    def _native_work(self, setting: Setting) -> NativeWork:
        if not self._path and self._dtype is None:
            return NativeWork()
        steps = [
            (name.encode(errors="surrogatepass"), min(int(name), 2**62) if name.isdecimal() else -1)
            for name in self._path
        ]
        return NativeWork(probe=_core.json_probe(steps))

    def _decode(self, data: bytes) -> Any:
        value = decoding.json_value(data)
        for name in self._path:
            if isinstance(value, dict) and name in value:
                value = value[name]
            elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
                value = value[int(name)]
            else:
                return self._found(...)
        return self._found(value)

    def _found(self, value: Any) -> Any:
        if value is ...:
            return self._instead(f"it has no {'.'.join(self._path)!r}")
        if value is None and self._dtype is not None:
            return self._instead(f"null cannot become {self._dtype}")
        if value is None and not self._keeps_null:
            return self._instead("it is null")
        return self._typed(value if self._dtype is None else _unquoted(value))

    def _decode_all(self, outcomes: list[Any]) -> list[Any] | Stack | None:
        if (values := findings(outcomes)) is None:
            return None
        if self._dtype is None:
            return None if ... in values or (not self._keeps_null and None in values) else values
        batch = decoding.all_typed(values, self._dtype)
        return None if batch is None else Stack.of(batch)

    def _instead(self, cause: str) -> Any:
        if self._default is NO_DEFAULT:
            raise DataError(f"{cause}; give Json(default=...) for such samples")
        return NO_VALUE

    def _default_value(self) -> Any:
        return self._typed(super()._default_value())

    def _typed(self, value: Any) -> Any:
        return value if self._dtype is None else decoding.typed(value, self._dtype)


class HasPath(Json):
    """Whether a Json field finds a value of its own. It is None where the member is missing."""

    def __init__(self, field: Json) -> None:
        super().__init__(field._named, path=".".join(field._path), default=None)
        self._keeps_null = field._keeps_null and field._dtype is None

    def _found(self, value: Any) -> bool:
        return value is not ... and (value is not None or self._keeps_null)

    def _decode_all(self, outcomes: list[Any]) -> list[Any] | None:
        values = findings(outcomes)
        return None if values is None else list(map(self._found, values))


def _unquoted(value: Any) -> Any:
    """Numbers that came through a CSV file are often strings."""
    if isinstance(value, list):
        return list(map(_unquoted, value))
    if isinstance(value, str) and (found := _NUMBER.fullmatch(value.strip())):
        return float(value) if found[1] or found[2] else int(value)
    return value
