"""Compares pyshard with other loaders of WebDataset shards: a table, JSON and a chart."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tqdm import tqdm

import chart
import pillow_simd
import tables
from contenders import CONTENDERS, PILLOW_SIMD, PYSHARD, Library
from isolation import MeasurementError, Server
from options import chosen_workloads, common_parser, output_folder, positive
from summary import alternated, median_ratio, medians, new_report, publish, usable_cpus
from task import COLUMNS, Task, Workload

BASELINES = ("webdataset", "dali")


@dataclass
class Cell:
    """One contender on one workload and column."""

    contender: str
    workload: Workload
    column: str
    rounds: list[dict[str, float]] = field(default_factory=list)
    failed: bool = False

    @property
    def speeds(self) -> list[float]:
        return [figures["images_per_s"] for figures in self.rounds]


def parse_arguments() -> argparse.Namespace:
    parser = common_parser(__doc__)
    add = parser.add_argument
    add("--contenders", nargs="+", choices=list(CONTENDERS), help="else all that are installed")
    add("--columns", nargs="+", choices=list(COLUMNS), default=list(COLUMNS), help="which to run")
    add("--threads", type=positive, default=min(usable_cpus(), 8), help="threads or workers")
    add("--install-pillow-simd", action="store_true", help="build it in the work folder, once")
    add("--index-members", type=int, default=30_000, help="least to index; 0 skips indexing")
    return parser.parse_args()


def why_missing(library: Library, args: argparse.Namespace) -> str | None:
    with contextlib.suppress(ModuleNotFoundError):  # its parent package is missing
        if importlib.util.find_spec(library.needs):
            if library == PILLOW_SIMD and not pillow_simd.packages_folder(args.work_dir).exists():
                return "pass --install-pillow-simd to build it"
            return None
    return f"{library.needs} is not installed"


def choose_contenders(args: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """The contenders to run, and why the others are left out. Only a peer is left out unasked."""
    chosen, skipped = [], {}
    for name in dict.fromkeys(args.contenders or CONTENDERS):
        library = CONTENDERS[name].library
        reason = why_missing(library, args)
        if reason is None:
            chosen.append(name)
        elif args.contenders or library == PYSHARD:
            sys.exit(f"Cannot run {name}: {reason}")
        else:
            skipped[name] = reason
    return chosen, skipped


def run_rounds(
    groups: Sequence[Sequence[Cell]], servers: dict[Library, Server], args: argparse.Namespace
) -> None:
    """A group's cells are compared with each other, so each round runs them back to back."""
    schedule = [
        (number, cell)
        for number, group in itertools.product(range(args.rounds), groups)
        for cell in alternated(group, number)
    ]
    for number, cell in tqdm(schedule, unit="measurement", disable=None):
        if cell.failed:
            continue
        contender = CONTENDERS[cell.contender]
        try:
            figures = servers[contender.library].call(
                "measure:measure",
                contender.library.function(contender.function),
                Task(cell.workload, COLUMNS[cell.column], args.threads),
                seconds=args.seconds,
                memory=number == 0,
            )
        except MeasurementError as error:
            where = f"{cell.contender} failed on {cell.workload.name} {cell.column}"
            tqdm.write(f"{where}: {error}", file=sys.stderr)
            cell.failed = True
            cell.rounds.clear()
        else:
            cell.rounds.append(figures)


def result_of(cell: Cell, group: Sequence[Cell]) -> dict[str, Any]:
    return {
        "contender": cell.contender,
        "workload": cell.workload.name,
        "column": cell.column,
        "failed": cell.failed,
        "median": medians(cell.rounds),
        "against": {
            peer.contender: median_ratio(cell.speeds, peer.speeds)
            for peer in group
            if peer.contender in BASELINES and not (peer.failed or cell.failed)
        },
        "rounds": cell.rounds,
    }


def time_indexing(server: Server, workload: Workload, args: argparse.Namespace) -> dict[str, Any]:
    timing: dict[str, Any] = server.call(
        "indexing:measure", workload, least_members=args.index_members, rounds=args.rounds
    )
    return timing | {"against_tarfile": median_ratio(timing["tarfile_s"], timing["pyshard_s"])}


def main() -> int:
    args = parse_arguments()
    if args.install_pillow_simd:
        pillow_simd.install(args.work_dir)
    names, skipped = choose_contenders(args)
    out = output_folder(args)

    with contextlib.ExitStack() as stack:
        servers = {}
        for library in dict.fromkeys(CONTENDERS[name].library for name in names):
            packages = (
                pillow_simd.packages_folder(args.work_dir) if library == PILLOW_SIMD else None
            )
            server = Server(library.module, timeout_s=args.timeout, packages=packages)
            servers[library] = stack.enter_context(server)

        workloads = chosen_workloads(args, workers=args.threads)
        if len(workloads[0].shards) < args.threads:
            sys.exit("webdataset needs a shard for each worker: give more, or lower --threads")
        report = new_report(
            workloads,
            threads=args.threads,
            rounds=args.rounds,
            seconds=args.seconds,
            columns=args.columns,
        )
        # Also waits for every import, so that none competes with a measurement.
        report["versions"] = {
            library.name: server.call(library.function(library.versions))
            for library, server in servers.items()
        }
        report["indexing"] = [
            time_indexing(servers[PYSHARD], workload, args)
            for workload in workloads
            if PYSHARD in servers and args.index_members > 0
        ]
        groups = [
            [
                Cell(n, workload, column)
                for n in names
                if COLUMNS[column].dtype in CONTENDERS[n].dtypes
            ]
            for workload, column in itertools.product(workloads, args.columns)
        ]
        run_rounds(groups, servers, args)

    report["contenders"] = {name: CONTENDERS[name].label.format(n=args.threads) for name in names}
    report["skipped"] = skipped
    report["results"] = [result_of(cell, group) for group in groups for cell in group]
    publish(out, "run", report, tables.sections(report))
    chart.draw(report, out / "run.png")
    return 1 if any(result["failed"] for result in report["results"]) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except MeasurementError as error:
        sys.exit(f"Cannot measure: {error}")
