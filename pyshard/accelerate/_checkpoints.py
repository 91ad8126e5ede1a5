"""Puts the loaders' states into accelerate's checkpoints.

``register_for_checkpointing`` would insist on as many objects at loading as at saving, and scripts
make loaders as they go. So the states have a file of their own, and each finds its loader.
"""

import functools
import weakref
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from pyshard._base.errors import warn
from pyshard._loading.loader import Loader
from pyshard._order.state import state_of

_FILE = "pyshard_loaders.bin"


class Checkpoints:
    def __init__(self) -> None:
        self._loaders: weakref.WeakKeyDictionary[Loader, None] = weakref.WeakKeyDictionary()
        self._unclaimed: list[dict[str, Any]] = []  # For loaders that are prepared after loading.

    def add(self, loader: Loader) -> None:
        if loader not in self._loaders:
            self._loaders[loader] = None
            self._restore(loader)

    def save(self, accelerator: Accelerator, models: Any, weights: Any, folder: str) -> None:
        accelerator.save(list(map(_state_of, self._loaders)), Path(folder, _FILE))

    def load(self, models: Any, folder: str) -> None:
        path = Path(folder, _FILE)
        self._unclaimed = torch.load(path, weights_only=True) if path.exists() else []
        for loader in list(self._loaders):
            if (cause := self._restore(loader)) and loader._order.shuffle:
                warn(
                    f"load_state did not restore a loader's place, because {cause}. It starts an "
                    "epoch from its beginning; choose which with set_epoch()"
                )

    def _restore(self, loader: Loader) -> str | None:
        """Give it the first state that fits, or tell why none does."""
        causes = []
        for state in self._unclaimed:
            try:
                loader.load_state_dict(state)
            except ValueError as error:
                causes.append(f"the saved one does not fit ({error})")
            else:
                self._unclaimed.remove(state)
                return None
        return causes[0] if causes else "the checkpoint holds none for it"


def _state_of(loader: Loader) -> dict[str, Any]:
    """An evaluation that was broken off must not go on from there."""
    order = loader._order
    if order.shuffle or loader._streams:
        return loader.state_dict()
    return state_of(order, loader._passes.start_of(order.epochs.next_ticket()))


_checkpoints: "weakref.WeakKeyDictionary[Accelerator, Checkpoints]" = weakref.WeakKeyDictionary()


def checkpoints_of(accelerator: Accelerator) -> Checkpoints:
    if accelerator not in _checkpoints:
        own = _checkpoints[accelerator] = Checkpoints()
        accelerator.register_save_state_pre_hook(functools.partial(own.save, accelerator))
        accelerator.register_load_state_pre_hook(own.load)
    return _checkpoints[accelerator]
