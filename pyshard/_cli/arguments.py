"""Options that several commands share, and the types of their values."""

import argparse
import contextlib
import json
import math
import os
from collections.abc import Callable
from pathlib import Path

from pyshard._storage.remote.options import Options
from pyshard._storage.remote.urls import is_url

_JSON_OPTIONS = {*Options.names(), "client_options"} - {"disk_cache_dir", "query", "ca_file"}


def add_shards(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shards", nargs="+", metavar="SHARDS", help="tars, URLs, folders, globs or brace patterns"
    )
    parser.add_argument("--cache-dir", metavar="DIR", help="default: $PYSHARD_CACHE_DIR")
    parser.add_argument("--threads", type=whole(1, 4096), metavar="N", help="default: all cores")
    parser.add_argument(
        "--storage-option",
        type=_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="one of storage_options, for remote shards; it may be repeated",
    )


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--quiet",
        dest="show",
        action="store_const",
        const="never",
        default="always",
        help="show no progress",
    )


def add_seed(parser: argparse.ArgumentParser, decides: str) -> None:
    parser.add_argument(
        "--seed",
        type=whole(0, 2**63 - 1),
        default=0,
        metavar="N",
        help=f"decides {decides} (default: 0)",
    )


def add_image(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image", metavar="FIELD", help="the field with the image (default: any image extension)"
    )


def whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {least} to {most}, not {text!r}"
            )
        return int(text)

    return parse


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def local(text: str) -> Path:
    if not text or is_url(text):
        raise argparse.ArgumentTypeError("must be a local path; upload the result afterwards")
    return Path(os.path.expanduser(text))


def _setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("must be KEY=VALUE")
    if key in _JSON_OPTIONS:
        with contextlib.suppress(ValueError):
            return key, json.loads(value)
    return key, value
