"""Shares an iterable dataset's epoch and progress with its copies in DataLoader workers.

Note [Workers' tickets]

Workers get a copy of the dataset and cannot talk to their parent. So the dataset holds a small
table in shared memory, in which the workers of each pass (one iteration over the DataLoader) claim
a common serial number, called a ticket. The first worker to ask decides the ticket's epoch for the
others. Nothing takes a lock, so a killed worker cannot block the others.

If the consumer leaves a pass early, how far each worker gets is a race, and the ranks must not
depend on its outcome. So without `set_epoch` or a loaded state, every ticket is a new epoch. With
either of those, the start stays the same until a pass finishes.

StatefulDataLoader gives each worker its own state. Such a state shows whether that worker has
finished its epoch, but not whether the others have. So in `__iter__` each worker votes for the
epoch that it would load, and it reads all votes at its first item. By then the DataLoader has
started every worker.
"""

import multiprocessing.context
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.torch_utils import new_shared
from pyshard._order import job_store
from pyshard._order.order import Order
from pyshard._order.plans import EpochOffset, Plans
from pyshard._order.position import (
    COUNTED_TICKET,
    LOADED_POSITION,
    ROW_LENGTH,
    Pass,
    PassRecord,
    Position,
    Source,
    Start,
)

_MAX_WORKERS = 256
_ROWS = 64  # Each consumer process has a row, because forked or spawned ranks share the table.
_RECENT = 8  # The number of tickets that a row remembers.
_TICKET_BITS = 32
_TAGS = 256

# A row starts with the integers of a `Position`, and continues with these.
_LAST_WORKERS = ROW_LENGTH  # The number of workers in the latest pass.
_TICKETS = _LAST_WORKERS + 1  # For each recent ticket: the key of its pass, then its number.
_EPOCHS = _TICKETS + _RECENT  # For each recent ticket: its start, then a tag for the ticket.
_CLAIMED = _EPOCHS + _RECENT  # For each worker: the recent tickets that it has claimed, as uint32.
_VOTES = _CLAIMED + _MAX_WORKERS * _RECENT // 2
_OWNER = _VOTES + _MAX_WORKERS  # The process ID of the row's consumer.
_SHARED_ROW_LENGTH = _OWNER + 1


