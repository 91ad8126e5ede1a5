"""Builds the workloads from images, or describes the user's own shards."""

from __future__ import annotations

import hashlib
import io
import itertools
import json
import math
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from bench.data import mosaics
from bench.data.generated import generated_jpeg
from bench.data.task import Workload

TARGET_FIELDS = {
    "imagenet": "cls",
    "laion": "txt",
    "progressive": "cls",
    "png": "txt",
    "webp": "txt",
    "large": "cls",
    "megapixels": "cls",
}
MOSAICS = ("large", "megapixels")
# The member's extension, and Pillow's options.
ENCODINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "laion": ("jpg", {"format": "JPEG", "quality": 95, "subsampling": "4:2:0"}),
    "progressive": ("jpg", {"format": "JPEG", "quality": 85, "progressive": True}),
    "png": ("png", {"format": "PNG"}),
    "webp": ("webp", {"format": "WEBP", "quality": 95}),
}
IMAGE_FIELDS = ("jpg", "jpeg", "png", "webp")
GENERATED_IMAGES = 64
MIN_SHARDS = 4
# A large image costs as much as 30 of the others. In batches of 64, one measurement of webdataset
# would take half a minute, and FFCV would allocate 12 GB to decode into.
LARGE_BATCH_SIZE = 16
LARGE_COST = 32


def build_workloads(
    names: Sequence[str], *, images: Path | None, samples: int, workers: int, work_dir: Path
) -> list[Workload]:
    """Repeats the images under distinct keys, in equal shards that the workers share evenly."""
    shard_count = workers * math.ceil(MIN_SHARDS / workers)
    jpegs = source_jpegs(images, samples)

    # These files are part of the key, so that a change to the recipe builds the shards again.
    digest = hashlib.sha256(Path(__file__).read_bytes() + Path(mosaics.__file__).read_bytes())
    for jpeg in jpegs:
        digest.update(jpeg)

    workloads = []
    for name in names:
        count = max(samples // LARGE_COST, LARGE_BATCH_SIZE) if name in MOSAICS else samples
        shard_samples = math.ceil(count / shard_count)
        folder = work_dir / f"{name}-{shard_count}x{shard_samples}-{digest.hexdigest()[:12]}"
        if not folder.exists():
            print(f"Building the {name} workload in {folder}", file=sys.stderr)
            work_dir.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=work_dir) as staging:
                built = Path(staging, name)
                _write_shards(built, name, jpegs, shard_count, shard_samples)
                built.rename(folder)
        shards = tuple(str(path) for path in sorted(folder.resolve().glob("*.tar")))
        source = "generated images" if images is None else "given images"
        extension = ENCODINGS.get(name, ("jpg",))[0]
        workload = Workload(name, shards, source, extension, TARGET_FIELDS[name])
        if name not in ("imagenet", "laion"):
            workload = replace(workload, columns=("train-float32",))
        if name in MOSAICS:
            workload = replace(workload, batch_size=LARGE_BATCH_SIZE)
        workloads.append(workload)
    return workloads


def source_jpegs(images: Path | None, samples: int) -> list[bytes]:
    if images is None:
        return [generated_jpeg(seed) for seed in range(min(samples, GENERATED_IMAGES))]
    return _read_jpegs(images, limit=samples)


def given_workload(paths: Sequence[Path]) -> Workload:
    """Takes tar files and folders of them. The first members decide which fields are loaded."""
    shards: list[Path] = []
    for path in paths:
        found = sorted(path.glob("*.tar")) if path.is_dir() else [path]
        if not found or not found[0].is_file():
            sys.exit(f"--shards: {path} is neither a tar file nor a folder with tar files in it")
        shards += found

    try:
        with tarfile.open(shards[0], "r:") as tar:
            present = {field_of(member.name) for _, member in zip(range(16), tar, strict=False)}
    except tarfile.TarError as error:
        sys.exit(f"--shards: {shards[0]} is not an uncompressed tar file: {error}")
    image = next((field for field in IMAGE_FIELDS if field in present), None)
    if image is None:
        sys.exit(f"--shards: {shards[0]} has the fields {sorted(present)}, none of {IMAGE_FIELDS}")
    target = next((field for field in TARGET_FIELDS.values() if field in present), None)
    resolved = tuple(str(shard.resolve()) for shard in shards)
    return Workload("custom", resolved, "given shards", image, target)


