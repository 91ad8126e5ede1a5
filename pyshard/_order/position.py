"""The only owner of a loader's epoch and resume state, and the one iterator that moves them.

Note [Passes]

A pass is one iteration over a loader. Not every pass is an epoch of training: programs also look at
a few batches, before, between or inside their epochs, and often on one rank only. So there are two
separate questions.

Does a pass count, so that the next pass is the next epoch? A finished pass always counts. An
unfinished one counts once it is longer than a look. `Epochs` limits how often a start can repeat.

Which pass does a state describe? That is the main pass. A pass that begins inside it is followed
only while it runs and is too long to be a look, because the older iterator may have been abandoned
in a variable. When the main pass continues, it undoes what the looks did to the count.
"""

import collections
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from pyshard._base import checks
from pyshard._base.errors import warn
from pyshard._order import callers
from pyshard._order.agreement import PassCheck
from pyshard._order.epochs import LAST_EPOCH, Epochs, Start
from pyshard._order.history import LOOK_BATCHES
from pyshard._order.job_store import JobStore, job_store
from pyshard._order.order import Order
from pyshard._order.plans import Place, Plans
from pyshard._order.state import resumed, state_of

# How many loaders have begun with the same shuffled epoch, by their site and order.
_first_epochs: collections.Counter[tuple[object, ...]] = collections.Counter()


class Source(Protocol):
    """Makes the items of a pass: batches, samples or indices."""

    steps_per_batch: int  # More than 1 if the consumer joins steps into batches.

    def take(self, step: int) -> tuple[int, Sequence[Any]] | None:
        """The first step from `step` on that is not given up, and its items. None at the end."""

    def close(self) -> None: ...


