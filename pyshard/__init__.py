"""Load WebDataset tar shards, as they are, into PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from pyshard._build_info import build_info
from pyshard._core import VERSION as __version__
from pyshard._errors import ShardError

if TYPE_CHECKING:
    from pyshard import transforms
    from pyshard._blocks import Blocks
    from pyshard._collate import collate
    from pyshard._dataset import ShardDataset
    from pyshard._fields import Array, Bytes, Geometry, Json, Key, Label, Text, Valid
    from pyshard._image import Image
    from pyshard._iterable import IterableShardDataset
    from pyshard._loader import Loader
    from pyshard._mix import mix
    from pyshard._sampler import ShardSampler

__all__ = [
    "Array",
    "Blocks",
    "Bytes",
    "Geometry",
    "Image",
    "IterableShardDataset",
    "Json",
    "Key",
    "Label",
    "Loader",
    "ShardDataset",
    "ShardError",
    "ShardSampler",
    "Text",
    "Valid",
    "__version__",
    "build_info",
    "collate",
    "mix",
    "transforms",
]

# Most import torch, which takes seconds. They load on first use, so the command line starts fast.
_HOMES = {
    **dict.fromkeys(
        ["Array", "Bytes", "Geometry", "Json", "Key", "Label", "Text", "Valid"], "_fields"
    ),
    "Blocks": "_blocks",
    "Image": "_image",
    "IterableShardDataset": "_iterable",
    "Loader": "_loader",
    "ShardDataset": "_dataset",
    "ShardSampler": "_sampler",
    "collate": "_collate",
    "mix": "_mix",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("lightning", "transforms"):
            return importlib.import_module(f"pyshard.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'pyshard' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"pyshard.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
