"""What a shell's `dir/*` brings along with the tars."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from pyshard._base.errors import ShardError, logger
from pyshard._storage.patterns import LISTING_NAME, TAR_NAME, local_path
from pyshard._storage.remote.urls import is_url

_SIDE_FILE = re.compile(
    r"\.(parquet|arrow|jsonl|csv|tsv|md|idx|index|ya?ml|np[yz]|log|md5|sha\d+|py|sh)$"
    r"|/(README|LICEN[CS]E|\w+SUMS|_SUCCESS)$"
)

ShardsAt = Callable[[str], Iterable[str]]  # Of a folder, or of a file that lists them.


def without_side_files(names: list[str], shards_at: ShardsAt) -> list[str]:
    paths = (
        {name: local_path(name) for name in names if not is_url(name)}
        if not all(map(TAR_NAME.search, names))
        else {}
    )
    tars = {path for path in paths.values() if TAR_NAME.search(path)}
    folders = set(map(os.path.dirname, tars))
    left_out = {
        name
        for name, path in paths.items()
        if path not in tars
        and os.path.dirname(path) in folders
        and _adds_nothing(path, tars, shards_at)
    }
    if left_out:
        logger.info("left out %d names that lie beside the tars", len(left_out))
    return [name for name in names if name not in left_out]


def _adds_nothing(path: str, tars: set[str], shards_at: ShardsAt) -> bool:
    """What may stand for other shards stays, if only for its error."""
    is_folder = os.path.isdir(path)
    if not is_folder and not (os.path.isfile(path) and LISTING_NAME.search(path)):
        return os.path.isfile(path) and bool(_SIDE_FILE.search(path))
    try:
        own = set(shards_at(path))
    except (ShardError, KeyError, TypeError):
        if is_folder:
            return not any(TAR_NAME.search(n) for *_, names in os.walk(path) for n in names)
        return b'.tar"' not in Path(path).read_bytes()
    others = [shard for shard in own - tars if is_url(shard) or os.path.isfile(shard)]
    return not others and (bool(own & tars) or not any(map(TAR_NAME.search, own)))
