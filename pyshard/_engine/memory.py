"""Where a batch's tensors live.

A batch belongs to the user for as long as they hold any part of it, so nothing here is reused
before its last reference has died. A pinned tensor is not reused at all: a copy to the GPU can
outlive every reference, and only torch's allocator knows when it has ended.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from pyshard import _core
from pyshard._base.shared_memory import new_shared
from pyshard._engine.shared import SharedPool
from pyshard._engine.tree import map_leaves

RawBytes: TypeAlias = NDArray[np.uint8]

_SMALLEST_POOLED_BYTES = 1 << 18
_shared = SharedPool()


class Memory:
    """Plain tensors. In a DataLoader worker they are shared, so sending them copies nothing."""

    def empty(
        self, key: Hashable, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False
    ) -> tuple[torch.Tensor, RawBytes]:
        """An uninitialised batch, and its memory, with a row of bytes for each sample.

        Batches of one `key` are alike. Whoever writes to the bytes must hold the tensor.
        """
        flat, memory = self._flat(key, math.prod(shape) * dtype.itemsize, dtype)
        if channels_last:
            size, channels, height, width = shape
            batch = flat.view(size, height, width, channels).permute(0, 3, 1, 2)
        else:
            batch = flat.view(tuple(shape))
        return _marked(batch), memory.reshape(shape[0], -1)

    def _flat(self, key: Hashable, size: int, dtype: torch.dtype) -> tuple[torch.Tensor, RawBytes]:
        if get_worker_info() is None:
            return _private(size, dtype)
        if size >= _SMALLEST_POOLED_BYTES and (lent := _shared.take(size)):
            return torch.empty(0, dtype=dtype, device="cpu").set_(lent[0]), lent[1]
        flat = new_shared(size, dtype)
        return flat, _bytes_of(flat)


class PrivateMemory(Memory):
    """For single samples, which would each take a file descriptor if they were shared."""

    def _flat(self, key: Hashable, size: int, dtype: torch.dtype) -> tuple[torch.Tensor, RawBytes]:
        return _private(size, dtype)


class PooledMemory(Memory):
    """Keeps up to `most_kept` dead buffers of each key, to save faulting in fresh pages."""

    def __init__(self, most_kept: int) -> None:
        self._most_kept = most_kept
        self._pools: dict[Hashable, _core.BufferPool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._most_kept,)

    def clear(self) -> None:
        self._pools.clear()

    def _flat(self, key: Hashable, size: int, dtype: torch.dtype) -> tuple[torch.Tensor, RawBytes]:
        if size < _SMALLEST_POOLED_BYTES or get_worker_info() is not None:
            return super()._flat(key, size, dtype)
        if key not in self._pools:
            self._pools[key] = _core.BufferPool(self._most_kept)
        flat = torch.frombuffer(self._pools[key].take(size), dtype=dtype)
        return flat, _bytes_of(flat)


class PinnedMemory(Memory):
    """Each tensor is a new one from torch's pinned allocator, for the creating thread's device."""

    def __init__(self) -> None:
        self._device = torch.cuda.current_device()

    def empty(
        self, key: Hashable, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False
    ) -> tuple[torch.Tensor, RawBytes]:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        with torch.cuda.device(self._device):
            batch = torch.empty(
                tuple(shape), dtype=dtype, device="cpu", memory_format=layout, pin_memory=True
            )
        flat = batch.as_strided((batch.numel(),), (1,))
        return _marked(batch), _bytes_of(flat).reshape(shape[0], -1)

    def pin(self, value: Any) -> Any:
        """Pin the tensors in a batch that are not pinned yet."""
        return map_leaves(value, self._pinned, lambda leaf: hasattr(leaf, "pin_memory"))

    def _pinned(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and (leaf.device.type != "cpu" or leaf.is_pinned()):
            return leaf
        with torch.cuda.device(self._device):
            return leaf.pin_memory()


def is_batch_buffer(storage: torch.UntypedStorage) -> bool:
    """Whether a Memory made it. Other storage may be something that a user's dataset keeps."""
    return hasattr(storage, "_pyshard_batch")


def _private(size: int, dtype: torch.dtype) -> tuple[torch.Tensor, RawBytes]:
    flat = torch.empty(size // dtype.itemsize, dtype=dtype, device="cpu")
    return flat, _bytes_of(flat)


def _marked(batch: torch.Tensor) -> torch.Tensor:
    batch.untyped_storage()._pyshard_batch = True  # type: ignore[attr-defined]
    return batch


def _bytes_of(flat: torch.Tensor) -> RawBytes:
    return flat.view(torch.uint8).numpy()
