"""Keeps the thread-local modes of the consumer away from the making of batches."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

import torch

_autocasts_on_cpu = (
    functools.partial(torch.is_autocast_enabled, "cpu")
    if torch.__version__ >= "2.4"
    else torch.is_autocast_cpu_enabled
)


@contextlib.contextmanager
def plain_modes() -> Iterator[None]:
    """No inference mode, no autocast and no default device, as on a new thread.

    Otherwise a batch would depend on which thread, or which forked worker, made which part of it.
    """
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            grad = torch.is_grad_enabled()  # Leaving inference mode turns it on.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad))
        if _autocasts_on_cpu():
            stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch.is_autocast_enabled():
            stack.enter_context(torch.autocast("cuda", enabled=False))
        # A default device is a function mode. Another one would slow every call down.
        if torch.overrides.has_torch_function((None,)):
            stack.enter_context(torch.device("cpu"))
        yield


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """For work on single images, after which torch's idle threads would spin on the decoders' CPUs.

    OpenMP's setting is the calling thread's own, where ``torch.set_num_threads`` reaches others.
    """
    threads, set_threads = torch.get_num_threads(), _openmp_setter()
    set_threads(1)
    try:
        yield
    finally:
        set_threads(threads)


@functools.cache
def _openmp_setter() -> Callable[[int], object]:
    """Some builds of torch have no OpenMP."""
    return getattr(ctypes.PyDLL(torch._C.__file__), "omp_set_num_threads", lambda count: None)
