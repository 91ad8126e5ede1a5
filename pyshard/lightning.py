"""A Lightning DataModule that splits the data correctly over any number of GPUs."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from importlib import metadata, util
from typing import TYPE_CHECKING, Any, Literal

from pyshard._base import checks
from pyshard._datasets.dataset import (
    Loadable,
    RefusesTransform,
    ShardDataset,
    require_loadable,
    table_of,
    view_with_fields,
    with_table,
)
from pyshard._fields.schema import Fields
from pyshard._fields.value import KEY
from pyshard._loading.loader import CollateFn, Loader, position_of, set_device
from pyshard._order.blocks import Blocks
from pyshard._storage.cache import PathLike
from pyshard._storage.naming.patterns import Shards
from pyshard._table.selection import check_fractions
from pyshard.transforms._step import Step

__all__ = ["ShardDataModule"]

_NOT_OPTIONS = "cls", "train", "val", "test"


def _bases() -> tuple[type, ...]:
    """Return the LightningDataModule classes of lightning and pytorch_lightning, if installed.

    Each package's Trainer accepts only its own class, so `ShardDataModule` derives from both.
    """
    modules = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    installed = [name for name in modules if name in sys.modules or util.find_spec(name)]
    if not installed:
        raise ImportError("pyshard.lightning needs Lightning: pip install 'lightning>=2.2'")
    # A Trainer would mistake the hooks of a different release for overridden hooks.
    if len(set(map(metadata.version, installed))) > 1:
        installed = [next((name for name in installed if name in sys.modules), installed[0])]
    return tuple(importlib.import_module(modules[name]).LightningDataModule for name in installed)


if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule as _DataModule
    from typing_extensions import Self
else:
    _DataModule = type("_DataModule", _bases(), {})


class _TrainingLoader(Loader):
    """A loader that can also resume from the state that its DataModule has saved.

    Lightning does not restore a loader that it created early for estimated_stepping_batches. So the
    DataModule saves the state too, and leaves it in `checkpointed` for the loader's first iterator.
    """

    checkpointed: dict[str, Any]
    may_restart = False

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with contextlib.suppress(ValueError) if self.may_restart else contextlib.nullcontext():
            super().load_state_dict(state)

    def _checkpointed_state(self) -> Mapping[str, Any] | None:
        state: Mapping[str, Any] | None = self.checkpointed.pop("train", None)
        return state


class ShardDataModule(RefusesTransform, _DataModule):
    """A DataModule with training, validation, test and prediction loaders for tar shards.

    Evaluation loads every sample, unshuffled. Prediction uses the test set if there is one, else
    the validation set, else the training set. ``trainer.fit(ckpt_path=...)`` resumes in mid-epoch.
    On a GPU, batches are delivered as with `Loader`'s `device`, unless you override
    ``on_before_batch_transfer`` or ``transfer_batch_to_device``.

    Args:
        shards: The shards, in any form that `ShardDataset` accepts, including a JSON file that
            lists shards with their sample counts.
        fields: The fields, as for `ShardDataset`. Image and text transforms belong in the fields.
        batch_size: The number of samples in a batch on each rank.
        eval_fields: The fields for validation, test and prediction. The default is `fields`, which
            raises an error if their image transform is random.
        eval_batch_size: The batch size for evaluation. The default is `batch_size`.
        split: The fractions of the shards, in their listed order, to use for training, validation
            and optionally test.
        val_shards: Separate shards for validation.
        test_shards: Separate shards for testing.
        eval_transform: The sample transform for evaluation: a callable, None, or "same" to use
            `transform`.
        eval_collate_fn: The collate function for evaluation: a callable, None, or "same" to use
            `collate_fn`.
        on_mismatch: What to do if the checkpoint in ``trainer.fit(ckpt_path=...)`` was saved with
            other data or options. With "restart", the epoch number is kept, and the new data starts
            from its first batch. Lightning still counts the steps that were taken in that epoch,
            and ends it that many steps early.

    The other arguments are those of `ShardDataset` and `Loader`. `shuffle`, `drop_last`,
    `samples_per_epoch` and `repeats` apply to training only.

    Example:
        data = pyshard.lightning.ShardDataModule(
            "demo/shards", ("jpg", "cls"), batch_size=8, split=(0.75, 0.25)
        )
        assert len(data.train_dataset) == 72
    """

    def __init__(
        self,
        shards: Shards,
        fields: Fields | None,
        *,
        batch_size: int,
        eval_fields: Fields | None = None,
        eval_batch_size: int | None = None,
        split: Sequence[float] | None = None,
        val_shards: Shards | None = None,
        test_shards: Shards | None = None,
        transform: Callable[[Any], Any] | None = None,
        on_missing: Literal["raise", "drop"] = "raise",
        on_bad_shard: Literal["raise", "salvage"] = "raise",
        on_error: Literal["raise", "replace"] = "raise",
        cache_dir: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
        seek_tables: bool = False,
        shuffle: bool | Blocks = True,
        seed: int = 0,
        drop_last: bool = False,
        samples_per_epoch: int | None = None,
        repeats: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        num_workers: int | Literal["auto"] = 0,
        prefetch_batches: int = 2,
        pin_memory: bool | None = None,
        collate_fn: CollateFn | None = None,
        eval_transform: Callable[[Any], Any] | Literal["same"] | None = "same",
        eval_collate_fn: CollateFn | Literal["same"] | None = "same",
        on_mismatch: Literal["raise", "restart"] = "raise",
    ) -> None:
        super().__init__()
        self.batch_size = checks.integer("batch_size", batch_size, 1)
        self.eval_batch_size = checks.optional_integer("eval_batch_size", eval_batch_size, 1)
        if isinstance(eval_transform, (list, tuple, Step)):
            raise TypeError(
                "eval_transform must be one callable that takes a whole sample; an image transform "
                "belongs in pyshard.Image(transform=...), in eval_fields or in the dataset's fields"
            )
        self._eval_transform = _same_or_callable("eval_transform", eval_transform)
        self._eval_collate_fn = _same_or_callable("eval_collate_fn", eval_collate_fn)
        checks.choice("on_mismatch", on_mismatch, ("raise", "restart"))
        self._may_restart = on_mismatch == "restart"
        self._given: tuple[Loadable | None, ...] = None, None, None
        self._checkpointed: dict[str, Any] = {}
        self._split = None if split is None else check_fractions(split)
        if self._split is not None and (len(self._split) not in (2, 3) or not self._split[0]):
            raise ValueError(f"split must be like (0.9, 0.1) or (0.8, 0.1, 0.1), not {split!r}")
        self._shards = shards, val_shards, test_shards
        self._fields, self._eval_fields = fields, eval_fields
        self._dataset_options: dict[str, Any] = {
            "transform": transform,
            "on_missing": on_missing,
            "on_bad_shard": on_bad_shard,
            "on_error": on_error,
            "cache_dir": cache_dir,
            "storage_options": storage_options,
            "seek_tables": checks.flag("seek_tables", seek_tables),
            "num_threads": num_threads,
        }
        self._train_options: dict[str, Any] = {
            "shuffle": shuffle,
            "drop_last": drop_last,
            "samples_per_epoch": samples_per_epoch,
            "repeats": repeats,
        }
        self._loader_options: dict[str, Any] = {
            "seed": seed,
            "rank": rank,
            "world_size": world_size,
            "num_threads": num_threads,
            "num_workers": num_workers,
            "prefetch_batches": prefetch_batches,
            "pin_memory": pin_memory,
            "collate_fn": collate_fn,
        }
        for number, name in ((1, "val"), (2, "test")):
            if self._is_split_off(number) and self._shards[number] is not None:
                raise ValueError(f"split and {name}_shards both give a {name} set; keep one")
        # Lightning silently skips validation only if the hook is absent.
        if not self._has(1) and type(self).val_dataloader is ShardDataModule.val_dataloader:
            self.val_dataloader = None  # type: ignore[assignment, method-assign]

    @classmethod
    def from_datasets(  # type: ignore[override]
        cls,
        train: Loadable,
        val: Loadable | None = None,
        test: Loadable | None = None,
        *,
        batch_size: int,
        eval_batch_size: int | None = None,
        shuffle: bool | Blocks = True,
        seed: int = 0,
        drop_last: bool = False,
        samples_per_epoch: int | None = None,
        repeats: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
        num_threads: int | None = None,
        num_workers: int | Literal["auto"] = 0,
        prefetch_batches: int = 2,
        pin_memory: bool | None = None,
        collate_fn: CollateFn | None = None,
        eval_transform: Callable[[Any], Any] | Literal["same"] | None = "same",
        eval_collate_fn: CollateFn | Literal["same"] | None = "same",
        on_mismatch: Literal["raise", "restart"] = "raise",
    ) -> "Self":
        """Create a DataModule from existing datasets, including mixed, weighted or bucketed ones.

        The options are those of the constructor. For validation, test and prediction,
        `eval_transform` replaces the dataset's own `transform`.
        """
        options = {name: value for name, value in locals().items() if name not in _NOT_OPTIONS}
        for dataset in (train, *(other for other in (val, test) if other is not None)):
            if isinstance(dataset, (list, tuple, dict, Loader)):
                raise TypeError(
                    "from_datasets takes one dataset each for train, val and test, not a "
                    f"{type(dataset).__name__}. Combine datasets with +, or pass Loaders directly "
                    "to the trainer"
                )
            require_loadable(dataset, "from_datasets")
        module = cls([], None, **options)
        module._given = train, val, test
        if val is not None:
            vars(module).pop("val_dataloader", None)
        return module

    @cached_property
    def train_dataset(self) -> Loadable:
        given = self._given[0]
        return view_with_fields(self._samples(0), self._fields) if given is None else given

    @cached_property
    def val_dataset(self) -> Loadable:
        return self._for_evaluation(1)

    @cached_property
    def test_dataset(self) -> Loadable:
        return self._for_evaluation(2)

    def train_dataloader(self) -> Loader:
        options = {**self._loader_options, **self._train_options}
        loader = _TrainingLoader(self.train_dataset, self.batch_size, **options)
        loader.checkpointed, loader.may_restart = self._checkpointed, self._may_restart
        overfits = bool(getattr(self.trainer, "overfit_batches", 0))
        position = position_of(loader)
        position.order = position.order.with_options(repeats_first_epoch=overfits)
        del loader.sampler  # The sampler's class depends on repeats_first_epoch.
        return self._for_trainer(loader)

    def val_dataloader(self) -> Loader:
        return self._eval_loader(self.val_dataset)

    def test_dataloader(self) -> Loader:
        return self._eval_loader(self.test_dataset)

    def predict_dataloader(self) -> Loader:
        return self._eval_loader(self._for_evaluation(max(filter(self._has, range(3)))))

    def state_dict(self) -> dict[str, Any]:
        loader: Any = getattr(self.trainer, "train_dataloader", None)
        is_ours = isinstance(loader, _TrainingLoader)
        return {"train": loader.state_dict()} if is_ours else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing a checkpoint loads it too, and must not move the start of a later fit.
        if self.trainer is not None and self.trainer.state.fn == "fit":
            self._checkpointed.update(state_dict)

    def _is_split_off(self, number: int) -> bool:
        return self._split is not None and number < len(self._split) and self._split[number] > 0

    def _has(self, number: int) -> bool:
        own = self._shards[number], self._given[number]
        return self._is_split_off(number) or any(source is not None for source in own)

    def _samples(self, number: int) -> ShardDataset:
        """Return the training (0), validation (1) or test (2) dataset, with only a key field."""
        if self._is_split_off(number):
            return self._parts[number]
        if (shards := self._shards[number]) is None:
            name = ("", "val", "test")[number]
            ways = (
                f"{name}_shards=, or a fraction in split=" if self._given[0] is None else f"{name}="
            )
            raise ValueError(f"there is no {name} set; give {ways}")
        return ShardDataset(shards, (KEY,), **self._dataset_options)

    @cached_property
    def _parts(self) -> list[ShardDataset]:
        assert self._split is not None
        whole = ShardDataset(self._shards[0], (KEY,), **self._dataset_options)
        return whole.split(self._split, by="shard", seed=None)

    def _for_evaluation(self, number: int) -> Loadable:
        if (dataset := self._given[number]) is None:
            dataset = view_with_fields(self._samples(number), self._eval_fields or self._fields)
            works = (reader.work for reader in table_of(dataset).readers())
            is_random = any(work.gives_pixels and work.is_random for work in works)
            if self._eval_fields is None and is_random:
                raise ValueError(
                    "evaluation would use the training fields, whose image transform is random. "
                    "Give eval_fields= with a transform for evaluation, or pass the same fields "
                    "there to evaluate with augmentation"
                )
        if self._eval_transform != "same":
            dataset = with_table(dataset, table_of(dataset).transformed(self._eval_transform))
        return dataset

    def _eval_loader(self, dataset: Loadable) -> Loader:
        options = dict(self._loader_options)
        if self._eval_collate_fn != "same":
            options["collate_fn"] = self._eval_collate_fn
        loader = Loader(dataset, self.eval_batch_size or self.batch_size, **options)
        return self._for_trainer(loader)

    def _for_trainer(self, loader: Loader) -> Loader:
        """Give a loader the trainer's GPU, and its data-parallel ranks, which may not be global."""
        if self.trainer is not None:
            ranks = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
            position = position_of(loader)
            position.order = position.order.with_framework_ranks(
                ranks["rank"], ranks["num_replicas"]
            )
            device = self.trainer.strategy.root_device
            if device.type == "cuda" and not self._has_transfer_hook():
                set_device(loader, device)
        return loader

    def _has_transfer_hook(self) -> bool:
        """Return True if the user has a hook that expects to get each batch on the CPU."""
        assert self.trainer is not None
        return any(
            not getattr(getattr(owner, hook), "__qualname__", "").startswith("DataHooks.")
            for owner in (self, self.trainer.lightning_module)
            if owner is not None
            for hook in ("on_before_batch_transfer", "transfer_batch_to_device")
        )


def _same_or_callable(name: str, value: Any) -> Any:
    return value if value == "same" else checks.optional_callable(name, value)
