"""Makes a Loader behave like one of accelerate's prepared DataLoaders."""

import dataclasses
import functools
import importlib.util
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

if not importlib.util.find_spec("accelerate"):
    raise ImportError("pyshard.accelerate needs accelerate: pip install accelerate")

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState

from pyshard._base import checks
from pyshard._base.errors import warn
from pyshard._base.released import public
from pyshard._datasets.dataset import Loadable, RefusesTransform
from pyshard._loading.loader import BatchSource, Loader, device_of, position_of, set_device
from pyshard._loading.sampler import ShardSampler
from pyshard._order.order import Order
from pyshard._order.position import Position

__all__ = ["PreparedLoader", "prepare"]

_STATES_FILE = "pyshard_loaders.bin"
_DEEPSPEED_BATCH_SIZE = "train_micro_batch_size_per_gpu"


@public
class PreparedLoader(RefusesTransform):
    """A `Loader` that works with accelerate's checkpoints, metrics and gradient accumulation.

    Create it with `prepare`. It has the same methods as `Loader`.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        # skip_first_batches builds a DataLoader from these, and from `dataset`.
        self.batch_sampler = _SkippableSampler(loader)
        self.collate_fn = self.batch_sampler.next_batch
        self.prefetch_factor = None

    @property
    def generator(self) -> torch.Generator:
        # Without this, skip_first_batches' DataLoader would draw from the global generator.
        return torch.Generator()

    @property
    def dataset(self) -> Loadable:
        return self._loader.dataset

    @property
    def dataloader(self) -> "PreparedLoader":
        """The loader itself. On XLA, ``skip_first_batches`` expects a wrapper, and unwraps it."""
        return self

    @property
    def sampler(self) -> ShardSampler:
        return self._loader.sampler

    @property
    def device(self) -> torch.device | None:
        return device_of(self._loader)

    @property
    def batch_size(self) -> int:
        """The number of samples in a batch on each rank."""
        return self._loader.batch_size

    @property
    def total_batch_size(self) -> int:
        """The number of samples in one step, over all ranks."""
        return position_of(self._loader).order.global_batch_size

    @property
    def total_dataset_length(self) -> int:
        """The number of samples in an epoch, over all ranks."""
        return position_of(self._loader).order.samples_per_epoch or len(self.dataset)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return _reported_pass(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)

    def stats(self, *, reset: bool = False) -> dict[str, Any]:
        return self._loader.stats(reset=reset)

    def close(self) -> None:
        self._loader.close()


@public
def prepare(
    accelerator: Accelerator,
    loader: Loader | PreparedLoader,
    *,
    on_mismatch: Literal["raise", "restart"] = "raise",
) -> PreparedLoader:
    """Return a loader that behaves like a DataLoader from ``accelerator.prepare``.

    Its batches arrive on the accelerator's device, and it works with ``gather_for_metrics``,
    ``accumulate``, ``save_state``, ``load_state`` and ``skip_first_batches``.

    Args:
        accelerator: The source of the device and the data-parallel ranks, unless `loader` already
            has its own.
        loader: The loader to prepare. `prepare` takes ownership of it, so use only the result.
        on_mismatch: What to do if ``load_state`` finds that the loader's progress was saved with
            other data or options. "restart" begins a new epoch, which you can choose with
            ``set_epoch``.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(
            f"the first argument must be an Accelerator, not a {type(accelerator).__name__}; write "
            "prepare(accelerator, loader)"
        )
    if isinstance(loader, PreparedLoader):
        loader = loader._loader
    if not isinstance(loader, Loader):
        raise TypeError(
            f"pyshard.accelerate.prepare takes a pyshard.Loader, not a {type(loader).__name__}. "
            "Create one with pyshard.Loader(dataset, batch_size), and pass everything else to "
            "accelerator.prepare()"
        )
    checks.choice("on_mismatch", on_mismatch, ("raise", "restart"))
    position = position_of(loader)
    position.order = _gathered_order(position.order, accelerator)
    if device_of(loader) is None and accelerator.device_placement:
        set_device(loader, accelerator.device)
    # accelerate takes this setting only from a DataLoader, and raises without it.
    plugin = accelerator.state.deepspeed_plugin
    if plugin is not None and plugin.is_auto(_DEEPSPEED_BATCH_SIZE):
        plugin.deepspeed_config[_DEEPSPEED_BATCH_SIZE] = loader.batch_size
    _checkpoints_of(accelerator).add(loader, may_restart=on_mismatch == "restart")
    return PreparedLoader(loader)


