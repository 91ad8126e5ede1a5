"""The loaders that are compared.

To add one, write a module here and give it a row in CONTENDERS. The module has a function from a
`Task` to an endless stream of batches, and `versions()`, which raises if the library is not the one
that the row claims. Only a library's own server process imports its module.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Library:
    name: str
    module: str
    needs: str  # importable if the library is installed
    versions: str = "versions"

    def function(self, name: str) -> str:
        return f"{self.module}:{name}"


@dataclass(frozen=True)
class Contender:
    label: str  # {n} is the number of threads or workers
    library: Library
    function: str
    dtypes: tuple[str, ...] = ("float32", "uint8")


PYSHARD = Library("pyshard", "contenders.with_pyshard", "pyshard")
WEBDATASET = Library("webdataset", "contenders.with_webdataset", "webdataset")
PILLOW_SIMD = Library("pillow-simd", "contenders.with_webdataset", "webdataset", "simd_versions")
DALI = Library("dali", "contenders.with_dali", "nvidia.dali")

CONTENDERS = {
    "loader": Contender("pyshard Loader", PYSHARD, "loader"),
    "iterable": Contender("pyshard iterable, 0 workers", PYSHARD, "iterable"),
    "iterable-workers": Contender("pyshard iterable, {n} workers", PYSHARD, "iterable_workers"),
    "map": Contender("pyshard map-style, 0 workers", PYSHARD, "map_style"),
    "map-workers": Contender("pyshard map-style, {n} workers", PYSHARD, "map_style_workers"),
    "webdataset": Contender("webdataset", WEBDATASET, "stream"),
    "webdataset-last": Contender(
        "webdataset, normalised last", WEBDATASET, "stream_normalised_last", dtypes=("float32",)
    ),
    "pillow-simd": Contender("webdataset + pillow-simd", PILLOW_SIMD, "stream"),
    "dali": Contender("DALI on the CPU", DALI, "stream"),
}
