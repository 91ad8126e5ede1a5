"""One native job, and the Python that turns its results into the values of fields."""

import copy
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import PIL.Image
import torch

from pyshard import _core, _decoding, _pillow
from pyshard._errors import CancelledError, DataError, OutOfMemoryError, ShardError, describe
from pyshard._fields import Geometry, Key, MemberField, Valid, ValueField
from pyshard._image import Image
from pyshard._memory import Memory
from pyshard._part import Part, SlotShape
from pyshard._picks import Picks
from pyshard._stretch import Parcel, Stretch, on_demand
from pyshard._views import Ints

IN_SLOT = object()


class Column:
    """One field of a batch. A value that is IN_SLOT is that row of `slots`, one for each view."""

    def __init__(self, number: int, size: int, shape: SlotShape | None, memory: Memory) -> None:
        self.values: list[Any] = [None] * size
        self._is_list = shape is not None and shape.is_list
        made = (
            [
                memory.empty((number, view), (size, *dimensions), dtype, shape.channels_last)
                for view, (dimensions, dtype) in enumerate(shape.views)
            ]
            if shape
            else []
        )
        self._slots = [tensor for tensor, _ in made]
        self.slot_bytes = tuple(memory for _, memory in made)

    def whole(self) -> Any:
        """The field's batch, if all of it is in the slots; otherwise None."""
        if not all(value is IN_SLOT for value in self.values):
            return None
        return self._slots if self._is_list else self._slots[0]

    def by_sample(self) -> list[Any]:
        if not self._slots:
            return self.values
        rows = zip(self.values, *map(torch.unbind, self._slots), strict=True)
        return [
            (views if self._is_list else views[0]) if value is IN_SLOT else value
            for value, *views in rows
        ]

    def copy_first_of(self, other: "Column", row: int) -> None:
        self.values[row] = other.values[0]
        for mine, theirs in zip(self.slot_bytes, other.slot_bytes, strict=True):
            mine[row] = theirs[0]


