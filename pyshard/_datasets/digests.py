"""Digests of Python values that are the same in every process. `repr` rounds and abridges."""

import enum
import functools
import hashlib
import re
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


def callables_in(settings: Any) -> list[Any]:
    """The functions and other callables in a value, which `settings_digest` knows only by name."""
    return [leaf for leaf in _leaves(settings, {}) if callable(leaf)]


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
