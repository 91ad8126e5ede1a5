"""The field that tells which sample it is."""

from typing import Any

from pyshard._base.released import public
from pyshard._fields.field import Field, Rows


@public
class Index(Field):
    """The sample's index in the dataset that the loader was given.

    In a mix, samples are numbered through the sources in turn. A replacement has its own index.
    """

    _is_of_place = True

    def _finish(self, rows: Rows, name: Any) -> list[int]:
        return list(rows.indices.tolist())
