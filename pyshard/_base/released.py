"""Keeps the pickles of earlier releases loadable when classes move between modules.

A pickle names each class by its module. Releases since ab3ac50 use the public module, which never
changes. Release 5fccafe used the private modules in `OLD_PATHS`, which need not exist any more.
Pickles also name attributes, so the attributes of released classes must keep their names.
"""

import functools
import importlib.util
import sys
import types
from typing import Any, TypeVar

T = TypeVar("T")

# The names that stored pickles look up in each private module. Never change or remove an entry.
OLD_PATHS = {
    "pyshard._blocks": "Blocks",
    "pyshard._collate": "collate",
    "pyshard._errors": "ShardError",
    # Later releases also name UnpackedBytes and Unset by this module, since they are not public.
    "pyshard._fields": "Array Bytes Geometry Json Key Label Text UnpackedBytes Unset Valid",
    "pyshard._image": "Image",
    "pyshard.transforms._augment": "RandAugment RandomErasing TrivialAugmentWide",
    "pyshard.transforms._colour": """ColorJitter GaussianBlur Grayscale RandomGrayscale
        RandomSolarize""",
    "pyshard.transforms._containers": "RandomApply Views",
    "pyshard.transforms._convert": """ConvertImageDtype Normalize PILToTensor RGB ToDtype ToImage
        ToPureTensor ToTensor""",
    "pyshard.transforms._geometry": """CenterCrop Pad RandomCrop RandomHorizontalFlip
        RandomResizedCrop RandomVerticalFlip Resize""",
    "pyshard.transforms._step": "Compose InterpolationMode",
}
# The private classes in stored pickles that have no public path, and the modules they are in now.
_MOVED = {"pyshard._storage.tables.source": "pyshard._tabular.columns"}  # InMemory
_not_yet_allowed: list[tuple[type, str]] = []  # `Blocks` may be imported before torch is.


def public(value: T) -> T:
    """Make pickles name a class or function by its public package, not by its private module.

    This decorator sets `__module__`, so pickles still load after the definition has moved.
    """
    definition: Any = value
    package = definition.__module__ = definition.__module__.partition("._")[0]
    name = definition.__name__
    # `torch.load(weights_only=True)` checks classes by path. Users can allow only a class's current
    # path by passing the class, so the old paths of fields, steps and Blocks are allowed here.
    if isinstance(value, type) and not issubclass(value, Exception):
        modules = (old for old in _old_modules(package) if name in OLD_PATHS[old].split())
        _not_yet_allowed.extend((value, f"{old}.{name}") for old in modules)
    if _not_yet_allowed and (torch := sys.modules.get("torch")) and torch.__version__ >= "2.6":
        torch.serialization.add_safe_globals(_not_yet_allowed)
        _not_yet_allowed.clear()
    return value


def keep_old_paths(package: str) -> None:
    """Let old pickles find a package's classes under private module names that no longer exist.

    Call this at the end of the package's `__init__.py`.
    """
    for old in _old_modules(package):
        if old not in sys.modules:
            if importlib.util.find_spec(old):
                continue  # `pyshard._fields` is imported lazily, and exports its names itself.
            sys.modules[old] = types.ModuleType(old)
            setattr(sys.modules[package], old.rpartition(".")[2], sys.modules[old])
        vars(sys.modules[old])["__getattr__"] = functools.partial(_resolve, package, old)
    for old, new in _MOVED.items():
        module = sys.modules.setdefault(old, types.ModuleType(old))
        vars(module)["__getattr__"] = functools.partial(_resolve_moved, new)


def _old_modules(package: str) -> list[str]:
    return [old for old in OLD_PATHS if old.rpartition(".")[0] == package]


def _resolve(package: str, old: str, name: str) -> Any:
    if name not in OLD_PATHS[old].split():
        raise AttributeError(f"module {old!r} has no attribute {name!r}")
    return getattr(sys.modules[package], name)


def _resolve_moved(module: str, name: str) -> Any:
    if name.startswith("__"):  # Tools that inspect all modules must not cause an import.
        raise AttributeError(name)
    return getattr(importlib.import_module(module), name)
