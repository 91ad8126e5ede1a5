"""A PIL image that is decoded only when its pixels or its metadata are first used."""

from collections.abc import Callable
from typing import Any, NamedTuple

import PIL.Image


class EncodedImage(NamedTuple):
    """An image file, with the mode and the (width, height) that it has once it is decoded."""

    data: bytes
    mode: str
    size: tuple[int, int]
    decode: Callable[[], PIL.Image.Image]


_FROM_HEADER: dict[str, Callable[[EncodedImage], Any]] = {
    "mode": lambda encoded: encoded.mode,
    "size": lambda encoded: encoded.size,
    "width": lambda encoded: encoded.size[0],
    "height": lambda encoded: encoded.size[1],
    "__class__": lambda encoded: PIL.Image.Image,
}


class LazyImage(PIL.Image.Image):
    """Answers questions about its size and mode from the file's header.

    Any other use decodes the file, and turns this object into an ordinary `PIL.Image.Image`. The
    class therefore depends on none of Pillow's private attributes.
    """

    def __init__(self, encoded: EncodedImage) -> None:
        _attributes(self)["encoded"] = encoded

    def __getattribute__(self, name: str) -> Any:
        if name in _FROM_HEADER and (encoded := encoded_of(self)):
            return _FROM_HEADER[name](encoded)
        return getattr(load(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(load(self), name, value)


def encoded_of(value: Any) -> EncodedImage | None:
    """Return the file behind an image that has not been decoded, or None for any other value."""
    return _attributes(value).get("encoded") if type(value) is LazyImage else None


def load(image: PIL.Image.Image) -> PIL.Image.Image:
    """Decode a lazy image in place, and return it."""
    if encoded := encoded_of(image):
        _attributes(image).update(vars(encoded.decode()))
        object.__setattr__(image, "__class__", PIL.Image.Image)
        vars(image).pop("encoded", None)
    return image


def _attributes(image: PIL.Image.Image) -> dict[str, Any]:
    attributes: dict[str, Any] = object.__getattribute__(image, "__dict__")
    return attributes
