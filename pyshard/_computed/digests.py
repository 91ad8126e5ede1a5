"""Hashes settings and user code, to detect when cached results of `filter` or `values` are stale.

Each hash, or digest, is the same in every process. `repr` is not enough for that, because it rounds
numbers, abbreviates arrays and includes addresses.
"""

import contextlib
import dataclasses
import datetime
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import os
import pathlib
import re
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import PIL.Image
import torch

from pyshard._fields.field import Field
from pyshard._fields.schema import identity_of
from pyshard._storage.cache import digest

_Route: TypeAlias = tuple[object, ...]  # How a value is reached from one of the functions.
_Parts: TypeAlias = Iterator[tuple[object, Any]]

# Objects from these packages are identified by their attributes. The attributes of other objects
# may include handles, caches or counters.
_PLAIN_PACKAGES = ("pyshard.transforms", "torchvision.", "timm.", "open_clip.")
_MAX_SETTINGS_ITEMS = 10_000

_SCALARS = (
    *(type(None), numbers.Number, np.bool_, str, bytes, range, enum.Enum, torch.dtype),
    *(pathlib.PurePath, datetime.date, datetime.timedelta),
)
_ARRAYS = np.ndarray, torch.Tensor
_COLLECTIONS = list, tuple, set, frozenset, dict
_IMPLICIT_NAMES = "__call__", "__contains__", "__getitem__", "__wrapped__", "forward"
_ATTRIBUTE_READS = "LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"
_GPU_NAME = re.compile(r"cuda:\d+")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib"), "<frozen"

_MAX_ROUTE_LENGTH = 16
_MAX_NESTING = 4
_MAX_SEARCHED_ITEMS = 1000
# A larger collection or array is identified only by its size, because hashing it would slow down
# every launch.
_MAX_ITEMS = 100_000
_MAX_ARRAY_ELEMENTS = 1 << 24


def settings_digest(value: Any) -> str:
    """Hash a value by its content, such as a transform by its settings.

    Functions, and objects of unknown classes, contribute only their `repr` without its memory
    address.
    """
    return digest(map(_describe_leaf, _leaves(value, {})))


def callables_in(settings: Any) -> list[Any]:
    """Return the functions nested in a settings object, so that their code can be hashed too."""
    return [leaf for leaf in _leaves(settings, {}) if callable(leaf)]


def _leaves(value: Any, ancestors: dict[int, Any]) -> Iterator[Any]:
    if id(value) in ancestors:
        yield "a cycle"
    elif (children := _children(value)) is None:
        yield value
    else:
        ancestors[id(value)] = value
        yield type(value).__qualname__
        for child in children:
            yield from _leaves(child, ancestors)
        yield "end"
        del ancestors[id(value)]


def _children(value: Any) -> Iterable[Any] | None:
    if isinstance(value, (set, frozenset)):
        return [sorted(map(repr, value))]
    if isinstance(value, (list, tuple, dict)) and len(value) <= _MAX_SETTINGS_ITEMS:
        return value.items() if isinstance(value, dict) else value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, Field):
        return [identity_of(value)]
    is_plain = type(value).__module__.startswith(_PLAIN_PACKAGES)
    if is_plain and hasattr(value, "__dict__") and not isinstance(value, (enum.Enum, torch.Tensor)):
        return sorted(vars(value).items())
    return None


def _describe_leaf(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_quantized:
        values = leaf.float() if leaf.is_floating_point() and leaf.itemsize < 4 else leaf
        return f"{leaf.dtype} {_describe_leaf(values.numpy(force=True))}"
    if isinstance(leaf, (np.ndarray, np.generic)):
        content = settings_digest(leaf.tolist()) if leaf.dtype.hasobject else _hash(leaf.tobytes())
        return f"{leaf.dtype} {leaf.shape} {content}"
    if isinstance(leaf, PIL.Image.Image):
        return f"{leaf.mode} {leaf.size} {leaf.getpalette()} {_hash(leaf.tobytes())}"
    if isinstance(leaf, (str, bytes)):
        return repr(leaf)
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(leaf))
    return text + settings_digest(leaf.state_dict()) if isinstance(leaf, torch.nn.Module) else text


def _hash(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=12).hexdigest()


def code_digests(functions: list[Any]) -> dict[_Route, str]:
    """Hash the code that `functions` call and the values that they read, each one separately.

    These are found through the functions' globals, imports, closures and arguments. Only the
    attributes that the code mentions are hashed, so that an unrelated setting does not invalidate a
    cached result. A list or dict is hashed whole, because any item could be used. Some inputs
    cannot be found, such as the content of a file, so `ChunkedComputation` also recomputes a few
    samples and compares the results.
    """
    search = _Search(functions)
    return {route: _content(value, _MAX_NESTING) for route, value in search.values.items()}


