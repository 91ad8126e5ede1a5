"""An earlier build of pyshard: one folder that goes ahead of the current one."""

from __future__ import annotations

import argparse
import importlib
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from bench.harness.isolation import MeasurementError, Server

INSTALL = "pip install --no-deps --target DIR <wheel, path or git URL>"


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--earlier",
        type=_built_folder,
        metavar="DIR",
        help=f"also time the build of pyshard that `{INSTALL}` made",
    )


def verify(server: Server, folder: Path) -> None:
    """Raises unless the server's pyshard, and its extension, are those in `folder`."""
    for file in server.call(f"{__name__}:_imported_files"):
        if not file.is_relative_to(folder / "pyshard"):
            raise MeasurementError(f"--earlier: {file} was imported, not the pyshard in {folder}")


def _built_folder(text: str) -> Path:
    package = Path(text).resolve() / "pyshard"
    has_core = any((package / f"_core{suffix}").is_file() for suffix in EXTENSION_SUFFIXES)
    if not (has_core and (package / "__init__.py").is_file()):
        raise argparse.ArgumentTypeError(
            f"{text} holds no pyshard that is built for this Python. Make one with `{INSTALL}`"
        )
    return package.parent


def _imported_files() -> list[Path]:
    modules = map(importlib.import_module, ("pyshard", "pyshard._core"))
    return [Path(str(module.__file__)) for module in modules]
