"""Train a small classifier on any number of GPUs. Run it again to resume where it stopped.

    torchrun --nproc-per-node 8 imagenet_ddp.py 'train/*.tar' 'val/*.tar' --out runs/first

Each sample needs an image and a .cls member.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# If torch first imports this after the process group is made, it keeps the group for good, and
# gloo's threads can then abort the process as it exits.
import torch.distributed.nn
from torch import nn

import pyshard
from pyshard import transforms as T

TO_FLOAT = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]


def make_loaders(args: argparse.Namespace) -> tuple[pyshard.Loader, pyshard.Loader]:
    augment = [T.RandomResizedCrop(args.size), T.RandomHorizontalFlip(), *TO_FLOAT]
    center = [T.Resize(args.size * 8 // 7), T.CenterCrop(args.size), *TO_FLOAT]
    train = pyshard.ShardDataset(args.train, (pyshard.Image(transform=augment), "cls"))
    val = pyshard.ShardDataset(args.val, (pyshard.Image(transform=center), "cls", pyshard.Valid()))
    return (
        pyshard.Loader(train, args.batch_size, shuffle=True, drop_last=True),
        pyshard.Loader(val, args.batch_size),
    )


def make_model(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 32, 4, stride=4),
        nn.GELU(),
        nn.Conv2d(32, 64, 3, stride=2),
        nn.GELU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, classes),
    )


@torch.no_grad()
def evaluate(model: nn.Module, loader: pyshard.Loader, device: torch.device) -> list[int]:
    """How many samples are classified correctly, and of how many, over all ranks."""
    model.eval()
    totals = torch.zeros(2, dtype=torch.int64, device=device)
    for batch in loader:
        images, labels, valid = (part.to(device, non_blocking=True) for part in batch)
        correct = model(images).argmax(1) == labels
        totals += torch.stack([(correct & valid).sum(), valid.sum()])  # Padding is not valid.
    dist.all_reduce(totals)
    return totals.tolist()


def train(args: argparse.Namespace, device: torch.device) -> None:
    train_loader, val_loader = make_loaders(args)
    torch.manual_seed(0)
    model = make_model(args.classes).to(device)
    criterion = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": train_loader}
    checkpoint = args.out / "last.pt"

    def save() -> None:
        if dist.get_rank() == 0:  # The loader's state is the same on every rank.
            args.out.mkdir(parents=True, exist_ok=True)
            partial = checkpoint.with_suffix(".partial")
            torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
            partial.replace(checkpoint)

    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    parallel = nn.parallel.DistributedDataParallel(model)
    for epoch in range(train_loader.state_dict()["epoch"], args.epochs):
        train_loader.set_epoch(epoch)
        model.train()
        for step, batch in enumerate(train_loader, 1):
            images, labels = (part.to(device, non_blocking=True) for part in batch)
            optimizer.zero_grad()
            criterion(parallel(images), labels).backward()
            optimizer.step()
            if step % args.save_every == 0:
                save()
        save()
        correct, total = evaluate(model, val_loader, device)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: {correct} of {total} correct", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small classifier under torchrun.")
    parser.add_argument("train", help="shards: a folder, glob or brace pattern")
    parser.add_argument("val")
    parser.add_argument("--out", type=Path, default=Path("runs/imagenet"))
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=128, help="on each rank")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_arguments()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    train(arguments, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    dist.barrier()  # In torch 2.2, gloo can deadlock if it is destroyed right after an all_reduce.
    dist.destroy_process_group()
