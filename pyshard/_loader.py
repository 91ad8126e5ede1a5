"""The loader: native threads, and no worker processes unless they are asked for."""

import functools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import get_worker_info

from pyshard import _checks, _core
from pyshard._batch import Batch, Effort, ReplacementLog
from pyshard._blocks import Blocks
from pyshard._cpus import default_threads
from pyshard._dataset import ShardDataset
from pyshard._errors import warn
from pyshard._memory import PinnedMemory, PooledMemory
from pyshard._mix import require_loadable
from pyshard._mixed import Mix
from pyshard._order import Order, Place
from pyshard._prefetch import Prefetcher
from pyshard._read_ahead import ReadAhead
from pyshard._sampler import LoaderSampler, ShardSampler
from pyshard._stats import Stats
from pyshard._stream import BatchStream, Source
from pyshard._workers import Workers

CollateFn = Callable[[list[Any]], Any]


class Loader:
    """Batches of this rank's share of a dataset, decoded ahead by native threads.

    Args:
        dataset: What to load: a dataset, or a `mix` of several.
        batch_size: On each rank.
        shuffle: Permute the whole dataset, anew in each epoch. `Blocks` is for network storage.
        seed: Decides the order and the native augmentation. The same on every rank.
        drop_last: Leave out the tail that does not fill a batch on every rank. Otherwise the epoch
            is padded to a multiple of the world size.
        samples_per_epoch: The length of an epoch over all ranks, if it is not the dataset's.
        rank: By default from ``torch.distributed``, or else $RANK.
        world_size: By default from ``torch.distributed``, or else $WORLD_SIZE.
        num_threads: Decoding threads, in each worker if there are workers. By default the
            dataset's, or else this process's share of the CPUs.
        num_workers: Processes, for Python transforms that one thread cannot keep up with. The
            batches and the state are the same.
        prefetch_batches: How many batches are made ahead, by each worker if there are workers.
        pin_memory: By default, pin if CUDA is available.
        collate_fn: Makes a batch from a list of samples. It runs ahead of the consumer too.
    """

    batch_sampler = None

    def __init__(
        self,
        dataset: ShardDataset | Mix,
        batch_size: int,
        *,
        shuffle: bool | Blocks = False,
        seed: int = 0,
        drop_last: bool = False,
        samples_per_epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        num_workers: int = 0,
        prefetch_batches: int = 2,
        pin_memory: bool | None = None,
        collate_fn: CollateFn | None = None,
    ) -> None:
        require_loadable(dataset, "Loader")
        self._dataset = dataset
        self._order = Order(
            dataset, batch_size, shuffle, seed, drop_last, samples_per_epoch, rank, world_size
        )
        self._sampler = LoaderSampler(self._order)
        self._num_threads = _checks.thread_count(num_threads) or dataset._num_threads
        self._num_workers = _checks.integer("num_workers", num_workers, 0)
        self._prefetch_batches = _checks.integer("prefetch_batches", prefetch_batches, 1)
        self._pin_memory = None if pin_memory is None else _checks.flag("pin_memory", pin_memory)
        self.collate_fn = _checks.optional_callable("collate_fn", collate_fn)

        # The consumer's last batch, the one it is being handed, and those ahead.
        self._memory = PooledMemory(most_kept=self._prefetch_batches + 2)
        self._log = ReplacementLog()
        self._stats = Stats()
        self._streams: weakref.WeakSet[BatchStream] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_streams": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _streams=weakref.WeakSet())

    @property
    def dataset(self) -> ShardDataset | Mix:
        return self._dataset

    @property
    def batch_size(self) -> int:
        return self._order.batch_size

    @property
    def sampler(self) -> ShardSampler:
        """Its `set_epoch` drives this loader."""
        return self._sampler

    def __len__(self) -> int:
        """The steps of a full epoch, also while a resumed one has fewer left."""
        return self._order.full_share().steps

    def __iter__(self) -> Iterator[Any]:
        return _Pass(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. Until this is called, each pass is the next epoch."""
        self._sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the batches handed out so far end: a few plain values, equal on every rank."""
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, on any number of ranks and workers."""
        self._sampler.load_state_dict(state)
        if change := self._order.batch_size_change(state):
            warn(f"{change}; no sample is lost or repeated, but the number of steps differs")

    def stats(self) -> dict[str, Any]:
        """Totals on this rank, and under "limit" what the consumer waits for.

        That is "reading", "decoding" or "python", or None while the loader keeps ahead.
        """
        return {**self._stats.as_dict(), "replaced": self._log.count}

    def close(self) -> None:
        """Stop the passes under way, and free threads and buffers. A new pass can follow."""
        for stream in list(self._streams):
            stream.close()
        self._memory.clear()

    def _pins(self) -> bool:
        if self._pin_memory is False or get_worker_info() is not None:
            return False
        available = torch.cuda.is_available()
        if self._pin_memory and not available:
            warn("pin_memory=True has no effect, because CUDA is not available")
        return available

    def _start(self, share: _core.Share, steps: range) -> Source:
        contents = self._dataset._contents
        requests = ReadAhead(contents, self._order, share, steps, for_workers=self._num_workers > 0)
        if self._num_workers:
            return Workers(
                contents,
                requests,
                functools.partial(_finish, self.collate_fn, None),
                workers=self._num_workers,
                threads=self._num_threads or default_threads(self._num_workers),
                depth=self._prefetch_batches,
                pin=self._pins(),
            )
        pinned = PinnedMemory() if self._pins() else None
        return Prefetcher(
            contents,
            requests,
            pinned or self._memory,
            functools.partial(_finish, self.collate_fn, pinned),
            threads=self._num_threads or default_threads(),
            depth=self._prefetch_batches,
            in_background=True,
        )


def _finish(collate_fn: CollateFn | None, pinned: PinnedMemory | None, batch: Batch) -> Any:
    try:
        value = batch.collated() if collate_fn is None else collate_fn(batch.samples())
    except StopIteration as error:  # It would end the epoch in silence.
        raise RuntimeError("collate_fn raised StopIteration") from error
    return value if pinned is None else pinned.pin(value)


class _Pass(Iterator[Any]):
    """Does nothing before the first `next`, because Lightning calls iter() before set_epoch().

    The position moves only as a batch is handed out. BatchStream says what follows an error.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._stream: BatchStream | None = None
        self._step = 0
        self._left: float | None = None  # When the consumer last had an answer.

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        started = time.perf_counter()
        stream = self._stream or self._begin()
        epochs, size, share = loader._sampler._epochs, loader.batch_size, self._share
        try:
            found = stream.take(self._step)
        except Exception:
            self._record(0, Effort(), started)
            self._reached(stream.failed_step)
            raise
        if found is None:
            epochs.count(self._pass)
            raise StopIteration

        step, made = found
        taken = min((step + 1) * size, share.samples)
        self._reached(step)
        self._record(taken - step * size, made.effort, started)
        loader._log.add(made.replaced)
        place = Place(self._pass.place.epoch, share.consumed_after(taken))
        self._step, self._pass.place = step + 1, place  # No call may follow: it lets signals in.
        return made.value

    def _reached(self, step: int) -> None:
        """A peek at one batch is not a pass."""
        if step > 0 or (step == self._share.steps - 1 and self._resumed):
            self._loader._sampler._epochs.count(self._pass)

    def _record(self, samples: int, effort: Effort, started: float) -> None:
        away = None if self._left is None else started - self._left
        self._left = time.perf_counter()
        self._loader._stats.add(samples, effort, self._left - started, away)

    def _begin(self) -> BatchStream:
        loader = self._loader
        loader._order.warn_if_empty()
        self._pass = loader._sampler._epochs.begin()
        self._resumed = self._pass.place.position > 0
        self._share = loader._order.share(self._pass.place)
        stream = BatchStream(
            range(self._share.steps), functools.partial(loader._start, self._share)
        )
        loader._streams.add(stream)
        self._stream = stream
        return stream