class _Search:
    """Collects the code and the values that some functions use, directly or through other code."""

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
        if _is_data(value):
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
        elif value is os.getenv:
            yield "environ", os.environ
        elif isinstance(value, types.FunctionType):
            yield from self._parts_of_function(value)
            yield from self._attributes(value)
        elif (
            value is os.environ
        ):  # The variables that the code does not name differ at each launch.
            yield from ((name, value[name]) for name in self._names if name in value)
        else:
            if isinstance(value, (*_COLLECTIONS, Mapping)):
                yield from self._items(route, value)
            if type(value) not in _COLLECTIONS:
                yield from self._attributes(value)

    def _parts_of_function(self, function: types.FunctionType) -> _Parts:
        if _is_from_library(function) and function.__module__ not in self._root_modules:
            yield "name", function.__qualname__
            return
        codes = list(_nested(function.__code__))
        constants = [c for code in codes for c in code.co_consts if c is not function.__doc__]
        instructions = [(code.co_code, code.co_names) for code in codes]
        yield "code", digest([instructions, *(_content(c, _MAX_NESTING) for c in constants)])

        ops = [op for code in codes for op in dis.get_instructions(code)]
        attributes = [op.argval for op in ops if op.opname in _ATTRIBUTE_READS]
        self._names.update(dict.fromkeys(attributes + [c for c in constants if isinstance(c, str)]))

        yield from enumerate(function.__defaults__ or ())
        yield from (function.__kwdefaults__ or {}).items()
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield ("closure", name), cell.cell_contents
        for name in dict.fromkeys(op.argval for op in ops if op.opname == "LOAD_GLOBAL"):
            yield ("global", name), function.__globals__.get(name)
        yield from _imports(ops, function.__globals__)

    def _items(self, route: _Route, collection: Any) -> _Parts:
        """Record a list or dict to be hashed, and yield the items to search for more code."""
        if not isinstance(collection, _COLLECTIONS):
            collection = _as_dict(collection)
        self.values[route] = collection
        if len(collection) > _MAX_SEARCHED_ITEMS or isinstance(collection, (set, frozenset)):
            return
        if isinstance(collection, dict):
            for key in sorted(collection, key=lambda key: _content(key, _MAX_NESTING)):
                # A named entry still counts if the function changes another, such as a counter.
                if key in self._names or not _is_data(collection[key]):
                    yield key, collection[key]
        else:
            yield from ((n, item) for n, item in enumerate(collection) if not _is_data(item))

    def _attributes(self, owner: Any) -> _Parts:
        """Yield an object's attributes that the user's code names, without running properties."""
        for name in self._names:
            found = inspect.getattr_static(owner, name, None)
            if isinstance(found, types.MemberDescriptorType):  # The attribute is in __slots__.
                found = getattr(owner, name, None)
            if found is not None:
                yield ("attribute", name), found


def _imports(ops: list[dis.Instruction], namespace: dict[str, Any]) -> _Parts:
    """Import and yield the modules that a function imports in its body.

    The function's hash is then the same before and after its first call.
    """
    ops = [op for op in ops if op.opname != "EXTENDED_ARG"]
    for level, names, op in zip(ops, ops[1:], ops[2:], strict=False):
        if op.opname == "IMPORT_NAME":
            with contextlib.suppress(Exception):  # The function may not need this module.
                module = __import__(op.argval, namespace, None, names.argval, level.argval)
                yield ("import", module.__name__), module


def _is_data(value: Any) -> bool:
    """Return whether a value is plain data, which contains no functions or objects to search."""
    return isinstance(value, (*_SCALARS, *_ARRAYS, re.Pattern)) or _is_columnar(value)


def _is_columnar(value: Any) -> bool:
    """Return whether a value is a pandas or Arrow array, index or table."""
    package = str(type(value).__module__).partition(".")[0]
    return package in ("pandas", "pyarrow") and hasattr(value, "__array__")


def _as_dict(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copy a mapping into a dict for hashing, without the entries that raise when they are read.

    A large mapping gives an empty dict, because it may load each value from a disk.
    """
    entries = {}
    with contextlib.suppress(Exception):
        for key in mapping if len(mapping) <= _MAX_SEARCHED_ITEMS else ():
            with contextlib.suppress(Exception):
                entries[key] = mapping[key]
    return entries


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
    """Return a string that stands for a value in a hash, looking `depth` levels into containers."""
    if isinstance(value, str) and _GPU_NAME.fullmatch(value):
        return "a GPU"  # Ranks use different GPUs, but should still share the result.
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, re.Pattern):
        return repr((value.pattern, value.flags))
    if isinstance(value, _ARRAYS):
        is_small = np.prod(value.shape) <= _MAX_ARRAY_ELEMENTS
        has_data = not getattr(value, "is_meta", False)
        return settings_digest(value) if is_small and has_data else repr(value.shape)
    if _is_columnar(value):
        is_small = np.prod(getattr(value, "shape", len(value))) <= _MAX_ARRAY_ELEMENTS
        return digest(map(_column_content, _columns(value))) if is_small else f"{len(value)} rows"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if not isinstance(value, _COLLECTIONS) or depth == 0:
        return type(value).__qualname__
    if len(value) > _MAX_ITEMS:
        return f"{len(value)} items"
    items = value.items() if isinstance(value, dict) else value
    contents = [_content(item, depth - 1) for item in items]
    return digest(contents if isinstance(value, (list, tuple)) else sorted(contents))


def _columns(value: Any) -> list[Any]:
    """Return the columns of pandas or Arrow data, together with their names and row labels."""
    if hasattr(value, "column_names"):
        return [value.column_names, *value.columns]
    if hasattr(value, "columns"):
        return [*value.axes, *(column for _, column in value.items())]
    return [*getattr(value, "axes", ()), value]


def _column_content(column: Any) -> str:
    array = np.asarray(column)
    is_nested = array.dtype.hasobject and any(isinstance(c, (np.ndarray, set)) for c in array[:100])
    return _content(array.tolist() if is_nested else array, _MAX_NESTING)
