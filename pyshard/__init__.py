"""Load WebDataset tar shards into PyTorch without converting them."""

import importlib
import importlib.util
import pkgutil
from typing import TYPE_CHECKING, Any

if not importlib.util.find_spec("pyshard._core"):
    # A source checkout shadows the installed package but has no compiled extension, so the
    # extension is loaded from the installed package.
    __path__ = pkgutil.extend_path(__path__, __name__)
    if not importlib.util.find_spec("pyshard._core"):
        raise ImportError(
            f"pyshard's C++ extension is not built. Run `pip install .` in {__path__[0]}/.."
        )

from pyshard._base.errors import ReadError, ShardError
from pyshard._base.formats import build_info
from pyshard._base.released import keep_old_paths as _keep_old_paths
from pyshard._core import VERSION as __version__

if TYPE_CHECKING:
    from pyshard import transforms
    from pyshard._datasets.dataset import ShardDataset
    from pyshard._datasets.mix import Mix, mix
    from pyshard._datasets.packed import Packed, packed
    from pyshard._datasets.weighted import Weighted, weighted
    from pyshard._engine.collate import collate
    from pyshard._fields import (
        Array,
        Audio,
        Boxes,
        Bytes,
        Column,
        Duration,
        Geometry,
        Image,
        Images,
        Index,
        Joined,
        Json,
        Key,
        Label,
        Mask,
        Seed,
        Size,
        Text,
        Valid,
        Video,
    )
    from pyshard._loading.bucketed_dataset import Buckets, buckets
    from pyshard._loading.iterable import IterableShardDataset
    from pyshard._loading.loader import Loader
    from pyshard._loading.sampler import ShardSampler
    from pyshard._order.blocks import Blocks
    from pyshard._writing.writer import Writer

__all__ = [
    "Array",
    "Audio",
    "Blocks",
    "Boxes",
    "Buckets",
    "Bytes",
    "Column",
    "Duration",
    "Geometry",
    "Image",
    "Images",
    "Index",
    "IterableShardDataset",
    "Joined",
    "Json",
    "Key",
    "Label",
    "Loader",
    "Mask",
    "Mix",
    "Packed",
    "ReadError",
    "Seed",
    "ShardDataset",
    "ShardError",
    "ShardSampler",
    "Size",
    "Text",
    "Valid",
    "Video",
    "Weighted",
    "Writer",
    "__version__",
    "buckets",
    "build_info",
    "collate",
    "mix",
    "packed",
    "transforms",
    "weighted",
]

# Most public names import torch, which takes seconds. They are imported on first use, so that the
# command line starts quickly. Names that are not listed here are fields.
_LAZY_MODULES = {
    "Blocks": "_order.blocks",
    "IterableShardDataset": "_loading.iterable",
    "Loader": "_loading.loader",
    "ShardDataset": "_datasets.dataset",
    "ShardSampler": "_loading.sampler",
    "Buckets": "_loading.bucketed_dataset",
    "Mix": "_datasets.mix",
    "Packed": "_datasets.packed",
    "Weighted": "_datasets.weighted",
    "Writer": "_writing.writer",
    "buckets": "_loading.bucketed_dataset",
    "collate": "_engine.collate",
    "mix": "_datasets.mix",
    "packed": "_datasets.packed",
    "weighted": "_datasets.weighted",
}
_keep_old_paths(__name__)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("accelerate", "lightning", "ray", "transforms", "_fields"):
            return importlib.import_module(f"pyshard.{name}")
        if name not in __all__:
            raise AttributeError(f"module 'pyshard' has no attribute {name!r}")
        module = importlib.import_module(f"pyshard.{_LAZY_MODULES.get(name, '_fields')}")
        value = globals()[name] = getattr(module, name)
        return value


def __dir__() -> list[str]:
    return __all__
