"""Large images of many ratios, and photographs with masks, for the suite shapes."""

from __future__ import annotations

import hashlib
import io
import math
import tarfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from PIL import Image, ImageFilter

from bench.data.folders import built_once
from bench.data.mosaics import mosaic_jpeg

_SHARDS = 4
_CLASSES = 6


def large(work_dir: Path, jpegs: Sequence[bytes], samples: int, *, square: bool) -> Path:
    """JPEGs of 1 to 4 megapixels. Unless they are square, their ratios are from 1:2 to 2:1."""
    count = min(samples, 41)

    def sample(number: int) -> dict[str, bytes]:
        pixels = 1e6 * (1 + 3 * (number * 0.618034 % 1))
        ratio = 1 if square else 2 ** (2 * (number + 0.5) / count - 1)
        size = round(math.sqrt(pixels * ratio)), round(math.sqrt(pixels / ratio))
        return {"jpg": mosaic_jpeg(jpegs, 2 * number, [size]), "txt": b"a caption"}

    name = "squares" if square else "aspects"
    return _shards(work_dir, name, jpegs, samples, lambda: map(sample, range(count)))


def with_masks(work_dir: Path, jpegs: Sequence[bytes], samples: int) -> Path:
    """Each photograph with a palette PNG of a few large regions."""

    def sample(jpeg: bytes) -> dict[str, bytes]:
        smooth = Image.open(io.BytesIO(jpeg)).convert("RGB").filter(ImageFilter.GaussianBlur(12))
        smooth.quantize(_CLASSES).save(mask := io.BytesIO(), "PNG", bits=8)
        return {"jpg": jpeg, "png": mask.getvalue()}

    return _shards(work_dir, "masks", jpegs, samples, lambda: map(sample, jpegs))


def _shards(
    work_dir: Path,
    name: str,
    jpegs: Sequence[bytes],
    samples: int,
    make: Callable[[], Iterable[Mapping[str, bytes]]],
) -> Path:
    def write(folder: Path) -> None:
        distinct = list(make())
        for shard in range(_SHARDS):
            with tarfile.open(folder / f"{shard:05}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
                for number in range(shard, samples, _SHARDS):
                    for field, data in distinct[number % len(distinct)].items():
                        member = tarfile.TarInfo(f"{number:09}.{field}")
                        member.size = len(data)
                        tar.addfile(member, io.BytesIO(data))

    tag = hashlib.sha256(Path(__file__).read_bytes() + b"".join(jpegs)).hexdigest()[:12]
    return built_once(work_dir / f"{name}-{samples}-{tag}", write)
