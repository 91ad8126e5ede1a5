"""Times the first and the third epoch, because later epochs use what the first has cached.

Each measurement is a new process with a new dataset. `--earlier` adds the same work in an earlier
build, without `cache_gb`, and the table then gives the CPU time as a share of that. If FFCV is
installed, the rows with `cache_gb` are compared with its raw format.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pyshard
from bench.contenders import FFCV, earlier
from bench.contenders.with_pyshard import steps_for
from bench.data.task import COLUMNS, MEAN, STD, Task, Workload
from bench.harness.imports import is_installed
from bench.harness.isolation import Server
from bench.harness.options import chosen_workloads, common_parser, output_folder
from bench.harness.summary import alternated, median_ratio, medians, new_report, publish, table
from bench.harness.usage import cpu_seconds
from pyshard import transforms as T

THREADS = 2
CACHE_GB = 4
EPOCHS = "first", "second", "third"

Measurement = Callable[[], dict[str, float]]


class Row(NamedTuple):
    workload: str
    transform: str
    cache_gb: float | None = None


ROWS = {
    "imagenet, training crop": Row("imagenet", "train-float32"),
    "imagenet, evaluation": Row("imagenet", "eval-float32"),
    "laion, training crop": Row("laion", "train-float32"),
    "3 megapixels to 1024": Row("megapixels", "to-1024"),
    "png, training crop": Row("png", "train-float32"),
    "webp, training crop": Row("webp", "train-float32"),
    "imagenet, evaluation, with cache_gb": Row("imagenet", "eval-float32", CACHE_GB),
    "imagenet, training crop, with cache_gb": Row("imagenet", "train-float32", CACHE_GB),
}


def measure(workload: Workload, transform: str, cache_gb: float | None) -> dict[str, float]:
    """Return the CPU microseconds an image in each epoch."""
    if transform in COLUMNS:
        steps, batch_size = steps_for(COLUMNS[transform]), workload.batch_size
    else:
        crop = T.RandomResizedCrop(1024, interpolation="bicubic")
        steps = [crop, T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)]
        batch_size = 4
    options: dict[str, Any] = {"cache_gb": cache_gb} if cache_gb else {}
    image = pyshard.Image(workload.image_field, transform=steps, **options)
    fields: tuple[Any, ...] = image, *workload.fields[1:]
    dataset = pyshard.ShardDataset(list(workload.shards), fields, cache_dir=tempfile.mkdtemp())
    options = {"shuffle": not transform.startswith("eval"), "num_threads": THREADS}
    loader = pyshard.Loader(dataset, batch_size, pin_memory=False, **options)
    figures = {}
    for number, epoch in enumerate(EPOCHS):
        loader.set_epoch(number)
        start, cpu_start = time.perf_counter(), cpu_seconds()
        count = sum(len(batch[0]) for batch in loader)
        figures[epoch] = 1e6 * (cpu_seconds() - cpu_start) / count
        figures[f"{epoch}_images_per_s"] = count / (time.perf_counter() - start)
    return figures


def raw_ffcv(server: Server, workload: Workload, row: Row, args: argparse.Namespace) -> Measurement:
    """Write a row's pixels in FFCV's raw format, and return a function that times reading them."""
    column, folder = COLUMNS[row.transform], Path(tempfile.mkdtemp(dir=args.scratch))
    server.call(FFCV.function("write_raw_beton"), workload, folder, column)
    os.sync()  # Otherwise the kernel would write the file during a measurement.
    return functools.partial(
        server.call,
        "bench.harness.measure:measure",
        FFCV.function("raw_stream"),
        Task(workload, column, THREADS, folder),
        seconds=args.seconds,
        memory=False,
    )


def main() -> None:
    workloads = list(dict.fromkeys(row.workload for row in ROWS.values()))
    parser = common_parser(__doc__, shards=False, workloads=workloads)
    earlier.add_option(parser)
    args = parser.parse_args()

    chosen = {workload.name: workload for workload in chosen_workloads(args, workers=THREADS)}
    rows = {name: row for name, row in ROWS.items() if row.workload in chosen}
    folders = {"now": None} | ({"earlier": args.earlier} if args.earlier else {})
    measurements: dict[str, dict[str, Measurement]] = {name: {} for name in rows}
    with contextlib.ExitStack() as stack:
        for build, folder in folders.items():
            server = stack.enter_context(Server(__name__, timeout_s=args.timeout, packages=folder))
            if folder:
                earlier.verify(server, folder)
            for name, row in rows.items():
                arguments = chosen[row.workload], row.transform, None if folder else row.cache_gb
                measurements[name][build] = functools.partial(
                    server.call, f"{__name__}:measure", *arguments
                )
        cached = {name: row for name, row in rows.items() if row.cache_gb}
        if cached and all(map(is_installed, FFCV.needs)):
            module = FFCV.preload or FFCV.module
            server = Server(module, timeout_s=args.timeout, environment=FFCV.environment)
            stack.enter_context(server)
            args.scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=args.work_dir))
            for name, row in cached.items():
                measurements[name]["ffcv"] = raw_ffcv(server, chosen[row.workload], row, args)

        rounds: dict[str, dict[str, list[Any]]] = {name: defaultdict(list) for name in rows}
        for number, (name, each) in itertools.product(range(args.rounds), measurements.items()):
            for contender in alternated(list(each), number):
                rounds[name][contender].append(each[contender]())

    def cell(by_build: dict[str, list[Any]], epoch: str) -> str:
        text = f"{medians(by_build['now'])[epoch]:,.0f}"
        if not args.earlier:
            return text
        now, before = ([figures[epoch] for figures in by_build[build]] for build in folders)
        return f"{text} ({median_ratio(now, before):.2f})"

    def ffcv_cell(by_build: dict[str, list[Any]]) -> str:
        return f"{medians(by_build['ffcv'])['cpu_us_per_image']:,.0f}" if "ffcv" in by_build else ""

    lines = [
        [name, cell(each, "first"), cell(each, "third"), ffcv_cell(each)]
        for name, each in rounds.items()
    ]
    share = " (and as a share of the earlier build's)" if args.earlier else ""
    title = f"CPU microseconds an image{share}"
    report = {**new_report(list(chosen.values()), rounds=args.rounds), "rounds": rounds}
    header = ["Workload", "First epoch", "Third epoch", "FFCV, raw"]
    publish(output_folder(args), "epochs", report, [table(title, header, lines)])
