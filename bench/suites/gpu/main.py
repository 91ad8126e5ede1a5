"""Runs the tests that need a GPU, and measures delivery to it and a ResNet-50's wait."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib import util
from typing import Any

from bench.data.task import COLUMNS, Task, Workload
from bench.harness.imports import ROOT
from bench.harness.isolation import MeasurementError, Server
from bench.harness.options import chosen_workloads, common_parser, output_folder, positive
from bench.harness.summary import (
    Report,
    alternated,
    medians,
    new_report,
    not_run,
    publish,
    table,
    usable_cpus,
)

PROBES = "bench.suites.gpu.probes"
TESTS_SECONDS = 180
TINY = {"samples": 8, "rounds": 1, "seconds": 0, "batch_size": 2, "threads": 1}
# Each table's title, its first column, and the heading and format of each figure.
TABLES = {
    "training": (
        "Training a ResNet-50",
        "Loader",
        {
            "images_per_s": ("Images a second", ",.0f"),
            "unfed_images_per_s": ("On a resident batch", ",.0f"),
            "waiting": ("Share of a step spent waiting", ".1%"),
        },
    ),
    "delivery": (
        "Batches on the device, with no model",
        "Images and threads",
        {
            "images_per_s": ("Images a second", ",.0f"),
            "cpu_us_per_image": ("CPU microseconds an image", ",.0f"),
        },
    ),
    "copies": (
        "Copying a batch",
        "From",
        {
            "gb_per_s": ("GB a second", ".1f"),
            "copy_ms": ("Milliseconds", ".2f"),
            "blocked_ms": ("For which the host is held up", ".2f"),
        },
    ),
}
Cases = dict[tuple[str, str], tuple[tuple[Any, ...], dict[str, Any]]]


def run_tests(device: str) -> dict[str, Any]:
    """Only their files are collected, since the others import much."""
    files = [path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-m", "gpu", *sorted(map(str, files))]
    try:
        ran = subprocess.run(command, capture_output=True, text=True, timeout=TESTS_SECONDS)
    except subprocess.TimeoutExpired:
        return {"passed": False, "summary": f"no result within {TESTS_SECONDS} s"}
    output = (ran.stderr + ran.stdout).strip()
    summary = output.rpartition("\n")[2]
    passed = ran.returncode == 0 and (device == "cpu" or "passed" in summary)
    if not passed:
        print(output, file=sys.stderr)
    return {"passed": passed, "summary": summary}


def cases(workload: Workload, args: argparse.Namespace) -> Cases:
    """By table and row, the arguments of the table's probe."""

    def task(dtype: str, threads: int = args.threads) -> Task:
        return Task(workload, COLUMNS[f"train-{dtype}"], threads)

    found: Cases = {}
    for name in ("pyshard", "webdataset", *["DALI"] * has_dali()):
        found["training", name] = (name, task("uint8"), args.device, 3 * args.seconds), {}
    counts = sorted({*(2**n for n in range(args.threads.bit_length())), args.threads})
    for dtype, count in [*(("float32", n) for n in counts), ("uint8", args.threads)]:
        found["delivery", f"{dtype}, {count}"] = (task(dtype, count), args.device, args.seconds), {}
    arguments = task("float32"), args.device, args.seconds
    found["delivery", f"float32 from the host, {args.threads}"] = arguments, {"on_host": True}
    for name in ("pageable", *["pinned"] * (args.device != "cpu")):
        arguments = task("float32"), args.device, args.seconds / 3
        found["copies", f"{name} memory"] = arguments, {"pinned": name == "pinned"}
    return found


def has_dali() -> bool:
    return bool(util.find_spec("nvidia") and util.find_spec("nvidia.dali"))


def measure(server: Server, todo: Cases, rounds: int, deadline: float, report: Report) -> None:
    """A row that fails is not tried again. Past the deadline, the rounds so far must do."""
    figures = collections.defaultdict(list)
    for number in range(rounds):
        for kind, row in alternated(list(todo), number):
            if row in report["failed"] or time.monotonic() > deadline:
                continue
            arguments, options = todo[kind, row]
            try:
                figures[kind, row].append(server.call(f"{PROBES}:{kind}", *arguments, **options))
            except MeasurementError as error:
                print(f"{row} failed: {error}", file=sys.stderr)
                report["failed"].append(row)
    for kind, row in todo:
        if taken := figures[kind, row]:
            report.setdefault(kind, {})[row] = {**medians(taken), "rounds": len(taken)}
        else:
            report["skipped"][row] = "it failed" if row in report["failed"] else "out of time"


def sections(report: Report) -> Iterator[str]:
    yield f"On {report['versions']['device']}. The `gpu` tests: {report['tests']['summary']}."
    for kind, (title, first, columns) in TABLES.items():
        rows = (
            [row, *(format(f[name], spec) for name, (_, spec) in columns.items()), f["rounds"]]
            for row, f in report.get(kind, {}).items()
        )
        yield table(title, [first, *(heading for heading, _ in columns.values()), "Rounds"], rows)
    if report["skipped"]:
        yield not_run(report["skipped"])


def main() -> int:
    parser = common_parser(__doc__, shards=False, workloads=["imagenet"])
    add = parser.add_argument
    add("--device", default="cuda", help="a GPU; or cpu, for a tiny run that tries the command")
    add("--batch-size", type=positive, default=256, help="fewer for a GPU with under 16 GB")
    add("--threads", type=positive, default=usable_cpus(), help="or workers")
    add("--minutes", type=float, default=6.5, help="after which no measurement is started")
    parser.set_defaults(timeout=60)
    if parser.parse_args().device == "cpu":
        parser.set_defaults(**TINY)
    args = parser.parse_args()

    deadline = time.monotonic() + 60 * args.minutes
    with Server(PROBES, timeout_s=args.timeout) as server:
        versions = server.call(f"{PROBES}:describe", args.device)
        (workload,) = chosen_workloads(args, workers=args.threads)
        workload = dataclasses.replace(workload, batch_size=args.batch_size)
        settings = {name: getattr(args, name) for name in ("threads", "rounds", "batch_size")}
        report = new_report([workload], **settings)
        report.update(versions=versions, tests=run_tests(args.device), failed=[])
        report["skipped"] = {} if has_dali() else {"DALI": "it is not installed"}
        measure(server, cases(workload, args), args.rounds, deadline, report)
    publish(output_folder(args), "gpu", report, sections(report))
    return int(bool(report["failed"]) or not report["tests"]["passed"])
