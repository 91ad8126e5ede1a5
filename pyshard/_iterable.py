"""The iterable dataset, for the standard DataLoader."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from pyshard import _checks
from pyshard._batch import Batch, ReplacementLog
from pyshard._blocks import Blocks
from pyshard._board import MOST_WORKERS, Board
from pyshard._cpus import default_threads
from pyshard._dataset import ShardDataset
from pyshard._errors import warn
from pyshard._ignored import WarnsOfTransform
from pyshard._memory import PooledMemory
from pyshard._mix import require_loadable
from pyshard._mixed import Mix
from pyshard._order import LAST_EPOCH, Order, Place
from pyshard._stream import BatchStream, stream_here


class _Cursor(NamedTuple):
    """Where one worker goes on: with the batch that is `turn` steps after `place`."""

    place: Place
    turn: int


class _Start(NamedTuple):
    cursor: _Cursor
    at_last_step: Callable[[], None] = lambda: None


class IterableShardDataset(WarnsOfTransform, IterableDataset[Any]):
    """This rank's samples, for a DataLoader with the same `batch_size`.

    Whole batches are dealt to the DataLoader's workers in turn, so its length is exact and its
    batches do not depend on their number. Native threads decode ahead wherever it runs.

    The arguments are those of `Loader`. Set `drop_last` here; on the DataLoader it is not needed.
    """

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
        prefetch_batches: int = 2,
    ) -> None:
        require_loadable(dataset, "IterableShardDataset")
        self._dataset = dataset
        self._order = Order(
            dataset, batch_size, shuffle, seed, drop_last, samples_per_epoch, rank, world_size
        )
        self._num_threads = _checks.thread_count(num_threads) or dataset._num_threads
        self._prefetch_batches = _checks.integer("prefetch_batches", prefetch_batches, 1)
        self._memory = PooledMemory(most_kept=self._prefetch_batches + 2)
        self._log = ReplacementLog()
        self._board = self._order.notes = Board()
        self._cursor: _Cursor | None = None  # Of the pass under way in this process.
        self._loaded: _Cursor | None = None  # A worker's own state.

    def __getstate__(self) -> dict[str, Any]:
        self._order.warn_if_split_again("IterableShardDataset")  # Spawned workers cannot tell.
        return self.__dict__

    @property
    def dataset(self) -> ShardDataset | Mix:
        return self._dataset

    @property
    def batch_size(self) -> int:
        return self._order.batch_size

    def __len__(self) -> int:
        """This rank's samples in a full epoch."""
        return self._order.full_share().samples

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, also for persistent workers. Until then, each pass is the next."""
        self._board.choose(epoch := _checks.integer("epoch", epoch, 0, LAST_EPOCH))
        if self._cursor is not None and self._cursor.place.epoch != epoch:
            self._cursor = None

    def state_dict(self) -> dict[str, Any]:
        """Where this process's samples so far end. With workers, use StatefulDataLoader's."""
        worker = get_worker_info()
        if worker is None and self._board.workers_had_last_pass():
            raise RuntimeError(
                "only a DataLoader knows how far its workers' batches have been consumed; "
                "use torchdata's StatefulDataLoader or pyshard.Loader, and save its state"
            )
        place, turn = self._cursor or (self._start_of(self._board.next_ticket(), False), 0)
        state = self._order.state(place)
        return state if worker is None else {**state, "turn": turn}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`."""
        place = self._order.place_of(state)
        self._cursor = None
        if "turn" not in state:
            self._board.save(place)
        elif get_worker_info() is None:
            raise ValueError("this is one worker's state; load it through StatefulDataLoader")
        elif state["global_batch_size"] != self._order.global_batch_size():
            raise ValueError(
                "the workers' states need the global batch size that they were saved with, "
                f"{state['global_batch_size']}; pyshard.Loader resumes with any"
            )
        else:
            self._loaded = _Cursor(place, state["turn"])

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        if worker is None:
            self._cursor = None
            return _Samples(self, functools.partial(self._start_here, []), 1)
        if worker.num_workers > MOST_WORKERS:
            raise ValueError(f"num_workers must be at most {MOST_WORKERS}")
        # Claimed now, not at the first sample, which a worker may never be asked for.
        ticket = self._board.claim()
        loaded, self._loaded = self._loaded, None
        if loaded is None:
            self._cursor = _Cursor(self._begin(ticket), worker.id)
            start = _Start(self._cursor)
            return _Samples(self, lambda: start, worker.num_workers)
        self._cursor = loaded
        self._board.anchor(ticket, loaded.place.epoch)
        done = loaded.turn >= self._order.share(loaded.place).steps
        self._board.vote(worker.id, loaded.place.epoch + done)
        resume = functools.partial(
            self._resume_worker, ticket, loaded, worker.id, worker.num_workers
        )
        return _Samples(self, resume, worker.num_workers)

    def _start_of(self, ticket: int, roll_over: bool) -> Place:
        chosen, saved = self._board.chosen, self._board.saved_for(ticket)
        if saved is None or chosen not in (None, saved.epoch):
            return Place(self._board.epoch_of(ticket) if chosen is None else chosen, 0)
        if roll_over and chosen is None and self._order.is_end(saved):
            return Place(saved.epoch + 1, 0)
        return saved

    def _begin(self, ticket: int) -> Place:
        # Workers start at different times, and the board may change in between.
        epoch = self._board.agree(ticket, self._start_of(ticket, True).epoch)
        if (saved := self._board.saved_for(ticket)) is not None:
            self._board.anchor(ticket, epoch)
        return saved if saved is not None and saved.epoch == epoch else Place(epoch, 0)

    def _start_here(self, ticket: list[int]) -> _Start:
        """After an interrupt it is called again, and must not claim a second ticket."""
        if not ticket or ticket[0] == self._board.next_ticket():
            ticket[:] = [self._board.next_ticket()]
            self._cursor = _Cursor(self._start_of(ticket[0], False), 0)  # For state_dict().
            ticket[0] = self._board.claim()
        return _Start(_Cursor(self._begin(ticket[0]), 0))

    def _resume_worker(self, ticket: int, own: _Cursor, worker: int, workers: int) -> _Start:
        """StatefulDataLoader has started all workers by now, so all have voted.

        A worker's state shows when it is done with an epoch, but not whether the others are.
        """
        agreed, chosen = self._board.lowest_vote(workers), self._board.chosen
        epoch = self._board.agree(ticket, agreed if chosen is None else chosen)
        if epoch == own.place.epoch:
            self._board.anchor(ticket, epoch)
        elif agreed > own.place.epoch:  # The DataLoader goes on asking its workers in turn.
            own = _Cursor(Place(epoch, 0), own.turn - self._order.share(own.place).steps)
        else:
            own = _Cursor(Place(epoch, 0), worker)
        # After a finished state, StatefulDataLoader may start a pass, prefetch, and throw it away.
        # So a pass that went on to the next epoch counts only at its end.
        return _Start(own, lambda: self._board.anchor(ticket, epoch))


