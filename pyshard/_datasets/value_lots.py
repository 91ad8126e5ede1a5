"""A field's values for a run of samples, as arrays, and the one type that holds several runs."""

import io
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard._base.strings import Strings

_REMEDY = "give the field a path=, a dtype= or a transform= that makes them so"
_ANY_TEXT = "surrogatepass"  # JSON can hold half an emoji.
_EXACT_IN_FLOAT = 2**53
_ROUNDING_TOLERANCE = 1e-5  # As a share of the range of the values.


class Form(NamedTuple):
    """What values have in common. Text and bytes have the types "U" and "S"."""

    dtype: np.dtype[Any] | None = None  # None if there are only gaps.
    shape: tuple[int, ...] = ()
    has_gaps: bool = False
    lowest: int = 0  # Of the integers.
    highest: int = 0

    @property
    def is_text(self) -> bool:
        return self.dtype is not None and self.dtype.kind in "US"


class Lot(NamedTuple):
    values: NDArray[Any]  # Only those that are there. Strings lie end to end.
    present: NDArray[np.bool_]
    bounds: NDArray[np.int64]  # Of strings.
    kind: NDArray[Any]  # Empty, and of the values' type.

    @classmethod
    def of_numbers(cls, values: NDArray[Any], present: NDArray[np.bool_]) -> "Lot":
        return cls(values, present, np.zeros(1, np.int64), np.empty(0, values.dtype))

    @classmethod
    def of(cls, values: Sequence[Any] | torch.Tensor) -> "Lot":
        """None is a gap."""
        present = np.ones(len(values), np.bool_)
        if isinstance(values, torch.Tensor):
            return cls.of_numbers(_from_torch(values).copy(), present)
        if type(None) in (types := set(map(type, values))):
            present[:] = [value is not None for value in values]
            values, types = list(itertools.compress(values, present)), types - {type(None)}
        for base in (str, bytes):
            if types and all(issubclass(kind, base) for kind in types):
                bounds, text = Strings.of(list(values), _ANY_TEXT)
                return cls(text, present, bounds, np.empty(0, base))
        return cls.of_numbers(_numbers(values, types), present)

    @classmethod
    def joined(cls, lots: Sequence["Lot"]) -> "Lot":
        form = common(lots)
        present = np.concatenate([lot.present for lot in lots])
        if form.dtype is None:
            return lots[0]._replace(present=present)
        lots = [lot for lot in lots if lot.present.any()]
        if not form.is_text:
            parts = [lot.values.astype(form.dtype, copy=False) for lot in lots]
            return cls.of_numbers(np.concatenate(parts), present)
        bounds = np.cumsum(np.concatenate([[0], *(np.diff(lot.bounds) for lot in lots)]))
        return cls(np.concatenate([lot.values for lot in lots]), present, bounds, lots[0].kind)

    @classmethod
    def loads(cls, content: bytes) -> "Lot":
        stream = io.BytesIO(content)
        return cls(*(np.load(stream) for _ in cls._fields))

    def dumps(self) -> bytes:
        stream = io.BytesIO()
        for array in self:
            np.save(stream, array)
        return stream.getvalue()

    def is_close_to(self, other: "Lot") -> bool:
        """True for floats that differ only by rounding, as a model's outputs may between runs."""
        if self.values.dtype.kind != "f" or self.form() != other.form():
            return False
        finite = self.values[np.isfinite(self.values)].astype(np.float64)
        tolerance = _ROUNDING_TOLERANCE * float(np.ptp(finite)) if finite.size else 0
        return np.array_equal(self.present, other.present) and np.allclose(
            self.values, other.values, rtol=0, atol=tolerance, equal_nan=True
        )

    def filled_with(self, number: float) -> "Lot":
        """Of numbers. Their type stays, if it can hold this one."""
        filler = np.array([number])
        with np.errstate(all="ignore"):
            narrow = filler.astype(self.values.dtype)
        fits = (
            np.isfinite(narrow) == np.isfinite(filler)
            if narrow.dtype.kind == "f"
            else narrow == filler
        )
        filler = narrow if fits.all() else filler
        dtype = common([self, Lot.of_numbers(filler, np.ones(1, np.bool_))]).dtype
        values = np.full(len(self.present), filler[0], dtype)
        values[self.present] = self.values
        return Lot.of_numbers(values, np.ones(len(values), np.bool_))

    def form(self) -> Form:
        if not self.present.any():
            return Form(has_gaps=True)
        form = Form(self.kind.dtype, self.values.shape[1:], not self.present.all())
        if self.kind.dtype.kind in "iu" and self.values.size:
            return form._replace(lowest=int(self.values.min()), highest=int(self.values.max()))
        return form

    def as_keys(self) -> Strings:
        """Of text or integers. A gap becomes an empty string."""
        if self.form().is_text:
            strings = Strings(self.bounds, self.values)
        else:
            strings = Strings.of(list(map(str, self.values.tolist())))
        return strings._replace(bounds=strings.bounds[np.append(0, np.cumsum(self.present))])

    def as_array(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        """A gap becomes NaN, or None among objects."""
        values: Any = self.values
        if self.kind.dtype.kind == "U":
            values = Strings(self.bounds, self.values).tolist(_ANY_TEXT)
        elif self.kind.dtype.kind == "S":
            text = self.values.tobytes()
            values = [text[a:b] for a, b in itertools.pairwise(self.bounds.tolist())]
        if self.present.all():
            return np.asarray(values, dtype)
        array = np.full((len(self.present), *shape), None if dtype.hasobject else np.nan, dtype)
        if len(values):
            array[self.present] = np.asarray(values, dtype)
        return array


def common(lots: Iterable[Lot]) -> Form:
    """It holds each value that is there exactly, or else this raises."""
    forms = [lot.form() for lot in lots]
    has_gaps = any(form.has_gaps for form in forms)
    if not (forms := [form for form in forms if form.dtype is not None]):
        return Form(has_gaps=has_gaps)
    types = list({form.dtype: None for form in forms if form.dtype is not None})
    if len(types) > 1 and any(form.is_text for form in forms):
        raise TypeError(f"the values must be all text or all numbers; {_REMEDY}")
    if len(shapes := sorted({form.shape for form in forms})) > 1:
        raise TypeError(
            f"the values must have one shape, not {shapes[0]} and {shapes[1]}; {_REMEDY}"
        )
    lowest, highest = min(form.lowest for form in forms), max(form.highest for form in forms)
    dtype = np.result_type(*types)
    if dtype.kind == "f" and lowest >= 0 and all(each.kind in "biu" for each in types):
        dtype = np.dtype(np.uint64)
    form = Form(dtype, shapes[0], has_gaps, lowest, highest)
    _check_exact(form, dtype, "other numbers")
    return form


def array_type(form: Form) -> np.dtype[Any]:
    """For values with their gaps."""
    if form.is_text:
        return np.dtype(object)
    if form.dtype is not None and (form.dtype.kind in "fc" or not form.has_gaps):
        return form.dtype
    _check_exact(
        form,
        np.dtype(np.float64),
        "the NaN of missing values; give the field a number as its default=",
    )
    return np.dtype(np.float64)


def _check_exact(form: Form, dtype: np.dtype[Any], beside: str) -> None:
    largest = max(form.lowest, form.highest, key=abs)
    if dtype.kind in "fc" and abs(largest) > _EXACT_IN_FLOAT:
        raise TypeError(f"the integer {largest} would be rounded in one array with {beside}")


def _from_torch(tensor: torch.Tensor) -> NDArray[Any]:
    is_unknown = tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.half
    return (tensor.float() if is_unknown else tensor).numpy(force=True)


def _numbers(values: Sequence[Any], types: set[type]) -> NDArray[Any]:
    if any(issubclass(kind, torch.Tensor) for kind in types):
        values = [_from_torch(v) if isinstance(v, torch.Tensor) else v for v in values]
    try:
        array = np.array(values)
    except ValueError:
        raise TypeError(f"the values must have one shape; {_REMEDY}") from None
    if array.dtype.kind not in "biufc":
        odd = next((v for v in values if np.asarray(v).dtype.kind not in "biufc"), values[0])
        raise TypeError(
            f"the values must be all text or all numbers, unlike {odd!r:.60}; {_REMEDY}"
        )
    if array.dtype.kind == "f" and (np.abs(array) >= _EXACT_IN_FLOAT).any():
        there = np.ones(1, np.bool_)  # One by one, so that no integer is rounded.
        return Lot.joined([Lot.of_numbers(np.array([v]), there) for v in values]).values
    return array