@dataclasses.dataclass(eq=False)
class Cursor:
    """The progress of one pass. For one of several workers, it continues `turn` steps after
    `place`.
    """

    place: Place
    ticket: int
    turn: int = 0
    look: int = 0  # The pass counts once it has more batches than this.
    is_nested: bool = False  # It began while the main pass was in progress.
    may_be_discarded: bool = False  # StatefulDataLoader may prefetch this pass and drop it.
    batches: int = 0
    streak: int = 0  # The batches since another pass last had one.
    interruptions: int = 0
    # Since this pass last had a batch: how many others have finished, and whether set_epoch has
    # announced a new pass.
    finished_inside: int = 0
    is_superseded: bool = False
    is_counted: bool = False
    is_finished: bool = False
    iterator: "weakref.ref[Pass] | None" = None
    replaced: "Cursor | None" = None  # Becomes the main pass again if this one was only a look.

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
    """See Note [Passes].

    Args:
        order: The options. Frameworks replace them through the attribute.
        is_loader: True if the training loop itself takes whole batches, with no DataLoader between.
            A pass of one batch is then a look, even in a single process.
    """

    # Error messages give this as the way to load all samples on one rank.
    alone = "rank=0, world_size=1"
    _all_batches = 0  # Of all loaders in this process.

    def __init__(self, order: Order, *, is_loader: bool = False) -> None:
        self._order, self.is_loader = order, is_loader
        self._epochs = Epochs()
        self._site = callers.new_site()
        self._main: Cursor | None = None  # Read it through _main_pass().
        self._latest: Cursor | None = None
        self._finished_ticket = 0
        self._all_batches_at_latest = 0
        self._thread = threading.get_ident()

    @property
    def order(self) -> Order:
        blocks, version_1_epoch = adopted = self._epochs.adopted
        if adopted != (self._order.loaded_blocks, self._order.version_1_epoch):
            self._order = self._order.with_options(
                loaded_blocks=blocks, version_1_epoch=version_1_epoch
            )
        return self._order

    @order.setter
    def order(self, order: Order) -> None:
        self._order = order

    @property
    def place(self) -> Place:
        """The place that a state records."""
        if (cursor := self._followed()) is not None:
            return cursor.place
        return self._start_of(self._next_ticket(), roll_over=False).place

    @property
    def next_start(self) -> Place:
        """Where a pass that began now would start."""
        return self._start_of(self._next_ticket()).place

    @property
    def chosen_epoch(self) -> int | None:
        """The epoch from `set_epoch`, until a pass has used it up."""
        return self._epochs.chosen

    @property
    def has_open_pass(self) -> bool:
        return (cursor := self._followed()) is not None and cursor.is_open

    @property
    def has_loaded_state(self) -> bool:
        return self._epochs.saved_ticket > 0

    @property
    def has_unused_state(self) -> bool:
        """True from loading a state until a pass has counted."""
        return self._epochs.saved is not None

    def set_epoch(self, epoch: int) -> None:
        self._epochs.choose(epoch := checks.integer("epoch", epoch, 0, LAST_EPOCH))
        if (main := self._main_pass()) is not None:
            # Lightning also names the current epoch before it validates in mid-epoch.
            is_training = main.is_open and main.batches > LOOK_BATCHES
            main.is_superseded = not (is_training and epoch == main.place.epoch)

    def state_dict(self) -> dict[str, Any]:
        return state_of(self.order, self.place)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._epochs.save(self._adopt(state))

    def iterate(self, open_source: Callable[[Plans], Source]) -> "Pass":
        if not self.is_loader and (not self.has_open_pass or callers.is_stateful_data_loader()):
            # A DataLoader's state from before its first batch must describe the new pass.
            self._main = self._latest = None
        return Pass(self, open_source, self._begin)

    def close_passes(self) -> None:
        """No pass that has begun will continue."""
        for cursor in filter(None, (self._main, self._latest)):
            cursor.iterator = None

    def refuse_second_split(self, what: str, other_fix: str = "") -> None:
        if (world_size := self.order.world_size) > 1 and callers.is_split_by_accelerate():
            raise ValueError(
                f"accelerator.prepare() splits this {what} over the ranks a second time, so only "
                f"1/{world_size} of the data would arrive. Give a pyshard.Loader to "
                "pyshard.accelerate.prepare, or leave this DataLoader out of prepare() and move "
                f"its batches to the device{other_fix}"
            )

    def _adopt(self, state: Mapping[str, Any]) -> Place:
        order, place = resumed(self.order, state)
        self._epochs.adopt(order.loaded_blocks, order.version_1_epoch)
        self._main = self._latest = None
        return place

    def _main_pass(self) -> Cursor | None:
        while (main := self._main) and main.replaced and not main.is_open:
            self._main = main.replaced
        return main

    def _make_main(self, cursor: Cursor) -> None:
        main = self._main_pass()
        may_return = main and (main.is_open or not main.is_superseded) and not cursor.is_counted
        cursor.replaced, self._main = main if may_return else None, cursor
        if main and main.replaced is cursor:
            main.replaced = None

    def _followed(self) -> Cursor | None:
        main, latest = self._main_pass(), self._latest
        if main is None or latest is None:
            return None
        if latest is not main and latest.is_open and self._overrules(latest, main):
            return latest
        is_current = main.is_open or self._epochs.chosen in (None, main.place.epoch)
        return main if is_current else None

    def _overrules(self, cursor: Cursor, main: Cursor) -> bool:
        """True if the latest batches, which came from `cursor`, show it to be the training pass."""
        if main.is_in_progress or cursor.is_nested:
            return cursor.streak > min(main.batches, LOOK_BATCHES)
        return cursor.ticket > main.ticket or cursor.streak > 1 or not main.is_finished

    def _plain_look(self) -> int:
        """The most batches of a look, where the start of the pass was not set explicitly."""
        return LOOK_BATCHES if self.order.ranks.must_agree else int(self.is_loader)

    def _next_ticket(self) -> int:
        ticket = self._epochs.next_ticket()
        # One rank may look at a loader now and then, while it trains on another. Those looks are
        # not in a row, so they share a ticket and never add up to an epoch on that rank alone.
        is_apart = Position._all_batches - self._all_batches_at_latest > LOOK_BATCHES
        is_retry = is_apart and self._epochs.follows_look(ticket) and self._plain_look() > 1
        return ticket - is_retry

    def _start_of(self, ticket: int, *, roll_over: bool = True) -> Start:
        saved = self._epochs.saved
        after_end = roll_over and saved is not None and self.order.is_end(saved)
        start = self._epochs.start_of(ticket, retries=self._plain_look() > 0, after_end=after_end)
        if (main := self._main_pass()) and main.is_in_progress and not start.is_chosen:
            # The main pass undoes the count of looks, which would then all be the same.
            later = max(main.interruptions - 2, 0)
            return start._replace(place=Place(start.place.epoch + later, 0)) if later else start
        return start

    def _cursor_at(self, start: Start, ticket: int, turn: int = 0) -> Cursor:
        look = LOOK_BATCHES if start.is_chosen or start.is_loaded else self._plain_look()
        return Cursor(start.place, ticket, turn, look)

    def _begin(self) -> Cursor:
        # The ticket is claimed later, so that an interrupt cannot make one pass claim two.
        ticket = self._next_ticket()
        cursor = self._cursor_at(self._start_of(ticket), ticket)
        saved = self._epochs.saved
        if saved is not None and self._epochs.chosen not in (None, saved.epoch):
            is_first = ticket == self._epochs.saved_ticket
            cursor.may_be_discarded = is_first and callers.is_stateful_data_loader()
        return cursor

    def _open(self, cursor: Cursor) -> None:
        """The pass is about to make its first batch."""
        if cursor.ticket == self._epochs.next_ticket():
            self._epochs.claim()
        main = self._main_pass()
        cursor.is_nested = main is not None and main is not cursor and main.is_in_progress
        if main is None or not (main.is_open or main.is_counted):
            self._main = cursor
        elif not main.is_open:
            self._make_main(cursor)
        self._latest = cursor
        self.order.warn_if_empty()
        for number, reason in self.order.slow_reads().items():
            if self._epochs.is_first(number):
                warn(reason)

    def _advance(self, cursor: Cursor, batches: int) -> None:
        """The pass has come to its batch number `batches`, counted from 1."""
        main = self._main_pass()
        if main is None or self._latest is None or cursor.ticket < self._epochs.saved_ticket:
            return  # A state has been loaded since the pass began.
        previous, is_interrupted = self._latest, self._latest is not cursor
        Position._all_batches += (new := batches - cursor.batches)
        self._latest, self._all_batches_at_latest = cursor, Position._all_batches
        cursor.streak = new if is_interrupted else cursor.streak + new
        cursor.batches, cursor.finished_inside, cursor.is_superseded = batches, 0, False
        if cursor is not main:
            if batches > 1 and not main.is_in_progress and self._overrules(cursor, main):
                self._make_main(cursor)
        elif is_interrupted and previous.is_open and previous.batches > max(batches, LOOK_BATCHES):
            self._main = previous  # `cursor` belongs to an iterator that was kept for looks.
        is_resumed = is_interrupted and cursor is self._main
        cursor.interruptions += is_resumed
        is_due = is_resumed if cursor.is_counted else batches > cursor.look
        if is_due and cursor.ticket > self._finished_ticket:
            self._count(cursor)

    def _finish(self, cursor: Cursor) -> None:
        if cursor.ticket >= self._epochs.saved_ticket and (main := self._main_pass()) is not None:
            self._count(cursor)
            main.finished_inside += 1
            if not main.is_in_progress:
                self._main = cursor
            self._finished_ticket = max(self._finished_ticket, cursor.ticket)
        cursor.is_finished = True

    def _count(self, cursor: Cursor) -> None:
        epochs = self._epochs
        if not (epochs.counted_ticket or epochs.saved_ticket or epochs.chosen is not None):
            self._warn_if_repeated()
        epochs.count(cursor.ticket, cursor.place.epoch, epochs.next_ticket() - 1)
        cursor.is_counted, cursor.replaced = True, None

    def _warn_if_repeated(self) -> None:
        if not (order := self.order).shuffle:
            return
        key = self._site[0], order.population.fingerprint(), order.seed, order.ranks.resolve()
        _first_epochs[key] += 1
        if _first_epochs[key] == 3:
            warn(
                "this is the third new loader that starts at epoch 0, so each has given the same "
                "order and the same augmentation. Create the loader once, outside the loop over "
                "epochs, or call its set_epoch(epoch)"
            )

    def _batches_ahead(self) -> int:
        """How many batches a DataLoader asks for before its consumer gets the first."""
        return 0 if self.is_loader else callers.batches_prefetched_by_data_loader()

    def _job_store(self) -> JobStore | None:
        return job_store() if self.order.ranks.must_agree else None

    def _check_of(
        self, cursor: Cursor, batches: int, ahead: int, is_in_worker: bool
    ) -> PassCheck | None:
        if (store := self._job_store()) is None:
            return None
        return PassCheck(
            store,
            self.order,
            cursor.place,
            site=self._site,
            batches=batches,
            batches_ahead=ahead,
            is_nested=cursor.is_nested,
            is_in_worker=is_in_worker,
            is_in_background=not is_in_worker and threading.get_ident() != self._thread,
            alone=self.alone,
        )


