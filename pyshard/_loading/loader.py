"""The loader: native threads, and no worker processes unless they are asked for."""

import functools
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.utils.data import get_worker_info

from pyshard._base import checks
from pyshard._base.errors import logger, warn
from pyshard._base.ranks import Ranks
from pyshard._base.released import public
from pyshard._datasets.arrangement import Arrangement, require_loadable
from pyshard._datasets.dataset import ShardDataset
from pyshard._datasets.transform_guard import RefusesTransform
from pyshard._engine.batch import Batch, Timings
from pyshard._engine.collate import collate
from pyshard._engine.delivery import current_gpu, usable
from pyshard._engine.stats import Stats
from pyshard._engine.stream import BatchStream
from pyshard._loading.batch_maker import BatchMaker
from pyshard._loading.sampler import Batching, ShardSampler, loader_sampler
from pyshard._loading.worker_count import python_advice, useful_workers, worker_count
from pyshard._order import callers
from pyshard._order.blocks import Blocks
from pyshard._order.order import Order
from pyshard._order.plans import BatchPlan, Plans
from pyshard._order.position import Position
from pyshard._order.state import resumed

CollateFn = Callable[[list[Any]], Any]


@public
class Loader(RefusesTransform):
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
        rank: By default from ``torch.distributed``, or else from torchrun's or Horovod's variables.
        world_size: By default found in the same way.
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
    def dataset(self) -> ShardDataset | Arrangement:
        return self._maker.dataset

    @property
    def batch_size(self) -> int:
        return self._position.order.batch_size

    @functools.cached_property
    def sampler(self) -> ShardSampler:
        """Its `set_epoch` drives this loader."""
        return loader_sampler(self._position)

    @functools.cached_property
    def batch_sampler(self) -> Batching:
        """For frameworks, which read its ``batch_size``, ``drop_last`` and ``sampler``."""
        return Batching(self.batch_size, self._position.order.drop_last, self.sampler)

    def __len__(self) -> int:
        """The steps of a full epoch, also while a resumed one has fewer left."""
        return self._position.order.length().steps

    def __iter__(self) -> Iterator[Any]:
        batches = self._position.iterate(functools.partial(BatchSource, self))
        batches.on_start = self._resume_under_lightning
        return batches

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. The passes after it are the following epochs."""
        self._position.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """How far the pass in progress has come: a few plain values, equal on every rank."""
        return self._position.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass continue from `state`, on any number of ranks and workers."""
        order = self._position.order
        resumed(order, state)  # The state is checked before its values are read.
        before, now = state["global_batch_size"], order.global_batch_size
        # This includes an epoch's last step, whose count Lightning carries into the next epoch.
        if before != now and state["position"] > 0 and callers.is_lightning_fit():
            raise ValueError(
                f"the global batch size changes from {before} to {now}, and Lightning counts "
                f"steps, not samples. Choose batch_size so that batch_size x ranks is {before}, "
                "or resume, without max_steps, from a checkpoint saved after an epoch had ended"
            )
        self._position.load_state_dict(state)
        if order.changes_steps(state):
            warn(
                f"the global batch size changes from {before} to {now} in mid-epoch; no sample is "
                "lost or repeated, but the number of steps differs"
            )

    def stats(self, *, reset: bool = False) -> dict[str, Any]:
        """Totals on this rank, and under "limit" what the consumer waits for.

        That is "reading", "decoding" or "python", or None while the loader keeps ahead. With
        `reset`, the next totals count from now.
        """
        totals = {
            **self._stats.as_dict(),
            "replaced": self._maker.log.count - self._replaced_before,
        }
        if reset:
            self._stats, self._replaced_before = Stats(), self._maker.log.count
        return totals

    def close(self) -> None:
        """Stop the passes under way, and free threads and buffers. A new pass can follow."""
        for stream in list(self._streams):
            stream.close()
        self._maker.memory.clear()
        self._position.close_passes()

    def _resume_under_lightning(self) -> None:
        # Only the trainer's own pass follows a call of set_epoch.
        if (epoch := self._position.chosen_epoch) is None or self._position.has_loaded_state:
            return
        if (state := self._checkpointed_state()) is not None and state["epoch"] == epoch:
            self.load_state_dict(state)

    def _checkpointed_state(self) -> Mapping[str, Any] | None:
        return callers.state_left_by_lightning(self)

    def _workers(self) -> int:
        if self._num_workers != "auto":
            return self._num_workers
        return useful_workers() if self._python_steps() else 0

    def _python_steps(self) -> list[object]:
        is_ours = getattr(self.collate_fn, "func", self.collate_fn) in (None, collate)
        return self.dataset._table.python_steps() + ([] if is_ours else [self.collate_fn])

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


class BatchSource:
    """The batches of one pass. BatchStream says what follows an error."""

    steps_per_batch = 1

    def __init__(self, loader: Loader, plans: Plans) -> None:
        self._loader, self._workers = loader, loader._workers()
        self._started: float | None = time.perf_counter()
        self._left: float | None = None  # When the consumer last had an answer.
        self.plan: BatchPlan | None = None  # Of the batch that was taken last.
        device = loader._delivers_to and usable(loader._delivers_to)
        options = {"workers": self._workers, "pin": loader._pins(device), "device": device}
        finish = functools.partial(_finish, loader.collate_fn)
        self._stream = loader._maker.stream(plans, finish, in_background=True, **options)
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
        self._loader._advise(self._workers)
        self._loader._maker.log.add(result.replaced)
        return result.plan.step, (result.value,)

    def close(self) -> None:
        self._stream.close()

    def _record(self, samples: int, timings: Timings, started: float) -> None:
        away = None if self._left is None else started - self._left
        self._left = time.perf_counter()
        self._loader._stats.add(samples, timings, self._left - started, away)
