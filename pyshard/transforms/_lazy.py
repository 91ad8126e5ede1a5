"""A lazy PIL image, which defers its crops and resizes and runs them in C++ on first use."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageFilter

from pyshard import _core
from pyshard.transforms._images import (
    MAX_BLUR_RADIUS,
    PILLOW_FILTERS,
    RESIZE_RULE,
    AnyImage,
    ImageInfo,
    from_pixels,
    pixels_of,
)
from pyshard.transforms._source import Decoding, ImageSource, Pixels, seems_complete

InfoReader = Callable[[], ImageInfo]  # Each call returns a new dict.

_MAX_RECORDED_SIDE = 2**14  # Pillow does larger resizes, which may exceed the native limits.
_RESIZINGS = {
    number: _core.Resizing(_core.Interpolation[name], RESIZE_RULE)
    for name, number in PILLOW_FILTERS.items()
    if name != "nearest-exact"
}
# The step for each of Pillow's transpose methods, which equals that of an EXIF orientation.
_TRANSPOSITIONS = dict(enumerate(map(_core.orient, (2, 4, 8, 3, 6, 5, 7))))
_CONVERSIONS = {"RGB": _core.rgb(), "L": _core.grayscale(1, _core.Arithmetic.pillow)}
_PILLOW_STYLE = _core.Style(_core.Arithmetic.pillow, _core.Interpolation.nearest, None)


class Record(NamedTuple):
    """The state of a lazy PIL image: its file or pixels, and the C++ steps still to be applied."""

    source: ImageSource
    steps: tuple[_core.Step, ...]
    mode: str
    size: tuple[int, int]  # Width and height.
    read_info: InfoReader

    @classmethod
    def of_pixels(cls, pixels: Pixels, read_info: InfoReader) -> "Record":
        height, width, channels = pixels.shape
        mode = "L" if channels == 1 else "RGB"
        return cls(ImageSource.of_pixels(pixels), (), mode, (width, height), read_info)

    @classmethod
    def of_file(
        cls, data: bytes, mode: str, decoding: Decoding, read_info: InfoReader
    ) -> "Record | None":
        """Describe an image file whose decoding is deferred, or return None if C++ cannot read it.

        Raises DataError if the file is found to be damaged.
        """
        if (size := _core.native_size(data, decoding.options)) is None:
            return None
        source = ImageSource(data, size, decoding)
        if not seems_complete(data):
            source.decode_now()
        return cls(source, (), mode, (size.width, size.height), read_info)

    @classmethod
    def of(cls, image: AnyImage) -> "Record":
        """Return an image as a `Record`: its file or pixels, plus any deferred crops and resizes.

        A `LazyImage` already has one. For any other 8-bit image, the pixels are copied.
        """
        if record := record_of(image):
            return record
        info = image.info if isinstance(image, PIL.Image.Image) else {}
        return cls.of_pixels(pixels_of(image), info_reader(info))

    def image(self) -> PIL.Image.Image:
        """Return a PIL image that computes its pixels on first use (a `LazyImage`).

        If the installed Pillow does not allow that, return an ordinary PIL image.
        """
        return LazyImage(self) if _exact_methods() else self.ordinary_image()

    def ordinary_image(self) -> PIL.Image.Image:
        return from_pixels(self.source.pixels(self.steps), self.read_info())


# Each of these takes a record and the arguments of Pillow's method. It returns the result's record,
# or None to leave the call to Pillow, which also reports wrong arguments.


def _then(record: Record, step: _core.Step, **changes: Any) -> Record:
    return record._replace(steps=(*record.steps, step), **changes)


def _copy(record: Record) -> Record:
    return record


def _convert(record: Record, mode: str) -> Record | None:
    if mode == record.mode:
        return record
    if mode not in _CONVERSIONS or "transparency" in record.read_info():
        return None
    return _then(record, _CONVERSIONS[mode], mode=mode)


def _crop(record: Record, box: Any) -> Record | None:
    if not isinstance(box, (tuple, list)):
        return None
    left, top, right, bottom = (int(round(edge)) for edge in box)  # noqa: RUF046
    if not (0 <= left < right <= record.size[0] and 0 <= top < bottom <= record.size[1]):
        return None
    width, height = right - left, bottom - top
    return _then(record, _core.crop(top, left, height, width), size=(width, height))


def _resize(record: Record, size: Any, resample: Any = None, reducing_gap: Any = None) -> Any:
    if not isinstance(size, (tuple, list)) or reducing_gap is not None:
        return None
    width, height = map(operator.index, size)
    if not (0 < width <= _MAX_RECORDED_SIDE and 0 < height <= _MAX_RECORDED_SIDE):
        return None
    how = _RESIZINGS[PILLOW_FILTERS["bicubic"] if resample is None else operator.index(resample)]
    return _then(record, _core.resize(_core.Size(height, width), how), size=(width, height))


def _transpose(record: Record, method: Any) -> Record:
    step = _TRANSPOSITIONS[operator.index(method)]
    size = step.size_after(_core.Size(*record.size[::-1]))
    assert size is not None
    return _then(record, step, size=(size.width, size.height))


def _filter(record: Record, filter: Any) -> Record | None:
    blur = filter() if filter is PIL.ImageFilter.GaussianBlur else filter
    if type(blur) is not PIL.ImageFilter.GaussianBlur or vars(blur).keys() != {"radius"}:
        return None
    # pillow-simd gives other results if the blur reaches from one edge to the other.
    largest = min(MAX_BLUR_RADIUS, min(record.size) / 2 - 1)
    if not (isinstance(blur.radius, (int, float)) and 0 <= blur.radius <= largest):
        return None
    return _then(record, _core.fixed_operation(_core.Operation.blur, blur.radius, _PILLOW_STYLE))


class _Method(NamedTuple):
    record: Callable[..., Record | None]
    trials: list[tuple[Any, ...]]  # Arguments with which it must equal the installed Pillow's.


_TRIAL_SIZE = 24, 2500
_METHODS = {
    "copy": _Method(_copy, [()]),
    "convert": _Method(_convert, [("L",), ("RGB",)]),
    "crop": _Method(_crop, [((0.5, 1.5, 9.4, 20),)]),
    "resize": _Method(_resize, [((17, 90),), ((31, 2490), 2), *(((9, 60), n) for n in range(6))]),
    "transpose": _Method(_transpose, [(method,) for method in _TRANSPOSITIONS]),
    "filter": _Method(_filter, [(PIL.ImageFilter.GaussianBlur,)]),
}
_FROM_HEADER: dict[str, Callable[[Record], Any]] = {
    "mode": lambda record: record.mode,
    "size": lambda record: record.size,
    "width": lambda record: record.size[0],
    "height": lambda record: record.size[1],
    "format": lambda record: None,
    "getbands": lambda record: functools.partial(tuple, record.mode),
    "__class__": lambda record: PIL.Image.Image,
}
_ATTRIBUTES = frozenset(dir(PIL.Image.new("L", (1, 1)).copy()))


class _EqualToImage(type):
    """Makes a class equal to `PIL.Image.Image`, because torchvision looks options up by type."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is PIL.Image.Image

    def __hash__(cls) -> int:
        return hash(PIL.Image.Image)