class Reading:
    """Reads `samples` of one part into `rows` of a batch's columns."""

    def __init__(
        self,
        part: Part,
        samples: Ints,
        rows: Ints,
        picks: Picks,
        columns: list[Column],
        ahead: list[Stretch] | Parcel | None,
    ) -> None:
        self.part = part
        self.samples = samples
        self.rows: list[int] = rows.tolist()
        self.failures: dict[int, ShardError] = {}  # The first of each row.
        self._seeds = picks.seeds[rows]
        self._valid = picks.valid[rows]
        self._columns = columns
        self._geometry: dict[Any, dict[int, list[tuple[int, ...]]]] = {}  # Of images from Pillow.
        self._cancelled = False
        slots = tuple(column.slot_bytes for column in columns)
        if isinstance(ahead, Parcel):
            ahead = [ahead.unpack(part, samples)]
        self._stretches = ahead or ([on_demand(part, samples)] if part.index.is_remote else [])
        natives = [stretch.native for stretch in self._stretches]
        self.job = _core.BatchJob(part.plan, samples, self._seeds, rows, slots, natives)

    def work(self) -> None:
        """Do the native job on this thread. Python handles signals until its bytes are there."""
        for stretch in self._stretches:
            stretch.wait()
        self.job.work()

    def cancel(self) -> None:
        self._cancelled = True
        self.job.cancel()

    def wait(self) -> None:
        while not self.job.has_ended(100):  # Python handles signals in between.
            pass

    def finish(self, threads: int) -> None:
        self.wait()
        self.job.wait(0)  # Raises what the job failed with.
        if (sample := self.job.sample_with_bad_seek_table()) >= 0:
            self.part.index.warn_of_seek_table(sample)
        names = list(self.part.schema.fields)
        fields = list(enumerate(self.part.schema.fields.items()))
        for number, (name, field) in sorted(fields, key=lambda f: isinstance(f[1][1], Geometry)):
            values: list[Any]
            if isinstance(field, Image):
                values = self._images(number, name, field, threads)
            elif isinstance(field, ValueField):
                values = self._values(number, field)
            elif isinstance(field, Geometry):
                values = self._geometry_of(names.index(field._image_field), field._image_field)
            elif isinstance(field, Key):
                values = self.part.index.native.keys(self.samples)
            else:
                assert isinstance(field, Valid)
                values = self._valid.tolist()
            column = self._columns[number].values
            for row, value in zip(self.rows, values, strict=True):
                column[row] = value

    def fail(self, i: int, where: str, error: Exception) -> None:
        """Note why this reading's `i`-th sample is bad."""
        self.check_cancelled()
        if isinstance(error, MemoryError):  # That is no fault of the sample's.
            cause = f"{where}: out of memory; allow the process more, or lower num_threads"
            raise self.part.index.error(int(self.samples[i]), cause, OutOfMemoryError) from error
        if self.rows[i] not in self.failures:
            failure = self.part.index.error(int(self.samples[i]), f"{where}: {describe(error)}")
            # A traceback leads back here, and that cycle would keep the batch's buffers from reuse.
            if not self.part.replaces_bad:
                failure.__cause__ = error.__cause__ if isinstance(error, DataError) else error
            self.failures[self.rows[i]] = failure

    def check_cancelled(self) -> None:
        if self._cancelled:
            raise CancelledError

    def _fail_member(self, i: int, source: str, error: Exception) -> None:
        self.fail(i, f"member {source!r}", error)

    def _unpacked(self, field: MemberField, source: str, outcome: Any) -> Any:
        self.check_cancelled()
        if isinstance(outcome, str):
            raise DataError(outcome)
        if isinstance(outcome, bytes) and field._unpacks and source.endswith(".gz"):
            return _decoding.gunzip(outcome)
        return outcome

    def _sources(self, number: int, field: MemberField) -> list[str]:
        return [field._sources[source] for source in self.job.sources(number)]

    def _values(self, number: int, field: ValueField) -> list[Any]:
        values = self.job.take_outcomes(number)
        for i, source in enumerate(self._sources(number, field)):
            try:
                values[i] = field._value(self._unpacked(field, source, values[i]))
            except Exception as error:
                self._fail_member(i, source, error)
        return values

    def _geometry_of(self, number: int, name: Any) -> list[torch.Tensor]:
        image = self.part.schema.fields[name]
        assert isinstance(image, Image)
        by_pillow = self._geometry.get(name, {})
        unknown = [(0,) * 7] * len(image._program.outputs)
        rows = [
            found or by_pillow.get(i, unknown) for i, found in enumerate(self.job.geometry(number))
        ]
        table = torch.tensor(rows, dtype=torch.int64, device="cpu")
        return list(table if image._program.views else table[:, 0])

    def _images(self, number: int, name: Any, field: Image, threads: int) -> list[Any]:
        outcomes = self.job.take_outcomes(number)
        if all(outcome is True for outcome in outcomes):
            return [IN_SLOT] * len(outcomes)
        sources = self._sources(number, field)
        pipeline = self.part.pipelines[number]
        slots = self._columns[number].slot_bytes
        geometry = self._geometry[name] = {}
        has_default_image = isinstance(field._default, PIL.Image.Image)
        assert pipeline is not None

        def through_pillow(i: int) -> None:
            try:
                data = self._unpacked(field, sources[i], outcomes[i])
                image = field._default if data is None else _pillow.load(data, pipeline)
                own = tuple(view[self.rows[i]] for view in slots)
                outcomes[i], geometry[i] = field._run(pipeline, image, int(self._seeds[i]), own)
            except Exception as error:
                self._fail_member(i, sources[i], error)

        left = [
            i
            for i, outcome in enumerate(outcomes)
            if isinstance(outcome, (bytes, str)) or (outcome is None and has_default_image)
        ]
        if len(left) > 1 and threads > 1:  # Pillow decodes without the GIL.
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(through_pillow, left))
        else:
            list(map(through_pillow, left))

        for i, outcome in enumerate(outcomes):
            self.check_cancelled()
            if outcome is True:
                outcomes[i] = IN_SLOT
            elif outcome is None:
                outcomes[i] = copy.deepcopy(field._default)
            elif isinstance(outcome, list):
                try:
                    outcomes[i] = field._finish(outcome)
                except Exception as error:
                    self.fail(i, f"the transform of member {sources[i]!r}", error)
        return outcomes
