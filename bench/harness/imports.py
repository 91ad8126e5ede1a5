"""Which packages are installed, and which copy of one a process imports."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def is_installed(module: str) -> bool:
    with contextlib.suppress(ModuleNotFoundError):  # its parent package is missing
        return importlib.util.find_spec(module) is not None
    return False


def prefer_installed_packages() -> None:
    """The checkout is first on the path so that `bench` is found, but its pyshard must not be."""
    if Path(sys.path[0]).resolve() == ROOT:
        sys.path.append(sys.path.pop(0))


def prefer_folder(folder: Path) -> None:
    """Its packages go ahead of all others, even of the import hook of an editable install."""
    sys.path.insert(0, str(folder))
    sys.meta_path.insert(0, _FolderFirst(folder))


class _FolderFirst:
    def __init__(self, folder: Path) -> None:
        self._packages = {path.parent.name for path in folder.glob("*/__init__.py")}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        is_held = name.partition(".")[0] in self._packages
        return PathFinder.find_spec(name, path) if is_held else None
