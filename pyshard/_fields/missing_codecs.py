"""The warning for a format that is slow only because this build lacks its library."""

import mmap
import sys
from typing import NamedTuple

from pyshard import _core
from pyshard._base.errors import warn


class _Library(NamedTuple):
    """Its packages, by installer."""

    apt: str
    dnf: str
    conda: str
    brew: str


_LIBRARIES = {
    "jpeg": _Library("libjpeg-dev", "libjpeg-turbo-devel", "libjpeg-turbo", "jpeg-turbo"),
    "png": _Library(
        "libpng-dev libdeflate-dev",
        "libpng-devel libdeflate-devel",
        "libpng libdeflate",
        "libpng libdeflate",
    ),
    "webp": _Library("libwebp-dev", "libwebp-devel", "libwebp", "webp"),
}
# A flag for each, in memory that forked workers share: they are new in every epoch.
_WARNED = mmap.mmap(-1, len(_LIBRARIES))


def warn_if_missing(pillow_format: str | None) -> None:
    codec = "jpeg" if pillow_format == "MPO" else str(pillow_format).lower()
    if codec in _core.CODECS or codec not in _LIBRARIES:
        return
    if _WARNED[flag := list(_LIBRARIES).index(codec)]:
        return
    _WARNED[flag] = 1
    library = _LIBRARIES[codec]
    install = (
        f"`brew install {library.brew}`"
        if sys.platform == "darwin"
        else f"`sudo apt-get install {library.apt}` (Debian, Ubuntu), `sudo dnf install "
        f"{library.dnf}` (Fedora, RHEL) or `conda install -c conda-forge {library.conda}`"
    )
    warn(
        f"pyshard was built without a library for {codec.upper()}, so these images go through "
        f"Pillow, which is slower. Run {install}, and then, in pyshard's source folder, "
        "`pip install --force-reinstall --no-deps --no-cache-dir .`"
    )
