"""`Writer`, which writes samples into tar shards, and the checks of its arguments."""

import os
import re
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyshard._base import checks
from pyshard._base.launch import Ranks
from pyshard._base.released import public
from pyshard._storage.cache import PathLike
from pyshard._storage.naming.patterns import TAR_NAME, local_path
from pyshard._storage.urls import is_url
from pyshard._writing.members import encode_members, validate_key
from pyshard._writing.shards import ShardSeries, serialize_sample


@public
class Writer:
    """Writes samples into shards, named NAME-00000.tar and so on. Use it in a ``with`` block.

    A shard only gets its name once it is complete, and an existing shard is never overwritten.

    Args:
        folder: The output folder, which is created if needed. Many writers can share it if each
            has its own `name`.
        name: The start of each shard's file name. The default is the distributed rank of this
            process, as five digits.
        shard_mb: The maximum size of a shard in megabytes. A larger sample gets its own shard.
        shard_samples: The maximum number of samples in a shard.

    Attributes:
        paths: The paths of the shards that are complete.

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
        limits = (
            checks.optional_integer("shard_samples", shard_samples, 1),
            max_shard_bytes(shard_mb),
        )
        folder = local_folder(folder)
        if TAR_NAME.search(folder.name):
            raise ValueError(
                f"folder must be a folder for the shards, but {folder} is the name of a tar "
                "file; pass its parent folder"
            )
        for path in folder.glob(f"{name}-*.tar"):
            if re.fullmatch(r"\d{5,}", path.stem[len(name) + 1 :]):
                raise FileExistsError(
                    f"{path} already exists, and a Writer never overwrites a shard. To add to the "
                    "folder, give another name=. To start again, delete the old shards"
                )
        self._shards = ShardSeries(folder, f"{name}-", *limits)
        weakref.finalize(self, self._shards.close)

    @property
    def paths(self) -> list[Path]:
        return list(self._shards.paths)

    def write(self, key: str, members: Mapping[str, Any]) -> None:
        """Add a sample. Each entry of `members`, such as ``"txt": "hi"``, becomes a file KEY.txt.

        If the key or a value is invalid, this raises and writes no part of the sample.
        """
        self._shards.add(serialize_sample(key := validate_key(key), encode_members(key, members)))

    def close(self) -> None:
        """Finish the last shard. Leaving the ``with`` block calls this, even after an exception."""
        self._shards.close()

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def max_shard_bytes(shard_mb: object) -> float:
    """Validate the argument `shard_mb`, and convert it to bytes."""
    if isinstance(shard_mb, bool) or not isinstance(shard_mb, (int, float)) or not shard_mb > 0:
        raise ValueError(f"shard_mb must be a number above 0, not {shard_mb!r}")
    return shard_mb * 1e6


def local_folder(folder: PathLike) -> Path:
    if is_url(name := os.fspath(folder)) or not name:
        raise ValueError(
            "shards can only be written to a local folder, not to a URL or an empty path; write "
            "them locally, and upload them afterwards"
        )
    return Path(local_path(name))


def _default_name() -> str:
    ranks = Ranks()
    if (variables := ranks.unsplit_tasks()) is not None and not os.environ.get("RANK"):
        raise ValueError(
            "this process is one of several tasks started by mpirun or srun, according to "
            f"${variables[1]}, but there is no process group, so all tasks would write shards of "
            "the same name. Either call torch.distributed.init_process_group() first, or set RANK "
            f"and WORLD_SIZE from ${variables[0]} and ${variables[1]}, or give each Writer a name= "
            "of its own"
        )
    rank, world_size = ranks.resolve()
    return f"{rank if world_size > 1 else int(os.environ.get('RANK') or 0):05}"
