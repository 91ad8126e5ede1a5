"""Stand-ins for CUDA. They show which calls are made, and in what order, and nothing more."""

import contextlib
import threading
import weakref

import torch


class Recorder:
    """Stands in for torch's pinned allocator."""

    def __init__(self, monkeypatch):
        self.made, self.devices, self.pinned = [], [], set()
        empty = torch.empty

        def recording_empty(*shape, pin_memory=False, **options):
            tensor = empty(*shape, **options)
            if pin_memory:
                self.made.append(weakref.ref(tensor))
                self.pinned.add(address := tensor.untyped_storage().data_ptr())
                weakref.finalize(tensor, self.pinned.discard, address)
            return tensor

        def pin_memory(tensor):
            return recording_empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)

        def device(number):
            self.devices.append(number)
            return contextlib.nullcontext()

        monkeypatch.setattr(torch, "empty", recording_empty)
        monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda t: t.data_ptr() in self.pinned)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "set_device", lambda number: None)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
        monkeypatch.setattr(torch.cuda, "device", device)

    def alive(self):
        return [tensor for reference in self.made if (tensor := reference()) is not None]


class OnGpu(torch.Tensor):
    """A CPU tensor that reports the GPU to which it was last moved as its device."""

    @property
    def device(self):
        return self.gpu


class Streams(Recorder):
    """Keeps a log of copies, events, waits and records. Each thread has its own current GPU."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.log, self.state = [], threading.local()
        log, state, move = self.log, self.state, torch.Tensor.to

        class Stream:
            def __init__(self, device=None):
                self.device = device

            def record_event(self):
                log.append(("event", self, event := object()))
                return event

            def wait_event(self, event):
                log.append(("wait", self, event))

        @contextlib.contextmanager
        def setting(name, value):
            before = dict(vars(state))
            setattr(state, name, value)
            yield
            vars(state).clear()
            vars(state).update(before)

        def to(tensor, device, non_blocking=False):
            if not isinstance(device, torch.device) or device.type != "cuda":
                return move(tensor, device)
            if tensor.device == device:
                return tensor
            copy = tensor.clone().as_subclass(OnGpu)
            copy.gpu, copy.is_async = device, non_blocking and tensor.is_pinned()
            log.append(("copy", torch.cuda.current_stream(), copy))
            return copy

        def record_stream(tensor, stream):
            log.append(("record", stream, tensor))

        default = Stream()
        replaced = {
            "Stream": Stream,
            "stream": lambda stream: setting("stream", stream),
            "current_stream": lambda: getattr(state, "stream", default),
            "device": lambda gpu: setting("gpu", getattr(gpu, "index", gpu)),
            "set_device": lambda gpu: setattr(state, "gpu", gpu),
            "current_device": lambda: getattr(state, "gpu", 0),
            "device_count": lambda: 4,
        }
        for name, value in replaced.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.Tensor, "to", to)
        monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)

    def place(self, kind, what):
        """Return the position in the log of an entry for `what`, and the entry's stream."""
        found = ((n, e[1]) for n, e in enumerate(self.log) if e[0] == kind and e[2] is what)
        return next(found)
