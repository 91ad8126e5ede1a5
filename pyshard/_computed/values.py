"""Reads one field, such as the label, of every sample, for `ShardDataset.values` and `on=`."""

import dataclasses
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard._base.errors import warn
from pyshard._base.strings import Strings
from pyshard._computed.chunks import ChunkedComputation
from pyshard._engine.batch import Batch, BatchResult
from pyshard._fields.schema import Schema, default_of, has_user_code, with_none_default
from pyshard._storage.cache import Cache, load_array
from pyshard._table.match import SampleKeys
from pyshard._table.table import Table

# A mask of the samples that have a value, and the values of only those samples. Strings and bytes
# are in an array of objects.
_Sparse: TypeAlias = tuple[NDArray[np.bool_], NDArray[Any]]

_ADVICE = "Give the field a path=, a dtype= or a transform= that converts them"
_TEXT_ERRORS = "surrogatepass"  # JSON strings can contain lone surrogates.
_MAX_EXACT_INTEGER = 2**53  # The limit up to which float64 represents every integer.
_ROUNDING_TOLERANCE = 1e-5  # Relative to the range of the values.


class Values(ChunkedComputation):
    """Reads one field, such as the label, of every sample in a dataset.

    A sample that is damaged or lacks the field has no value. If the field runs user code, the
    result is cached only if `cache_key` is given.
    """

    _progress_title, _bad_sample_action = "Reading values", "no value was computed for"

    def __init__(
        self, table: Table, cache: Cache, cache_key: str | None, threads: int | None
    ) -> None:
        ((self._name, self.field),) = table.schema.fields.items()
        optional = Schema({self._name: with_none_default(self.field)})
        bindings = [
            dataclasses.replace(b, schema=optional) if b.drops_missing else b
            for b in table.bindings
        ]
        super().__init__(Table(bindings, table.selection), cache, threads)
        self._column: tuple[Any, Any] | None = None  # A source's `numbers` and `null_test`.
        runs_user_code = has_user_code(self.field)
        if cache_key is not None or not runs_user_code:
            settings = cache_key, [binding.drops_missing for binding in bindings]
            self._store_in_cache("values", settings, [] if runs_user_code else None)

    def array(self) -> NDArray[Any]:
        """Return a read-only array of each sample's value, with NaN or None where it is missing."""
        array = self._array()
        if (
            array.size
            and array.dtype.kind == "f"
            and np.isnan(array.flat[0])
            and np.isnan(array).all()
        ):
            warn(
                f"no sample has a value for the field {self.field!r}, so all values are NaN. "
                "Check the field's extension, path or column name"
            )
        return array

    def kind(self) -> str:
        """Return numpy's `dtype.kind` for the field's values, such as "i", or "" without values."""
        for chunk in self.chunks:
            present, values, *_ = _read_arrays(self.content(chunk))
            if present.any():
                return values.dtype.kind
        return ""

    def free_memory(self) -> None:
        super().free_memory()
        self._column = None

    def _array(self) -> NDArray[Any]:
        if self._folder is None:
            self.compute()
            return self._combine_in_memory()
        # Cached numbers are combined into one entry, which all processes map. Strings cannot be.
        combined = self._cache.entry(f"{self._folder}/values.npy", self._write_npy, load_array)
        if not combined.exists():
            self.compute(is_obsolete=combined.exists)
        if not combined.exists() and self.kind() in ("U", "S"):
            return self._combine_in_memory()
        array = combined.get()
        self._remove_cached_chunks()
        return array

    def _parts(self) -> Iterator[_Sparse]:
        return (_deserialize(self.content(chunk)) for chunk in self.chunks)

    def _combine_in_memory(self) -> NDArray[Any]:
        parts = list(self._parts())
        self.free_memory()
        dtype, shape = _common_type(parts, fill_missing=True)
        array = np.empty((self.table.selection.size, *shape), dtype)
        for chunk, part in zip(self.chunks, parts, strict=True):
            array[chunk.start : chunk.stop] = _to_dense(part, dtype, shape)
        array.flags.writeable = False
        return array

    def _write_npy(self, file: BinaryIO) -> None:
        dtype, shape = _common_type(self._parts(), fill_missing=True)
        size = self.table.selection.size
        header = {"descr": dtype.str, "fortran_order": False, "shape": (size, *shape)}
        np.lib.format.write_array_header_1_0(file, header)
        for part in self._parts():
            file.write(_to_dense(part, dtype, shape).tobytes())

    def _compute_chunk(self, chunk: range, advance: Callable[[int], None]) -> bytes:
        if (part := self._take_from_column(chunk)) is None:
            return super()._compute_chunk(chunk, advance)
        advance(len(chunk))
        return _serialize(part)

    def _take_from_column(self, chunk: range) -> _Sparse | None:
        """Read the values for a range of samples directly from a numeric table column.

        Returns None if the field is not such a column, so that the samples must be loaded.
        """
        if not (match := self.table.bindings[0].matches.get(self._name)):
            return None
        self._column = self._column or (match.source.numbers(), match.source.null_test())
        (numbers, lacks), default = self._column, default_of(with_none_default(self.field))
        if numbers is None or not isinstance(default, (int, float, type(None))):
            return None
        rows = np.empty(len(chunk), np.int64)
        for binding, samples, positions in self.table.locate(np.arange(chunk.start, chunk.stop)):
            rows[positions] = binding.matches[self._name].rows[samples]
        present = rows >= 0 if lacks is None else (rows >= 0) & ~lacks(rows)
        part = present, numbers[rows[present]]
        return part if default is None else _with_default(part, default)

    def _finish(self, batch: Batch) -> Any:
        return batch.good_values(self._name)

    def _evaluate(self, results: Iterable[BatchResult]) -> bytes:
        return _serialize(_concatenate([_to_sparse(result.value) for result in results]))

    def _agree(self, first: bytes, second: bytes) -> bool:
        """Return whether two runs gave the same values, allowing for floating-point rounding."""
        if first == second:
            return True
        if (pair := _comparable(first, second, "f")) is None:
            return False
        finite = pair[0][np.isfinite(pair[0])].astype(np.float64)
        tolerance = _ROUNDING_TOLERANCE * float(np.ptp(finite)) if finite.size else 0
        return np.allclose(*pair, rtol=0, atol=tolerance, equal_nan=True)

    def _differ_in_one_value(self, first: bytes, second: bytes) -> bool:
        pair = _comparable(first, second, "biu")
        return pair is not None and int(np.count_nonzero(pair[0] != pair[1])) == 1


