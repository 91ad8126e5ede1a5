"""The iterable dataset, for the standard DataLoader."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from pyshard._base.errors import warn
from pyshard._base.released import public
from pyshard._datasets.arrangement import Arrangement, require_loadable
from pyshard._datasets.dataset import ShardDataset
from pyshard._datasets.transform_guard import RefusesTransform
from pyshard._engine.batch import Batch
from pyshard._engine.prefetch import stop_if_exiting
from pyshard._engine.stream import BatchStream
from pyshard._loading.base import LoaderBase
from pyshard._order.blocks import Blocks
from pyshard._order.buckets import order_for
from pyshard._order.passes import Cursor
from pyshard._order.plans import Place
from pyshard._order.shared_epochs import SharedEpochs
from pyshard._order.state import place_of, state_of


@public
class IterableShardDataset(LoaderBase, RefusesTransform, IterableDataset[Any]):
    """This rank's samples, for a DataLoader with the same `batch_size`.

    Whole batches are dealt to the DataLoader's workers in turn, so its length is exact and its
    batches do not depend on their number. Native threads decode ahead wherever it runs.

    The arguments are those of `Loader`. Set `drop_last` here; on the DataLoader it is not needed.
    Over `buckets` it yields whole batches, for a DataLoader with ``batch_size=None``.

    Example:
        dataset = pyshard.ShardDataset("demo/shards", ("jpg", "cls"))
        stream = pyshard.IterableShardDataset(dataset, batch_size=8, shuffle=True)
        loader = torch.utils.data.DataLoader(stream, 8, num_workers=2, collate_fn=pyshard.collate)
        assert len(loader) == 12
    """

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
        prefetch_batches: int = 2,
    ) -> None:
        require_loadable(dataset, "IterableShardDataset")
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
        self._epochs = order.epochs = SharedEpochs()
        self._set_up(dataset, order, num_threads, prefetch_batches)
        self._loaded: Cursor | None = None  # A worker's own state.

    def __getstate__(self) -> dict[str, Any]:
        self._order.warn_if_split_again("IterableShardDataset")  # Spawned workers cannot tell.
        return self.__dict__

    def __len__(self) -> int:
        """This rank's samples in a full epoch."""
        return self._order.full_share().samples

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, also for persistent workers. Until then, each pass is the next."""
        self._passes.choose(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where this process's samples so far end. With workers, use StatefulDataLoader's."""
        worker = get_worker_info()
        if worker is None and self._epochs.workers_had_last_pass():
            raise RuntimeError(
                "only a DataLoader knows how far its workers' batches have been consumed; "
                "use torchdata's StatefulDataLoader or pyshard.Loader, and save its state"
            )
        cursor = self._passes.cursor()
        state = state_of(self._order, cursor.place)
        return state if worker is None else {**state, "turn": cursor.turn}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`."""
        place = place_of(self._order, state)
        self._passes.current = None
        if "turn" not in state:
            self._passes.resume(place)
        elif get_worker_info() is None:
            raise ValueError("this is one worker's state; load it through StatefulDataLoader")
        elif state["global_batch_size"] != self._order.global_batch_size():
            raise ValueError(
                "the workers' states need the global batch size that they were saved with, "
                f"{state['global_batch_size']}; pyshard.Loader resumes with any"
            )
        else:
            self._loaded = Cursor(place, state["turn"])

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        if worker is None:
            self._passes.current = None
            return _Samples(self, functools.partial(self._start_here, []), 1)
        # Claimed now, not at the first sample, which a worker may never be asked for.
        ticket, workers = self._epochs.claim(), worker.num_workers
        loaded, self._loaded = self._loaded, None
        self._passes.current = cursor = loaded or Cursor(self._begin(ticket), worker.id)
        if loaded is None:
            return _Samples(self, lambda: cursor, workers)
        self._epochs.anchor(ticket, loaded.place.epoch)
        done = loaded.turn >= self._order.share(loaded.place).steps
        self._epochs.vote(worker.id, loaded.place.epoch + done)
        return _Samples(self, lambda: self._resume(ticket, cursor, worker.id, workers), workers)

    def _begin(self, ticket: int) -> Place:
        # Workers start at different times, and the epoch may be chosen in between.
        epoch = self._epochs.agree(ticket, self._passes.start_of(ticket).epoch)
        if (saved := self._epochs.saved_for(ticket)) is not None:
            self._epochs.anchor(ticket, epoch)
        return saved if saved is not None and saved.epoch == epoch else Place(epoch, 0)

    def _start_here(self, ticket: list[int]) -> Cursor:
        """After an interrupt it is called again, and must not claim a second ticket."""
        if not ticket or ticket[0] == self._epochs.next_ticket():
            ticket[:] = [self._passes.begin().ticket]
            ticket[0] = self._epochs.claim()
        return Cursor(self._begin(ticket[0]))

    def _resume(self, ticket: int, own: Cursor, worker: int, workers: int) -> Cursor:
        """StatefulDataLoader has started all workers by now, so all have voted.

        A worker's state shows when it is done with an epoch, but not whether the others are.
        """
        agreed, chosen = self._epochs.lowest_vote(workers), self._epochs.chosen
        epoch = self._epochs.agree(ticket, agreed if chosen is None else chosen)
        if epoch == own.place.epoch:
            self._epochs.anchor(ticket, epoch)
            return own
        # After a finished state, StatefulDataLoader may start a pass, prefetch, and throw it away.
        # So a pass that goes on to the next epoch keeps its ticket, and counts only at its end.
        if agreed > own.place.epoch:  # The DataLoader goes on asking its workers in turn.
            return Cursor(Place(epoch, 0), own.turn - self._order.share(own.place).steps, ticket)
        return Cursor(Place(epoch, 0), worker, ticket)


class _Samples(Iterator[Any]):
    """One process's part of a pass, which begins at the first `next`.

    It is no generator, because that would seem to be at its end after any exception.
    """

    def __init__(
        self, dataset: IterableShardDataset, begin: Callable[[], Cursor], workers: int
    ) -> None:
        self._dataset, self._begin, self._workers = dataset, begin, workers
        self._cursor: Cursor | None = None
        self._stream: BatchStream | None = None
        # A step, its batch once that is there, and how many of its samples are handed out.
        self._at: tuple[int, list[Any], int] = 0, [], 0
        self._closed = False

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        stream = self._stream or self._open()
        dataset, cursor, steps = self._dataset, self._cursor, self._plans.steps.stop
        assert cursor is not None
        step, samples, taken = self._at
        if not samples:
            if cursor.ticket and step == steps - 1:
                dataset._epochs.anchor(cursor.ticket, cursor.place.epoch)
            if (result := stream.take(step)) is None:
                raise StopIteration
            step, samples = result.plan.step, result.value
            dataset._log.add(result.replaced)

        at = (
            (step, samples, taken + 1)
            if taken + 1 < len(samples)
            else (step + self._workers, [], 0)
        )
        place, turn = self._plans.place(at[0], at[2]), max(at[0] - steps, 0)
        # No call may follow: it would let signals in.
        self._at, cursor.place, cursor.turn, dataset._passes.current = at, place, turn, cursor
        return samples[taken]

    def close(self) -> None:
        self._closed = True
        if self._stream is not None:
            self._stream.close()

    def _open(self) -> BatchStream:
        stop_if_exiting()
        dataset, order = self._dataset, self._dataset._order
        dataset._passes.current = self._cursor = cursor = self._cursor or self._begin()
        order.warn_if_empty()
        order.warn_if_split_again("IterableShardDataset")
        if self._workers > 1 and cursor.turn == 0 and order.blocks is not None:
            warn(
                f"each of {self._workers} workers needs only some samples of each run of Blocks, "
                "so reads are small; pyshard.Loader(num_workers=...) reads once for all its workers"
            )
        plans = order.plans(cursor.place)
        self._plans = plans.over(plans.steps[cursor.turn :: self._workers])
        self._at = cursor.turn, [], 0
        self._stream = dataset._stream(
            self._plans, functools.partial(_finish, order.yields_batches)
        )
        return self._stream


def _finish(as_one: bool, batch: Batch) -> list[Any]:
    if get_worker_info() is not None:
        batch.plan.seed_generators()
    return [batch.collated()] if as_one else batch.samples()
