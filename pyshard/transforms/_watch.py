"""Detects edits to a transform, quickly enough to check before every batch."""

import enum
import operator
import types
from collections.abc import Callable, MutableSequence
from typing import Any

import numpy as np
import torch

from pyshard.transforms._program import STEP_PACKAGES

_COMPILED_PACKAGES = (*STEP_PACKAGES, "transformers.", "torch.nn.modules.container")
_MAX_ARRAY_SIZE = 4096  # No native step takes a larger array as an argument.


class EditWatcher:
    """Detects that a user has edited a transform, so that its C++ version must be rebuilt.

    It keeps shallow copies of the lists, dicts and arrays inside the transform. It ignores the
    attributes of a user's own steps. Those steps are called directly, so an edit to one takes
    effect anyway, and they may change their own state on every call.
    """

    def __init__(self, transform: Any) -> None:
        self._containers: list[Any] = []  # All lists and dicts, so that one `!=` compares them.
        self._others: list[tuple[Any, Callable[[Any], object]]] = []  # Each has a copy function.
        seen, pending = set(), [transform]
        while pending:
            if id(part := pending.pop()) not in seen:
                seen.add(id(part))
                pending += self._add(part)
        self._copies = [dict(c) if isinstance(c, dict) else c[:] for c in self._containers]
        self._other_copies = self._copy_others()

    def sees_change(self) -> bool:
        """Return True if the transform may have been edited since this watcher was created."""
        try:
            return self._containers != self._copies or self._copy_others() != self._other_copies
        except (ValueError, RuntimeError):  # A replaced array or tensor has no single truth value.
            return True

    def _add(self, part: Any) -> list[Any]:
        """Start watching one object of the transform, and return the objects inside it."""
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
                self._others.append((part, operator.methodcaller("tolist")))
            return []
        if isinstance(part, (type, types.ModuleType)) or not hasattr(part, "__dict__"):
            return []
        if callable(part) and not type(part).__module__.startswith(_COMPILED_PACKAGES):
            return [vars(part).get("transforms")]  # Its inner steps may crop, flip or warp.
        return [vars(part)]

    def _copy_others(self) -> list[object]:
        return [copy(part) for part, copy in self._others]


def settings_of(transform: Any) -> object:
    """Return a snapshot of a transform's classes and arguments, to compare for edits later.

    It omits arrays, which may be in shared memory, and a user's own steps. So a comparison may miss
    an edit, whereas an `EditWatcher` may report an edit that has no effect.
    """
    if transform is None or isinstance(transform, (int, float, str, enum.Enum)):
        return transform
    if isinstance(transform, (list, tuple, torch.nn.Sequential)):
        return [settings_of(item) for item in transform]
    if not type(transform).__module__.startswith(STEP_PACKAGES):
        return None
    attributes = getattr(transform, "__dict__", {})
    names = (name for name in attributes if not name.startswith("_") and name != "training")
    return type(transform), {name: settings_of(attributes[name]) for name in names}
