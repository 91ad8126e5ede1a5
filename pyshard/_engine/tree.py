"""Walks the containers that a batch is made of."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any


def map_leaves(value: Any, change: Callable[[Any], Any], is_leaf: Callable[[Any], bool]) -> Any:
    """A copy of `value` with each leaf changed. Whatever else is no container stays as it is."""
    if isinstance(value, (str, bytes)):
        return value
    if is_leaf(value):
        return change(value)
    if isinstance(value, (list, tuple)):
        return rebuild(value, [map_leaves(item, change, is_leaf) for item in value])
    if isinstance(value, Mapping):
        changed = {name: map_leaves(item, change, is_leaf) for name, item in value.items()}
        if not isinstance(value, MutableMapping):
            return changed
        value = copy.copy(value)
        for name, item in changed.items():  # transformers' ModelOutput refuses update().
            value[name] = item
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                item = map_leaves(getattr(value, field.name), change, is_leaf)
                object.__setattr__(value, field.name, item)  # It may be frozen.
    return value


def rebuild(like: Sequence[Any], items: list[Any]) -> Any:
    """`items` in the kind of sequence that `like` is."""
    if hasattr(like, "_fields"):
        return type(like)(*items)
    return tuple(items) if isinstance(like, tuple) else items
