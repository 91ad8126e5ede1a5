"""Where the next pass starts, and how far the latest one has come."""

import dataclasses

from pyshard._base import checks
from pyshard._order.epochs import LAST_EPOCH
from pyshard._order.order import Order
from pyshard._order.plans import Place


@dataclasses.dataclass
class Cursor:
    """Where a pass goes on. For one of several workers, that is `turn` steps after `place`."""

    place: Place
    turn: int = 0
    ticket: int = 0


class Passes:
    def __init__(self, order: Order) -> None:
        self._order, self._epochs = order, order.epochs
        self.current: Cursor | None = None  # Of the pass under way in this process.

    def choose(self, epoch: int) -> None:
        self._epochs.choose(epoch := checks.integer("epoch", epoch, 0, LAST_EPOCH))
        if self.current is not None and self.current.place.epoch != epoch:
            self.current = None

    def resume(self, place: Place) -> None:
        self._epochs.save(place)
        self.current = None

    def cursor(self) -> Cursor:
        """What a state records."""
        return self.current or Cursor(self.start_of(self._epochs.next_ticket(), roll_over=False))

    def start_of(self, ticket: int, *, roll_over: bool = True) -> Place:
        """With `roll_over`, a loaded state from the end of an epoch stands for the next one."""
        chosen, saved = self._epochs.chosen, self._epochs.saved_for(ticket)
        if saved is None or chosen not in (None, saved.epoch):
            return Place(self._epochs.epoch_of(ticket) if chosen is None else chosen, 0)
        if roll_over and chosen is None and self._order.is_end(saved):
            return Place(saved.epoch + 1, 0)
        return saved

    def next_start(self) -> Place:
        """Where a pass that began now would start."""
        return self.start_of(self._epochs.next_ticket())

    def begin(self) -> Cursor:
        ticket = self._epochs.next_ticket()
        self.current = Cursor(self.start_of(ticket), ticket=ticket)
        return self.current

    def count(self, cursor: Cursor) -> None:
        """Make the next pass the next epoch."""
        if cursor is self.current:
            self._epochs.count(cursor.ticket, cursor.place.epoch)
