"""One measurement of one contender. Runs in a process forked by `isolation.Server`."""

from __future__ import annotations

import io
import tarfile
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from bench.data.task import BATCH_SIZE, CROP, EVAL_RESIZE, MEAN, STD, Batches, Task
from bench.data.workloads import field_of
from bench.harness.isolation import MeasurementError, resolve
from bench.harness.usage import PeakMemory, cpu_seconds, memory_bytes, serial_seconds

# Resamplers that round the crop's position differently stay well below this mean difference. A
# wrong crop, channel order or normalisation does not.
MAX_MEAN_LEVELS = 10


def measure(
    function: str, task: Task, *, seconds: float, memory: bool, check_pixels: bool = True
) -> dict[str, float]:
    """Times the stream that `function` makes of `task`.

    Prefetching gains nothing here. Batches are taken as fast as they come, so the queues are as
    empty when the clock starts as when it stops, and both happen after a whole turn of the workers.
    """
    open_stream = resolve(function)
    imports = memory_bytes() if memory else 0

    start = time.perf_counter()
    batches: Batches = open_stream(task)
    first = next(batches)
    first_batch_s = time.perf_counter() - start
    _check_batch(first, task)
    first_image = first[0][0].clone()
    del first

    result = rates(batches, task.threads, seconds, task.workload.batch_size)
    result["first_batch_ms"] = first_batch_s * 1e3
    if memory:
        with PeakMemory() as peak:
            held = next(batches)
            peak.wait_for_prefetch()
            for _ in range(task.threads + 1):
                held = next(batches)
            del held
        result["peak_mb"] = peak.bytes / 1e6
        result["beyond_imports_mb"] = (peak.bytes - imports) / 1e6
    if check_pixels and not task.column.train:
        _check_eval_pixels(first_image, task)
    return result


def rates(
    batches: Batches,
    threads: int,
    seconds: float,
    batch_size: int = BATCH_SIZE,
    *,
    serial: bool = False,
) -> dict[str, float]:
    """Times a stream whose first batch has been taken. `serial` adds Python's share of the CPU."""
    # The warm-up has every contender allocate its buffers: two batches a worker, and some spare.
    _take(batches, threads - 1)
    _consume(batches, threads, least_batches=max(threads, 4), seconds=seconds / 5)

    cpu_start, start = cpu_seconds(), time.perf_counter()
    serial_start = serial_seconds()
    count = _consume(batches, threads, least_batches=threads, seconds=seconds)
    serial_s = serial_seconds() - serial_start
    elapsed, cpu = time.perf_counter() - start, cpu_seconds() - cpu_start
    return {
        "images_per_s": count * batch_size / elapsed,
        "cpu_us_per_image": cpu / (count * batch_size) * 1e6,
        **({"serial_us_per_image": serial_s / (count * batch_size) * 1e6} if serial else {}),
    }


def _take(batches: Batches, count: int) -> None:
    for _ in range(count):
        next(batches)


def _consume(batches: Batches, turn: int, *, least_batches: int, seconds: float) -> int:
    deadline = time.perf_counter() + seconds
    count = 0
    while count < least_batches or time.perf_counter() < deadline:
        _take(batches, turn)
        count += turn
    return count


def _check_batch(batch: Sequence[Any], task: Task) -> None:
    images, size = batch[0], task.workload.batch_size
    dense = images.is_contiguous() or images.is_contiguous(memory_format=torch.channels_last)
    found = (tuple(images.shape), images.dtype, dense)
    expected = ((size, 3, CROP, CROP), getattr(torch, task.column.dtype), True)
    if found != expected:
        raise MeasurementError(f"(shape, dtype, contiguous) is {found}, not {expected}")
    if task.workload.target_field == "cls":
        if batch[1].shape != (size,) or batch[1].dtype != torch.int64:
            raise MeasurementError(f"the labels are not {size} int64 values: {batch[1]!r}")
    elif task.workload.target_field == "txt":
        kinds = [type(caption) for caption in batch[1]]
        if kinds != [str] * size:
            raise MeasurementError(f"the captions are not {size} strings: {batch[1]!r}")


def _check_eval_pixels(normalised: torch.Tensor, task: Task) -> None:
    """Holds the stream's first image to Pillow's rendering of the first shard's first image."""
    with tarfile.open(task.workload.shards[0], "r:") as tar:
        member = next(m for m in tar if field_of(m.name) == task.workload.image_field)
        file = tar.extractfile(member)
        assert file is not None
        image = Image.open(io.BytesIO(file.read())).convert("RGB")
    width, height = (EVAL_RESIZE * side // min(image.size) for side in image.size)
    left, top = round((width - CROP) / 2), round((height - CROP) / 2)
    resized = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    levels = (normalised.permute(1, 2, 0).numpy() * STD + MEAN) * 255
    error = np.abs(levels - resized[top : top + CROP, left : left + CROP]).mean()
    if error > MAX_MEAN_LEVELS:
        raise MeasurementError(f"the first image is a mean of {error:.1f} levels from Pillow's")
