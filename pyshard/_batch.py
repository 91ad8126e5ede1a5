"""Decodes these samples into this batch. The datasets and the loader only choose the samples."""

import bisect
import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyshard import _core
from pyshard._collate import collate_into, holds_only_arrays, stack
from pyshard._errors import ShardError, logger
from pyshard._fields import ABSENT
from pyshard._image import Image
from pyshard._memory import Memory
from pyshard._picks import Picks
from pyshard._reading import Column, Reading

if TYPE_CHECKING:
    from pyshard._contents import Contents

FAILURES_IN_A_ROW_LIMIT = 100


class Effort(NamedTuple):
    """What a batch took. The first times are summed over the native threads."""

    samples: int = 0
    seconds: float = 0
    reading_seconds: float = 0
    slow_reads: float = 0
    python_seconds: float = 0
    threads: int = 1


_NO_EFFORT = Effort()


@dataclass
class Made:
    """A finished batch, or the error that it ended in."""

    value: Any = None
    replaced: Sequence[ShardError] = ()
    effort: Effort = _NO_EFFORT
    error: BaseException | None = None

    def pop_error(self) -> BaseException:
        """Its traceback will lead back here, and that cycle would keep the loader's threads."""
        error, self.error = self.error, None
        assert error is not None
        return error


Finish = Callable[["Batch"], Any]