def _gathered_order(order: Order, accelerator: Accelerator) -> Order:
    if order.is_gathered:
        return order
    order = order.with_framework_ranks(*_data_ranks(accelerator))
    parts = order.world_size if accelerator.split_batches else 1
    if order.batch_size % parts:
        raise ValueError(
            f"with split_batches=True, batch_size={order.batch_size} is the total for all {parts} "
            f"ranks, so make it a multiple of {parts}"
        )
    return order.with_options(batch_size=order.batch_size // parts, is_gathered=True)


def _data_ranks(accelerator: Accelerator) -> tuple[int, int]:
    """Return the data-parallel rank and world size.

    Adjacent processes in a tensor-parallel or context-parallel group get the same batches.
    """
    mesh = getattr(accelerator, "torch_device_mesh", None)  # Since accelerate 1.10.
    names = () if mesh is None else {"tp", "cp"} & set(mesh.mesh_dim_names)
    group_size = math.prod(mesh[name].size() for name in names)  # type: ignore[index]
    return accelerator.process_index // group_size, accelerator.num_processes // group_size


class _Report(DataLoaderStateMixin):  # type: ignore[misc]
    """The object from which accelerate reads the progress of the active DataLoader."""

    _drop_last = True  # This stops begin() from computing its own remainder.

    def __init__(self) -> None:
        self.gradient_state = GradientState()


class _ReportedSource(BatchSource):
    """Yields batches, and meanwhile registers itself with accelerate as the active DataLoader.

    The registration lasts from the first batch until the iterator ends or is garbage-collected.
    """

    _report: _Report | None = None
    _end_report: Callable[[], object] | None = None

    def take(self, step: int) -> tuple[int, Sequence[Any]] | None:
        if (found := super().take(step)) is None:
            if self._end_report is not None:
                self._end_report()
            return None
        if self._report is None:
            report = _Report()
            self._end_report = once = weakref.finalize(self, report.end)
            once.atexit = False
            report.begin()
            self._report = report
        order, plan = position_of(self._loader).order, self.plan
        assert plan is not None
        # gather_for_metrics removes padding only at the end of a DataLoader, but each bucket has
        # its own padding. Extra ends would interrupt gradient accumulation, so training has none.
        is_cut = plan.remainder > 0 and not order.shuffle
        self._report.end_of_dataloader = is_cut or order.is_end(plan.end)
        self._report.remainder = plan.remainder
        return found


def _reported_pass(loader: Loader, skipped: int = 0) -> Iterator[Any]:
    batches = position_of(loader).iterate(functools.partial(_ReportedSource, loader))
    batches.skipped = skipped
    return batches


class _SkippableSampler:
    """A stand-in for a batch sampler and its collate function, for ``skip_first_batches``.

    That function drops a sampler's first items, and fetches and collates the others. The items of
    this sampler are empty, so nothing is fetched. Instead, `next_batch` returns the batches of an
    iterator over the loader that starts after the dropped items.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.batch_size, self.drop_last = loader.batch_size, position_of(loader).order.drop_last
        self.sampler, self.set_epoch = loader.sampler, loader.set_epoch
        self._batches: Iterator[Any] | None = None
        self._dropped = 0

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        self._batches, self._dropped = None, 0
        is_resumed = position_of(self._loader).next_start.position > 0
        try:
            # The pass ends this loop, because a loaded state may leave more batches than expected.
            while is_resumed or self._batches is not None or self._dropped < len(self):
                yield []
                self._dropped += self._batches is None
            next(_reported_pass(self._loader, len(self)), None)  # An empty pass ends the epoch too.
        finally:
            self._batches = None

    def next_batch(self, samples: list[Any]) -> Any:
        if samples:
            raise TypeError(
                "the collate_fn of a prepared loader cannot collate samples; call the function "
                "that you passed to pyshard.Loader instead"
            )
        if self._batches is None:
            self._batches = _reported_pass(self._loader, self._dropped)
        return next(self._batches)


@dataclasses.dataclass
class _SavedState:
    """A loader's state from a checkpoint, and a record of which loaders have loaded it.

    It is kept until training continues from it, because a script may replace its loader before the
    first batch.
    """

    state: dict[str, Any]
    claimed_by: list[Position] = dataclasses.field(default_factory=list)

    @property
    def is_used(self) -> bool:
        return any(position.unused_state is None for position in self.claimed_by)


class _Checkpoints:
    """Saves and restores the states of one accelerator's loaders.

    ``register_for_checkpointing`` needs as many objects at loading as at saving, but scripts create
    loaders at any time. So the states have their own file, and each goes to a loader with the same
    dataset and options.
    """

    def __init__(self) -> None:
        # For each loader, whether it may start a new epoch if the saved state does not fit.
        self._loaders: weakref.WeakKeyDictionary[Loader, bool] = weakref.WeakKeyDictionary()
        self._saved_states: list[_SavedState] = []

    def add(self, loader: Loader, *, may_restart: bool) -> None:
        is_new = loader not in self._loaders
        self._loaders[loader] = may_restart
        if is_new and not _restore(
            loader, [saved for saved in self._saved_states if not saved.is_used]
        ):
            self._check_restart(loader)

    def save(self, accelerator: Accelerator, models: Any, weights: Any, folder: str) -> None:
        self._saved_states = []  # Training has started, so no new loader needs the loaded states.
        accelerator.save(list(map(_state_of, self._loaders)), Path(folder, _STATES_FILE))

    def load(self, models: Any, folder: str) -> None:
        path = Path(folder, _STATES_FILE)
        states = torch.load(path, weights_only=True) if path.exists() else []
        self._saved_states = list(map(_SavedState, states))
        left = [loader for loader in list(self._loaders) if not _restore(loader, self._unclaimed())]
        for loader in left:
            if not self._check_restart(loader) and position_of(loader).order.shuffle:
                warn(
                    "the checkpoint holds no position for a shuffled loader, so that loader starts "
                    "at the beginning of an epoch; choose the epoch with set_epoch()"
                )

    def _unclaimed(self) -> list[_SavedState]:
        return [saved for saved in self._saved_states if not saved.claimed_by]

    def _check_restart(self, loader: Loader) -> bool:
        """Return True if a saved state was meant for this loader, but has other data or options.

        In that case, raise ValueError instead unless `prepare` was given on_mismatch="restart".
        """
        order = position_of(loader).order
        for saved in self._unclaimed():
            state = saved.state
            has_same_data = state["fingerprint"] == loader.state_dict()["fingerprint"]
            is_alike = has_same_data or bool(state["shuffle"]) == bool(order.shuffle)
            if is_alike and (state["shuffle"] or state["position"]):
                if not self._loaders[loader]:
                    cause = _mismatch(loader, state)
                    raise ValueError(
                        f"load_state cannot restore a loader's position: {cause}. To continue with "
                        'new data or options, pass on_mismatch="restart" to prepare()'
                    )
                saved.claimed_by.append(position_of(loader))
                return True
        return False


def _restore(loader: Loader, saved_states: list[_SavedState]) -> bool:
    """Load a saved state that has the loader's dataset and options. Return False if none does.

    States that no other loader has loaded are tried first.
    """
    for saved in sorted(saved_states, key=lambda saved: len(saved.claimed_by)):
        if _mismatch(loader, saved.state) is None:
            loader.load_state_dict(saved.state)
            saved.claimed_by.append(position_of(loader))
            return True
    return False


def _mismatch(loader: Loader, state: dict[str, Any]) -> str | None:
    try:
        position_of(loader).order.resume(state)
    except ValueError as error:
        return str(error)
    return None


def _state_of(loader: Loader) -> dict[str, Any]:
    """Return a loader's state for a checkpoint.

    An unshuffled loader without a live iterator saves where its next iterator would start, so that
    an evaluation loop that was left early is not resumed halfway.
    """
    position = position_of(loader)
    if position.order.shuffle or position.has_open_pass:
        return loader.state_dict()
    return position.order.state_at(position.next_start)


_checkpoints: "weakref.WeakKeyDictionary[Accelerator, _Checkpoints]" = weakref.WeakKeyDictionary()


def _checkpoints_of(accelerator: Accelerator) -> _Checkpoints:
    if accelerator not in _checkpoints:
        own = _checkpoints[accelerator] = _Checkpoints()
        accelerator.register_save_state_pre_hook(functools.partial(own.save, accelerator))
        accelerator.register_load_state_pre_hook(own.load)
    return _checkpoints[accelerator]
