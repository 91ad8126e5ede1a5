"""The `pyshard` command: parses the command line, runs a subcommand and reports its errors.

Slow imports are inside functions, so that a Ctrl-C during startup is handled like any other.
"""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from pyshard import _core
from pyshard._base.errors import ShardError, printable


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `pyshard` command and return its exit status.

    The status is 0 on success, 1 for bad data or a failure, 130 after Ctrl-C, and 141 if the output
    pipe was closed. Incorrect usage raises SystemExit with status 2.
    """
    try:
        return _run(_parse(arguments))
    except BaseException as error:
        # An interrupted import may wrap the KeyboardInterrupt in another exception.
        cause: BaseException | None = error
        while cause and not isinstance(cause, KeyboardInterrupt):
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
    print("interrupted", file=sys.stderr)
    return 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # The message may quote a file name from a shell glob.


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    from pyshard._cli import bench, cache, check, common, index, info, pack, show
    from pyshard._storage.cache import Cache
    from pyshard._storage.storage import Storage

    parser = _Parser(
        prog="pyshard",
        description="Inspect, check, index and create WebDataset tar shards.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"pyshard {_core.VERSION}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (info, show, check, index, pack, bench, cache):
        subparser = subparsers.add_parser(
            command.__name__.rpartition(".")[2],
            help=command.__doc__,
            description=command.__doc__,
            epilog=command.EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # A new option could break a script that abbreviates an old one.
        )
        if command not in (pack, cache):
            common.add_shards(subparser)
        command.add_arguments(subparser)
        common.add_output(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    try:
        if "shards" in options:
            options.storage = Storage(dict(options.storage_option), Cache(options.cache_dir))
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    return options


def _run(options: argparse.Namespace) -> int:
    from pyshard._storage.stores.command import run_once

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may not encode every name.
    with warnings.catch_warnings(), run_once():
        warnings.showwarning = lambda message, *_, **__: print(
            printable(f"warning: {message}"), file=sys.stderr
        )
        try:
            status = int(options.run(options))
            print(end="", flush=True)  # Detect a closed pipe here, and not at exit.
            return status
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141  # The status of a process that SIGPIPE has killed.
        except (ShardError, OSError, ValueError) as error:
            print(printable(f"error: {_error_message(error)}"), file=sys.stderr)
            return 1


def _error_message(error: Exception) -> str:
    if isinstance(error, OSError) and not isinstance(error, ShardError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
