"""Train a small classifier for a few steps, on your own shards or on made-up ones.

Your own shards need an image and a .cls label in each sample. Without any, it makes the folder
demo/, which the manual's examples read too.
"""

import argparse

import demo_data
import torch
from torch import nn
from tqdm import tqdm

import pyshard
from pyshard import transforms as T

BATCH_SIZE = 32


def train(shards: list[str], steps: int, classes: int) -> None:
    augment = [
        T.RandomResizedCrop(64),
        T.RandomHorizontalFlip(),
        T.ToTensor(),
        T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    dataset = pyshard.ShardDataset(
        shards, {"image": pyshard.Image(transform=augment), "label": "cls"}
    )
    print(dataset)
    loader = pyshard.Loader(dataset, BATCH_SIZE, shuffle=True, samples_per_epoch=steps * BATCH_SIZE)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(
        nn.Conv2d(3, 16, 5, stride=4),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, classes),
    ).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    losses = []
    for batch in (bar := tqdm(loader, unit="batch")):
        if batch["label"].max() >= classes:
            raise SystemExit(f"there is a label of {batch['label'].max()}; raise --classes")
        images, labels = (batch[name].to(device, non_blocking=True) for name in ("image", "label"))
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
        bar.set_postfix(loss=f"{losses[-1]:.3f}")
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} in {len(losses)} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", nargs="*", help="tars, folders or patterns; else some are made")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--classes", type=int, default=1000, help="of your own shards")
    args = parser.parse_args()
    if not args.shards:
        demo_data.make()
        args.shards, args.classes = ["demo/shards"], len(demo_data.COLOURS)
    try:
        train(args.shards, args.steps, args.classes)
    except pyshard.ShardError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
