"""Measures an epoch from a cold disk and over slow HTTP, beside one from the page cache."""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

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
)

PROBES = "bench.suites.storage.probes"
BASELINE = "page cache, shuffle=True"
CASES: dict[str, dict[str, Any]] = {
    BASELINE: {"where": "warm", "blocks": False},
    "page cache, Blocks": {"where": "warm", "blocks": True},
    "HTTP, Blocks": {"where": "http", "blocks": True},
    "cold disk, Blocks": {"where": "cold", "blocks": True},
    "cold disk, shuffle=True": {"where": "cold", "blocks": False},
    "the same without reading ahead": {"where": "cold", "blocks": False, "reads_ahead": False},
}
PEER = "HTTP, webdataset"
DOWNLOADS = {
    "epoch_share": "An epoch, as a share of the tars' bytes",
    "mean_request_mb": "The mean request, in MB",
    "resume_windows_a_lane": "After a resume, beyond what is left, in windows a lane",
    "cached_epoch_share": "A second epoch with a disk cache, as a share of the tars' bytes",
}


def compare(server: Server, task: Task, args: argparse.Namespace) -> dict[str, Any]:
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in [*CASES, PEER]}
    schedule = [name for number in range(args.rounds) for name in alternated([*rounds], number)]
    delay_s = args.delay_ms / 1e3
    for name in tqdm(schedule, task.workload.name, unit="measurement", disable=None):
        if name == PEER:
            figures = server.call(f"{PROBES}:webdataset", task, delay_s, seconds=args.seconds)
        else:
            figures = server.call(f"{PROBES}:epoch", task, delay_s, **CASES[name])
        rounds[name].append(figures)
    rates = {name: [figures["without_server"] for figures in rounds[name]] for name in rounds}
    return {
        "rates": {
            name: {**medians(rounds[name]), "ratio": median_ratio(rates[name], rates[BASELINE])}
            for name in rounds
        },
        "rounds": rounds,
        "downloads": server.call(f"{PROBES}:downloads", task, delay_s),
    }


def sections(report: Report) -> Iterator[str]:
    delay = report["settings"]["delay_ms"]
    for workload, result in report["results"].items():
        yield table(
            f"{workload}: an epoch of {report['workloads'][workload]['samples']:,} samples, train "
            f"float32, with {delay:g} ms added to each request",
            [
                "From",
                "Images a second",
                "Without the server's CPU time",
                "Against the first",
                "CPU microseconds an image",
            ],
            (
                [
                    name,
                    f"{figures['images_per_s']:,.0f}",
                    f"{figures['without_server']:,.0f}",
                    f"{figures['ratio']:.0%}",
                    f"{figures['cpu_us_per_image']:,.0f}",
                ]
                for name, figures in result["rates"].items()
            ),
        )
        rows = ([label, f"{result['downloads'][name]:.2f}"] for name, label in DOWNLOADS.items())
        yield table(f"{workload}: what 4 ranks download with Blocks", ["", "Amount"], rows)


def main() -> None:
    parser = common_parser(__doc__, shards=False)
    parser.set_defaults(workloads=["laion"], samples=32768, seconds=2.0)
    parser.add_argument("--threads", type=positive, default=2, help="or worker processes")
    parser.add_argument("--delay-ms", type=float, default=30, help="added to each request")
    args = parser.parse_args()

    with Server(PROBES, timeout_s=args.timeout) as server:
        workloads = chosen_workloads(args, workers=args.threads)
        settings = {"threads": args.threads, "rounds": args.rounds, "delay_ms": args.delay_ms}
        report = new_report(workloads, **settings, page_cache="page cache as stated")
        report["results"] = {}
        for workload in workloads:
            folder = Path(workload.shards[0]).parent
            index = ["index", *workload.shards, "--out", f"{folder}/index", "--quiet"]
            index += ["--cache-dir", f"{args.work_dir.resolve()}/cache"]
            subprocess.run([sys.executable, "-m", "pyshard", *index], cwd=folder, check=True)
            task = Task(workload, COLUMNS["train-float32"], args.threads)
            report["results"][workload.name] = compare(server, task, args)
    publish(output_folder(args), "storage", report, sections(report))
