"""The Markdown tables for the report that run.py makes."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from typing import Any

from summary import Report, table, workload_title

Result = dict[str, Any]


def sections(report: Report) -> Iterator[str]:
    def grid(title: str, cell: Callable[[Result], str]) -> str:
        return _grid(report, title, cell)

    yield grid(
        f"Images a second, with {report['settings']['threads']} threads or workers",
        lambda result: f"{result['median']['images_per_s']:,.0f}",
    )
    for peer in dict.fromkeys(peer for result in report["results"] for peer in result["against"]):
        yield grid(f"Speed against {report['contenders'][peer]}", _against(peer))
    yield grid(
        "CPU time per image, microseconds, all processes",
        lambda result: f"{result['median']['cpu_us_per_image']:,.0f}",
    )
    yield grid(
        "Time to the first batch, milliseconds, with no stored index",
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
        yield "Not run: " + "; ".join(f"{k} ({why})" for k, why in report["skipped"].items()) + "."


def _against(peer: str) -> Callable[[Result], str]:
    return lambda result: f"{result['against'][peer]:.2f}x" if peer in result["against"] else ""


def _grid(report: Report, title: str, cell: Callable[[Result], str]) -> str:
    """A row for each contender, a column for each workload and transform."""
    cells = {
        (r["contender"], r["workload"], r["column"]): "failed" if r["failed"] else cell(r)
        for r in report["results"]
    }
    columns = [(w, c) for w in report["workloads"] for c in report["settings"]["columns"]]
    header = [f"{workload_title(report, w)} {c.replace('-', ' ')}" for w, c in columns]
    rows = (
        [label, *(cells.get((name, *column), "") for column in columns)]
        for name, label in report["contenders"].items()
    )
    return table(title, ["Loader", *header], rows)


def _indexing_row(report: Report, timing: dict[str, Any]) -> list[str]:
    members = timing["members"]
    return [
        workload_title(report, timing["workload"]),
        f"{members:,}",
        f"{statistics.median(timing['tarfile_s']) / members * 1e6:.1f}",
        f"{statistics.median(timing['pyshard_s']) / members * 1e6:.2f}",
        f"{timing['against_tarfile']:.1f}x",
    ]
