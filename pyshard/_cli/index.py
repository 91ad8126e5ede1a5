"""Index shards now, so that training starts at once."""

import argparse
import json
import os
from pathlib import Path

from pyshard._cpus import default_threads
from pyshard._errors import ShardError
from pyshard._index.cache import write_atomically
from pyshard._index.names import resolve
from pyshard._index.published import publish
from pyshard._index.seek import SeekTables
from pyshard._index.shard_index import ShardIndex

EXAMPLES = """examples:
  pyshard index 'laion/{00000..00999}.tar'       fill the cache
  pyshard index laion --counts counts.json       also write each shard's sample count
  pyshard index laion --seek                     also make seek tables, for faster crops
  pyshard index laion --out laion/index          write an index to publish with the data
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="write an index to publish")
    parser.add_argument(
        "--counts", type=Path, metavar="FILE", help="write JSON of shard path to sample count"
    )
    parser.add_argument(
        "--seek", action="store_true", help="read all JPEGs once, so that crops decode faster"
    )
    parser.add_argument(
        "--salvage", action="store_true", help="keep the whole samples of bad shards, and go on"
    )


def run(options: argparse.Namespace) -> int:
    index = ShardIndex(resolve(options.shards), options.cache_dir, options.threads, options.show)
    index.report(salvage=options.salvage, remedy="--salvage")
    result = {"shards": len(index.names), "samples": index.size}
    written = {}
    if options.counts:
        if options.counts.suffix.lower() != ".json" and options.counts.exists():
            raise ValueError(f"--counts would replace {options.counts}, which is not a .json file")
        write_atomically(options.counts, json.dumps(index.counts(), indent=1).encode() + b"\n")
        written["counts"] = os.path.abspath(options.counts)
    seek = SeekTables(index.native, index.cache) if options.seek else None
    if seek:
        seek.complete(options.threads or default_threads(), options.show)
        result.update(seek_bytes=seek.size(), jpeg_bytes=sum(seek.jpeg_bytes))
    if options.out:
        for name, path in zip(index.names, index.opened.paths, strict=True):
            if name != path:
                raise ShardError("a published index needs plain tars; unpack this one first", name)
        manifest = publish(index.names, index.opened.entries, options.out, seek)
        written["manifest"] = os.path.abspath(manifest)

    if options.json:
        print(json.dumps({**result, **written}))
    else:
        print(f"{index.size:,} samples in {len(index.names):,} shards")
        if seek:
            size, jpegs = result["seek_bytes"], result["jpeg_bytes"]
            print(f"seek tables: {size:,} bytes, {size / (jpegs or 1):.1%} of the JPEGs")
        for what, path in written.items():
            print(f"{what}: {path}")
    return 0
