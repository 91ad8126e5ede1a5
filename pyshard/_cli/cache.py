"""Show what the cache folder holds, and delete the results that are out of date."""

import argparse
import json
from collections.abc import Sequence
from typing import Any

from pyshard._base.errors import printable
from pyshard._cli.common import format_count, format_size, integer_between
from pyshard._storage.cache import cache_folder
from pyshard._storage.pruning import KINDS, Item, items_in, prune

EXAMPLES = """examples:
  pyshard cache                           show the sizes, and what --prune would delete
  pyshard cache --prune                   delete old formats, leftovers and unused results
  pyshard cache --prune --unused-days 7   count a result as unused after a week
  pyshard cache --prune --all             delete everything

Results that running jobs use are kept, and so are files that pyshard did not write.
If storage_options sets disk_cache_dir, pass that folder as --cache-dir to prune the downloads.
"""

_REASONS = {"old_format": "old formats", "leftover": "left by killed jobs", "unused": "unused"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache-dir", metavar="DIR", help="default: $PYSHARD_CACHE_DIR")
    parser.add_argument("--prune", action="store_true", help="delete what is out of date")
    age = parser.add_mutually_exclusive_group()
    age.add_argument(
        "--unused-days",
        type=integer_between(1, 100_000),
        default=30,
        metavar="N",
        help="a result is out of date if it has not been used for this long (default: 30)",
    )
    age.add_argument("--all", action="store_true", help="count every result as out of date")


def run(options: argparse.Namespace) -> int:
    folder = cache_folder(options.cache_dir)
    items = list(items_in(folder, 0 if options.all else options.unused_days * 24 * 3600))
    outdated = [item for item in items if item.reason]
    deleted, in_use = prune(folder, outdated if options.prune else ())
    kinds = {kind: [item for item in items if item.kind == kind] for kind in KINDS}
    report: dict[str, Any] = {
        "folder": str(folder),
        "kinds": {kind: _totals(own) for kind, own in kinds.items() if own},
        "total": _totals(items),
        "out_of_date": {r: _totals([i for i in outdated if i.reason == r]) for r in _REASONS},
    }
    if options.prune:
        report |= {"deleted": _totals(deleted), "in_use": _totals(in_use)}
    print(json.dumps(report, indent=1) if options.json else "\n".join(_lines(report)))
    return 0


def _totals(items: Sequence[Item]) -> dict[str, int]:
    files = sum(len(item.files) for item in items)
    return {"bytes": sum(item.size for item in items), "files": files}


def _lines(report: dict[str, Any]) -> list[str]:
    def line(label: str, totals: dict[str, int], note: str = "") -> str:
        size, files = format_size(totals["bytes"]), format_count(totals["files"], "file")
        return f"{label:<12}{size:>8}  {files:<15}{note}".rstrip()

    lines = [printable(report["folder"])]
    lines += [line(kind, own, KINDS[kind].description) for kind, own in report["kinds"].items()]
    lines.append(line("total", report["total"]))
    outdated = {reason: own for reason, own in report["out_of_date"].items() if own["files"]}
    outdated = {} if "deleted" in report else outdated
    lines += [line("out of date", own, _REASONS[reason]) for reason, own in outdated.items()]
    if "deleted" in report:
        lines.append(line("deleted", report["deleted"]))
        lines.append(line("kept", report["in_use"], "in use by running jobs"))
    elif outdated:
        lines.append("Add --prune to delete what is out of date, unless a running job uses it.")
    return lines
