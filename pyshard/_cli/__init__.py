"""The `pyshard` command."""

import argparse
import contextlib
import json
import sys
import warnings
from collections.abc import Sequence

from pyshard import _core
from pyshard._cli import check, index
from pyshard._errors import ShardError
from pyshard._index.cache import cache_folder
from pyshard._remote.options import Options
from pyshard._remote.storage import Storage

_JSON_OPTIONS = {*Options.names(), "client_options"} - {"disk_cache_dir"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if the data is bad, and 130 when interrupted. Misuse exits with 2."""
    parser = argparse.ArgumentParser(
        prog="pyshard", description="Work with WebDataset tar shards, as they are."
    )
    parser.add_argument("--version", action="version", version=f"pyshard {_core.VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (index, check):
        name = command.__name__.rpartition(".")[2]
        own = commands.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            epilog=command.EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        _add_shared_arguments(own)
        command.add_arguments(own)
        own.set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    try:
        options.storage = Storage(dict(options.storage_option), cache_folder(options.cache_dir))
    except (TypeError, ValueError) as error:
        parser.error(str(error))

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {message}", file=sys.stderr
        )
        try:
            return int(options.run(options))
        except (ShardError, OSError, ValueError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return 130


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shards", nargs="+", metavar="SHARDS", help="tars, URLs, folders, globs or brace patterns"
    )
    parser.add_argument("--cache-dir", metavar="DIR", help="default: $PYSHARD_CACHE_DIR")
    parser.add_argument("--threads", type=_positive, metavar="N", help="default: all cores")
    parser.add_argument(
        "--storage-option",
        type=_setting,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="one of storage_options, for remote shards; it may be repeated",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--quiet",
        dest="show",
        action="store_const",
        const="never",
        default="always",
        help="show no progress",
    )


def _setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("must be KEY=VALUE")
    if key in _JSON_OPTIONS:
        with contextlib.suppress(ValueError):
            return key, json.loads(value)
    return key, value


def _positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 4096:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to 4096, not {text!r}")
    return int(text)