class LazyImage(PIL.Image.Image, metaclass=_EqualToImage):
    """A PIL image that defers decoding, and calls such as `crop` and `resize`, until needed.

    Its size, mode and `info` are known without any pixels. `_METHODS` lists the deferred methods.
    Any other use turns this object into an ordinary `PIL.Image.Image`. The class therefore depends
    on none of Pillow's private attributes.
    """

    def __init__(self, record: Record) -> None:
        _state(self)["record"] = record

    def __getattribute__(self, name: str) -> Any:
        state = _state(self)
        if (record := state.get("record")) is None:
            return object.__getattribute__(self, name)
        if name in _FROM_HEADER:
            return _FROM_HEADER[name](record)
        if name in _METHODS and name in _exact_methods():
            return functools.partial(_call, self, name)
        if name == "info":
            return state[name] if name in state else state.setdefault(name, record.read_info())
        if name == "__array_interface__":
            pixels = evaluate(self)
            shape = pixels.shape if record.mode == "RGB" else pixels.shape[:2]
            return {"version": 3, "data": pixels.tobytes(), "shape": shape, "typestr": "|u1"}
        if name in _ATTRIBUTES or hasattr(PIL.Image.Image, name):
            return getattr(load(self), name)
        raise AttributeError(f"'Image' object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(load(self), name, value)

    def __delattr__(self, name: str) -> None:
        delattr(load(self), name)


def _call(image: LazyImage, name: str, /, *args: Any, **kw: Any) -> Any:
    try:
        result = (record := record_of(image)) and _METHODS[name].record(record, *args, **kw)
    except (TypeError, ValueError, KeyError, OverflowError):
        result = None
    return LazyImage(result) if result else getattr(load(image), name)(*args, **kw)


def record_of(value: Any) -> Record | None:
    """Return the source and the deferred steps of a `LazyImage`, or None for any other value."""
    if type(value) is not LazyImage:
        return None
    record: Record | None = (state := _state(value)).get("record")
    if record is not None and "info" in state:  # The user may have edited it.
        return record._replace(read_info=info_reader(state["info"]))
    return record


def info_reader(info: ImageInfo) -> InfoReader:
    """Return a function that gives copies of an image's metadata, as it is now."""
    return info.copy().copy


def evaluate(image: LazyImage) -> Pixels:
    """Run a `LazyImage`'s deferred steps, such as crops, and return the resulting pixels.

    The image keeps those pixels as its new source, and still defers later calls.
    """
    if (record := record_of(image)) is None:
        return np.atleast_3d(np.asarray(image))
    pixels = record.source.pixels(record.steps)
    if record.steps:
        _state(image)["record"] = Record.of_pixels(pixels, record.read_info)
        if type(image) is not LazyImage:  # Another thread has loaded it in the meantime.
            _state(image).pop("record", None)
    return pixels


def load(image: PIL.Image.Image) -> PIL.Image.Image:
    """Compute a `LazyImage`'s pixels, make it an ordinary PIL image in place, and return it."""
    if record := record_of(image):
        state = _state(image)
        state.update(vars(record.ordinary_image()) | state)
        object.__setattr__(image, "__class__", PIL.Image.Image)
        state.pop("record", None)
    return image


def _state(image: PIL.Image.Image) -> dict[str, Any]:
    state: dict[str, Any] = object.__getattribute__(image, "__dict__")
    return state


@functools.cache
def _exact_methods() -> frozenset[str]:
    """Return the PIL image methods whose C++ versions give the installed Pillow's exact results.

    pillow-simd rounds differently in some methods. The set is empty if a `LazyImage` cannot be
    turned into an ordinary PIL image, as might happen with a future Pillow.
    """
    pixels = np.random.default_rng(0).integers(256, size=(*_TRIAL_SIZE[::-1], 3), dtype=np.uint8)
    record = Record.of_pixels(pixels, dict)
    ordinary = record.ordinary_image()

    def is_exact(name: str, args: tuple[Any, ...]) -> bool:
        try:
            result, expected = _call(LazyImage(record), name, *args), getattr(ordinary, name)(*args)
            return bool(load(result) == expected and vars(result).keys() == vars(expected).keys())
        except Exception:
            return False

    exact = (name for name, m in _METHODS.items() if all(is_exact(name, a) for a in m.trials))
    return frozenset(exact)
