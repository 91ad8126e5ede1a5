"""The field for the user's own random draws."""

from typing import Any

import numpy as np

from pyshard._base.released import public
from pyshard._fields.field import Field, NativeWork, Rows, Setting


@public
class Seed(Field):
    """A random integer from 0 to 2^63 - 1 that is a function of the seed, epoch and position.

    Draws that are made from it, such as caption dropout, resume exactly. For a plain index, which
    has no position, it comes from torch's generator.
    """

    _is_of_place = True

    def _native_work(self, setting: Setting) -> NativeWork:
        return NativeWork(draws=True)

    def _finish(self, rows: Rows, name: Any) -> list[int]:
        return list((rows.seeds & np.uint64(2**63 - 1)).tolist())
