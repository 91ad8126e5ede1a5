"""pyshard's three faces, with their default settings, and the Loader's ways to decode less."""

from __future__ import annotations

import itertools
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

import pyshard
from bench.contenders import seek_cost
from bench.data.task import (
    BATCH_SIZE,
    CROP,
    EVAL_RESIZE,
    MEAN,
    REDUCING_GAP,
    STD,
    Batches,
    Column,
    Task,
    Workload,
)
from bench.harness.isolation import MeasurementError
from pyshard import transforms as T

# The peers' streams have no epochs, so pyshard's is one epoch that no measurement finishes.
ENDLESS = BATCH_SIZE * 2**24
COPIES = 8


def versions() -> dict[str, Any]:
    build = pyshard.build_info()
    if "jpeg" not in build["codecs"]:
        raise MeasurementError(
            "this pyshard was built without its native JPEG codec. Install libjpeg-turbo's "
            "development files (on Debian, libjpeg-dev), then install pyshard again."
        )
    return {
        "pyshard": build["version"],
        "codecs": build["codecs"],
        "simd": build["simd"],
        "torch": str(torch.__version__),
    }


def first_epoch_shards(workload: Workload) -> list[str]:
    """Links to the shards, so many that a measurement hardly meets a sample for the second time.

    Otherwise it would mostly time later epochs, which have the seek tables of the first.
    """
    folder, links = Path(tempfile.mkdtemp()), []
    for copy, (number, shard) in itertools.product(range(COPIES), enumerate(workload.shards)):
        links.append(link := folder / f"{copy:02}-{number:05}-{Path(shard).name}")
        link.symlink_to(Path(shard).resolve())
    return list(map(str, links))


def open_dataset(
    task: Task,
    *,
    num_threads: int,
    keys: bool = False,
    reducing_gap: float | None = None,
) -> pyshard.ShardDataset:
    """Indexes the shards anew in an empty folder, unless the task comes with seek tables."""
    workload = task.workload
    steps = steps_for(task.column)
    image = pyshard.Image(
        workload.image_field, transform=steps, native=True, reducing_gap=reducing_gap
    )
    fields: tuple[Any, ...] = (image, *workload.fields[1:], *([pyshard.Key()] if keys else []))
    is_endless = not (keys or task.prepared)
    return pyshard.ShardDataset(
        first_epoch_shards(workload) if is_endless else list(workload.shards),
        fields,
        cache_dir=task.prepared or tempfile.mkdtemp(),
        num_threads=num_threads,
    )


def open_loader(dataset: pyshard.ShardDataset, task: Task, **options: Any) -> pyshard.Loader:
    return pyshard.Loader(
        dataset,
        task.workload.batch_size,
        shuffle=task.column.train,
        num_threads=task.threads,
        **{"pin_memory": False, **options},  # no peer pins
    )


def loader(task: Task) -> Batches:
    dataset = open_dataset(task, num_threads=task.threads)
    yield from open_loader(dataset, task, samples_per_epoch=ENDLESS)


def default_loader(task: Task, transform: Any, **options: Any) -> Batches:
    """Takes any transform, and chooses its own number of threads."""
    workload = task.workload
    image = pyshard.Image(workload.image_field, transform=transform)
    fields: tuple[Any, ...] = (image, *workload.fields[1:])
    yield from pyshard.Loader(
        pyshard.ShardDataset(first_epoch_shards(workload), fields, cache_dir=tempfile.mkdtemp()),
        workload.batch_size,
        shuffle=task.column.train,
        samples_per_epoch=ENDLESS,
        pin_memory=False,
        **options,
    )


def reducing_loader(task: Task) -> Batches:
    dataset = open_dataset(task, num_threads=task.threads, reducing_gap=REDUCING_GAP)
    yield from open_loader(dataset, task, samples_per_epoch=ENDLESS)


def seek_tables(workload: Workload, folder: Path, threads: int) -> dict[str, float]:
    return seek_cost.build(workload, folder, threads)


def iterable(task: Task) -> Batches:
    return _iterable(task, workers=0, threads=task.threads)


def iterable_workers(task: Task) -> Batches:
    return _iterable(task, workers=task.threads, threads=1)


def map_style(task: Task) -> Batches:
    return _map_style(task, workers=0, threads=task.threads)


def map_style_workers(task: Task) -> Batches:
    return _map_style(task, workers=task.threads, threads=1)


def _iterable(task: Task, *, workers: int, threads: int) -> Batches:
    stream = pyshard.IterableShardDataset(
        open_dataset(task, num_threads=threads),
        task.workload.batch_size,
        shuffle=task.column.train,
        samples_per_epoch=ENDLESS,
        num_threads=threads,
    )
    yield from DataLoader(
        stream, task.workload.batch_size, num_workers=workers, collate_fn=pyshard.collate
    )


def _map_style(task: Task, *, workers: int, threads: int) -> Batches:
    dataset = open_dataset(task, num_threads=threads)
    sampler = pyshard.ShardSampler(dataset, shuffle=task.column.train, samples_per_epoch=ENDLESS)
    yield from DataLoader(
        dataset,
        task.workload.batch_size,
        sampler=sampler,
        num_workers=workers,
        collate_fn=pyshard.collate,
    )


def steps_for(column: Column) -> list[Any]:
    steps: list[Any]
    if column.train:
        steps = [T.RandomResizedCrop(CROP), T.RandomHorizontalFlip()]
    else:
        steps = [T.Resize(EVAL_RESIZE), T.CenterCrop(CROP)]
    if column.dtype == "float32":
        steps += [T.ToTensor(), T.Normalize(MEAN, STD)]
    return steps
