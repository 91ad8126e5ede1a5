"""NVIDIA DALI, reading the same shards. Unless it is given a GPU, it needs none."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from bench.data.task import CROP, EVAL_RESIZE, MEAN, SHUFFLE_BUFFER, STD, Batches, Column, Task

# DALI makes much of its API at run time, and its stubs describe only part of it.
dali: Any = importlib.import_module("nvidia.dali")
fn, types = dali.fn, dali.types


def versions() -> dict[str, str]:
    return {"DALI": dali.__version__, "torch": str(torch.__version__)}


def stream(task: Task, gpu: int | None = None) -> Batches:
    # The dynamic executor gives its outputs away, so they become torch tensors without a copy.
    pipeline = dali.Pipeline(
        task.workload.batch_size, task.threads, device_id=gpu, exec_dynamic=True
    )
    with pipeline:
        members = fn.readers.webdataset(
            paths=list(task.workload.shards),
            ext=list(task.workload.fields),
            case_sensitive_extensions=False,
            missing_component_behavior="error",
            random_shuffle=task.column.train,
            initial_fill=SHUFFLE_BUFFER,
        )
        encoded, *targets = members if task.workload.target_field else [members]
        pipeline.set_outputs(
            _images(encoded, task.column, "cpu" if gpu is None else "mixed"), *targets
        )
    with _no_stderr():  # the reader announces each time that it is scanning the shards
        pipeline.build()

    while True:
        images, *targets = pipeline.run()
        yield from_dlpack(images.as_tensor()), *(_targets(each, task) for each in targets)


def _images(encoded: Any, column: Column, device: str) -> Any:
    """Both decoders decode only the region that the transform keeps."""
    decoding = {"device": device, "output_type": types.RGB, "adjust_orientation": False}
    if column.train:
        region = fn.decoders.image_random_crop(
            encoded, random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3], **decoding
        )
    else:
        # The centre crop, taken before the resize, so its edges are rounded to source pixels.
        shape = fn.peek_image_shape(encoded, adjust_orientation=False)
        side = dali.math.min(shape[0], shape[1]) * (CROP / EVAL_RESIZE)
        region = fn.decoders.image_crop(encoded, crop_h=side, crop_w=side, **decoding)
    resized = fn.resize(region, size=[CROP, CROP], interp_type=types.INTERP_LINEAR, antialias=True)

    output: dict[str, Any] = {"dtype": types.UINT8}
    if column.dtype == "float32":
        mean, std = [255 * value for value in MEAN], [255 * value for value in STD]
        output = {"dtype": types.FLOAT, "mean": mean, "std": std}
    mirror = fn.random.coin_flip() if column.train else 0
    return fn.crop_mirror_normalize(resized, mirror=mirror, output_layout="CHW", **output)


def _targets(batch: Any, task: Task) -> torch.Tensor | list[str]:
    members = [batch.at(index).tobytes() for index in range(len(batch))]
    if task.workload.target_field == "cls":
        return torch.tensor([int(member) for member in members])
    return [member.decode() for member in members]


@contextlib.contextmanager
def _no_stderr() -> Iterator[None]:
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as null:
            os.dup2(null.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