class FieldKeys(SampleKeys):
    """Identifies samples by the value of a field, as `on=` requests, instead of by their keys."""

    def __init__(self, table: Table, cache: Cache, threads: int | None) -> None:
        self._values = Values(table, cache, None, threads)

    def identity(self) -> object:
        return self._values.identity()

    def prepare(self) -> None:
        self._values.compute()

    def free_memory(self) -> None:
        self._values.free_memory()

    def are_integers(self) -> bool:
        return self._values.kind() in ("i", "u")

    def chunks(self) -> Iterator[Strings]:
        return map(self._keys, self._values.chunks)

    def at(self, sample: int) -> str:
        chunk = next(chunk for chunk in self._values.chunks if sample in chunk)
        return self._keys(chunk).at(sample - chunk.start)

    def _keys(self, chunk: range) -> Strings:
        present, values, *packed = _read_arrays(self._values.content(chunk))
        if len(values) and (values.ndim > 1 or values.dtype.kind not in "iu"):
            raise TypeError(
                f"on={self._values.field!r} gives values such as {values[0].tolist()!r:.60}, but "
                "samples can only be matched by text or integers. Give that field a transform= "
                "that converts its values"
            )
        keys = Strings(*packed) if packed else Strings.of(list(map(str, values.tolist())))
        # A sample without a value gets an empty string.
        return Strings(keys.bounds[np.append(0, np.cumsum(present))], keys.text)


def _to_sparse(values: Sequence[Any] | torch.Tensor) -> _Sparse:
    """Return a mask of which values in a batch are not None, and an array of those values."""
    present = np.ones(len(values), np.bool_)
    if isinstance(values, torch.Tensor):
        return present, _from_torch(values).copy()
    if type(None) in (types := set(map(type, values))):
        present[:] = [value is not None for value in values]
        values, types = list(itertools.compress(values, present)), types - {type(None)}
    if any(all(issubclass(each, base) for each in types) for base in (str, bytes)):
        return present, np.array(values, object)
    if any(issubclass(each, torch.Tensor) for each in types):
        values = [_from_torch(v) if isinstance(v, torch.Tensor) else v for v in values]
    return present, _to_numbers(values)


def _from_torch(tensor: torch.Tensor) -> NDArray[Any]:
    """Convert a tensor to an array. Types that numpy lacks, such as bfloat16, become float32."""
    if tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.half:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def _to_numbers(values: Sequence[Any]) -> NDArray[Any]:
    try:
        array = np.array(values)
    except ValueError:
        raise TypeError(
            "the field's values must all have one shape, to form an array with a row for each "
            f"sample. {_ADVICE}"
        ) from None
    if array.dtype.kind not in "biufc":
        example = next((v for v in values if np.asarray(v).dtype.kind not in "biufc"), values[0])
        raise TypeError(
            f"the field's values must be all text or all numbers, but they include "
            f"{example!r:.60}. {_ADVICE}"
        )
    if array.dtype == np.float64 and (np.abs(array) >= _MAX_EXACT_INTEGER).any():
        # numpy may have rounded a large integer, so convert each value separately.
        return _concatenate([(np.ones(1, np.bool_), np.array([value])) for value in values])[1]
    return array


