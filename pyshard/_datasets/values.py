"""One field's value for every sample of a view."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pyshard._base.errors import warn
from pyshard._base.strings import Strings
from pyshard._datasets.piece_cache import PieceCache
from pyshard._datasets.pieces import Pieces
from pyshard._datasets.value_lots import Form, Lot, array_type, common
from pyshard._engine.batch import Batch, BatchResult
from pyshard._fields.field import Field
from pyshard._fields.schema import Schema
from pyshard._fields.side import KeyedField
from pyshard._storage.stored import Stored, map_array
from pyshard._table.match import SampleKeys
from pyshard._table.table import Table


class Values(Pieces):
    """Of a table with one field. A sample that would be dropped or replaced leaves a gap."""

    _title, _verb = "Reading values", "left a gap for"

    def __init__(self, table: Table, cache_key: str | None, threads: int | None) -> None:
        ((self._name, self._field),) = table.schema.given.items()
        bindings = [
            dataclasses.replace(
                b, schema=Schema({self._name: b.schema.given[self._name]._or_none()})
            )
            if b.drops_missing
            else b
            for b in table.bindings
        ]
        super().__init__(Table(bindings, table.selection), threads)
        self._ready: tuple[Any, Any] | None = None  # A side's numbers, and what it lacks.
        has_user_code = _has_user_code(self._field)
        if cache_key is not None or not has_user_code:
            settings = cache_key, [binding.drops_missing for binding in bindings]
            cache = PieceCache.of(self.table, "values", settings)
            self._cache = self._cache_for_code(cache, []) if has_user_code else cache

    def array(self) -> NDArray[Any]:
        array = self._array()
        if (
            array.size
            and array.dtype.kind == "f"
            and np.isnan(array.flat[0])
            and np.isnan(array).all()
        ):
            warn(f"no sample has a value for {self._field!r}, so all are NaN")
        return array

    def _array(self) -> NDArray[Any]:
        """Numbers are mapped from the cache, if they are to be kept there."""
        if self._cache is None:
            self.complete()
            return self._in_memory(common(self._lots()))
        whole = Stored(self._cache.folder / "values.npy", self._write, map_array)
        if not whole.is_there():
            self.complete(whole.is_there)
        if not whole.is_there() and (not self.pieces or self._is_text() or self._held):
            return self._in_memory(common(self._lots()))
        array = whole.get()
        self._cache.remove()
        return array

    def forget(self) -> None:
        super().forget()
        self._ready = None

    def identity(self) -> str:
        if self._cache is not None:
            return self._cache.folder.name
        self.complete()  # What the user's code gives, only running it can tell.
        content = hashlib.sha256()
        for piece in self.pieces:
            content.update(self.content(piece))
        return content.hexdigest()

    def lot(self, piece: range) -> Lot:
        return Lot.loads(self.content(piece))

    def _lots(self) -> Iterator[Lot]:
        return map(self.lot, self.pieces)

    def first_form(self) -> Form:
        forms = (lot.form() for lot in self._lots())
        return next((form for form in forms if form.dtype is not None), Form())

    def _is_text(self) -> bool:
        return self.first_form().is_text

    def _in_memory(self, form: Form) -> NDArray[Any]:
        array = np.empty((self.table.selection.size, *form.shape), array_type(form))
        for piece in self.pieces:
            array[piece.start : piece.stop] = self.lot(piece).as_array(array.dtype, form.shape)
        array.flags.writeable = False
        return array

    def _write(self, file: BinaryIO) -> None:
        dtype = array_type(form := common(self._lots()))
        shape = self.table.selection.size, *form.shape
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for lot in self._lots():
            file.write(lot.as_array(dtype, form.shape).tobytes())

    def _make(self, piece: range, note: Callable[[int], None]) -> bytes:
        if (lot := self._at_once(piece)) is not None:
            note(len(piece))
            return lot.dumps()
        return super()._make(piece, note)

    def _finish(self, batch: Batch) -> Any:
        return batch.good_values(self._name)

    def _evaluate(self, results: Iterable[BatchResult], note: Callable[[int], None]) -> bytes:
        lots = []
        for result in results:
            lots.append(Lot.of(result.value))
            note(len(result.plan.indices))
        return Lot.joined(lots).dumps()

    def _agree(self, first: bytes, second: bytes) -> bool:
        return first == second or Lot.loads(first).is_close_to(Lot.loads(second))

    def _differ_in_one_verdict(self, first: bytes, second: bytes) -> bool:
        one, other = Lot.loads(first), Lot.loads(second)
        return (
            one.values.dtype.kind in "biu"
            and one.form() == other.form()
            and np.array_equal(one.present, other.present)
            and np.count_nonzero(one.values != other.values) == 1
        )

    def _at_once(self, piece: range) -> Lot | None:
        """Where a side has the numbers ready, there is no need for batches."""
        if not (match := self.table.bindings[0].matches.get(self._name)):
            return None
        numbers, lacks = self._ready = self._ready or (match.side.numbers(), match.side.lacks())
        default = self._field._or_none()._default
        if numbers is None or not isinstance(default, (int, float, type(None))):
            return None
        rows = np.empty(len(piece), np.int64)
        for binding, samples, places in self.table.locate(np.arange(piece.start, piece.stop)):
            rows[places] = binding.matches[self._name].rows[samples]
        present = rows >= 0 if lacks is None else (rows >= 0) & ~lacks(rows)
        lot = Lot.of_numbers(numbers[rows[present]], present)
        return lot if default is None else lot.filled_with(default)


class FieldKeys(SampleKeys):
    """A field's values, as keys to match."""

    def __init__(self, table: Table, threads: int | None) -> None:
        self._values = Values(table, None, threads)
        self._field = next(iter(table.schema.given.values()))

    def identity(self) -> object:
        return self._values.identity()

    def prepare(self) -> None:
        self._values.complete()

    def forget(self) -> None:
        self._values.forget()

    def are_integers(self) -> bool:
        return (dtype := self._values.first_form().dtype) is not None and dtype.kind in "iu"

    def lots(self) -> Iterator[Strings]:
        return map(self._keys, self._values.pieces)

    def at(self, sample: int) -> str:
        piece = next(piece for piece in self._values.pieces if sample in piece)
        return self._keys(piece).at(sample - piece.start)

    def _keys(self, piece: range) -> Strings:
        form = (lot := self._values.lot(piece)).form()
        if form.shape or (form.dtype is not None and form.dtype.kind not in "USiu"):
            raise TypeError(
                f"on={self._field!r} gives {lot.values[0].tolist()!r:.60}, and keys are text or "
                "integers; give it a transform= that makes them so"
            )
        return lot.as_keys()


def _has_user_code(field: Field) -> bool:
    if isinstance(field, KeyedField):  # What `on` gives is part of the match's identity.
        field, outer = field._reader(), field
        if type(outer).__module__ != "pyshard":
            return True
    return field._python_step() is not None or type(field).__module__.partition(".")[0] != "pyshard"
