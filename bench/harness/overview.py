"""Draws the results of several suites in one chart, as ratios of speeds."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.harness.chart import OURS, OURS_LIGHT, TEXT
from bench.harness.summary import Report, median_ratio, workload_title
from bench.suites.epochs import ROWS
from bench.suites.recipes.rows import RECIPES

# For each label, the ratio that is drawn in the dark colour and the one in the light colour.
Rows = dict[str, tuple[float | None, float | None]]


class Panel(NamedTuple):
    title: str
    rows: Rows
    legend: tuple[str, ...] = ()  # The meanings of the two colours, if both are used.


def draw(reports: dict[str, Report], path: Path) -> None:
    """Draw a panel for each of the suites dropin, run, recipes and epochs that has a report."""
    makers = {"dropin": _pipelines, "run": _formats, "recipes": _recipes, "epochs": _epochs}
    panels = [make(reports[suite]) for suite, make in makers.items() if suite in reports]
    heights = [sum(1.6 if all(pair) else 1 for pair in panel.rows.values()) for panel in panels]
    size = 9, 0.5 + 0.7 * len(panels) + 0.2 * sum(heights)
    figure = Figure(figsize=size, dpi=130, layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, sharex=True, height_ratios=heights)
    for axes, panel in zip(grid.flat, panels, strict=True):
        _bars(axes, panel.rows)
        axes.set_title(panel.title, loc="left", fontsize=10, fontweight="bold", color=TEXT)
        if panel.legend:
            patches = [Patch(color=colour) for colour in (OURS, OURS_LIGHT)]
            axes.legend(patches, panel.legend, loc="center right", frameon=False, fontsize=8.5)
    title = f"How many times as fast pyshard is, on {reports['run']['settings']['threads']} cores"
    figure.suptitle(title, x=0.01, ha="left", fontsize=13, fontweight="bold")
    figure.savefig(path)


def _pipelines(dropin: Report) -> Panel:
    rows: Rows = {}
    for name, rounds in dropin["rounds"].items():
        theirs, ours = ([each["images_per_s"] for each in side] for side in rounds.values())
        rows[name] = median_ratio(ours, theirs), None
    return Panel("Changing the import, against the same code on webdataset", rows)


def _epochs(epochs: Report) -> Panel:
    """Compare each third epoch with the first epoch of the same work without a cache of pixels."""
    rounds = {ROWS[name]: by_build["now"] for name, by_build in epochs["rounds"].items()}
    rows: Rows = {}
    for name in epochs["rounds"]:
        row = ROWS[name]
        ratio = median_ratio(
            (each["third_images_per_s"] for each in rounds[row]),
            (each["first_images_per_s"] for each in rounds[row._replace(cache_gb=None)]),
        )
        rows[name] = (None, ratio) if row.cache_gb else (ratio, None)
    legend = "later epochs, with default options", "later epochs, with cached pixels"
    return Panel("Later epochs, against pyshard's own first epoch", rows, legend)


def _formats(run: Report) -> Panel:
    rows: Rows = {}
    for result in run["results"]:
        if (result["contender"], result["column"]) == ("loader", "train-float32"):
            others = dict(result["against"])
            if ratio := others.pop("webdataset", None):
                title = workload_title(run, result["workload"])
                rows[title] = ratio, min(others.values(), default=None)
    legend = "against webdataset's best set-up", "against the fastest other loader"
    return Panel("Loader, first epoch, by format", rows, legend)


def _recipes(recipes: Report) -> Panel:
    rows: Rows = {
        RECIPES[result["recipe"]].title: (ratio, None)
        for result in recipes["results"]
        if (ratio := result["against_webdataset"].get("pyshard"))
    }
    return Panel("Loader, first epoch, by transform, against webdataset", rows)


def _bars(axes: Axes, rows: Rows) -> None:
    for row, ratios in enumerate(rows.values()):
        shown = [pair for pair in zip(ratios, (OURS, OURS_LIGHT), strict=True) if pair[0]]
        height = 0.8 / len(shown)
        for place, (ratio, colour) in enumerate(shown):
            middle = row - 0.4 + (place + 0.5) * height
            bar = axes.barh(middle, ratio or 0, height, color=colour)
            axes.bar_label(bar, [f"{ratio:.1f}x"], padding=3, fontsize=8.5, color=TEXT)
    axes.axvline(1, color=TEXT, linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xticks([1], ["as fast"])
    axes.margins(x=0.08)
    axes.tick_params(length=0, labelsize=9, labelcolor=TEXT)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
