"""An environment for pillow-simd: one folder that goes ahead of the installed Pillow."""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path


def packages_folder(work_dir: Path) -> Path:
    return work_dir.resolve() / f"pillow-simd-{sysconfig.get_config_var('SOABI')}"


def install(work_dir: Path) -> None:
    """Compiles pillow-simd for AVX2, unless that has been done. Takes about a minute."""
    folder = packages_folder(work_dir)
    if folder.exists():
        return
    if "avx2" not in Path("/proc/cpuinfo").read_text().split():
        sys.exit("--install-pillow-simd: this CPU has no AVX2")
    print(f"Building pillow-simd in {folder}", file=sys.stderr)
    work_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work_dir) as staging:
        built = Path(staging, "packages")
        # pip's cache could hold a wheel that was built without AVX2.
        options = ["--quiet", "--no-deps", "--no-cache-dir", "--no-binary", "pillow-simd"]
        command = [sys.executable, "-m", "pip", "install", *options, "--target", str(built)]
        env = dict(os.environ, CC=f"{os.environ.get('CC', 'cc')} -mavx2")
        if subprocess.run([*command, "pillow-simd"], env=env, check=False).returncode:
            sys.exit(
                "pillow-simd did not build. It needs pip, a C compiler, and the development files "
                "of Python, libjpeg and zlib (on Debian: python3-dev libjpeg-dev zlib1g-dev)."
            )
        built.rename(folder)
