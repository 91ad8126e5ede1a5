"""datago's webdataset source. It reads only over HTTP, and has no random crop."""

from __future__ import annotations

import functools
import http.server
import importlib.metadata
import json
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import datago
import numpy as np
import torch

from bench.data.task import CROP, MEAN, STD, Batches, Task
from bench.harness.isolation import MeasurementError


def versions() -> dict[str, str]:
    return {"datago": importlib.metadata.version("datago"), "torch": str(torch.__version__)}


def stream(task: Task) -> Batches:
    if task.column.train:
        raise MeasurementError("datago has no random crop, so it runs only for evaluation")
    # Its pools have no setting for the number of threads, so it is held to that many CPUs.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: task.threads])
    samples, workload = _samples(task), task.workload
    scale = torch.tensor([1 / (255 * std) for std in STD]).view(3, 1, 1)
    bias = -(torch.tensor(MEAN) / torch.tensor(STD)).view(3, 1, 1)
    while True:
        batch = [next(samples) for _ in range(workload.batch_size)]
        pixels = torch.from_numpy(np.stack([each.image.to_numpy_array() for each in batch]))
        images = torch.addcmul(bias, pixels.permute(0, 3, 1, 2), scale)
        if workload.target_field is None:
            yield (images,)
            continue
        texts = [json.loads(each.attributes)[workload.target_field] for each in batch]
        yield images, torch.tensor([*map(int, texts)]) if workload.target_field == "cls" else texts


def _samples(task: Task) -> Iterator[Any]:
    settings = {
        "source_type": "webdataset",
        "source_config": {
            "url": _serve(task.workload.shards),
            "reference_image_type": task.workload.image_field,
            "concurrent_downloads": 1,
        },
        "image_config": {
            "crop_and_resize": True,
            "default_image_size": CROP,
            "downsampling_ratio": 32,
            "min_aspect_ratio": 1.0,
            "max_aspect_ratio": 1.0,
            "image_to_rgb8": True,
        },
        "samples_buffer_size": 2 * task.workload.batch_size,
        "limit": 2**30,
    }
    client = datago.DatagoClient(json.dumps(settings))
    while True:
        client.start()
        if (first := client.get_sample()) is None:
            raise MeasurementError("datago read no samples")
        yield first
        yield from iter(client.get_sample, None)
        client.stop()


class _Handler(http.server.SimpleHTTPRequestHandler):
    def copyfile(self, source: Any, outputfile: Any) -> None:
        self.connection.sendfile(source)

    def log_message(self, *arguments: Any) -> None:
        pass


def _serve(shards: Sequence[str]) -> str:
    """Serve the shards on loopback, and return their URLs as a brace pattern."""
    folder = tempfile.mkdtemp()
    for number, shard in enumerate(shards):
        Path(folder, f"{number:05}.tar").symlink_to(Path(shard).resolve())
    handler = functools.partial(_Handler, directory=folder)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/{{00000..{len(shards) - 1:05}}}.tar"
