"""A folder of numbered shards, with their published index."""

from collections.abc import Iterable
from pathlib import Path

from pyshard._base.errors import ShardError
from pyshard._base.progress import Progress, Show
from pyshard._index.published import publish
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.names import Tar
from pyshard._storage.remote.storage import Storage
from pyshard._writing.shards import Shards
from pyshard._writing.tars import Members, laid_out


def write_indexed(
    samples: Iterable[tuple[str, Members]], count: int, shards: Shards, scratch: Path, show: Show
) -> tuple[ShardIndex, Path]:
    """Also gives the manifest."""
    try:
        with Progress("Writing", count, " samples", show) as progress:
            for done, sample in enumerate(samples, 1):
                shards.add(laid_out(*sample))
                progress.set(done)
        shards.close()
    finally:
        shards.discard()
    storage = Storage(None, scratch)  # These paths are about to change: not for the real cache.
    index = ShardIndex([Tar(str(path)) for path in shards.paths], storage, None, show)
    if (damage := index.damage()) or index.size != count:
        cause = damage[0].cause if damage else f"they hold {index.size:,} samples"
        raise ShardError(f"the shards don't read back as they were written: {cause}")
    folder = shards.paths[0].with_name("index")
    return index, publish(index.names, index.opened.entries, folder, None, storage)
