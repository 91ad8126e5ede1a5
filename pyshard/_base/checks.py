"""Checks of arguments, with errors that name the argument and what would work."""

import operator
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

from pyshard._base.errors import warn

T = TypeVar("T")


def integer(name: str, value: Any, least: int, most: int = 2**62) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if number > most:
        raise ValueError(f"{name} must be at most {most}, not {number}")
    return number


def optional_integer(name: str, value: Any, least: int, most: int = 2**62) -> int | None:
    return None if value is None else integer(name, value, least, most)


def thread_count(value: Any) -> int | None:
    return optional_integer("num_threads", value, 1, 4096)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: T, choices: Collection[Any]) -> T:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def optional_callable(name: str, value: T) -> T:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a callable or None, not {value!r}")
    return value


def warn_if_labelled(name: str, values: Any) -> None:
    """Of values for each sample in turn. A pandas Series looks as if its index counted."""
    if hasattr(values, "iloc") and not np.array_equal(values.index, np.arange(len(values))):
        warn(
            f"{name} must be in the dataset's order, and the index of a Series is ignored. To "
            "match by key, use dataset.values(pyshard.Column(frame, ...)); else pass to_numpy()"
        )
