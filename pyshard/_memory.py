"""Where a batch's tensors live.

A batch belongs to the user for as long as they hold any part of it, so nothing here is reused
before its last reference has died. A pinned tensor is not reused at all: a copy to the GPU can
outlive every reference, and only torch's allocator knows when it has ended.
"""

import copy
import math
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from pyshard import _core

_SMALLEST_POOLED_BYTES = 1 << 18


class Memory:
    """Plain tensors. In a DataLoader worker they are shared, so sending them copies nothing."""

    def empty(
        self, key: Hashable, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False
    ) -> torch.Tensor:
        """An uninitialised tensor. Those of one `key` are alike from batch to batch."""
        count = math.prod(shape)
        if count == 0:
            return torch.empty(tuple(shape), dtype=dtype, device="cpu")
        flat = self._flat(key, count, dtype)
        if not channels_last:
            return flat.view(tuple(shape))
        size, channels, height, width = shape
        return flat.view(size, height, width, channels).permute(0, 3, 1, 2)

    def _flat(self, key: Hashable, count: int, dtype: torch.dtype) -> torch.Tensor:
        if get_worker_info() is None:
            return torch.empty(count, dtype=dtype, device="cpu")
        # As default_collate does. share_memory_() would first fill private memory, then copy it.
        storage = torch.UntypedStorage._new_shared(count * dtype.itemsize)  # type: ignore[no-untyped-call]
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage)


class PooledMemory(Memory):
    """Keeps up to `most_kept` dead buffers of each key, to save faulting in fresh pages."""

    def __init__(self, most_kept: int) -> None:
        self._most_kept = most_kept
        self._pools: dict[Hashable, _core.BufferPool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._most_kept,)

    def clear(self) -> None:
        self._pools.clear()

    def _flat(self, key: Hashable, count: int, dtype: torch.dtype) -> torch.Tensor:
        size = count * dtype.itemsize
        if size < _SMALLEST_POOLED_BYTES or get_worker_info() is not None:
            return super()._flat(key, count, dtype)
        if key not in self._pools:
            self._pools[key] = _core.BufferPool(self._most_kept)
        return torch.frombuffer(self._pools[key].take(size), dtype=dtype)


class PinnedMemory(Memory):
    """Each tensor is a new one from torch's pinned allocator, for the creating thread's device."""

    def __init__(self) -> None:
        self._device = torch.cuda.current_device()

    def empty(
        self, key: Hashable, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False
    ) -> torch.Tensor:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        with torch.cuda.device(self._device):
            return torch.empty(
                tuple(shape), dtype=dtype, device="cpu", memory_format=layout, pin_memory=True
            )

    def pin(self, value: Any) -> Any:
        """Pin the tensors in a batch that are not pinned yet."""
        if isinstance(value, torch.Tensor):
            if value.device.type != "cpu" or value.is_pinned():
                return value
            with torch.cuda.device(self._device):
                return value.pin_memory()
        if isinstance(value, (str, bytes)):
            return value
        if hasattr(value, "pin_memory"):
            return value.pin_memory()
        if isinstance(value, Mapping):
            pinned = {name: self.pin(item) for name, item in value.items()}
            if not isinstance(value, MutableMapping):
                return pinned
            value = copy.copy(value)
            value.update(pinned)
        elif isinstance(value, (list, tuple)):
            return rebuild(value, [self.pin(item) for item in value])
        return value


def rebuild(like: Sequence[Any], items: list[Any]) -> Any:
    """`items` in the kind of sequence that `like` is."""
    if hasattr(like, "_fields"):
        return type(like)(*items)
    return tuple(items) if isinstance(like, tuple) else items


def bytes_of(images: torch.Tensor, channels_last: bool) -> NDArray[np.uint8]:
    """The memory of a batch of images, a row for each. It keeps the tensor alive."""
    dense = images.permute(0, 2, 3, 1) if channels_last else images
    return dense.view(-1).view(torch.uint8).numpy().reshape(len(images), -1)
