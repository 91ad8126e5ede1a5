"""Handlers of errors. One that returns True has the sample replaced, so that no step is lost."""

from collections.abc import Callable

from pyshard._base.errors import ShardError, describe, warn
from pyshard.compat._refusals import UNEQUAL

Handler = Callable[[Exception], object]

_GO_ON = 'use warn_and_continue, or pyshard.ShardDataset(on_error="replace")'


def reraise_exception(exn: Exception) -> bool:
    raise exn


def ignore_and_continue(exn: Exception) -> bool:
    return True


def warn_and_continue(exn: Exception) -> bool:
    warn(repr(exn))
    return True


def ignore_and_stop(exn: Exception) -> bool:
    """Refused as a handler: a rank that stops early leaves the others waiting."""
    return False


def warn_and_stop(exn: Exception) -> bool:
    """Refused as a handler: a rank that stops early leaves the others waiting."""
    warn(repr(exn))
    return False


def check(handler: Handler) -> Handler:
    if not callable(handler):
        raise TypeError(f"handler must be a callable, as warn_and_continue, not {handler!r}")
    if (name := getattr(handler, "__name__", None)) in ("ignore_and_stop", "warn_and_stop"):
        raise ValueError(f"with handler={name} {UNEQUAL}; {_GO_ON}")
    return handler


def consult(handler: Handler, error: Exception) -> None:
    """Return only if `handler` says to continue."""
    if not handler(error):
        raise ShardError(
            f"the handler asked to stop after {describe(error)}, but then {UNEQUAL}; {_GO_ON}"
        ) from error
