"""Puts the loaders' states into accelerate's checkpoints.

``register_for_checkpointing`` would insist on as many objects at loading as at saving, and scripts
make loaders as they go. So the states have a file of their own, and each finds its loader.
"""

import dataclasses
import functools
import weakref
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from pyshard._base.errors import warn
from pyshard._loading.loader import Loader
from pyshard._order.position import Position
from pyshard._order.state import resumed, state_of

_FILE = "pyshard_loaders.bin"


@dataclasses.dataclass
class _Offer:
    """A loaded state. A loader that takes the place of its first taker needs it too."""

    state: dict[str, Any]
    takers: list[Position] = dataclasses.field(default_factory=list)

    @property
    def is_used(self) -> bool:
        return not all(position.has_unused_state for position in self.takers)


class Checkpoints:
    def __init__(self) -> None:
        # For each loader, whether it may start a new epoch if the saved state does not fit.
        self._loaders: weakref.WeakKeyDictionary[Loader, bool] = weakref.WeakKeyDictionary()
        self._offers: list[_Offer] = []

    def add(self, loader: Loader, *, may_restart: bool) -> None:
        is_new = loader not in self._loaders
        self._loaders[loader] = may_restart
        if is_new and not _restore(loader, [offer for offer in self._offers if not offer.is_used]):
            self._check_restart(loader)

    def save(self, accelerator: Accelerator, models: Any, weights: Any, folder: str) -> None:
        self._offers = []  # The run is under way.
        accelerator.save(list(map(_state_of, self._loaders)), Path(folder, _FILE))

    def load(self, models: Any, folder: str) -> None:
        path = Path(folder, _FILE)
        states = torch.load(path, weights_only=True) if path.exists() else []
        self._offers = list(map(_Offer, states))
        left = [loader for loader in list(self._loaders) if not _restore(loader, self._untaken())]
        for loader in left:
            if not self._check_restart(loader) and loader._position.order.shuffle:
                warn(
                    "the checkpoint holds no position for a shuffled loader, so that loader starts "
                    "an epoch from its beginning; choose the epoch with set_epoch()"
                )

    def _untaken(self) -> list[_Offer]:
        return [offer for offer in self._offers if not offer.takers]

    def _check_restart(self, loader: Loader) -> bool:
        """Raise if a state was meant for this loader, unless it may restart. True if one was."""
        order = loader._position.order
        for offer in self._untaken():
            state = offer.state
            has_same_data = state["fingerprint"] == loader.state_dict()["fingerprint"]
            is_alike = has_same_data or bool(state["shuffle"]) == bool(order.shuffle)
            if is_alike and (state["shuffle"] or state["position"]):
                if not self._loaders[loader]:
                    cause = _refusal(loader, state)
                    raise ValueError(
                        f"load_state cannot restore a loader's position: {cause}. To continue with "
                        'new data or options, pass on_mismatch="restart" to prepare()'
                    )
                offer.takers.append(loader._position)
                return True
        return False


def _restore(loader: Loader, offers: list[_Offer]) -> bool:
    """Load the first state that fits, and prefer states that no other loader has taken."""
    for offer in sorted(offers, key=lambda offer: len(offer.takers)):
        if _refusal(loader, offer.state) is None:
            loader.load_state_dict(offer.state)
            offer.takers.append(loader._position)
            return True
    return False


def _refusal(loader: Loader, state: dict[str, Any]) -> str | None:
    try:
        resumed(loader._position.order, state)
    except ValueError as error:
        return str(error)
    return None


def _state_of(loader: Loader) -> dict[str, Any]:
    """An evaluation that was broken off must not continue from there."""
    position = loader._position
    if position.order.shuffle or position.has_open_pass:
        return loader.state_dict()
    return state_of(position.order, position.next_start)


_checkpoints: "weakref.WeakKeyDictionary[Accelerator, Checkpoints]" = weakref.WeakKeyDictionary()


def checkpoints_of(accelerator: Accelerator) -> Checkpoints:
    if accelerator not in _checkpoints:
        own = _checkpoints[accelerator] = Checkpoints()
        accelerator.register_save_state_pre_hook(functools.partial(own.save, accelerator))
        accelerator.register_load_state_pre_hook(own.load)
    return _checkpoints[accelerator]
