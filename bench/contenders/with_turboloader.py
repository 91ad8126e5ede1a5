"""turboloader's fused path, antialiased. It takes one tar, and gives float32 images only."""

from __future__ import annotations

import io
import itertools
import json
import os
import tarfile
from pathlib import Path

import torch
import turboloader

from bench.data.task import CROP, Batches, Task, Workload
from bench.data.workloads import read_samples
from bench.harness.isolation import MeasurementError

IMAGES, TARGETS = "images.tar", "targets.json"


def versions() -> dict[str, str]:
    return {"turboloader": turboloader.__version__, "torch": str(torch.__version__)}


def join_shards(workload: Workload, folder: Path, threads: int) -> None:
    """Its batches carry sample numbers but no other members, so the targets go in a list."""
    targets = []
    with tarfile.open(folder / IMAGES, "w", format=tarfile.USTAR_FORMAT) as tar:
        for number, (image, target) in enumerate(read_samples(workload)):
            member = tarfile.TarInfo(f"{number:09d}.{workload.image_field}")
            member.size = len(image)
            tar.addfile(member, io.BytesIO(image))
            targets.append((target or b"").decode())
    (folder / TARGETS).write_text(json.dumps(targets))


def stream(task: Task) -> Batches:
    assert task.prepared is not None
    workload = task.workload
    targets = json.loads((task.prepared / TARGETS).read_text())
    if len(targets) < workload.batch_size:
        raise MeasurementError(f"turboloader needs at least {workload.batch_size} samples")
    labels = torch.tensor([int(t) for t in targets if workload.target_field == "cls"])

    # Its pool has no setting for the number of threads, so it is held to that many CPUs.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: task.threads])
    loader = turboloader.DataLoader(
        str(task.prepared / IMAGES),
        batch_size=workload.batch_size,
        shuffle=task.column.train,
        train_aug=task.column.train,
        image_size=CROP,
        antialias=True,
        transform=turboloader.ImageNetNormalize(),
        output_format="pytorch",
        drop_last=True,
        pin_memory=True,  # reuses a ring of buffers, which it pins only where there is a GPU
        prefetch_batches=2,  # each epoch allocates the ring anew, so a short one is faster
    )
    for epoch in itertools.count():
        loader.set_epoch(epoch)
        for images, about in loader:
            if about.get("decode_failures"):
                raise MeasurementError("turboloader gave black images for some it cannot decode")
            if workload.target_field == "cls":
                yield images, labels[torch.as_tensor(about["indices"], dtype=torch.int64)]
            elif workload.target_field:
                yield images, [targets[index] for index in about["indices"]]
            else:
                yield (images,)
