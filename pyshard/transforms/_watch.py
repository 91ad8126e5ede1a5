"""Notices that steps were changed in place, quickly enough to ask at every batch."""

import types
from collections.abc import Iterable
from typing import Any

_SHARED = type, types.ModuleType, types.FunctionType
_MOST_PARTS = 10_000


class Watch:
    """It holds shallow copies of the lists and dicts that the steps are made of."""

    def __init__(self, steps: Iterable[Any]) -> None:
        parts: dict[int, Any] = {}
        waiting = list(steps)
        while waiting and len(parts) < _MOST_PARTS:
            part = waiting.pop()
            if isinstance(part, tuple):
                waiting += part
            elif isinstance(part, (list, dict)):
                if id(part) not in parts:
                    parts[id(part)] = part
                    waiting += part.values() if isinstance(part, dict) else part
            elif not isinstance(part, _SHARED):
                waiting.append(getattr(part, "__dict__", ()))
        self._parts = list(parts.values())
        self._copies = [dict(part) if isinstance(part, dict) else part[:] for part in self._parts]

    def sees_change(self) -> bool:
        try:
            return self._parts != self._copies
        except (ValueError, RuntimeError):  # An array or a tensor was replaced.
            return True
