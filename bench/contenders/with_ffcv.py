"""FFCV, reading the shards' JPEG bytes, or their pixels, from a file in its own format."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import io
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ffcv import DatasetWriter, Loader, fields, transforms
from ffcv.fields import decoders
from ffcv.fields.rgb_image import IMAGE_MODES
from ffcv.loader import OrderOption
from ffcv.pipeline.compiler import Compiler
from ffcv.pipeline.operation import Operation
from ffcv.reader import Reader
from PIL import Image
from torchvision.transforms.functional import center_crop, resize

from bench.data.task import CROP, EVAL_RESIZE, MEAN, STD, Batches, Column, Task, Workload
from bench.data.workloads import read_samples
from bench.harness.isolation import MeasurementError

BETON = "samples.beton"
# Each epoch allocates its buffers anew, so the stream is one epoch that repeats the samples.
EPOCH_SAMPLES = 2**18


def versions() -> dict[str, str]:
    return {
        "FFCV": importlib.metadata.version("ffcv"),
        "numba": importlib.metadata.version("numba"),
        "torch": str(torch.__version__),
    }


def write_beton(workload: Workload, folder: Path, threads: int) -> None:
    samples = [_row(workload, *sample) for sample in read_samples(workload)]
    image = fields.RGBImageField(write_mode="jpg")
    # The file names its fields by exact type, so a subclass would need a reader of its own.
    image.encode = _store_jpeg
    _write(workload, folder, image, samples, max(len(sample[0]) for sample in samples))


def write_raw_beton(workload: Workload, folder: Path, column: Column) -> None:
    """Store decoded pixels: each whole image for training, and the finished crop for evaluation."""

    @functools.cache
    def pixels_of(jpeg: bytes) -> Any:
        image = Image.open(io.BytesIO(jpeg)).convert("RGB")
        return np.asarray(image if column.train else center_crop(resize(image, EVAL_RESIZE), CROP))

    rows = (_row(workload, *sample) for sample in read_samples(workload))
    samples = [(pixels_of(jpeg), *others) for jpeg, *others in rows]
    image = fields.RGBImageField(write_mode="raw")
    _write(workload, folder, image, samples, max(sample[0].nbytes for sample in samples))


def _write(workload: Workload, folder: Path, image: Any, samples: list[Any], largest: int) -> None:
    columns = {"image": image}
    if workload.target_field:
        is_label = workload.target_field == "cls"
        columns["target"] = fields.IntField() if is_label else fields.BytesField()
    # A sample must fit in a page.
    page_size = max(2**23, 2 ** (2 * largest).bit_length())
    writer = DatasetWriter(str(folder / BETON), columns, page_size=page_size, num_workers=1)
    with open(os.devnull, "w") as null, contextlib.redirect_stderr(null):  # its progress bar
        writer.from_indexed_dataset(samples)


def raw_stream(task: Task) -> Batches:
    return stream(task, is_cropped=not task.column.train)


def stream(task: Task, is_cropped: bool = False) -> Batches:
    assert task.prepared is not None
    workload = task.workload
    pipelines = {"image": _image_pipeline(task.column, is_cropped)}
    if workload.target_field == "cls":
        pipelines["target"] = [decoders.IntDecoder(), transforms.ToTensor(), transforms.Squeeze(1)]
    elif workload.target_field:
        pipelines["target"] = [decoders.BytesDecoder()]

    path = str(task.prepared / BETON)
    samples = int(Reader(path).num_samples)
    loader = Loader(
        path,
        workload.batch_size,
        num_workers=task.threads,
        os_cache=True,
        order=OrderOption.RANDOM if task.column.train else OrderOption.SEQUENTIAL,
        indices=np.tile(np.arange(samples, dtype=np.uint64), math.ceil(EPOCH_SAMPLES / samples)),
        pipelines=pipelines,
    )
    while True:
        for batch in loader:
            if workload.target_field == "txt":
                yield batch[0], [row.tobytes().partition(b"\0")[0].decode() for row in batch[1]]
            else:
                yield batch


class _FlipInPlace(Operation):  # type: ignore[misc]
    """FFCV's own flip copies every image, and adds seconds of compiling to each measurement."""

    def declare_state_and_memory(self, previous_state: Any) -> tuple[Any, None]:
        return previous_state, None

    def generate_code(self) -> Any:
        parallel_range = Compiler.get_iterator()

        def flip(images: Any, _: Any) -> Any:
            for index in parallel_range(images.shape[0]):
                if np.random.random() < 0.5:
                    image = images[index]
                    for y in range(CROP):
                        for x in range(CROP // 2):
                            for c in range(3):
                                left = image[y, x, c]
                                image[y, x, c] = image[y, CROP - 1 - x, c]
                                image[y, CROP - 1 - x, c] = left
            return images

        flip.is_parallel = True  # type: ignore[attr-defined]
        return flip


def _image_pipeline(column: Column, is_cropped: bool) -> list[Any]:
    size = (CROP, CROP)
    if column.train:
        steps = [decoders.RandomResizedCropRGBImageDecoder(size), _FlipInPlace()]
    elif is_cropped:
        steps = [decoders.SimpleRGBImageDecoder()]
    else:
        steps = [decoders.CenterCropRGBImageDecoder(size, ratio=CROP / EVAL_RESIZE)]
    if column.dtype == "float32":
        # Before ToTensor, where it is compiled into the same parallel stage.
        mean, std = 255 * np.array(MEAN), 255 * np.array(STD)
        steps.append(transforms.NormalizeImage(mean, std, np.float32))
    # Channels-last is a view of what it decoded. Planar batches would cost a copy on one thread.
    return [*steps, transforms.ToTensor(), transforms.ToTorchImage(channels_last=True)]


def _row(workload: Workload, image: bytes, target: bytes | None) -> tuple[Any, ...]:
    if not image.startswith(b"\xff\xd8"):
        raise MeasurementError("FFCV stores only JPEGs as they are, and these shards have others")
    if target is None:
        return (image,)
    if workload.target_field == "cls":
        return image, int(target)
    # Its batches of bytes carry no lengths, so a zero ends each caption.
    return image, np.frombuffer(target + b"\0", np.uint8)


def _store_jpeg(destination: Any, jpeg: bytes, malloc: Any) -> None:
    """Stands in for `RGBImageField.encode`, which would compress the pixels again."""
    destination["mode"] = IMAGE_MODES["jpg"]
    destination["width"], destination["height"] = Image.open(io.BytesIO(jpeg)).size
    destination["data_ptr"], storage = malloc(len(jpeg))
    storage[:] = np.frombuffer(jpeg, np.uint8)
