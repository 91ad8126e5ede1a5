"""`python -m bench NAME [options]`: finds the suite and runs it."""

from __future__ import annotations

import importlib
import sys

from bench.harness.imports import prefer_installed_packages
from bench.harness.isolation import MeasurementError
from bench.suites import SUITES

PROGRAM = "python -m bench"


def main() -> None:
    name, *options = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(usage())
        return
    if name not in SUITES:
        sys.exit(f"There is no suite {name!r}.\n\n{usage()}")

    prefer_installed_packages()
    sys.argv = [f"{PROGRAM} {name}", *options]
    try:
        status = importlib.import_module(f"bench.suites.{SUITES[name][0]}").main()
    except MeasurementError as error:
        sys.exit(f"Cannot measure: {error}")
    if status:
        sys.exit(status)


def usage() -> str:
    lines = "\n".join(f"  {name:10}{line}" for name, (_, line) in SUITES.items())
    return f"usage: {PROGRAM} NAME [options]\n\n{lines}\n\nNAME --help lists a suite's options."
