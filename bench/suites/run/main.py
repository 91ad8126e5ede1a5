"""Compares pyshard with other loaders of WebDataset shards: a table, JSON and a chart."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bench.contenders import (
    CONTENDERS,
    EARLIER,
    PILLOW_SIMD,
    PYSHARD,
    Library,
    earlier,
    pillow_simd,
)
from bench.data.task import COLUMNS, Task, Workload
from bench.data.workloads import TARGET_FIELDS
from bench.harness import chart, tables
from bench.harness.imports import is_installed
from bench.harness.isolation import MeasurementError, Server
from bench.harness.options import chosen_workloads, common_parser, output_folder, positive
from bench.harness.summary import (
    against_earlier,
    alternated,
    median_ratio,
    medians,
    new_report,
    publish,
    usable_cpus,
)


@dataclass
class Cell:
    """One contender on one workload and column."""

    contender: str
    workload: Workload
    column: str
    prepared: Path | None = None
    rounds: list[dict[str, float]] = field(default_factory=list)
    failed: bool = False

    @property
    def speeds(self) -> list[float]:
        return [figures["images_per_s"] for figures in self.rounds]


def parse_arguments() -> argparse.Namespace:
    parser = common_parser(__doc__, workloads=list(TARGET_FIELDS))
    parser.set_defaults(seconds=1.0, workloads=[w for w in TARGET_FIELDS if w != "megapixels"])
    add = parser.add_argument
    add(
        "--contenders",
        nargs="+",
        choices=list(CONTENDERS),
        help="each on every column that it can do; else all that are installed, some on fewer",
    )
    add("--columns", nargs="+", choices=list(COLUMNS), default=list(COLUMNS), help="which to run")
    add("--threads", type=positive, default=min(usable_cpus(), 8), help="threads or workers")
    add("--install-pillow-simd", action="store_true", help="build it in the work folder, once")
    add("--index-members", type=int, default=30_000, help="least to index; 0 skips indexing")
    earlier.add_option(parser)
    return parser.parse_args()


def why_missing(library: Library, args: argparse.Namespace) -> str | None:
    for module in library.needs:
        if not is_installed(module):
            return f"{module} is not installed"
    if library == PILLOW_SIMD and not pillow_simd.packages_folder(args.work_dir).exists():
        return "pass --install-pillow-simd to build it"
    if library == EARLIER and not args.earlier:
        return "pass --earlier DIR"
    return None


def wanted_contenders(args: argparse.Namespace) -> list[str]:
    """With --earlier, a contender brings its earlier self, unless --contenders names such a one."""
    names = args.contenders or [n for n, each in CONTENDERS.items() if each.library != EARLIER]
    if not args.earlier or any(CONTENDERS[name].library == EARLIER for name in names):
        return names
    paired = [each for name in names for each in (name, CONTENDERS[name].earlier) if each]
    if paired == names:
        sys.exit("--earlier needs loader, seek, earlier or earlier-seek among --contenders")
    return paired


def choose_contenders(args: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """The contenders to run, and why the others are left out. Only a peer is left out unasked."""
    chosen, skipped = [], {}
    for name in dict.fromkeys(wanted_contenders(args)):
        library = CONTENDERS[name].library
        reason = why_missing(library, args)
        if reason is None:
            chosen.append(name)
        elif args.contenders or not CONTENDERS[name].is_peer:
            sys.exit(f"Cannot run {name}: {reason}")
        else:
            skipped[name] = reason
    return chosen, skipped


def plan(
    names: Sequence[str], workloads: Sequence[Workload], args: argparse.Namespace
) -> list[list[Cell]]:
    """A group of cells for each workload and column."""
    groups = [
        [
            Cell(name, workload, column)
            for name in names
            if COLUMNS[column].dtype in CONTENDERS[name].dtypes
            and (workload.image_field in ("jpg", "jpeg") or not CONTENDERS[name].needs_jpeg)
            and (args.contenders or CONTENDERS[name].is_usual(workload.name, column))
        ]
        for workload, column in itertools.product(workloads, dict.fromkeys(args.columns))
        if column in (workload.columns or COLUMNS)
    ]
    return [group for group in groups if group]


def start_server(library: Library, args: argparse.Namespace) -> Server:
    folders = {PILLOW_SIMD: pillow_simd.packages_folder(args.work_dir), EARLIER: args.earlier}
    return Server(
        library.preload or library.module,
        timeout_s=args.timeout,
        packages=folders.get(library),
        environment=library.environment,
    )


def prepare(
    cells: Sequence[Cell], servers: dict[Library, Server], scratch: Path, threads: int
) -> dict[str, Any]:
    """Stores what the cells need beforehand. Returns each workload's cost of seek tables."""
    sharers: dict[tuple[Library, str, Workload], list[Cell]] = {}
    for cell in cells:
        contender = CONTENDERS[cell.contender]
        if contender.prepare:
            key = (contender.library, contender.prepare, cell.workload)
            sharers.setdefault(key, []).append(cell)

    costs = {}
    for (library, function, workload), sharing in sharers.items():
        folder = Path(tempfile.mkdtemp(dir=scratch))
        for cell in sharing:
            cell.prepared = folder
        try:
            cost = servers[library].call(library.function(function), workload, folder, threads)
        except MeasurementError as error:
            print(f"{function} failed on {workload.name}: {error}", file=sys.stderr)
            for cell in sharing:
                cell.failed = True
        else:
            if (library, function) == (PYSHARD, "seek_tables"):
                costs[workload.name] = cost
        # Written out now, so that the kernel does not do it during a measurement.
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
    return costs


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
                "bench.harness.measure:measure",
                contender.library.function(contender.function),
                Task(cell.workload, COLUMNS[cell.column], args.threads, cell.prepared),
                seconds=args.seconds,
                memory=number == 0,
                check_pixels=contender.centre_crops,
            )
        except MeasurementError as error:
            where = f"{cell.contender} failed on {cell.workload.name} {cell.column}"
            tqdm.write(f"{where}: {error}", file=sys.stderr)
            cell.failed = True
            cell.rounds.clear()
        else:
            cell.rounds.append(figures)