class SharedPosition(Position):
    """An epoch and resume state that DataLoader workers share. See Note [Workers' tickets]."""

    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._tickets = _TicketTable()
        self._worker_state: tuple[EpochOffset, int] | None = None  # A loaded offset and turn.
        self._from_parent: tuple[job_store.JobStore | None, int] | None = None
        if order.ranks.rank is None:
            job_store.connect_before_forks()

    def __getstate__(self) -> dict[str, Any]:
        if multiprocessing.context.get_spawning_popen() is None:
            return vars(self)
        # A spawned worker has neither its parent's process group nor its parent's call stack.
        parent = super().comparison_store(), super()._batches_ahead()
        return {**vars(self), "_from_parent": parent}

    def state_dict(self) -> dict[str, Any]:
        if get_worker_info() is not None:
            return {**super().state_dict(), "turn": self._main.turn if self._main else 0}
        if self._row()[_LAST_WORKERS]:
            raise RuntimeError(
                "state_dict() cannot be called on a dataset that DataLoader workers have iterated, "
                "because only the DataLoader knows which of their batches were consumed. Use "
                "torchdata's StatefulDataLoader or pyshard.Loader, and save the loader's state"
            )
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or "turn" not in state:
            super().load_state_dict(state)
            self._row()[_LAST_WORKERS] = 0
            return
        if get_worker_info() is None:
            raise ValueError(
                "this state was saved by one DataLoader worker, so the dataset cannot load it "
                "directly. Load the whole loader's state through StatefulDataLoader"
            )
        offset = self._adopt(state)
        if state["global_batch_size"] != self.order.global_batch_size:
            raise ValueError(
                "DataLoader workers can resume only with the global batch size that they were "
                f"saved with, {state['global_batch_size']}. Keep that size, or use pyshard.Loader, "
                "which resumes with any batch size"
            )
        self._worker_state = offset, state["turn"]

    def iterate(self, open_source: Callable[[Plans], Source]) -> Pass:
        if (worker := get_worker_info()) is None:
            return super().iterate(open_source)
        # The ticket is claimed now, because a worker may never be asked for a sample.
        ticket, self._main, workers = self._claim_ticket(), None, worker.num_workers
        loaded, self._worker_state = self._worker_state, None
        if loaded is None:
            record = self._new_record(self._agreed_start(ticket), ticket, worker.id)
            self._main = self._latest = record
            return Pass(self, open_source, lambda: record, workers)
        offset, turn = loaded
        record = self._new_record(Start(offset, is_loaded=True), ticket, turn)
        self._main = self._latest = record
        self._set_anchor(ticket, offset.epoch)
        is_finished = turn >= self.order.length(offset.position).steps
        self._row()[_VOTES + worker.id] = offset.epoch + is_finished
        return Pass(self, open_source, lambda: self._resume(record, worker.id, workers), workers)

    def peek_limit(self) -> int:
        return super().peek_limit() if get_worker_info() is None else 0

    def comparison_store(self) -> job_store.JobStore | None:
        if (worker := get_worker_info()) is None:
            return super().comparison_store()
        store = self._from_parent[0] if self._from_parent else job_store.connected_store()
        return store if worker.id == 0 and self.order.ranks.must_agree else None

    def _row(self) -> Ints:
        return self._tickets.row()

    def _unclaimed_ticket(self) -> int:
        return int(_ticket_numbers(self._row()[_TICKETS:_EPOCHS]).max()) + 1

    def _claim_ticket(self) -> int:
        return self._tickets.claim()

    def _batches_ahead(self) -> int:
        return self._from_parent[1] if self._from_parent else super()._batches_ahead()

    def _agreed_start(self, ticket: int) -> Start:
        """Return the epoch and position at which all workers of a DataLoader's iterator start.

        Workers start at different times. In between, the user may call `set_epoch` again, or a fast
        worker may finish and so use up the loaded state.
        """
        own = self._start_of(ticket)
        epoch, is_resumed = self._tickets.agree(ticket, own.offset.epoch, own.offset.position > 0)
        offset = EpochOffset(epoch, int(self._row()[LOADED_POSITION]) if is_resumed else 0)
        return own if own.offset == offset else Start(offset, is_requested=True)

    def _resume(self, record: PassRecord, worker: int, workers: int) -> PassRecord:
        """Continue from a worker's loaded state, or start a new epoch.

        A new epoch starts if the workers had finished the saved one, or if `set_epoch` asks for it.
        """
        voted, requested = int(self._row()[_VOTES : _VOTES + workers].min()), self.requested_epoch
        proposed = voted if requested is None else requested
        epoch, _ = self._tickets.agree(record.ticket, proposed, False)
        if epoch != record.offset.epoch:
            # After a finished epoch, the DataLoader continues to ask its workers in turn.
            steps = self.order.length(record.offset.position).steps
            record.turn = record.turn - steps if voted > record.offset.epoch else worker
            record.offset, record.may_be_discarded = EpochOffset(epoch, 0), requested is not None
        return record

    def _described_pass(self) -> PassRecord | None:
        return super()._described_pass() if get_worker_info() is None else self._main

    def _advance(self, record: PassRecord, batches: int) -> None:
        if get_worker_info() is None:
            super()._advance(record, batches)

    def _count(self, record: PassRecord) -> None:
        if get_worker_info() is None:
            super()._count(record)
        elif record.ticket > self._row()[COUNTED_TICKET]:  # A slow worker must not undo a new pass.
            self._set_anchor(record.ticket, record.offset.epoch)
            self._row()[COUNTED_TICKET] = record.ticket


