"""Measures people's own transforms in pyshard, beside webdataset with the very same object."""

from __future__ import annotations

import argparse
from typing import Any

from bench.data.task import COLUMNS, Task
from bench.harness.isolation import Server
from bench.harness.options import chosen_workloads, common_parser, output_folder, positive
from bench.harness.summary import (
    alternated,
    median_ratio,
    medians,
    new_report,
    publish,
    table,
    workload_title,
)

# Each transform's title, and the workload that it is usually met on.
CASES = {
    "open_clip": ("open_clip, training", "laion"),
    "timm": ("timm, training", "imagenet"),
    "trivial-augment": ("torchvision with TrivialAugmentWide", "imagenet"),
    "dino": ("DINO, 2 + 8 views", "imagenet"),
}
LOADERS = ("pyshard", "webdataset")


def compare(server: Server, transform: str, task: Task, args: argparse.Namespace) -> dict[str, Any]:
    rounds: dict[str, list[dict[str, float]]] = {loader: [] for loader in LOADERS}
    for number in range(args.rounds):
        for loader in alternated(LOADERS, number):
            figures = server.call(
                "bench.suites.augment.probes:measure", loader, transform, task, args.seconds
            )
            rounds[loader].append(figures)
    ratio = median_ratio(*([r["images_per_s"] for r in rounds[loader]] for loader in LOADERS))
    return {
        "transform": transform,
        "workload": task.workload.name,
        **{loader: medians(rounds[loader]) for loader in LOADERS},
        "ratio": ratio,
        "rounds": rounds,
    }


def main() -> None:
    parser = common_parser(__doc__)
    parser.add_argument("--threads", type=positive, default=2, help="or worker processes")
    parser.add_argument("--transforms", nargs="+", choices=CASES, default=list(CASES), help="which")
    args = parser.parse_args()

    with Server("bench.suites.augment.probes", timeout_s=args.timeout) as server:
        workloads = chosen_workloads(args, workers=args.threads)
        report = new_report(
            workloads, threads=args.threads, rounds=args.rounds, seconds=args.seconds
        )
        report["versions"] = {"all": server.call("bench.suites.augment.probes:versions")}
        report["results"] = [
            compare(server, name, Task(workload, COLUMNS["train-float32"], args.threads), args)
            for name in args.transforms
            for workload in workloads
            if args.shards or workload.name == CASES[name][1]
        ]
    rows = (
        [
            CASES[result["transform"]][0],
            workload_title(report, result["workload"]),
            *(
                "{images_per_s:,.0f} ({cpu_us_per_image:,.0f})".format(**result[loader])
                for loader in LOADERS
            ),
            f"{result['ratio']:.1f}x",
        ]
        for result in report["results"]
    )
    title = "Images a second (and CPU microseconds an image)"
    section = table(title, ["Transform", "Workload", *LOADERS, "Ratio"], rows)
    publish(output_folder(args), "augment", report, [section])
