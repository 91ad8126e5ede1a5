"""What the fields share whose members are decoded in Python."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from pyshard._base import checks
from pyshard._base.types import Transform
from pyshard._fields.field import ABSENT, MemberField, Rows, Stack
from pyshard.transforms._program import step_name

NO_VALUE = object()  # From decoding: the default is to stand in.


class ValueField(MemberField):
    """A field whose member is decoded in Python."""

    def __init__(
        self, source: str | Sequence[str], transform: Transform | None, default: Any
    ) -> None:
        super().__init__(source, default)
        self._transform = checks.optional_callable("transform", transform)

    def __repr__(self) -> str:
        python = [] if self._transform is None else [f"python=[{step_name(self._transform)}]"]
        return f"{type(self).__name__}({', '.join(self._arguments() + python)})"

    def _arguments(self) -> list[str]:
        return [repr(";".join(self._named))]

    def _python_step(self) -> object:
        return self._transform

    @abstractmethod
    def _decode(self, data: bytes) -> Any: ...

    def _found(self, value: Any) -> Any:
        """In place of `_decode`, where the field's probe has found a value."""
        return value

    def _decode_all(self, outcomes: list[Any]) -> list[Any] | Stack | None:
        """A whole batch at once, where that is quicker. None leaves them to `_decode`."""
        return None

    def _finish(self, rows: Rows, name: Any) -> list[Any] | Stack:
        values = rows.outcomes(name)
        if self._transform is None and (quick := self._decode_all(values)) is not None:
            return quick
        for i, source in enumerate(rows.sources(name)):
            rows.check_cancelled()
            try:
                values[i] = self._value(self._unpacked(source, values[i]))
            except Exception as error:
                rows.fail(i, f"member {source!r}", error)
        return values

    def _value(self, data: bytes | tuple[Any] | None) -> Any:
        """`data` is None where the member is missing."""
        if isinstance(data, tuple):
            value = self._found(*data)
        else:
            value = NO_VALUE if data is None else self._decode(data)
        if value is NO_VALUE:
            if self._default is None or self._default is ABSENT:
                return self._default
            value = self._default_value()
        return value if self._transform is None else self._transform(value)

    def _default_value(self) -> Any:
        return copy.deepcopy(self._default)


def findings(outcomes: list[Any]) -> list[Any] | None:
    """What a probe found, if it took every sample."""
    return [value for (value,) in outcomes] if set(map(type, outcomes)) == {tuple} else None
