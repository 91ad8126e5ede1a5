"""The work that every contender is given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BATCH_SIZE = 64
CROP = 224
EVAL_RESIZE = 256
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
REDUCING_GAP = 2

# For peers that shuffle through a buffer. Smaller than is usual in training, which only helps
# their memory and their time to the first batch.
SHUFFLE_BUFFER = 256

# An endless stream of (images, labels or captions), or of (images,) where the shards have neither.
Batches = Iterator[Sequence[Any]]


@dataclass(frozen=True)
class Workload:
    name: str
    shards: tuple[str, ...]
    source: str  # "generated images", "given images" or "given shards"
    image_field: str
    target_field: str | None  # "cls" or "txt"
    batch_size: int = BATCH_SIZE
    columns: tuple[str, ...] | None = None  # the only ones that it is run on

    @property
    def fields(self) -> tuple[str, ...]:
        return (self.image_field, self.target_field) if self.target_field else (self.image_field,)


@dataclass(frozen=True)
class Column:
    """Train is shuffled, with a random resized crop and a flip. Eval is resize and centre crop."""

    train: bool
    dtype: str  # "float32" is normalised


COLUMNS = {
    "train-float32": Column(train=True, dtype="float32"),
    "train-uint8": Column(train=True, dtype="uint8"),
    "eval-float32": Column(train=False, dtype="float32"),
}


@dataclass(frozen=True)
class Task:
    workload: Workload
    column: Column
    threads: int  # or worker processes
    prepared: Path | None = None  # what the contender stored beforehand, if it needs anything
