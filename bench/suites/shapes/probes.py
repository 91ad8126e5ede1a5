"""The measurements of the suite shapes. Each runs in a process forked by `isolation.Server`."""

from __future__ import annotations

import io
import itertools
import math
import random
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset as wds
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.transforms import v2

import pyshard
from bench.data.task import MEAN, STD, Batches
from bench.harness.measure import rates
from bench.harness.usage import PeakMemory, memory_bytes, private_bytes
from pyshard import transforms as T

SIDE = 1024
BATCH = 8
MASK_SIDE = 512
MASK_BATCH = 16
SHAPES = T.aspect_shapes(SIDE * SIDE)
_FINISH = [T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize([0.5] * 3, [0.5] * 3)]


def _endless(loader: Iterable[Any]) -> Batches:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def _dataset(
    shards: Path, steps: list[Any], cache: Path | None = None, **options: Any
) -> pyshard.ShardDataset:
    fields = pyshard.Image(transform=[*steps, *_FINISH]), "txt"
    return pyshard.ShardDataset(shards, fields, cache_dir=cache or tempfile.mkdtemp(), **options)


def _loader(source: Any, size: int, threads: int) -> pyshard.Loader:
    return pyshard.Loader(source, size, shuffle=True, num_threads=threads, pin_memory=False)


def _timed(batches: Batches, size: int, threads: int, seconds: float) -> dict[str, float]:
    """By the images that come, since a bucket's last batch is short."""
    counts = np.zeros(3)

    def counted() -> Batches:
        for batch in batches:
            counts[:] += 1, len(batch[0]), batch[0][:, 0].numel()
            yield batch

    next(stream := counted())
    found = rates(stream, threads, seconds, size)
    fullness, pixels = counts[1] / counts[0] / size, counts[2] / counts[1]
    cpu = found["cpu_us_per_image"] / fullness
    return {
        "images_per_s": found["images_per_s"] * fullness,
        "cpu_us_per_image": cpu,
        "cpu_ns_per_pixel": cpu * 1e3 / pixels,
    }


def pyshard_buckets(shards: Path, threads: int, seconds: float) -> dict[str, float]:
    source = pyshard.buckets(_dataset(shards, [T.ResizeToBucket(SHAPES)]), 0)
    return _timed(_endless(_loader(source, BATCH, threads)), BATCH, threads, seconds)


def pyshard_seeking(shards: Path, threads: int, seconds: float) -> dict[str, float]:
    source = pyshard.buckets(_dataset(shards, [T.ResizeToBucket(SHAPES)], seek_tables=True), 0)
    return _timed(_endless(_loader(source, BATCH, threads)), BATCH, threads, seconds)


def pyshard_squares(shards: Path, threads: int, seconds: float) -> dict[str, float]:
    dataset = _dataset(shards, [T.Resize(SIDE), T.RandomCrop(SIDE)])
    return _timed(_endless(_loader(dataset, BATCH, threads)), BATCH, threads, seconds)


def _samples(shards: Path, fields: list[str], stage: Any) -> Any:
    names = sorted(map(str, shards.glob("*.tar")))
    endless = wds.WebDataset(names, shardshuffle=len(names)).repeat()
    return wds.DataPipeline(endless, wds.to_tuple(*fields), stage)


