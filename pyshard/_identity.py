"""Digests of Python values and of code, the same in every process. `repr` rounds and abridges."""

import copy
import enum
import functools
import hashlib
import re
import types
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
import PIL.Image
import torch

from pyshard._fields import Field
from pyshard._index.cache import digest

# Their objects are told by their attributes. Others may hold handles, caches or counts.
_PLAIN_PACKAGES = ("pyshard", "torchvision", "timm", "open_clip")
_DEEPEST = 32


def settings_digest(value: Any) -> str:
    """Of a value's content. Functions, and objects of unknown classes, only give their names."""
    return digest(_describe(leaf) for leaf in _leaves(value))


def code_digest(value: Any) -> str:
    """Of the user's functions in a value, with the constants and the helpers that they use."""
    seen: set[int] = set()
    leaves = list(_leaves(value))
    return digest(
        [*_constants(leaves), *(part for leaf in leaves for part in _code_of(leaf, seen))]
    )


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    parts = _parts_of(value) if depth < _DEEPEST else None
    if parts is None:
        yield value if depth < _DEEPEST else type(value)
        return
    yield type(value).__qualname__
    for part in parts:
        yield from _leaves(part, depth + 1)
    yield "end"


def _parts_of(value: Any) -> Iterable[Any] | None:
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, Set):
        return sorted(map(settings_digest, value))
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, Field):
        return sorted(vars(copy.copy(value)).items())  # A copy is without what was compiled.
    is_plain = type(value).__module__.partition(".")[0] in _PLAIN_PACKAGES
    if is_plain and hasattr(value, "__dict__") and not isinstance(value, (enum.Enum, torch.Tensor)):
        return sorted(vars(value).items())
    return None


def _describe(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
        flat = leaf.detach().cpu().contiguous().view(-1).view(torch.uint8)
        return f"{leaf.dtype} {leaf.shape} {_hash(flat.numpy())}"
    if isinstance(leaf, (np.ndarray, np.generic)):
        content = settings_digest(leaf.tolist()) if leaf.dtype.hasobject else _hash(leaf.tobytes())
        return f"{leaf.dtype} {leaf.shape} {content}"
    if isinstance(leaf, PIL.Image.Image):
        return f"{leaf.mode} {leaf.size} {leaf.getpalette()} {_hash(leaf.tobytes())}"
    if isinstance(leaf, (str, bytes)):
        return repr(leaf)
    text = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(leaf))
    return text + settings_digest(leaf.state_dict()) if isinstance(leaf, torch.nn.Module) else text


def _hash(content: Any) -> str:
    return hashlib.blake2b(content, digest_size=12).hexdigest()


def _code_of(leaf: Any, seen: set[int]) -> Iterator[object]:
    if not callable(leaf) or isinstance(leaf, type) or id(leaf) in seen:
        return
    if isinstance(leaf, types.MethodType):
        yield from _constants(getattr(leaf.__self__, "__dict__", {}).values())
        yield from _code_of(leaf.__func__, seen)
        return
    seen.add(id(leaf))
    if not isinstance(leaf, types.FunctionType):
        method = leaf.forward if isinstance(leaf, torch.nn.Module) else leaf.__call__
        yield from _code_of(method, seen) if isinstance(method, types.MethodType) else ()
        return

    used = [*(leaf.__defaults__ or ()), *(leaf.__kwdefaults__ or {}).values()]
    used += [cell.cell_contents for cell in leaf.__closure__ or () if cell != types.CellType()]
    for code in _nested(leaf.__code__):
        yield code.co_code, code.co_names
        yield from _constants(code.co_consts)
        used += [leaf.__globals__[name] for name in code.co_names if name in leaf.__globals__]
    yield from _constants(used)
    for helper in used:
        if isinstance(helper, types.FunctionType) and helper.__module__ == leaf.__module__:
            yield from _code_of(helper, seen)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _nested(inner)


def _constants(values: Iterable[Any]) -> Iterator[str]:
    """Mutable values are passed over: a predicate may well keep notes in them."""
    return (settings_digest(value) for value in values if _is_constant(value))


def _is_constant(value: Any) -> bool:
    if isinstance(value, (tuple, frozenset)):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, (int, float, complex, str, bytes, re.Pattern))
