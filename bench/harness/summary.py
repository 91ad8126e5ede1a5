"""What the suites' reports share: medians, ratios, Markdown, and the machine."""

from __future__ import annotations

import json
import os
import platform
import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil

from bench.data.task import BATCH_SIZE, Workload
from bench.data.workloads import describe

Item = TypeVar("Item")
Report = dict[str, Any]


def alternated(items: Sequence[Item], round_number: int) -> Sequence[Item]:
    """Reverses every other round, so that a drift in the machine's speed favours nobody."""
    return items[::-1] if round_number % 2 else items


def medians(rounds: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each figure's median, over the rounds that took it."""
    names = dict.fromkeys(name for figures in rounds for name in figures)
    return {name: statistics.median(f[name] for f in rounds if name in f) for name in names}


def median_ratio(numerators: Iterable[float], denominators: Iterable[float]) -> float:
    """Ratios are taken within a round, where the two ran side by side."""
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def against_earlier(
    current: Sequence[Mapping[str, float]], earlier: Sequence[Mapping[str, float]]
) -> dict[str, float]:
    """The ratios of speed and of CPU time an image, given each build's rounds."""
    return {
        ratio: median_ratio((f[name] for f in current), (f[name] for f in earlier))
        for ratio, name in (("speed", "images_per_s"), ("cpu", "cpu_us_per_image"))
    }


def new_report(workloads: Sequence[Workload], **settings: object) -> Report:
    return {
        "machine": {
            "cpu": _cpu_name(),
            "usable_cpus": usable_cpus(),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
            "system": f"{platform.system()} {platform.machine()}",
            "python": platform.python_version(),
        },
        "settings": {"batch_size": BATCH_SIZE, **settings},
        "workloads": {workload.name: describe(workload) for workload in workloads},
    }


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0))


def workload_title(report: Report, name: str) -> str:
    source = report["workloads"][name]["source"]
    return f"{name} (generated images)" if source == "generated images" else name


def measured_columns(report: Report) -> list[tuple[str, str]]:
    """Each workload and column that has a result."""
    return list(dict.fromkeys((r["workload"], r["column"]) for r in report["results"]))


def marked_labels(report: Report) -> dict[str, str]:
    """The contenders' labels, with a star on those that take shortcuts that change pixels."""
    starred = report.get("shortcuts", {})
    return {name: label + " *" * (name in starred) for name, label in report["contenders"].items()}


def conditions(report: Report) -> str:
    machine, settings = report["machine"], report["settings"]
    rounds = f"Medians of {settings['rounds']} rounds" if settings["rounds"] > 1 else "One round"
    sizes = f"{settings['batch_size']}" + "".join(
        f" ({workload['batch_size']} for {name})"
        for name, workload in report["workloads"].items()
        if workload.get("batch_size", settings["batch_size"]) != settings["batch_size"]
    )
    return (
        f"{machine['cpu']}, {machine['usable_cpus']} CPUs. "
        f"Batches of {sizes}, {settings.get('page_cache', 'warm page cache')}. {rounds}."
    )


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A titled Markdown table, aligned so that it also reads well in a terminal."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(4, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    lines = [
        " | ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    ]
    return f"### {title}\n\n" + "\n".join(f"| {line} |" for line in lines)


def not_run(skipped: Mapping[str, str]) -> str:
    return "Not run: " + "; ".join(f"{name} ({why})" for name, why in skipped.items()) + "."


def publish(folder: Path, name: str, report: Report, sections: Iterable[str]) -> None:
    markdown = "\n\n".join([conditions(report), *sections]) + "\n"
    (folder / f"{name}.json").write_text(json.dumps(report, indent=1) + "\n")
    (folder / f"{name}.md").write_text(markdown)
    print(markdown)
    print(f"Results are in {folder}", file=sys.stderr)


def _cpu_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
