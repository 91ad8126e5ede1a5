"""What this build of the extension can do."""

from typing import Any

from pyshard import _core
from pyshard._base.released import public


@public
def build_info() -> dict[str, Any]:
    """Report the version, the native codecs with their libraries, and the SIMD kernels in use.

    Formats that are not in ``"codecs"`` are decoded by Pillow. ``"fast_jpeg"`` tells whether
    the common kinds of JPEG take pyshard's own decoder. ``"json"`` is the library that finds
    ``Json(path=...)``, or None if Python does. ``"compiler"`` and ``"libraries"``, the
    versions of torch, numpy and Pillow, are for bug reports.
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
    from importlib import metadata  # It would double the time that importing pyshard takes.

    for name in (f"{package}-SIMD", package):
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None
