"""The field that tells real samples from those that fill in."""

from typing import Any

from pyshard._base.released import public
from pyshard._fields.field import Field, Rows


@public
class Valid(Field):
    """False for a sample that pads an epoch or replaces a bad one."""

    _is_of_place = True

    def _finish(self, rows: Rows, name: Any) -> list[bool]:
        return list(rows.valid.tolist())
