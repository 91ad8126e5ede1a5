"""Replaces webdataset's `decode`, so that images are decoded only when their pixels are needed.

`decode` yields lazy images, which are PIL images that hold their encoded bytes. webdataset's own
stages pass those on, and a user's function decodes them by using their pixels. A known transform in
`map_dict` or `map_tuple` is applied in C++ in advance, and the stage only picks up its results.
After the last of these stages that treat samples one by one, every image has been decoded.

The error of a damaged image surfaces inside a later stage, but belongs to the error handler of
`decode`. `_guarded` passes it to that handler. See Note [Late decoding].
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from webdataset import filters

from pyshard.compat._batching import Batching, entries
from pyshard.compat._decoding import Decode
from pyshard.compat._read_ahead import NativeStart, ReadAhead
from pyshard.compat._stages import FILTERS, ONE_BY_ONE, Stage, Step, functions_of, leading
from pyshard.compat.tariterators import Handler, Sample
from pyshard.transforms._advice import calls_native_compose, compose_advice
from pyshard.transforms._compiler import composed_steps
from pyshard.transforms._compose import Compose
from pyshard.transforms._lazy import LazyImage, evaluate, load, record_of
from pyshard.transforms._program import step_name
from pyshard.transforms._source import ImageSource, LateDecodingError, decoding_guard

_PASS_LAZY_IMAGES = (ONE_BY_ONE | {"shuffle"}) - {"decode", "xdecode"}
_MAPS = {"map", "map_dict", "map_tuple"}
# Longer containers are not searched for images. One that a function hides there is decoded at once.
_MAX_SEARCHED_ITEMS = 256
_MAX_SEARCHED_DEPTH = 3

Run = Callable[[Any], Any]  # A stage, which turns an iterator into another.


def image_steps(stages: Sequence[Stage], batching: Batching | None) -> list[Step]:
    """Return replacements for webdataset's `decode`, `stages[0]`, and some stages after it.

    There is one `Step` for each stage that is replaced. `batching` is the next `batched` stage.
    """
    decode, handler = Decode(stages[0]), stages[0].handler
    if decode.spec is None or decode.spec[2] == "RGBA":
        reason = "only grey and RGB image specs have a native decoder"
        return [stages[0].in_python(reason)._replace(run=decode)]
    decode.make_lazy()
    container, values, mode = decode.spec
    following = stages[1 : 1 + leading(stages[1:], _PASS_LAZY_IMAGES)] if container == "pil" else []
    maps = [position for position, stage in enumerate(following, 1) if stage.kind in _MAPS]
    last = max(maps, default=0)

    steps = [Step(decode, "decode", "native, when the pixels are needed")]
    if not maps:
        note = "native, at full size, because no map gets PIL images directly from it"
        steps = [Step(_chain(decode, ReadAhead({})), "decode", note)]
    for position, stage in enumerate(following[:last], 1):
        step = stage.in_python()
        if position in maps:
            between = stages[position + 1 :]
            between = between[: leading(between, ONE_BY_ONE - FILTERS) + 1]
            is_batched = bool(between) and batching is not None and between[-1] is batching.stage
            step = _map_step(
                stage, mode, handler, batching if is_batched else None, position == maps[0]
            )
        elif stage.kind != "shuffle":
            step = step._replace(run=_guarded(step.run, handler))
        steps.append(step)

    # A later function, such as one for whole batches, still gains from native resizes.
    stays_lazy = any(stage.kind in (*_MAPS, "") for stage in stages[last + 1 :])
    end: Run = functools.partial(_decode_all, stays_lazy)
    if container != "pil":
        end = functools.partial(_to_arrays, container, values)
    return [*steps[:-1], steps[-1]._replace(run=_chain(steps[-1].run, _guarded(end, handler)))]


def _map_step(
    stage: Stage, mode: str, handler: Handler, batching: Batching | None, is_first: bool
) -> Step:
    """Return the replacement for a `map`, `map_dict` or `map_tuple` that may get `LazyImage`s."""
    functions = functions_of(stage)
    natives = {key: n for key, f in functions.items() if (n := NativeStart.of(f, mode))}
    has_slots = any(native.shape for native in natives.values())
    may_draw = any(
        composed_steps(f) is not None if n is None else n.program.draws or n.program.python
        for f, n in ((f, natives.get(key)) for key, f in functions.items())
    )
    read_ahead = ReadAhead(natives, batching if has_slots else None, may_draw=may_draw)
    wrapped = {key: f and _image_function(f, read_ahead, key) for key, f in functions.items()}
    if stage.kind == "map":
        functions = {"the function": stage.kw["f"]}
        run = filters.map(functools.partial(_call_and_verify, stage.kw["f"]), stage.handler)
    elif stage.kind == "map_tuple":
        run = stage.with_arguments(*wrapped.values())
    else:
        run = stage.with_arguments(**wrapped)
    run = _guarded(run, handler)
    notes = (_describe(key, f, natives.get(key)) for key, f in functions.items())
    note = "; ".join(filter(None, notes)) or "in Python, on lazy images"
    reads_ahead = natives or may_draw or is_first
    return Step(_chain(read_ahead, run) if reads_ahead else run, stage.kind, note)


def _describe(key: Any, function: Any, native: NativeStart | None) -> str:
    if native is None:
        if calls_native_compose(function):
            return "in Python, with a native Compose"
        advice = compose_advice(function)
        return advice and f"in Python, on lazy images, because {advice}"
    program = native.program
    note = f"item {key!r} is native for {', '.join(map(step_name, program.native))}"
    if program.python:
        note += f", and in Python for {step_name(program.python[0])}, because {program.reason}"
    if len(program.python) > 1:
        note += ". Known steps after it are native again, if it gives an 8-bit image"
    return note


def _image_function(function: Run, read_ahead: ReadAhead, key: Any) -> Run:
    """Wrap a user's image transform, so that as many of its steps as possible run in C++."""
    on_images = function if composed_steps(function) is None else Compose(function)

    def call(value: Any) -> Any:
        if type(value) is not LazyImage or read_ahead.is_seeded:
            return _call_and_verify(function, value)
        if (started := read_ahead.take(key, value)) is None:
            return _call_and_verify(on_images, value)
        result, rest = started
        return rest(result) if rest.transforms else result

    return call


