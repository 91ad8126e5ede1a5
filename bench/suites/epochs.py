"""Times the first and the third epoch, because later epochs use what the first has cached.

Each measurement is a new process with a new dataset. `--earlier` adds the same work in an earlier
build, without `cache_gb`, and the table then gives the CPU time as a share of that.
"""

from __future__ import annotations

import contextlib
import itertools
import tempfile
import time
from typing import Any, NamedTuple

import pyshard
from bench.contenders import earlier
from bench.contenders.with_pyshard import steps_for
from bench.data.task import COLUMNS, MEAN, STD, Workload
from bench.harness.isolation import Server
from bench.harness.options import chosen_workloads, common_parser, output_folder
from bench.harness.summary import alternated, median_ratio, medians, new_report, publish, table
from bench.harness.usage import cpu_seconds
from pyshard import transforms as T

THREADS = 2
CACHE_GB = 4
EPOCHS = "first", "second", "third"


class Row(NamedTuple):
    workload: str
    transform: str
    cache_gb: float | None = None


ROWS = {
    "imagenet, training crop": Row("imagenet", "train-float32"),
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

    def open_loader(**options: Any) -> pyshard.Loader:
        image = pyshard.Image(workload.image_field, transform=steps, **options)
        fields: tuple[Any, ...] = image, *workload.fields[1:]
        dataset = pyshard.ShardDataset(list(workload.shards), fields, cache_dir=tempfile.mkdtemp())
        shuffle = not transform.startswith("eval")
        return pyshard.Loader(
            dataset, batch_size, shuffle=shuffle, num_threads=THREADS, pin_memory=False
        )

    loader, figures = open_loader(**options), {}
    for number, epoch in enumerate(EPOCHS):
        loader.set_epoch(number)
        start, cpu_start = time.perf_counter(), cpu_seconds()
        count = sum(len(batch[0]) for batch in loader)
        figures[epoch] = 1e6 * (cpu_seconds() - cpu_start) / count
        figures[f"{epoch}_images_per_s"] = count / (time.perf_counter() - start)
    return figures


def main() -> None:
    workloads = list(dict.fromkeys(row.workload for row in ROWS.values()))
    parser = common_parser(__doc__, shards=False, workloads=workloads)
    earlier.add_option(parser)
    args = parser.parse_args()

    chosen = {workload.name: workload for workload in chosen_workloads(args, workers=THREADS)}
    rows = {name: row for name, row in ROWS.items() if row.workload in chosen}
    folders = {"now": None} | ({"earlier": args.earlier} if args.earlier else {})
    rounds: dict[str, dict[str, list[Any]]] = {name: {b: [] for b in folders} for name in rows}
    with contextlib.ExitStack() as stack:
        servers = {
            build: stack.enter_context(Server(__name__, timeout_s=args.timeout, packages=folder))
            for build, folder in folders.items()
        }
        if args.earlier:
            earlier.verify(servers["earlier"], args.earlier)
        for number, (name, row) in itertools.product(range(args.rounds), rows.items()):
            for build in alternated(list(folders), number):
                cache_gb = row.cache_gb if build == "now" else None
                arguments = chosen[row.workload], row.transform, cache_gb
                rounds[name][build].append(servers[build].call(f"{__name__}:measure", *arguments))

    def cell(by_build: dict[str, list[Any]], epoch: str) -> str:
        text = f"{medians(by_build['now'])[epoch]:,.0f}"
        if not args.earlier:
            return text
        now, before = ([figures[epoch] for figures in each] for each in by_build.values())
        return f"{text} ({median_ratio(now, before):.2f})"

    lines = [[name, cell(each, "first"), cell(each, "third")] for name, each in rounds.items()]
    title = "CPU microseconds an image" + " (and as a share of the earlier build's)" * bool(
        args.earlier
    )
    report = {**new_report(list(chosen.values()), rounds=args.rounds), "rounds": rounds}
    header = ["Workload", "First epoch", "Third epoch"]
    publish(output_folder(args), "epochs", report, [table(title, header, lines)])
