"""Digests of Python values and of code, the same in every process. `repr` rounds and abridges."""

import dis
import enum
import functools
import hashlib
import inspect
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import PIL.Image
import torch

from pyshard._fields.field import Field
from pyshard._storage.cache import digest

# Their objects are told by their attributes. Others may hold handles, caches or counts.
_PLAIN_PACKAGES = ("pyshard.transforms", "torchvision.", "timm.", "open_clip.")
_MOST_ITEMS = 10_000


def settings_digest(value: Any) -> str:
    """Of a value's content. Functions, and objects of unknown classes, only give their names."""
    return digest(map(_describe, _leaves(value, {})))


def code_digest(function: Any, settings: Any) -> str:
    """Of a function and those in `settings`, with the constants and the helpers that they use."""
    seen: set[int] = set()
    return digest(part for f in (function, *_leaves(settings, {})) for part in _code_of(f, seen))


def _leaves(value: Any, within: dict[int, Any]) -> Iterator[Any]:
    if id(value) in within:
        yield "a cycle"
    elif (parts := _parts_of(value)) is None:
        yield value
    else:
        within[id(value)] = value
        yield type(value).__qualname__
        for part in parts:
            yield from _leaves(part, within)
        yield "end"
        del within[id(value)]


def _parts_of(value: Any) -> Iterable[Any] | None:
    if isinstance(value, (set, frozenset)):
        return [sorted(map(repr, value))]
    if isinstance(value, (list, tuple, dict)) and len(value) <= _MOST_ITEMS:
        return value.items() if isinstance(value, dict) else value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, Field):
        return [value._identity()]
    is_plain = type(value).__module__.startswith(_PLAIN_PACKAGES)
    if is_plain and hasattr(value, "__dict__") and not isinstance(value, (enum.Enum, torch.Tensor)):
        return sorted(vars(value).items())
    return None


def _describe(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_quantized:
        values = leaf.float() if leaf.is_floating_point() and leaf.itemsize < 4 else leaf
        return f"{leaf.dtype} {_describe(values.numpy(force=True))}"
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


def _code_of(function: Any, seen: set[int], given: tuple[Any, ...] = ()) -> Iterator[object]:
    """`given` are the arguments that are bound to it, such as self."""
    if isinstance(function, functools.partial):
        yield from _code_of(function.func, seen, (*function.args, *function.keywords.values()))
    elif isinstance(function, types.MethodType):
        yield from _code_of(function.__func__, seen, (function.__self__, *given))
    elif not isinstance(function, types.FunctionType):
        name = "forward" if isinstance(function, torch.nn.Module) else "__call__"
        if isinstance(method := getattr(type(function), name, None), types.FunctionType):
            yield from _code_of(method, seen, (function, *given))
    elif id(function) not in seen:
        seen.add(id(function))
        codes = list(_nested(function.__code__))
        used = _used_by(function, codes, given)
        yield from ((code.co_code, code.co_names) for code in codes)
        constants = [
            c for code in codes for c in code.co_consts if c is not function.__doc__
        ] + used
        yield from map(settings_digest, filter(_is_constant, constants))
        for helper in used:
            if isinstance(helper, types.FunctionType) and helper.__module__ == function.__module__:
                yield from _code_of(helper, seen, given)


def _used_by(function: Any, codes: list[types.CodeType], given: tuple[Any, ...]) -> list[Any]:
    """What it takes from outside, with attributes. What it assigns, as a count, is left out."""
    steps = [step for code in codes for step in dis.get_instructions(code)]
    assigned = {
        s.argval for s in steps if s.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
    }

    def loaded(*operations: str) -> list[str]:
        return [s.argval for s in steps if s.opname in operations and s.argval not in assigned]

    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    used = [*given, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    used += [c.cell_contents for name, c in cells if name not in assigned and c != types.CellType()]
    used += map(function.__globals__.get, loaded("LOAD_GLOBAL"))
    names = dict.fromkeys(loaded("LOAD_ATTR", "LOAD_METHOD"))
    return used + [inspect.getattr_static(owner, name, None) for owner in used for name in names]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _nested(inner)


def _is_constant(value: Any) -> bool:
    """Mutable values are passed over: a predicate may well keep notes in them."""
    if isinstance(value, (tuple, frozenset)):
        return len(value) <= _MOST_ITEMS and all(map(_is_constant, value))
    return isinstance(value, (int, float, complex, str, bytes, re.Pattern, np.number))
