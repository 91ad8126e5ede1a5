"""Moves batches to the user's device, and converts their images to floats there."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch

from pyshard._engine.batch import BatchResult, Unconverted
from pyshard._engine.memory import map_leaves
from pyshard._engine.prefetch import Producer
from pyshard.transforms._program import FloatConversion


def resolve_device(device: torch.device) -> torch.device:
    """Check that a CUDA device exists, and replace plain "cuda" by this thread's current GPU."""
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"device is '{device}', but CUDA is not available. Remove the device argument to get "
            "batches on the CPU."
        )
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    if device.index >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device is '{device}', but this process sees only {count} GPUs. Use the local rank as "
            "the device index, not the global rank."
        )
    return device


def device_context(device: torch.device | None) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which `device` is the current GPU, if it is a GPU.

    Without it, pinning memory could create a CUDA context on a different GPU.
    """
    is_gpu = device is not None and device.type == "cuda"
    return torch.cuda.device(device) if is_gpu else contextlib.nullcontext()


class Delivery:
    """Wraps an object that prepares batches, and moves each batch to a device when it is taken."""

    def __init__(self, producer: Producer, device: torch.device) -> None:
        self._producer, self._device = producer, device

    def wait(self) -> None:
        """Do nothing. For batches that go to a device, `take` does all the waiting."""

    def take(self) -> BatchResult:
        return self._finish_on_device(self._producer.take())

    def close(self) -> None:
        self._producer.close()

    def _finish_on_device(self, result: BatchResult) -> BatchResult:
        """Copy a batch to the device, and convert its 8-bit images there.

        On CUDA it runs on the copy stream, one batch ahead, and the consumer's stream waits for
        everything that it enqueues.
        """

        def deliver(leaf: Any) -> Any:
            if isinstance(leaf, Unconverted):
                return _to_floats(self._copy(leaf.pixels), leaf.conversion)
            return self._copy(leaf)

        def is_leaf(value: Any) -> bool:
            return isinstance(value, Unconverted) or _is_movable(value)

        return dataclasses.replace(result, value=map_leaves(result.value, deliver, is_leaf))

    def _copy(self, leaf: Any) -> Any:
        return leaf.to(self._device)


class CudaDelivery(Delivery):
    """Copies the next batch to the GPU on a separate stream, while the consumer uses this one.

    The host tensors are released at once, because torch's pinned-memory allocator does not reuse
    them until the copy has finished.
    """

    def __init__(self, producer: Producer, device: torch.device, batch_count: int) -> None:
        super().__init__(producer, device)
        self._batches_left = batch_count
        self._next_copy: tuple[BatchResult, torch.cuda.Event] | None = None

    def take(self) -> BatchResult:
        with torch.cuda.device(self._device):
            result, copied = self._next_copy or self._start_copy()
            self._batches_left -= 1
            self._next_copy = self._start_copy() if self._batches_left else None
            torch.cuda.current_stream().wait_event(copied)
            result.value = map_leaves(result.value, self._give_to_consumer, _is_movable)
        return result

    def close(self) -> None:
        self._next_copy = None
        super().close()

    def _start_copy(self) -> tuple[BatchResult, torch.cuda.Event]:
        result, stream = self._producer.take(), _copy_stream(self._device)
        with torch.cuda.stream(stream):
            result = self._finish_on_device(result)
        return result, stream.record_event()

    def _copy(self, leaf: Any) -> Any:
        # Other objects hide their tensors from record_stream, so they move later, on the
        # consumer's stream.
        is_on_host = isinstance(leaf, torch.Tensor) and leaf.device.type == "cpu"
        is_dense = is_on_host and leaf.layout == torch.strided
        return leaf.to(self._device, non_blocking=True) if is_dense else leaf

    def _give_to_consumer(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.device == self._device:
            # Otherwise a later copy could reuse this memory while the consumer's kernels read it.
            leaf.record_stream(torch.cuda.current_stream())
        return leaf.to(self._device)


def _to_floats(pixels: torch.Tensor, conversion: FloatConversion) -> torch.Tensor:
    """Do what the C++ code does, which also rounds after the product and after the sum."""
    scale, bias = _factors(conversion, pixels.device)
    return pixels.to(torch.float32).mul_(scale).add_(bias).to(conversion.dtype)


@functools.lru_cache(256)
def _factors(conversion: FloatConversion, device: torch.device) -> tuple[torch.Tensor, ...]:
    both = torch.tensor([conversion.scale, conversion.bias], dtype=torch.float32, device="cpu")
    return both[:, :, None, None].to(device).unbind()


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the CUDA stream on which all loaders copy batches to `device`.

    They share one stream, because torch's allocator keeps a separate memory pool for each stream.
    """
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _is_movable(value: Any) -> bool:
    """Return True if `value` should be moved to a device by calling its `to` method.

    The items of a mapping are moved one by one, even if it has that method, as in transformers.
    """
    return callable(getattr(value, "to", None)) and not isinstance(value, Mapping)
