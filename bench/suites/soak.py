"""Runs many epochs over shards with 1% bad samples, with early breaks and forks.

Prints memory, threads and descriptors after each epoch, and fails unless they stay flat.
"""

from __future__ import annotations

import argparse
import io
import itertools
import logging
import os
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import PIL.Image
import psutil

import pyshard
from bench.data.generated import generated_jpeg
from bench.data.task import BATCH_SIZE, CROP
from bench.harness.options import positive
from bench.harness.summary import table
from bench.harness.usage import memory_bytes
from pyshard import transforms as T

SHARDS = 8
ALLOWED_GROWTH_MB = 20


def write_shards(folder: Path, samples: int) -> None:
    images = [generated_jpeg(seed) for seed in range(16)]
    for format in ("PNG", "WEBP", "GIF"):
        PIL.Image.open(io.BytesIO(images[0])).save(buffer := io.BytesIO(), format)
        images.append(buffer.getvalue())
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w") as tar:
            for n in range(shard, samples, SHARDS):
                image = images[n % len(images)]
                members = {"jpg": image, "txt": b"a caption"}
                if n % 100 == 0:
                    damage = [
                        ("jpg", image[: len(image) // 2]),
                        ("jpg", b"<html>"),
                        ("txt", b"\xff"),
                    ]
                    members.update([damage[n // 100 % len(damage)]])
                for field, data in members.items():
                    info = tarfile.TarInfo(f"{n}.{field}")
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))


def one_epoch(loader: pyshard.Loader, epoch: int) -> int:
    """Breaks off a pass, then takes a whole one, forking as it goes. Returns the valid samples."""
    loader.set_epoch(epoch)
    for _ in itertools.islice(loader, epoch % 4 + 1):
        pass
    valid = 0
    for step, (_, _, flags) in enumerate(loader):
        valid += int(flags.sum())
        if step % 8 == 0:
            if (child := os.fork()) == 0:
                try:
                    os._exit(0 if len(loader.dataset[[0, 1, 2]][1]) == 3 else 1)
                finally:
                    os._exit(1)
            if os.waitpid(child, 0)[1] != 0:
                sys.exit("a forked child could not read a batch")
    return valid


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=positive, default=20)
    parser.add_argument("--samples", type=positive, default=2000)
    args = parser.parse_args()
    logging.getLogger("pyshard").setLevel(logging.ERROR)

    process, rows = psutil.Process(), []
    with tempfile.TemporaryDirectory() as folder:
        write_shards(Path(folder), args.samples)
        steps = [T.RandomResizedCrop(CROP), T.RandomHorizontalFlip(), T.ToTensor()]
        fields = pyshard.Image(transform=steps), pyshard.Text(), pyshard.Valid()
        dataset = pyshard.ShardDataset(folder, fields, on_error="replace", cache_dir=folder)
        loader = pyshard.Loader(dataset, BATCH_SIZE, shuffle=True)
        for epoch in range(args.epochs):
            replaced = args.samples - one_epoch(loader, epoch)
            if replaced != len(range(0, args.samples, 100)):
                sys.exit(f"{replaced} samples were replaced in epoch {epoch}")
            time.sleep(0.05)  # A thread that has been joined can linger in /proc.
            megabytes = round(memory_bytes() / 1e6)
            rows.append([epoch, replaced, megabytes, process.num_threads(), process.num_fds()])

    print(table("After each epoch", ["Epoch", "Replaced", "MB", "Threads", "Descriptors"], rows))
    early, late = rows[: len(rows) // 2 + 1], rows[len(rows) // 2 :]
    for column, what, allowed in (
        (2, "memory", ALLOWED_GROWTH_MB),
        (3, "threads", 0),
        (4, "descriptors", 0),
    ):
        if max(row[column] for row in late) > max(row[column] for row in early) + allowed:
            sys.exit(f"{what} grew")
