"""Decides where each pass starts. Only `Position` uses this.

Every pass takes a numbered ticket. Three events set a start for the tickets that follow them:
`set_epoch`, loading a state, and a pass that counts as an epoch.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from pyshard import _core
from pyshard._base.types import Ints
from pyshard._order.blocks import Blocks
from pyshard._order.plans import Place

LAST_EPOCH = 2**53
# This many passes in a row may share a start. From then on, each pass is another epoch.
_ATTEMPTS = 3

# The state is a row of words, so that it can lie in shared memory. Workers write only the first
# three words and the warnings, so they cannot undo a `set_epoch` that comes at the same moment.
(
    _COUNTED_TICKET,
    _ANCHOR_TICKET,  # The ticket after this one starts the epoch in the next word.
    _ANCHOR_EPOCH,
    _LAST_TICKET,
    _CHOSEN_TICKET,
    _CHOSEN_EPOCH,
    _SAVED_TICKET,
    _SAVED_EPOCH,
    _SAVED_POSITION,
    _AFTER_VERSION_1_EPOCH,
    _SAVED_BLOCKS,
) = range(11)
_WARNED = _SAVED_BLOCKS + 3  # Run, window and lanes.
STATE_WORDS = _WARNED + 2


class Start(NamedTuple):
    place: Place
    is_chosen: bool = False  # By set_epoch.
    is_loaded: bool = False


class Epochs:
    def __init__(self) -> None:
        self._words = np.zeros(STATE_WORDS, np.int64)

    def next_ticket(self) -> int:
        return int(self._row()[_LAST_TICKET]) + 1

    def claim(self) -> int:
        """The ticket of the pass that the caller begins."""
        self._row()[_LAST_TICKET] = ticket = self.next_ticket()
        return ticket

    def start_of(self, ticket: int, *, retries: bool, after_end: int = 0) -> Start:
        """Where the pass with this ticket starts.

        A start that was chosen or loaded holds until a pass counts. With `retries`, so does any
        start. `after_end` is 1 if the loaded state is from the end of its epoch.
        """
        row = self._row().tolist()
        chosen, saved = self.chosen, self.saved
        if saved is not None and chosen in (None, saved.epoch):
            first = max(row[_SAVED_TICKET], row[_CHOSEN_TICKET])
            place = Place(saved.epoch + 1, 0) if after_end and chosen is None else saved
            start = Start(place, chosen is not None, True)
        elif chosen is not None:
            first, start = row[_CHOSEN_TICKET], Start(Place(chosen, 0), True)
        else:
            first, start = row[_ANCHOR_TICKET] + 1, Start(Place(row[_ANCHOR_EPOCH], 0))
        attempts = _ATTEMPTS if retries or start.is_chosen or start.is_loaded else 1
        later = ticket - first + 1 - attempts
        return Start(Place(start.place.epoch + later, 0)) if later > 0 else start

    def count(self, ticket: int, epoch: int, last_ticket: int) -> None:
        """The pass with `ticket` has used up its start. The passes up to `last_ticket` have not."""
        self.anchor(last_ticket, epoch)
        self._row()[_COUNTED_TICKET] = ticket

    @property
    def counted_ticket(self) -> int:
        return int(self._row()[_COUNTED_TICKET])

    def anchor(self, ticket: int, epoch: int) -> None:
        """Make the pass after `ticket` start the epoch after `epoch`."""
        self._row()[[_ANCHOR_EPOCH, _ANCHOR_TICKET]] = epoch + 1, ticket

    @property
    def chosen(self) -> int | None:
        """The epoch from `set_epoch`, until a pass has used it up."""
        row = self._row()
        return int(row[_CHOSEN_EPOCH]) if row[_CHOSEN_TICKET] > row[_COUNTED_TICKET] else None

    def follows_look(self, ticket: int) -> bool:
        """True if the pass before `ticket` did not count, and nothing has set a start since."""
        row = self._row()
        return bool(ticket > max(row[_ANCHOR_TICKET] + 1, row[_CHOSEN_TICKET], row[_SAVED_TICKET]))

    def choose(self, epoch: int) -> None:
        self._row()[[_CHOSEN_EPOCH, _CHOSEN_TICKET]] = epoch, self.next_ticket()

    @property
    def saved(self) -> Place | None:
        """The place from a loaded state, until a pass has used it up."""
        row = self._row()
        place = Place(int(row[_SAVED_EPOCH]), int(row[_SAVED_POSITION]))
        return place if row[_SAVED_TICKET] > row[_COUNTED_TICKET] else None

    @property
    def saved_position(self) -> int:
        """The position from the latest loaded state, also after it is used up."""
        return int(self._row()[_SAVED_POSITION])

    @property
    def saved_ticket(self) -> int:
        """The ticket of the first pass after the latest loaded state, or 0."""
        return int(self._row()[_SAVED_TICKET])

    def save(self, place: Place) -> None:
        """Leave a loaded place for the next pass. It overrules a choice that a pass has taken."""
        row, ticket = self._row(), self.next_ticket()
        if row[_CHOSEN_TICKET] < ticket:
            row[_CHOSEN_TICKET] = 0
        row[[_SAVED_EPOCH, _SAVED_POSITION, _SAVED_TICKET]] = *place, ticket

    @property
    def adopted(self) -> tuple[Blocks | None, int | None]:
        """The `loaded_blocks` and the `version_1_epoch` of the order. Later passes keep them."""
        after, run, window, lanes = self._row()[_AFTER_VERSION_1_EPOCH:_WARNED].tolist()
        blocks = Blocks(run=run, window=window, lanes=lanes) if run and window and lanes else None
        return blocks, after - 1 if after else None

    def adopt(self, blocks: Blocks | None, version_1_epoch: int | None) -> None:
        row = self._row()
        row[_AFTER_VERSION_1_EPOCH] = 0 if version_1_epoch is None else version_1_epoch + 1
        row[_SAVED_BLOCKS:_WARNED] = 0 if blocks is None else dataclasses.astuple(blocks)

    def is_first(self, warning: int) -> bool:
        """True for only one caller, among all workers and passes."""
        return _core.compare_exchange(self._row(), _WARNED + warning, 0, 1)

    def _row(self) -> Ints:
        return self._words
