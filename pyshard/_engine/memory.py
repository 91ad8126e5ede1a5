"""Allocates the tensors of batches, in ordinary, pooled, shared or pinned memory.

A batch belongs to the user for as long as they hold any part of it, so no buffer is reused until
its last reference is gone. Pinned tensors are not reused here at all: a copy to the GPU can outlive
every reference, and only torch's allocator knows when the copy has finished.

Note [Reusing shared memory]

Faulting in and freeing new shared pages costs as much as decoding the images that go into them, so
DataLoader workers reuse their buffers. A worker must not overwrite a batch that is still in use,
but it cannot see the consumer's references. So the kernel counts them. Each tensor gets its own
open file description of the buffer, and holds an flock on it. torch sends that description to the
consumer, and the lock lasts until its last descriptor and mapping are closed, in any process.
"""

import copy
import ctypes
import dataclasses
import fcntl
import math
import mmap
import os
import weakref
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.multiprocessing
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from pyshard import _core
from pyshard._base.torch_utils import new_shared
from pyshard._fields.field import IN_SLOT, SlotShape, Stack, check_value_count

RawBytes: TypeAlias = NDArray[np.uint8]
# A tensor, and a writable view of the same memory.
_Allocation: TypeAlias = tuple[torch.Tensor, RawBytes]

_MIN_POOLED_BYTES = 1 << 18
_MAX_SHARED_BUFFERS = 16
_MAX_FREE_SHARED_BUFFERS = 3
_LIBC = ctypes.CDLL(None)  # conda's builds of Python have no os.memfd_create.
_MFD_CLOEXEC = 1


class Memory:
    """Allocates ordinary CPU tensors for batches.

    In a DataLoader worker they are in shared memory, so that sending a batch does not copy it.
    """

    def empty(
        self, key: Hashable, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False
    ) -> _Allocation:
        """Return an uninitialised batch tensor, and its bytes as an array with a row per sample.

        Allocations with the same `key` are expected to have similar sizes, and may reuse each
        other's buffers. The caller must keep the tensor alive while it writes to the bytes.
        """
        flat, raw = self._allocate(key, math.prod(shape) * dtype.itemsize, dtype)
        if channels_last:
            size, channels, height, width = shape
            batch = flat.view(size, height, width, channels).permute(0, 3, 1, 2)
        else:
            batch = flat.view(tuple(shape))
        return _mark_as_batch(batch), raw.reshape(shape[0], -1)

    def _allocate(self, key: Hashable, nbytes: int, dtype: torch.dtype) -> _Allocation:
        if get_worker_info() is None:
            return _allocate_private(nbytes, dtype)
        if nbytes >= _MIN_POOLED_BYTES and (reusable := _shared_pool.allocate(nbytes, dtype)):
            return reusable
        return _with_bytes(new_shared(nbytes, dtype))


class PrivateMemory(Memory):
    """Allocates tensors that are never in shared memory, even in a DataLoader worker.

    Use it for single samples, because each shared tensor needs its own file descriptor.
    """

    def _allocate(self, key: Hashable, nbytes: int, dtype: torch.dtype) -> _Allocation:
        return _allocate_private(nbytes, dtype)


class PooledMemory(Memory):
    """Reuses the buffers of batches that have been freed, which avoids page faults.

    Args:
        most_kept: The maximum number of free buffers to keep for each field.
    """

    def __init__(self, most_kept: int) -> None:
        self._max_free = most_kept
        self._pools: dict[Hashable, _core.BufferPool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._max_free,)

    def clear(self) -> None:
        self._pools.clear()

    def _allocate(self, key: Hashable, nbytes: int, dtype: torch.dtype) -> _Allocation:
        if nbytes < _MIN_POOLED_BYTES or get_worker_info() is not None:
            return super()._allocate(key, nbytes, dtype)
        if key not in self._pools:
            self._pools[key] = _core.BufferPool(self._max_free)
        return _with_bytes(torch.frombuffer(self._pools[key].take(nbytes), dtype=dtype))


