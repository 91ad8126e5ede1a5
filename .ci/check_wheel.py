"""Checks an installation from a repaired wheel."""

import re
import subprocess
from importlib import metadata
from pathlib import Path

import pyshard
from pyshard import _core


def main() -> None:
    assert set(pyshard.build_info()["codecs"]) == {"jpeg", "png", "webp"}, pyshard.build_info()
    bundled = Path(pyshard.__file__).parents[1] / "pyshard.libs"
    mapped = set(
        re.findall(r"/\S*/lib(?:jpeg|png|webp|simdjson)\S*", Path("/proc/self/maps").read_text())
    )
    assert len(mapped) == 4, mapped
    assert all(Path(path).parent == bundled for path in mapped), mapped

    files = metadata.files("pyshard") or []
    licensed = {file.parent.name for file in files if "licenses" in file.parts}
    libraries = {re.split(r"[-.]", path.name)[0] for path in bundled.iterdir()}
    assert {*libraries, "pybind11", "licenses"} <= licensed, licensed

    command = ["nm", "--dynamic", "--defined-only", "--just-symbols", _core.__file__]
    exported = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert exported == ["PyInit__core"], exported


if __name__ == "__main__":
    main()
