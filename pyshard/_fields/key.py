"""The key field."""

from typing import Any

from pyshard._base import checks
from pyshard._base.released import public
from pyshard._base.types import Transform
from pyshard._fields.field import Field, Rows
from pyshard.transforms._program import step_name


@public
class Key(Field):
    """The sample's key: its members' name up to the first dot of the last component.

    `transform` takes the key, as for ``on=Key(transform=lambda key: key + ".jpg")``.
    """

    _batches_as_list = True
    _transform: Transform | None = None

    def __init__(self, *, transform: Transform | None = None) -> None:
        if checks.optional_callable("transform", transform) is not None:
            self._transform, self._batches_as_list = transform, False

    def __repr__(self) -> str:
        return "Key()" if self._is_key else f"Key(python=[{step_name(self._transform)}])"

    @property
    def _is_key(self) -> bool:
        return self._transform is None

    def _python_step(self) -> object:
        return self._transform

    def _finish(self, rows: Rows, name: Any) -> list[Any]:
        keys = rows.keys()
        if self._transform is not None:
            for i, key in enumerate(keys):
                try:
                    keys[i] = self._transform(key)
                except Exception as error:
                    rows.fail(i, "the key's transform", error)
        return keys