def field_of(member_name: str) -> str:
    return member_name.rpartition("/")[2].partition(".")[2].lower()


def read_samples(workload: Workload) -> Iterator[tuple[bytes, bytes | None]]:
    """Each sample's image and target, for a loader that needs them in a format of its own."""
    for shard in workload.shards:
        with tarfile.open(shard, "r:") as tar:
            wanted = (m for m in tar if m.isfile() and field_of(m.name) in workload.fields)
            for _, members in itertools.groupby(wanted, lambda member: _key_of(member.name)):
                sample = {field_of(member.name): _read(tar, member) for member in members}
                target = sample[workload.target_field] if workload.target_field else None
                yield sample[workload.image_field], target


def describe(workload: Workload) -> dict[str, object]:
    """What a report says about a workload. No paths."""
    sizes: list[int] = []
    for shard in workload.shards:
        with tarfile.open(shard, "r:") as tar:
            sizes += (m.size for m in tar if field_of(m.name) == workload.image_field)
    return {
        "source": workload.source,
        "fields": workload.fields,
        "batch_size": workload.batch_size,
        "shards": len(workload.shards),
        "samples": len(sizes),
        "mean_image_kb": round(sum(sizes) / len(sizes) / 1e3, 1),
    }


def _key_of(member_name: str) -> str:
    return member_name[: -len(field_of(member_name))]


def _read(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = tar.extractfile(member)
    assert file is not None
    return file.read()


def _read_jpegs(folder: Path, *, limit: int) -> list[bytes]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        sys.exit(f"--images: found no .jpg or .jpeg files under {folder}")
    return [path.read_bytes() for path in paths[:: math.ceil(len(paths) / limit)]]


def _write_shards(
    folder: Path, name: str, jpegs: Sequence[bytes], shard_count: int, shard_samples: int
) -> None:
    laion = TARGET_FIELDS[name] == "txt"
    if name in MOSAICS:
        sizes = mosaics.SIZES if name == "large" else mosaics.SIZES[:1]
        jpegs = [mosaics.mosaic_jpeg(jpegs, seed, sizes) for seed in range(mosaics.DISTINCT)]
    elif name == "progressive":
        jpegs = [_encoded(Image.open(io.BytesIO(jpeg)).convert("RGB"), name) for jpeg in jpegs]
    samples = [
        _laion_sample(jpeg, n, name) if laion else {"cls": b"%d" % (n % 1000), "jpg": jpeg}
        for n, jpeg in enumerate(jpegs)
    ]
    tar_format = tarfile.PAX_FORMAT if laion else tarfile.USTAR_FORMAT
    folder.mkdir()
    for shard in range(shard_count):
        with tarfile.open(folder / f"{shard:05d}.tar", "w", format=tar_format) as tar:
            for number in range(shard * shard_samples, (shard + 1) * shard_samples):
                for field, data in samples[number % len(samples)].items():
                    member = tarfile.TarInfo(f"{number:09d}.{field}")
                    member.size = len(data)
                    # img2dataset's times are fractional, so each member has its own pax header.
                    member.mtime = 1_700_000_000.25 if laion else 1_700_000_000
                    tar.addfile(member, io.BytesIO(data))


def _encoded(image: Image.Image, name: str) -> bytes:
    encoded = io.BytesIO()
    image.save(encoded, **ENCODINGS[name][1])
    return encoded.getvalue()


def _laion_sample(jpeg: bytes, number: int, name: str) -> dict[str, bytes]:
    """As img2dataset stores a download: short side 256, with a caption and metadata."""
    original = Image.open(io.BytesIO(jpeg)).convert("RGB")
    scale = 256 / min(original.size)
    width, height = round(original.width * scale), round(original.height * scale)
    resized = original.resize((width, height), Image.Resampling.LANCZOS)
    caption = f"Picture number {number}, {width} by {height} pixels, with a caption of usual length"
    metadata = {
        "url": f"https://example.com/images/{number}.jpg",
        "caption": caption,
        "status": "success",
        "error_message": None,
        "width": width,
        "height": height,
        "original_width": original.width,
        "original_height": original.height,
        "sha256": hashlib.sha256(jpeg).hexdigest(),
    }
    return {
        ENCODINGS[name][0]: _encoded(resized, name),
        "json": json.dumps(metadata, indent=4).encode(),
        "txt": caption.encode(),
    }
