"""A stand-in for CUDA that follows torch's source. It shows which calls are made, and when."""

import contextlib
import threading
import weakref

import torch


class OnGpu(torch.Tensor):
    """A CPU tensor that reports a GPU as its device, as do the results of operations on it."""

    gpu = None

    @property
    def device(self):
        return self.gpu

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        result = super().__torch_function__(function, types, arguments, options or {})
        gpus = {each.gpu for each in arguments if isinstance(each, OnGpu)}
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, OnGpu) and each.gpu is None and gpus:
                (each.gpu,) = gpus
        return result


class FakeCuda:
    """Four GPUs, of which each thread has its own current one. The process has selected `gpu`.

    Attributes:
        contexts: The GPUs on which the process has a context.
        made: Weak references to all pinned tensors.
        log: The copies, events, waits and records, each with its stream.
    """

    def __init__(self, monkeypatch, gpu=0):
        self.contexts, self.made, self.log = set(), [], []
        self._pinned, self._thread, self._patch = set(), threading.local(), monkeypatch.setattr
        self._patch_devices()
        self._patch_pinning()
        self._patch_streams()
        if gpu is not None:
            torch.cuda.set_device(gpu)

    def alive(self):
        return [tensor for reference in self.made if (tensor := reference()) is not None]

    def place(self, kind, what):
        """Return the position in the log of an entry for `what`, and the entry's stream."""
        found = ((n, e[1]) for n, e in enumerate(self.log) if e[0] == kind and e[2] is what)
        return next(found)

    @contextlib.contextmanager
    def _setting(self, name, value):
        before = dict(vars(self._thread))
        setattr(self._thread, name, value)
        try:
            yield
        finally:
            vars(self._thread).clear()
            vars(self._thread).update(before)

    def _patch_devices(self):
        def set_device(gpu):
            self._thread.gpu = getattr(gpu, "index", gpu)
            self.contexts.add(self._thread.gpu)

        def device(gpu):
            # Entering creates a context only if it changes the GPU, and leaving never does.
            if (gpu := getattr(gpu, "index", gpu)) in (None, torch.cuda.current_device()):
                return contextlib.nullcontext()
            self.contexts.add(gpu)
            return self._setting("gpu", gpu)

        self._patch(torch.cuda, "is_available", lambda: True)
        self._patch(torch.cuda, "is_initialized", lambda: True)
        self._patch(torch.cuda, "device_count", lambda: 4)
        self._patch(torch.cuda, "current_device", lambda: getattr(self._thread, "gpu", 0))
        self._patch(torch.cuda, "set_device", set_device)
        self._patch(torch.cuda, "device", device)
        self._patch(torch._C, "_cuda_hasPrimaryContext", self.contexts.__contains__, raising=False)
        # DataLoader's pinning thread uses these, where torch has them.
        accelerator = {
            "is_available": torch.cuda.is_available,
            "current_accelerator": lambda *_, **__: torch.device("cuda"),
            "current_device_index": torch.cuda.current_device,
            "set_device_index": set_device,
        }
        for name, value in accelerator.items() if hasattr(torch, "accelerator") else ():
            self._patch(torch.accelerator, name, value, raising=False)

    def _patch_pinning(self):
        plain_empty = torch.empty

        def pinned(tensor):
            # The allocator uses any context that exists, and otherwise creates one.
            if not self.contexts:
                self.contexts.add(torch.cuda.current_device())
            self.made.append(weakref.ref(tensor))
            self._pinned.add(address := tensor.untyped_storage().data_ptr())
            weakref.finalize(tensor.untyped_storage(), self._pinned.discard, address)
            return tensor

        def empty(*shape, pin_memory=False, **options):
            tensor = plain_empty(*shape, **options)
            return pinned(tensor) if pin_memory else tensor

        def pin_memory(tensor):
            copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
            return pinned(copy).copy_(tensor)

        def is_pinned(tensor):
            return tensor.untyped_storage().data_ptr() in self._pinned

        self._patch(torch, "empty", empty)
        self._patch(torch.Tensor, "pin_memory", pin_memory)
        self._patch(torch.Tensor, "is_pinned", is_pinned)

    def _patch_streams(self):
        log, move = self.log, torch.Tensor.to

        class Stream:
            def __init__(self, device=None):
                self.device = device

            def record_event(self):
                log.append(("event", self, event := object()))
                return event

            def wait_event(self, event):
                log.append(("wait", self, event))

        def to(tensor, device, non_blocking=False):
            if not isinstance(device, torch.device) or device.type != "cuda":
                return move(tensor, device)
            if tensor.device == device:
                return tensor
            self.contexts.add(device.index)
            copy = tensor.clone().as_subclass(OnGpu)
            copy.gpu, copy.is_async = device, non_blocking and tensor.is_pinned()
            log.append(("copy", torch.cuda.current_stream(), copy))
            return copy

        def record_stream(tensor, stream):
            log.append(("record", stream, tensor))

        default = Stream()
        self._patch(torch.cuda, "Stream", Stream)
        self._patch(torch.cuda, "stream", lambda stream: self._setting("stream", stream))
        self._patch(torch.cuda, "current_stream", lambda: getattr(self._thread, "stream", default))
        self._patch(torch.Tensor, "to", to)
        self._patch(torch.Tensor, "record_stream", record_stream)