def result_of(cell: Cell, group: Sequence[Cell]) -> dict[str, Any]:
    peers = [c for c in group if CONTENDERS[c.contender].is_peer and not (c.failed or cell.failed)]
    peers.sort(key=lambda peer: statistics.median(peer.speeds))
    best_set_ups = {CONTENDERS[peer.contender].product: peer for peer in peers}
    fastest = peers[-1] if peers else None
    its_earlier = CONTENDERS[cell.contender].earlier
    before = next((c.rounds for c in group if c.contender == its_earlier), None)
    return {
        "contender": cell.contender,
        "workload": cell.workload.name,
        "column": cell.column,
        "failed": cell.failed,
        "median": medians(cell.rounds),
        "against": {
            product: median_ratio(cell.speeds, best.speeds)
            for product, best in best_set_ups.items()
        },
        "fastest_peer": fastest.contender if fastest else None,
        "against_fastest_peer": median_ratio(cell.speeds, fastest.speeds) if fastest else None,
        "against_earlier": against_earlier(cell.rounds, before) if cell.rounds and before else None,
        "rounds": cell.rounds,
    }


def time_indexing(server: Server, workload: Workload, args: argparse.Namespace) -> dict[str, Any]:
    timing: dict[str, Any] = server.call(
        "bench.suites.run.probes:measure",
        workload,
        least_members=args.index_members,
        rounds=args.rounds,
    )
    return timing | {"against_tarfile": median_ratio(timing["tarfile_s"], timing["pyshard_s"])}


def main() -> int:
    args = parse_arguments()
    if args.install_pillow_simd:
        pillow_simd.install(args.work_dir)
    names, skipped = choose_contenders(args)
    out = output_folder(args)

    with contextlib.ExitStack() as stack:
        servers = {
            library: stack.enter_context(start_server(library, args))
            for library in dict.fromkeys(CONTENDERS[name].library for name in names)
        }
        workloads = chosen_workloads(args, workers=args.threads)
        if len(workloads[0].shards) < args.threads:
            sys.exit("webdataset needs a shard for each worker: give more, or lower --threads")
        groups = plan(names, workloads, args)
        cells = [cell for group in groups for cell in group]
        if not cells:
            sys.exit(
                "Nothing to run: only imagenet and laion have every column, "
                "and some loaders need JPEG"
            )
        report = new_report(
            workloads,
            threads=args.threads,
            rounds=args.rounds,
            seconds=args.seconds,
            columns=args.columns,
        )
        if EARLIER in servers:
            earlier.verify(servers[EARLIER], args.earlier)
        # Also waits for every import, so that none competes with a measurement.
        report["versions"] = {
            library.name: server.call(library.function(library.versions))
            for library, server in servers.items()
        }
        report["indexing"] = [
            time_indexing(servers[PYSHARD], workload, args)
            for workload in workloads
            if PYSHARD in servers and args.index_members > 0 and workload.columns is None
        ]
        # In the work folder, so that every loader reads from the same kind of file system.
        args.work_dir.mkdir(parents=True, exist_ok=True)
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir=args.work_dir.resolve()))
        report["seek_tables"] = prepare(cells, servers, Path(scratch), args.threads)
        run_rounds(groups, servers, args)

    ran = {name: CONTENDERS[name] for name in names if any(c.contender == name for c in cells)}
    report["contenders"] = {name: each.label.format(n=args.threads) for name, each in ran.items()}
    report["shortcuts"] = {name: each.shortcuts for name, each in ran.items() if each.shortcuts}
    report["skipped"] = skipped
    report["results"] = [result_of(cell, group) for group in groups for cell in group]
    publish(out, "run", report, tables.sections(report))
    chart.draw(report, out / "run.png")
    return 1 if any(result["failed"] for result in report["results"]) else 0
