"""Record where each sample is in the shards, so that training need not scan them first."""

import argparse
import json
import os
import re
import sys

from pyshard._base.errors import ShardError, printable, warn
from pyshard._base.launch import default_threads
from pyshard._cli.common import format_count, local_path, open_index
from pyshard._index.published import publish
from pyshard._index.seek import SeekTables
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.cache import write_atomically
from pyshard._storage.urls import is_http

EXAMPLES = """examples:
  pyshard index 'laion/{00000..00999}.tar'       fill the cache
  pyshard index laion --counts counts.json       also write each shard's sample count
  pyshard index laion --seek                     also create seek tables, for faster crops
  pyshard index laion --out laion/index          write an index to publish with the data
  torchrun --nnodes 4 ... -m pyshard index laion --cache-dir /shared/cache --out laion/index

Processes that share a cache divide the work, and an interrupted run resumes where it stopped.
Under torchrun or a SLURM array, the first task writes the results.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=local_path,
        metavar="DIR",
        help="also write the index here, to share with the shards",
    )
    parser.add_argument(
        "--counts", type=local_path, metavar="FILE", help="write each shard's sample count as JSON"
    )
    parser.add_argument(
        "--seek",
        action="store_true",
        help="create seek tables, which let a crop skip decoding the rest of a JPEG",
    )
    parser.add_argument(
        "--salvage", action="store_true", help="keep the intact samples of damaged shards"
    )


def run(options: argparse.Namespace) -> int:
    storage = options.storage
    index = open_index(options)
    index.report(salvage=options.salvage, remedy="--salvage")
    result = {"shards": len(index.names), "samples": index.size}
    if storage.scanned:
        result.update(bytes_read=storage.scanned["read"], bytes_skipped=storage.scanned["skipped"])
    seek = _create_seek_tables(index, options) if options.seek else None
    if seek:
        result.update(seek_bytes=seek.size(), jpeg_bytes=sum(seek.jpeg_bytes.values()))
    if not _is_first_task():
        print("done; the first task of this job writes the results", file=sys.stderr)
        return 0

    written = {}
    if options.counts:
        if options.counts.suffix.lower() != ".json" and options.counts.exists():
            raise ValueError(
                f"--counts would replace {options.counts}, which is not a .json file. "
                "Choose another path"
            )
        write_atomically(options.counts, json.dumps(index.counts(), indent=1).encode() + b"\n")
        written["counts"] = os.path.abspath(options.counts)
    if options.out:
        for name, path in zip(index.names, index.opened.paths, strict=True):
            if name != path and (path or storage.is_packed(name)):
                raise ShardError(
                    "--out cannot write an index for a compressed shard. Decompress this shard to "
                    "a plain .tar file first",
                    name,
                )
            if not path and "#" in name and is_http(name):
                raise ShardError(
                    "the index that --out writes cannot store the query string of this shard's "
                    "URL. If all shards have the same query string, pass it as --storage-option "
                    "query=..., and later in the dataset's storage_options",
                    name,
                )
        manifest = publish(index.names, index.opened.entries, options.out, seek, storage)
        if any(
            re.search(r"\?(?!download=true$)|//[^/]*@", storage.url_of(n))
            for n in index.names
            if is_http(n)
        ):
            warn(
                "the signatures and passwords in the shards' URLs are not stored in the published "
                "index. When you open the index, pass them as query or headers in storage_options"
            )
        written["manifest"] = os.path.abspath(manifest)

    if options.json:
        print(json.dumps({**result, **written}))
    else:
        print(f"{format_count(index.size, 'sample')} in {format_count(len(index.names), 'shard')}")
        if storage.scanned:
            print("downloaded {bytes_read:,} bytes, and skipped {bytes_skipped:,}".format(**result))
        if seek:
            size, jpegs = result["seek_bytes"], result["jpeg_bytes"]
            print(f"seek tables: {size:,} bytes, {size / (jpegs or 1):.1%} of the JPEGs")
        for what, path in written.items():
            print(f"{what}: {printable(path)}")
    return 0


def _create_seek_tables(index: ShardIndex, options: argparse.Namespace) -> SeekTables:
    if index.is_remote:
        raise ShardError(
            "--seek needs the shards on a disk, but this shard is remote. Run the command on a "
            "machine that has the shards, and publish the index with --out",
            index.names[index.opened.paths.index("")],
        )
    seek = SeekTables(index.native, index.storage.cache)
    seek.complete(options.threads or default_threads(), options.show)
    return seek


def _is_first_task() -> bool:
    """Return False in every task of a SLURM array or a torchrun job except the first."""
    get = os.environ.get
    in_array = get("SLURM_ARRAY_TASK_ID") == get("SLURM_ARRAY_TASK_MIN", get("SLURM_ARRAY_TASK_ID"))
    return in_array and not (get("TORCHELASTIC_RUN_ID") and get("RANK", "0") != "0")
