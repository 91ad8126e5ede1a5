"""Implements `ShardDataset.write`, which copies a dataset's samples into new shards."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pyshard import _core
from pyshard._engine.reading import read_all_members
from pyshard._index.keys import index_chunks
from pyshard._storage.cache import PathLike
from pyshard._table.table import Table
from pyshard._writing.output_folder import staged_folder, write_indexed
from pyshard._writing.shards import Members, RepeatedKeyError, ShardSeries
from pyshard._writing.writer import local_folder, max_shard_bytes


def write_view(
    table: Table, folder: PathLike, seed: int | None, shard_mb: float, threads: int | None
) -> Path:
    """Copy a dataset's samples into new tar shards in `folder`, and index those shards.

    Returns the path of the manifest, the file that lists the new shards. The samples keep their
    order if `seed` is None, and are otherwise shuffled with that seed.
    """
    max_bytes, out = max_shard_bytes(shard_mb), Path(os.path.realpath(local_folder(folder)))
    if table.selection.size == 0:
        raise ValueError("the dataset has no samples, so there is nothing to write")
    for schema in (binding.schema for binding in table.bindings):
        for name in schema.joins:
            raise ValueError(
                "write() copies the stored members (the files in the tars), not the values of "
                f"field {name!r}, {schema.fields[name]!r}. To store those values, iterate over "
                "the dataset and pass each sample to a pyshard.Writer. To copy the members as "
                'they are, call dataset.with_fields(["__key__"]).write(...)'
            )
    with (
        staged_folder(out, "write()", _check_empty) as (new, scratch),
        contextlib.closing(_samples(table, seed, threads)) as samples,  # type: ignore[type-var]
    ):
        shards = ShardSeries(new, "", None, max_bytes)
        try:
            _, manifest = write_indexed(samples, table.selection.size, shards, scratch, "if slow")
        except RepeatedKeyError as error:
            raise ValueError(
                f"{error}. To change the keys, read the samples' files with pyshard.Bytes and "
                "write them with a pyshard.Writer"
            ) from None
    return out / manifest.relative_to(new)


def _check_empty(out: Path) -> None:
    if any(out.iterdir()):
        raise FileExistsError(
            f"{out} is not empty, and write() never overwrites files. Pass a new or empty folder"
        )


def _samples(table: Table, seed: int | None, threads: int | None) -> Iterator[tuple[str, Members]]:
    """Yield each sample's key and the bytes of its files, in the order in which to write them."""
    size = table.selection.size
    for chunk in index_chunks(size):
        indices = chunk if seed is None else _core.permute(size, seed, chunk)
        owners, numbers, readers = np.empty(len(indices), int), np.empty(len(indices), int), {}
        for owner, samples, rows in table.locate_bindings(indices):
            owners[rows], numbers[rows] = owner, samples
            index = table.bindings[owner].index
            readers[owner] = read_all_members(index, samples, threads)
        keys = table.keys_at(indices)
        for key, owner, number in zip(keys, owners.tolist(), numbers.tolist(), strict=True):
            members = []
            for extension, content in next(readers[owner]):
                if isinstance(content, _core.Failure):
                    index = table.bindings[owner].index
                    raise index.error(number, f"member {extension!r}: {content.cause}")
                if content is not None:
                    members.append((extension, content))
            yield key, members
