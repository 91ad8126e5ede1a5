"""How the copies of an iterable dataset in DataLoader workers agree on the epoch.

Workers get a copy of the dataset and cannot talk to their parent. So the dataset holds a small
table in shared memory, on which the workers of each pass claim one numbered ticket. Nothing takes
a lock, so a worker that is killed blocks nobody.
"""

import multiprocessing
import os
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from pyshard import _core
from pyshard._base.shared_memory import new_shared
from pyshard._base.types import Ints
from pyshard._order.epochs import STATE_WORDS, Epochs
from pyshard._order.plans import Place

MOST_WORKERS = 256
_ROWS = 64  # One for each consumer: ranks that are forked or spawned share the table.
_RECENT = 8
_TICKET_BITS = 32
_TAGS = 256

# The words of a row, after those that it has as an Epochs.
_LAST_WORKERS = STATE_WORDS
_TICKETS = _LAST_WORKERS + 1
_EPOCHS = _TICKETS + _RECENT  # By recent ticket: its epoch, above a tag that names the ticket.
_CLAIMED = _EPOCHS + _RECENT  # By worker, in half words: the recent tickets that it has claimed.
_VOTES = _CLAIMED + MOST_WORKERS * _RECENT // 2
_OWNER = _VOTES + MOST_WORKERS
_WORDS = _OWNER + 1


class SharedEpochs(Epochs):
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
            SharedEpochs.__init__(self, self._table.numpy()[self._latest_row])

    def __deepcopy__(self, memo: dict[int, Any]) -> "SharedEpochs":
        return SharedEpochs(self._table.numpy()[self._latest_row])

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

    def agree(self, ticket: int, epoch: int) -> int:
        """The epoch that the first worker to ask proposed for `ticket`."""
        row, place, tag = self._row(), _EPOCHS + ticket % _RECENT, ticket % (_TAGS - 1) + 1
        while (word := int(row[place])) % _TAGS != tag:
            _core.compare_exchange(row, place, word, epoch * _TAGS + tag)
        return word // _TAGS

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
