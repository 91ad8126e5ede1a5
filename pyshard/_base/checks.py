"""Common types of arguments, and checks whose errors name the argument and its valid values."""

import operator
from collections.abc import Callable, Collection
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Transform: TypeAlias = Callable[[Any], Any]

T = TypeVar("T")


def integer(name: str, value: Any, minimum: int, maximum: int = 2**62) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    if number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {number}")
    return number


def optional_integer(name: str, value: Any, minimum: int, maximum: int = 2**62) -> int | None:
    return None if value is None else integer(name, value, minimum, maximum)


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
    """Return True for a pandas Series or DataFrame whose row labels are not 0, 1, 2 and so on."""
    return hasattr(values, "iloc") and not np.array_equal(values.index, np.arange(len(values)))


def positional(name: str, values: Any) -> None:
    """Raise if `values` has pandas row labels, since rows are matched to samples by position."""
    if has_own_index(values):
        raise ValueError(
            f"{name} is a {type(values).__name__} with its own index, which starts with "
            f"{values.index[:3].tolist()}, but its rows are matched to samples by position. If "
            "they are in the dataset's order, pass its .to_numpy(). If the index holds the "
            "samples' keys, pass its .loc[list(dataset.keys())].to_numpy(). If the rows were "
            "sorted or shuffled, pass its .sort_index().to_numpy()"
        )
