"""The shuffle for network storage."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from pyshard._base import checks
from pyshard._base.released import public

# Windows and shards cut some runs in two. At this size, reads still average over 1 MB.
_RUN_BYTES = 1_500_000
_RUN_OF_UNKNOWN_SAMPLES = 64


@public
@dataclasses.dataclass(frozen=True, kw_only=True)
class Blocks:
    """A value for ``shuffle=`` that reads neighbouring samples together, for network storage.

    Runs of neighbours are permuted, joined and cut into lanes. Each lane is shuffled within
    windows, and the lanes take turns. What is left as None is taken from a loaded state.

    Args:
        run: Samples in a run. By default, as many as fill 1.5 MB; 64 if the sizes are unknown.
        window: Runs that are shuffled together. More mix better, and take more memory.
        lanes: By default the world size, so that each rank reads a lane of its own. With
            `repeats`, ranks that get copies of the same samples share one.

    Example:
        dataset = pyshard.ShardDataset("demo/shards", ("jpg", "cls"))
        loader = pyshard.Loader(dataset, 32, shuffle=pyshard.Blocks(window=256))
    """

    run: int | None = None
    window: int = 64
    lanes: int | None = None

    def __post_init__(self) -> None:
        # The checks also turn numpy's integers into plain ones, as a state needs.
        object.__setattr__(self, "run", checks.optional_integer("run", self.run, 1))
        object.__setattr__(self, "window", checks.integer("window", self.window, 1))
        object.__setattr__(self, "lanes", checks.optional_integer("lanes", self.lanes, 1))


def check_shuffle(value: Any) -> bool | Blocks:
    if isinstance(value, Blocks):
        return value
    try:
        return checks.flag("shuffle", value)
    except TypeError:
        raise TypeError(
            f"shuffle must be True or False, or a pyshard.Blocks(), not {value!r}"
        ) from None


def default_run(bytes_per_sample: float) -> int:
    return math.ceil(_RUN_BYTES / bytes_per_sample) if bytes_per_sample else _RUN_OF_UNKNOWN_SAMPLES


def shuffle_of(state: Mapping[str, Any]) -> Any:
    """The state's `shuffle`, as it would be given to a loader."""
    saved = state["shuffle"]
    if not isinstance(saved, Mapping):
        return saved
    names = (field.name for field in dataclasses.fields(Blocks))
    return Blocks(
        **{name: checks.integer(f"the state's {name}", saved.get(name), 1) for name in names}
    )


def completed(given: Blocks, other: Blocks) -> Blocks:
    """`given`, with the values of `other` for those that it leaves open."""
    return dataclasses.replace(given, run=given.run or other.run, lanes=given.lanes or other.lanes)
