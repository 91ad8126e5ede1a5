"""The position of an iterable dataset, which its copies in DataLoader workers share.

Note [Workers' tickets]

Workers get a copy of the dataset and cannot talk to their parent. So the dataset holds a small
table in shared memory, on which the workers of each pass claim one numbered ticket. The first
worker to ask fixes the ticket's epoch for the others. Nothing takes a lock, so a worker that is
killed blocks nobody.

How far a worker gets in a pass that the consumer leaves early is a race, and ranks must not depend
on it. So without `set_epoch` or a loaded state, every ticket is an epoch. With either, the start
holds until a pass finishes.

StatefulDataLoader gives each worker a state of its own. Such a state shows whether that worker has
finished its epoch, but not whether the others have. So each worker writes a vote in `__iter__`, and
reads all votes at its first item, by which time the DataLoader has started every worker.
"""

import multiprocessing.context
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from pyshard import _core
from pyshard._base.shared_memory import new_shared
from pyshard._base.types import Ints
from pyshard._order import job_store
from pyshard._order.epochs import STATE_WORDS, Epochs, Start
from pyshard._order.order import Order
from pyshard._order.plans import Place, Plans
from pyshard._order.position import Cursor, Pass, Position, Source

MOST_WORKERS = 256
_ROWS = 64  # One for each consumer: ranks that are forked or spawned share the table.
_RECENT = 8
_TICKET_BITS = 32
_TAGS = 256

# The words of a row, after those that it has as an Epochs.
_LAST_WORKERS = STATE_WORDS
_TICKETS = _LAST_WORKERS + 1
_EPOCHS = _TICKETS + _RECENT  # By recent ticket: its start, above a tag that names the ticket.
_CLAIMED = _EPOCHS + _RECENT  # By worker, in half words: the recent tickets that it has claimed.
_VOTES = _CLAIMED + MOST_WORKERS * _RECENT // 2
_OWNER = _VOTES + MOST_WORKERS
_WORDS = _OWNER + 1


class SharedPosition(Position):
    """See Note [Workers' tickets]."""

    _epochs: "_SharedEpochs"

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._epochs = _SharedEpochs()
        self._worker_state: tuple[Place, int] | None = None  # A loaded place and turn.
        self._of_parent: tuple[job_store.JobStore | None, int] | None = None
        if order.ranks.rank is None:
            job_store.join_before_forks()

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is None:
            return vars(self)
        # A spawned worker has neither its parent's process group nor its parent's stack.
        parent = super()._job_store(), super()._batches_ahead()
        return {**vars(self), "_of_parent": parent}

    def state_dict(self) -> dict[str, Any]:
        if get_worker_info() is not None:
            cursor = self._followed()
            return {**super().state_dict(), "turn": cursor.turn if cursor else 0}
        if self._epochs.workers_had_last_pass():
            raise RuntimeError(
                "only a DataLoader knows how far its workers' batches have been consumed; "
                "use torchdata's StatefulDataLoader or pyshard.Loader, and save its state"
            )
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or "turn" not in state:
            super().load_state_dict(state)
            return
        if get_worker_info() is None:
            raise ValueError("this is one worker's state; load it through StatefulDataLoader")
        place = self._adopt(state)
        if state["global_batch_size"] != self.order.global_batch_size:
            raise ValueError(
                "the workers' states need the global batch size that they were saved with, "
                f"{state['global_batch_size']}; pyshard.Loader resumes with any"
            )
        self._worker_state = place, state["turn"]

    def iterate(self, open_source: Callable[[Plans], Source]) -> Pass:
        if (worker := get_worker_info()) is None:
            return super().iterate(open_source)
        # The ticket is claimed now, because a worker may never be asked for a sample.
        epochs, workers = self._epochs, worker.num_workers
        ticket, self._main = epochs.claim(), None
        loaded, self._worker_state = self._worker_state, None
        if loaded is None:
            start = self._agreed_start(ticket)
            self._main = self._latest = cursor = self._cursor_at(start, ticket, worker.id)
            return Pass(self, open_source, lambda: cursor, workers)
        place, turn = loaded
        own = self._cursor_at(Start(place, is_loaded=True), ticket, turn)
        self._main = self._latest = own
        epochs.anchor(ticket, place.epoch)
        epochs.vote(worker.id, place.epoch + (turn >= self.order.length(place.position).steps))
        return Pass(self, open_source, lambda: self._resume(own, worker.id, workers), workers)

    def _agreed_start(self, ticket: int) -> Start:
        """Workers start at different times. In between, the epoch may be chosen anew, or a quick
        worker may use up the loaded state.
        """
        own = self._start_of(ticket)
        epoch, is_resumed = self._epochs.agree(ticket, own.place.epoch, own.place.position > 0)
        place = Place(epoch, self._epochs.saved_position if is_resumed else 0)
        return own if own.place == place else Start(place, is_chosen=True)

    def _resume(self, own: Cursor, worker: int, workers: int) -> Cursor:
        voted, chosen = self._epochs.lowest_vote(workers), self._epochs.chosen
        epoch, _ = self._epochs.agree(own.ticket, voted if chosen is None else chosen, False)
        if epoch != own.place.epoch:
            # After a finished epoch, the DataLoader continues to ask its workers in turn.
            steps = self.order.length(own.place.position).steps
            own.turn = own.turn - steps if voted > own.place.epoch else worker
            own.place, own.may_be_discarded = Place(epoch, 0), chosen is not None
        return own

    def _followed(self) -> Cursor | None:
        return super()._followed() if get_worker_info() is None else self._main

    def _plain_look(self) -> int:
        return super()._plain_look() if get_worker_info() is None else 0

    def _advance(self, cursor: Cursor, batches: int) -> None:
        if get_worker_info() is None:
            super()._advance(cursor, batches)

    def _count(self, cursor: Cursor) -> None:
        if get_worker_info() is None:
            super()._count(cursor)
        elif (
            cursor.ticket > self._epochs.counted_ticket
        ):  # A late worker must not undo a later pass.
            self._epochs.count(cursor.ticket, cursor.place.epoch, cursor.ticket)

    def _batches_ahead(self) -> int:
        return self._of_parent[1] if self._of_parent else super()._batches_ahead()

    def _job_store(self) -> job_store.JobStore | None:
        if (worker := get_worker_info()) is None:
            return super()._job_store()
        store = self._of_parent[0] if self._of_parent else job_store.joined_store()
        return store if worker.id == 0 and self.order.ranks.must_agree else None


