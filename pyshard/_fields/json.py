"""The `Json` field, which reads a sample's JSON file, or one value in it."""

import re
from collections.abc import Sequence
from typing import Any, Literal

import torch

from pyshard import _core
from pyshard._base import checks
from pyshard._base.checks import Transform
from pyshard._base.errors import DataError
from pyshard._base.released import public
from pyshard._fields import decoding
from pyshard._fields.field import NO_DEFAULT, BindContext, FieldReader, MemberResult, Samples, Stack
from pyshard._fields.value import USE_DEFAULT, ValueField, ValueReader

_LISTED_KEYS = 30
_NUMBER = re.compile(r"[+-]?[0-9]{1,40}(\.[0-9]*)?([eE][+-]?[0-9]{1,2})?")


@public
class Json(ValueField, extensions=("json", "jsn")):
    """Reads a sample's JSON file, or the value at a dotted `path` in it, such as "faces.0.box".

    With `dtype`, the value becomes a tensor, even if its numbers are in quotes. `default` is used
    if the sample lacks the file or the path. A JSON null gives None, unless you pass `dtype` or
    ``on_null="default"``, in which case it also gives the default. If nearly all samples would get
    the default, a warning counts them. In `path`, put a backslash before a dot that is a part of a
    key.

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
        self._path = [] if path is None else split_path(path)
        self._dtype = decoding.check_dtype(dtype)
        if checks.choice("on_null", on_null, ("keep", "default")) == "default":
            self._keeps_null = False
        self._batches_as_list = dtype is None and transform is None

    def _arguments(self) -> list[str]:
        return super()._arguments() + [f"path={_join_path(self._path)!r}"] * bool(self._path)

    def bind(self, context: BindContext) -> FieldReader:
        if not self._path and self._dtype is None:
            return _JsonReader(self)
        steps = [
            (name.encode(errors="surrogatepass"), min(int(name), 2**62) if name.isdecimal() else -1)
            for name in self._path
        ]
        return _JsonReader(self, _core.json_probe(steps))

    def _decode(self, data: bytes) -> Any:
        value = decoding.json_value(data)
        for depth, name in enumerate(self._path):
            if isinstance(value, dict) and name in value:
                value = value[name]
            elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
                value = value[int(name)]
            elif self._default is NO_DEFAULT:
                where = repr(_join_path(self._path[:depth])) if depth else "the top level"
                raise DataError(
                    f"the JSON has no {_join_path(self._path)!r}; {where} {_describe(value)}. "
                    f"Correct path={dotted_key_advice(value, name)}, or give Json(default=...) for "
                    "such samples"
                )
            else:
                return self._convert(None, is_absent=True)
        return self._convert(value, is_absent=False)

    def _convert(self, value: Any, *, is_absent: bool) -> Any:
        """Convert one value found in the JSON to `dtype`, or handle an absent or null value."""
        if is_absent:
            return USE_DEFAULT
        if value is None and self._dtype is not None:
            problem = f"null cannot become {self._dtype}"
        elif value is None and not self._keeps_null:
            problem = "the JSON value is null"
        else:
            return value if self._dtype is None else decoding.typed(_unquoted(value), self._dtype)
        if self._default is NO_DEFAULT:
            raise DataError(f"{problem}; give Json(default=...) for such samples")
        return USE_DEFAULT

    def _convert_all(self, values: list[Any]) -> list[Any] | Stack | None:
        """Convert a batch's JSON values at once, or return None if they must go one by one."""
        if self._dtype is None:
            return values if self._keeps_null or None not in values else None
        batch = decoding.all_typed(values, self._dtype)
        return None if batch is None else Stack.of(batch)

    def _default_value(self) -> Any:
        value = super()._default_value()
        return value if self._dtype is None else decoding.typed(value, self._dtype)


class _JsonReader(ValueReader):
    field: Json

    def _whole_batch(self, results: _core.FieldResults) -> list[Any] | Stack | None:
        values = results.probed_values()
        return None if values is None else self.field._convert_all(values)

    def _take_results(self, samples: Samples) -> list[MemberResult]:
        """Return the JSON values that C++ extracted, or the file's bytes where the path is absent.

        The bytes are read only if the field has no default. Python then parses them, to raise an
        error that lists the keys that the JSON does have.
        """
        results = super()._take_results(samples)
        if self.field._default is NO_DEFAULT:
            rows = [i for i, r in enumerate(results) if isinstance(r, _core.Probed) and r.is_absent]
            for row, member in zip(rows, samples.read_again(rows, self.work.sources), strict=True):
                results[row] = member
        return results

    def _from_probe(self, probed: _core.Probed) -> Any:
        return self.field._convert(probed.value, is_absent=probed.is_absent)


class HasPath(Json):
    """A field that tells whether a sample's JSON has a value at the path of another `Json` field.

    Its value is None for a sample that has no JSON file.
    """

    def __init__(self, field: Json) -> None:
        super().__init__(field._named, path=_join_path(field._path), default=None)
        self._keeps_null = field._keeps_null and field._dtype is None

    def _convert(self, value: Any, *, is_absent: bool) -> bool:
        return not is_absent and (value is not None or self._keeps_null)

    def _convert_all(self, values: list[Any]) -> list[Any]:
        return [value is not None or self._keeps_null for value in values]


def split_path(path: str) -> list[str]:
    """Split a path at the dots that do not follow a backslash."""
    return [name.replace("\\.", ".") for name in re.split(r"(?<!\\)\.", path)]


def _join_path(names: Sequence[str]) -> str:
    return ".".join(name.replace(".", "\\.") for name in names)


def dotted_key_advice(value: Any, name: str) -> str:
    """Say how to write a key of `value` that starts with `name` and a dot, if it has one."""
    keys = value if isinstance(value, dict) else ()
    key = next((key for key in keys if key.startswith(f"{name}.")), None)
    return f" (in a path, write the key {key!r} as {_join_path([key])!r})" if key else ""


def _describe(value: Any) -> str:
    """Return the end of a sentence that says which keys or items a JSON value has."""
    if isinstance(value, dict):
        more = f" and {len(value) - _LISTED_KEYS:,} more" if len(value) > _LISTED_KEYS else ""
        return f"has the keys {list(value)[:_LISTED_KEYS]}{more}"
    if isinstance(value, list):
        return f"is a list of length {len(value):,}"
    return "is null" if value is None else f"is the single value {value!r:.60}"


def _unquoted(value: Any) -> Any:
    """Convert strings such as "0.5" to numbers. Metadata from CSV files often has those."""
    if isinstance(value, list):
        return list(map(_unquoted, value))
    if isinstance(value, str) and (found := _NUMBER.fullmatch(value.strip())):
        return float(value) if found[1] or found[2] else int(value)
    return value
