"""Controls torch's thread-local settings while batches are built, and allocates shared tensors."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

_autocasts_on_cpu = (
    functools.partial(torch.is_autocast_enabled, "cpu")
    if torch.__version__ >= "2.4"
    else torch.is_autocast_cpu_enabled
)


@contextlib.contextmanager
def plain_modes() -> Iterator[None]:
    """Turn off inference mode, autocast and the default device, as they are on a new thread.

    Otherwise a batch would depend on which thread or forked worker built each part of it.
    """
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            grad = torch.is_grad_enabled()  # Leaving inference mode enables gradients.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad))
        if _autocasts_on_cpu():
            stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.is_autocast_enabled():
            stack.enter_context(torch.autocast("cuda", enabled=False))
        # A default device is a torch function mode. Such a mode slows down every torch call, so
        # one is added only to override an existing mode.
        if torch.overrides.has_torch_function((None,)):
            stack.enter_context(torch.device("cpu"))
        yield


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """Limit torch to one thread while it processes single images.

    Otherwise torch's idle threads would spin on the CPUs that the decoders need. This uses OpenMP's
    per-thread setting, because ``torch.set_num_threads`` also affects other threads.
    """
    threads, set_threads = torch.get_num_threads(), _openmp_setter()
    set_threads(1)
    try:
        yield
    finally:
        set_threads(threads)


@functools.cache
def _openmp_setter() -> Callable[[int], object]:
    """Return `omp_set_num_threads`, or a function that does nothing if torch has no OpenMP."""
    return getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", lambda count: None)


def new_shared(size: int, dtype: torch.dtype) -> torch.Tensor:
    """Allocate an uninitialized 1-D tensor of `size` bytes that other processes can map."""
    # torch's default_collate also uses this private function. It avoids share_memory_()'s copy.
    if allocate := getattr(torch.UntypedStorage, "_new_shared", None):
        return torch.empty(0, dtype=dtype, device="cpu").set_(allocate(size))
    return torch.empty(size // dtype.itemsize, dtype=dtype, device="cpu").share_memory_()  # type: ignore[no-untyped-call, no-any-return]


def through_bytes(tensor: torch.Tensor, raw: Any) -> torch.Tensor:
    """Return an alias of a batch tensor that goes through `raw`, the numpy array of its bytes.

    In a worker, the tensor has a new mapping of its memory, whose every page would fault.
    """
    flat = torch.from_numpy(raw).view(-1).view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride())