def webdataset_buckets(shards: Path, threads: int, seconds: float) -> dict[str, float]:
    """Samples wait in their buckets undecoded, so no work is done that the clock does not see."""
    finish = v2.Compose(
        [
            v2.RandomHorizontalFlip(),
            v2.PILToTensor(),
            v2.ToDtype(torch.float32),
            v2.Normalize([127.5] * 3, [127.5] * 3, inplace=True),
        ]
    )

    def decoded(image: Image.Image, height: int, width: int) -> torch.Tensor:
        zoom = max(height / image.height, width / image.width)
        size = round(image.width * zoom), round(image.height * zoom)
        left, top = random.randint(0, size[0] - width), random.randint(0, size[1] - height)
        image = image.resize(size, Image.Resampling.BILINEAR)
        return finish(image.crop((left, top, left + width, top + height)))  # type: ignore[no-any-return]

    def bucketed(samples: Iterator[tuple[bytes, bytes]]) -> Iterator[Any]:
        waiting: dict[tuple[int, int], list[Any]] = {shape: [] for shape in SHAPES}
        for data, caption in samples:
            image = Image.open(io.BytesIO(data))
            ratio = image.height / image.width
            shape = min(SHAPES, key=lambda shape: abs(math.log(ratio * shape[1] / shape[0])))
            waiting[shape].append((image, caption.decode()))
            if len(waiting[shape]) == BATCH:
                batch, waiting[shape] = waiting[shape], []
                # In a worker, this stacks straight into shared memory.
                yield torch.utils.data.default_collate([(decoded(i, *shape), c) for i, c in batch])

    loader = DataLoader(_samples(shards, ["jpg", "txt"], bucketed), None, num_workers=threads)
    return _timed(iter(loader), BATCH, threads, seconds)


def pyshard_masks(shards: Path, threads: int, seconds: float) -> dict[str, float]:
    steps = [T.RandomResizedCrop(MASK_SIDE, (0.25, 1)), *_FINISH[:2], T.Normalize(MEAN, STD)]
    fields = pyshard.Image("jpg", transform=steps), pyshard.Mask(follow=0)
    dataset = pyshard.ShardDataset(shards, fields, cache_dir=tempfile.mkdtemp())
    return _timed(_endless(_loader(dataset, MASK_BATCH, threads)), MASK_BATCH, threads, seconds)


def webdataset_masks(shards: Path, threads: int, seconds: float) -> dict[str, float]:
    """On uint8 tensors, as torchvision advises."""
    joint = v2.Compose(
        [
            v2.ToImage(),
            v2.RandomResizedCrop(MASK_SIDE, (0.25, 1)),
            v2.RandomHorizontalFlip(),
            v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
            v2.Normalize(MEAN, STD, inplace=True),
            v2.ToPureTensor(),
        ]
    )

    def decode(sample: tuple[bytes, bytes]) -> Any:
        image, mask = (Image.open(io.BytesIO(data)) for data in sample)
        image = image if image.mode == "RGB" else image.convert("RGB")  # type: ignore[assignment]
        return joint(image, tv_tensors.Mask(mask))

    loader = DataLoader(
        _samples(shards, ["jpg", "png"], wds.map(decode)), MASK_BATCH, num_workers=threads
    )
    return _timed(iter(loader), MASK_BATCH, threads, seconds)


def buffers(shards: Path, threads: int, *, largest_alone: bool) -> dict[str, float]:
    shapes = T.aspect_shapes(SIDE * SIDE, step=32)
    shapes = [max(shapes, key=math.prod)] if largest_alone else shapes
    source = pyshard.buckets(_dataset(shards, [T.ResizeToBucket(shapes)]), 0)
    before = memory_bytes()
    with PeakMemory() as peak:
        for _ in _loader(source, BATCH, threads):
            peak.wait_for_prefetch(0.3)
    return {"buckets": len(source.counts()), "peak_mb": (peak.bytes - before) / 1e6}


def launch(manifest: Path, cache: Path, threads: int) -> dict[str, float]:
    """To the first batch, with buckets at 256."""
    start = time.perf_counter()
    dataset = _dataset(manifest, [T.ResizeToBucket(T.aspect_shapes(256 * 256, step=16))], cache)
    before = private_bytes()
    loader = _loader(pyshard.buckets(dataset, 0), BATCH, threads)
    private = private_bytes() - before
    next(iter(loader))
    seconds = time.perf_counter() - start
    stored = sum(path.stat().st_size for path in cache.glob("buckets-*/*") if path.is_file())
    return {
        "samples": len(dataset),
        "seconds": seconds,
        "private_mb": private / 1e6,
        "shared_bytes_a_sample": stored / len(dataset),
    }
