"""Inspects the call stack to find the DataLoader or the framework that iterates over our data.

DataLoaders and frameworks do not mark the datasets and samplers that they wrap, and a user's own
wrapper may sit between them. The stack is read only when an iteration over a loader starts.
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
_loaders_by_site: collections.Counter[str] = collections.Counter()


def new_call_site() -> tuple[str, int]:
    """Return an identifier for a new loader: the call stack that creates it, and a serial number.

    Ranks that run the same code get the same identifier, whatever other loaders each has created.
    """
    frames = _frames("")[:_SITE_FRAMES]
    site = " ".join(f"{frame.f_code.co_name}:{frame.f_lineno}" for frame in frames)
    _loaders_by_site[site] += 1
    return site, _loaders_by_site[site]


def batch_size_of_data_loader() -> int | None:
    sizes = (getattr(caller, "batch_size", None) for caller in _objects(_DATA_LOADERS))
    return next((size for size in sizes if isinstance(size, int)), None)


def batches_prefetched_by_data_loader() -> int:
    """Return how many batches the calling DataLoader requests in its own `__iter__`."""
    loader = data_loader()
    return 0 if loader is None else loader.num_workers * (loader.prefetch_factor or 0)


def batches_held_by_wrapper() -> int:
    """Return 1 under the wrapper from Ray Train's `prepare_data_loader`, which reads one ahead."""
    return int(any(f.f_code.co_name == "_prefetch_next_batch" for f in _frames("ray.train.")))


def persistent_data_loader() -> "DataLoader[Any] | None":
    """Return the DataLoader whose `__iter__` is calling us, if it has persistent workers."""
    loader = data_loader()
    return loader if loader is not None and loader.persistent_workers else None


def is_stateful_data_loader() -> bool:
    return hasattr(data_loader(), "load_state_dict") and any(_frames("torchdata."))


def refuse_second_split(world_size: int, class_name: str, other_fix: str = "") -> None:
    """Raise ValueError if accelerate is splitting data that pyshard has already split by rank."""
    if world_size == 1 or (module := sys.modules.get("accelerate.data_loader")) is None:
        return
    splitters = module.BatchSamplerShard, module.DataLoaderDispatcher, module.IterableDatasetShard
    if any(
        isinstance(each, splitters)
        for caller in _objects(module.__name__)
        for each in (caller, getattr(caller, "dataset", None))
    ):
        raise ValueError(
            f"accelerator.prepare() splits this {class_name} over the ranks a second time, so only "
            f"1/{world_size} of the data would be loaded. Pass a pyshard.Loader to "
            "pyshard.accelerate.prepare, or leave this DataLoader out of prepare() and move its "
            f"batches to the device yourself{other_fix}"
        )


def is_lightning_fit() -> bool:
    return any(_frames(_FIT_LOOPS))


def state_skipped_by_lightning(loader: object) -> Mapping[str, Any] | None:
    """Return a loader's state from the checkpoint being resumed, if Lightning has not loaded it.

    Lightning does not restore a loader that it created early for `estimated_stepping_batches`.
    """
    loop: Any = next(_objects(_FIT_LOOPS), None)
    if not (states := getattr(loop, "_combined_loader_states_to_load", None)):
        return None
    stateful = (each for each in loop._combined_loader.flattened if hasattr(each, "state_dict"))
    pairs = zip(stateful, states, strict=False)
    return next((state for each, state in pairs if each is loader), None)


def data_loader() -> "DataLoader[Any] | None":
    return next((each for each in _objects(_DATA_LOADERS) if isinstance(each, DataLoader)), None)


def _objects(modules: str | tuple[str, ...]) -> Iterator[object]:
    # Reading a frame's locals keeps them alive, so the user's frames are never read.
    return (frame.f_locals.get("self") for frame in _frames(modules))


def _frames(modules: str | tuple[str, ...]) -> list[FrameType]:
    """Return the calling frames whose module name starts with one of the given prefixes."""
    # pyshard's own frames are left out, because a list that held them would be a reference cycle.
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return [f for f in frames if _module(f).startswith(modules) and _package(f) != "pyshard"]


def _package(frame: FrameType) -> str:
    return _module(frame).partition(".")[0]


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
