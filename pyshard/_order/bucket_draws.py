"""Draws batches from buckets, for a mix, a weighted dataset or an epoch of a chosen length.

Each bucket is an endless stream of samples, which mixes the datasets in the proportions that they
have in that bucket. The epochs are an endless stream of batches, which mixes the buckets. So every
batch is full, each dataset keeps its share, and an epoch continues where the last one stopped.
Saved resume states depend on every random draw in this file.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._order.plans import SPARES

_ENDLESS = 2**42  # No bucket gives this many batches.
_PARTS = 2**50  # Shares are rounded up to multiples of its inverse.


class Stream(NamedTuple):
    """The samples that one bucket draws from."""

    share: Fraction  # The bucket's share of all samples that are drawn.
    starts: Ints  # For each dataset in the bucket, the place of its first sample in `members`.
    sources: list[tuple[int, int]]  # For each of them, its number of samples and its weight.
    sample_weights: tuple[Ints, ...]  # For each of them, cumulative weights, or none.
    spares: Ints  # Some places in `members` whose weights are not 0, to replace bad samples.


def streams_of(
    members: NDArray[Any],
    counts: Ints,
    sources: Sequence[tuple[int, int]],
    sample_weights: Sequence[Ints],
) -> list[Stream]:
    """Divide the datasets of a mix among buckets. Each bucket's `members` must be ascending."""
    firsts = [0, *itertools.accumulate(size for size, _ in sources)]
    total, streams = sum(weight for _, weight in sources), []
    for begin, end in itertools.pairwise([0, *np.cumsum(counts).tolist()]):
        cuts = (begin + np.searchsorted(members[begin:end], firsts)).tolist()
        cells, spares = [], [np.empty(0, np.int64)]
        for number, (size, weight) in enumerate(sources):
            own = members[cuts[number] : cuts[number + 1]]
            ends, part = np.empty(0, np.int64), Fraction(len(own), size)
            if len(own) and sample_weights and len(all_ends := sample_weights[number]):
                places = own.astype(np.int64) - firsts[number]
                ends = np.cumsum(all_ends[places] - np.where(places, all_ends[places - 1], 0))
                part = Fraction(int(ends[-1]), int(all_ends[-1]))
            if part:
                cells.append((cuts[number], len(own), part * weight / total, ends))
                drawn = np.flatnonzero(np.diff(ends, prepend=0)) if len(ends) else range(len(own))
                spares.append(cuts[number] + np.array(drawn[:: max(len(drawn) // SPARES, 1)]))
        share = sum((part for _, _, part, _ in cells), Fraction(0))
        streams.append(
            Stream(
                share,
                np.array([start for start, *_ in cells], np.int64),
                [(size, _as_weight(part / share)) for _, size, part, _ in cells],
                tuple(ends for *_, ends in cells),
                np.concatenate(spares),
            )
        )
    return streams


@dataclasses.dataclass(frozen=True)
class Draws:
    """An epoch of about `samples` samples, in batches with each bucket's size over all ranks."""

    streams: Sequence[Stream]
    sizes: Sequence[int]
    samples: int
    shuffle: bool
    seed: int

    def __post_init__(self) -> None:
        pairs = zip(self.streams, self.sizes, strict=True)
        rates = {n: stream.share / size for n, (stream, size) in enumerate(pairs) if stream.share}
        total = sum(rates.values())
        vars(self).update(
            steps=max(round(total * self.samples), 1) if rates else 0,
            _drawn=list(rates),
            _turns=[(_ENDLESS, _as_weight(rate / total)) for rate in rates.values()],
        )

    steps: int = dataclasses.field(init=False)
    _drawn: list[int] = dataclasses.field(init=False)  # The buckets whose share is not 0.
    _turns: list[tuple[int, int]] = dataclasses.field(init=False)

    def batch(self, epoch: int, number: int) -> tuple[int, Ints]:
        """Return the bucket of one of an epoch's batches, and its samples' places in `members`.

        They are followed by those of samples that may replace bad ones.
        """
        (turn,), *_ = _share(self._turns, (), self.steps, False, 0, epoch).picks(number, 1)
        bucket, earlier = self._drawn[turn // _ENDLESS], int(turn % _ENDLESS)
        stream, size = self.streams[bucket], self.sizes[bucket]
        # Weights are rounded once for this many batches, which are about an epoch's.
        batches = -(-stream.share * self.samples // size)
        seed = _core.draw_seed(self.seed, bucket, 0)
        round_, place = divmod(earlier, batches)
        options = stream.sources, stream.sample_weights, batches * size, self.shuffle, seed, round_
        share = _share(*options)
        picked = share.picks(place * size, size + SPARES)[0]
        firsts = np.cumsum([0, *(count for count, _ in stream.sources)])
        cells = np.searchsorted(firsts, picked, "right") - 1
        return bucket, np.append(stream.starts[cells] + picked - firsts[cells], stream.spares)


def _as_weight(share: Fraction) -> int:
    return -(-share * _PARTS // 1)


def _share(
    sources: Sequence[tuple[int, int]],
    sample_weights: tuple[Ints, ...],
    epoch_size: int,
    shuffle: bool,
    seed: int,
    epoch: int,
) -> _core.Share:
    return _core.Share(
        dataset_size=sum(size for size, _ in sources),
        epoch_size=epoch_size,
        shuffle=shuffle,
        seed=seed,
        drop_last=False,
        batch_size=1,
        rank=0,
        world_size=1,
        epoch=epoch,
        consumed=0,
        blocks=None,
        sources=sources,
        sample_weights=sample_weights,
    )
