"""Starts decoding and transforming images in C++, a few samples before a stage needs them."""

import contextlib
import functools
import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pyshard import _core
from pyshard._base.errors import DataError
from pyshard._base.launch import default_threads
from pyshard._base.torch_utils import plain_modes
from pyshard.compat._batching import Batching, entries
from pyshard.transforms._compiler import compile_transform
from pyshard.transforms._compose import Compose
from pyshard.transforms._images import ImageKind
from pyshard.transforms._lazy import Record, record_of
from pyshard.transforms._source import finish
from pyshard.transforms._step import draw_seed
from pyshard.transforms._watch import EditWatcher

# These do not depend on the number of threads, because they decide the order of random draws.
_CHUNK_SIZE = 32
_CHUNKS_AHEAD = 2


class NativeStart:
    """An image transform split into its first steps, which run in C++, and the remaining steps."""

    def __init__(self, transform: Any, mode: str) -> None:
        self.transform, self.mode, self._watcher = transform, mode, EditWatcher(transform)
        self.program = program = compile_transform(transform, ImageKind(len(mode)), False)
        program.feeds_python = True  # The result keeps its type, which may be a PIL image.
        self.pipeline, self.rest = program.pipeline(), Compose(program.python)
        shape = self.pipeline.shapes[0]
        is_plain_tensor = program.is_tensor and not program.tensor_subclass and not program.python
        # The shape of every result, if results can be written straight into a batch.
        self.shape = None
        if is_plain_tensor and shape.size is not None:
            self.shape = shape.channels, shape.size.height, shape.size.width

    @classmethod
    def of(cls, transform: Any, mode: str) -> "NativeStart | None":
        """Split a transform, or return None unless it starts with C++ steps that give one image."""
        try:
            native = cls(transform, mode)
        except (TypeError, ValueError):
            return None
        return native if native.program.native and not native.program.views else None

    def current(self) -> "NativeStart | None":
        """Return this object, or a new one if the user has edited the transform."""
        return NativeStart.of(self.transform, self.mode) if self._watcher.sees_change() else self


class _Work(NamedTuple):
    """A C++ job that decodes one image and applies the first steps of a transform to it."""

    image: Any
    record: Record
    native: NativeStart
    job: _core.ImageJob
    retry: Callable[[], _core.ImageJob]
    slot: torch.Tensor | None


