"""Several ranks read from a bucket and the Hub, through expiring keys, outages, 429s and resets.

It fails unless every sample arrives once an epoch, and threads, descriptors and memory stay flat.
"""

from __future__ import annotations

import argparse
import io
import multiprocessing
import os
import random
import sys
import tarfile
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import psutil

from bench.harness.options import positive
from bench.harness.summary import table
from bench.suites.weather.clouds import serving

SHARDS, EACH, BYTES = 16, 128, 30_000
# What the later half of the epochs may have beyond the earlier. A pool of 32 fills at its own pace,
# and a leak of one for each fault would come to hundreds.
ALLOWED = {"MB": 30, "Threads": 4, "Descriptors": 32}
KEYS = """import datetime, json, sys, time
end = int(time.time() + float(sys.argv[1]))
expiry = datetime.datetime.fromtimestamp(end, datetime.timezone.utc).isoformat()
keys = dict(AccessKeyId=f"K{end}", SecretAccessKey="dummy", SessionToken="dummy")
print(json.dumps(dict(Version=1, Expiration=expiry, **keys)))
"""


def payload(number: int) -> bytes:
    return random.Random(number).randbytes(BYTES)


def write_shards(folder: Path) -> None:
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w") as tar:
            for n in range(shard * EACH, (shard + 1) * EACH):
                for field, data in (("bin", payload(n)), ("cls", b"%d" % n)):
                    info = tarfile.TarInfo(f"{n}.{field}")
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))


def point_at(url: str, folder: Path, key_seconds: float) -> None:
    """The ranks inherit this, and nothing of the machine's own clouds."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "HF_")) or name.lower().endswith("_proxy"):
            del os.environ[name]
    (folder / "keys.py").write_text(KEYS)
    process = f"{sys.executable} -S {folder / 'keys.py'} {key_seconds}"
    (folder / "aws").write_text(
        f"[default]\nendpoint_url = {url}\ncredential_process = {process}\n"
    )
    os.environ.update(
        dict.fromkeys(("HOME", "TMPDIR", "HF_HOME", "PYSHARD_CACHE_DIR"), str(folder)),
        AWS_CONFIG_FILE=str(folder / "aws"),
        AWS_EC2_METADATA_DISABLED="true",
        HF_ENDPOINT=url,
    )


def one_rank(rank: int, ranks: int, orders: Any) -> None:
    """For each epoch that it is told, it answers with the samples' numbers and its own size."""
    import pyshard

    warnings.filterwarnings("ignore", ".*remote shards have no index")
    half = SHARDS // 2
    shards = f"s3://data/{{0..{half - 1}}}.tar::hf://datasets/me/data/{{{half}..{SHARDS - 1}}}.tar"
    dataset = pyshard.ShardDataset(shards, ("cls", pyshard.Bytes("bin"), pyshard.Valid()))
    shuffle = pyshard.Blocks(run=8, window=16)
    loader = pyshard.Loader(dataset, 16, shuffle=shuffle, rank=rank, world_size=ranks)
    process = psutil.Process()
    while (epoch := orders.recv()) is not None:
        loader.set_epoch(epoch)
        numbers, threads = [], 0
        for labels, contents, valid in loader:
            if contents != list(map(payload, labels.tolist())):
                sys.exit("a sample has another's bytes")
            numbers += labels[valid].tolist()
            threads = max(threads, process.num_threads())
        orders.send((numbers, process.memory_info().rss // 10**6, threads, process.num_fds()))


def run_epochs(ranks: int, seconds: float) -> list[list[int]]:
    """After each: the second, and the largest rank's memory, threads and descriptors."""
    context, start = multiprocessing.get_context("spawn"), time.monotonic()
    pipes = []
    for rank in range(ranks):
        ours, theirs = context.Pipe()
        context.Process(target=one_rank, args=(rank, ranks, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    rows: list[list[int]] = []
    while len(rows) < 2 or time.monotonic() < start + seconds:
        for pipe in pipes:
            pipe.send(len(rows))
        try:
            shares, *sizes = zip(*(pipe.recv() for pipe in pipes), strict=True)
        except EOFError:
            sys.exit(f"a rank failed in epoch {len(rows)}; see above")
        if sorted(n for share in shares for n in share) != list(range(SHARDS * EACH)):
            sys.exit(f"epoch {len(rows)} did not give every sample once")
        rows.append([round(time.monotonic() - start), *map(max, sizes)])
    for pipe in pipes:
        pipe.send(None)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--ranks", type=positive, default=3)
    parser.add_argument("--key-seconds", type=positive, default=60, help="for which keys last")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name, serving(Path(name), args.key_seconds) as clouds:
        write_shards(clouds.folder)
        point_at(clouds.url, clouds.folder, args.key_seconds)
        rows = run_epochs(args.ranks, 60 * args.minutes)
    halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    early, late = ([max(column) for column in zip(*half, strict=True)] for half in halves)
    title = f"The most in any rank, over {len(rows)} whole epochs"
    print(
        table(title, ["Epochs", "Until second", *ALLOWED], [["Earlier", *early], ["Later", *late]])
    )
    print("\n" + table("What the servers did", ["", "Times"], clouds.counts.most_common()))
    for (what, allowed), before, after in zip(ALLOWED.items(), early[1:], late[1:], strict=True):
        if after > before + allowed:
            sys.exit(f"{what} grew from {before} to {after}")
