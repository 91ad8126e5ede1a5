"""The loader: native threads, and no worker processes unless they are asked for."""

import functools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch.utils.data import get_worker_info

from pyshard._base import checks
from pyshard._base.errors import logger, warn
from pyshard._base.released import public
from pyshard._datasets.arrangement import Arrangement, require_loadable
from pyshard._datasets.dataset import ShardDataset
from pyshard._datasets.transform_guard import RefusesTransform
from pyshard._engine.batch import Batch, Timings
from pyshard._engine.collate import collate
from pyshard._engine.delivery import current_gpu, usable
from pyshard._engine.prefetch import stop_if_exiting
from pyshard._engine.stats import Stats
from pyshard._engine.stream import BatchStream
from pyshard._loading.base import LoaderBase
from pyshard._loading.sampler import Batching, ShardSampler, loader_sampler
from pyshard._loading.worker_count import python_advice, useful_workers, worker_count
from pyshard._order.blocks import Blocks
from pyshard._order.buckets import order_for
from pyshard._order.passes import Cursor
from pyshard._order.plans import BatchPlan
from pyshard._order.state import batch_size_change

CollateFn = Callable[[list[Any]], Any]


@public
class Loader(LoaderBase, RefusesTransform):
    """Batches of this rank's share of a dataset, decoded ahead by native threads.

    Args:
        dataset: What to load: a dataset, or what `weighted`, `mix` or `buckets` gives.
        batch_size: On each rank.
        shuffle: Permute the whole dataset, anew in each epoch. `Blocks` is for network storage.
        seed: Decides the order and the native augmentation. The same on every rank.
        drop_last: Leave out the tail that does not fill a batch on every rank. Otherwise the epoch
            is padded to a multiple of the world size.
        samples_per_epoch: The length of an epoch over all ranks, if it is not the dataset's.
        repeats: Repeated augmentation. Each sample fills this many consecutive positions, so its
            copies go to different ranks, with their own draws. The epoch keeps its length.
        rank: By default from ``torch.distributed``, or else $RANK.
        world_size: By default from ``torch.distributed``, or else $WORLD_SIZE.
        num_threads: Decoding threads, in each worker if there are workers. By default the
            dataset's, or else this process's share of the CPUs.
        num_workers: Processes, for Python transforms that one thread cannot keep up with. The
            batches and the state are the same. "auto" is none if no transform or `collate_fn` runs
            in Python, and otherwise one for each of this rank's CPUs.
        prefetch_batches: How many batches are made ahead, by each worker if there are workers.
            Unless it is 1, small batches are made further ahead, to keep all threads busy.
        pin_memory: By default, pin if CUDA has started when a pass begins, or `device` is a GPU.
        collate_fn: Makes a batch from a list of samples. It runs ahead of the consumer too.
        device: Where the batches' tensors arrive. On CUDA the copy runs a batch ahead, on a stream
            of its own.

    Example:
        dataset = pyshard.ShardDataset("demo/shards", ("jpg", "cls"))
        for images, labels in pyshard.Loader(dataset, batch_size=32, shuffle=True):
            assert images.shape == (32, 3, 120, 160)
    """

    prefetch_factor = None  # So that a DataLoader built from the parts gets to Batching's refusal.

    def __init__(
        self,
        dataset: ShardDataset | Arrangement,
        batch_size: int,
        *,
        shuffle: bool | Blocks = False,
        seed: int = 0,
        drop_last: bool = False,
        samples_per_epoch: int | None = None,
        repeats: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        num_workers: int | Literal["auto"] = 0,
        prefetch_batches: int = 2,
        pin_memory: bool | None = None,
        collate_fn: CollateFn | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        require_loadable(dataset, "Loader")
        order = order_for(
            dataset,
            batch_size,
            shuffle,
            seed,
            drop_last,
            samples_per_epoch,
            rank,
            world_size,
            repeats,
        )
        self._set_up(dataset, order, num_threads, prefetch_batches)
        self._sampler = loader_sampler(order, self._passes)
        self._num_workers = worker_count(num_workers)
        self._has_advised = False
        self._pin_memory = None if pin_memory is None else checks.flag("pin_memory", pin_memory)
        self.collate_fn = checks.optional_callable("collate_fn", collate_fn)
        self._delivers_to = None if device is None else torch.device(device)
        self._stats, self._replaced_before = Stats(), 0
        self._streams: weakref.WeakSet[BatchStream] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_streams": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _streams=weakref.WeakSet())

    @property
    def sampler(self) -> ShardSampler:
        """Its `set_epoch` drives this loader."""
        return self._sampler

    @functools.cached_property
    def batch_sampler(self) -> Batching:
        """For frameworks, which read its ``batch_size``, ``drop_last`` and ``sampler``."""
        return Batching(self.batch_size, self._order.drop_last, self.sampler)

    def __len__(self) -> int:
        """The steps of a full epoch, also while a resumed one has fewer left."""
        return self._order.full_share().steps

    def __iter__(self) -> Iterator[Any]:
        return Batches(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. Until this is called, each pass is the next epoch."""
        self._sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the batches handed out so far end: a few plain values, equal on every rank."""
        return self._sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, on any number of ranks and workers."""
        self._sampler.load_state_dict(state)
        if change := batch_size_change(self._order, state):
            warn(f"{change}; no sample is lost or repeated, but the number of steps differs")

    def stats(self, *, reset: bool = False) -> dict[str, Any]:
        """Totals on this rank, and under "limit" what the consumer waits for.

        That is "reading", "decoding" or "python", or None while the loader keeps ahead. With
        `reset`, the next totals count from now.
        """
        totals = {**self._stats.as_dict(), "replaced": self._log.count - self._replaced_before}
        if reset:
            self._stats, self._replaced_before = Stats(), self._log.count
        return totals

    def close(self) -> None:
        """Stop the passes under way, and free threads and buffers. A new pass can follow."""
        for stream in list(self._streams):
            stream.close()
        self._memory.clear()

    def _begin_pass(self) -> Cursor:
        return self._passes.begin()

    def _workers(self) -> int:
        if self._num_workers != "auto":
            return self._num_workers
        return useful_workers() if self._python_steps() else 0

    def _python_steps(self) -> list[object]:
        is_ours = getattr(self.collate_fn, "func", self.collate_fn) in (None, collate)
        return self._dataset._table.python_steps() + ([] if is_ours else [self.collate_fn])

    def _advise(self, workers: int) -> None:
        """Say once that Python is the limit, when that has shown for long enough."""
        if self._has_advised or not self._stats.waits_for_python():
            return
        self._has_advised = True
        if advice := python_advice(self._python_steps(), workers):
            logger.warning("%s", advice)

    def _pins(self, device: torch.device | None) -> bool:
        if self._pin_memory is False or get_worker_info() is not None:
            return False
        if self._pin_memory is None:
            # Pinning would start CUDA, perhaps before a fork or before a rank has chosen its GPU.
            return current_gpu() is not None if device is None else device.type == "cuda"
        if not (available := torch.cuda.is_available()):
            warn("pin_memory=True has no effect, because CUDA is not available")
        return available


def _finish(collate_fn: CollateFn | None, batch: Batch) -> Any:
    try:
        return batch.collated() if collate_fn is None else collate_fn(batch.samples())
    except StopIteration as error:  # It would end the epoch in silence.
        raise RuntimeError("collate_fn raised StopIteration") from error


class Batches(Iterator[Any]):
    """One pass. It does nothing before the first `next`, as Lightning calls set_epoch() late.

    The position moves only as a batch is handed out. BatchStream says what follows an error.
    """

    def __init__(self, loader: Loader, skipped: int = 0) -> None:
        self._loader, self._skipped = loader, skipped
        self._stream: BatchStream | None = None
        self._step = 0
        self._left: float | None = None  # When the consumer last had an answer.

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        started = time.perf_counter()
        stream = self._stream or self._begin()
        try:
            result = stream.take(self._step)
        except Exception:
            self._record(0, Timings(), started)
            self._reached(stream.failed_step)
            raise
        if result is None:
            loader._passes.count(self._cursor)
            self._ended()
            raise StopIteration

        plan = result.plan
        self._reached(plan.step)
        self._record(len(plan.indices), result.timings, started)
        loader._advise(self._workers)
        loader._log.add(result.replaced)
        self._handing_out(plan)
        # No call may follow: it would let signals in.
        self._step, self._cursor.place = plan.step + 1, plan.end
        return result.value

    def _handing_out(self, plan: BatchPlan) -> None:
        """For a subclass: the last call before the position moves."""

    def _ended(self) -> None:
        """For a subclass: no batch is left."""

    def _reached(self, step: int) -> None:
        if step >= self._counts_from:
            self._loader._passes.count(self._cursor)

    def _record(self, samples: int, timings: Timings, started: float) -> None:
        away = None if self._left is None else started - self._left
        self._left = time.perf_counter()
        self._loader._stats.add(samples, timings, self._left - started, away)

    def _begin(self) -> BatchStream:
        stop_if_exiting()
        loader = self._loader
        loader._order.warn_if_empty()
        self._cursor = loader._begin_pass()
        if self._skipped and self._cursor.place.position == 0:  # Or a loaded state has skipped.
            self._cursor.place = loader._order.plans(self._cursor.place).place(self._skipped)
        plans = loader._order.plans(self._cursor.place)
        # A peek at one batch is not a pass, unless that is all that a resumed epoch has left.
        self._counts_from = 0 if len(plans.steps) == 1 and self._cursor.place.position else 1
        finish = functools.partial(_finish, loader.collate_fn)
        self._workers = loader._workers()
        device = loader._delivers_to and usable(loader._delivers_to)
        options = {"workers": self._workers, "pin": loader._pins(device), "device": device}
        stream = loader._stream(plans, finish, in_background=True, **options)
        loader._streams.add(stream)
        self._stream = stream
        return stream
