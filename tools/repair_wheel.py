"""Makes a wheel self-contained: repair_wheel.py WHEEL FOLDER.

auditwheel, or delocate on macOS, copies the codec libraries in. This adds the licence of each, as
the system's package has it, and fails rather than ship a library without one.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

_LICENCE = re.compile(r"(?i)copyright|copying.*|licen[cs]e.*|patents|readme\.ijg")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def files_of_package(library: str) -> list[Path]:
    """Of the package that a bundled library came from."""
    if sys.platform == "darwin":
        cellar = Path(output_of("brew", "--cellar").strip())
        keg = next(cellar.glob(f"*/*/lib/{library}")).parents[1]
        return [*keg.iterdir(), *keg.glob("share/doc/*/*")]
    name = re.sub(r"-[0-9a-f]{8}(?=\.)", "", library)  # auditwheel adds a hash.
    if shutil.which("dpkg"):
        package = output_of("dpkg", "--search", f"*/{name}").partition(": ")[0]
        return list(map(Path, output_of("dpkg", "--listfiles", package).splitlines()))
    return list(map(Path, output_of("rpm", "-qlf", f"/usr/lib64/{name}").splitlines()))


def add_licences(root: Path) -> None:
    bundled = [*root.glob("pyshard.libs/*"), *root.glob("pyshard/.dylibs/*")]
    sources = {re.split(r"[-.]", path.name)[0]: files_of_package(path.name) for path in bundled}
    sources["pybind11"] = [Path(file.locate()) for file in metadata.files("pybind11") or []]
    (information,) = root.glob("*.dist-info")
    for name, files in sources.items():
        licences = [path for path in files if _LICENCE.fullmatch(path.name) and path.is_file()]
        if not licences:
            sys.exit(f"found no licence for {name}")
        folder = information / "licenses" / name
        folder.mkdir(parents=True)
        for path in licences:
            shutil.copyfile(path, folder / path.name)


def main() -> None:
    wheel, destination = map(Path, sys.argv[1:])
    destination.mkdir(parents=True, exist_ok=True)
    repair = ["delocate-wheel"] if sys.platform == "darwin" else ["auditwheel", "repair"]
    with tempfile.TemporaryDirectory() as work:
        output_of(*repair, "--wheel-dir", work, wheel)
        (repaired,) = Path(work).glob("*.whl")
        output_of(sys.executable, "-m", "wheel", "unpack", "--dest", f"{work}/open", repaired)
        (root,) = Path(work, "open").iterdir()
        add_licences(root)
        output_of(sys.executable, "-m", "wheel", "pack", "--dest-dir", destination, root)


if __name__ == "__main__":
    main()
