"""Reads the wheels' configuration with cibuildwheel's own parser, for every platform.

`--print-build-identifiers` is not enough: commands in `environment` are only parsed when they run.
"""

import os
import tempfile
from pathlib import Path

from cibuildwheel.options import CommandLineArguments, Options
from cibuildwheel.platforms import ALL_PLATFORM_MODULES, get_build_identifiers

MACOS_TOOLS = {"sw_vers": "15.3.1", "brew": "/opt/homebrew"}
EXPECTED = {
    "linux": {},
    "macos": {"MACOSX_DEPLOYMENT_TARGET": "15.0", "CMAKE_PREFIX_PATH": "/opt/homebrew"},
}


def check(platform: str, path: str) -> None:
    arguments = CommandLineArguments.defaults()
    arguments.package_dir = Path(__file__).parents[1]
    options = Options(platform, arguments, env={})
    options.check_for_invalid_configuration(
        identifiers := get_build_identifiers(
            ALL_PLATFORM_MODULES[platform],
            options.globals.build_selector,
            options.globals.architectures,
        )
    )
    assert any(name.startswith("cp310-") for name in identifiers), identifiers
    for identifier in identifiers:
        found = options.build_options(identifier).environment.as_dictionary({"PATH": path})
        assert found == {"PATH": path, **EXPECTED[platform]}, (identifier, found)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, output in MACOS_TOOLS.items():
            Path(folder, name).write_text(f"#!/bin/sh\necho {output}\n")
            Path(folder, name).chmod(0o755)
        for platform in EXPECTED:
            check(platform, folder + os.pathsep + os.defpath)


if __name__ == "__main__":
    main()
