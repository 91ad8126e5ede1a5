"""Names of tar members, image shapes, and the codecs that this build supports.

The command line uses this module too, so it must not import torch.
"""

import os
from typing import Any

from pyshard import _core
from pyshard._base.released import public

JPEG_EXTENSIONS = _core.JPEG_EXTENSIONS


def member_extension(file_name: str) -> str:
    """Return the extension that `pyshard pack` gives a file: in lower case, and jpg for JPEGs."""
    extension = os.path.splitext(file_name)[1][1:].lower()
    return "jpg" if extension in JPEG_EXTENSIONS else extension


def first_dot_rule(field: str) -> str:
    """Return a message which explains that a.b.jpg in a tar is the field "b.jpg" of sample "a"."""
    return (
        f"a member's name splits at its first dot, so NAME.{field} is the field {field!r} of the "
        "sample NAME. If each such file is a sample of its own, extract them and run `pyshard "
        "pack`, which escapes the dots"
    )


def to_bytes(name: str) -> bytes:
    """Encode a sample key or file name as a tar stores it, restoring bytes that were not UTF-8."""
    return name.encode(errors="surrogateescape")


def as_utf8(name: str) -> str:
    """Decode a file name or a command-line argument as UTF-8, whatever the system's locale is."""
    return os.fsencode(name).decode(errors="surrogateescape")


def shapes_within(area: int, step: int, max_ratio: float) -> list[tuple[int, int]]:
    """Return image shapes of at most `area` pixels, from tall to wide, to batch by aspect ratio.

    Both sides are multiples of `step`. Each length of one side is paired with the longest other
    side that fits in the area.
    """
    cells = area // step**2
    pairs = {(side, cells // side) for side in range(1, int((cells * max_ratio) ** 0.5) + 2)}
    pairs = {pair for pair in pairs if 0 < max(pair) <= max_ratio * min(pair)}
    shapes = {(a * step, b * step) for pair in pairs for a, b in (pair, pair[::-1])}
    return sorted(shapes, key=lambda shape: (shape[1] / shape[0], shape))


@public
def build_info() -> dict[str, Any]:
    """Report the version, the native codecs with their libraries, and the SIMD kernels in use.

    ``"fast_jpeg"`` is true if pyshard's own decoder, which needs no library, handles the common
    kinds of JPEG. Other images are decoded by the libraries in ``"codecs"``, or else by Pillow.
    ``"json"`` is the library that evaluates ``Json(path=...)``, or None if Python does.
    ``"compiler"`` and ``"libraries"`` (the versions of torch, numpy and Pillow) are meant for bug
    reports.
    """
    return {
        "version": _core.VERSION,
        "codecs": dict(_core.CODECS),
        "simd": _core.SIMD,
        "fast_jpeg": _core.FAST_JPEG,
        "json": _core.JSON_LIBRARY or None,
        "compiler": _core.COMPILER,
        "libraries": {name: _version(name) for name in ("torch", "numpy", "Pillow")},
    }


def _version(package: str) -> str | None:
    from importlib import metadata  # At the top, it would double pyshard's import time.

    for name in (f"{package}-SIMD", package):
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None