class ReadAhead:
    """A pipeline stage that yields samples unchanged, and processes upcoming images in advance.

    If an image's transform starts with C++ steps, this stage runs them, and `take` gives the
    result. If there are several threads, the other images are decoded, provided that the user's
    code usually needs their pixels.

    If an earlier stage seeds torch for each sample, the later stages must see that seed. This stage
    then sets `is_seeded`, and stops working ahead.

    Args:
        natives: The transform for each key or position of a sample.
        batching: The `batched` stage whose memory receives the results, if there is one.
        may_draw: True if the next stage may draw random numbers in C++.
    """

    def __init__(
        self,
        natives: dict[Any, NativeStart],
        batching: Batching | None = None,
        *,
        may_draw: bool = False,
    ) -> None:
        self._may_draw = may_draw
        self._natives: dict[Any, NativeStart | None] = dict(natives)
        self._batching, self.is_seeded = batching, False
        self._work: dict[Any, _Work] = {}  # For the latest sample.
        self._started = self._yielded = self._batch_start = 0
        self._seeds = random.Random(0)
        if batching is not None:
            batching.on_batch.append(self._note_batch)

    def __call__(self, source: Iterable[Any]) -> Iterator[Any]:
        source, threads = iter(source), default_threads()
        if threads == 1 and not (self._natives or self._may_draw):
            yield from source
            return
        pool = _core.ThreadPool(threads) if threads > 1 else None
        pending: deque[deque[tuple[Any, dict[Any, _Work]]]] = deque()
        has_ended, error = False, None
        self._seeds = random.Random(draw_seed() if self._may_draw else torch.initial_seed())
        try:
            while True:
                while not (has_ended or self.is_seeded) and len(pending) < _CHUNKS_AHEAD:
                    size, items = self._chunk_size(), list[Any]()
                    try:
                        self._take_chunk(source, size, items)
                    except Exception as later:  # The samples before it must be delivered first.
                        error = later
                    has_ended = error is not None or (len(items) < size and not self.is_seeded)
                    pending.append(deque(zip(items, self._start(items, pool), strict=True)))
                    del items
                if not pending:
                    break
                chunk = pending.popleft()
                # Jobs that run back to back find their code and tables in the CPU's caches.
                for job in [w.job for _, work in chunk for w in work.values() if pool is None]:
                    job.work()
                while chunk:
                    self._work = chunk[0][1]
                    self._yielded += 1
                    yield chunk.popleft()[0]
        finally:
            pending.clear()
            if pool is not None:
                pool.close()
        if error is not None:
            raise error
        if not has_ended:
            yield from source

    def _take_chunk(self, source: Iterator[Any], size: int, items: list[Any]) -> None:
        seed = torch.initial_seed()
        for item in itertools.islice(source, size):
            items.append(item)
            # The sample's seed may equal the old one, but this stage has drawn from that.
            is_first = self._may_draw and not self._started and len(items) == 1
            if torch.initial_seed() != seed or (is_first and _is_freshly_seeded()):
                self.is_seeded = True
                return

    def take(self, key: Any, image: Any) -> tuple[Any, Compose] | None:
        """Return an image of the last yielded sample after its C++ steps, and the remaining steps.

        Returns None if no C++ job was started for the image, or if the job failed.
        """
        work = self._work.pop(key, None)
        if work is None or work.image is not image or record_of(image) is None:
            return None
        try:
            output = finish(work.job, work.retry)
        except DataError:
            return None
        if work.slot is not None:
            return work.slot, work.native.rest
        with plain_modes():
            return work.native.program.images(output, work.record.read_info)[0], work.native.rest

    def _note_batch(self) -> None:
        self._batch_start = self._yielded

    def _chunk_size(self) -> int:
        """Return how many samples to read ahead next.

        With batching, they end at a batch boundary, even if a stage has dropped earlier samples.
        """
        if self._batching is None:
            return _CHUNK_SIZE
        size = self._batching.size
        return size - (self._started - self._batch_start) % size

    @plain_modes()
    def _start(self, items: Sequence[Any], pool: _core.ThreadPool | None) -> list[dict[Any, _Work]]:
        if self.is_seeded:
            return [{} for _ in items]
        self._started += len(items)
        self._natives = {key: n and n.current() for key, n in self._natives.items()}
        found: dict[Any, list[tuple[int, Any, Record]]] = {}
        for row, item in enumerate(items):
            for key, value in entries(item):
                if (record := record_of(value)) is None:
                    continue
                if (native := self._natives.get(key)) and native.mode == record.mode:
                    found.setdefault(key, []).append((row, value, record))
                elif pool is not None:
                    record.source.decode_ahead(pool)

        work: list[dict[Any, _Work]] = [{} for _ in items]
        for key, images in found.items():
            native = self._natives[key]
            assert native is not None
            slots: Sequence[torch.Tensor | None] = [None] * len(items)
            if self._batching is not None and native.shape is not None:
                shape, dtype = (len(items), *native.shape), native.program.dtype
                batch, memory = self._batching.memory.empty(key, shape, dtype)
                slots = batch.unbind()
            for row, image, record in images:
                with contextlib.suppress(DataError):  # The transform itself will raise.
                    pipeline = record.source.extended(record.steps, native.pipeline)
                    room = () if (slot := slots[row]) is None else (memory[row],)
                    arguments = pipeline, self._seeds.getrandbits(63), room, slot
                    job = record.source.job(*arguments)
                    retry = functools.partial(record.source.pillow_job, *arguments)
                    work[row][key] = _Work(image, record, native, job, retry, slot)
                    if pool is not None:
                        pool.submit(job)
        return work


def _is_freshly_seeded() -> bool:
    fresh = torch.Generator("cpu").manual_seed(torch.initial_seed())
    return torch.equal(fresh.get_state(), torch.get_rng_state())
