"""From the options to a dataset, for the commands that decode images."""

import argparse
from typing import TYPE_CHECKING, Any

import pyshard
from pyshard._base.errors import ShardError
from pyshard._cli.members import is_image
from pyshard._index.shard_index import ShardIndex

if TYPE_CHECKING:
    from pyshard._fields.schema import Fields


def named_field(index: ShardIndex, option: str, name: str) -> str:
    found = index.native.field_counts()
    for spelling in (name, name.lower().removeprefix(".")):
        if spelling in found:
            return spelling
    raise ShardError(f"no sample has the field {name!r}; give {option} one of {sorted(found)[:20]}")


def image_fields(index: ShardIndex, name: str | None, besides: str | None = None) -> list[str]:
    """Those that can supply a sample's image, the most common first."""
    if not index.size:
        raise ShardError("these shards hold no samples; `pyshard check` tells if they are damaged")
    if name is not None:
        return [named_field(index, "--image", name)]
    counts = index.native.field_counts()
    images = sorted(
        filter(is_image, counts.keys() - {besides}), key=lambda field: (-counts[field], field)
    )
    if not images:
        raise ShardError(
            f"no field has an image extension; give --image one of {sorted(counts)[:20]}"
        )
    return [field for field in images if "." not in field] or images[:1]


def caption_fields(index: ShardIndex) -> list[str]:
    found = index.native.field_counts()
    return [name for name in ("cls", "cls.gz", "txt", "txt.gz") if name in found]


def dataset_of(
    options: argparse.Namespace, fields: "Fields", **choices: Any
) -> "pyshard.ShardDataset":
    return pyshard.ShardDataset(
        options.shards,
        fields,
        on_bad_shard="salvage",
        cache_dir=options.cache_dir,
        num_threads=options.threads,
        storage_options=dict(options.storage_option),
        **choices,
    )
