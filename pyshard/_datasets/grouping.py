"""Which samples each bucket has. It is made once, cached and mapped, at 4 bytes a sample."""

import dataclasses
import hashlib
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base import checks
from pyshard._base.errors import ShardError
from pyshard._base.types import Ints
from pyshard._datasets.digests import settings_digest
from pyshard._datasets.joining import with_schema
from pyshard._datasets.values import Values
from pyshard._fields.schema import BucketShapes, Schema
from pyshard._index.keys import lots_of
from pyshard._storage.cache import digest
from pyshard._storage.stored import Stored
from pyshard._table.binding import Binding
from pyshard._table.table import Table

VERSION = 1
_CHECKED_SIZES = 4096


class Grouping:
    def __init__(
        self, labels: NDArray[Any], counts: Ints, content: NDArray[Any], members: NDArray[Any]
    ) -> None:
        self.labels, self.counts, self._content = labels, counts, content
        self.members = members  # The indices, bucket by bucket, and ascending in each.
        self._path: Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._path is not None and get_spawning_popen():
            return _read, (self._path,)
        return Grouping, (self.labels, self.counts, self._content, self.members)

    @property
    def fingerprint(self) -> str:
        return str(self._content)


def by_label(table: Table, given: Any) -> Grouping:
    checks.positional("by", given)
    labels = _as_array(given)
    if labels.dtype == object and all(isinstance(label, str) for label in labels.flat):
        labels = labels.astype(str)
    if labels.ndim not in (1, 2) or len(labels) != table.selection.size:
        raise ValueError(
            "by must name an image field, or have a label for each of the "
            f"{table.selection.size:,} samples, as dataset.values() does; "
            f"its shape is {labels.shape}"
        )
    if labels.dtype.kind not in "biufUS" or (labels.dtype.kind == "f" and np.isnan(labels).any()):
        raise ValueError(
            "labels must be all numbers or all text, with no gaps; give the field a default=, or "
            "fill them in, as np.nan_to_num() does"
        )
    return _stored(table, ["labels", _hash(labels)], lambda: labels, lambda found: found)


def by_shape(table: Table, name: Any, given: Any, threads: int | None) -> tuple[Grouping, Table]:
    """Also returns the table to load from. It raises if an edit changes the field's shapes."""
    fields = [binding.schema.given.get(name) for binding in table.bindings]
    if any(field is None or field._sizes() is None for field in fields):
        raise ValueError(f"by={name!r} must name an image field of {table.schema!r}")
    sizes = _sizes_in(table, name, threads) if given is None else _checked(table, given)
    steps = [settings_digest(binding.schema.fields[name]) for binding in table.bindings]
    identity = ["shapes-v2", _hash(sizes), *steps, table.selection.fingerprint]

    def halves(codes: Ints) -> Ints:
        return np.stack([codes >> 32, codes & 0xFFFFFFFF], axis=1)

    groups = _stored(table, identity, lambda: _shapes(table, name, sizes), halves)
    return groups, _with_bucket_shapes(table, name, sizes, groups)


