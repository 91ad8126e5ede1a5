"""Detects edits to a transform, quickly enough to check before every batch."""

import enum
import types
from collections.abc import Callable, MutableSequence
from typing import Any

import numpy as np
import torch

# The packages whose steps are compiled from their attributes.
_STEP_PACKAGES = "pyshard.transforms", "torchvision.", "timm.", "open_clip."
_COMPILED_PACKAGES = (*_STEP_PACKAGES, "transformers.", "torch.nn.modules.container")
_MAX_ARRAY_SIZE = 4096  # A larger array is not an argument of any native step.


class Watch:
    """Holds shallow copies of the containers and arrays that a transform is made of.

    It does not look at the attributes of other callables. They are called as they are, so edits to
    them need no recompilation, and they may change their own state on every call.
    """

    def __init__(self, transform: Any) -> None:
        self._containers: list[Any] = []  # Lists and dicts, which one comparison covers.
        self._others: list[tuple[Any, Callable[[Any], object]]] = []
        seen, waiting = set(), [transform]
        while waiting:
            if id(part := waiting.pop()) not in seen:
                seen.add(id(part))
                waiting += self._add(part)
        self._copies = [dict(c) if isinstance(c, dict) else c[:] for c in self._containers]
        self._other_copies = self._copy_others()

    def sees_change(self) -> bool:
        try:
            return self._containers != self._copies or self._copy_others() != self._other_copies
        except (ValueError, RuntimeError):  # An array or a tensor was replaced.
            return True

    def _add(self, part: Any) -> list[Any]:
        """Watch `part`, and return the objects inside it."""
        if isinstance(part, (list, dict)):
            self._containers.append(part)
            return list(part.values() if isinstance(part, dict) else part)
        if isinstance(part, tuple):
            return list(part)
        if isinstance(part, MutableSequence):
            self._others.append((part, list))
            return list(part)
        if isinstance(part, (np.ndarray, torch.Tensor)):
            if np.prod(part.shape) <= _MAX_ARRAY_SIZE:
                self._others.append((part, _values_of))
            return []
        if isinstance(part, (type, types.ModuleType)) or not hasattr(part, "__dict__"):
            return []
        if callable(part) and not type(part).__module__.startswith(_COMPILED_PACKAGES):
            return [vars(part).get("transforms")]  # Its steps decide how it moves pixels.
        return [vars(part)]

    def _copy_others(self) -> list[object]:
        return [copy(part) for part, copy in self._others]


def _values_of(array: Any) -> object:
    return array.tolist()


def settings_of(part: Any) -> object:
    """The steps of a transform and their plain arguments, as a value that can be compared.

    A Watch may report a change that means nothing. This may miss an edit instead: it leaves out
    arrays, which may be in shared memory, and the attributes of the user's own steps.
    """
    if part is None or isinstance(part, (int, float, str, enum.Enum)):
        return part
    if isinstance(part, (list, tuple, torch.nn.Sequential)):
        return [settings_of(item) for item in part]
    if not type(part).__module__.startswith(_STEP_PACKAGES):
        return None
    attributes = getattr(part, "__dict__", {})
    names = (name for name in attributes if not name.startswith("_") and name != "training")
    return type(part), {name: settings_of(attributes[name]) for name in names}
