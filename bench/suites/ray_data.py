"""Times `pyshard.ray.read_shards` against Ray's `read_webdataset`, with the same transform.

The CPU time is that of all of Ray's processes. Ray runs on loopback, without usage statistics.
"""

from __future__ import annotations

import io
import logging
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import PIL.Image
import ray
from torchvision import transforms

import pyshard
import pyshard.ray
from bench.data.task import CROP, EVAL_RESIZE, MEAN, STD, Workload
from bench.harness import local_ray
from bench.harness.isolation import MeasurementError, Server
from bench.harness.options import chosen_workloads, common_parser, output_folder
from bench.harness.summary import alternated, median_ratio, medians, new_report, publish, table
from bench.harness.usage import cpu_seconds

CPUS = 2
CROPPING = [transforms.Resize(EVAL_RESIZE), transforms.CenterCrop(CROP)]
TRANSFORMS = {
    "float32": transforms.Compose(
        [*CROPPING, transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    ),
    "uint8": transforms.Compose([*CROPPING, transforms.PILToTensor()]),
}


def with_pyshard(workload: Workload, transform: Any) -> Any:
    fields = {"image": pyshard.Image(transform=transform), "key": pyshard.Key()}
    return pyshard.ray.read_shards(pyshard.ShardDataset(list(workload.shards), fields))


def with_ray(workload: Workload, transform: Any) -> Any:
    """Ray's reader skips the unused members, and the decoded image never becomes a row."""
    field = workload.image_field

    def decode(row: dict[str, Any]) -> dict[str, Any]:
        image = PIL.Image.open(io.BytesIO(row[field])).convert("RGB")
        return {"image": transform(image).numpy(), "key": row["__key__"]}

    rows = ray.data.read_webdataset(list(workload.shards), decoder=None, suffixes=[field])
    return rows.map(decode)


def measure(workload: Workload, rounds: int) -> dict[str, dict[str, list[dict[str, float]]]]:
    ray.init(num_cpus=CPUS, include_dashboard=False, log_to_driver=False, logging_level="error")
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    readers = {"pyshard": with_pyshard, "ray": with_ray}
    size = len(pyshard.ShardDataset(list(workload.shards), ("__key__",)))

    def run(reader: str, dtype: str) -> dict[str, float]:
        start, cpu_start = time.perf_counter(), cpu_seconds()
        blocks = readers[reader](workload, TRANSFORMS[dtype]).iter_batches(batch_size=None)
        if (count := sum(len(block["image"]) for block in blocks)) != size:
            raise MeasurementError(f"{reader} gave {count} rows for {size} samples")
        elapsed, cpu = time.perf_counter() - start, cpu_seconds() - cpu_start
        return {"images_per_s": size / elapsed, "cpu_us_per_image": 1e6 * cpu / size}

    figures: dict[str, dict[str, list[Any]]] = {d: {r: [] for r in readers} for d in TRANSFORMS}
    try:
        run("pyshard", "float32")  # Ray's workers import torch, and its store gets its memory.
        for number in range(rounds):
            for dtype, by_reader in figures.items():
                for reader in alternated(list(readers), number):
                    by_reader[reader].append(run(reader, dtype))
    finally:
        ray.shutdown()
    return figures


def main() -> None:
    parser = common_parser(__doc__, shards=False, workloads=["laion"])
    parser.set_defaults(timeout=900)
    args = parser.parse_args()
    (workload,) = chosen_workloads(args, workers=CPUS)
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        # The paths of Ray's sockets have a length limit.
        variables = local_ray.environment(Path(folder)) | {"RAY_TMPDIR": folder}
        variables["PYTHONPATH"] = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
        with Server(__name__, timeout_s=args.timeout, environment=variables.items()) as server:
            figures = server.call(f"{__name__}:measure", workload, args.rounds)

    def line(dtype: str) -> list[str]:
        ours, theirs = ([f["cpu_us_per_image"] for f in each] for each in figures[dtype].values())
        times = (f"{medians(each)['cpu_us_per_image']:,.0f}" for each in figures[dtype].values())
        return [dtype, *times, f"{median_ratio(theirs, ours):.1f}x"]

    header = ["Images", "read_shards", "read_webdataset", "Gain"]
    report = {**new_report([workload], rounds=args.rounds), "rounds": figures}
    section = table("CPU microseconds an image", header, map(line, figures))
    publish(output_folder(args), "ray_data", report, [section])
