"""Draws the chart of the suite run again, from its JSON."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from bench.harness.chart import draw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("png", type=Path)
    parser.add_argument("--columns", nargs="+", help="draw only these, such as train-float32")
    args = parser.parse_args()
    draw(json.loads(args.report.read_text()), args.png, args.columns)
