"""Which epoch each pass is, and what loaded states have left for the passes to come."""

import dataclasses

import numpy as np

from pyshard import _core
from pyshard._base.types import Ints
from pyshard._order.blocks import Blocks
from pyshard._order.plans import Place

LAST_EPOCH = 2**53
WARNINGS = SHARED_LANES, NOT_NEIGHBOURS = range(2)

# The state is a row of words, so that it can also lie in shared memory.
_CHOSEN, _OFFSET, _COUNTED, _SAVED_TICKET, _SAVED_EPOCH, _SAVED_POSITION, _SAVED_BLOCKS = range(7)
_WARNED = _SAVED_BLOCKS + 3  # Run, window and lanes.
STATE_WORDS = _WARNED + len(WARNINGS)


class Epochs:
    """Each pass has a numbered ticket. Until an epoch is chosen, each is the next epoch."""

    def __init__(self) -> None:
        self._words = np.zeros(STATE_WORDS, np.int64)

    @property
    def chosen(self) -> int | None:
        word = int(self._row()[_CHOSEN])
        return word - 1 if word else None

    def choose(self, epoch: int) -> None:
        self._row()[_CHOSEN] = epoch + 1

    def next_ticket(self) -> int:
        return int(self._row()[_COUNTED]) + 1

    def count(self, ticket: int, epoch: int) -> None:
        """The pass has come far enough to use its ticket up."""
        self.anchor(ticket, epoch)
        self._row()[_COUNTED] = ticket

    def epoch_of(self, ticket: int) -> int:
        return ticket - 1 + int(self._row()[_OFFSET])

    def anchor(self, ticket: int, epoch: int) -> None:
        """Make `ticket` stand for `epoch`, and the next one for the epoch after."""
        self._row()[_OFFSET] = epoch - (ticket - 1)

    def save(self, place: Place) -> None:
        """Leave a loaded state for the next pass."""
        row = self._row()
        row[_SAVED_TICKET], row[_SAVED_EPOCH], row[_SAVED_POSITION] = self.next_ticket(), *place

    def saved_for(self, ticket: int) -> Place | None:
        row = self._row()
        place = Place(int(row[_SAVED_EPOCH]), int(row[_SAVED_POSITION]))
        return place if row[_SAVED_TICKET] == ticket else None

    @property
    def saved_blocks(self) -> Blocks | None:
        """Unlike a saved place, these hold for all later passes."""
        run, window, lanes = self._row()[_SAVED_BLOCKS:_WARNED].tolist()
        return Blocks(run=run, window=window, lanes=lanes) if run and window and lanes else None

    @saved_blocks.setter
    def saved_blocks(self, blocks: Blocks | None) -> None:
        self._row()[_SAVED_BLOCKS:_WARNED] = 0 if blocks is None else dataclasses.astuple(blocks)

    def is_first(self, warning: int) -> bool:
        return _core.compare_exchange(self._row(), _WARNED + warning, 0, 1)

    def _row(self) -> Ints:
        return self._words
