"""The iterable dataset, for the standard DataLoader."""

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
from pyshard._memory import PooledMemory
from pyshard._mix import require_loadable
from pyshard._mixed import Mix
from pyshard._order import LAST_EPOCH, Order, Place
from pyshard._prefetch import Prefetcher
from pyshard._read_ahead import ReadAhead


class _Cursor(NamedTuple):
    """Where one worker goes on: with the batch that is `turn` steps after `place`."""

    place: Place
    turn: int


class IterableShardDataset(IterableDataset[Any]):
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
            return self._pass_here()
        if worker.num_workers > MOST_WORKERS:
            raise ValueError(f"num_workers must be at most {MOST_WORKERS}")
        # Claimed now, not at the first sample, which a worker may never be asked for.
        ticket = self._board.claim()
        loaded, self._loaded = self._loaded, None
        if loaded is None:
            self._cursor = _Cursor(self._begin(ticket), worker.id)
            return self._samples(self._cursor, worker.num_workers)
        self._cursor = loaded
        self._board.anchor(ticket, loaded.place.epoch)
        done = loaded.turn >= self._order.share(loaded.place).steps
        self._board.vote(worker.id, loaded.place.epoch + done)
        return self._resume_worker(ticket, loaded, worker.id, worker.num_workers)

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

    def _pass_here(self) -> Iterator[Any]:
        yield from self._samples(_Cursor(self._begin(self._board.claim()), 0), 1)

    def _resume_worker(self, ticket: int, own: _Cursor, worker: int, workers: int) -> Iterator[Any]:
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
        yield from self._samples(own, workers, lambda: self._board.anchor(ticket, epoch))

    def _samples(
        self, start: _Cursor, workers: int, at_last_step: Callable[[], None] = lambda: None
    ) -> Iterator[Any]:
        self._order.warn_if_empty()
        self._order.warn_if_split_again("IterableShardDataset")
        if workers > 1 and start.turn == 0 and self._order.blocks is not None:
            warn(
                f"each of {workers} workers needs only some samples of each run of Blocks, so "
                "reads are small; pyshard.Loader(num_workers=...) reads once for all its workers"
            )
        self._cursor = start
        share, size = self._order.share(start.place), self.batch_size
        steps = range(start.turn, share.steps, workers)
        prefetcher = Prefetcher(
            self._dataset._contents,
            ReadAhead(self._dataset._contents, self._order, share, steps),
            self._memory,
            _finish,
            threads=self._num_threads or default_threads(),
            depth=self._prefetch_batches,
            in_background=False,
        )
        try:
            for step in steps:
                if step == share.steps - 1:
                    at_last_step()
                made = prefetcher.take()
                if made.error is not None:
                    raise made.error
                self._log.add(made.replaced)
                for taken, sample in enumerate(made.value, 1):
                    done = taken == len(made.value)
                    following = (step + workers) * size if done else step * size + taken
                    position = share.consumed_after(min(following, share.samples))
                    turn = max(step + workers - share.steps, 0) if done else 0
                    self._cursor = _Cursor(Place(start.place.epoch, position), turn)
                    yield sample
        finally:
            prefetcher.close()


def _finish(batch: Batch) -> list[Any]:
    if get_worker_info() is not None:
        batch.picks.seed_generators()
    return batch.samples()
