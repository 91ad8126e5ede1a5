"""Builds the tars and images that the tests use, and runs scripts against them."""

import io
import os
import re
import subprocess
import sys
import tarfile
import textwrap
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import torch

ROOT = Path(__file__).resolve().parent.parent


def tar_bytes(members, format=tarfile.USTAR_FORMAT, **options):
    """`members` maps names to bytes, or is a list of such pairs and of TarInfo objects."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format, **options) as tar:
        for member in members.items() if isinstance(members, dict) else members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
                continue
            name, data = member
            data = data.encode() if isinstance(data, str) else data
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def write_tar(path, members, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members, **options))
    return path


def picture(width, height, seed=0):
    """Smooth shapes, hard edges and noise, so that a misplaced or misweighted pixel shows."""
    random = np.random.default_rng(seed)
    coarse = PIL.Image.fromarray(random.integers(0, 256, (5, 5, 3), np.uint8))
    pixels = np.asarray(coarse.resize((width, height), PIL.Image.BICUBIC)).astype(int)
    pixels += random.integers(-20, 21, pixels.shape)
    pixels[height // 3 : height // 2, ::7] = 255
    pixels[::5, width // 2 : 2 * width // 3] = 0
    return PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def encode(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def damaged_inside(image):
    """Return a PNG with a good header and a good end, whose pixels cannot be decoded."""
    data = encode(image, "PNG")
    start = data.index(b"IDAT")
    end = start + 4 + int.from_bytes(data[start - 4 : start], "big")
    chunk = data[start : start + 6] + b"\xff" * (end - start - 6)
    return data[:start] + chunk + zlib.crc32(chunk).to_bytes(4, "big") + data[end + 4 :]


def pillow(data, mode="RGB"):
    return PIL.Image.open(io.BytesIO(data)).convert(mode)


def chw(image):
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def numbered_shards(folder, sizes, image_size=None):
    """Shards whose n-th sample has the key n, the label n, a caption and perhaps an image."""
    paths, first = [], 0
    for number, size in enumerate(sizes):
        members = {}
        for n in range(first, first + size):
            if image_size:
                members[f"{n:06}.jpg"] = encode(picture(*image_size, seed=n))
            members[f"{n:06}.cls"] = str(n)
            members[f"{n:06}.txt"] = f"caption {n}"
        paths.append(write_tar(folder / f"{number:04}.tar", members))
        first += size
    return paths


def same(a, b):
    """Whether two batches, or lists of batches, are equal to the last bit."""
    if isinstance(a, torch.Tensor):
        return isinstance(b, torch.Tensor) and a.dtype == b.dtype and torch.equal(a, b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b


USUAL_COLLECTOR = {"PYTHONPATH": ""}


def run(*arguments, cwd, env=None, timeout=90, check=True):
    """Run Python in `cwd`."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def run_script(source, *arguments, cwd, **options):
    (cwd / "script.py").write_text(textwrap.dedent(source))
    return run("script.py", *arguments, cwd=cwd, **options)


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def documented(page, text):
    """The names that one example of the docs defines: the one that holds `text`."""
    (block,) = (block for block in blocks(ROOT / "docs" / page) if text in block)
    exec(block, names := {"__name__": "example"})
    return names
