"""Run on two ranks by torchrun. Each rank writes down what it was given."""

import json
import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # Before the group is made: see examples/imagenet_ddp.py.
import write_latents

import pyshard
import seams
from ordering import LABELS, WAYS, flat, labels, make


def main():
    # Only the process group tells the rank here, as under Lightning, and it comes last.
    launched = {name: os.environ.pop(name) for name in ("RANK", "WORLD_SIZE")}
    rank = int(launched["RANK"])
    torch.manual_seed(rank)
    multiprocessing.set_forkserver_preload([seams.iterable_module.__name__])
    dataset = pyshard.ShardDataset("shards", LABELS)
    loaders = {way: make(way, dataset, 4)[0] for way in WAYS}
    for method in ("fork", "spawn", "forkserver"):
        options = {"multiprocessing_context": method}
        loaders[method] = make("iterable", dataset, 4, workers=1, outer_options=options)[0]
    early = len(loaders["loader"])
    dist.init_process_group("gloo", rank=rank, world_size=2)

    report = {"steps before the group": early, "hash": hash("pyshard")}
    report["labels"] = {name: labels(loader) for name, loader in loaders.items()}
    report["state"] = loaders["loader"].state_dict()
    if rank == 0:
        report["alone"] = flat(labels(pyshard.Loader(dataset, 4, rank=0, world_size=1)))
    Path(f"rank{rank}.json").write_text(json.dumps(report))
    sys.argv = ["write_latents.py", "--out", "latents"]
    write_latents.main()  # It ends the group.


if __name__ == "__main__":
    main()
