"""The public writer."""

import os
import re
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyshard._base import checks
from pyshard._base.ranks import Ranks
from pyshard._base.released import public
from pyshard._storage.cache import PathLike
from pyshard._storage.patterns import TAR_NAME, local_path
from pyshard._storage.remote.urls import is_url
from pyshard._writing.members import checked_key, encoded
from pyshard._writing.shards import Shards
from pyshard._writing.tars import laid_out


@public
class Writer:
    """Writes samples into shards, named NAME-00000.tar and so on. Use it in a ``with`` block.

    A shard appears whole or not at all, and none is overwritten.

    Args:
        folder: It is made if need be. Many writers can share it, each with its own `name`.
        name: By default the rank, in five digits.
        shard_mb: The most megabytes in a shard, unless one sample has more.
        shard_samples: The most samples in a shard.

    Attributes:
        paths: The shards that are finished.

    Example:
        with pyshard.Writer("greetings") as writer:
            writer.write("0001", {"txt": "hello", "json": {"language": "en"}})
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        name: str | None = None,
        shard_mb: float = 500,
        shard_samples: int | None = None,
    ) -> None:
        name = _default_name() if name is None else name
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.=+-]{0,199}", name):
            raise ValueError(
                f"name must be a string of letters, digits, dashes and dots, not {name!r}"
            )
        limits = checks.optional_integer("shard_samples", shard_samples, 1), bytes_in(shard_mb)
        folder = local_folder(folder)
        if TAR_NAME.search(folder.name):
            raise ValueError(f"a Writer takes the shards' folder, and not a tar's name: {folder}")
        for path in folder.glob(f"{name}-*.tar"):
            if re.fullmatch(r"\d{5,}", path.stem[len(name) + 1 :]):
                raise FileExistsError(
                    f"{path} exists, and no shard is overwritten. To add to the folder, give "
                    "another name=; to start again, delete the old shards"
                )
        self._shards = Shards(folder, f"{name}-", *limits)
        weakref.finalize(self, self._shards.close)

    @property
    def paths(self) -> list[Path]:
        return list(self._shards.paths)

    def write(self, key: str, members: Mapping[str, Any]) -> None:
        """Add a sample. `members` maps extensions to values. One that is refused leaves nothing."""
        self._shards.add(laid_out(key := checked_key(key), encoded(key, members)))

    def close(self) -> None:
        """Finish the last shard. Leaving the ``with`` block does that, also after an exception."""
        self._shards.close()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def bytes_in(shard_mb: object) -> float:
    if isinstance(shard_mb, bool) or not isinstance(shard_mb, (int, float)) or not shard_mb > 0:
        raise ValueError(f"shard_mb must be a number above 0, not {shard_mb!r}")
    return shard_mb * 1e6


def local_folder(folder: PathLike) -> Path:
    if is_url(name := os.fspath(folder)) or not name:
        raise ValueError("shards are written to a local folder; upload it afterwards")
    return Path(local_path(name))


def _default_name() -> str:
    ranks = Ranks()
    if (variables := ranks.unsplit_tasks()) is not None and not os.environ.get("RANK"):
        raise ValueError(
            f"this process is one of several tasks, according to ${variables[1]}, but there is no "
            "process group, so all tasks would write shards of the same name. Call "
            "torch.distributed.init_process_group() first, set RANK and WORLD_SIZE from "
            f"${variables[0]} and ${variables[1]}, or give each Writer a name= of its own"
        )
    rank, world_size = ranks.resolve()
    return f"{rank if world_size > 1 else int(os.environ.get('RANK') or 0):05}"
