"""Measures the index on generated data of growing size. It needs about 17 GB of disk and memory."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.data import scale_data
from bench.harness import page_cache
from bench.harness.isolation import Server
from bench.harness.options import add_folders, output_folder, positive
from bench.harness.summary import (
    Report,
    alternated,
    median_ratio,
    medians,
    new_report,
    publish,
    table,
)

PROBES = "bench.suites.scale.probes"
GROWTH = {
    "index_s": "Indexing, in seconds",
    "index_mb": "Its peak memory, in MB",
    "adding_s": "Indexing again with one more shard, in seconds",
    "read_us": "Reading a shuffled sample, in CPU microseconds",
}
OPENINGS: dict[str, dict[str, Any]] = {
    "shuffle=True": {"share_done": 0, "blocks": False, "cold": False},
    "resumed at 87%": {"share_done": 0.87, "blocks": False, "cold": False},
    "resumed, with the index on a cold disk": {"share_done": 0.87, "blocks": False, "cold": True},
    "resumed, with Blocks": {"share_done": 0.87, "blocks": True, "cold": False},
}


def growth(server: Server, args: argparse.Namespace) -> dict[str, Any]:
    small = -(-args.samples // scale_data.SHARD_SAMPLES)
    shards = scale_data.tiny_shards(args.work_dir / "tiny", 10 * small + 1)
    page_cache.warm(shards)
    rounds: dict[int, list[dict[str, float]]] = {small: [], 10 * small: []}
    for number in range(args.rounds):
        for count in alternated(list(rounds), number):
            rounds[count].append(
                server.call(f"{PROBES}:indexing", shards[: count + 1], args.threads)
            )
    less, more = rounds.values()
    return {
        "sizes": {count * scale_data.SHARD_SAMPLES: medians(rounds[count]) for count in rounds},
        "ratios": {n: median_ratio((f[n] for f in more), (f[n] for f in less)) for n in GROWTH},
    }


def opening(server: Server, args: argparse.Namespace) -> dict[str, Any]:
    folder: Path = args.work_dir / f"synthesised-{args.shards}"
    manifest = scale_data.synthesised(folder, args.shards)
    samples = args.shards * scale_data.SHARD_SAMPLES
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in OPENINGS}
    for number in range(args.rounds):
        for name in alternated(list(OPENINGS), number):
            rounds[name].append(
                server.call(
                    f"{PROBES}:first_batch",
                    manifest,
                    args.threads,
                    **OPENINGS[name],
                )
            )
    return {
        "samples": samples,
        "shards": args.shards,
        "bytes_a_sample": sum(p.stat().st_size for p in manifest.parent.iterdir()) / samples,
        "cases": {name: medians(figures) for name, figures in rounds.items()},
    }


def sections(report: Report) -> Iterator[str]:
    sizes, ratios = report["growth"]["sizes"], report["growth"]["ratios"]
    yield table(
        f"Real tars of {scale_data.SHARD_SAMPLES:,} tiny samples each",
        ["", *(f"{samples:,} samples" for samples in sizes), "Ratio"],
        (
            [label, *(f"{figures[name]:.2f}" for figures in sizes.values()), f"{ratios[name]:.2f}x"]
            for name, label in GROWTH.items()
        ),
    )
    opened = report["opening"]
    yield table(
        f"A synthesised index of {opened['samples']:,} samples in {opened['shards']:,} shards, at "
        f"{opened['bytes_a_sample']:.1f} bytes a sample",
        ["Opening it, to the first batch", "Seconds", "Private memory, in MB"],
        (
            [name, f"{figures['seconds']:.2f}", f"{figures['private_mb']:.0f}"]
            for name, figures in opened["cases"].items()
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--samples", type=positive, default=1_000_000, help="in real tars; and ten times that")
    add("--shards", type=positive, default=100_000, help="in the synthesised index")
    add("--threads", type=positive, default=2, help="for indexing and decoding")
    add("--rounds", type=positive, default=3, help="times that each measurement is taken")
    add_folders(parser)
    args = parser.parse_args()

    report = new_report([], threads=args.threads, rounds=args.rounds)
    with Server(PROBES, timeout_s=600) as server:
        report["growth"] = growth(server, args)
        report["opening"] = opening(server, args)
    publish(output_folder(args), "scale", report, sections(report))
