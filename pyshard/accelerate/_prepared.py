"""The loader that `prepare` gives."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from accelerate import Accelerator

from pyshard._base import checks
from pyshard._base.released import public
from pyshard._datasets.arrangement import Arrangement
from pyshard._datasets.dataset import ShardDataset
from pyshard._datasets.transform_guard import RefusesTransform
from pyshard._loading.loader import Loader
from pyshard._loading.sampler import ShardSampler
from pyshard._order.order import Order
from pyshard.accelerate._checkpoints import checkpoints_of
from pyshard.accelerate._passes import Skippable, reported_pass


@public
class PreparedLoader(RefusesTransform):
    """What `prepare` gives. Its methods are those of the `Loader`."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        # skip_first_batches builds a DataLoader from these, and from `dataset`.
        self.batch_sampler = Skippable(loader)
        self.collate_fn = self.batch_sampler.next_batch
        self.prefetch_factor = None

    @property
    def generator(self) -> torch.Generator:
        return torch.Generator()  # Or that DataLoader would take a draw from the global one.

    @property
    def dataset(self) -> ShardDataset | Arrangement:
        return self._loader.dataset

    @property
    def sampler(self) -> ShardSampler:
        return self._loader.sampler

    @property
    def device(self) -> torch.device | None:
        return self._loader._delivers_to

    @property
    def batch_size(self) -> int:
        """On each rank."""
        return self._loader.batch_size

    @property
    def total_batch_size(self) -> int:
        """Over all ranks."""
        return self._loader._position.order.global_batch_size

    @property
    def total_dataset_length(self) -> int:
        """The samples of an epoch, over all ranks."""
        return self._loader._position.order.samples_per_epoch or len(self.dataset)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return reported_pass(self._loader)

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
    """Gives a loader that acts as a DataLoader from ``accelerator.prepare`` does.

    Its batches arrive on the accelerator's device, and it works with ``gather_for_metrics``,
    ``accumulate``, ``save_state``, ``load_state`` and ``skip_first_batches``.

    Args:
        accelerator: It gives the device and the data-parallel ranks, unless `loader` has its own.
        loader: `prepare` takes ownership of the loader, so use only the result from here on.
        on_mismatch: What to do if ``load_state`` finds a position that was saved with other data or
            options. "restart" begins a new epoch, which ``set_epoch`` can choose.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(
            f"the first argument is an Accelerator, not a {type(accelerator).__name__}; write "
            "prepare(accelerator, loader)"
        )
    if isinstance(loader, PreparedLoader):
        loader = loader._loader
    if not isinstance(loader, Loader):
        raise TypeError(
            f"this takes a pyshard.Loader, not a {type(loader).__name__}. Make one with "
            "pyshard.Loader(dataset, batch_size), and give all else to accelerator.prepare()"
        )
    checks.choice("on_mismatch", on_mismatch, ("raise", "restart"))
    loader._position.order = _gathered(loader._position.order, accelerator)
    if loader._delivers_to is None and accelerator.device_placement:
        loader._delivers_to = accelerator.device
    checkpoints_of(accelerator).add(loader, may_restart=on_mismatch == "restart")
    return PreparedLoader(loader)


def _gathered(order: Order, accelerator: Accelerator) -> Order:
    if order.is_gathered:
        return order
    order = order.on_ranks_of_framework(*_data_ranks(accelerator))
    parts = order.world_size if accelerator.split_batches else 1
    if order.batch_size % parts:
        raise ValueError(
            f"with split_batches=True, batch_size={order.batch_size} counts over all {parts} "
            f"ranks, so make it a multiple of {parts}"
        )
    return order.with_options(batch_size=order.batch_size // parts, is_gathered=True)


def _data_ranks(accelerator: Accelerator) -> tuple[int, int]:
    """Neighbours that share a model's tensors, or a sequence, get the same batches."""
    mesh = getattr(accelerator, "torch_device_mesh", None)  # Since accelerate 1.10.
    names = () if mesh is None else {"tp", "cp"} & set(mesh.mesh_dim_names)
    together = math.prod(mesh[name].size() for name in names)  # type: ignore[index]
    return accelerator.process_index // together, accelerator.num_processes // together
