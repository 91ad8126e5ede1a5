"""The chained calls that WebDataset and WebLoader have in common."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from pyshard._base import checks
from pyshard._datasets.dataset import RefusesTransform
from pyshard.compat import _refusals
from pyshard.compat._decoders import Decode, Decoder
from pyshard.compat._grouping import Batched, Collation, default_collation_fn
from pyshard.compat._handlers import Handler, reraise_exception
from pyshard.compat._stages import Choice, Map, MapDict, MapTuple, Rename, Stage, ToTuple

Self = TypeVar("Self", bound="Fluent")
Function = Callable[[Any], Any]


class Fluent(RefusesTransform):
    """Calls give a new pipeline, but `with_epoch` and `with_length` change this one."""

    _epoch_items: int | None = None
    _stated_length: int | None = None
    _transform_advice = "Add it to the pipeline with map(), map_tuple() or map_dict()"

    def _then(self: Self, stage: Stage | Batched) -> Self:
        raise NotImplementedError

    def _true_length(self) -> int | None:
        """None for an endless stream."""
        raise NotImplementedError

    def __len__(self) -> int:
        """This rank's items in an epoch, unless `with_length` said otherwise."""
        length = self._true_length() if self._stated_length is None else self._stated_length
        if length is None:
            raise TypeError("with resampled=True there is no end; set one with with_epoch(n)")
        return length

    def __bool__(self) -> bool:
        return True

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise _refusals.no_attribute(type(self).__name__, name)

    def decode(
        self: Self,
        *args: str | Decoder,
        pre: Sequence[Decoder] | None = None,
        post: Sequence[Decoder] | None = None,
        only: str | Iterable[str] | None = None,
        partial: bool = False,
        handler: Handler = reraise_exception,
    ) -> Self:
        """Decode by extension, after image specs such as "pil" and functions of (key, data)."""
        return self._then(Decode(args, pre, post, only, partial, handler))

    def to_tuple(
        self: Self,
        *args: Choice,
        handler: Handler = reraise_exception,
        missing_is_error: bool = True,
        none_is_error: bool | None = None,
    ) -> Self:
        """Take these fields. "jpg;png" is the first of the two that a sample has."""
        return self._then(ToTuple(args, missing_is_error, none_is_error, handler))

    def rename(
        self: Self, *, handler: Handler = reraise_exception, keep: bool = True, **kw: Choice
    ) -> Self:
        """As in ``rename(image="jpg;png")``. Without `keep`, the other fields go."""
        return self._then(Rename(kw, keep, handler))

    def map(self: Self, f: Function, handler: Handler = reraise_exception) -> Self:
        """Apply `f` to each item. It may not return None."""
        return self._then(Map(f, handler))

    def map_dict(self: Self, handler: Handler = reraise_exception, **kw: Function) -> Self:
        """Apply a function to each of the named fields."""
        return self._then(MapDict(kw, handler))

    def map_tuple(self: Self, *args: Function | None, handler: Handler = reraise_exception) -> Self:
        """Apply a function to each position. None leaves a value as it is."""
        return self._then(MapTuple(args, handler))

    def batched(
        self: Self,
        batchsize: int,
        collation_fn: Collation | None = default_collation_fn,
        partial: bool = True,
    ) -> Self:
        """Make batches. Without `partial`, a last short one is left out."""
        return self._then(Batched(batchsize, collation_fn, partial))

    def with_epoch(self: Self, nsamples: int = -1, nbatches: int = -1) -> Self:
        """End each pass after so many items: per worker for a dataset, per rank for a loader."""
        self._epoch_items = checks.integer("with_epoch's count", max(nsamples, nbatches), 1, 2**40)
        return self

    def with_length(self: Self, n: int, silent: bool = False) -> Self:
        """Set what `len` says, and nothing else."""
        self._stated_length = checks.integer("with_length's n", n, 0)
        return self
