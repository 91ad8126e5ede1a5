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
from pyshard._order.epochs import Epochs
from pyshard._order.state import state_of

_FILE = "pyshard_loaders.bin"


@dataclasses.dataclass
class _Offer:
    """A loaded state. A loader that takes the place of its first taker needs it too."""

    state: dict[str, Any]
    takers: list[tuple[Epochs, int]] = dataclasses.field(default_factory=list)  # With their pass.

    @property
    def is_used(self) -> bool:
        return any(epochs.next_ticket() > ticket for epochs, ticket in self.takers)


class Checkpoints:
    def __init__(self) -> None:
        self._loaders: weakref.WeakKeyDictionary[Loader, None] = weakref.WeakKeyDictionary()
        self._offers: list[_Offer] = []

    def add(self, loader: Loader) -> None:
        if loader not in self._loaders:
            self._loaders[loader] = None
            self._restore(loader, [offer for offer in self._offers if not offer.is_used])

    def save(self, accelerator: Accelerator, models: Any, weights: Any, folder: str) -> None:
        self._offers = []  # The run is under way.
        accelerator.save(list(map(_state_of, self._loaders)), Path(folder, _FILE))

    def load(self, models: Any, folder: str) -> None:
        path = Path(folder, _FILE)
        self._offers = list(
            map(_Offer, torch.load(path, weights_only=True) if path.exists() else [])
        )
        for loader in list(self._loaders):
            untaken = [offer for offer in self._offers if not offer.takers]
            if not self._restore(loader, untaken) and loader._order.shuffle:
                _warn_of_restart("the checkpoint holds none for it")

    def _restore(self, loader: Loader, offers: list[_Offer]) -> bool:
        """Give it a state that fits, or warn of one that should have. False if it did neither."""
        missed = None
        for offer in sorted(offers, key=lambda offer: len(offer.takers)):
            state = offer.state
            try:
                loader.load_state_dict(state)
            except ValueError as error:
                is_alike = bool(state["shuffle"]) == bool(loader._order.shuffle)
                if is_alike and not offer.takers and (state["shuffle"] or state["position"]):
                    missed = missed or error
            else:
                offer.takers.append((loader._order.epochs, loader._order.epochs.next_ticket()))
                return True
        if missed:
            _warn_of_restart(f"the saved one does not fit ({missed})")
        return missed is not None


def _warn_of_restart(cause: str) -> None:
    warn(
        f"load_state did not restore a loader's place, because {cause}. It starts an epoch from "
        "its beginning; choose which with set_epoch()"
    )


def _state_of(loader: Loader) -> dict[str, Any]:
    """An evaluation that was broken off must not go on from there."""
    order = loader._order
    if order.shuffle or loader._streams:
        return loader.state_dict()
    return state_of(order, loader._passes.next_start())


_checkpoints: "weakref.WeakKeyDictionary[Accelerator, Checkpoints]" = weakref.WeakKeyDictionary()


def checkpoints_of(accelerator: Accelerator) -> Checkpoints:
    if accelerator not in _checkpoints:
        own = _checkpoints[accelerator] = Checkpoints()
        accelerator.register_save_state_pre_hook(functools.partial(own.save, accelerator))
        accelerator.register_load_state_pre_hook(own.load)
    return _checkpoints[accelerator]
