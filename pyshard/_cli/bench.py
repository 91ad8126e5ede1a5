"""Measure the loader's throughput on the shards, and report the bottleneck."""

import argparse
import contextlib
import json
import time
from typing import Any

import pyshard
from pyshard._base.formats import JPEG_EXTENSIONS
from pyshard._base.launch import default_threads
from pyshard._base.progress import Progress
from pyshard._cli.common import (
    add_image,
    caption_fields,
    format_count,
    image_fields,
    integer_between,
    open_dataset,
    open_index,
    positive_number,
)
from pyshard._index.shard_index import ShardIndex

EXAMPLES = """examples:
  pyshard bench laion
  pyshard bench laion --seconds 60 --batch-size 256 --size 336
  pyshard bench /nfs/laion --order blocks --threads 8

The transform is RandomResizedCrop, RandomHorizontalFlip, ToTensor and Normalize. Labels and
captions are read too. The first batch is timed separately.
"""

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_ENDLESS_EPOCH = 1 << 40
_TIMINGS = ("read_seconds", "decode_seconds", "python_seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds", type=positive_number, default=10.0, metavar="S", help="default: 10"
    )
    parser.add_argument(
        "--batch-size", type=integer_between(1, 65536), default=64, metavar="N", help="default: 64"
    )
    parser.add_argument(
        "--size",
        type=integer_between(1, 4096),
        default=224,
        metavar="PIXELS",
        help="the width and height of the crop (default: 224)",
    )
    parser.add_argument(
        "--order",
        choices=("shuffle", "blocks", "sequential"),
        help="default: blocks for remote shards, and otherwise shuffle",
    )
    add_image(parser)


def run(options: argparse.Namespace) -> int:
    index = open_index(options)
    images = image_fields(index, options.image)
    order = options.order or ("blocks" if index.is_remote else "shuffle")
    threads = options.threads or default_threads()
    with contextlib.closing(_loader(index, images, order, threads, options)) as loader:
        try:
            measured = _measure(loader, options)
        except MemoryError:
            raise ValueError("the batches do not fit in memory. Lower --batch-size") from None
    report = {
        **measured,
        "batch_size": options.batch_size,
        "size": options.size,
        "order": order,
        "threads": threads,
        "advice": _advice(measured["limit"], index, images, order, threads),
    }
    if options.json:
        print(json.dumps(report, indent=1))
        return 0

    samples = report["samples"]
    print(
        f"{report['samples_per_second']:,.0f} samples per second: {samples:,} in "
        f"{report['seconds']:.1f} s, on {format_count(threads, 'thread')}, in {order} order"
    )
    read, decode, python = (f"{report[name] / samples * 1e3:.2f} ms" for name in _TIMINGS)
    print(f"per sample:  reading {read}, decoding {decode}, Python {python}")
    print(f"first batch: {report['first_batch_seconds']:.2f} s")
    print(f"limit:       {report['limit'] or 'none'}")
    print(f"advice:      {report['advice']}")
    if report["replaced"]:
        print(
            f"{format_count(report['replaced'], 'bad sample')} replaced; `pyshard check` lists them"
        )
    if samples > len(loader.dataset) and not index.is_remote:
        print(
            "Samples were read more than once, so they probably came from the page cache. "
            "A larger dataset may be slower."
        )
    return 0


def _loader(
    index: ShardIndex, images: list[str], order: str, threads: int, options: argparse.Namespace
) -> "pyshard.Loader":
    T = pyshard.transforms
    crop = [T.RandomResizedCrop(options.size), T.RandomHorizontalFlip()]
    steps = [*crop, T.ToTensor(), T.Normalize(_MEAN, _STD)]
    # These are read as bytes, because labels may be words and captions may have any encoding.
    others = [pyshard.Bytes(name, default=b"") for name in caption_fields(index)]
    fields = [pyshard.Image(images, transform=steps), *others]
    return pyshard.Loader(
        open_dataset(options, fields, on_missing="drop", on_error="replace"),
        options.batch_size,
        shuffle=pyshard.Blocks() if order == "blocks" else order == "shuffle",
        seed=time.time_ns(),  # With a fixed seed, a second run would read from the page cache.
        samples_per_epoch=_ENDLESS_EPOCH,
        rank=0,
        world_size=1,
        num_threads=threads,
    )


def _measure(loader: "pyshard.Loader", options: argparse.Namespace) -> dict[str, Any]:
    with Progress("Measuring", 100, "%", options.show) as progress:
        progress.set(0)
        opened = time.perf_counter()
        batches = iter(loader)
        next(batches)
        before, started, seconds = loader.stats(), time.perf_counter(), 0.0
        while seconds < options.seconds and next(batches, None) is not None:
            seconds = time.perf_counter() - started
            progress.set(int(min(seconds / options.seconds, 1) * 100))
    after = loader.stats()
    totals = {name: after[name] - before[name] for name in ("samples", *_TIMINGS)}
    return {
        "samples_per_second": totals["samples"] / seconds,
        "seconds": seconds,
        **totals,
        "first_batch_seconds": started - opened,
        "replaced": after["replaced"],
        "limit": after["limit"],
    }


def _advice(
    limit: str | None, index: ShardIndex, images: list[str], order: str, threads: int
) -> str:
    if limit is None:
        return "the loader never fell behind; increase --seconds to find the bottleneck"
    if limit == "python":
        return "use a larger batch or, for formats that Pillow decodes, Loader(num_workers=...)"
    if limit == "reading":
        if order == "shuffle":
            return "read sequentially: use --order blocks here, and shuffle=Blocks() in training"
        if index.is_remote:
            return (
                "increase the storage option `connections`, or cache locally with `disk_cache_gb`"
            )
        return "the storage is too slow even in this order; copy the shards to a local SSD"
    if threads < (cores := default_threads()):
        return f"use more threads: {cores} cores are available"
    if images[0].rpartition(".")[2] not in JPEG_EXTENSIONS:
        return "use more cores, or store the images as baseline JPEGs, which decode fastest"
    native = index.native
    if not index.is_remote and not all(map(native.has_seek_section, range(len(index.names)))):
        return "create seek tables with `pyshard index SHARDS --seek`, or use more cores"
    return "use more cores or smaller images, and check `pyshard info` for slow progressive JPEGs"
