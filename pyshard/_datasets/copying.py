"""Writes a view's samples as new shards."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pyshard import _core
from pyshard._engine.members import read_members
from pyshard._storage.cache import PathLike
from pyshard._table.table import Table
from pyshard._writing.indexed import write_indexed
from pyshard._writing.shards import Shards
from pyshard._writing.staging import staged
from pyshard._writing.tars import Members, RepeatedKeyError
from pyshard._writing.writer import bytes_in, local_folder

_LOT = 1 << 16


def write_view(
    table: Table, folder: PathLike, seed: int | None, shard_mb: float, threads: int | None
) -> Path:
    """With a `seed`, it shuffles. Returns the manifest."""
    most_bytes, out = bytes_in(shard_mb), Path(os.path.realpath(local_folder(folder)))
    if table.selection.size == 0:
        raise ValueError("the dataset has no samples, so there is nothing to write")
    for schema in (binding.schema for binding in table.bindings):
        for name in schema.keyed:
            raise ValueError(
                f"write() copies the stored members, not the values of field {name!r}, "
                f"{schema.given[name]!r}. To store those values, iterate over the dataset and pass "
                "each sample to a pyshard.Writer. To copy the members as they are, call "
                'dataset.with_fields(["__key__"]).write(...)'
            )
    with (
        staged(out, "write()", _check_empty) as (new, scratch),
        contextlib.closing(_samples(table, seed, threads)) as samples,  # type: ignore[type-var]
    ):
        shards = Shards(new, "", None, most_bytes)
        try:
            _, manifest = write_indexed(samples, table.selection.size, shards, scratch, "if slow")
        except RepeatedKeyError as error:
            raise ValueError(
                f"{error}. To do that, read the members as Bytes, and give them to a Writer"
            ) from None
    return out / manifest.relative_to(new)


def _check_empty(out: Path) -> None:
    if any(out.iterdir()):
        raise FileExistsError(f"{out} is not empty, and nothing is overwritten; name a new folder")


def _samples(table: Table, seed: int | None, threads: int | None) -> Iterator[tuple[str, Members]]:
    size = table.selection.size
    fields = [sorted(binding.index.native.field_counts()) for binding in table.bindings]
    for first in range(0, size, _LOT):
        indices = np.arange(first, min(first + _LOT, size))
        indices = indices if seed is None else _core.permute(size, seed, indices)
        owners, numbers, readers = np.empty(len(indices), int), np.empty(len(indices), int), {}
        for owner, samples, rows in table.locate_bindings(indices):
            owners[rows], numbers[rows] = owner, samples
            readers[owner] = read_members(
                table.bindings[owner].index, samples, fields[owner], threads
            )
        for row, (key, owner) in enumerate(
            zip(table.keys_at(indices), owners.tolist(), strict=True)
        ):
            members = []
            for field, content in zip(fields[owner], next(readers[owner]), strict=True):
                if isinstance(content, str):
                    index = table.bindings[owner].index
                    raise index.error(int(numbers[row]), f"member {field!r}: {content}")
                if content is not None:
                    members.append((field, content))
            yield key, members
