"""Parses the command line, and runs a command."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from pyshard import _core
from pyshard._base.errors import ShardError, printable
from pyshard._cli import bench, check, index, info, pack, show
from pyshard._cli.arguments import add_output, add_shards
from pyshard._storage.cache import cache_folder
from pyshard._storage.remote import pipes
from pyshard._storage.remote.storage import Storage

_COMMANDS = {
    "info": info,
    "show": show,
    "check": check,
    "index": index,
    "pack": pack,
    "bench": bench,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It may quote a file name that a shell glob supplied.


def run(arguments: Sequence[str] | None) -> int:
    parser = _Parser(
        prog="pyshard",
        description="Work with WebDataset tar shards, as they are.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"pyshard {_core.VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in _COMMANDS.items():
        own = commands.add_parser(
            name,
            help=command.__doc__,
            description=command.__doc__,
            epilog=command.EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # Or a new option could break a script that shortens an old one.
        )
        if command is not pack:
            add_shards(own)
        command.add_arguments(own)
        add_output(own)
        own.set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    try:
        if "shards" in options:
            options.storage = Storage(dict(options.storage_option), cache_folder(options.cache_dir))
    except (TypeError, ValueError) as error:
        parser.error(str(error))

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names that the locale lacks.
    with warnings.catch_warnings(), pipes.run_once():
        warnings.showwarning = lambda message, *_, **__: print(
            printable(f"warning: {message}"), file=sys.stderr
        )
        try:
            status = int(options.run(options))
            print(end="", flush=True)  # So that a closed pipe is met here, and not at exit.
            return status
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141  # As if by SIGPIPE.
        except (ShardError, OSError, ValueError) as error:
            print(printable(f"error: {_in_words(error)}"), file=sys.stderr)
            return 1


def _in_words(error: Exception) -> str:
    if isinstance(error, OSError) and not isinstance(error, ShardError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
