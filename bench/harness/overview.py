"""Draws the suites run and recipes together, as multiples of the peers' best speeds."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.harness.chart import OURS, OURS_LIGHT, TEXT
from bench.harness.summary import Report, workload_title
from bench.suites.recipes.rows import RECIPES

# For each label, pyshard's ratio to webdataset, and to the fastest of the other peers or None.
Rows = dict[str, tuple[float, float | None]]


def draw(run: Report, recipes: Report, path: Path) -> None:
    panels = {
        "Formats": _formats(run),
        "Recipes, with the same transform object": _recipes(recipes),
    }
    heights = [1.6 * len(panels["Formats"]), len(recipes["results"])]
    figure = Figure(figsize=(8, 1.5 + 0.22 * sum(heights)), dpi=150, layout="constrained")
    grid = figure.subplots(2, sharex=True, height_ratios=heights)
    for axes, (title, rows) in zip(grid, panels.items(), strict=True):
        _bars(axes, rows)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold", color=TEXT)
    figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower right", frameon=False)
    title = f"How many times as fast pyshard is, on {run['settings']['threads']} cores"
    figure.suptitle(title, x=0.01, ha="left", fontsize=13, fontweight="bold")
    figure.savefig(path)


def _formats(run: Report) -> Rows:
    rows: Rows = {}
    for result in run["results"]:
        if (result["contender"], result["column"]) == ("loader", "train-float32"):
            others = dict(result["against"])
            if ratio := others.pop("webdataset", None):
                title = workload_title(run, result["workload"])
                rows[title] = ratio, min(others.values(), default=None)
    return rows


def _recipes(recipes: Report) -> Rows:
    return {
        RECIPES[result["recipe"]].title: (ratio, None)
        for result in recipes["results"]
        if (ratio := result["against_webdataset"].get("pyshard"))
    }


def _bars(axes: Axes, rows: Rows) -> None:
    legend = {
        OURS: "against webdataset's best set-up",
        OURS_LIGHT: "against the fastest of DALI on the CPU, FFCV and turboloader",
    }
    for row, ratios in enumerate(rows.values()):
        shown = [pair for pair in zip(ratios, (OURS, OURS_LIGHT), strict=True) if pair[0]]
        height = 0.8 / len(shown)
        for place, (ratio, colour) in enumerate(shown):
            middle = row - 0.4 + (place + 0.5) * height
            bar = axes.barh(
                middle, ratio or 0, height, color=colour, label=legend.pop(colour, None)
            )
            axes.bar_label(bar, [f"{ratio:.1f}x"], padding=3, fontsize=8.5, color=TEXT)
    axes.axvline(1, color=TEXT, linewidth=0.8, linestyle=":")
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xticks([1], ["as fast"])
    axes.margins(x=0.08)
    axes.tick_params(length=0, labelsize=9, labelcolor=TEXT)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
