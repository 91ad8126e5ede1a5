"""Index shards now, so that training starts at once."""

import argparse
import json
import os
import re
import sys

from pyshard._base.cpus import default_threads
from pyshard._base.errors import ShardError, printable, warn
from pyshard._cli.arguments import local
from pyshard._cli.members import open_index
from pyshard._cli.wording import counted
from pyshard._index.published import publish
from pyshard._index.seek import SeekTables
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.cache import write_atomically
from pyshard._storage.remote.urls import is_http

EXAMPLES = """examples:
  pyshard index 'laion/{00000..00999}.tar'       fill the cache
  pyshard index laion --counts counts.json       also write each shard's sample count
  pyshard index laion --seek                     also make seek tables, for faster crops
  pyshard index laion --out laion/index          write an index to publish with the data
  torchrun --nnodes 4 ... -m pyshard index laion --cache-dir /shared/cache --out laion/index

Processes that share a cache divide the work, and an interrupted run goes on where it stopped.
Under torchrun or a SLURM array, the first task writes the results.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=local, metavar="DIR", help="write an index to publish")
    parser.add_argument(
        "--counts", type=local, metavar="FILE", help="write JSON of shard path to sample count"
    )
    parser.add_argument(
        "--seek", action="store_true", help="read all JPEGs once, so that crops decode faster"
    )
    parser.add_argument(
        "--salvage", action="store_true", help="keep the whole samples of bad shards, and go on"
    )


def run(options: argparse.Namespace) -> int:
    storage = options.storage
    index = open_index(options)
    index.report(salvage=options.salvage, remedy="--salvage")
    result = {"shards": len(index.names), "samples": index.size}
    if storage.scanned:
        result.update(bytes_read=storage.scanned["read"], bytes_skipped=storage.scanned["skipped"])
    seek = _make_seek_tables(index, options) if options.seek else None
    if seek:
        result.update(seek_bytes=seek.size(), jpeg_bytes=sum(seek.jpeg_bytes.values()))
    if not _is_first_task():
        print("done; the first task of this job gives the results", file=sys.stderr)
        return 0

    written = {}
    if options.counts:
        if options.counts.suffix.lower() != ".json" and options.counts.exists():
            raise ValueError(f"--counts would replace {options.counts}, which is not a .json file")
        write_atomically(options.counts, json.dumps(index.counts(), indent=1).encode() + b"\n")
        written["counts"] = os.path.abspath(options.counts)
    if options.out:
        for name, path in zip(index.names, index.opened.paths, strict=True):
            if name != path and (path or storage.is_packed(name)):
                raise ShardError("a published index needs plain tars; unpack this one first", name)
            if not path and "#" in name and is_http(name):
                raise ShardError(
                    "a published index can't hold the query of this URL; if all shards have the "
                    "same, give it as --storage-option query=..., and in storage_options later",
                    name,
                )
        manifest = publish(index.names, index.opened.entries, options.out, seek, storage)
        if any(
            re.search(r"\?(?!download=true$)|//[^/]*@", storage.url_of(n))
            for n in index.names
            if is_http(n)
        ):
            warn(
                "the index holds no signature and no password. To open it, give those as query or "
                "headers in storage_options"
            )
        written["manifest"] = os.path.abspath(manifest)

    if options.json:
        print(json.dumps({**result, **written}))
    else:
        print(f"{counted(index.size, 'sample')} in {counted(len(index.names), 'shard')}")
        if storage.scanned:
            print("downloaded {bytes_read:,} bytes, and skipped {bytes_skipped:,}".format(**result))
        if seek:
            size, jpegs = result["seek_bytes"], result["jpeg_bytes"]
            print(f"seek tables: {size:,} bytes, {size / (jpegs or 1):.1%} of the JPEGs")
        for what, path in written.items():
            print(f"{what}: {printable(path)}")
    return 0


def _make_seek_tables(index: ShardIndex, options: argparse.Namespace) -> SeekTables:
    if index.is_remote:
        raise ShardError(
            "--seek needs the shards on a disk; run it where they are, and publish the result",
            index.names[index.opened.paths.index("")],
        )
    seek = SeekTables(index.native, index.storage.cache)
    seek.complete(options.threads or default_threads(), options.show)
    return seek


def _is_first_task() -> bool:
    get = os.environ.get
    in_array = get("SLURM_ARRAY_TASK_ID") == get("SLURM_ARRAY_TASK_MIN", get("SLURM_ARRAY_TASK_ID"))
    return in_array and not (get("TORCHELASTIC_RUN_ID") and get("RANK", "0") != "0")
