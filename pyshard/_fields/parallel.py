"""Writes the code that joins a sample's files when their keys or their tars differ."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pyshard._base.checks import Ints
from pyshard._base.formats import to_bytes
from pyshard._fields.value import decoding_field_class
from pyshard._index.keys import index_chunks
from pyshard._index.shard_index import ShardIndex

_KEYS_TRIED = 16
_MAX_NAMES_SHOWN = 20
# The end of a key that says what a file holds, as in 0/image and 0_img.
_ROLES = re.compile(r"/[^\W\d][\w-]*$"), re.compile(r"[_-][^\W\d_]+$")


def joining_advice(index: ShardIndex, extensions: Mapping[Any, Sequence[str]]) -> str | None:
    """Return advice if no sample has all the fields' files, but other samples have the rest.

    Args:
        extensions: For each field by its name, the extensions in the shards that it reads.
    """
    samples = {name: _samples_with(index, sources) for name, sources in extensions.items()}
    own = next(iter(samples.values()))
    fields, shards = [], _shards_code(index, own)
    for name, sources in extensions.items():
        code = repr(";".join(sources))
        if decoding_field_class(sources[0]) is None:
            code = f"pyshard.Bytes({code})"
        if not np.isin(samples[name], own).any():
            pair = _matching_keys(index, own, samples[name])
            on = _on_code(*pair) if pair else _on_role_code(index, own, samples[name])
            if on is None:
                return None
            if not on and _shards_of(index, own) & _shards_of(index, samples[name]):
                return (
                    "the files of each sample are not next to each other in the tar. Extract it, "
                    "and create it again with `tar --sort=name`"
                )
            code = f"pyshard.Joined({_shards_code(index, samples[name])}, {code}{on})"
        fields.append((name, code))
    if not any(code.startswith("pyshard.Joined") for _, code in fields):
        return None
    if all(isinstance(name, str) for name in extensions):
        schema = "{" + ", ".join(f"{name!r}: {code}" for name, code in fields) + "}"
    else:
        schema = "(" + ", ".join(code for _, code in fields) + ")"
    size = np.diff(index.starts)[sorted(_shards_of(index, own))].sum()
    drop = ', on_missing="drop"' if size > len(own) else ""
    imports = "import operator; " if "operator.methodcaller" in schema else ""
    layout = "are in parallel tars or folders"
    if "functools.partial" in schema:
        imports, layout = f"import functools, re; {imports}", "have different names"
    return (
        f"the files of each sample {layout}, so look them up with "
        f"pyshard.Joined: `{imports}dataset = pyshard.ShardDataset({shards}, {schema}{drop})`. "
        "Your own fields can take the place of the extensions"
    )


def _samples_with(index: ShardIndex, sources: Sequence[str]) -> Ints:
    lacking = index.native.samples_lacking([list(map(to_bytes, sources))])
    return np.delete(np.arange(index.size), lacking)


def _shards_of(index: ShardIndex, samples: Ints) -> set[int]:
    return set(np.flatnonzero(np.diff(np.searchsorted(samples, index.starts))).tolist())


def _matching_keys(index: ShardIndex, own: Ints, others: Ints) -> tuple[str, str] | None:
    """Return the most similar pair of keys, one from each group, that have the same file name."""
    wanted = {key.rpartition("/")[2]: key for key in index.native.keys(own[:_KEYS_TRIED])}
    pairs = (
        (wanted[name], key)
        for chunk in index_chunks(len(others))
        for key in index.native.keys(others[chunk])
        if (name := key.rpartition("/")[2]) in wanted
    )
    return min(pairs, key=lambda p: len({*p[0].split("/")} ^ {*p[1].split("/")}), default=None)


def _on_code(key: str, other: str) -> str:
    """Return the argument of `Joined` that changes the folder of `key` to that of `other`."""
    if key == other:
        return ""
    old, new = ([f"{folder}/" for folder in each.split("/")[:-1]] for each in (key, other))
    for end in (-1, 0):
        while old[1:] and new[1:] and old[end] == new[end]:
            del old[end], new[end]
    # Unlike a lambda, this can be pickled for workers.
    replace = f"operator.methodcaller('replace', {''.join(old)!r}, {''.join(new)!r}, 1)"
    return f", on=pyshard.Key(transform={replace})"


def _on_role_code(index: ShardIndex, own: Ints, others: Ints) -> str | None:
    """Return the argument of `Joined` that changes a key such as 0_img to 0_cap, if keys are so."""
    keys = index.native.keys(own[:_KEYS_TRIED])
    for role in _ROLES:
        endings = {found and found[0] for found in map(role.search, keys)}
        if len(endings) != 1 or not (old := endings.pop()):
            continue
        stems = {key.removesuffix(old) for key in keys}
        for chunk in index_chunks(len(others)):
            for key in index.native.keys(others[chunk]):
                if (new := role.search(key)) and key[: new.start()] in stems:
                    change = f"functools.partial(re.sub, {old + '$'!r}, {new[0]!r})"
                    return f", on=pyshard.Key(transform={change})"
    return None


def _shards_code(index: ShardIndex, samples: Ints) -> str:
    """Return a short argument that names the shards that hold some samples."""
    names = [index.names[shard] for shard in sorted(_shards_of(index, samples))]
    if len(names) == 1:
        return repr(names[0])
    start = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071
    end = os.path.commonprefix([name[len(start) :][::-1] for name in names])[::-1]  # noqa: RUF071
    end = end.lstrip("0123456789")
    middles = [name[len(start) : len(name) - len(end)] for name in names]
    if (first := middles[0]).isdecimal():
        numbers = range(int(first), int(first) + len(names))
        if middles == [str(number).zfill(len(first)) for number in numbers]:
            return repr(f"{start}{{{first}..{middles[-1]}}}{end}")
    if sorted(glob.glob(f"{start}*{end}")) == names:
        return repr(f"{start}*{end}")
    if names[_MAX_NAMES_SHOWN:] and not set("{},") & set("".join(names)):
        return repr(f"{start}{{{','.join(middles)}}}{end}")
    return repr(names)
