"""Digests of a user's functions and of the values that they read, for cached results.

The search starts at the functions, and follows their globals, closures and bound arguments. Of an
object or a config dict it follows only the names that occur in the code, so that an unrelated
setting does not invalidate a result. It cannot see everything, such as the content of a file.
`Pieces` covers the rest by evaluating some samples again.
"""

import contextlib
import datetime
import dis
import enum
import functools
import inspect
import numbers
import pathlib
import re
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from pyshard._datasets.digests import settings_digest
from pyshard._storage.cache import digest

_Route: TypeAlias = tuple[object, ...]  # How a value is reached from one of the functions.
_Parts: TypeAlias = Iterator[tuple[object, Any]]

_SCALARS = (
    *(type(None), numbers.Number, np.bool_, str, bytes, range, enum.Enum, torch.dtype),
    *(pathlib.PurePath, datetime.date, datetime.timedelta),
)
_ARRAYS = np.ndarray, torch.Tensor
_COLLECTIONS = list, tuple, set, frozenset, dict
_IMPLICIT_NAMES = "__call__", "__contains__", "__getitem__", "__wrapped__", "forward"
_GPU_NAME = re.compile(r"cuda:\d+")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib"), "<frozen"

_MAX_ROUTE_LENGTH = 16
_MAX_NESTING = 4
_MAX_CONFIG_ITEMS = 1000
# Of a larger collection or array, only the size counts. Hashing it would slow down every launch.
_MAX_ITEMS = 100_000
_MAX_ARRAY_ELEMENTS = 1 << 24


def code_digests(functions: list[Any]) -> dict[_Route, str]:
    """A digest for each function that these call, and for each value that they read."""
    search = _Search(functions)
    return {route: _content(value, _MAX_NESTING) for route, value in search.values.items()}


class _Search:
    def __init__(self, roots: list[Any]) -> None:
        self.values: dict[_Route, Any] = {}
        self._names = dict.fromkeys(_IMPLICIT_NAMES)
        self._root_modules = {
            getattr(root.func if isinstance(root, functools.partial) else root, "__module__", None)
            for root in roots
        }
        self._visited: dict[int, Any] = {}
        # A helper may read an attribute of an object that only its caller names, so the search is
        # repeated until it finds no new names.
        known = 0
        while known < len(self._names):
            known, self.values, self._visited = len(self._names), {}, {}
            for number, root in enumerate(roots):
                self._visit((number,), root)

    def _visit(self, route: _Route, value: Any) -> None:
        if isinstance(value, (*_SCALARS, *_ARRAYS, re.Pattern)):
            self.values[route] = value
        elif id(value) not in self._visited and len(route) < _MAX_ROUTE_LENGTH:
            self._visited[id(value)] = value
            for name, part in list(self._parts(route, value)):
                self._visit((*route, name), part)

    def _parts(self, route: _Route, value: Any) -> _Parts:
        if isinstance(value, functools.partial):
            yield from enumerate((value.func, *value.args))
            yield from value.keywords.items()
        elif isinstance(value, types.MethodType):
            yield from enumerate((value.__func__, value.__self__))
        elif isinstance(value, types.BuiltinMethodType):  # Such as `blocked.__contains__`.
            yield from enumerate((value.__qualname__, value.__self__))
        elif isinstance(value, property):
            yield "getter", value.fget
        elif isinstance(value, types.FunctionType):
            yield from self._parts_of_function(value)
            yield from self._attributes(value)
        elif entries := self._named_entries(value):
            yield from entries
        elif isinstance(value, _COLLECTIONS):
            self.values[route] = value
            if len(value) <= _MAX_CONFIG_ITEMS and not isinstance(value, (set, frozenset)):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                yield from ((name, item) for name, item in items if callable(item))
        else:
            yield from self._attributes(value)

    def _parts_of_function(self, function: types.FunctionType) -> _Parts:
        if _is_from_library(function) and function.__module__ not in self._root_modules:
            yield "name", function.__qualname__
            return
        codes = list(_nested(function.__code__))
        constants = [c for code in codes for c in code.co_consts if c is not function.__doc__]
        instructions = [(code.co_code, code.co_names) for code in codes]
        yield "code", digest([instructions, *(_content(c, _MAX_NESTING) for c in constants)])

        steps = [step for code in codes for step in dis.get_instructions(code)]
        attributes = [step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")]
        self._names.update(dict.fromkeys(attributes + [c for c in constants if isinstance(c, str)]))

        yield from enumerate(function.__defaults__ or ())
        yield from (function.__kwdefaults__ or {}).items()
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield ("closure", name), cell.cell_contents
        for name in dict.fromkeys(step.argval for step in steps if step.opname == "LOAD_GLOBAL"):
            yield ("global", name), function.__globals__.get(name)

    def _named_entries(self, value: Any) -> list[tuple[str, Any]]:
        """The entries of a config that the code names. A lookup table has none."""
        entries = []
        if isinstance(value, Mapping):
            with contextlib.suppress(Exception):  # A mapping of another package may refuse a key.
                names = self._names if len(value) <= _MAX_CONFIG_ITEMS else ()
                entries = [(name, value[name]) for name in names if name in value]
        return entries

    def _attributes(self, owner: Any) -> _Parts:
        """The attributes that the code names. No property of the object is run."""
        for name in self._names:
            found = inspect.getattr_static(owner, name, None)
            if isinstance(found, types.MemberDescriptorType):  # A slot.
                found = getattr(owner, name, None)
            if found is not None:
                yield ("attribute", name), found


def _is_from_library(function: types.FunctionType) -> bool:
    file = function.__code__.co_filename
    is_installed = "site-packages" in file or "dist-packages" in file
    is_ours = str(function.__module__).partition(".")[0] == "pyshard"
    return is_installed or is_ours or file.startswith(_STANDARD_LIBRARY)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _nested(inner)


def _content(value: Any, depth: int) -> str:
    """A description that is the same in every process."""
    if isinstance(value, str) and _GPU_NAME.fullmatch(value):
        return "a GPU"  # Each rank has its own, and they should still share the result.
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if isinstance(value, _ARRAYS):
        is_small = np.prod(value.shape) <= _MAX_ARRAY_ELEMENTS
        has_data = not getattr(value, "is_meta", False)
        return settings_digest(value) if is_small and has_data else repr(value.shape)
    if not isinstance(value, _COLLECTIONS) or depth == 0:
        return type(value).__qualname__
    if len(value) > _MAX_ITEMS:
        return f"{len(value)} items"
    items = value.items() if isinstance(value, dict) else value
    contents = [_content(item, depth - 1) for item in items]
    return digest(contents if isinstance(value, (list, tuple)) else sorted(contents))
