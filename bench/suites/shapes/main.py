"""Measures aspect buckets and masks, beside webdataset."""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.data import scale_data, shape_data
from bench.data.task import Workload
from bench.data.workloads import source_jpegs
from bench.harness import page_cache
from bench.harness.isolation import Server
from bench.harness.options import chosen_workloads, common_parser, output_folder, positive
from bench.harness.summary import (
    Report,
    alternated,
    median_ratio,
    medians,
    new_report,
    publish,
    table,
)

PROBES = "bench.suites.shapes.probes"
_LARGE_COST = 8  # So many fewer samples.
# Each with its probe and its data.
CASES = {
    "pyshard, buckets": ("pyshard_buckets", "aspects"),
    "pyshard, buckets with seek tables": ("pyshard_seeking", "aspects"),
    "pyshard, squares of the same images": ("pyshard_squares", "aspects"),
    "pyshard, squares of square images": ("pyshard_squares", "squares"),
    "webdataset, buckets": ("webdataset_buckets", "aspects"),
    "pyshard, image and mask": ("pyshard_masks", "masks"),
    "webdataset, image and mask": ("webdataset_masks", "masks"),
}
RATIOS = [
    ("pyshard, buckets", "pyshard, squares of the same images", "cpu_ns_per_pixel"),
    ("pyshard, buckets", "pyshard, squares of square images", "cpu_ns_per_pixel"),
    ("pyshard, buckets", "webdataset, buckets", "images_per_s"),
    ("pyshard, buckets with seek tables", "webdataset, buckets", "images_per_s"),
    ("pyshard, image and mask", "webdataset, image and mask", "images_per_s"),
]
FIGURES = {
    "images_per_s": "Images a second",
    "cpu_us_per_image": "CPU microseconds an image",
    "cpu_ns_per_pixel": "CPU nanoseconds an output pixel",
}


def loading(server: Server, args: argparse.Namespace) -> dict[str, Any]:
    jpegs, few = source_jpegs(args.images, args.samples), max(args.samples // _LARGE_COST, 4)
    data = {
        "aspects": shape_data.large(args.work_dir, jpegs, few, square=False),
        "squares": shape_data.large(args.work_dir, jpegs, few, square=True),
        "masks": shape_data.with_masks(args.work_dir, jpegs, args.samples),
    }
    page_cache.warm(path for folder in data.values() for path in folder.iterdir())
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in CASES}
    for number in range(args.rounds):
        for name in alternated(list(CASES), number):
            probe, shards = CASES[name]
            rounds[name].append(
                server.call(f"{PROBES}:{probe}", data[shards], args.threads, args.seconds)
            )
    return {
        "cases": {name: medians(figures) for name, figures in rounds.items()},
        "ratios": [
            median_ratio(*([figures[figure] for figures in rounds[name]] for name in names))
            for *names, figure in RATIOS
        ],
        "buffers": [
            server.call(f"{PROBES}:buffers", data["aspects"], args.threads, largest_alone=alone)
            for alone in (False, True)
        ],
    }


def launches(server: Server, args: argparse.Namespace, workload: Workload) -> list[Any]:
    links = -(-args.rows * len(workload.shards) // args.samples)
    folder = Path(f"{Path(workload.shards[0]).parent}-linked-{links}")
    manifest = scale_data.linked(folder, list(workload.shards), links)
    with tempfile.TemporaryDirectory(dir=args.work_dir) as cache:
        first, *later = (
            server.call(f"{PROBES}:launch", manifest, Path(cache), args.threads)
            for _ in range(1 + args.rounds)
        )
    return [first, medians(later)]


def sections(report: Report) -> Iterator[str]:
    loaded = report["loading"]
    yield table(
        "Buckets at 1024 in batches of 8, and masks at 512 in batches of 16",
        ["", *FIGURES.values()],
        ([name, *(f"{f[n]:,.1f}" for n in FIGURES)] for name, f in loaded["cases"].items()),
    )
    yield table(
        "Ratios",
        ["", "Against", "In", "Ratio"],
        (
            [a, b, FIGURES[n], f"{r:.2f}x"]
            for (a, b, n), r in zip(RATIOS, loaded["ratios"], strict=True)
        ),
    )
    yield table(
        "A loader's peak memory over an epoch",
        ["Buckets", "MB"],
        ([found["buckets"], f"{found['peak_mb']:.0f}"] for found in loaded["buffers"]),
    )
    yield table(
        f"The buckets of {report['launches'][0]['samples']:,} samples",
        ["Launch", "Seconds to the first batch", "Private MB", "Mapped bytes a sample"],
        (
            [name, *(f"{f[n]:.1f}" for n in ("seconds", "private_mb", "shared_bytes_a_sample"))]
            for name, f in zip(("First", "Later"), report["launches"], strict=True)
        ),
    )


def main() -> None:
    parser = common_parser(__doc__, shards=False, workloads=["laion"])
    parser.add_argument("--rows", type=positive, default=10_000_000, help="samples to launch with")
    parser.add_argument("--threads", type=positive, default=2, help="or workers")
    parser.set_defaults(seconds=4)
    args = parser.parse_args()

    (workload,) = chosen_workloads(args, workers=args.threads)
    report = new_report([workload], threads=args.threads, rounds=args.rounds)
    with Server(PROBES, timeout_s=max(args.timeout, 600)) as server:
        report["loading"] = loading(server, args)
        report["launches"] = launches(server, args, workload)
    publish(output_folder(args), "shapes", report, sections(report))
