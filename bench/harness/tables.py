"""The Markdown tables for the report of the suite run."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from bench.data.task import REDUCING_GAP
from bench.harness.summary import (
    Report,
    marked_labels,
    measured_columns,
    not_run,
    table,
    workload_title,
)

Result = dict[str, Any]

# The rows of the summary: pyshard without and with seek tables, and what to call the pair.
PAIRS = (("loader", "seek", ""), ("gap", "gap-seek", f", reducing_gap={REDUCING_GAP} *"))


def sections(report: Report) -> Iterator[str]:
    def grid(title: str, cell: Callable[[Result], str]) -> str:
        return _grid(report, title, cell)

    yield grid(
        f"Images a second, with {report['settings']['threads']} threads or workers",
        lambda result: f"{result['median']['images_per_s']:,.0f}",
    )
    if report["shortcuts"]:
        yield "\\* Takes shortcuts that change pixels:\n\n" + "\n".join(
            f"- {report['contenders'][name]}: {what}." for name, what in report["shortcuts"].items()
        )
    if rows := list(_summary_rows(report)):
        yield table(
            "Speed of the Loader against webdataset's best set-up and the fastest other loader",
            [
                "Column",
                "Fastest other",
                "Against webdataset",
                "With seek tables",
                "Against the fastest",
                "With seek tables",
            ],
            rows,
        )
    if rows := [_earlier_row(report, r) for r in report["results"] if r["against_earlier"]]:
        yield table(
            "Against the earlier build", ["Loader", "Column", "Speed", "CPU time an image"], rows
        )
    if report["seek_tables"]:
        yield table(
            f"Building seek tables, once, with {report['settings']['threads']} threads",
            [
                "Workload",
                "CPU, microseconds an image",
                "Wall, microseconds an image",
                "Bytes an image",
                "Share of the JPEG bytes",
            ],
            (_seek_row(report, name, cost) for name, cost in report["seek_tables"].items()),
        )
    for peer in dict.fromkeys(peer for result in report["results"] for peer in result["against"]):
        yield grid(f"Speed against the best set-up of {peer}", _against(peer))
    yield grid(
        "CPU time per image, microseconds, all processes",
        lambda result: f"{result['median']['cpu_us_per_image']:,.0f}",
    )
    yield grid(
        "Time to the first batch, milliseconds, indexing included but not tables or copies",
        lambda result: f"{result['median']['first_batch_ms']:,.0f}",
    )
    yield grid(
        "Peak memory, MB, all processes (and beyond the imports)",
        lambda result: "{peak_mb:,.0f} ({beyond_imports_mb:,.0f})".format(**result["median"]),
    )
    if report["indexing"]:
        yield table(
            "Indexing on one thread, microseconds a member",
            ["Workload", "Members", "tarfile", "pyshard", "Speed against tarfile"],
            (_indexing_row(report, timing) for timing in report["indexing"]),
        )
    if report["skipped"]:
        yield not_run(report["skipped"])


def _against(peer: str) -> Callable[[Result], str]:
    return lambda result: f"{result['against'][peer]:.2f}x" if peer in result["against"] else ""


def _grid(report: Report, title: str, cell: Callable[[Result], str]) -> str:
    """A row for each contender, a column for each workload and transform."""
    cells = {
        (r["contender"], r["workload"], r["column"]): "failed" if r["failed"] else cell(r)
        for r in report["results"]
    }
    columns = measured_columns(report)
    header = [_column_title(report, *column) for column in columns]
    rows = (
        [label, *(cells.get((name, *column), "") for column in columns)]
        for name, label in marked_labels(report).items()
    )
    return table(title, ["Loader", *header], rows)


def _column_title(report: Report, workload: str, column: str) -> str:
    return f"{workload_title(report, workload)} {column.replace('-', ' ')}"


def _summary_rows(report: Report) -> Iterator[list[str]]:
    results = {(r["contender"], r["workload"], r["column"]): r for r in report["results"]}
    for column, (plain, seeking, suffix) in itertools.product(measured_columns(report), PAIRS):
        pair = [results.get((name, *column), {}) for name in (plain, seeking)]
        fastest = next((r["fastest_peer"] for r in pair if r.get("fastest_peer")), None)
        if fastest:
            ratios = [r.get("against", {}).get("webdataset") for r in pair]
            ratios += [r.get("against_fastest_peer") for r in pair]
            cells = ("" if ratio is None else f"{ratio:.2f}x" for ratio in ratios)
            yield [_column_title(report, *column) + suffix, marked_labels(report)[fastest], *cells]


def _earlier_row(report: Report, result: Result) -> list[str]:
    return [
        report["contenders"][result["contender"]],
        _column_title(report, result["workload"], result["column"]),
        *(f"{result['against_earlier'][ratio]:.2f}x" for ratio in ("speed", "cpu")),
    ]


def _seek_row(report: Report, workload: str, cost: dict[str, float]) -> list[str]:
    return [
        workload_title(report, workload),
        f"{cost['cpu_us_per_image']:,.0f}",
        f"{cost['wall_us_per_image']:,.0f}",
        f"{cost['seek_bytes'] / cost['samples']:,.0f}",
        f"{cost['seek_bytes'] / cost['jpeg_bytes']:.2%}",
    ]


def _indexing_row(report: Report, timing: dict[str, Any]) -> list[str]:
    members = timing["members"]
    return [
        workload_title(report, timing["workload"]),
        f"{members:,}",
        f"{statistics.median(timing['tarfile_s']) / members * 1e6:.1f}",
        f"{statistics.median(timing['pyshard_s']) / members * 1e6:.2f}",
        f"{timing['against_tarfile']:.1f}x",
    ]
