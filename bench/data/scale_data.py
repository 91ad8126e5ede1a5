"""Generated datasets for the suite scale. They are kept in the work folder."""

from __future__ import annotations

import io
import json
import os
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from bench.data.generated import generated_jpeg
from pyshard._index.published import publish
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.cache import Cache
from pyshard._storage.naming.resolver import MANIFEST_NAME, resolve
from pyshard._storage.storage import Storage

SHARD_SAMPLES = 1150  # 115 million in 100,000 shards.
_DISTINCT_SHARDS = 4
_KEY_DIGITS = 9


def tiny_shards(folder: Path, count: int) -> list[str]:
    """Real tars, whose samples have one member: a label, which is the sample's number."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{number:06}.tar" for number in range(count)]
    missing = [number for number, path in enumerate(paths) if not path.exists()]
    for number in tqdm(missing, "Writing tars", disable=None if missing else True):
        paths[number].with_suffix(".part").write_bytes(_tiny_tar(number * SHARD_SAMPLES))
        paths[number].with_suffix(".part").rename(paths[number])
    return list(map(str, paths))


def _tiny_tar(first: int) -> bytes:
    """tarfile would take ten minutes over ten million headers, so it makes only the first."""
    info = tarfile.TarInfo("0" * _KEY_DIGITS + ".cls")
    info.size = _KEY_DIGITS
    header = info.tobuf(tarfile.USTAR_FORMAT)
    blocks = np.tile(np.frombuffer(header + bytes(512), np.uint8), (SHARD_SAMPLES, 1))
    numbers = first + np.arange(SHARD_SAMPLES)[:, None]
    digits = numbers // 10 ** np.arange(_KEY_DIGITS)[::-1] % 10
    blocks[:, :_KEY_DIGITS] = blocks[:, 512 : 512 + _KEY_DIGITS] = digits + ord("0")
    checksums = int(header[148:154], 8) + digits.sum(axis=1, keepdims=True)
    blocks[:, 148:154] = checksums // 8 ** np.arange(6)[::-1] % 8 + ord("0")
    return blocks.tobytes() + bytes(1024)


def synthesised(folder: Path, shards: int) -> Path:
    """A published index in which every shard has its own table, but is a link to one of a few."""
    manifest = folder / "index" / MANIFEST_NAME
    if manifest.exists():
        return manifest
    (folder / "real").mkdir(parents=True, exist_ok=True)
    real = [_laion_tar(folder / "real" / f"{n}.tar", n) for n in range(_DISTINCT_SHARDS)]
    return linked(folder, real, shards)


def linked(folder: Path, real: list[str], shards: int) -> Path:
    """The manifest of so many links to the `real` tars."""
    manifest = folder / "index" / MANIFEST_NAME
    if manifest.exists():
        return manifest
    folder.mkdir(exist_ok=True)
    storage = Storage(None, Cache(folder / "cache"))
    entries = ShardIndex(resolve(real, storage), storage).opened.entries
    paths = [str(folder / f"{number:06}.tar") for number in range(shards)]
    for number, path in enumerate(paths):
        if not os.path.exists(path):
            os.link(real[number % len(real)], path)
    repeated = [entries[number % len(real)] for number in range(shards)]
    return publish(paths, repeated, manifest.parent, None, storage)


def _laion_tar(path: Path, number: int) -> str:
    jpegs = []
    for seed in range(8):
        out = io.BytesIO()
        Image.open(io.BytesIO(generated_jpeg(seed))).resize((340, 256)).save(
            out, "JPEG", quality=95
        )
        jpegs.append(out.getvalue())
    with tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for n in range(number * SHARD_SAMPLES, (number + 1) * SHARD_SAMPLES):
            caption = f"a picture with the number {n} " * 2
            facts = json.dumps({"caption": caption, "url": "x" * 400})
            members = {"jpg": jpegs[n % 8], "json": facts.encode(), "txt": caption.encode()}
            for field, data in members.items():
                info = tarfile.TarInfo(f"{n:0{_KEY_DIGITS}}.{field}")
                info.size, info.mtime = len(data), 1.5  # A fraction needs a pax header.
                tar.addfile(info, io.BytesIO(data))
    return str(path)
