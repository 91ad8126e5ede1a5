"""Count the shards, samples and fields, and report their sizes and image formats."""

import argparse
import io
import json
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import PIL.Image

from pyshard import _core
from pyshard._base.errors import printable, warn
from pyshard._base.formats import shapes_within
from pyshard._base.image_formats import advice_for_file, pillow_formats
from pyshard._base.progress import Progress
from pyshard._cli.common import (
    add_seed,
    format_count,
    format_size,
    integer_between,
    is_image,
    open_index,
    random_samples,
)
from pyshard._engine.reading import Member, read_members

EXAMPLES = """examples:
  pyshard info 'laion/{00000..00999}.tar'
  pyshard info laion --samples 20000             measure more samples
  pyshard info laion --buckets 512               count the aspect buckets of 512 x 512 pixels
  pyshard info s3://bucket/laion/index --json

Counts are exact, and come from the index. The sizes of members, and the formats and resolutions
of images, are measured on random samples. The exit status is 1 if a shard is bad.
"""

_MAX_FIELDS_MEASURED = 100
_MAX_FIELDS_PRINTED = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--samples",
        type=integer_between(0, 10_000_000),
        default=1000,
        metavar="N",
        help="the number of samples to read and measure (default: 1000)",
    )
    parser.add_argument(
        "--buckets",
        type=integer_between(64, 16384),
        default=1024,
        metavar="SIDE",
        help="count the aspect buckets whose area is about SIDE x SIDE pixels (default: 1024)",
    )
    add_seed(parser, "choosing the samples to measure")


def run(options: argparse.Namespace) -> int:
    index = open_index(options)
    index.report(salvage=True, remedy="")
    counts = dict(sorted(index.native.field_counts().items(), key=lambda f: (-f[1], f[0])))
    stats = {name: _FieldStats(is_image(name)) for name in counts}
    measured = list(counts)[:_MAX_FIELDS_MEASURED]
    samples = np.sort(random_samples(index.size, options.samples, options.seed))
    with Progress("Measuring", len(samples), " samples", options.show) as progress:
        for done, members in enumerate(read_members(index, samples, measured, options.threads), 1):
            for name, member in zip(measured, members, strict=True):
                stats[name].add(member)
            progress.set(done)

    report = {
        "shards": len(index.names),
        "bad_shards": len(index.damage()),
        "samples": index.size,
        "bytes": int(index.native.sizes().sum()),
        "shard_samples": _summarize(np.diff(index.starts).tolist()),
        "shard_bytes": _summarize(index.native.sizes().tolist()),
        "measured": len(samples),
        "fields": {
            name: {"samples": counts[name], **stats[name].report(options.buckets)}
            for name in counts
        },
    }
    print(json.dumps(report, indent=1) if options.json else "\n".join(_lines(report)))
    return 1 if report["bad_shards"] else 0


@dataclass
class _FieldStats:
    """Accumulates the sizes, image formats and resolutions of one field's members."""

    holds_images: bool
    sizes: list[int] = field(default_factory=list)
    formats: Counter[str] = field(default_factory=Counter)
    resolutions: Counter[tuple[int, int]] = field(default_factory=Counter)
    progressive: int = 0

    def add(self, member: Member) -> None:
        if not isinstance(member, bytes):
            return
        self.sizes.append(len(member))
        if self.holds_images:
            format, resolution, progressive = _read_header(member)
            self.formats[format] += 1
            self.progressive += progressive
            if resolution:
                self.resolutions[resolution] += 1

    def report(self, side: int) -> dict[str, Any]:
        images = {
            "formats": dict(self.formats.most_common()),
            "progressive_jpegs": self.progressive,
            "width": _summarize([width for width, _ in self.resolutions.elements()]),
            "height": _summarize([height for _, height in self.resolutions.elements()]),
            "resolutions": {f"{w}x{h}": n for (w, h), n in self.resolutions.most_common(5)},
            "buckets": _buckets(self.resolutions, side),
        }
        return {
            "measured": len(self.sizes),
            "bytes": _summarize(self.sizes),
            "images": images if self.formats else None,
        }


