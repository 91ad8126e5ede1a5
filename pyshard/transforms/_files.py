"""Opens image files as PIL images that decode on first use, and reads their metadata."""

import functools
import io
import zlib
from collections.abc import Callable

import PIL.Image

from pyshard import _core
from pyshard._base.errors import DataError
from pyshard._base.image_formats import pillow_formats
from pyshard.transforms._images import ImageInfo
from pyshard.transforms._lazy import Record
from pyshard.transforms._source import NO_PIXEL_LIMIT, Decoding, Usage


def open_lazily(
    data: bytes, mode: str, usage: Usage, decode: Callable[[], PIL.Image.Image]
) -> PIL.Image.Image | None:
    """Open an image file as a PIL image that C++ decodes when its pixels are first used.

    The image equals `decode()`, which must decode the file with Pillow and convert it to `mode`. If
    the file turns out to be damaged, `decode` is called, so that Pillow's settings and errors
    apply. Returns None for an unusual file, which the caller must decode itself.
    """
    # Pillow's conversion changes the metadata of a transparent PNG, depending on the mode.
    if data.startswith(b"\x89PNG") and "transparency" in info_of(data):
        return None
    limit = min(PIL.Image.MAX_IMAGE_PIXELS or NO_PIXEL_LIMIT, NO_PIXEL_LIMIT)
    decoding = Decoding(_core.DecodeOptions(len(mode), False, None, 0.0, int(limit)), usage, decode)
    try:
        record = Record.of_file(data, mode, decoding, functools.partial(info_of, data))
    except DataError:
        return None
    return record.image() if record else None


def info_of(data: bytes) -> ImageInfo:
    """Return the metadata that Pillow gives for a JPEG, PNG or WebP, without decoding it."""
    format_name = "JPEG" if data[:1] == b"\xff" else "PNG" if data[:1] == b"\x89" else "WEBP"
    if format_name == "PNG":
        data = _without_pixels(data)
    pillow_formats()  # Loads the plugins.
    try:
        image = PIL.Image.OPEN[format_name][0](io.BytesIO(data), "")
        if format_name == "WEBP" and getattr(image, "is_animated", False):
            image.load()  # This adds the first frame's timestamp and duration.
    except Exception:  # Broken metadata does not spoil good pixels.
        return {}
    for name in ("timestamp", "duration") if format_name == "WEBP" else ():
        image.info.setdefault(name, 0)
    return image.info


def _without_pixels(png: bytes) -> bytes:
    """Return a PNG with all metadata first and an empty IDAT last, where Pillow stops reading."""
    parts, start, is_after_pixels = [png[:8]], 8, False
    while (kind := png[start + 4 : start + 8]) != b"IEND":
        end = start + 8 + int.from_bytes(png[start : start + 4], "big")
        if end > len(png) or not kind.isalpha() or (is_after_pixels and kind == b"fcTL"):
            break  # The file is damaged here, or the next frame begins.
        if kind == b"IDAT":
            is_after_pixels = True
        else:  # Pillow ignores a wrong checksum after the pixels, so it must not see one now.
            parts += png[start:end], zlib.crc32(png[start + 4 : end]).to_bytes(4, "big")
        start = end + 4
    return b"".join([*parts, b"\0\0\0\0IDAT"])
