"""Measures cost and coverage on real ranks, with one thread each, beside a common recipe."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from bench.contenders import PYSHARD, WEBDATASET
from bench.data.task import COLUMNS, Task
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
    workload_title,
)

PROBES = "bench.suites.ranks.probes"
LABELS = {"loader": "pyshard Loader", "recipe": "webdataset, every W-th sample"}


def compare(
    server: Server, task: Task, samples: int, args: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    cases = list(itertools.product(args.contenders, sorted({1, args.ranks})))
    rounds: dict[tuple[str, int], list[dict[str, float]]] = {case: [] for case in cases}
    schedule = [case for number in range(args.rounds) for case in alternated(cases, number)]
    for name, ranks in tqdm(schedule, task.workload.name, unit="measurement", disable=None):
        figures = server.call(
            f"{PROBES}:measure",
            name,
            task,
            ranks=ranks,
            samples=samples,
            seconds=args.seconds,
        )
        rounds[name, ranks].append(figures)

    cpu = {case: [figures["cpu_us_per_image"] for figures in rounds[case]] for case in cases}
    for name, ranks in cases:
        yield {
            "contender": name,
            "ranks": ranks,
            "median": medians(rounds[name, ranks]),
            "cpu_against_one_rank": median_ratio(cpu[name, ranks], cpu[name, 1]),
            "rounds": rounds[name, ranks],
        }


def sections(report: Report) -> Iterator[str]:
    for workload, results in report["results"].items():
        samples = report["workloads"][workload]["samples"]
        yield table(
            f"{workload_title(report, workload)}: an epoch of {samples:,} samples, train float32",
            [
                "Loader",
                "Ranks",
                "Steps a rank",
                "Delivered",
                "Repeated",
                "Lost",
                "CPU microseconds a delivered image",
                "Against 1 rank",
            ],
            map(_row, results),
        )


def _row(result: dict[str, Any]) -> list[object]:
    median = result["median"]
    steps = sorted({median["fewest_steps"], median["most_steps"]})
    return [
        LABELS[result["contender"]],
        result["ranks"],
        " to ".join(f"{count:.0f}" for count in steps),
        *(f"{median[name]:,.0f}" for name in ("delivered", "repeated", "lost", "cpu_us_per_image")),
        f"{result['cpu_against_one_rank']:.2f}x",
    ]


def main() -> None:
    # No --shards: samples are counted by key, and other shards' keys need not be distinct.
    parser = common_parser(__doc__, shards=False)
    parser.set_defaults(workloads=["laion"], seconds=3.0)
    add = parser.add_argument
    add("--ranks", type=positive, default=2, help="compared with one rank")
    add("--contenders", nargs="+", choices=list(LABELS), default=list(LABELS), help="which to run")
    args = parser.parse_args()

    with Server(PROBES, timeout_s=args.timeout) as server:
        workloads = chosen_workloads(args, workers=args.ranks)
        report = new_report(workloads, ranks=args.ranks, rounds=args.rounds, seconds=args.seconds)
        report["versions"] = {
            library.name: server.call(library.function(library.versions))
            for library in (PYSHARD, WEBDATASET)
        }
        report["results"] = {}
        for workload in workloads:
            task = Task(workload, COLUMNS["train-float32"], threads=1)
            samples = report["workloads"][workload.name]["samples"]
            report["results"][workload.name] = list(compare(server, task, samples, args))
    publish(output_folder(args), "ranks", report, sections(report))