def _buckets(resolutions: Counter[tuple[int, int]], side: int) -> list[dict[str, int]]:
    """Group images by aspect ratio, into shapes of about `side` x `side` pixels, and count them.

    "enlarged" is the number of images that are smaller than their bucket, and would be upscaled.
    """
    shapes = [_core.Size(*shape) for shape in shapes_within(side * side, min(side // 8, 64), 2)]
    images: Counter[tuple[int, int]] = Counter()
    enlarged: Counter[tuple[int, int]] = Counter()
    for (width, height), count in resolutions.items():
        if 0 < min(width, height) <= max(width, height) <= _core.IMAGE_SIDE_LIMIT:
            shape = _core.nearest_shape(_core.Size(height, width), shapes)
            images[shape.height, shape.width] += count
            enlarged[shape.height, shape.width] += count * (
                height < shape.height or width < shape.width
            )
    return [
        {"height": h, "width": w, "images": images[h, w], "enlarged": enlarged[h, w]}
        for h, w in sorted(images, key=lambda shape: shape[1] / shape[0])
    ]


def _read_header(data: bytes) -> tuple[str, tuple[int, int] | None, bool]:
    """Return an image's format, its width and height, and whether it is a progressive JPEG."""
    limit, PIL.Image.MAX_IMAGE_PIXELS = PIL.Image.MAX_IMAGE_PIXELS, None  # Nothing is decoded.
    try:
        with PIL.Image.open(io.BytesIO(data), formats=pillow_formats()) as image:
            name = "jpeg" if image.format == "MPO" else str(image.format).lower()
            return name, image.size, name == "jpeg" and "progressive" in image.info
    except Exception:  # Pillow's plugins raise many types of exception.
        if advice := advice_for_file(data):
            warn(advice)
        return "unknown", None, False
    finally:
        PIL.Image.MAX_IMAGE_PIXELS = limit


def _summarize(values: list[int]) -> dict[str, int] | None:
    if not values:
        return None
    mean = round(sum(values) / len(values))
    median = statistics.median_low(values)
    return {"min": min(values), "median": median, "mean": mean, "max": max(values)}


def _format_range(
    summary: dict[str, int] | None, formatter: Callable[[int], str] = "{:,}".format
) -> str:
    if summary is None:
        return "not measured"
    minimum, median, maximum = (formatter(summary[name]) for name in ("min", "median", "max"))
    return minimum if minimum == maximum else f"{minimum} to {maximum}, median {median}"


def _format_share(count: int, total: int) -> str:
    """Format `count / total` as a percentage, which is 0% or 100% only if that is exact."""
    share = min(max(count / total, 0.001), 0.999) if 0 < count < total else count / total
    return f"{share:.1%}"


def _lines(report: dict[str, Any]) -> Iterator[str]:
    total, fields = report["samples"], report["fields"]
    shards, size = format_count(report["shards"], "shard"), format_size(report["bytes"])
    bad = f"; {format_count(report['bad_shards'], 'bad shard')}" if report["bad_shards"] else ""
    yield f"{format_count(total, 'sample')} in {shards}, {size}{bad}"
    yield f"  samples per shard  {_format_range(report['shard_samples'])}"
    yield f"  size per shard     {_format_range(report['shard_bytes'], format_size)}"
    if not fields:
        return

    shown = {printable(name): fields[name] for name in list(fields)[:_MAX_FIELDS_PRINTED]}
    width, digits = max(map(len, ["field", *shown])), max(len(f"{total:,}"), len("samples"))
    yield f"\n{'field':{width}}  {'samples':>{digits}}   share  size"
    for name, found in shown.items():
        count, sizes = found["samples"], _format_range(found["bytes"], format_size)
        yield f"{name:{width}}  {count:{digits},}  {_format_share(count, total):>6}  {sizes}"
    if len(fields) > len(shown):
        yield f"and {len(fields) - len(shown):,} more (keys end at the first dot of a name)"

    for name, found in shown.items():
        if images := found["images"]:
            yield f"\nimages in {name}"
            yield from _image_lines(images, found["measured"])
    if 0 < report["measured"] < total:
        yield (
            f"\nMember sizes and images were measured on {report['measured']:,} random samples. "
            "Use --samples to measure more."
        )


def _image_lines(images: dict[str, Any], measured: int) -> Iterator[str]:
    def shares(counts: dict[str, int]) -> str:
        return ", ".join(
            f"{name} {_format_share(count, measured)}" for name, count in counts.items()
        )

    yield f"  formats      {shares(images['formats'])}"
    if jpegs := images["formats"].get("jpeg"):
        slow = images["progressive_jpegs"]
        note = "; they take about twice as long to decode as baseline JPEGs" if slow else ""
        yield f"  progressive  {_format_share(slow, jpegs)} of the JPEGs{note}"
    if images["resolutions"]:
        yield f"  width        {_format_range(images['width'])}"
        yield f"  height       {_format_range(images['height'])}"
        yield f"  most common  {shares(images['resolutions'])}"
    if len(images["buckets"]) > 1:
        yield "  aspect buckets, as width x height"
        for bucket in images["buckets"]:
            shape, count = f"{bucket['width']}x{bucket['height']}", bucket["images"]
            small = (
                bucket["enlarged"]
                and f"  of which {_format_share(bucket['enlarged'], count)} are smaller"
            )
            yield f"    {shape:>11}  {_format_share(count, measured):>6}{small or ''}"