class _TicketTable:
    """A table in shared memory, through which DataLoader workers agree on which epoch to load."""

    def __init__(self, inherited: Ints | None = None) -> None:
        self._table = new_shared(_ROWS * _SHARED_ROW_LENGTH * 8, torch.int64).view(_ROWS, -1)
        # numpy fills it, because torch would start OpenMP threads, after which a forked rank hangs.
        self._table.numpy().fill(0)
        self._passes = 0
        self._latest_row = 0  # A new consumer process starts with a copy of this row.
        if inherited is not None:
            self._table.numpy()[0, :_OWNER] = inherited[:_OWNER]
        self._table.numpy()[0, _OWNER] = os.getpid()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # A plain pickle gives an independent dataset, as a deep copy does.
        if not self._table.is_shared():  # type: ignore[no-untyped-call]
            _TicketTable.__init__(self, self._table.numpy()[self._latest_row])

    def __deepcopy__(self, memo: dict[int, Any]) -> "_TicketTable":
        return _TicketTable(self._table.numpy()[self._latest_row])

    def row(self) -> Ints:
        """Return the part of the shared memory that holds this process's epoch and progress.

        A DataLoader worker gets the part of its parent process.
        """
        parent = multiprocessing.parent_process() if get_worker_info() is not None else None
        consumer = parent.pid if parent and parent.pid else os.getpid()
        table = self._table.numpy()
        for number, row in enumerate(table):
            # A negative owner means that the row is still being copied, which takes a moment.
            if _core.compare_exchange(row, _OWNER, 0, -consumer):
                row[:_OWNER] = table[self._latest_row, :_OWNER]
                _core.compare_exchange(row, _OWNER, -consumer, consumer)
            while row[_OWNER] == -consumer:
                os.sched_yield()
            if row[_OWNER] == consumer:
                self._latest_row = number
                return row  # type: ignore[no-any-return]
        raise RuntimeError(
            f"more than {_ROWS} processes use the same IterableShardDataset; create a separate one "
            "in each process"
        )

    def claim(self) -> int:
        """Return a serial number for a new DataLoader iterator, the same in all its workers."""
        row, worker = self.row(), get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 0)
        if workers > _MAX_WORKERS:
            raise ValueError(f"num_workers must be at most {_MAX_WORKERS}, not {workers}")
        self._passes += 1
        # The base seed identifies the pass if the workers are new, and the count if they persist.
        base_seed = worker.seed - number if worker else 0
        key = hash((base_seed, self._passes, workers)) & 0x3FFFFFFF | 1
        claimed = row[_CLAIMED:_VOTES].view(np.uint32).reshape(_MAX_WORKERS, _RECENT)[number]
        while True:
            words = row[_TICKETS:_EPOCHS].copy()
            numbers, alike = _ticket_numbers(words), words >> _TICKET_BITS == key
            # Keys repeat when torch is seeded again, and passes with other keys may overlap ours.
            ours = numbers[alike & (numbers > numbers[alike & (numbers == claimed)].max(initial=0))]
            ticket = int(ours.max() if len(ours) else numbers.max() + 1)
            slot = ticket % _RECENT
            if len(ours) or _core.compare_exchange(
                row, _TICKETS + slot, int(words[slot]), key << _TICKET_BITS | ticket
            ):
                claimed[slot], row[_LAST_WORKERS] = ticket, workers
                return ticket

    def agree(self, ticket: int, epoch: int, is_resumed: bool) -> tuple[int, bool]:
        """Make all workers of the DataLoader iterator numbered `ticket` start in the same epoch.

        Each worker proposes an epoch, and whether to resume it from a saved position. All of them
        get back the proposal of the worker that called first.
        """
        row, slot, tag = self.row(), _EPOCHS + ticket % _RECENT, ticket % (_TAGS - 1) + 1
        while (word := int(row[slot])) % _TAGS != tag:
            _core.compare_exchange(row, slot, word, (2 * epoch + is_resumed) * _TAGS + tag)
        return word // _TAGS // 2, word // _TAGS % 2 == 1


def _ticket_numbers(words: Ints) -> Ints:
    numbers: Ints = words & np.int64((1 << _TICKET_BITS) - 1)
    return numbers
