"""The loader, which decodes on C++ threads and uses worker processes only on request."""

import functools
import multiprocessing
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.utils.data import get_worker_info

from pyshard._base import checks
from pyshard._base.errors import logger, warn
from pyshard._base.launch import Ranks, rank_cpus
from pyshard._base.released import public
from pyshard._datasets.dataset import (
    Loadable,
    RefusesTransform,
    num_threads_of,
    require_loadable,
    table_of,
)
from pyshard._engine.batch import Batch, Finish, ReplacementLog, Timings
from pyshard._engine.collate import collate
from pyshard._engine.delivery import resolve_device
from pyshard._engine.memory import PooledMemory, gpu_in_use
from pyshard._engine.prefetch import stop_if_exiting
from pyshard._engine.stream import AheadLimit, BatchStream, Stats, stream_batches
from pyshard._loading.sampler import Batching, ShardSampler, loader_sampler
from pyshard._order import callers
from pyshard._order.blocks import Blocks
from pyshard._order.order import Order
from pyshard._order.plans import BatchPlan, Plans
from pyshard._order.position import Position
from pyshard.transforms._program import step_name

CollateFn = Callable[[list[Any]], Any]


@public
class Loader(RefusesTransform):
    """Loads this rank's share of a dataset in batches, which C++ threads decode in advance.

    Args:
        dataset: A `ShardDataset`, or the result of `weighted`, `mix`, `buckets` or `packed`.
        batch_size: The number of samples in a batch on each rank.
        shuffle: If True, the whole dataset is permuted differently in each epoch. Pass `Blocks` for
            network storage.
        seed: The seed of the shuffle and of the augmentation that runs in C++. It must be the same
            on every rank.
        drop_last: If True, the last samples are dropped if they do not fill a batch on every rank.
            Otherwise the epoch is padded to a multiple of the world size.
        samples_per_epoch: The length of an epoch over all ranks. The default is the dataset's.
        repeats: The number of copies of each sample, for repeated augmentation. The copies fill
            consecutive positions, so they go to different ranks, and each gets its own random
            augmentation. The epoch keeps its length.
        rank: This process's rank. The default comes from ``torch.distributed``, or else from the
            environment variables of torchrun or Horovod.
        world_size: The number of ranks. Its default is found in the same way as that of `rank`.
        num_threads: The number of decoding threads, per worker if there are workers. The default is
            the dataset's `num_threads`, or else this process's share of the CPUs.
        num_workers: The number of worker processes, for Python transforms that are too slow for one
            thread. It does not affect the batches or the state. "auto" means no workers if no
            transform or `collate_fn` runs in Python, and otherwise one for each of the rank's CPUs,
            or fewer if their batches would take more than 4 GB.
        prefetch_batches: The number of batches to load in advance, per worker if there are workers.
            Unless it is 1, more are prefetched, up to 4 GB, if the batches are too small to occupy
            all threads.
        pin_memory: Whether to put batches in pinned memory. By default they are pinned if `device`
            is a GPU, or if `device` is None and a GPU is in use when iteration begins.
        collate_fn: A function that combines a list of samples into a batch. It runs in the
            background, ahead of the training loop.
        device: The device to which the batches' tensors are moved. On CUDA, the copy runs one batch
            ahead on a separate stream. Where possible, images are sent with 8 bits a value, and
            are converted to floats and normalised on the device.

    Example:
        dataset = pyshard.ShardDataset("demo/shards", ("jpg", "cls"))
        for images, labels in pyshard.Loader(dataset, batch_size=32, shuffle=True):
            assert images.shape == (32, 3, 120, 160)
    """

    # Code that rebuilds a DataLoader from a loader reads this before it reaches Batching's error.
    prefetch_factor = None

    def __init__(
        self,
        dataset: Loadable,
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
        order = Order.of(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            samples_per_epoch=samples_per_epoch,
            repeats=repeats,
            ranks=Ranks(rank, world_size),
        )
        self._position = Position(order, is_loader=True)
        self._maker = BatchMaker(dataset, num_threads, prefetch_batches)
        self._num_workers = _check_num_workers(num_workers)
        self._has_suggested_workers = False
        self._pin_memory = None if pin_memory is None else checks.flag("pin_memory", pin_memory)
        self.collate_fn = checks.optional_callable("collate_fn", collate_fn)
        self._target_device = None if device is None else torch.device(device)
        self._stats, self._replaced_before = Stats(), 0
        self._streams: weakref.WeakSet[BatchStream] = weakref.WeakSet()
        # Ray Train's wrapper has only the attributes that it finds in this dict.
        sampler = loader_sampler(self._position)
        vars(self).update(dataset=dataset, batch_size=order.batch_size, sampler=sampler)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_streams": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _streams=weakref.WeakSet())

    @property
    def dataset(self) -> Loadable:
        return self._maker.dataset

    @property
    def batch_size(self) -> int:
        return self._position.order.batch_size

    @functools.cached_property
    def sampler(self) -> ShardSampler:
        """A sampler for frameworks. Calling its `set_epoch` sets the epoch of this loader."""
        return loader_sampler(self._position)

    @functools.cached_property
    def batch_sampler(self) -> Batching:
        """An object from which frameworks read ``batch_size``, ``drop_last`` and ``sampler``."""
        return Batching(self.batch_size, self._position.order.drop_last, self.sampler)

    def __len__(self) -> int:
        """Return the number of batches in a full epoch, even if a resumed epoch has fewer left."""
        return self._position.order.length().steps

    def __iter__(self) -> Iterator[Any]:
        batches = self._position.iterate(functools.partial(BatchSource, self))
        batches.on_start = self._resume_under_lightning
        return batches

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration over the loader. Later ones count up from it."""
        self._position.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's progress as a small dict of plain values, equal on every rank."""
        return self._position.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration continue from `state`, on any number of ranks and workers."""
        order = self._position.order
        try:
            order.resume(state)  # This checks the state before its values are read.
        except ValueError as error:
            if not callers.is_lightning_fit():
                raise
            raise ValueError(
                f"Lightning cannot restore the loader's position: {error}. To continue with new "
                'data or options, pass on_mismatch="restart" to pyshard.lightning.ShardDataModule, '
                "or to its from_datasets(), which takes the place of your own Loader"
            ) from None
        before, now = state["global_batch_size"], order.global_batch_size
        # This includes an epoch's last step, whose count Lightning carries into the next epoch.
        if before != now and state["position"] > 0 and callers.is_lightning_fit():
            raise ValueError(
                f"the global batch size changes from {before} to {now}, so Lightning cannot resume "
                "in mid-epoch: it counts steps, not samples. Choose batch_size so that batch_size "
                f"x ranks is {before}, or resume without max_steps from a checkpoint that was "
                "saved after an epoch had ended"
            )
        self._position.load_state_dict(state)
        if order.changes_steps(state):
            warn(
                f"the global batch size changes from {before} to {now} in mid-epoch; no sample is "
                "lost or repeated, but the number of steps differs"
            )

    def stats(self, *, reset: bool = False) -> dict[str, Any]:
        """Return this rank's loading statistics, as totals since the start or the last reset.

        The key "limit" names the bottleneck: "reading", "decoding" or "python". It is None while
        the loader keeps up with the training loop. "gil_share" is the share of the time in which
        the loader ran Python code in this process, where that competes with the training loop for
        the GIL. "seek_table_hits" counts the JPEGs that were decoded with a seek table, and
        "pixel_cache_hits" the images that `cache_gb` supplied. With `reset`, the totals then
        restart from zero.
        """
        totals = {
            **self._stats.as_dict(),
            "replaced": self._maker.log.count - self._replaced_before,
        }
        if reset:
            self._stats, self._replaced_before = Stats(), self._maker.log.count
        return totals

    def close(self) -> None:
        """Stop the loader's iterators and free their threads and buffers. It stays usable."""
        for stream in list(self._streams):
            stream.close()
        self._maker.memory.clear()
        self._position.close_passes()

    def _resume_under_lightning(self) -> None:
        # Only the trainer's own pass follows a call of set_epoch.
        if (epoch := self._position.requested_epoch) is None or self._position.has_loaded_state:
            return
        if (state := self._checkpointed_state()) is not None and state["epoch"] == epoch:
            self.load_state_dict(state)

    def _checkpointed_state(self) -> Mapping[str, Any] | None:
        """Return this loader's state from the Lightning checkpoint that is being resumed."""
        return callers.state_skipped_by_lightning(self)

    def _workers(self) -> int:
        if self._num_workers != "auto":
            return self._num_workers
        return _useful_workers() if self._python_steps() else 0

    def _python_steps(self) -> list[object]:
        is_ours = getattr(self.collate_fn, "func", self.collate_fn) in (None, collate)
        return table_of(self.dataset).python_steps() + ([] if is_ours else [self.collate_fn])

    def _suggest_workers(self, workers: int) -> None:
        """Warn once if Python code has long slowed the training, and more workers would help."""
        is_waiting = self._stats.waits_for_python()
        if self._has_suggested_workers or not (is_waiting or self._stats.competes_for_gil()):
            return
        self._has_suggested_workers = True
        if (useful := self._maker.most_workers(_useful_workers())) <= max(workers, 1):
            return
        steps = self._python_steps()
        names = ", ".join(dict.fromkeys(map(step_name, steps))) or "the decoding of the fields"
        if is_waiting:
            logger.warning(
                "this loader is waiting for Python (%s), which runs on %s; num_workers=%s would "
                "spread it over %d processes",
                names,
                f"{workers} workers" if workers > 1 else "one thread",
                '"auto"' if steps else useful,
                useful,
            )
        else:
            logger.warning(
                "this loader runs Python (%s) in the training process for %.0f%% of the time. That "
                "can hold the GIL, and so delay the training loop's kernel launches; num_workers=2 "
                "would move it to other processes",
                names,
                100 * self._stats.gil_share,
            )

    def _pins(self, device: torch.device | None) -> bool:
        if self._pin_memory is False or get_worker_info() is not None:
            return False
        if self._pin_memory is None:
            # Pinning would start CUDA, perhaps before a fork or before a rank has chosen its GPU.
            return gpu_in_use() is not None if device is None else device.type == "cuda"
        if not (available := torch.cuda.is_available()):
            warn("pin_memory=True has no effect, because CUDA is not available")
        return available


def _finish(collate_fn: CollateFn | None, batch: Batch) -> Any:
    try:
        return batch.collated() if collate_fn is None else collate_fn(batch.samples())
    except StopIteration as error:  # It would silently end the epoch.
        raise RuntimeError("collate_fn raised StopIteration") from error


class BatchSource:
    """Yields the batches of one iteration over a loader. `BatchStream` handles the errors."""

    steps_per_batch = 1

    def __init__(self, loader: Loader, plans: Plans) -> None:
        self._loader, self._workers = loader, loader._workers()
        self._started: float | None = time.perf_counter()
        self._returned: float | None = None  # When `take` last returned or raised.
        self.plan: BatchPlan | None = None  # The plan of the latest batch.
        device = loader._target_device and resolve_device(loader._target_device)
        collate_fn = loader.collate_fn
        stacks = collate_fn is None and not loader._position.order.packs()
        self._stream = loader._maker.stream(
            plans,
            functools.partial(_finish, collate_fn),
            converts_on_device=device is not None and device.type != "cpu" and stacks,
            in_background=True,
            workers=self._workers,
            may_use_fewer_workers=loader._num_workers == "auto",
            pin=loader._pins(device),
            device=device,
        )
        loader._streams.add(self._stream)

    def take(self, step: int) -> tuple[int, Sequence[Any]] | None:
        started, self._started = self._started or time.perf_counter(), None
        try:
            result = self._stream.take(step)
        except Exception:
            self._record(0, Timings(), started)
            raise
        if result is None:
            return None
        self.plan = result.plan
        self._record(len(result.plan.indices), result.timings, started)
        self._loader._suggest_workers(self._workers)
        self._loader._maker.log.add(result.replaced)
        return result.plan.step, (result.value,)

    def close(self) -> None:
        self._stream.close()

    def _record(self, samples: int, timings: Timings, started: float) -> None:
        away = None if self._returned is None else started - self._returned
        self._returned = time.perf_counter()
        self._loader._stats.add(samples, timings, self._returned - started, away)


class BatchMaker:
    """Starts loading batches for each iteration over a loader, and reuses the batch buffers."""

    def __init__(self, dataset: Loadable, num_threads: int | None, prefetch_batches: int) -> None:
        self.dataset = dataset
        self._num_threads = checks.thread_count(num_threads) or num_threads_of(dataset)
        self._prefetch_batches = checks.integer("prefetch_batches", prefetch_batches, 1)
        # The buffers hold the prefetched batches, the one being delivered, and the previous one.
        self.memory = PooledMemory(most_kept=self._prefetch_batches + 2)
        self.log = ReplacementLog("left out" if Order.of(dataset).packs() else "replaced")
        self._limit = AheadLimit()

    def stream(
        self, plans: Plans, finish: Finish, converts_on_device: bool = False, **options: Any
    ) -> BatchStream:
        stop_if_exiting()
        table = table_of(self.dataset)
        return stream_batches(
            table.for_device() if converts_on_device else table,
            plans,
            finish,
            depth=self._prefetch_batches,
            threads=self._num_threads,
            memory=self.memory,
            limit=self._limit,
            **options,
        )

    def most_workers(self, useful: int) -> int:
        return self._limit.workers(useful, self._prefetch_batches)


def position_of(loader: Loader) -> Position:
    return loader._position


def device_of(loader: Loader) -> torch.device | None:
    return loader._target_device


def set_device(loader: Loader, device: torch.device) -> None:
    loader._target_device = device


def _check_num_workers(given: Any) -> int | Literal["auto"]:
    if not isinstance(given, str):
        return checks.integer("num_workers", given, 0)
    if given != "auto":
        raise TypeError(f'num_workers must be an integer or "auto", not {given!r}')
    return "auto"


def _useful_workers() -> int:
    """Return the number of worker processes that this rank can use, which may be 0."""
    cpus = rank_cpus()
    # One worker is no faster than none, and a daemon process cannot have children.
    return cpus if cpus > 1 and not multiprocessing.current_process().daemon else 0
