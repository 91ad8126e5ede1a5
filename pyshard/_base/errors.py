"""Exceptions, and warnings that point at the user's code."""

import logging
import os
import sys
import warnings
from types import FrameType
from typing import Any

from pyshard._base.released import public


def printable(text: str) -> str:
    """Escape control characters and lone surrogates, so that a name is safe to print."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _printable_lines(message: str) -> str:
    """Like `printable`, but keeps line breaks, because a message may quote a traceback."""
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
        cause: What is wrong.
        shard: The shard's path, if the error concerns one.
        key: The sample's key, if the error concerns one.
    """

    def __init__(self, cause: str, shard: str | None = None, key: str | None = None) -> None:
        place = [] if shard is None else [printable(shard)]
        if key is not None:
            place.append(f"sample {key!r}")
        super().__init__(": ".join([*place, _printable_lines(cause)]))
        self.cause = cause
        self.shard = shard
        self.key = key

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.shard, self.key)


class ReadError(ShardError):
    """The bytes could not be had. The sample itself may be good, so it is never replaced."""


class TransientError(ReadError):
    """A server or a file system went on failing for as long as it was tried. It may recover."""


class ShardNotFoundError(ReadError, FileNotFoundError):
    """A shard does not exist, or a pattern matches none."""


class MissingShardsError(ShardNotFoundError):
    """Some of several shards do not exist."""

    missing: frozenset[str | None] = frozenset()

    @classmethod
    def of(cls, errors: list[ShardNotFoundError], total: int) -> "MissingShardsError":
        first, *others = errors
        names = ", ".join(os.path.basename(error.shard or "") for error in others[:3])
        cause = f"{first.cause}. {len(errors):,} of the {total:,} shards are missing"
        if len(errors) == total:
            cause += "; check the folder, the number of digits and the ending"
        else:
            cause += f" (also {names}{', ...' * bool(others[3:])})" * bool(others)
            cause += "; fetch them, or take those that are there, by their folder, a glob or a list"
        error = cls(cause, first.shard)
        error.missing = frozenset(each.shard for each in errors)
        return error


class OutOfMemoryError(ReadError, MemoryError):
    """The system refused memory."""


class DataError(ShardError):
    """Bytes make no sense. Whoever knows their shard and key adds those."""


class TransformError(ValueError):
    """A user's transform is wrong for every sample, so replacing the sample would not help."""


class CancelledError(RuntimeError):
    """Work was stopped before it gave its result."""


def describe(error: BaseException) -> str:
    return error.cause if isinstance(error, ShardError) else f"{type(error).__name__}: {error}"


def warn(message: str) -> None:
    """Warn, naming the nearest line outside this package."""
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(_printable_lines(message), UserWarning, stacklevel=level)
