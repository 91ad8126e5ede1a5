"""Replaces `decode`, and the image transforms in the `map_dict` and `map_tuple` stages after it.

Note [Late decoding]

`decode` yields lazy images, which hold their encoded bytes. webdataset's own stages pass those on,
and a user's function that touches their pixels decodes them on the spot. Just before a stage with
a known transform, `_ReadAhead` collects the lazy images of several samples, and decodes and
transforms them in one native job. The stage then only picks up the results. Any image that is
still lazy after that stage is decoded, so that none leaves the pipeline.

If the native code cannot handle an image, webdataset's decoder and the original transform get it.
So a damaged image has the outcome that it has under webdataset. Its error surfaces inside a later
stage, but belongs to the handler of `decode`, and `_guarded` takes it there.
"""

import copy
import functools
import io
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from webdataset import autodecode, filters

from pyshard import _core
from pyshard._base.errors import warn
from pyshard._base.launch import default_threads
from pyshard._base.torch_utils import plain_modes
from pyshard._fields.pillow import info_of
from pyshard.compat._batching import Batching
from pyshard.compat._stages import FILTERS, ONE_BY_ONE, Stage, Step, functions_of, leading
from pyshard.compat.tariterators import Handler, Sample
from pyshard.transforms._compiler import compile_transform
from pyshard.transforms._images import ImageKind
from pyshard.transforms._lazy import EncodedImage, LazyImage, encoded_of, load
from pyshard.transforms._program import step_name
from pyshard.transforms._watch import EditWatcher

_SAMPLES_PER_THREAD = 8
_PICKLE_EXTENSIONS = "pkl", "pickle", "pyd"
# Lazy images may pass through these stages.
_PASS_LAZY_IMAGES = (ONE_BY_ONE | {"shuffle"}) - {"decode", "xdecode"}


class _LateDecodingError(BaseException):
    """Carries a decoding error past the `except Exception` of later stages and user functions."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class _Guards(threading.local):
    depth = 0  # The number of `_guarded` stages that are running on this thread.


_guards = _Guards()


def _guarded(stage: Callable[[Any], Any], handler: Handler, source: Iterable[Any]) -> Iterator[Any]:
    """Run a stage that has no state, and start it again after each late decoding error."""
    source = iter(source)
    items = stage(source)
    while True:
        _guards.depth += 1
        try:
            item, error = next(items), None
        except StopIteration:
            return
        except _LateDecodingError as late:
            error = late.error
        finally:
            _guards.depth -= 1
        if error is None:
            yield item
        elif handler(error):
            items = stage(source)
        else:
            return


def _decode_without_pickle(key: str, data: bytes) -> Any:
    """Decode a member by its extension as webdataset does, but never run pickle's code."""
    extension = key.rpartition(".")[2]
    if extension == "pth":
        return torch.load(io.BytesIO(data), weights_only=True, map_location="cpu")
    if extension in _PICKLE_EXTENSIONS and _is_default_decoder(autodecode.decoders.get(extension)):
        return _keep_pickled(extension, data)
    return autodecode.basichandlers(key, data)


def _is_default_decoder(decoder: Any) -> bool:
    return getattr(decoder, "__module__", None) == "webdataset.autodecode"


def _keep_pickled(extension: str, data: bytes | io.BytesIO) -> bytes:
    warn(
        f".{extension} members stay bytes, because pyshard never unpickles data. If you trust the "
        f'shards, write decode(wds.handle_extension("{extension}", pickle.loads))'
    )
    return data if isinstance(data, bytes) else data.read()


def xdecode_step(stage: Stage) -> Step:
    """Return webdataset's `xdecode` without its default decoder for pickles."""
    defaults = [
        (pattern, functools.partial(_keep_pickled, "pyd") if f is filters.decode_pickle else f)
        for pattern, f in stage.kw.get("defaults", filters.default_decoders)
    ]
    return stage.in_python()._replace(run=stage.with_arguments(*stage.args, defaults=defaults))