class _Samples(Iterator[Any]):
    """One process's part of a pass, which begins at the first `next`.

    It is no generator, because that would seem to be at its end after any exception.
    """

    def __init__(
        self, dataset: IterableShardDataset, begin: Callable[[], _Start], workers: int
    ) -> None:
        self._dataset, self._begin, self._workers = dataset, begin, workers
        self._start: _Start | None = None
        self._stream: BatchStream | None = None
        # A step, its batch once that is there, and how many of its samples are handed out.
        self._at: tuple[int, list[Any], int] = 0, [], 0
        self._closed = False

    def __next__(self) -> Any:
        if self._closed:
            raise StopIteration
        stream = self._stream or self._open()
        assert self._start is not None
        dataset, share, size = self._dataset, self._share, self._dataset.batch_size
        step, samples, taken = self._at
        if not samples:
            if step == share.steps - 1:
                self._start.at_last_step()
            if (found := stream.take(step)) is None:
                raise StopIteration
            step, made = found
            samples = made.value
            dataset._log.add(made.replaced)

        if taken + 1 < len(samples):
            at, following, turn = (step, samples, taken + 1), step * size + taken + 1, 0
        else:
            step += self._workers
            at, following, turn = (step, [], 0), step * size, max(step - share.steps, 0)
        position = share.consumed_after(min(following, share.samples))
        cursor = _Cursor(Place(self._start.cursor.place.epoch, position), turn)
        # No call may follow, not even of __setattr__: it would let signals in.
        self._at, dataset.__dict__["_cursor"] = at, cursor
        return samples[taken]

    def close(self) -> None:
        self._closed = True
        if self._stream is not None:
            self._stream.close()

    def _open(self) -> BatchStream:
        dataset, order = self._dataset, self._dataset._order
        self._start = self._start or self._begin()
        dataset._cursor = start = self._start.cursor
        order.warn_if_empty()
        order.warn_if_split_again("IterableShardDataset")
        if self._workers > 1 and start.turn == 0 and order.blocks is not None:
            warn(
                f"each of {self._workers} workers needs only some samples of each run of Blocks, "
                "so reads are small; pyshard.Loader(num_workers=...) reads once for all its workers"
            )
        self._share = order.share(start.place)
        self._at = start.turn, [], 0
        self._stream = stream_here(
            dataset._dataset._contents,
            order,
            self._share,
            range(start.turn, self._share.steps, self._workers),
            _finish,
            memory=dataset._memory,
            threads=dataset._num_threads or default_threads(),
            depth=dataset._prefetch_batches,
        )
        return self._stream


def _finish(batch: Batch) -> list[Any]:
    if get_worker_info() is not None:
        batch.picks.seed_generators()
    return batch.samples()
