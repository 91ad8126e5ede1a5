"""Reads the splits of a Megatron Energon dataset, which are in its .nv-meta folder."""

import contextlib
import re
from typing import Any

from pyshard._base.errors import ShardError, ShardNotFoundError
from pyshard._storage import urls
from pyshard._storage.naming.lists import read_json
from pyshard._storage.naming.patterns import check_expansion, expand_braces
from pyshard._storage.storage import Storage

METADATA_NAME = re.compile(r"(?:^|/)\.nv-meta/(?:\.info|split)\.(?:json|yaml)$")
_MAX_YAML_BYTES = 16 << 20


def split_shards(file: str, split: str | None, storage: Storage) -> tuple[str, list[str]] | None:
    """Return the file that defines the splits, and a split's shards without the excluded ones.

    `file` is a path or URL in .nv-meta. The shards are relative to the folder above that. Returns
    None if the dataset defines no splits.
    """
    names = ["split.yaml", "split.json"]
    names.sort(key=lambda name: name not in file.rpartition("/")[2])
    for name in names:
        is_url = urls.is_url(file)
        path = urls.join(file, name) if is_url else f"{file.rpartition('/')[0]}/{name}"
        path = storage.register(path)
        with contextlib.suppress(ShardNotFoundError):
            read = _read_yaml if name.endswith(".yaml") else read_json
            return path, _choose(read(path, storage), split, path)
    return None


def _read_yaml(path: str, storage: Storage) -> Any:
    import yaml  # webdataset requires it.

    if len(content := storage.read_small_file(path)) > _MAX_YAML_BYTES:
        raise ShardError(
            f"this file is over the limit of {_MAX_YAML_BYTES >> 20} MiB for YAML; replace it with "
            "a split.json",
            path,
        )
    try:
        return yaml.load(content, yaml.BaseLoader)  # This creates only strings, lists and dicts.
    except (yaml.YAMLError, RecursionError) as error:
        raise ShardError(f"this file cannot be read as YAML: {error}", path) from None


def _choose(content: Any, split: str | None, path: str) -> list[str]:
    if not isinstance(content, dict) or not isinstance(content.get("split_parts"), dict):
        raise ShardError('this file must list the shards of each split under "split_parts"', path)
    splits = {name: shards for name, shards in content["split_parts"].items() if shards}
    if split is None and len(splits) == 1:
        [split] = splits
    if split not in splits:
        raise ShardError(
            f"this Energon dataset has shards in the splits {list(splits)[:20]}; name one after a "
            f"#, as in '{path}#NAME'. To read all its tars, pass a glob that ends in *.tar",
            path,
        )
    excluded = set(_expand(content.get("exclude") or [], path))
    shards = [name for name in _expand(splits[split], path) if name not in excluded]
    if not shards:
        raise ShardError(f"all shards of the split {split!r} are excluded; use another split", path)
    kept = set(shards)
    if samples := sorted(name for name in excluded if "".join(name.partition(".tar")[:2]) in kept):
        raise ShardError(
            f"this file excludes single samples ({len(samples):,} in all, such as {samples[0]!r}), "
            "but pyshard can only exclude whole shards. Pass the tars of the split "
            f"{split!r} as a list, and leave those samples out with dataset.filter()",
            path,
        )
    return shards


def _expand(patterns: Any, path: str) -> list[str]:
    if not isinstance(patterns, list) or not all(isinstance(each, str) for each in patterns):
        raise ShardError('each split and "exclude" must be a list of shard names', path)
    check_expansion(patterns, path)
    return [name for pattern in patterns for name in expand_braces(pattern)]
