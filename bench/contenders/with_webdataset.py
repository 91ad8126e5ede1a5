"""webdataset with torchvision's transforms on PIL images, in DataLoader workers."""

from __future__ import annotations

import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import PIL
import torch
import torchvision
import webdataset as wds
from PIL import Image, features
from torch.utils.data import DataLoader
from torchvision import transforms as T

from bench.data.task import CROP, EVAL_RESIZE, MEAN, SHUFFLE_BUFFER, STD, Batches, Column, Task
from bench.data.workloads import field_of
from bench.harness.isolation import MeasurementError

TARGET_DECODERS: dict[str, Callable[[bytes], object]] = {"cls": int, "txt": bytes.decode}


def versions(*, simd: bool = False) -> dict[str, str | None]:
    # Both install the package PIL, and only pillow-simd's versions end in ".postN".
    if (".post" in PIL.__version__) != simd:
        wanted = "pillow-simd" if simd else "plain Pillow"
        raise MeasurementError(f"expected {wanted}, but PIL {PIL.__version__} was imported")
    return {
        "webdataset": wds.__version__,
        "pillow-simd" if simd else "Pillow": PIL.__version__,
        "libjpeg-turbo": features.version("libjpeg_turbo"),
        "torchvision": str(torchvision.__version__),
        "torch": str(torch.__version__),
    }


def simd_versions() -> dict[str, str | None]:
    return versions(simd=True)


def image_transform(column: Column) -> Any:
    if column.train:
        steps = [T.RandomResizedCrop(CROP), T.RandomHorizontalFlip()]
    else:
        steps = [T.Resize(EVAL_RESIZE), T.CenterCrop(CROP)]
    if column.dtype == "float32":
        return T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD, inplace=True)])
    return T.Compose([*steps, T.PILToTensor()])


def stream(task: Task, transform: Any = None, *, pin: bool = False) -> Batches:
    fields = task.workload.fields
    transform = transform or image_transform(task.column)

    def decode(data: bytes) -> Any:
        # webdataset's own "pil" decoder would copy each image twice, to convert RGB to RGB.
        image = Image.open(io.BytesIO(data))
        return transform(image if image.mode == "RGB" else image.convert("RGB"))

    # The stream is endless, so workers start once and the shuffle buffer never drains.
    stages = [
        wds.WebDataset(
            list(task.workload.shards),
            shardshuffle=len(task.workload.shards) if task.column.train else False,
            select_files=lambda name: field_of(name) in fields,
        ).repeat()
    ]
    if task.column.train:
        # Filled at once: while it fills, a sample costs two reads, which is not the steady state.
        stages.append(wds.shuffle(SHUFFLE_BUFFER, initial=SHUFFLE_BUFFER))
    stages.append(wds.to_tuple(*fields))
    stages.append(wds.map_tuple(decode, *(TARGET_DECODERS[field] for field in fields[1:])))
    # The DataLoader batches in each worker, and stacks straight into shared memory.
    yield from DataLoader(
        wds.DataPipeline(*stages),
        task.workload.batch_size,
        num_workers=task.threads,
        pin_memory=pin,
    )


def stream_normalised_last(task: Task) -> Batches:
    """Workers send uint8, a quarter of the bytes, and the consumer normalises whole batches."""
    normalise = T.Normalize([255 * m for m in MEAN], [255 * s for s in STD], inplace=True)
    for images, *targets in stream(replace(task, column=replace(task.column, dtype="uint8"))):
        yield normalise(images.float()), *targets
