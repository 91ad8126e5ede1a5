"""Measures Loader itself: scaling with threads, decoding while the GIL is held, and memory."""

from __future__ import annotations

import argparse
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


def scaling(server: Server, task: Task, args: argparse.Namespace) -> dict[str, Any]:
    one: list[dict[str, float]] = []
    many: list[dict[str, float]] = []
    for number in range(args.rounds):
        for threads, rounds in alternated([(1, one), (task.threads, many)], number):
            figures = server.call(
                "bench.harness.measure:measure",
                PYSHARD.function("loader"),
                replace(task, threads=threads),
                seconds=args.seconds,
                memory=False,
            )
            rounds.append(figures)
    ratio = median_ratio((r["images_per_s"] for r in many), (r["images_per_s"] for r in one))
    return {"one": medians(one), "many": medians(many), "ratio": ratio, "rounds": [one, many]}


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

    threads, prefetch = report["settings"]["threads"], report["settings"]["prefetch_batches"]
    yield table(
        "Scaling: images a second, train float32",
        ["Workload", "1 thread", f"{threads} threads", "Ratio"],
        (
            [
                title,
                *(f"{s[n]['images_per_s']:,.0f}" for n in ("one", "many")),
                f"{s['ratio']:.2f}x",
            ]
            for title, s in part("scaling")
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
    parser.set_defaults(rounds=5)
    parser.add_argument("--threads", type=positive, default=2, help="compared with one thread")
    parser.add_argument("--prefetch-batches", type=positive, default=2, help="Loader's option")
    parser.add_argument("--epochs", type=positive, default=5, help="over which memory is watched")
    args = parser.parse_args()

    with Server(PYSHARD.module, timeout_s=args.timeout) as server:
        workloads = chosen_workloads(args, workers=args.threads)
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