class _Decode:
    """A `decode` stage that never unpickles, and that can leave images lazy."""

    def __init__(self, stage: Stage) -> None:
        self._handler, self._is_map = stage.handler, "f" in stage.kw
        if self._is_map:
            self._decoder = copy.copy(stage.kw["f"])
        else:
            handlers = [autodecode.imagehandler(x) if isinstance(x, str) else x for x in stage.args]
            options = {name: value for name, value in stage.kw.items() if name != "handler"}
            self._decoder = autodecode.Decoder(handlers, **options)
        self._decoder.handlers = [
            _decode_without_pickle if handler is autodecode.basichandlers else handler
            for handler in self._decoder.handlers
        ]
        handlers = self._decoder.handlers if type(self._decoder) is autodecode.Decoder else []
        self._image_handler: Any = next(
            (h for h in handlers if type(h) is autodecode.ImageHandler), None
        )
        self._sample: Sample = {}  # The sample that is being decoded.
        # The container ("pil", "numpy" or "torch"), the type of the values, and the PIL mode.
        self.spec: tuple[str, str | None, str] | None = None
        if self._image_handler is not None:
            container, values, mode = autodecode.imagespecs[self._image_handler.imagespec]
            self.spec = container, values, mode.upper()

    def make_lazy(self) -> None:
        position = self._decoder.handlers.index(self._image_handler)
        self._decoder.handlers[position] = self._lazy_image

    def __call__(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for self._sample in samples:
            try:
                decoded = self._decoder(self._sample)
            except Exception as error:
                if self._handler(error):
                    continue
                return
            if self._is_map and isinstance(decoded, dict):
                decoded["__key__"] = self._sample.get("__key__")
            if decoded is not None:
                yield decoded

    def _lazy_image(self, key: str, data: bytes) -> Any:
        if key.rpartition(".")[2].lower() not in self._image_handler.extensions:
            return None
        if type(data) is not bytes or (size := _core.size_in_header(data)) is None:
            return self._image_handler(key, data)
        assert self.spec is not None
        decode = functools.partial(self._decode_late, self._sample, key, data)
        return LazyImage(EncodedImage(data, self.spec[2], (size.width, size.height), decode))

    def _decode_late(self, sample: Sample, key: str, data: bytes) -> Any:
        try:
            return self._image_handler(key, data)
        except Exception as cause:
            error = cause
            if wrapper := getattr(autodecode, "DecodingError", None):
                url, name = sample.get("__url__"), sample.get("__key__")
                error = wrapper(url=url, key=name, k=key[1:], sample=sample)
                error.__cause__ = cause
        raise _LateDecodingError(error) if _guards.depth else error


class _Native:
    """The native steps at the start of a transform, and the Python steps that follow them."""

    def __init__(self, transform: Any, mode: str, container: str = "pil") -> None:
        self.transform, self._mode, self._container = transform, mode, container
        self._compile()

    def _compile(self) -> None:
        self._watcher = EditWatcher(self.transform)
        kind = ImageKind(len(self._mode), is_tensor=self._container != "pil")
        self.program = program = compile_transform(self.transform, kind, self._container == "numpy")
        program.feeds_python = True  # The result keeps its type, which may be a PIL image.
        limit = PIL.Image.MAX_IMAGE_PIXELS  # Above this, Pillow warns or raises.
        options = _core.DecodeOptions(
            kind.channels, False, None, 0.0, int(min(limit or 2**62, 2**62))
        )
        pipeline = program.pipeline(0, options)
        self.operation = _core.image_operation(pipeline)
        shape = pipeline.shapes[0]
        is_plain_tensor = program.is_tensor and not program.tensor_subclass and not program.python
        # The shape of every result, if results can be written straight into a batch.
        self.shape = None
        if is_plain_tensor and shape.size is not None:
            self.shape = shape.channels, shape.size.height, shape.size.width

    @classmethod
    def of(cls, transform: Any, mode: str) -> "_Native | str":
        """Return the native form of a user's function, or the reason why it has none."""
        try:
            native = cls(transform, mode)
        except (TypeError, ValueError) as error:
            return str(error)
        if native.program.views:
            return "it gives several views"
        return native if native.program.native else native.program.reason

    def current(self) -> "_Native | None":
        """Return this object, or a new one if the user has edited the transform."""
        if not self._watcher.sees_change():
            return self
        native = _Native.of(self.transform, self._mode)
        return None if isinstance(native, str) else native

    def value(self, decoded: _core.Decoded, data: bytes) -> Any:
        """Return the result for one image, or None if it must take webdataset's path after all."""
        info = info_of(data) if self.program.gives_pil else None
        if info and "transparency" in info:  # Pillow converts or drops it, depending on the mode.
            return None
        return self.program.images(decoded.views, info)[0]


class _Job(NamedTuple):
    """The native work for the images that some samples have under one key."""

    key: Any
    native: _Native
    rows: list[int]
    images: list[EncodedImage]
    job: _core.MemberJob
    slots: Sequence[torch.Tensor]


class _ReadAhead:
    """Runs native jobs on chunks of samples, and yields each sample once its results are ready.

    Args:
        natives: The transform for each key or position of a sample.
        default: The transform for the lazy images under all other keys.
        batching: The `batched` stage whose memory receives the results, if there is one.
    """

    def __init__(
        self,
        natives: dict[Any, _Native | None],
        default: _Native | None = None,
        batching: Batching | None = None,
    ) -> None:
        self._natives, self._default, self._batching = natives, default, batching
        self._results: dict[Any, tuple[EncodedImage, _Native, Any]] = {}  # For the latest sample.
        self._started = self._yielded = self._batch_start = 0
        if batching is not None:
            batching.on_batch.append(self._note_batch)

    def __call__(self, source: Iterable[Any]) -> Iterator[Any]:
        source, threads = iter(source), default_threads()
        pool = _core.ThreadPool(threads) if threads > 1 else None
        pending: deque[tuple[deque[Any], list[_Job]]] = deque()
        has_ended, error = False, None
        try:
            while True:
                while not has_ended and len(pending) < (1 if pool is None else 2):
                    size, items = self._chunk_size(threads), deque[Any]()
                    try:
                        items.extend(itertools.islice(source, size))
                    except Exception as later:  # The samples before it must be delivered first.
                        error = later
                    has_ended = len(items) < size
                    pending.append((items, self._start(items, pool)))
                if not pending:
                    break
                items, jobs = pending.popleft()
                results = deque(self._finish(jobs, len(items)))
                del jobs
                while items:
                    self._results = results.popleft()
                    self._yielded += 1
                    yield items.popleft()
        finally:
            pending.clear()
            if pool is not None:
                pool.close()
        if error is not None:
            raise error

    def apply(self, key: Any, original: Callable[[Any], Any], image: Any) -> Any:
        """Return the result for an image of the latest sample, or else `original(image)`."""
        encoded, native, value = self._results.pop(key, (None, None, None))
        if native is None or encoded is not encoded_of(image):
            return original(load(image) if encoded_of(image) else image)
        for step in native.program.python:
            value = step(value)
        return value

    def take(self, key: Any) -> Any:
        """Return the native result for an image of the latest sample, or None if it has none."""
        return self._results.pop(key, (None,))[-1]

    def _note_batch(self) -> None:
        self._batch_start = self._yielded

    def _chunk_size(self, threads: int) -> int:
        """Return the size of the next chunk. After dropped samples, it ends where a batch will."""
        if self._batching is None:
            return _SAMPLES_PER_THREAD * threads
        size = self._batching.size
        return size - (self._started - self._batch_start) % size

    @plain_modes()
    def _start(self, items: Sequence[Any], pool: _core.ThreadPool | None) -> list[_Job]:
        self._started += len(items)
        found: dict[Any, tuple[list[int], list[EncodedImage]]] = {}
        for row, item in enumerate(items):
            for key, value in _entries(item):
                if encoded := encoded_of(value):
                    rows, images = found.setdefault(key, ([], []))
                    rows.append(row)
                    images.append(encoded)
        jobs = []
        for key, (rows, images) in found.items():
            if edited := self._natives.get(key):
                self._natives[key] = edited.current()
            if (native := self._natives.get(key, self._default)) is None:
                continue
            seeds = [0] * len(rows)
            if native.program.draws:  # torchvision's steps would use this generator too.
                seeds = torch.randint(2**63 - 1, (len(rows),)).tolist()
            slots, memory = list[torch.Tensor](), None
            if self._batching is not None and native.shape is not None:
                shape, dtype = (len(items), *native.shape), native.program.dtype
                batch, memory = self._batching.memory.empty(key, shape, dtype)
                slots = list(batch.unbind())
            members = tuple(image.data for image in images)
            job = _core.MemberJob(native.operation, members, seeds, rows, memory)
            job.work() if pool is None else pool.submit(job)
            jobs.append(_Job(key, native, rows, images, job, slots))
        return jobs

    @plain_modes()
    def _finish(self, jobs: list[_Job], size: int) -> list[dict[Any, Any]]:
        results: list[dict[Any, Any]] = [{} for _ in range(size)]
        for key, native, rows, images, job, slots in jobs:
            while not job.wait(100):  # Python handles signals in between.
                pass
            for row, image, decoded in zip(rows, images, job.take(), strict=True):
                if isinstance(decoded, _core.Decoded):
                    value = slots[row] if slots else native.value(decoded, image.data)
                    if value is not None:
                        results[row][key] = image, native, value
        return results


def _entries(item: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(item, dict):
        return item.items()
    return enumerate(item) if isinstance(item, (tuple, list)) else ()


def _load_all(items: Iterable[Any]) -> Iterator[Any]:
    """Decode the lazy images that are left in each item, also inside nested containers."""

    def visit(item: Any) -> None:
        for _, value in _entries(item):
            if type(value) is LazyImage:
                load(value)
            elif type(value) in (dict, list, tuple) and id(value) not in seen:
                seen.add(id(value))
                visit(value)

    for item in items:
        seen: set[int] = set()
        visit([item])
        yield item


def _decode_whole(
    read_ahead: _ReadAhead, spec: tuple[str, str | None, str], samples: Iterable[Sample]
) -> Iterator[Sample]:
    """Replace each sample's lazy images by what the image spec asks for."""
    container, values, mode = spec
    for sample in samples:
        for key, image in sample.items():
            if encoded := encoded_of(image):
                if (value := read_ahead.take(key)) is None:
                    value = encoded.decode()
                elif container != "pil":
                    pixels = value.numpy()
                    if mode == "L" or container == "numpy":
                        pixels = pixels[0] if mode == "L" else pixels.transpose(1, 2, 0)
                    if values == "float":
                        pixels = np.divide(pixels, 255, dtype=np.float32)
                    value = torch.from_numpy(pixels) if container == "torch" else pixels
                sample[key] = value
        yield sample


def image_steps(stages: Sequence[Stage], batching: Batching | None) -> list[Step]:
    """Return a step for `stages[0]`, which is a `decode`, and for some of the stages after it.

    There is one step for each stage that is replaced. `batching` is the next `batched` stage.
    """
    decode, handler = _Decode(stages[0]), stages[0].handler
    if decode.spec is None or decode.spec[2] == "RGBA":
        reason = "only grey and RGB image specs have a native decoder"
        return [stages[0].in_python(reason)._replace(run=decode)]
    decode.make_lazy()
    container, _, mode = decode.spec
    following = stages[1 : 1 + leading(stages[1:], _PASS_LAZY_IMAGES)] if container == "pil" else []
    compiled = [
        {key: _Native.of(f, mode) for key, f in functions_of(stage).items() if f is not None}
        for stage in following
    ]
    fused = [n for n, c in enumerate(compiled) if any(isinstance(x, _Native) for x in c.values())]
    if not fused:
        read_ahead = _ReadAhead({}, _Native(None, mode, container))
        whole = functools.partial(_decode_whole, read_ahead, decode.spec)
        run = _chain(decode, read_ahead, functools.partial(_guarded, whole, handler))
        note = "native, at full size, because no known transform follows in map_dict or map_tuple"
        return [Step(run, "decode", note)]

    steps = [Step(decode, "decode", "native, together with the transform")]
    for position, stage in enumerate(following[: fused[-1] + 1]):
        step = stage.in_python()
        if position in fused:
            between = stages[position + 2 :]
            between = between[: leading(between, ONE_BY_ONE - FILTERS) + 1]
            is_batched = bool(between) and batching is not None and between[-1] is batching.stage
            step = _transform_step(
                stage, compiled[position], handler, batching if is_batched else None
            )
        elif stage.kind != "shuffle":
            step = step._replace(run=functools.partial(_guarded, step.run, handler))
        steps.append(step)
    last = _chain(steps[-1].run, functools.partial(_guarded, _load_all, handler))
    return [*steps[:-1], steps[-1]._replace(run=last)]


def _transform_step(
    stage: Stage, compiled: dict[Any, _Native | str], handler: Handler, batching: Batching | None
) -> Step:
    natives = {key: native for key, native in compiled.items() if isinstance(native, _Native)}
    has_slots = any(native.shape for native in natives.values())
    read_ahead = _ReadAhead(dict(natives), None, batching if has_slots else None)
    functions = functions_of(stage)
    functions |= {key: functools.partial(read_ahead.apply, key, functions[key]) for key in natives}
    if stage.kind == "map_tuple":
        run = stage.with_arguments(*functions.values())
    else:
        run = stage.with_arguments(**functions)
    notes = []
    for key, native in natives.items():
        program = native.program
        notes.append(f"{key!r} is native for {', '.join(map(step_name, program.native))}")
        if program.python:
            notes[-1] += (
                f", and in Python from {step_name(program.python[0])} on, because {program.reason}"
            )
    run = _chain(read_ahead, functools.partial(_guarded, run, handler))
    return Step(run, stage.kind, "; ".join(notes))


def _chain(*stages: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda source: functools.reduce(lambda items, stage: stage(items), stages, source)
