"""The names of a tar's members, and the image formats that they stand for."""

import functools
import os

from pyshard import _core

JPEG_EXTENSIONS = _core.JPEG_EXTENSIONS
FORMAT_EXTENSIONS = (
    *("jpg", "jpeg", "png", "webp", "jfif", "jpe", "gif", "bmp", "tif", "tiff"),
    *("avif", "jp2", "ppm", "pgm", "pbm", "pnm"),
)
IMAGE_EXTENSIONS = (*FORMAT_EXTENSIONS, "img", "image")


def has_image_format(file_name: str) -> bool:
    return os.path.splitext(file_name)[1][1:].lower() in FORMAT_EXTENSIONS


def member_extension(file_name: str) -> str:
    """The extension under which `pack` stores this file. All JPEGs get the same one."""
    extension = os.path.splitext(file_name)[1][1:].lower()
    return "jpg" if extension in JPEG_EXTENSIONS else extension


def first_dot_rule(field: str) -> str:
    """For a field that looks like the rest of a file's name."""
    return (
        f"a member's name splits at its first dot, so NAME.{field} is the field {field!r} of the "
        "sample NAME. If each such file is a sample of its own, extract them and run `pyshard "
        "pack`, which escapes the dots"
    )


def to_bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def as_utf8(name: str) -> str:
    """A file's name or an argument, read as a shard's keys are, whatever the locale."""
    return os.fsencode(name).decode(errors="surrogateescape")


@functools.cache
def pillow_formats() -> tuple[str, ...]:
    import PIL.Image

    PIL.Image.init()
    return tuple(name for name in PIL.Image.ID if name != "EPS")  # EPS is a program to be run.
