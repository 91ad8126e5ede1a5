"""The key field."""

from typing import Any

from pyshard._base.released import public
from pyshard._fields.field import Field, Rows


@public
class Key(Field):
    """The sample's key: its members' name up to the first dot of the last component."""

    _batches_as_list = True
    _is_key = True

    def _finish(self, rows: Rows, name: Any) -> list[str]:
        return rows.keys()
