"""The package's exceptions, its logger, and warnings that point at the user's code."""

import contextvars
import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from pyshard._base.released import public

T = TypeVar("T")
_Location: TypeAlias = tuple[str, int, dict[str, Any]]  # A file, a line and the module's globals.

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_submitted_from = contextvars.ContextVar[_Location]("submitted_from")


def printable(text: str) -> str:
    """Escape control characters and lone surrogates, so that a name is safe to print."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _printable_lines(message: str) -> str:
    """Escape control characters except line breaks, because a message may quote a traceback."""
    return "\n".join(map(printable, message.split("\n")))


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = _printable_lines(record.getMessage()), ()
    return True


logger = logging.getLogger("pyshard")
logger.addFilter(_escape_record)


@public
class ShardError(Exception):
    """A shard or a sample cannot be read.

    Attributes:
        cause: A description of the problem, without the shard and the key.
        shard: The shard's path, if the error concerns one.
        key: The sample's key, if the error concerns one.
    """

    def __init__(self, cause: str, shard: str | None = None, key: str | None = None) -> None:
        location = [] if shard is None else [printable(shard)]
        if key is not None:
            location.append(f"sample {key!r}")
        super().__init__(": ".join([*location, _printable_lines(cause)]))
        self.cause = cause
        self.shard = shard
        self.key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.shard, self.key)


@public
class ReadError(ShardError):
    """Reading from storage failed. The sample may be valid, so `on_error` does not apply.

    The shard is missing or has changed, a disk, a server or a `pipe:` command has failed, or
    memory has run out. A sample that cannot be decoded raises a `ShardError` that is not a
    `ReadError`.
    """


class TransientError(ReadError):
    """A server or a file system failed on every retry, but it may recover later."""


class ShardNotFoundError(ReadError, FileNotFoundError):
    """A shard does not exist, or a pattern matches no files."""


class StreamError(ReadError, OSError):
    """`pyshard.compat` cannot open or read a stream. Programs for webdataset expect an OSError."""


class MissingShardsError(ShardNotFoundError):
    """One or more shards in a list do not exist. `missing` holds their names."""

    missing: frozenset[str | None] = frozenset()

    @classmethod
    def of(cls, errors: list[ShardNotFoundError], total: int) -> "MissingShardsError":
        first, *others = errors
        names = ", ".join(os.path.basename(error.shard or "") for error in others[:3])
        cause = f"{first.cause}. {len(errors):,} of the {total:,} shards are missing"
        if len(errors) == total:
            cause += "; check the folder, the number of digits and the file extension"
        else:
            cause += f" (also {names}{', ...' * bool(others[3:])})" * bool(others)
            cause += "; download them, or open the existing ones with a folder, a glob or a list"
        error = cls(cause, first.shard)
        error.missing = frozenset(each.shard for each in errors)
        return error


class OutOfMemoryError(ReadError, MemoryError):
    """Memory for reading or decoding a sample could not be allocated."""


class DataError(ShardError):
    """A file inside a tar cannot be decoded. The caller adds the shard and the sample's key."""


class NeedsPillowError(DataError):
    """A native job has left its image to Pillow. See Note [JPEG without libjpeg]."""


class TransformError(ValueError):
    """A transform is set up so that it would fail on every sample. `on_error` cannot skip this."""


class CancelledError(RuntimeError):
    """A background task was cancelled before it produced its result."""


def describe(error: BaseException) -> str:
    """Return the text of an exception, for quoting it in another error message."""
    return error.cause if isinstance(error, ShardError) else f"{type(error).__name__}: {error}"


def warn(message: str) -> None:
    """Issue a UserWarning that is attributed to the nearest caller outside this package."""
    file, line, namespace = _user_location()
    module = namespace.get("__name__", "<string>")
    already_shown = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(
        _printable_lines(message), UserWarning, file, line, module, already_shown
    )


def with_callers_location(call: Callable[[], T]) -> Callable[[], T]:
    """Wrap a function for another thread, so its warnings name the user's line that started it."""
    context = contextvars.Context()
    context.run(_submitted_from.set, _user_location())
    return functools.partial(context.run, call)


def _user_location() -> _Location:
    if location := _submitted_from.get(None):
        return location
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_globals
