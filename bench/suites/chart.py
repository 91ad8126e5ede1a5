"""Draws the chart of the suite run again, from its JSON, or one of run and recipes together."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from bench.harness import chart, overview


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("png", type=Path)
    parser.add_argument("--columns", nargs="+", help="draw only these, such as train-float32")
    parser.add_argument(
        "--recipes", type=Path, metavar="JSON", help="draw the ratios of both suites"
    )
    args = parser.parse_args()
    report = json.loads(args.report.read_text())
    if args.recipes:
        overview.draw(report, json.loads(args.recipes.read_text()), args.png)
    else:
        chart.draw(report, args.png, args.columns)
