"""What several commands share: options, opening the shards, and formatting numbers."""

import argparse
import contextlib
import importlib
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import pyshard
from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError
from pyshard._base.image_formats import is_image_extension
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.naming.resolver import resolve
from pyshard._storage.options import Options
from pyshard._storage.urls import is_url

if TYPE_CHECKING:
    from pyshard._fields.schema import Fields

# The values of these storage options are parsed as JSON. All others stay strings.
_JSON_OPTIONS = {*Options.names(), "client_options"} - {"disk_cache_dir", "query", "ca_file"}


def add_shards(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shards", nargs="+", metavar="SHARDS", help="tars, URLs, folders, globs or brace patterns"
    )
    parser.add_argument("--cache-dir", metavar="DIR", help="default: $PYSHARD_CACHE_DIR")
    parser.add_argument(
        "--threads", type=integer_between(1, 4096), metavar="N", help="default: all cores"
    )
    parser.add_argument(
        "--storage-option",
        type=_storage_option,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an entry of storage_options, for remote shards; may be repeated",
    )
    add_plugin(parser)


def add_plugin(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        type=_import_plugin,
        action="append",
        metavar="MODULE",
        help="a module that adds an image format to Pillow, such as pillow_jxl; may be repeated",
    )


def _import_plugin(module: str) -> str:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise argparse.ArgumentTypeError(
            f"cannot import {module!r} ({error}). Install the plugin, and pass the name that "
            "`import` takes, such as pillow_jxl"
        ) from None
    return module


def add_output(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument(
        "--quiet",
        dest="show",
        action="store_const",
        const="never",
        default="always",
        help="hide the progress bars",
    )


def add_seed(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--seed",
        type=integer_between(0, 2**63 - 1),
        default=0,
        metavar="N",
        help=f"the random seed for {purpose} (default: 0)",
    )


def add_image(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image", metavar="FIELD", help="the field with the image (default: any image extension)"
    )


def integer_between(minimum: int, maximum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(
                f"must be an integer from {minimum} to {maximum}, not {text!r}"
            )
        return int(text)

    return parse


def positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number greater than 0, not {text!r}")


def local_path(text: str) -> Path:
    if not text or is_url(text):
        raise argparse.ArgumentTypeError(
            "must be a local path. Write the result to a local disk, and upload it afterwards"
        )
    return Path(os.path.expanduser(text))


def _storage_option(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("must have the form KEY=VALUE")
    if key in _JSON_OPTIONS:
        with contextlib.suppress(ValueError):
            return key, json.loads(value)
    return key, value


def open_index(options: argparse.Namespace) -> ShardIndex:
    storage = options.storage
    index = ShardIndex(resolve(options.shards, storage), storage, options.threads, options.show)
    storage.options.check_used(index.names)
    return index


def open_dataset(
    options: argparse.Namespace, fields: "Fields", **keywords: Any
) -> "pyshard.ShardDataset":
    return pyshard.ShardDataset(
        options.shards,
        fields,
        on_bad_shard="salvage",
        cache_dir=options.cache_dir,
        num_threads=options.threads,
        storage_options=dict(options.storage_option),
        **keywords,
    )


def random_samples(size: int, count: int, seed: int) -> Ints:
    """Return up to `count` distinct random indices below `size`.

    With the same seed, a larger count only appends indices to those of a smaller count.
    """
    positions = np.arange(min(count, size))
    return _core.permute(size, seed, positions) if size else positions


def is_image(field: str) -> bool:
    return is_image_extension(field.rpartition(".")[2])


def find_field(index: ShardIndex, option: str, name: str) -> str:
    """Return the file extension in the shards that an option names, so that ".JPG" finds "jpg"."""
    counts = index.native.field_counts()
    for spelling in (name, name.lower().removeprefix(".")):
        if spelling in counts:
            return spelling
    raise ShardError(
        f"no sample has the field {name!r}. Set {option} to one of {sorted(counts)[:20]}"
    )


def image_fields(index: ShardIndex, name: str | None, exclude: str | None = None) -> list[str]:
    """Return the fields that may hold a sample's image, with the most common field first."""
    if not index.size:
        raise ShardError(
            "the shards contain no samples. Run `pyshard check` to see whether they are damaged"
        )
    if name is not None:
        return [find_field(index, "--image", name)]
    counts = index.native.field_counts()
    images = sorted(
        filter(is_image, counts.keys() - {exclude}), key=lambda field: (-counts[field], field)
    )
    if not images:
        raise ShardError(
            "no field of the shards has an image extension. "
            f"Set --image to one of {sorted(counts)[:20]}"
        )
    return [field for field in images if "." not in field] or images[:1]


def caption_fields(index: ShardIndex) -> list[str]:
    counts = index.native.field_counts()
    return [name for name in ("cls", "cls.gz", "txt", "txt.gz") if name in counts]


def format_count(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} PB"