class Batch:
    """Native threads start on it at once. `samples` or `collated` waits, and does the rest.

    Without a pool, the native work is done by the thread that makes the batch.
    """

    def __init__(
        self,
        contents: "Contents",
        picks: Picks,
        memory: Memory,
        pool: _core.ThreadPool | None = None,
        threads: int = 1,
    ) -> None:
        self.picks = picks
        self.replaced: list[ShardError] = []
        self._contents = contents
        self._memory = memory
        self._threads = threads
        self._transformed: dict[int, Any] = {}
        size = len(picks.indices)
        self._columns = [
            Column(number, size, shape, memory) for number, shape in enumerate(contents.slot_shapes)
        ]
        ahead = picks.ahead or {}
        self._readings = [
            Reading(contents.parts[n], samples, rows, picks, self._columns, ahead.get(n))
            for n, samples, rows in contents.locate_parts(picks.indices)
        ]
        for reading in self._readings:
            if pool is None:
                reading.work()
            else:
                pool.submit(reading.job)

    def wait(self) -> None:
        """For the native work to end. `samples` and `collated` wait too, and raise its errors."""
        for reading in self._readings:
            reading.wait()

    def make(self, finish: Finish) -> Made:
        try:
            self.wait()
            start = time.perf_counter()
            value = finish(self)
            return Made(value, self.replaced, self.effort(time.perf_counter() - start))
        except Exception as error:
            return Made(error=error)

    def effort(self, python_seconds: float) -> Effort:
        sums = np.sum([(0, 0, 0), *(reading.job.effort() for reading in self._readings)], axis=0)
        seconds, reading_seconds, slow_reads = sums.tolist()
        size = len(self.picks.indices)
        return Effort(size, seconds, reading_seconds, slow_reads, python_seconds, self._threads)

    def cancel(self) -> None:
        for reading in self._readings:
            reading.cancel()

    def samples(self) -> list[Any]:
        """The tensors of images that are all alike are views of one buffer."""
        self._finish()
        return self._samples()

    def good_samples(self) -> dict[int, Any]:
        """By row. Where `samples` would replace a bad one, this leaves it out."""
        failures = self.failures()
        for row, failure in failures.items():
            if not any(row in r.failures and r.part.replaces_bad for r in self._readings):
                raise self._to_raise(failure)
        self.replaced += failures.values()
        return {row: sample for row, sample in enumerate(self._samples()) if row not in failures}

    def collated(self) -> Any:
        self._finish()
        schema = self._contents.schema
        if self._transformed:
            samples = self._samples()
            kept = samples[0] if schema.is_dict and isinstance(samples[0], dict) else ()
            lists = [n for n in kept if n in schema.fields and schema.fields[n]._batches_as_list]
            plain = [n for n in lists if not holds_only_arrays(samples[0][n])]
            return collate_into(self._memory, samples, plain)
        batch: list[Any] = []
        for (name, field), column in zip(schema.fields.items(), self._columns, strict=True):
            if (whole := column.whole()) is not None:
                batch.append(whole)
            elif field._batches_as_list and all(value is not ABSENT for value in column.values):
                batch.append(column.values)
            else:
                channels_last = isinstance(field, Image) and field._channels_last
                batch.append(stack(self._memory, repr(name), column.by_sample(), channels_last))
        return schema.pack(batch)

    def failures(self) -> dict[int, ShardError]:
        """Finish the samples, and tell by row which are bad."""
        failures = {}
        for reading in self._readings:
            reading.finish(self._threads)
        samples = None
        for reading in self._readings:
            if reading.part.transform is not None:
                samples = samples or self._samples()
                self._transform(reading, samples)
            failures.update(reading.failures)
        return dict(sorted(failures.items()))

    def _transform(self, reading: Reading, samples: list[Any]) -> None:
        assert reading.part.transform is not None
        for i, row in enumerate(reading.rows):
            reading.check_cancelled()
            if row not in reading.failures:
                try:
                    self._transformed[row] = reading.part.transform(samples[row])
                except Exception as error:
                    reading.fail(i, "the dataset's transform", error)

    def _samples(self) -> list[Any]:
        pack = self._contents.schema.pack
        samples = list(map(pack, zip(*map(Column.by_sample, self._columns), strict=True)))
        for row, sample in self._transformed.items():
            samples[row] = sample
        return samples

    def _finish(self) -> None:
        for row, failure in self.failures().items():
            reading = next(reading for reading in self._readings if row in reading.failures)
            if not reading.part.replaces_bad:
                raise self._to_raise(failure)
            self._replace(row, failure, reading)
            self.replaced.append(failure)

    def _to_raise(self, failure: ShardError) -> ShardError:
        """A copy, since tracebacks lead to this batch, which must not lead back to them."""
        raised = copy.copy(failure)
        raised.__cause__ = failure.__cause__
        for reading in self._readings:
            for kept in reading.failures.values():
                kept.__cause__ = None
        return raised

    def _replace(self, row: int, failure: ShardError, reading: Reading) -> None:
        """Fill `row` with the next decodable sample of the view, or in a mix of its source."""
        bounds = self.picks.source_bounds or (0, self._contents.view.size)
        following = bisect.bisect_right(bounds, self.picks.indices[row])
        first, size = bounds[following - 1], bounds[following] - bounds[following - 1]
        tries = min(FAILURES_IN_A_ROW_LIMIT, size)
        for step in range(1, tries):
            reading.check_cancelled()
            index = first + (self.picks.indices[row : row + 1] - first + step) % size
            picks = Picks(index, self.picks.seeds[row : row + 1], np.zeros(1, np.bool_))
            other = Batch(self._contents, picks, Memory())
            if other.failures():
                continue
            for mine, theirs in zip(self._columns, other._columns, strict=True):
                mine.copy_first_of(theirs, row)
            if other._transformed:
                self._transformed[row] = other._transformed[0]
            return
        raise ShardError(
            f"{failure.cause}. It cannot be replaced, because {tries} samples in a row are bad",
            failure.shard,
            failure.key,
        )


class ReplacementLog:
    """Logs the first replacements, and then ever fewer."""

    _ALL_UP_TO = 20

    def __init__(self, verb: str = "replaced") -> None:
        self.count = 0
        self._verb = verb

    def add(self, failures: Sequence[ShardError]) -> None:
        for failure in failures:
            self.count += 1
            if self.count <= self._ALL_UP_TO:
                logger.warning("%s a bad sample: %s", self._verb, failure)
            elif self.count.bit_count() == 1:
                logger.warning(
                    "%s %d bad samples so far; the latest: %s", self._verb, self.count, failure
                )
            else:
                logger.debug("%s a bad sample: %s", self._verb, failure)
