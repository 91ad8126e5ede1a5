"""Which epoch the next pass is, and how far the latest one has come."""

from pyshard import _checks
from pyshard._order import LAST_EPOCH, Order, Place


class Epochs:
    """Once `choose` is called it decides. Until then, each counted pass is the next epoch."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._chosen: int | None = None
        self._next = 0
        self._saved: Place | None = None  # Applies only to its own epoch.
        self._current: Pass | None = None

    def choose(self, epoch: int) -> None:
        self._chosen = _checks.integer("epoch", epoch, 0, LAST_EPOCH)
        if self._current is not None and self._current.place.epoch != self._chosen:
            self._current = None

    def resume(self, place: Place) -> None:
        self._saved, self._current = place, None

    def forget_pass(self) -> None:
        self._current = None

    def place(self) -> Place:
        """What a state records."""
        return self._upcoming() if self._current is None else self._current.place

    def next_start(self) -> Place:
        place = self._upcoming()
        if self._chosen is None and self._order.is_end(place):
            return Place(place.epoch + 1, 0)
        return place

    def begin(self) -> "Pass":
        start = self.next_start()
        self._current = Pass(start, rolled_over=start != self._upcoming())
        return self._current

    def count(self, this: "Pass") -> None:
        if this is self._current:
            self._saved, self._next = None, this.place.epoch + 1

    def skip_saved_end(self) -> None:
        """Make the epoch after a finished one simply the next."""
        self._saved, self._next = None, self.next_start().epoch

    def _upcoming(self) -> Place:
        if self._saved is not None and self._chosen in (None, self._saved.epoch):
            return self._saved
        return Place(self._next if self._chosen is None else self._chosen, 0)


class Pass:
    """One run through an epoch, or through the rest of one."""

    def __init__(self, start: Place, rolled_over: bool) -> None:
        self.place = start
        self.rolled_over = rolled_over  # It follows a loaded state that was at its epoch's end.

    def advance_to(self, position: int) -> None:
        self.place = Place(self.place.epoch, position)
