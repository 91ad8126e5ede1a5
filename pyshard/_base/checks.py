"""Checks of arguments, with errors that name the argument and what would work."""

import operator
from collections.abc import Collection
from typing import Any, TypeVar

import numpy as np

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


def has_own_index(values: Any) -> bool:
    """True for a pandas Series or DataFrame whose index is not 0, 1, 2 and so on."""
    return hasattr(values, "iloc") and not np.array_equal(values.index, np.arange(len(values)))


def positional(name: str, values: Any) -> None:
    """Check values that are matched to samples by position, which would ignore a pandas index."""
    if has_own_index(values):
        raise ValueError(
            f"{name} is a {type(values).__name__} with its own index, which starts with "
            f"{values.index[:3].tolist()}, but its rows are matched to samples by position. If "
            "they are in the dataset's order, pass its .to_numpy(). If the index holds the "
            "samples' keys, pass its .loc[list(dataset.keys())].to_numpy(). If the rows were "
            "sorted or shuffled, pass its .sort_index().to_numpy()"
        )
