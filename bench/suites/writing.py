"""Measures Writer against webdataset's ShardWriter, and dataset.write against cp."""

from __future__ import annotations

import functools
import os
import random
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import webdataset as wds

import pyshard
from bench.harness.options import chosen_workloads, common_parser, output_folder, positive
from bench.harness.summary import alternated, median_ratio, new_report, publish, table
from bench.harness.usage import PeakMemory, memory_bytes

Case = Callable[[Path], object]
RATIOS = [
    ("Writer", "webdataset's ShardWriter"),
    ("dataset.write", "cp"),
    ("dataset.write", "cp, and sync of its files"),
    ("dataset.write, shuffled", "cp, and sync of its files"),
]


def small_samples(count: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """A caption, a label, some metadata and an embedding's bytes."""
    embedding = random.Random(0).randbytes(1024)
    for n in range(count):
        yield f"{n:09}", {"txt": f"caption {n}", "cls": n, "json": {"width": n}, "bin": embedding}


def with_writer(count: int, folder: Path) -> None:
    with pyshard.Writer(folder) as writer:
        for key, members in small_samples(count):
            writer.write(key, members)


def with_webdataset(count: int, folder: Path) -> None:
    """A whole mtime spares it a second header for each member."""
    with wds.ShardWriter(f"{folder}/%05d.tar", verbose=0, mtime=0) as writer:
        for key, members in small_samples(count):
            writer.write({"__key__": key, **members})


def with_cp(shards: list[str], syncs: bool, folder: Path) -> None:
    subprocess.run(["cp", "--reflink=never", *shards, folder], check=True)
    if syncs:
        subprocess.run(["sync", *folder.iterdir()], check=True)


def timed(case: Case, folder: Path) -> dict[str, float]:
    folder.mkdir()
    os.sync()
    start = time.perf_counter()
    case(folder)
    seconds = time.perf_counter() - start
    size = sum(path.stat().st_size for path in folder.glob("*.tar"))
    shutil.rmtree(folder)
    return {"seconds": seconds, "mb": size / 1e6}


def peak_mb(case: Case, folder: Path) -> float:
    before = memory_bytes()
    with PeakMemory() as peak:
        timed(case, folder)
    return (peak.bytes - before) / 1e6


def main() -> None:
    parser = common_parser(__doc__, workloads=["imagenet"])
    parser.add_argument("--small", type=positive, default=50_000, help="samples for the writers")
    parser.set_defaults(samples=16_384, rounds=5)
    args = parser.parse_args()

    (workload,) = chosen_workloads(args, workers=2)
    shards, folder = list(workload.shards), args.work_dir / f"written-{os.getpid()}"
    dataset = pyshard.ShardDataset(shards)
    cases: dict[str, Case] = {
        "Writer": functools.partial(with_writer, args.small),
        "webdataset's ShardWriter": functools.partial(with_webdataset, args.small),
        "dataset.write": dataset.write,
        "dataset.write, shuffled": functools.partial(dataset.write, shuffle=True),
        "cp": functools.partial(with_cp, shards, False),
        "cp, and sync of its files": functools.partial(with_cp, shards, True),
    }
    parts = dataset.subset(range(-(-len(dataset) // 8))), dataset
    memory = [[len(part), f"{peak_mb(part.write, folder):.0f}"] for part in parts]
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in cases}
    for number in range(args.rounds):
        for name in alternated(list(cases), number):
            rounds[name].append(timed(cases[name], folder))
    seconds = {name: [figures["seconds"] for figures in each] for name, each in rounds.items()}
    ratios = [[a, b, f"{median_ratio(seconds[b], seconds[a]):.2f}x"] for a, b in RATIOS]
    report = {**new_report([workload], rounds=args.rounds), "rounds": rounds, "ratios": ratios}
    rows = (
        [name, f"{each[0]['mb']:,.0f}", f"{sorted(seconds[name])[args.rounds // 2]:.2f}"]
        for name, each in rounds.items()
    )
    sections = [
        table("Writing", ["", "MB", "Seconds"], rows),
        table("Speed", ["", "Against", "Ratio"], ratios),
        table("The memory that dataset.write adds", ["Samples", "MB"], memory),
    ]
    publish(output_folder(args), "writing", report, sections)
