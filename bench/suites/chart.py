"""Draws the chart of the suite run again, from its JSON, or an overview of several suites."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from bench.harness import chart, overview

OTHER_SUITES = "dropin", "recipes", "epochs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("png", type=Path)
    parser.add_argument("--columns", nargs="+", help="draw only these, such as train-float32")
    for suite in OTHER_SUITES:
        parser.add_argument(f"--{suite}", type=Path, metavar="JSON", help="add it to an overview")
    args = parser.parse_args()
    report = json.loads(args.report.read_text())
    paths = {suite: path for suite in OTHER_SUITES if (path := getattr(args, suite))}
    if paths:
        others = {suite: json.loads(path.read_text()) for suite, path in paths.items()}
        overview.draw({"run": report, **others}, args.png)
    else:
        chart.draw(report, args.png, args.columns)
