"""A replacement for webdataset that runs the pipeline stages that pyshard recognises in C++.

Use it as ``from pyshard import compat as wds``. The four pipeline classes and the functions in
`tariterators` are pyshard's, and every other name and submodule is webdataset's own.
docs/reference/compat.md says what differs.
"""

import sys
import types
from typing import Any

import webdataset

from pyshard.compat import tariterators
from pyshard.compat._pipelines import DataPipeline, FluidWrapper, WebDataset, WebLoader
from pyshard.compat.tariterators import tarfile_samples, tarfile_to_samples

__all__ = ["DataPipeline", "FluidWrapper", "WebDataset", "WebLoader"]
__all__ += ["tarfile_samples", "tarfile_to_samples", "tariterators"]


def _add_submodules() -> None:
    """Make `pyshard.compat.NAME` import webdataset's submodule, with pyshard's classes in it."""
    own = {name: globals()[name] for name in __all__}
    for full_name, module in list(sys.modules.items()):
        package, _, name = full_name.partition(".")
        if package != "webdataset" or not name or name in own:
            continue
        if name in ("compat", "pipeline"):
            names = {key: own.get(key, value) for key, value in vars(module).items()}
            module = globals()[name] = types.ModuleType(f"{__name__}.{name}")
            vars(module).update((key, value) for key, value in names.items() if key[0] != "_")
        sys.modules[f"{__name__}.{name}"] = module
    __path__.extend(webdataset.__path__)  # For the submodules that webdataset has not imported.


_add_submodules()
__all__ += sorted({name for name in vars(webdataset) if name[0] != "_"} - set(__all__))


def __getattr__(name: str) -> Any:
    return getattr(webdataset, name)


def __dir__() -> list[str]:
    return __all__
