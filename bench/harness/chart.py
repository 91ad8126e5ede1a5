"""Draws the report of the suite run."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.harness.summary import (
    Report,
    conditions,
    marked_labels,
    measured_columns,
    workload_title,
)

OURS, OURS_LIGHT, PEERS, TEXT = "#1a5fb4", "#86b3e6", "#b3b8bf", "#3d444d"


def draw(report: Report, path: Path, columns: list[str] | None = None) -> None:
    """A panel for each workload and column. A workload's panels share a scale."""
    columns = columns or report["settings"]["columns"]
    measured = [pair for pair in measured_columns(report) if pair[1] in columns]
    workloads = list(dict.fromkeys(workload for workload, _ in measured))
    drawn = {result["contender"] for result in report["results"] if result["column"] in columns}
    labels = {name: label for name, label in marked_labels(report).items() if name in drawn}
    # One column's workloads go side by side; otherwise each workload has a row.
    rows, across = (1, len(workloads)) if len(columns) == 1 else (len(workloads), len(columns))
    height = 0.8 + rows * (0.5 + 0.27 * len(labels))
    figure = Figure(figsize=(max(8, 3.4 + 3 * across), height), dpi=150, layout="constrained")
    panels = iter(figure.subplots(rows, across, sharey=True, squeeze=False).flat)
    for workload in workloads:
        results = [
            result
            for result in report["results"]
            if result["workload"] == workload and result["column"] in columns
        ]
        fastest = max((r["median"].get("images_per_s", 0) for r in results), default=0)
        for column in columns:
            axes = next(panels)
            if (workload, column) not in measured:
                axes.set_axis_off()
                continue
            speeds = {
                result["contender"]: result["median"].get("images_per_s")
                for result in results
                if result["column"] == column
            }
            _bars(axes, labels, speeds)
            axes.set_xlim(0, 1.2 * fastest or 1)
            title = f"{workload_title(report, workload)}\n{column.replace('-', ', ')}"
            axes.set_title(title, loc="left", fontsize=10, fontweight="bold", color=TEXT)

    title = f"Images a second with {report['settings']['threads']} threads or workers"
    figure.suptitle(title, x=0.01, ha="left", fontsize=13, fontweight="bold")
    footer = conditions(report)
    if drawn & set(report.get("shortcuts", {})):
        footer += "\n* Takes shortcuts that change pixels."
    figure.supxlabel(footer, x=0.01, ha="left", fontsize=8, color=TEXT)
    figure.savefig(path)


def _bars(axes: Axes, labels: dict[str, str], speeds: dict[str, float | None]) -> None:
    for row, (name, label) in enumerate(labels.items()):
        if name not in speeds:
            continue
        speed = speeds[name]
        ours = OURS if name in ("loader", "seek") else OURS_LIGHT
        colour = ours if label.startswith("pyshard") else PEERS
        bar = axes.barh(row, speed or 0, height=0.72, color=colour)
        text = "failed" if speed is None else f"{speed:,.0f}"
        axes.bar_label(bar, [text], padding=3, fontsize=9, color=TEXT)
    axes.set_yticks(range(len(labels)), list(labels.values()))
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.set_xticks([])
    axes.tick_params(length=0, labelsize=9.5, labelcolor=TEXT)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color(PEERS)
