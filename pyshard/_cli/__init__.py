"""The `pyshard` command. This file imports little, so that it is soon ready for a Ctrl-C."""

import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 on bad data or failure, 130 if interrupted. Misuse exits with 2."""
    try:
        from pyshard._cli.commands import run

        return run(arguments)
    except BaseException as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, KeyboardInterrupt):  # Imports wrap it in their own.
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
    print("interrupted", file=sys.stderr)
    return 130
