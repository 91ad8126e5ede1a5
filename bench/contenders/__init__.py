"""The loaders that are compared.

To add one, write a module here and give it a row in CONTENDERS. The module has a function from a
`Task` to an endless stream of batches, and `versions()`, which raises if the library is not the one
that the row claims. Only a library's own server process, and what it forks, imports its module.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from bench.data.task import REDUCING_GAP


@dataclass(frozen=True)
class Library:
    name: str
    module: str
    needs: tuple[str, ...]  # importable if the library is installed
    versions: str = "versions"
    environment: tuple[tuple[str, str], ...] = ()
    preload: str | None = None  # what the server imports, where `module` would not survive a fork

    def function(self, name: str) -> str:
        return f"{self.module}:{name}"


@dataclass(frozen=True)
class Contender:
    label: str  # {n} is the number of threads or workers
    library: Library
    function: str
    dtypes: tuple[str, ...] = ("float32", "uint8")
    # A function that fills `Task.prepared`, once for each workload and outside every measurement.
    prepare: str | None = None
    # Where it runs unless --contenders names it. None is everywhere.
    usual_workloads: tuple[str, ...] | None = None
    usual_columns: tuple[str, ...] | None = None
    shortcuts: str | None = None  # what it does that changes pixels
    centre_crops: bool = True
    needs_jpeg: bool = False
    earlier: str | None = None  # the contender that does the same in the build of --earlier

    @property
    def is_peer(self) -> bool:
        return self.library.module != PYSHARD.module

    @property
    def product(self) -> str:
        """What a peer is one set-up of."""
        return self.library.module.rpartition(".with_")[2]

    def is_usual(self, workload: str, column: str) -> bool:
        return workload in (self.usual_workloads or [workload]) and column in (
            self.usual_columns or [column]
        )


PYSHARD = Library("pyshard", "bench.contenders.with_pyshard", ("pyshard",))
PYSHARD_LIBJPEG = replace(
    PYSHARD, name="pyshard, libjpeg only", environment=(("PYSHARD_FAST_JPEG", "0"),)
)
EARLIER = replace(PYSHARD, name="pyshard, earlier build", needs=())
WEBDATASET = Library("webdataset", "bench.contenders.with_webdataset", ("webdataset",))
PILLOW_SIMD = replace(WEBDATASET, name="pillow-simd", versions="simd_versions")
DALI = Library("dali", "bench.contenders.with_dali", ("nvidia.dali",))
FFCV = Library(
    "ffcv",
    "bench.contenders.with_ffcv",
    ("ffcv", "numba", "cv2"),
    # Or OpenCV would resize on a pool of its own, beyond the threads that were given.
    environment=(("OPENCV_FOR_THREADS_NUM", "1"),),
    # Importing ffcv starts numba's OpenMP layer, which then ends any forked child that uses it.
    preload="bench.contenders.ffcv_imports",
)
TURBOLOADER = Library("turboloader", "bench.contenders.with_turboloader", ("turboloader",))
DATAGO = Library("datago", "bench.contenders.with_datago", ("datago",))

_NOT_LARGE = ("imagenet", "laion", "custom")
_BASELINE = (*_NOT_LARGE, "large", "megapixels")
_REDUCED = "decodes a JPEG at 1/2, 1/4 or 1/8 size where the crop is large enough"


def _under_data_loader(label: str, function: str) -> Contender:
    return Contender(
        label, PYSHARD, function, usual_workloads=_NOT_LARGE, usual_columns=("train-float32",)
    )


def _normalised_last(label: str, library: Library) -> Contender:
    return Contender(
        f"{label}, normalised last",
        library,
        "stream_normalised_last",
        dtypes=("float32",),
        usual_workloads=(*_NOT_LARGE, "progressive", "png", "webp"),
    )


CONTENDERS = {
    "loader": Contender("pyshard Loader", PYSHARD, "loader", earlier="earlier"),
    "earlier": Contender("pyshard Loader, earlier build", EARLIER, "loader"),
    "seek": Contender(
        "pyshard Loader, seek tables",
        PYSHARD,
        "loader",
        prepare="seek_tables",
        usual_workloads=_BASELINE,
        earlier="earlier-seek",
    ),
    "earlier-seek": Contender(
        "pyshard Loader, earlier build, seek tables", EARLIER, "loader", prepare="seek_tables"
    ),
    "libjpeg": Contender(
        "pyshard Loader, libjpeg only", PYSHARD_LIBJPEG, "loader", needs_jpeg=True
    ),
    "gap": Contender(
        f"pyshard Loader, reducing_gap={REDUCING_GAP}",
        PYSHARD,
        "reducing_loader",
        usual_workloads=("large",),
        shortcuts=_REDUCED,
    ),
    "gap-seek": Contender(
        f"pyshard Loader, reducing_gap={REDUCING_GAP}, seek tables",
        PYSHARD,
        "reducing_loader",
        prepare="seek_tables",
        usual_workloads=("large",),
        shortcuts=_REDUCED,
    ),
    "iterable": _under_data_loader("pyshard iterable, 0 workers", "iterable"),
    "iterable-workers": _under_data_loader("pyshard iterable, {n} workers", "iterable_workers"),
    "map": _under_data_loader("pyshard map-style, 0 workers", "map_style"),
    "map-workers": _under_data_loader("pyshard map-style, {n} workers", "map_style_workers"),
    "webdataset": Contender("webdataset", WEBDATASET, "stream"),
    "webdataset-last": _normalised_last("webdataset", WEBDATASET),
    "pillow-simd": Contender("webdataset + pillow-simd", PILLOW_SIMD, "stream"),
    "pillow-simd-last": _normalised_last("webdataset + pillow-simd", PILLOW_SIMD),
    "dali": Contender("DALI on the CPU", DALI, "stream"),
    "ffcv": Contender(
        "FFCV",
        FFCV,
        "stream",
        prepare="write_beton",
        needs_jpeg=True,
        shortcuts="uses libjpeg's fast, less exact inverse DCT and OpenCV's area resize. It reads "
        "a copy of the JPEGs in its own format, and its batches are channels-last",
    ),
    "turboloader": Contender(
        "turboloader",
        TURBOLOADER,
        "stream",
        dtypes=("float32",),
        prepare="join_shards",
        shortcuts="decodes large JPEGs at a reduced size, and for eval squeezes the whole image "
        "into the square, as its fast path has no centre crop. It reads a copy of the JPEGs in one "
        "tar, with the labels already in memory",
        centre_crops=False,
    ),
    "datago": Contender(
        "datago",
        DATAGO,
        "stream",
        dtypes=("float32",),
        usual_columns=("eval-float32",),
        shortcuts="has decoders and a Lanczos resize of its own, which scales the short side "
        "straight to the crop's. It reads the shards from a server on loopback",
        centre_crops=False,
    ),
}
