"""The measurement of the suite recipes. Runs in a process forked by `isolation.Server`."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from bench.contenders import with_pyshard, with_webdataset
from bench.data.task import Batches, Task
from bench.harness.isolation import MeasurementError
from bench.harness.measure import rates
from bench.suites.recipes import transforms
from bench.suites.recipes.rows import PEERS, Recipe


def versions(packages: Iterable[str], *, simd: bool) -> dict[str, Any]:
    others = {name: sys.modules[name].__version__ for name in packages if name in sys.modules}
    return {**with_pyshard.versions(), **with_webdataset.versions(simd=simd), **others}


def measure(loader: str, recipe: Recipe, task: Task, seconds: float) -> dict[str, float]:
    # A default Loader sizes itself to its CPUs, so it must have no more than webdataset can use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: task.threads])
    warnings.filterwarnings("ignore", ".*cannot run natively")
    transform = getattr(transforms, recipe.transform)()
    is_ours = loader not in PEERS
    if is_ours:
        options = dict(recipe.loader_options)
        batches = with_pyshard.default_loader(task, transforms.for_pyshard(transform), **options)
    else:
        batches = with_webdataset.stream(task, transform)
    _check_first_batch(batches, recipe, task.workload.batch_size)
    return rates(batches, task.threads, seconds, task.workload.batch_size, serial=is_ours)


def _check_first_batch(batches: Batches, recipe: Recipe, size: int) -> None:
    images = next(batches)[0]
    views = images if len(recipe.sides) > 1 else [images]
    found = [(tuple(view.shape), view.dtype) for view in views]
    expected = [((size, 3, side, side), torch.float32) for side in recipe.sides]
    if found != expected:
        raise MeasurementError(f"the batch is {found}, not {expected}")
