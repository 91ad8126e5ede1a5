"""Measures columns, joins, values and weights. It needs about 17 GB of disk and memory."""

from __future__ import annotations

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.data import curation_data, scale_data
from bench.data.task import Workload
from bench.harness import page_cache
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

PROBES = "bench.suites.curation.probes"
GROWTH = {
    "match_us": "A text `Column`: the first launch, in microseconds a row",
    "match_mb": "Its peak memory, in MB",
    "again_s": "The next launch, in seconds",
    "first_private_mb": "Private memory that it adds while loading, at the first launch, in MB",
    "private_mb": "The same at the next launch",
    "column_cpu_us": "`values(Column())` of numbers with its match, in CPU microseconds a sample",
    "json_cpu_us": "`values(Json(path=))`, in CPU microseconds a sample",
    "json_wall_us": "The same by the clock",
    "size_cpu_us": "`values(Size())`, in CPU microseconds a sample",
    "size_wall_us": "The same by the clock",
    "making_s": "`weighted()`, in seconds",
    "draw_us": "What it adds to each draw, in microseconds",
}
# The fields and the order, and then those to compare with.
PAIRS = {
    "Image and `Column` caption, against `.txt`": ("image column shuffle", "image txt shuffle"),
    "`weighted`, against a plain shuffle": ("image txt weighted", "image txt shuffle"),
    "Image and `Joined` latent, against one tar": ("image joined shuffle", "image npy shuffle"),
    "The same with `Blocks`": ("image joined blocks", "image npy blocks"),
    "Caption and `Joined` latent, against one tar": ("txt joined shuffle", "txt npy shuffle"),
    "That with `Blocks`": ("txt joined blocks", "txt npy blocks"),
}
SERIAL = {
    "`Json(path=, dtype=)`": "json shuffle",
    "`Label`": "label shuffle",
    "`Array` of 8 kB": "npy shuffle",
    "`Bytes` of the same": "bytes shuffle",
    "`Column` of text": "column shuffle",
    "`Index`, which reads nothing": "index shuffle",
}


def remove_matches(cache: Path) -> None:
    """Delete the cached matches of samples to table rows, so that the next probe computes them."""
    (folder,) = cache.glob("matches-*")
    shutil.rmtree(folder)


def at_scale(
    server: Server, args: argparse.Namespace, tiny: list[str], linked: Path, tables: Path
) -> dict[str, float]:
    samples = len(tiny) * scale_data.SHARD_SAMPLES
    with tempfile.TemporaryDirectory(dir=args.work_dir) as folder:
        cache = Path(folder)
        server.call(f"{PROBES}:index", tiny, cache)
        first, again, without = (
            server.call(f"{PROBES}:launch", tiny, each, cache, args.threads)
            for each in (tables, tables, None)
        )
        figures = {
            "match_us": first["seconds"] / curation_data.rows_for(samples) * 1e6,
            "again_s": again["seconds"],
            "first_private_mb": first["private_mb"] - without["private_mb"],
            "private_mb": again["private_mb"] - without["private_mb"],
            **server.call(f"{PROBES}:drawing", samples, tiny, cache),
        }
        remove_matches(cache)
        figures["match_mb"] = server.call(f"{PROBES}:matching_memory", tiny, tables, cache)
        remove_matches(cache)
        for kind, shards in (("column", tiny), ("json", linked), ("size", linked)):
            found = server.call(f"{PROBES}:values", shards, kind, tables, cache, args.threads)
            figures |= {f"{kind}_{name}": value for name, value in found.items()}
    return figures


def growth(server: Server, args: argparse.Namespace, workload: Workload) -> dict[int, Any]:
    small = -(-args.rows // scale_data.SHARD_SAMPLES)
    tiny = scale_data.tiny_shards(args.work_dir / "tiny", 10 * small)
    data = {}
    for count in (small, 10 * small):
        samples = count * scale_data.SHARD_SAMPLES
        links = -(-samples * len(workload.shards) // args.samples)
        folder = Path(f"{Path(workload.shards[0]).parent}-linked-{links}")
        linked = scale_data.linked(folder, list(workload.shards), links)
        tables = curation_data.tables(args.work_dir, samples)
        page_cache.warm([*tiny[:count], *tables.iterdir()])
        data[samples] = tiny[:count], linked, tables
    rounds: dict[int, list[dict[str, float]]] = {samples: [] for samples in data}
    for number in range(args.rounds):
        for samples in alternated(list(data), number):
            rounds[samples].append(at_scale(server, args, *data[samples]))
    return {samples: medians(figures) for samples, figures in rounds.items()}


def loading(server: Server, args: argparse.Namespace, workload: Workload) -> dict[str, Any]:
    folder = curation_data.with_latents(workload)
    tables = curation_data.tables(args.work_dir, args.samples + len(workload.shards))
    cases = list(
        dict.fromkeys([*(case for pair in PAIRS.values() for case in pair), *SERIAL.values()])
    )
    rounds: dict[str, list[dict[str, float]]] = {case: [] for case in cases}
    with tempfile.TemporaryDirectory(dir=args.work_dir) as cache:
        for number in range(args.rounds):
            for case in alternated(cases, number):
                *names, order = case.split()
                settings = Path(cache), args.threads, args.seconds
                rounds[case].append(
                    server.call(f"{PROBES}:loading", folder, tables, names, order, *settings)
                )

    def ratio(pair: tuple[str, str], name: str) -> float:
        return median_ratio(*([figures[name] for figures in rounds[case]] for case in pair))

    return {
        "cases": {case: medians(figures) for case, figures in rounds.items()},
        "ratios": {
            label: {"speed": ratio(pair, "images_per_s"), "cpu": ratio(pair, "cpu_us_per_image")}
            for label, pair in PAIRS.items()
        },
    }


def sections(report: Report) -> Iterator[str]:
    if sizes := report.get("growth"):
        yield table(
            "At scale",
            ["", *(f"{samples:,} samples" for samples in sizes)],
            (
                [label, *(f"{f[name]:.2f}" for f in sizes.values())]
                for name, label in GROWTH.items()
            ),
        )
    if loaded := report.get("loading"):
        cases = loaded["cases"]
        yield table(
            "Loading",
            ["", "Samples a second", "Speed", "CPU time"],
            (
                [
                    label,
                    f"{cases[PAIRS[label][0]]['images_per_s']:,.0f}",
                    *(f"{ratio:.2f}x" for ratio in ratios.values()),
                ]
                for label, ratios in loaded["ratios"].items()
            ),
        )
        yield table(
            "One field alone, in batches of 256",
            ["", "Serial Python, in microseconds a sample"],
            (
                [label, f"{cases[case]['serial_us_per_image']:.1f}"]
                for label, case in SERIAL.items()
            ),
        )


def main() -> None:
    parser = common_parser(__doc__, shards=False, workloads=["laion"])
    add = parser.add_argument
    add("--parts", nargs="+", choices=["growth", "loading"], default=["growth", "loading"])
    add("--rows", type=positive, default=1_000_000, help="samples at scale; and ten times that")
    add("--threads", type=positive, default=2, help="for reading and decoding")
    args = parser.parse_args()

    (workload,) = chosen_workloads(args, workers=args.threads)
    report = new_report([workload], threads=args.threads, rounds=args.rounds)
    with Server(PROBES, timeout_s=max(args.timeout, 600)) as server:
        for name, measure in (("growth", growth), ("loading", loading)):
            if name in args.parts:
                report[name] = measure(server, args, workload)
    publish(output_folder(args), "curation", report, sections(report))