def _with_bucket_shapes(table: Table, name: Any, sizes: NDArray[Any], groups: Grouping) -> Table:
    """It records a few thousand sizes, so that the check stays cheap for any dataset."""
    first_of_each = groups.members[np.cumsum(groups.counts) - groups.counts]
    chosen = np.concatenate([sizes[:: len(sizes) // _CHECKED_SIZES + 1], sizes[first_of_each]])
    chosen = np.unique(np.nan_to_num(chosen).astype(np.int64), axis=0)
    bindings = []
    for binding in table.bindings:
        shapes = BucketShapes(chosen, _pipeline(binding, name).shapes_for(chosen))
        bindings.append(dataclasses.replace(binding, schema=binding.schema.for_buckets(shapes)))
    return Table(bindings, table.selection)


def _pipeline(binding: Binding, name: Any) -> _core.Pipeline:
    binding.refresh()
    pipeline = binding.native[name].pipeline
    assert pipeline is not None
    return pipeline


def _as_array(given: Any) -> NDArray[Any]:
    return given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)


def _checked(table: Table, given: Any) -> NDArray[Any]:
    checks.positional("sizes", given)
    sizes = _as_array(given)
    if sizes.shape != (table.selection.size, 2) or sizes.dtype.kind not in "iuf":
        raise ValueError(
            f"sizes must hold a height and a width for each of the {table.selection.size:,} "
            f"samples, as np.stack([heights, widths], axis=1) does, "
            f"not {sizes.shape} of {sizes.dtype}"
        )
    if sizes.size and not 1 <= sizes.min() <= sizes.max() < 2**31:
        index = int(np.argmin(((sizes >= 1) & (sizes < 2**31)).all(axis=1)))
        raise ValueError(
            f"sizes[{index}] is {sizes[index].tolist()}; leave out such samples with subset()"
        )
    return sizes


def _sizes_in(table: Table, name: Any, threads: int | None) -> NDArray[Any]:
    """From the headers. They are NaN for a sample that will be replaced or get its default."""

    def read(part: Table) -> NDArray[Any]:
        field = part.schema.given[name]._sizes()
        assert field is not None
        part = with_schema(part, Schema({"values": field}), threads)
        try:
            sizes = Values(part, None, threads).array()
        except ShardError as error:
            if type(error) is not ShardError or error.key is None:
                raise
            cause = f'{error.cause}; to go on without such samples, pass on_error="replace"'
            raise ShardError(cause, error.shard, error.key) from error.__cause__
        return sizes if sizes.ndim == 2 else np.full((len(sizes), 2), np.nan)

    if len(table.bindings) == 1:
        return read(table)
    sizes = np.empty((table.selection.size, 2), np.float32)
    for part, indices in table.by_binding():
        sizes[indices] = read(part)
    return sizes


def _shapes(table: Table, name: Any, sizes: NDArray[Any]) -> Ints:
    """A sample that has none goes with the most, and shows what is wrong when it is loaded."""
    codes = np.empty(table.selection.size, np.int64)
    for lot in lots_of(len(codes)):
        for binding, _, rows in table.locate(lot):
            pipeline = _pipeline(binding, name)
            codes[lot[rows]] = pipeline.shapes_for(np.nan_to_num(sizes[lot[rows]]).astype(np.int64))
    if (codes < 0).any():
        raise ValueError(
            f"the shapes that {table.schema.fields[name]!r} gives depend on its random draws; put "
            "ResizeToBucket or ResizeToPatches before the steps that draw a size or a ratio"
        )
    if not codes.all():
        known, counts = np.unique(codes[codes > 0], return_counts=True)
        if len(known) == 0:
            raise ValueError(f"no sample has an image that {table.schema.fields[name]!r} can take")
        codes[codes == 0] = known[np.argmax(counts)]
    return codes


def _hash(array: NDArray[Any]) -> str:
    content = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    content.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return content.hexdigest()


def _stored(
    table: Table,
    identity: list[str],
    make: Callable[[], NDArray[Any]],
    as_labels: Callable[[NDArray[Any]], NDArray[Any]],
) -> Grouping:
    def write(file: BinaryIO) -> None:
        labels = make()
        order = (
            np.argsort(labels, kind="stable") if labels.ndim == 1 else np.lexsort(labels.T[::-1])
        )
        ordered = labels[order]
        differs = ordered[1:] != ordered[:-1]
        is_first = np.append(True, differs if labels.ndim == 1 else differs.any(axis=1))
        starts = np.flatnonzero(is_first[: len(labels)])
        counts = np.diff(np.append(starts, len(labels))).astype("<i8")
        members = order.astype("<u4" if len(order) < 2**32 else "<u8")
        content = np.array(digest([_hash(counts), _hash(members)]))
        for array in (as_labels(ordered[starts]), counts, content):
            np.save(file, array)
        file.write(bytes(-file.tell() % 8))
        file.write(members.data)

    folder = table.bindings[0].index.storage.cache / f"buckets-v{VERSION}"
    return Stored(folder / digest(identity), write, _read).get()


def _read(path: Path) -> Grouping:
    with open(path, "rb") as file:
        labels, counts, content = (np.load(file) for _ in range(3))
        size, start = int(counts.sum()), file.tell() + -file.tell() % 8
    dtype = "<u4" if size < 2**32 else "<u8"
    members = np.memmap(path, dtype, "r", start, (size,)) if size else np.empty(0, dtype)
    grouping = Grouping(labels, counts, content, np.asarray(members))
    grouping._path = path
    return grouping
