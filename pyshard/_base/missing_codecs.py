"""Decodes JPEGs with Pillow if pyshard was built without libjpeg, and warns of missing codecs."""

import itertools
import mmap
import sys
from typing import NamedTuple

import PIL.Image

from pyshard import _core
from pyshard._base.errors import DataError, describe, warn

# The packages that provide each native codec, for apt, dnf, conda and brew.
_CODEC_PACKAGES = {
    "jpeg": ("libjpeg-dev", "libjpeg-turbo-devel", "libjpeg-turbo", "jpeg-turbo"),
    "png": (
        "libpng-dev",
        "libpng-devel",
        "libpng",
        "libpng",
    ),
    "webp": ("libwebp-dev", "libwebp-devel", "libwebp", "webp"),
}
# One flag for each codec. Workers are forked again in every epoch, so the memory is shared.
_has_warned = mmap.mmap(-1, len(_CODEC_PACKAGES))

# Most datasets have a few unusual JPEGs, which are not worth a warning.
_MANY_JPEGS = 100
_LARGE_SHARE = 0.05
_jpeg_numbers = itertools.count(1)

# Pillow's mode and raw mode, by the number of components.
_JPEG_MODES = {1: ("L", "L"), 3: ("RGB", "RGB"), 4: ("CMYK", "CMYK;I")}


class Jpeg(NamedTuple):
    image: PIL.Image.Image  # It has no metadata.
    orientation: int  # The EXIF orientation that is still to be applied.


def decode_jpeg(data: bytes, pipeline: _core.Pipeline) -> Jpeg | None:
    """Decode a JPEG with Pillow if it needs libjpeg and pyshard was built without that library.

    Returns None for any other file. See Note [JPEG without libjpeg]. This calls Pillow's decoder
    directly, because `Image.open` refuses some metadata that libjpeg ignores, and obeys settings
    such as LOAD_TRUNCATED_IMAGES.
    """
    if "jpeg" in _core.CODECS or (found := pipeline.jpeg_for_pillow(data)) is None:
        return None
    stream, size, components, orientation = found
    mode, raw_mode = _JPEG_MODES[components]
    try:
        image = PIL.Image.frombytes(mode, (size.width, size.height), stream, "jpeg", raw_mode, "")
    except (OSError, ValueError) as error:
        raise DataError(f"bad JPEG: Pillow cannot decode it ({describe(error)})") from error
    if (count := next(_jpeg_numbers)) >= max(_MANY_JPEGS, _LARGE_SHARE * _core.jpegs_opened()):
        _warn_once("jpeg", f"unusual kinds of JPEG, such as CMYK ({count} so far),")
    return Jpeg(image, orientation)


def note_pillow_image(pillow_format: str | None) -> None:
    """Warn once if Pillow decodes PNG or WebP because pyshard was built without that codec."""
    if (codec := str(pillow_format).lower()) in ("png", "webp") and codec not in _core.CODECS:
        _warn_once(codec, "images in that format")


def _warn_once(codec: str, images: str) -> None:
    if _has_warned[flag := list(_CODEC_PACKAGES).index(codec)]:
        return
    _has_warned[flag] = 1
    apt, dnf, conda, brew = _CODEC_PACKAGES[codec]
    install = (
        f"`brew install {brew}`"
        if sys.platform == "darwin"
        else f"`sudo apt-get install {apt}` (Debian, Ubuntu), `sudo dnf install {dnf}` "
        f"(Fedora, RHEL) or `conda install -c conda-forge {conda}`"
    )
    warn(
        f"pyshard was built without a library for {codec.upper()}, so {images} go through "
        f"Pillow, which is slower. Run {install}, and then, in pyshard's source folder, "
        "`pip install --force-reinstall --no-deps --no-cache-dir .`"
    )
