"""Each runs in a process of its own, which starts CUDA for itself."""

from __future__ import annotations

import importlib
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
import torchvision

import pyshard
from bench.contenders import with_pyshard, with_webdataset
from bench.data.task import CROP, MEAN, STD, Batches, Task
from bench.harness.isolation import MeasurementError
from bench.harness.measure import rates


def describe(device: str) -> dict[str, Any]:
    if device != "cpu" and not torch.cuda.is_available():
        raise MeasurementError("torch sees no GPU. To try the command itself, pass --device cpu.")
    name = "the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    return {"device": name, "cuda": torch.version.cuda, **with_pyshard.versions()}


def delivery(task: Task, device: str, seconds: float, *, on_host: bool = False) -> dict[str, float]:
    """A consumer that does nothing but wait until each batch has arrived.

    With `on_host`, a collate_fn keeps the conversion to floats off the device.
    """

    def arrived(batch: Any) -> Any:
        if device != "cpu":  # Not the whole device: the next copy is under way.
            torch.cuda.current_stream().synchronize()
        return batch

    _select(device)
    next(batches := map(arrived, _pyshard(task, device, pyshard.collate if on_host else None)))
    return rates(batches, 1, seconds, task.workload.batch_size)


def copies(task: Task, device: str, seconds: float, *, pinned: bool) -> dict[str, float]:
    """Of one batch, each waited for."""
    _select(device)
    dataset = with_pyshard.open_dataset(task, num_threads=task.threads)
    images = next(iter(with_pyshard.open_loader(dataset, task, pin_memory=pinned)))[0]
    blocked = []

    def copy() -> None:
        start = time.perf_counter()
        images.to(device, non_blocking=True, copy=True)
        blocked.append(time.perf_counter() - start)
        _synchronize(device)

    copy()
    blocked.clear()
    each = _seconds_each(copy, device, seconds)
    return {
        "gb_per_s": images.nbytes / each / 1e9,
        "copy_ms": each * 1e3,
        "blocked_ms": sum(blocked) / len(blocked) * 1e3,
    }


def training(contender: str, task: Task, device: str, seconds: float) -> dict[str, float]:
    """Steps on one resident batch, and then on the loader's. The difference is the wait.

    The time inside `next` would mislead, since the GPU works on through it. The loader starts only
    after the model is warm, so that it has no head start.
    """
    _select(device)
    size, step = task.workload.batch_size, _resnet_step(device)
    images = torch.randint(256, (size, 3, CROP, CROP), dtype=torch.uint8, device=device)
    labels = torch.zeros(size, dtype=torch.int64, device=device)
    _seconds_each(lambda: step(images, labels), device, seconds / 5)
    alone = _seconds_each(lambda: step(images, labels), device, seconds / 2)

    batches = {"pyshard": _pyshard, "webdataset": _webdataset, "DALI": _dali}[contender](
        task, device
    )

    def turn() -> None:  # Workers deliver in bursts.
        for batch in itertools.islice(batches, task.threads):
            step(*(tensor.to(device, non_blocking=True) for tensor in batch))

    turn()
    fed = _seconds_each(turn, device, seconds) / task.threads
    return {
        "images_per_s": size / fed,
        "unfed_images_per_s": size / alone,
        "waiting": 1 - alone / fed,
    }


def _pyshard(task: Task, device: str, collate_fn: Any = None) -> Batches:
    dataset = with_pyshard.open_dataset(task, num_threads=task.threads)
    options = {"samples_per_epoch": with_pyshard.ENDLESS, "pin_memory": None, "device": device}
    return iter(with_pyshard.open_loader(dataset, task, collate_fn=collate_fn, **options))


def _webdataset(task: Task, device: str) -> Batches:
    return with_webdataset.stream(task, pin=device != "cpu")


def _dali(task: Task, device: str) -> Batches:
    with_dali = importlib.import_module("bench.contenders.with_dali")
    batches: Batches = with_dali.stream(
        task, gpu=None if device == "cpu" else torch.cuda.current_device()
    )
    return batches


def _resnet_step(device: str) -> Callable[..., None]:
    """Takes uint8 images. On a GPU it runs in float16, channels last."""
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    mean, std = (255 * torch.tensor(x, device=device).view(3, 1, 1) for x in (MEAN, STD))

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        inputs = ((images - mean) / std).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cuda", enabled=device != "cpu"):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    return step


def _seconds_each(work: Callable[[], None], device: str, seconds: float) -> float:
    _synchronize(device)
    start, count = time.perf_counter(), 0
    while count == 0 or time.perf_counter() < start + seconds:
        work()
        count += 1
    _synchronize(device)
    return (time.perf_counter() - start) / count


def _select(device: str) -> None:
    if device != "cpu":
        torch.cuda.set_device(torch.device(device).index or 0)


def _synchronize(device: str) -> None:
    if device != "cpu":
        torch.cuda.synchronize()
