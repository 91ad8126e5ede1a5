"""Trains on the shards in the first argument, and resumes if the folder has a checkpoint."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import pyshard

CHECKPOINT, SAVED_STEP, LAST_STEP = Path("checkpoint.pt"), 3, 5


def disagree(dataset, rank):
    """Return the error that this rank gets when each rank has a seed of its own."""
    try:
        for _ in pyshard.Loader(dataset, 1, shuffle=True, seed=rank):
            time.sleep(0.02)
    except ValueError as error:
        return str(error)
    return None


def main(shards):
    dist.init_process_group("gloo")
    rank, is_resumed = dist.get_rank(), CHECKPOINT.exists()
    image = pyshard.Image(transform=pyshard.transforms.RandomResizedCrop(4))
    dataset = pyshard.ShardDataset(shards, (image, "cls"))
    loader = pyshard.Loader(dataset, 8 // dist.get_world_size(), shuffle=True)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(48, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-7)
    parts = {"model": model, "loader": loader}
    if is_resumed:
        for name, state in torch.load(CHECKPOINT).items():
            parts[name].load_state_dict(state)

    report = {"batches": []}
    for step, (images, labels) in enumerate(loader, 1):
        optimizer.zero_grad()
        model(images.flatten(1).float()).square().mean().backward()
        optimizer.step()
        report["batches"].append(
            dict(zip(labels.tolist(), images.sum((1, 2, 3)).tolist(), strict=True))
        )
        if not is_resumed and (rank, step) == (0, SAVED_STEP):
            torch.save({name: part.state_dict() for name, part in parts.items()}, CHECKPOINT)
        if not is_resumed and step == LAST_STEP:
            break
    if not is_resumed:
        report["error"] = disagree(dataset, rank)
    Path("resumed.json" if is_resumed else f"rank{rank}.json").write_text(json.dumps(report))
    if not is_resumed:
        dist.barrier()
        if rank == 1:
            Path("ready").touch()
            time.sleep(600)
        dist.barrier()  # This fails when the other host is killed.


if __name__ == "__main__":
    main(sys.argv[1])
