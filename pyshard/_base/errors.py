"""Exceptions, and warnings that point at the user's code."""

import logging
import os
import sys
import warnings
from types import FrameType
from typing import Any

from pyshard._base.released import public

logger = logging.getLogger("pyshard")


@public
class ShardError(Exception):
    """A shard or a sample cannot be read.

    Attributes:
        cause: What is wrong.
        shard: The shard's path, if the error concerns one.
        key: The sample's key, if the error concerns one.
    """

    def __init__(self, cause: str, shard: str | None = None, key: str | None = None) -> None:
        place = [] if shard is None else [shard]
        if key is not None:
            place.append(f"sample {key!r}")
        message = ": ".join([*place, cause])
        # Names from a tar can hold lone surrogates, which a terminal or a log would refuse.
        super().__init__(message.encode(errors="backslashreplace").decode())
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
    warnings.warn(message, UserWarning, stacklevel=level)
