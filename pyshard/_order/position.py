"""Keeps a loader's epoch and resume state, and defines the only iterator that advances them.

Note [Passes]

A pass is one iteration over a loader. Not every pass is an epoch of training: programs also peek at
a few batches, before, between or inside their epochs, and often on one rank only. So there are
three separate questions.

Does a pass count as an epoch, so that the next pass starts the next epoch? A finished pass always
counts. An unfinished pass counts once it has taken too many batches to be a peek.

Where does a pass start? Every pass takes a serial number, called its ticket. Three events set the
start for the tickets that follow them: `set_epoch`, loading a state, and a pass that counts. Only a
few passes in a row may share a start.

Which pass does `state_dict` describe? Usually the main pass, which is the one that training appears
to use. If another pass begins meanwhile, the main one may have been abandoned in a variable. So the
state describes the newer pass, but only while that runs and is too long to be a peek. When the main
pass continues, it undoes what the peeks did to the epoch count.
"""

import collections
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pyshard import _core
from pyshard._base import checks
from pyshard._base.checks import Ints
from pyshard._base.errors import warn
from pyshard._order import callers
from pyshard._order.agreement import MAX_PEEK_BATCHES, PassCheck
from pyshard._order.blocks import Blocks
from pyshard._order.job_store import JobStore, job_store
from pyshard._order.order import MAX_EPOCH, Order
from pyshard._order.plans import EpochOffset, Plans

_MAX_PASSES_PER_START = 3  # After this many passes in a row, each pass is a new epoch.

# What decides the start of a pass is a row of integers, so that it can live in shared memory.
# Workers write only the first three and the warning flags, so they cannot undo a concurrent
# `set_epoch`. The ticket of an event is that of the first pass after it, or 0 if there was none.
(
    COUNTED_TICKET,  # The latest pass that has counted.
    ANCHOR_TICKET,  # The pass after this one starts ANCHOR_EPOCH.
    ANCHOR_EPOCH,
    _LAST_TICKET,
    _REQUESTED_TICKET,  # The latest call of set_epoch.
    _REQUESTED_EPOCH,
    _LOADED_TICKET,  # The latest call of load_state_dict.
    _LOADED_EPOCH,
    LOADED_POSITION,
    _AFTER_VERSION_1_EPOCH,
    _LOADED_BLOCKS,  # Three integers: run, window and lanes.
) = range(11)
_WARNED = _LOADED_BLOCKS + 3
ROW_LENGTH = _WARNED + 2

# The number of loaders that have started with the same shuffled epoch, by call site and order.
_first_epochs: collections.Counter[tuple[object, ...]] = collections.Counter()


class Source(Protocol):
    """Produces what one iteration over a loader yields: batches, samples or indices."""

    steps_per_batch: int  # More than 1 if the consumer combines several steps into a batch.

    def take(self, step: int) -> tuple[int, Sequence[Any]] | None:
        """Load batch or sample number `step`, and return that number and a list of items to yield.

        If it was skipped because of an error, this loads the next one that was not. Returns None at
        the end of the epoch.
        """

    def close(self) -> None: ...


class Start(NamedTuple):
    offset: EpochOffset
    is_requested: bool = False  # The start comes from set_epoch.
    is_loaded: bool = False  # The start comes from load_state_dict.


@dataclasses.dataclass(eq=False)
class PassRecord:
    """The start and the progress of one iteration over a loader. It outlives the iterator."""

    offset: EpochOffset
    ticket: int
    turn: int = 0  # One of several workers continues this many steps after `offset`.
    peek_limit: int = 0  # The pass counts once it has more batches than this.
    is_nested: bool = False  # The pass began while the main pass was in progress.
    may_be_discarded: bool = False  # StatefulDataLoader may prefetch this pass and drop it.
    batches: int = 0
    streak: int = 0  # The number of batches since another pass last delivered one.
    interruptions: int = 0
    finished_inside: int = 0  # The number of passes that finished since this one's latest batch.
    is_superseded: bool = False  # set_epoch has announced a new pass since that batch.
    is_counted: bool = False
    is_finished: bool = False
    iterator: "weakref.ref[Pass] | None" = None
    replaced: "PassRecord | None" = None  # It is the main pass again if this one was only a peek.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "iterator": None}

    @property
    def is_open(self) -> bool:
        return not self.is_finished and self.iterator is not None and self.iterator() is not None

    @property
    def is_in_progress(self) -> bool:
        is_abandoned = self.is_superseded or self.finished_inside > 1
        return self.is_open and self.batches > 1 and not is_abandoned