def _call_and_verify(function: Run, item: Any) -> Any:
    """Call a user's function on a sample whose images may not have been decoded yet.

    Images that the function does not return are decoded anyway, so that a damaged file raises. That
    check is skipped if the function drops the sample by returning None.
    """
    if not (sources := _sources(item)):
        return function(item)
    try:
        result = function(item)
    except Exception:
        for source in sources:
            source.verify()
        raise
    for image in _lazy_images(result):
        # A thumbnail must not keep a whole decoded image alive, for example in a shuffle buffer.
        if (record := record_of(image)) and record.steps and not record.source.is_encoded:
            evaluate(image)
    passed_on = _sources(result)
    for source in sources:
        if source not in passed_on:
            if result is not None:
                source.verify()
            source.release()
    return result


def _sources(item: Any) -> list[ImageSource]:
    return [record.source for record in map(record_of, _lazy_images(item)) if record]


def _lazy_images(item: Any, depth: int = _MAX_SEARCHED_DEPTH) -> Iterator[LazyImage]:
    if type(item) is LazyImage:
        yield item
    elif depth and isinstance(item, (dict, list, tuple)):
        is_searched = depth == _MAX_SEARCHED_DEPTH or len(item) <= _MAX_SEARCHED_ITEMS
        for _, value in entries(item) if is_searched else ():
            if issubclass(type(value), (LazyImage, dict, list, tuple)):
                yield from _lazy_images(value, depth - 1)


def _decode_all(stays_lazy: bool, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        for image in _lazy_images(item):
            evaluate(image) if stays_lazy else load(image)
        yield item


def _to_arrays(container: str, values: str | None, samples: Iterable[Sample]) -> Iterator[Sample]:
    """Decode each sample's images to the arrays or tensors that e.g. `decode("rgb8")` asks for."""
    for sample in samples:
        for key, image in sample.items():
            if type(image) is LazyImage:
                pixels: Any = evaluate(image)
                if image.mode == "L":
                    pixels = pixels[..., 0]
                elif container == "torch":
                    pixels = np.ascontiguousarray(pixels.transpose(2, 0, 1))
                if values == "float":
                    pixels = np.divide(pixels, 255, dtype=np.float32)
                sample[key] = torch.from_numpy(pixels) if container == "torch" else pixels
        yield sample


def _guarded(stage: Run, handler: Handler) -> Run:
    """Wrap a stateless pipeline stage, so that image decoding errors inside it go to `handler`.

    Decoding is deferred, so a damaged file may raise in any stage after `decode`. If `handler`
    returns True, the stage starts again with the next sample.
    """

    def run(source: Iterable[Any]) -> Iterator[Any]:
        source = iter(source)
        items = stage(source)
        while True:
            try:
                with decoding_guard:
                    item, error = next(items), None
            except StopIteration:
                return
            except LateDecodingError as late:
                error = late.unwrap()
            if error is None:
                yield item
            elif handler(error):
                items = stage(source)
            else:
                return

    return run


def _chain(*stages: Run) -> Run:
    return lambda source: functools.reduce(lambda items, stage: stage(items), stages, source)
