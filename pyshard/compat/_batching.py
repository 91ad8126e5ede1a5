"""Replaces `batched` and the default collation, so that batches are built in reused memory."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import default_collate, get_worker_info
from webdataset import filters

from pyshard._base.torch_utils import plain_modes, through_bytes
from pyshard._engine.collate import stack
from pyshard._engine.memory import PooledMemory, PrivateMemory, is_batch_buffer
from pyshard.compat._stages import Stage, Step

_MAX_SHARED_TENSORS = 16
_MIN_STACKED_BYTES = 4096
_MIN_COPIED_BYTES = 1 << 16
_KEPT_BUFFERS = 4


class _BatchMemory(PooledMemory):
    """Allocates batch tensors. A DataLoader worker gets shared memory only while few are alive.

    Each shared tensor holds a file descriptor, and a later stage may keep thousands of batches.
    """

    def __init__(self, most_kept: int = _KEPT_BUFFERS) -> None:
        super().__init__(most_kept)
        self._shared: list[StorageWeakRef] = []

    def empty(self, key: Hashable, *arguments: Any, **options: Any) -> Any:
        if get_worker_info() is None:
            return super().empty(key, *arguments, **options)
        self._shared = [storage for storage in self._shared if not storage.expired()]  # type: ignore[no-untyped-call]
        if len(self._shared) >= _MAX_SHARED_TENSORS:
            return PrivateMemory().empty(key, *arguments, **options)
        tensor, memory = super().empty(key, *arguments, **options)
        self._shared.append(StorageWeakRef(tensor.untyped_storage()))  # type: ignore[no-untyped-call]
        return tensor, memory


class Collation:
    """Gives the result of webdataset's or torch's default collation, but stacks tensors itself.

    Images that were written into the rows of one batch are not copied at all.
    """

    def __init__(self, original: Callable[[list[Any]], Any]) -> None:
        self._original, self.memory = original, _BatchMemory()

    def __call__(self, samples: list[Any]) -> Any:
        container = type(first := samples[0])
        if container not in (dict, tuple, list) or any(type(s) is not container for s in samples):
            return self._original(samples)
        stacked = {}
        for key, value in first.items() if container is dict else enumerate(first):
            if type(value) is torch.Tensor and (column := _column(samples, key)):
                with plain_modes():
                    stacked[key] = stack(self.memory, repr(key), column)
        if not stacked:
            return self._original(samples)
        blanks = dict.fromkeys(stacked, "")  # Both functions leave strings as they are.
        return _with(self._original([_with(sample, blanks) for sample in samples]), stacked)


def _column(samples: list[Any], key: Any) -> list[torch.Tensor] | None:
    """Return each sample's tensor under `key`, or None unless all are large and of one shape."""
    try:
        first, *others = column = [sample[key] for sample in samples]
    except LookupError:
        return None
    if first.layout != torch.strided or first.is_nested or first.nbytes < _MIN_STACKED_BYTES:
        return None
    are_alike = all(type(other) is torch.Tensor and other.shape == first.shape for other in others)
    return column if are_alike else None


def _with(container: Any, values: dict[Any, Any]) -> Any:
    if isinstance(container, dict):
        return container | values
    return type(container)(values.get(n, value) for n, value in enumerate(container))


class Batching:
    """Replaces webdataset's `batched` stage, if that uses a default collation function.

    The callbacks in `on_batch` are called for each batch.
    """

    def __init__(self, stage: Stage, collation: Collation) -> None:
        self.stage, self.size, self._collation = stage, stage.batch_size, collation
        self.memory = collation.memory
        self.on_batch: list[Callable[[], None]] = []

    @classmethod
    def of(cls, stage: Stage) -> "Batching | None":
        """Return the replacement for a `batched` stage with default collation, or else None."""
        original = stage.kw.get("collation_fn", filters.default_collation_fn)
        is_default = original is filters.default_collation_fn or original is default_collate
        is_known = stage.kind == "batched" and is_default and stage.batch_size > 0
        return cls(stage, Collation(original)) if is_known else None

    def step(self) -> Step:
        return Step(self, "batched", "native, in reused memory")

    def __call__(self, samples: Iterable[Any]) -> Iterator[Any]:
        samples = iter(samples)
        while batch := self._take_batch(samples):
            if len(batch) < self.size and not self.stage.kw.get("partial", True):
                return
            for callback in self.on_batch:
                callback()
            batch = [self._collation(batch)]
            yield batch.pop()  # Without a reference here, the consumer can free the memory.

    def _take_batch(self, samples: Iterator[Any]) -> list[Any]:
        """Take a batch's samples, and copy their large tensors into batch memory as they arrive.

        The next sample then reuses the freed memory, which is still in the CPU's cache.
        """
        batch: list[Any] = []
        slots: dict[Any, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for sample in itertools.islice(samples, self.size):
            copies = {}
            for key, value in entries(sample) if type(sample) in (dict, tuple, list) else ():
                if not _is_worth_copying(value):
                    continue
                if not batch:
                    slots[key] = self._new_slots(key, value)
                slot, writable = slots[key][len(batch)] if key in slots else (None, value)
                if slot is not None and (slot.shape, slot.dtype) == (value.shape, value.dtype):
                    writable.copy_(value)
                    copies[key] = slot
            batch.append(_with(sample, copies) if copies else sample)
        return batch

    @plain_modes()
    def _new_slots(self, key: Any, first: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        batch, raw = self.memory.empty(repr(key), (self.size, *first.shape), first.dtype)
        return list(zip(batch.unbind(), through_bytes(batch, raw).unbind(), strict=True))


def _is_worth_copying(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout != torch.strided or not value.is_cpu:
        return False
    if value.is_nested or value.is_quantized or value.requires_grad:
        return False
    return value.nbytes >= _MIN_COPIED_BYTES and not is_batch_buffer(value.untyped_storage())


def entries(item: Any) -> Iterable[tuple[Any, Any]]:
    """Return the keys and values of a dict, or the positions and values of a tuple or a list."""
    if isinstance(item, dict):
        return item.items()
    return enumerate(item) if isinstance(item, (tuple, list)) else ()
