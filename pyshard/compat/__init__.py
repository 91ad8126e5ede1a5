"""webdataset's fluent interface, on pyshard's index and decoder.

Use it as ``from pyshard import compat as wds``. docs/reference/compat.md says what differs.
"""

from typing import TYPE_CHECKING

from pyshard.compat import _refusals
from pyshard.compat._dataset import WebDataset
from pyshard.compat._handlers import (
    ignore_and_continue,
    ignore_and_stop,
    reraise_exception,
    warn_and_continue,
    warn_and_stop,
)
from pyshard.compat._loader import WebLoader
from pyshard.compat._splitters import single_node_only, split_by_node, split_by_worker
from pyshard.compat._writers import ShardWriter, TarWriter

__all__ = [
    "ShardWriter",
    "TarWriter",
    "WebDataset",
    "WebLoader",
    "ignore_and_continue",
    "ignore_and_stop",
    "reraise_exception",
    "single_node_only",
    "split_by_node",
    "split_by_worker",
    "warn_and_continue",
    "warn_and_stop",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise _refusals.no_attribute("pyshard.compat", name)


def __dir__() -> list[str]:
    return __all__
