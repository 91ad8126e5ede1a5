"""The command-line options that the suites share."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from bench.data.task import Workload
from bench.data.workloads import build_workloads, given_workload
from bench.harness import page_cache


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def common_parser(
    description: str | None,
    *,
    shards: bool = True,
    workloads: Sequence[str] = ("imagenet", "laion"),
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    data = parser.add_mutually_exclusive_group()
    data.add_argument(
        "--images", type=Path, metavar="DIR", help="JPEGs to build from; else they are generated"
    )
    parser.set_defaults(shards=None)
    if shards:
        data.add_argument(
            "--shards",
            type=Path,
            nargs="+",
            metavar="TAR",
            help="your own tar files, or folders of them; few enough to fit in the page cache",
        )
    add = parser.add_argument
    names = list(workloads)
    add("--workloads", nargs="+", choices=names, default=names, help="which to build and run")
    add("--samples", type=positive, default=4096, help="in each built workload; fewer in large")
    add("--rounds", type=positive, default=3, help="times that each measurement is taken")
    add("--seconds", type=float, default=1.5, help="least time measured, after warm-up")
    add("--timeout", type=float, default=120, help="seconds after which a measurement is killed")
    add_folders(parser)
    return parser


def add_folders(parser: argparse.ArgumentParser) -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    add = parser.add_argument
    add(
        "--work-dir",
        type=Path,
        default=cache / "pyshard-bench",
        metavar="DIR",
        help="where built shards and pillow-simd are kept",
    )
    add("--out", type=Path, metavar="DIR", help="for the results; else results/ in the work folder")


def chosen_workloads(args: argparse.Namespace, *, workers: int) -> list[Workload]:
    """The workloads that the options ask for, built if need be and in the page cache."""
    if args.shards:
        workloads = [given_workload(args.shards)]
    else:
        workloads = build_workloads(
            args.workloads,
            images=args.images,
            samples=args.samples,
            workers=workers,
            work_dir=args.work_dir,
        )
    for workload in workloads:
        page_cache.warm(workload.shards)
    return workloads


def output_folder(args: argparse.Namespace) -> Path:
    folder: Path = args.out or args.work_dir / "results"
    folder.mkdir(parents=True, exist_ok=True)
    return folder
