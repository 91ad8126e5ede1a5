"""The `Blocks` shuffle, which keeps reads large on network storage."""

import dataclasses
import math

from pyshard._base import checks
from pyshard._base.released import public

# Some runs are split at the end of a window or a shard. At this size, reads still average 1 MB.
_RUN_BYTES = 1_500_000
_RUN_IF_SIZES_ARE_UNKNOWN = 64


@public
@dataclasses.dataclass(frozen=True, kw_only=True)
class Blocks:
    """A value for ``shuffle=`` that reads neighbouring samples together, for network storage.

    The dataset is cut into runs of neighbouring samples. The runs are permuted and divided into
    lanes. Each lane is shuffled within windows of several runs, and the epoch takes one sample from
    each lane in turn. When a loader resumes from a saved state, options that are None take their
    saved values.

    Args:
        run: The number of samples in a run. The default is as many as fill 1.5 MB, or 64 if the
            sizes of the samples are unknown.
        window: The number of runs that are shuffled together. A larger window mixes the samples
            better and uses more memory.
        lanes: The number of lanes. The default is the world size, so that each rank reads its own
            lane. With `repeats`, ranks that get copies of the same samples share a lane.

    Example:
        dataset = pyshard.ShardDataset("demo/shards", ("jpg", "cls"))
        loader = pyshard.Loader(dataset, 32, shuffle=pyshard.Blocks(window=256))
    """

    run: int | None = None
    window: int = 64
    lanes: int | None = None

    def __post_init__(self) -> None:
        # The checks also convert numpy integers to Python integers, which a state requires.
        object.__setattr__(self, "run", checks.optional_integer("run", self.run, 1))
        object.__setattr__(self, "window", checks.integer("window", self.window, 1))
        object.__setattr__(self, "lanes", checks.optional_integer("lanes", self.lanes, 1))


def default_run(bytes_per_sample: float) -> int:
    if not bytes_per_sample:
        return _RUN_IF_SIZES_ARE_UNKNOWN
    return math.ceil(_RUN_BYTES / bytes_per_sample)


def with_defaults(blocks: Blocks, defaults: Blocks) -> Blocks:
    """Return a copy of `blocks` in which each option that is None has the value from `defaults`."""
    run, lanes = blocks.run or defaults.run, blocks.lanes or defaults.lanes
    return dataclasses.replace(blocks, run=run, lanes=lanes)