class Pass(Iterator[Any]):
    """One pass, or one worker's part of it.

    Nothing happens before the first `next`, because Lightning calls `set_epoch` after `iter`. It is
    not a generator, because a generator would seem to be at its end after any exception.

    Attributes:
        skipped: The pass leaves out this many steps, unless a loaded state has already done so.
        on_start: Called at the first `next`, before the pass takes its start.
    """

    skipped = 0
    on_start: Callable[[], None] | None = None

    def __init__(
        self,
        position: Position,
        open_source: Callable[[Plans], Source],
        begin: Callable[[], Cursor],
        workers: int = 0,
    ) -> None:
        self._position, self._open_source, self._begin = position, open_source, begin
        self._workers = workers
        self._cursor: Cursor | None = None
        self._source: Source | None = None
        # A step, its items once they are there, and how many of those have been delivered.
        self._at: tuple[int, Sequence[Any], int] = 0, (), 0
        self._is_closed = False

    def __len__(self) -> int:
        length = self._position.order.length()
        return length.steps if self._position.is_loader else length.items

    def __next__(self) -> Any:
        if self._is_closed:
            raise StopIteration
        source = self._source or self._open()
        cursor, plans = self._cursor, self._plans
        assert cursor is not None
        step, items, taken = self._at
        if not items:
            if step % self._steps_per_batch == 0 and step < plans.steps.stop:
                self._reach(cursor, step)
            if (found := source.take(step)) is None:
                self._end(cursor)
                raise StopIteration
            step, items = found

        if taken + 1 < len(items):
            at = step, items, taken + 1
        else:
            at = step + plans.steps.step, (), 0
            # Lightning never asks for more than the length. A single batch may still be a peek.
            if at[0] >= plans.steps.stop and (step > 0 or not self._position.is_loader):
                self._end(cursor)
        place, turn = plans.place(at[0], at[2]), max(at[0] - plans.steps.stop, 0)
        if place.epoch != cursor.place.epoch:  # The order repeats its first epoch.
            place = place._replace(epoch=cursor.place.epoch)
        # The item is delivered here. No call may follow, because it would let signals in.
        self._at, cursor.place, cursor.turn = at, place, turn
        return items[taken]

    def close(self) -> None:
        self._is_closed = True
        if self._cursor is not None:
            self._cursor.iterator = None
        if self._source is not None:
            self._source.close()

    def _open(self) -> Source:
        position = self._position
        if self._cursor is None and self.on_start is not None:
            self.on_start()
        self._cursor = cursor = self._cursor or self._begin()
        cursor.iterator = weakref.ref(self)
        position._open(cursor)
        order = position.order
        if self.skipped and cursor.place.position == 0:
            skipped = order.plans(cursor.place).place(self.skipped)
            cursor.place = cursor.place._replace(position=skipped.position)
        plans = order.plans(cursor.place)
        self._plans = plans.over(plans.steps[cursor.turn :: self._workers or 1])
        self._at = cursor.turn, (), 0
        self._owns_last_step = not plans.steps or plans.steps[-1] in self._plans.steps
        self._unsplit_tasks = order.ranks.unsplit_tasks()
        source = self._open_source(self._plans)
        self._steps_per_batch, self._ahead = source.steps_per_batch, position._batches_ahead()
        self._batches = self._batch_of(self._plans.steps[-1] if self._plans.steps else 0)
        self._check = position._check_of(cursor, self._batches, self._ahead, self._workers > 0)
        self._source = source
        return source

    def _batch_of(self, step: int) -> int:
        """The number of the batch that the consumer is at when a DataLoader asks for `step`."""
        return max(step // self._steps_per_batch - self._ahead, 0) + 1

    def _reach(self, cursor: Cursor, step: int) -> None:
        batches = self._batch_of(step)
        # A worker's error reaches the consumer only with the batch that it belongs to.
        if batches > 1 or (self._workers and step > 0):
            self._refuse_unsplit_tasks()
        self._position._advance(cursor, batches)
        if self._check is not None:
            self._check.advance(batches)

    def _end(self, cursor: Cursor) -> None:
        if cursor.is_finished:
            return
        # A short pass may have been prefetched to its end, although the consumer only peeked.
        is_prefetched = self._batches <= 1 and self._ahead > 0
        if not is_prefetched:
            self._refuse_unsplit_tasks()
        if self._check is not None:
            self._check.finish()
        if self._owns_last_step and not (cursor.may_be_discarded and is_prefetched):
            self._position._finish(cursor)
        cursor.is_finished = True

    def _refuse_unsplit_tasks(self) -> None:
        if self._unsplit_tasks is not None:
            rank, world_size = self._unsplit_tasks
            raise ValueError(
                f"this process is one of several tasks, according to ${world_size}, but there is "
                "no process group, so every task would get all the data. To split the data, call "
                "torch.distributed.init_process_group() first, or set RANK and WORLD_SIZE from "
                f"${rank} and ${world_size}. If the tasks are independent, pass "
                f"{self._position.alone}, or set RANK=0 and WORLD_SIZE=1"
            )