def _common_type(
    parts: Iterable[_Sparse], *, fill_missing: bool = False
) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Return a dtype and a shape that fit every sample's value exactly, or raise TypeError.

    With `fill_missing`, the dtype can also hold NaN or None if any value is missing.
    """
    dtypes, shapes, has_missing, minimum, maximum = [], set(), False, 0, 0
    for present, values in parts:
        has_missing |= not present.all()
        if len(values):
            dtypes.append(_value_type(values))
            shapes.add(values.shape[1:])
        if values.size and values.dtype.kind in "iu":
            minimum, maximum = min(minimum, int(values.min())), max(maximum, int(values.max()))
    if not dtypes:
        return np.dtype(np.float64), ()
    if (kinds := {dtype.kind for dtype in dtypes}) & {"U", "S"}:
        if len(kinds) > 1:
            raise TypeError(
                f"the field's values must be all text or all numbers, but they are mixed. {_ADVICE}"
            )
        return np.dtype(object), ()
    shape, *others = sorted(shapes)
    if others:
        raise TypeError(
            f"the field's values must all have one shape, but they include the shapes {shape} and "
            f"{others[0]}. {_ADVICE}"
        )

    dtype = np.result_type(*dict.fromkeys(dtypes))
    if dtype.kind == "f" and minimum >= 0 and kinds <= {"b", "i", "u"}:
        dtype = np.dtype(np.uint64)  # numpy would combine int64 and uint64 as float64.
    cause = f"the other values need a float array. {_ADVICE}"
    if fill_missing and has_missing and dtype.kind not in "fc":
        dtype = np.dtype(np.float64)
        cause = (
            "missing values need a float array, to hold NaN. Give the field an integer default=, "
            'and a Json field on_null="default" too'
        )
    if dtype.kind in "fc" and abs(largest := max(minimum, maximum, key=abs)) > _MAX_EXACT_INTEGER:
        raise TypeError(f"the field's integer value {largest} would be rounded, because {cause}")
    return dtype, shape


def _value_type(values: NDArray[Any]) -> np.dtype[Any]:
    """Return the dtype of a non-empty array. For Python strings or bytes, its kind is U or S."""
    if values.dtype.hasobject:
        return np.dtype(str if isinstance(values[0], str) else bytes)
    return values.dtype


def _concatenate(parts: Sequence[_Sparse]) -> _Sparse:
    dtype, shape = _common_type(parts)
    arrays = [values.astype(dtype, copy=False) for _, values in parts if len(values)]
    present = np.concatenate([present for present, _ in parts])
    return present, np.concatenate(arrays) if arrays else np.empty((0, *shape), dtype)


def _to_dense(part: _Sparse, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Return an array with one row for each sample, and NaN or None where a value is missing."""
    present, values = part
    if present.all():
        return values.astype(dtype, copy=False)
    array = np.full((len(present), *shape), None if dtype.hasobject else np.nan, dtype)
    if len(values):
        array[present] = values
    return array


def _with_default(part: _Sparse, default: float) -> _Sparse:
    """Fill in `default` for samples that have no value, widening the dtype only if necessary."""
    present, values = part
    fill = np.array([default])
    with np.errstate(all="ignore"):
        cast = fill.astype(values.dtype)
    fits = np.isfinite(cast) == np.isfinite(fill) if cast.dtype.kind == "f" else cast == fill
    fill = cast if fits.all() else fill
    dtype, _ = _common_type([part, (np.ones(1, np.bool_), fill)])
    filled = np.full(len(present), fill[0], dtype)
    filled[present] = values
    return np.ones(len(present), np.bool_), filled


def _serialize(part: _Sparse) -> bytes:
    """Serialize some samples' values, and a mask of which samples have one, as .npy arrays.

    To avoid pickling, strings and bytes are stored as three arrays: an empty one that records their
    type, their offsets, and their concatenated bytes.
    """
    present, values = part
    arrays: list[NDArray[Any]] = [values]
    if values.dtype.hasobject:
        arrays = [np.empty(0, _value_type(values)), *Strings.of(values.tolist(), _TEXT_ERRORS)]
    stream = io.BytesIO()
    for array in (present, *arrays):
        np.save(stream, array)
    return stream.getvalue()


def _read_arrays(content: bytes | memoryview) -> Iterator[NDArray[Any]]:
    """Yield a copy of each .npy array in `content`. Views would not be aligned in memory."""
    stream = io.BytesIO(content)
    while stream.tell() < len(content):
        yield np.load(stream)


def _deserialize(content: bytes | memoryview) -> _Sparse:
    present, values, *packed = _read_arrays(content)
    if values.dtype.kind == "U":
        return present, np.array(Strings(*packed).tolist(_TEXT_ERRORS), object)
    if values.dtype.kind == "S":
        bounds, text = packed[0].tolist(), packed[1].tobytes()
        return present, np.array([text[a:b] for a, b in itertools.pairwise(bounds)], object)
    return present, values


def _comparable(
    first: bytes, second: bytes, kinds: str
) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Deserialize the values from two runs as arrays, or return None if they cannot be compared.

    Both must have values for the same samples, one shape, and one dtype whose kind is in `kinds`.
    """
    (present, values), (other_present, others) = _deserialize(first), _deserialize(second)
    is_alike = (values.dtype, values.shape) == (others.dtype, others.shape)
    if is_alike and values.dtype.kind in kinds and np.array_equal(present, other_present):
        return values, others
    return None