class _SharedEpochs(Epochs):
    def __init__(self, inherited: Ints | None = None) -> None:
        self._table = new_shared(_ROWS * _WORDS * 8, torch.int64).view(_ROWS, _WORDS)
        # Filled by numpy: torch would start OpenMP threads, after which a forked rank hangs.
        self._table.numpy().fill(0)
        self._passes = 0
        self._latest_row = 0  # A new consumer goes on from where its copy was made.
        if inherited is not None:
            self._table.numpy()[0, :_OWNER] = inherited[:_OWNER]
        self._table.numpy()[0, _OWNER] = os.getpid()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # A plain pickle is a dataset of its own, as a deep copy is.
        if not self._table.is_shared():  # type: ignore[no-untyped-call]
            _SharedEpochs.__init__(self, self._table.numpy()[self._latest_row])

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SharedEpochs":
        return _SharedEpochs(self._table.numpy()[self._latest_row])

    def next_ticket(self) -> int:
        return int(_numbers(self._row()[_TICKETS:_EPOCHS]).max()) + 1

    def claim(self) -> int:
        """The ticket of the pass that the caller begins. All its workers get the same."""
        row, worker = self._row(), get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 0)
        if workers > MOST_WORKERS:
            raise ValueError(f"num_workers must be at most {MOST_WORKERS}")
        self._passes += 1
        # The base seed tells passes apart when workers are new, and the count when they persist.
        base_seed = worker.seed - number if worker else 0
        key = hash((base_seed, self._passes, workers)) & 0x3FFFFFFF | 1
        claimed = row[_CLAIMED:_VOTES].view(np.uint32).reshape(MOST_WORKERS, _RECENT)[number]
        while True:
            words = row[_TICKETS:_EPOCHS].copy()
            numbers, alike = _numbers(words), words >> _TICKET_BITS == key
            # Keys repeat when torch is seeded again, and passes with other keys may overlap ours.
            ours = numbers[alike & (numbers > numbers[alike & (numbers == claimed)].max(initial=0))]
            ticket = int(ours.max() if len(ours) else numbers.max() + 1)
            place = ticket % _RECENT
            if len(ours) or _core.compare_exchange(
                row, _TICKETS + place, int(words[place]), key << _TICKET_BITS | ticket
            ):
                claimed[place], row[_LAST_WORKERS] = ticket, workers
                return ticket

    def agree(self, ticket: int, epoch: int, is_resumed: bool) -> tuple[int, bool]:
        """The values that the first worker to ask proposed for `ticket`."""
        row, place, tag = self._row(), _EPOCHS + ticket % _RECENT, ticket % (_TAGS - 1) + 1
        while (word := int(row[place])) % _TAGS != tag:
            _core.compare_exchange(row, place, word, (2 * epoch + is_resumed) * _TAGS + tag)
        return word // _TAGS // 2, word // _TAGS % 2 == 1

    def workers_had_last_pass(self) -> bool:
        return bool(self._row()[_LAST_WORKERS])

    def save(self, place: Place) -> None:
        super().save(place)
        self._row()[_LAST_WORKERS] = 0

    def vote(self, worker: int, epoch: int) -> None:
        self._row()[_VOTES + worker] = epoch

    def lowest_vote(self, workers: int) -> int:
        return int(self._row()[_VOTES : _VOTES + workers].min())

    def _row(self) -> Ints:
        parent = multiprocessing.parent_process() if get_worker_info() is not None else None
        consumer = parent.pid if parent and parent.pid else os.getpid()
        table = self._table.numpy()
        for number, row in enumerate(table):
            # A negative owner is still filling the row; it has a moment's copying left to do.
            if _core.compare_exchange(row, _OWNER, 0, -consumer):
                row[:_OWNER] = table[self._latest_row, :_OWNER]
                _core.compare_exchange(row, _OWNER, -consumer, consumer)
            while row[_OWNER] == -consumer:
                os.sched_yield()
            if row[_OWNER] == consumer:
                self._latest_row = number
                return row  # type: ignore[no-any-return]
        raise RuntimeError(
            f"over {_ROWS} processes read one IterableShardDataset; make one in each process"
        )


def _numbers(words: Ints) -> Ints:
    numbers: Ints = words & np.int64((1 << _TICKET_BITS) - 1)
    return numbers
