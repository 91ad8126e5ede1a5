"""Measures Loader itself: scaling with threads, decoding while the GIL is held, and memory."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bench.contenders import PYSHARD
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

PROBES = "bench.suites.engine.probes"
MEMORY_ALLOWANCE_MB = 100  # beyond prefetch_batches + 2 batches


def thread_counts(most: int) -> list[int]:
    return [*(1 << power for power in range((most - 1).bit_length())), most]


def scaling(server: Server, task: Task, args: argparse.Namespace) -> list[dict[str, Any]]:
    """For each batch size and number of threads. A ratio is against one thread."""
    rounds: dict[tuple[int, int], list[dict[str, float]]] = {
        (size, threads): [] for size in args.batch_sizes for threads in thread_counts(task.threads)
    }
    for number in range(args.rounds):
        for size, threads in alternated(list(rounds), number):
            sized = replace(task, workload=replace(task.workload, batch_size=size), threads=threads)
            rounds[size, threads].append(server.call(f"{PROBES}:rate", sized, seconds=args.seconds))

    def speeds(size: int, threads: int) -> list[float]:
        return [figures["images_per_s"] for figures in rounds[size, threads]]

    return [
        {
            "batch_size": size,
            "threads": threads,
            "ratio": median_ratio(speeds(size, threads), speeds(size, 1)),
            "rounds": found,
            **medians(found),
        }
        for (size, threads), found in rounds.items()
    ]


def gil(server: Server, task: Task, args: argparse.Namespace) -> dict[str, float]:
    return medians(
        [
            server.call(
                f"{PROBES}:hold_the_gil",
                task,
                prefetch_batches=args.prefetch_batches,
            )
            for _ in range(args.rounds)
        ]
    )


def memory(server: Server, task: Task, args: argparse.Namespace) -> dict[str, Any]:
    found: dict[str, Any] = server.call(
        f"{PROBES}:memory_by_epoch",
        task,
        prefetch_batches=args.prefetch_batches,
        epochs=args.epochs,
    )
    peaks = found["peaks_mb"]
    return found | {
        "limit_mb": (args.prefetch_batches + 2) * found["batch_mb"] + MEMORY_ALLOWANCE_MB,
        "growth_mb": peaks[-1] - peaks[0],
    }


def sections(report: Report) -> Iterator[str]:
    def part(name: str) -> list[tuple[str, Any]]:
        return [(workload_title(report, w), found[name]) for w, found in report["results"].items()]

    prefetch = report["settings"]["prefetch_batches"]
    yield table(
        "Scaling, train float32. Times are microseconds an image",
        ["Workload", "Batch", "Threads", "Images a second", "Ratio", "CPU", "Serial", "Its share"],
        (
            [
                title,
                str(s["batch_size"]),
                str(s["threads"]),
                f"{s['images_per_s']:,.0f}",
                f"{s['ratio']:.2f}x",
                f"{s['cpu_us_per_image']:,.0f}",
                f"{s['serial_us_per_image']:.1f}",
                f"{s['serial_us_per_image'] / s['cpu_us_per_image']:.1%}",
            ]
            for title, sweep in part("scaling")
            for s in sweep
        ),
    )
    gil_columns = {
        "held_ms": "GIL held for",
        "cpu_while_held_ms": "CPU time meanwhile",
        "wait_after_ms": f"Wait for the next {prefetch} batches",
        "usual_wait_ms": "The same without the hold",
    }
    yield table(
        "Decoding while Python holds the GIL, milliseconds",
        ["Workload", *gil_columns.values()],
        ([title, *(f"{g[name]:,.1f}" for name in gil_columns)] for title, g in part("gil")),
    )
    yield table(
        "Memory beyond the imports and the index, MB",
        [
            "Workload",
            "Peak of each epoch",
            "First to last",
            f"Limit: {prefetch + 2} batches + {MEMORY_ALLOWANCE_MB}",
        ],
        (
            [
                title,
                ", ".join(f"{peak:.0f}" for peak in m["peaks_mb"]),
                f"{m['growth_mb']:+.1f}",
                f"{m['limit_mb']:.0f}",
            ]
            for title, m in part("memory")
        ),
    )


def main() -> None:
    parser = common_parser(__doc__)
    parser.set_defaults(rounds=3)
    cpus = len(os.sched_getaffinity(0))
    parser.add_argument("--threads", type=positive, default=cpus, help="where the sweep ends")
    parser.add_argument(
        "--batch-sizes", type=positive, nargs="+", default=[8, 64, 256], help="of the sweep"
    )
    parser.add_argument("--prefetch-batches", type=positive, default=2, help="Loader's option")
    parser.add_argument("--epochs", type=positive, default=5, help="over which memory is watched")
    args = parser.parse_args()

    with Server(PYSHARD.module, timeout_s=args.timeout) as server:
        workloads = chosen_workloads(args, workers=1)
        report = new_report(
            workloads,
            threads=args.threads,
            rounds=args.rounds,
            seconds=args.seconds,
            prefetch_batches=args.prefetch_batches,
        )
        report["versions"] = {PYSHARD.name: server.call(PYSHARD.function(PYSHARD.versions))}
        report["results"] = {}
        for workload in workloads:
            task = Task(workload, COLUMNS["train-float32"], args.threads)
            report["results"][workload.name] = {
                part.__name__: part(server, task, args) for part in (scaling, gil, memory)
            }
    publish(output_folder(args), "engine", report, sections(report))