class PinnedMemory(Memory):
    """Takes each tensor from torch's pinned-memory allocator.

    All allocations go through the GPU that this rank used when this object was created.
    """

    def __init__(self) -> None:
        self._device = gpu_in_use()

    def empty(
        self, key: Hashable, shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False
    ) -> _Allocation:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        with torch.cuda.device(self._device):
            batch = torch.empty(
                tuple(shape), dtype=dtype, device="cpu", memory_format=layout, pin_memory=True
            )
        _, raw = _with_bytes(batch.as_strided((batch.numel(),), (1,)))
        return _mark_as_batch(batch), raw.reshape(shape[0], -1)

    def pin(self, batch: Any) -> Any:
        """Return a batch with all of its CPU tensors pinned. Pinned tensors are not copied."""
        return map_leaves(batch, self._pin_leaf, lambda leaf: hasattr(leaf, "pin_memory"))

    def _pin_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and (leaf.device.type != "cpu" or leaf.is_pinned()):
            return leaf
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and 0 in leaf.stride():
            leaf = leaf.contiguous()  # torch cannot pin an expanded tensor.
        with torch.cuda.device(self._device):
            return leaf.pin_memory()


class FieldBatch:
    """Collects the values that one field, such as the image, has in the samples of a batch.

    Values of one shape are written straight into the batch's tensor, whose rows are called slots.
    `values` then holds the placeholder IN_SLOT for those samples.
    """

    def __init__(self, name: Any, size: int, shape: SlotShape | None, memory: Memory) -> None:
        self.values: list[Any] = [None] * size
        self.name, self._memory = name, memory
        self._late_slots: dict[Hashable, tuple[Sequence[torch.Tensor], RawBytes]] = {}
        self._is_list = shape is not None and shape.is_list
        allocated = (
            [
                memory.empty((name, view), (size, *dimensions), dtype, shape.channels_last)
                for view, (dimensions, dtype) in enumerate(shape.views)
            ]
            if shape
            else []
        )
        self._slots = [tensor for tensor, _ in allocated]
        self.slot_bytes = tuple(memory for _, memory in allocated)

    def put(self, rows: list[int], values: list[Any] | Stack) -> None:
        """Store the field's values for the samples at the ascending batch positions `rows`."""
        if isinstance(values, Stack):
            values = self._unstack(rows, values)
        check_value_count(values, rows)
        if len(rows) == len(self.values):
            self.values = values
            return
        for row, value in zip(rows, values, strict=True):
            self.values[row] = value

    def _unstack(self, rows: list[int], stack: Stack) -> list[Any]:
        """Copy equally shaped values into the batch's tensor, which is allocated if necessary."""
        size = len(self.values)
        if not self._slots and size > 1:
            batch, memory = self._memory.empty((self.name, 0), (size, *stack.shape), stack.dtype)
            self._slots, self.slot_bytes = [batch], (memory,)
        if self._slot_types() == [(stack.shape, stack.dtype)]:
            stack.fill(self.slot_bytes[0], rows)
            return [IN_SLOT] * len(rows)
        batch, memory = PrivateMemory().empty(None, (len(rows), *stack.shape), stack.dtype)
        stack.fill(memory, list(range(len(rows))))
        return list(batch)

    def _slot_types(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        return [(tuple(slots.shape[1:]), slots.dtype) for slots in self._slots]

    def allocate(
        self,
        row: int,
        key: Hashable | None,
        shape: Sequence[int],
        dtype: torch.dtype,
        channels_last: bool,
    ) -> tuple[torch.Tensor, RawBytes]:
        """Return a tensor into which to decode the image at position `row`, and its raw bytes.

        Calls with the same `key` get rows of one batch tensor, whose shape the first such call
        decides. An image of another shape or dtype, or with `key` None, gets a tensor of its own.
        """
        if key is not None:
            key = key, channels_last
            if key not in self._late_slots:
                size = len(self.values), *shape
                batch, memory = self._memory.empty((self.name, key), size, dtype, channels_last)
                self._late_slots[key] = batch.unbind(), memory
            tensors, memory = self._late_slots[key]
            if tensors[row].shape == shape and tensors[row].dtype == dtype:
                return tensors[row], memory[row]
        batch, memory = PrivateMemory().empty(None, (1, *shape), dtype, channels_last)
        return batch[0], memory[0]

    def whole(self) -> Any:
        """Return the field's stacked tensor (or list of them) if all samples were written into it.

        Otherwise return None, and the caller must stack the values itself.
        """
        if not self._slots or not all(value is IN_SLOT for value in self.values):
            return None
        return self._slots if self._is_list else self._slots[0]

    def by_sample(self) -> list[Any]:
        if not self._slots:
            return self.values
        rows = zip(self.values, *map(torch.unbind, self._slots), strict=True)
        return [
            (views if self._is_list else views[0]) if value is IN_SLOT else value
            for value, *views in rows
        ]

    def copy_first_of(self, other: "FieldBatch", row: int) -> None:
        if other.values[0] is not IN_SLOT or other._slot_types() != self._slot_types():
            self.values[row] = other.by_sample()[0]
            return
        self.values[row] = IN_SLOT
        for mine, theirs in zip(self.slot_bytes, other.slot_bytes, strict=True):
            mine[row] = theirs[0]


def current_gpu() -> int | None:
    """Return this thread's current CUDA device, or None if CUDA has not been initialised.

    Unlike ``torch.cuda.current_device()``, this function never initialises CUDA.
    """
    is_initialized = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return torch.cuda.current_device() if is_initialized else None


def gpu_in_use() -> int | None:
    """Return a GPU on which this process has a CUDA context, preferring the current one.

    A rank that never calls ``set_device`` has GPU 0 as its current one, wherever its model is.
    Selecting a GPU creates a context on it, which takes about 500 MB of its memory.
    """
    if (current := current_gpu()) is None:
        return None
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    return next(filter(has_context, [current, *range(torch.cuda.device_count())]), None)


def bytes_in(value: Any) -> int:
    """Return the size of the tensors, arrays and byte strings in a batch, without changing it."""
    if isinstance(value, torch.Tensor):
        return value.nbytes if value.layout == torch.strided else 0
    if isinstance(value, (np.ndarray, bytes)):
        return len(value) if isinstance(value, bytes) else value.nbytes
    if isinstance(value, Mapping):
        return sum(map(bytes_in, value.values()))
    if dataclasses.is_dataclass(value):
        return sum(bytes_in(getattr(value, part.name, None)) for part in dataclasses.fields(value))
    return sum(map(bytes_in, value)) if isinstance(value, (list, tuple)) else 0


def is_batch_buffer(storage: torch.UntypedStorage) -> bool:
    """Return True if pyshard allocated this storage for a batch.

    Any other storage may belong to the user's dataset, and must be copied into a batch.
    """
    return hasattr(storage, "_pyshard_batch")


def _mark_as_batch(batch: torch.Tensor) -> torch.Tensor:
    batch.untyped_storage()._pyshard_batch = True  # type: ignore[attr-defined]
    return batch


def _allocate_private(nbytes: int, dtype: torch.dtype) -> _Allocation:
    return _with_bytes(torch.empty(nbytes // dtype.itemsize, dtype=dtype, device="cpu"))


def _with_bytes(flat: torch.Tensor) -> _Allocation:
    return flat, flat.view(torch.uint8).numpy()


class _SharedBuffer:
    """An in-memory file that backs one batch at a time. See Note [Reusing shared memory]."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._descriptor = _LIBC.memfd_create(b"pyshard-batch", _MFD_CLOEXEC)
        if self._descriptor < 0:
            raise OSError("memfd_create could not create a shared buffer for a batch")
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        os.ftruncate(self._descriptor, nbytes)
        # The worker writes through this permanent mapping, so its pages fault only once.
        self._bytes = np.frombuffer(mmap.mmap(self._descriptor, nbytes), np.uint8)

    def is_free(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return True

    def lend(self, nbytes: int, dtype: torch.dtype) -> _Allocation:
        """Return a tensor in this shared buffer, which stays locked while any process uses it."""
        description = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDWR | os.O_CLOEXEC)
        try:
            fcntl.flock(description, fcntl.LOCK_SH | fcntl.LOCK_NB)
            if self.is_free():
                raise OSError("flock on this system does not distinguish open file descriptions")
            storage = torch.UntypedStorage._new_shared_fd_cpu(description, nbytes)  # type: ignore[attr-defined]
        finally:
            os.close(description)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage), self._bytes[:nbytes]


class _SharedPool:
    """Holds the shared buffers that one DataLoader worker reuses for its batches."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._buffers: list[_SharedBuffer] = []  # The most recently used buffer is last.
        # torch has no public way to create a storage that it sends as a given descriptor.
        self._is_supported = hasattr(_LIBC, "memfd_create") and hasattr(
            torch.UntypedStorage, "_new_shared_fd_cpu"
        )

    def allocate(self, nbytes: int, dtype: torch.dtype) -> _Allocation | None:
        """Return a 1-D tensor in reusable shared memory and its bytes, or None if unsupported."""
        strategy = torch.multiprocessing.get_sharing_strategy()  # type: ignore[no-untyped-call]
        if not self._is_supported or strategy != "file_descriptor":
            return None
        if self._pid != os.getpid():
            self._pid, self._buffers = os.getpid(), []
        try:
            free = [buffer for buffer in self._buffers if buffer.is_free()]
            fitting = [buffer for buffer in free if nbytes <= buffer.nbytes < 2 * nbytes]
            chosen = fitting[-1] if fitting else _SharedBuffer(nbytes)
            allocation = chosen.lend(nbytes, dtype)
        except OSError:
            self._is_supported, self._buffers = False, []
            return None
        surplus = free[:-_MAX_FREE_SHARED_BUFFERS]
        kept = [buffer for buffer in self._buffers if buffer not in (chosen, *surplus)]
        self._buffers = [*kept, chosen][-_MAX_SHARED_BUFFERS:]
        return allocation


_shared_pool = _SharedPool()


def map_leaves(value: Any, function: Callable[[Any], Any], is_leaf: Callable[[Any], bool]) -> Any:
    """Copy nested lists, tuples, mappings and dataclasses, applying `function` to each leaf.

    Pinning and moving a batch both use this. A value that is neither a container nor accepted by
    `is_leaf` is returned unchanged.
    """
    if isinstance(value, str):
        return value
    if is_leaf(value):
        return function(value)
    if isinstance(value, (list, tuple)):
        return sequence_like(value, [map_leaves(item, function, is_leaf) for item in value])
    if isinstance(value, Mapping):
        mapped = {name: map_leaves(item, function, is_leaf) for name, item in value.items()}
        if not isinstance(value, MutableMapping):
            return mapped
        value = copy.copy(value)
        for name, item in mapped.items():  # transformers' ModelOutput does not allow update().
            value[name] = item
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                item = map_leaves(getattr(value, field.name), function, is_leaf)
                object.__setattr__(value, field.name, item)  # The dataclass may be frozen.
    return value


def sequence_like(example: Sequence[Any], items: list[Any]) -> Any:
    """Return `items` as a list, a tuple or a named tuple, whichever `example` is."""
    if hasattr(example, "_fields"):
        return type(example)(*items)
    return tuple(items) if isinstance(example, tuple) else items
