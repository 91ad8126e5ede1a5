"""Measure the loader on these shards, and tell what limits it."""

import argparse
import contextlib
import json
import time
from typing import Any

import pyshard
from pyshard._base.cpus import default_threads
from pyshard._base.member_names import JPEG_EXTENSIONS
from pyshard._base.progress import Progress
from pyshard._cli.arguments import add_image, positive, whole
from pyshard._cli.members import open_index
from pyshard._cli.opening import caption_fields, dataset_of, image_fields
from pyshard._cli.wording import counted
from pyshard._index.shard_index import ShardIndex

EXAMPLES = """examples:
  pyshard bench laion
  pyshard bench laion --seconds 60 --batch-size 256 --size 336
  pyshard bench /nfs/laion --order blocks --threads 8

The transform is RandomResizedCrop, RandomHorizontalFlip, ToTensor and Normalize. Labels and
captions are read too. The first batch is timed apart.
"""

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_ENDLESS = 1 << 40
_TOTALS = ("samples", "read_seconds", "decode_seconds", "python_seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=positive, default=10.0, metavar="S", help="default: 10")
    parser.add_argument(
        "--batch-size", type=whole(1, 65536), default=64, metavar="N", help="default: 64"
    )
    parser.add_argument(
        "--size",
        type=whole(1, 4096),
        default=224,
        metavar="PIXELS",
        help="the side of the crop (default: 224)",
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
            raise ValueError("the batches don't fit in memory; lower --batch-size") from None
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
        f"{report['samples_per_second']:,.0f} samples a second: {samples:,} in "
        f"{report['seconds']:.1f} s, on {counted(threads, 'thread')}, in {order} order"
    )
    read, decode, python = (f"{report[name] / samples * 1e3:.2f} ms" for name in _TOTALS[1:])
    print(f"a sample:    reading {read}, decoding {decode}, Python {python}")
    print(f"first batch: {report['first_batch_seconds']:.2f} s")
    print(f"limit:       {report['limit'] or 'none'}")
    print(f"advice:      {report['advice']}")
    if report["replaced"]:
        print(f"{counted(report['replaced'], 'bad sample')} replaced; `pyshard check` lists them")
    if samples > len(loader.dataset) and not index.is_remote:
        print("Samples were read more than once, so probably from memory. More data may be slower.")
    return 0


def _loader(
    index: ShardIndex, images: list[str], order: str, threads: int, options: argparse.Namespace
) -> "pyshard.Loader":
    T = pyshard.transforms
    crop = [T.RandomResizedCrop(options.size), T.RandomHorizontalFlip()]
    steps = [*crop, T.ToTensor(), T.Normalize(_MEAN, _STD)]
    # As bytes, since the user's labels may be words, and their captions in any encoding.
    others = [pyshard.Bytes(name, default=b"") for name in caption_fields(index)]
    fields = [pyshard.Image(images, transform=steps), *others]
    return pyshard.Loader(
        dataset_of(options, fields, on_missing="drop", on_error="replace"),
        options.batch_size,
        shuffle=pyshard.Blocks() if order == "blocks" else order == "shuffle",
        seed=time.time_ns(),  # Or a second run would find the first one's samples in memory.
        samples_per_epoch=_ENDLESS,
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
    totals = {name: after[name] - before[name] for name in _TOTALS}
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
        return "the loader kept ahead; measure for more --seconds"
    if limit == "python":
        return "use a larger batch or, for formats that Pillow decodes, Loader(num_workers=...)"
    if limit == "reading":
        if order == "shuffle":
            return "read neighbours together: --order blocks here, shuffle=Blocks() in training"
        if index.is_remote:
            return "raise the storage option connections, or keep a copy with disk_cache_gb"
        return "the storage is too slow even in this order; copy the shards to a local SSD"
    if threads < (cores := default_threads()):
        return f"use more threads: there are cores for {cores}"
    if images[0].rpartition(".")[2] not in JPEG_EXTENSIONS:
        return "use more cores, or store the images as baseline JPEGs, which decode fastest"
    native = index.native
    if not index.is_remote and not all(map(native.has_seek_section, range(len(index.names)))):
        return "make seek tables with `pyshard index SHARDS --seek`, or use more cores"
    return "use more cores, or smaller images; `pyshard info` counts the slow, progressive JPEGs"
