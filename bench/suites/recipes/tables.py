"""The Markdown tables for the report of the suite recipes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from bench.harness.summary import Report, not_run, table, workload_title
from bench.suites.recipes.rows import RECIPES

Result = dict[str, Any]

RATES = "{images_per_s:,.0f} ({cpu_us_per_image:,.0f})"
SERIAL = "{serial_us_per_image:,.0f}"


def sections(report: Report) -> Iterator[str]:
    yield table(
        "Images a second (and CPU microseconds an image)",
        [
            "Recipe",
            "Workload",
            "pyshard",
            "webdataset",
            "With pillow-simd",
            "Against the faster",
            "Python's serial microseconds",
        ],
        (_row(report, result) for result in report["results"]),
    )
    if "earlier" in report["versions"]:
        yield table(
            "Against the earlier build",
            ["Recipe", "Earlier build", "Its serial microseconds", "Speed", "CPU time an image"],
            map(_earlier_row, report["results"]),
        )
    if report["skipped"]:
        yield not_run(report["skipped"])


def _row(report: Report, result: Result) -> list[str]:
    return [
        RECIPES[result["recipe"]].title,
        workload_title(report, result["workload"]),
        _figures(result, "pyshard", RATES),
        _figures(result, "webdataset", RATES),
        _figures(result, "pillow-simd", RATES) if "pillow-simd" in report["versions"] else "",
        _ratio(result["against_webdataset"], "pyshard"),
        _figures(result, "pyshard", SERIAL),
    ]


def _earlier_row(result: Result) -> list[str]:
    return [
        RECIPES[result["recipe"]].title,
        _figures(result, "earlier", RATES),
        _figures(result, "earlier", SERIAL),
        _ratio(result["against_earlier"], "speed"),
        _ratio(result["against_earlier"], "cpu"),
    ]


def _figures(result: Result, loader: str, pattern: str) -> str:
    return "failed" if loader in result["failed"] else pattern.format(**result["median"][loader])


def _ratio(ratios: Mapping[str, float] | None, name: str) -> str:
    return f"{ratios[name]:.2f}x" if ratios and name in ratios else ""
