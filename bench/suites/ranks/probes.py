"""The measurement of the suite ranks. Runs in a process forked by `isolation.Server`."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch.distributed as dist

from bench.contenders.with_pyshard import open_dataset, open_loader
from bench.data.task import Task
from bench.harness.isolation import MeasurementError
from bench.suites.ranks import recipe

WARM_UP_BATCHES = 6


def _pyshard(task: Task) -> Any:
    dataset = open_dataset(task, num_threads=task.threads, keys=True)
    return open_loader(dataset, task)


LOADERS = {"loader": _pyshard, "recipe": recipe.loader}


def measure(name: str, task: Task, *, ranks: int, samples: int, seconds: float) -> dict[str, float]:
    """Runs whole epochs on each rank of a gloo group, and counts the first epoch's keys."""
    rendezvous = Path(tempfile.mkdtemp(), "rendezvous")
    pending: list[Any] = []
    for rank in range(ranks):
        replies, reply = multiprocessing.Pipe(duplex=False)
        arguments = (reply, name, task, rendezvous, rank, ranks, seconds)
        multiprocessing.Process(target=_reply, args=arguments).start()
        reply.close()
        pending.append(replies)

    # The first failure ends the measurement, and with it any rank that waits for the failed one.
    shares = []
    while pending:
        ready: Any = wait(pending)[0]
        pending.remove(ready)
        error, share = ready.recv()
        if error:
            raise MeasurementError(error)
        shares.append(share)

    keys = [key for share in shares for key in share["keys"]]
    steps = [share["steps"] for share in shares]
    cpu_s, images = (sum(share[figure] for share in shares) for figure in ("cpu_s", "images"))
    return {
        "cpu_us_per_image": cpu_s / images * 1e6,
        "delivered": len(keys),
        "repeated": len(keys) - len(set(keys)),
        "lost": samples - len(set(keys)),
        "fewest_steps": min(steps),
        "most_steps": max(steps),
    }


def _reply(reply: Connection, *arguments: Any) -> None:
    try:
        reply.send((None, _rank(*arguments)))
    except Exception:
        reply.send((traceback.format_exc(), None))


def _rank(
    name: str, task: Task, rendezvous: Path, rank: int, ranks: int, seconds: float
) -> dict[str, Any]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", rendezvous.as_uri(), rank=rank, world_size=ranks)
    loader = LOADERS[name](task)
    for _ in itertools.islice(loader, WARM_UP_BATCHES):
        pass

    # The only collective, so uneven steps are reported instead of hanging.
    dist.barrier()
    epochs: list[list[Sequence[str]]] = []
    cpu_start, deadline = time.process_time(), time.perf_counter() + seconds
    while not epochs or time.perf_counter() < deadline:
        epochs.append([batch[-1] for batch in loader])
    return {
        "cpu_s": time.process_time() - cpu_start,
        "images": sum(len(keys) for epoch in epochs for keys in epoch),
        "keys": [key for keys in epochs[0] for key in keys],
        "steps": len(epochs[0]),
    }
