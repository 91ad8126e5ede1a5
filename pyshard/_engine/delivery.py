"""Batches, brought to a device."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch

from pyshard._base.modes import plain_modes
from pyshard._engine.batch import BatchResult, Producer
from pyshard._engine.tree import map_leaves


def current_gpu() -> int | None:
    """This thread's, if CUDA has started. Asking for it otherwise would start it."""
    has_started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return torch.cuda.current_device() if has_started else None


def usable(device: torch.device) -> torch.device:
    """Plain "cuda" is this thread's current device."""
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise RuntimeError(f"device is '{device}', but CUDA is not available; leave device out")
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    if device.index >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device is '{device}', but this process sees {count} GPUs; give the local rank, and "
            "not the rank over all nodes"
        )
    return device


def selected(device: torch.device | None) -> contextlib.AbstractContextManager[Any]:
    """Makes a GPU the current one, so that pinning starts no context on another."""
    is_gpu = device is not None and device.type == "cuda"
    return torch.cuda.device(device) if is_gpu else contextlib.nullcontext()


def delivered(producer: Producer, steps: range, device: torch.device) -> Producer:
    return (_StreamedDelivery if device.type == "cuda" else _Delivery)(producer, steps, device)


class _Delivery:
    """Moves each of a producer's batches as it is taken."""

    def __init__(self, producer: Producer, steps: range, device: torch.device) -> None:
        self._producer, self._steps, self._device = producer, steps, device
        self.upcoming: int | None = steps.start

    def take(self) -> BatchResult:
        step, self.upcoming = self.upcoming, None
        assert step is not None
        with plain_modes(), selected(self._device):
            result = self._take(step)
            result.value = map_leaves(result.value, self._handed_over, _is_movable)
        self.upcoming = step + self._steps.step
        return result

    def close(self) -> None:
        self._producer.close()

    def _take(self, step: int) -> BatchResult:
        return self._producer.take()

    def _handed_over(self, leaf: Any) -> Any:
        return leaf.to(self._device)


class _StreamedDelivery(_Delivery):
    """Starts the next batch's copy on a side stream, so that it runs beside the work on this one.

    The host tensors are dropped at once: torch's pinned allocator keeps them until the copy ends.
    """

    def __init__(self, producer: Producer, steps: range, device: torch.device) -> None:
        super().__init__(producer, steps, device)
        self._ahead: tuple[BatchResult, torch.cuda.Event] | None = None

    def close(self) -> None:
        self._ahead = None
        super().close()

    def _take(self, step: int) -> BatchResult:
        result, copied = self._ahead or self._start_copy()
        self._ahead = None if step == self._steps[-1] else self._start_copy()
        torch.cuda.current_stream().wait_event(copied)
        return result

    def _start_copy(self) -> tuple[BatchResult, torch.cuda.Event]:
        result, stream = self._producer.take(), _side_stream(self._device)
        with torch.cuda.stream(stream):
            value = map_leaves(result.value, self._copy, _is_movable)
        return dataclasses.replace(result, value=value), stream.record_event()

    def _copy(self, leaf: Any) -> Any:
        """Other leaves hide their tensors, so they move later, on the consumer's stream."""
        is_on_host = isinstance(leaf, torch.Tensor) and leaf.device.type == "cpu"
        is_plain = is_on_host and leaf.layout == torch.strided
        return leaf.to(self._device, non_blocking=True) if is_plain else leaf

    def _handed_over(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.device == self._device:
            # Or the next copy could get its memory while the consumer's kernels still read it.
            leaf.record_stream(torch.cuda.current_stream())
        return super()._handed_over(leaf)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all passes, since torch's allocator keeps the memory of each stream apart."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _is_movable(value: Any) -> bool:
    """A mapping is walked, even if it has a `to`, as those of transformers do."""
    return callable(getattr(value, "to", None)) and not isinstance(value, Mapping)
