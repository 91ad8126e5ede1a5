"""What the call stack says about the code that consumes a pass.

DataLoaders and frameworks leave no mark on the datasets and samplers that they wrap, and a user's
own wrapper may lie between. The stack is read once in a pass.
"""

import collections
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

_DATA_LOADERS = "torch.utils.data.", "torchdata."
_FIT_LOOPS = "lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop"
_SITE_FRAMES = 12
_made_at: collections.Counter[str] = collections.Counter()


def new_site() -> tuple[str, int]:
    """Names a loader that is being created, by its place in the program and a running number.

    Ranks that run the same code get the same name, whatever else each of them has created.
    """
    frames = _frames("")[:_SITE_FRAMES]
    site = " ".join(f"{frame.f_code.co_name}:{frame.f_lineno}" for frame in frames)
    _made_at[site] += 1
    return site, _made_at[site]


def batch_size_of_data_loader() -> int | None:
    sizes = (getattr(caller, "batch_size", None) for caller in _objects(_DATA_LOADERS))
    return next((size for size in sizes if isinstance(size, int)), None)


def batches_prefetched_by_data_loader() -> int:
    """A DataLoader with workers asks for its first batches in its own `__iter__`."""
    loader = _data_loader()
    return 0 if loader is None else loader.num_workers * (loader.prefetch_factor or 0)


def persistent_data_loader() -> "DataLoader[Any] | None":
    """The DataLoader that is starting a pass, if it keeps its workers between passes."""
    loader = _data_loader()
    return loader if loader is not None and loader.persistent_workers else None


def is_stateful_data_loader() -> bool:
    return hasattr(_data_loader(), "load_state_dict") and any(_frames("torchdata."))


def is_split_by_accelerate() -> bool:
    if (module := sys.modules.get("accelerate.data_loader")) is None:
        return False
    splitters = module.BatchSamplerShard, module.DataLoaderDispatcher, module.IterableDatasetShard
    return any(
        isinstance(each, splitters)
        for caller in _objects(module.__name__)
        for each in (caller, getattr(caller, "dataset", None))
    )


def is_lightning_fit() -> bool:
    return any(_frames(_FIT_LOOPS))


def state_left_by_lightning(loader: object) -> Mapping[str, Any] | None:
    """The loader's state in the checkpoint that is being resumed, if Lightning has not loaded it.

    Lightning loads no state into a loader that it set up early for `estimated_stepping_batches`.
    """
    loop: Any = next(_objects(_FIT_LOOPS), None)
    if not (states := getattr(loop, "_combined_loader_states_to_load", None)):
        return None
    stateful = (each for each in loop._combined_loader.flattened if hasattr(each, "state_dict"))
    pairs = zip(stateful, states, strict=False)
    return next((state for each, state in pairs if each is loader), None)


def _data_loader() -> "DataLoader[Any] | None":
    return next((each for each in _objects(_DATA_LOADERS) if isinstance(each, DataLoader)), None)


def _objects(modules: str | tuple[str, ...]) -> Iterator[object]:
    # Reading a frame's locals keeps them alive, so the user's frames are never read.
    return (frame.f_locals.get("self") for frame in _frames(modules))


def _frames(modules: str | tuple[str, ...]) -> list[FrameType]:
    """The callers outside pyshard. A list with our own frames would be a reference cycle."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return [f for f in frames if _module(f).startswith(modules) and _package(f) != "pyshard"]


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