class Position:
    """A loader's epoch and its progress through that epoch. See Note [Passes].

    Args:
        order: The loader's order. A framework may replace it through the `order` attribute.
        is_loader: True if the training loop takes whole batches directly, without a DataLoader.
            Taking a single batch then does not count as an epoch, even in a job with one process.
    """

    _process_batches = 0  # The number of batches from all loaders in this process.
    _close_count = 0  # A pass is cancelled if this has changed since the pass began.

    def __init__(self, order: Order, *, is_loader: bool = False) -> None:
        self._order, self.is_loader = order, is_loader
        self._own_row = np.zeros(ROW_LENGTH, np.int64)
        self._site = callers.new_call_site()
        self._main: PassRecord | None = None  # Read it through _main_pass().
        self._latest: PassRecord | None = None
        self._finished_ticket = 0
        self._process_batches_at_latest = 0
        self._thread = threading.get_ident()

    @property
    def order(self) -> Order:
        """The loader's sample order, including options that were taken from a loaded state."""
        after, run, window, lanes = self._row()[_AFTER_VERSION_1_EPOCH:_WARNED].tolist()
        blocks = Blocks(run=run, window=window, lanes=lanes) if run and window and lanes else None
        epoch = after - 1 if after else None
        if (blocks, epoch) != (self._order.loaded_blocks, self._order.version_1_epoch):
            self._order = self._order.with_options(loaded_blocks=blocks, version_1_epoch=epoch)
        return self._order

    @order.setter
    def order(self, order: Order) -> None:
        self._order = order

    @property
    def offset(self) -> EpochOffset:
        """The epoch and position that `state_dict` would record now."""
        if (record := self._described_pass()) is not None:
            return record.offset
        return self._start_of(self._next_ticket(), roll_over=False).offset

    @property
    def next_start(self) -> EpochOffset:
        """The epoch and position at which a new iterator over the loader would start now."""
        return self._start_of(self._next_ticket()).offset

    @property
    def requested_epoch(self) -> int | None:
        """The epoch that was passed to `set_epoch`, or None once that epoch has been run."""
        row = self._row()
        return int(row[_REQUESTED_EPOCH]) if row[_REQUESTED_TICKET] > row[COUNTED_TICKET] else None

    @property
    def unused_state(self) -> EpochOffset | None:
        """The epoch and position that `load_state_dict` set, or None once that epoch has run."""
        row = self._row()
        offset = EpochOffset(int(row[_LOADED_EPOCH]), int(row[LOADED_POSITION]))
        return offset if row[_LOADED_TICKET] > row[COUNTED_TICKET] else None

    @property
    def has_loaded_state(self) -> bool:
        return bool(self._row()[_LOADED_TICKET])

    @property
    def has_open_pass(self) -> bool:
        return (record := self._described_pass()) is not None and record.is_open

    def set_epoch(self, epoch: int) -> None:
        epoch = checks.integer("epoch", epoch, 0, MAX_EPOCH)
        self._row()[[_REQUESTED_EPOCH, _REQUESTED_TICKET]] = epoch, self._unclaimed_ticket()
        if (main := self._main_pass()) is not None:
            # Lightning also sets the current epoch before it validates in the middle of that epoch.
            is_training = main.is_open and main.batches > MAX_PEEK_BATCHES
            main.is_superseded = not (is_training and epoch == main.offset.epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.order.state_at(self.offset)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        offset = self._adopt(state)
        row, ticket = self._row(), self._unclaimed_ticket()
        if row[_REQUESTED_TICKET] < ticket:  # The state overrides an epoch that a pass has begun.
            row[_REQUESTED_TICKET] = 0
        row[[_LOADED_EPOCH, LOADED_POSITION, _LOADED_TICKET]] = *offset, ticket

    def iterate(self, open_source: Callable[[Plans], Source]) -> "Pass":
        if not self.is_loader and (not self.has_open_pass or callers.is_stateful_data_loader()):
            # A DataLoader's state from before its first batch must describe the new pass.
            self._main = self._latest = None
        return Pass(self, open_source, self._begin)

    def close_passes(self) -> None:
        """Record that none of the loader's existing iterators will be used again."""
        self._close_count += 1
        for record in filter(None, (self._main, self._latest)):
            record.iterator = None

    def peek_limit(self) -> int:
        """Return how many batches a program may take from an iterator without advancing the epoch.

        This allows for calls such as ``next(iter(loader))``. Another limit applies directly after
        `set_epoch` or `load_state_dict`.
        """
        return MAX_PEEK_BATCHES if self.order.ranks.must_agree else int(self.is_loader)

    def comparison_store(self) -> JobStore | None:
        """Return the key-value store in which ranks check that they load the same data, or None."""
        return job_store() if self.order.ranks.must_agree else None

    # `SharedPosition` overrides the next four methods for DataLoader workers.

    def _row(self) -> Ints:
        return self._own_row

    def _unclaimed_ticket(self) -> int:
        return int(self._row()[_LAST_TICKET]) + 1

    def _claim_ticket(self) -> int:
        self._row()[_LAST_TICKET] = ticket = self._unclaimed_ticket()
        return ticket

    def _batches_ahead(self) -> int:
        """Return how many batches our caller requests before its consumer gets the first."""
        if self.is_loader:
            return callers.batches_held_by_wrapper()
        return callers.batches_prefetched_by_data_loader()

    def _adopt(self, state: Mapping[str, Any]) -> EpochOffset:
        """Validate a saved state, take over its options, and return its epoch and position."""
        order, offset = self.order.resume(state)
        row, blocks, epoch = self._row(), order.loaded_blocks, order.version_1_epoch
        row[_AFTER_VERSION_1_EPOCH] = 0 if epoch is None else epoch + 1
        row[_LOADED_BLOCKS:_WARNED] = 0 if blocks is None else dataclasses.astuple(blocks)
        self._main = self._latest = None
        return offset

    def _main_pass(self) -> PassRecord | None:
        while (main := self._main) and main.replaced and not main.is_open:
            self._main = main.replaced
        return main

    def _make_main(self, record: PassRecord) -> None:
        main = self._main_pass()
        may_return = main and (main.is_open or not main.is_superseded) and not record.is_counted
        record.replaced, self._main = main if may_return else None, record
        if main and main.replaced is record:
            main.replaced = None

    def _described_pass(self) -> PassRecord | None:
        """Return the record of the iterator whose progress `state_dict` would save now.

        None means that `state_dict` would save the point at which the next iterator starts.
        """
        main, latest = self._main_pass(), self._latest
        if main is None or latest is None:
            return None
        if latest is not main and latest.is_open and self._overrules(latest, main):
            return latest
        is_current = main.is_open or self.requested_epoch in (None, main.offset.epoch)
        return main if is_current else None

    def _overrules(self, record: PassRecord, main: PassRecord) -> bool:
        """Of two iterators over one loader, return True if training appears to use `record`'s.

        `main` is the record of the iterator that training has appeared to use so far.
        """
        if main.is_in_progress or record.is_nested:
            return record.streak > min(main.batches, MAX_PEEK_BATCHES)
        return record.ticket > main.ticket or record.streak > 1 or not main.is_finished

    def _next_ticket(self) -> int:
        ticket, row = self._unclaimed_ticket(), self._row()
        # One rank may peek at a loader now and then, while it trains on another. Those peeks are
        # not in a row, so they share a ticket and never add up to an epoch on that rank alone.
        is_apart = Position._process_batches - self._process_batches_at_latest > MAX_PEEK_BATCHES
        after_event = max(row[ANCHOR_TICKET] + 1, row[_REQUESTED_TICKET], row[_LOADED_TICKET])
        is_another_peek = is_apart and ticket > after_event and self.peek_limit() > 1
        return ticket - 1 if is_another_peek else ticket

    def _start_of(self, ticket: int, *, roll_over: bool = True) -> Start:
        """Return the epoch and position at which the loader's iterator number `ticket` starts.

        With `roll_over`, a state that was saved at the end of an epoch starts the next epoch.
        """
        row = self._row().tolist()
        requested, loaded = self.requested_epoch, self.unused_state
        if loaded is not None and requested in (None, loaded.epoch):
            first_ticket = max(row[_LOADED_TICKET], row[_REQUESTED_TICKET])
            if roll_over and requested is None and self.order.is_end(loaded):
                loaded = EpochOffset(loaded.epoch + 1, 0)
            start = Start(loaded, requested is not None, is_loaded=True)
        elif requested is not None:
            first_ticket, start = row[_REQUESTED_TICKET], Start(EpochOffset(requested, 0), True)
        else:
            first_ticket, start = row[ANCHOR_TICKET] + 1, Start(EpochOffset(row[ANCHOR_EPOCH], 0))
        may_repeat = self.peek_limit() > 0 or start.is_requested or start.is_loaded
        later = ticket - first_ticket + 1 - (_MAX_PASSES_PER_START if may_repeat else 1)
        if later > 0:
            start = Start(EpochOffset(start.offset.epoch + later, 0))
        main = self._main_pass()
        if main and main.is_in_progress and main.interruptions > 2 and not start.is_requested:
            # The main pass undoes the count of peeks, which would then all show the same batches.
            return start._replace(
                offset=EpochOffset(start.offset.epoch + main.interruptions - 2, 0)
            )
        return start

    def _new_record(self, start: Start, ticket: int, turn: int = 0) -> PassRecord:
        limit = MAX_PEEK_BATCHES if start.is_requested or start.is_loaded else self.peek_limit()
        return PassRecord(start.offset, ticket, turn, limit)

    def _begin(self) -> PassRecord:
        # The ticket is claimed later, so that an interrupt cannot make one pass claim two.
        ticket = self._next_ticket()
        record = self._new_record(self._start_of(ticket), ticket)
        loaded = self.unused_state
        if loaded is not None and self.requested_epoch not in (None, loaded.epoch):
            is_first = ticket == int(self._row()[_LOADED_TICKET])
            record.may_be_discarded = is_first and callers.is_stateful_data_loader()
        return record

    def _open(self, record: PassRecord) -> None:
        """Register an iterator that is about to load its first batch, and warn of poor settings."""
        if record.ticket == self._unclaimed_ticket():
            self._claim_ticket()
        main = self._main_pass()
        record.is_nested = main is not None and main is not record and main.is_in_progress
        if main is None or not (main.is_open or main.is_counted):
            self._main = record
        elif not main.is_open:
            self._make_main(record)
        self._latest = record
        self.order.warn_if_empty()
        for kind, message in self.order.slow_read_warnings().items():
            if _core.compare_exchange(self._row(), _WARNED + kind, 0, 1):  # Once for all workers.
                warn(message)

    def _advance(self, record: PassRecord, batches: int) -> None:
        """Record that an iterator over the loader has reached batch number `batches`, from 1."""
        main = self._main_pass()
        if main is None or self._latest is None or record.ticket < self._row()[_LOADED_TICKET]:
            return  # A state has been loaded since the pass began.
        previous, is_interrupted = self._latest, self._latest is not record
        Position._process_batches += (new := batches - record.batches)
        self._latest, self._process_batches_at_latest = record, Position._process_batches
        record.streak = new if is_interrupted else record.streak + new
        record.batches, record.finished_inside, record.is_superseded = batches, 0, False
        if record is not main:
            if batches > 1 and not main.is_in_progress and self._overrules(record, main):
                self._make_main(record)
        elif (
            is_interrupted
            and previous.is_open
            and previous.batches > max(batches, MAX_PEEK_BATCHES)
        ):
            self._main = previous  # `record` belongs to an iterator that is kept for peeking.
        is_resumed = is_interrupted and record is self._main
        record.interruptions += is_resumed
        is_due = is_resumed if record.is_counted else batches > record.peek_limit
        if is_due and record.ticket > self._finished_ticket:
            self._count(record)

    def _finish(self, record: PassRecord) -> None:
        if record.ticket >= self._row()[_LOADED_TICKET] and (main := self._main_pass()) is not None:
            self._count(record)
            main.finished_inside += 1
            if not main.is_in_progress:
                self._main = record
            self._finished_ticket = max(self._finished_ticket, record.ticket)
        record.is_finished = True

    def _count(self, record: PassRecord) -> None:
        """Count an iteration over the loader as an epoch, so that the next starts a new epoch."""
        row = self._row()
        if not (row[COUNTED_TICKET] or self.has_loaded_state or self.requested_epoch is not None):
            self._warn_if_recreated()
        self._set_anchor(self._unclaimed_ticket() - 1, record.offset.epoch)
        row[COUNTED_TICKET] = record.ticket
        record.is_counted, record.replaced = True, None

    def _set_anchor(self, ticket: int, epoch: int) -> None:
        """Record that the loader's iterator number ``ticket + 1`` starts at ``epoch + 1``."""
        self._row()[[ANCHOR_EPOCH, ANCHOR_TICKET]] = epoch + 1, ticket

    def _warn_if_recreated(self) -> None:
        if not (order := self.order).shuffle:
            return
        key = self._site[0], order.fingerprint(), order.seed, order.ranks.resolve()
        _first_epochs[key] += 1
        if _first_epochs[key] == 3:
            warn(
                "this is the third new loader that starts at epoch 0, so all three have used the "
                "same order and the same augmentation. Create the loader once, outside the loop "
                "over epochs, or call its set_epoch(epoch)"
            )


class Pass(Iterator[Any]):
    """The iterator over a loader. In a DataLoader worker, it yields only that worker's batches.

    It does nothing before the first `next`, because Lightning calls `set_epoch` after `iter`. It is
    not a generator, because a generator would appear to be exhausted after any exception.

    Attributes:
        skipped: The number of steps to skip. It is ignored if a loaded state starts in mid-epoch.
        on_start: A function to call at the first `next`, before the epoch and position are chosen.
    """

    skipped = 0
    on_start: Callable[[], None] | None = None

    def __init__(
        self,
        position: Position,
        open_source: Callable[[Plans], Source],
        begin: Callable[[], PassRecord],
        workers: int = 0,
    ) -> None:
        self._position, self._open_source, self._begin = position, open_source, begin
        self._workers = workers
        self._record: PassRecord | None = None
        self._source: Source | None = None
        # The current step, its items once they are loaded, and how many of those were delivered.
        self._current: tuple[int, Sequence[Any], int] = 0, (), 0
        self._is_closed = False

    def __len__(self) -> int:
        length = self._position.order.length()
        return length.steps if self._position.is_loader else length.items

    def __next__(self) -> Any:
        if self._is_closed:
            raise StopIteration
        source = self._source or self._open()
        record, plans = self._record, self._plans
        assert record is not None
        step, items, taken = self._current
        if not items:
            # The source of a cancelled pass delivers nothing more, so the position must not move.
            is_live = self._close_count == self._position._close_count
            if is_live and step % self._steps_per_batch == 0 and step < plans.steps.stop:
                self._reach(record, step)
            if (found := source.take(step)) is None:
                if is_live:
                    if self._is_held_back:
                        record.offset = self._offset_at(record, step, 0)
                    self._end(record)
                raise StopIteration
            step, items = found

        if taken + 1 < len(items):
            after = step, items, taken + 1
        else:
            after = step + plans.steps.step, (), 0
            # Lightning never asks for more than the length. A single batch may still be a peek.
            is_last = after[0] >= plans.steps.stop and not self._is_held_back
            if is_last and (step > 0 or not self._position.is_loader):
                self._end(record)
        offset = self._offset_at(record, step if self._is_held_back else after[0], after[2])
        turn = max(after[0] - plans.steps.stop, 0)
        # The item now counts as delivered. No call may follow, since a signal could interrupt it.
        self._current, record.offset, record.turn = after, offset, turn
        return items[taken]

    def close(self) -> None:
        self._is_closed = True
        if self._record is not None:
            self._record.iterator = None
        if self._source is not None:
            self._source.close()

    def _offset_at(self, record: PassRecord, step: int, taken: int) -> EpochOffset:
        # The plans have another epoch if the order repeats its first one.
        return EpochOffset(record.offset.epoch, self._plans.offset_at(step, taken).position)

    def _open(self) -> Source:
        position = self._position
        if self._record is None and self.on_start is not None:
            self.on_start()
        self._record = record = self._record or self._begin()
        record.iterator, self._close_count = weakref.ref(self), position._close_count
        position._open(record)
        order = position.order
        if self.skipped and record.offset.position == 0:
            skipped = order.plans(record.offset).offset_at(self.skipped)
            record.offset = record.offset._replace(position=skipped.position)
        plans = order.plans(record.offset)
        self._plans = plans.over(plans.steps[record.turn :: self._workers or 1])
        self._current = record.turn, (), 0
        self._owns_last_step = not plans.steps or plans.steps[-1] in self._plans.steps
        self._unsplit_tasks = order.ranks.unsplit_tasks()
        source = self._open_source(self._plans)
        self._steps_per_batch, self._ahead = source.steps_per_batch, position._batches_ahead()
        # A wrapper that holds a batch back hands it on only when it asks for the next one.
        self._is_held_back = position.is_loader and self._ahead > 0
        self._batches = self._batch_at(self._plans.steps[-1] if self._plans.steps else 0)
        self._check = self._new_check(record)
        self._source = source
        return source

    def _new_check(self, record: PassRecord) -> PassCheck | None:
        position = self._position
        if (store := position.comparison_store()) is None:
            return None
        return PassCheck(
            store,
            position.order,
            record.offset,
            site=position._site,
            batches=self._batches,
            batches_ahead=self._ahead,
            is_nested=record.is_nested,
            is_in_worker=self._workers > 0,
            is_in_background=not self._workers and threading.get_ident() != position._thread,
        )

    def _batch_at(self, step: int) -> int:
        """Return which batch the training loop is on when `step` is loaded, given prefetching."""
        return max(step // self._steps_per_batch - self._ahead, 0) + 1

    def _reach(self, record: PassRecord, step: int) -> None:
        batches = self._batch_at(step)
        # A worker's error reaches the consumer only with the batch that it belongs to.
        if batches > 1 or (self._workers and step > 0):
            self._refuse_unsplit_tasks()
        self._position._advance(record, batches)
        if self._check is not None:
            self._check.advance(batches)

    def _end(self, record: PassRecord) -> None:
        if record.is_finished:
            return
        # A short pass may have been prefetched to its end, although the consumer only peeked.
        is_prefetched = self._batches <= 1 and self._ahead > 0
        if not is_prefetched:
            self._refuse_unsplit_tasks()
        if self._check is not None:
            self._check.finish()
        if self._owns_last_step and not (record.may_be_discarded and is_prefetched):
            self._position._finish(record)
        record.is_finished = True

    def _refuse_unsplit_tasks(self) -> None:
        if self._unsplit_tasks is not None:
            rank, world_size = self._unsplit_tasks
            raise ValueError(
                f"this process is one of several tasks, according to ${world_size}, but there is "
                "no process group, so every task would get all the data. To split the data, call "
                "torch.distributed.init_process_group() first, or set RANK and WORLD_SIZE from "
                f"${rank} and ${world_size}. If the tasks are independent, pass "
                "rank=0, world_size=1, or set RANK=0 and WORLD_SIZE=1"
            )
