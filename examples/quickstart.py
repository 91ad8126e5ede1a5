"""Train a small classifier for a few steps, on made-up shards or on your own.

Your own shards need an image and a .cls label in each sample.
"""

import argparse
import io
import random
import tarfile
import tempfile
from pathlib import Path

import PIL.Image
import PIL.ImageDraw
import torch
from torch import nn
from tqdm import tqdm

import pyshard
from pyshard import transforms as T

BATCH_SIZE = 32
COLOURS = ("red", "green", "blue", "yellow")


def make_shards(folder: Path, shards: int = 4, samples: int = 128) -> None:
    """Pictures of discs, labelled by their colour, in plain tars."""
    draw = random.Random(0)
    for shard in range(shards):
        with tarfile.open(folder / f"{shard:05}.tar", "w") as tar:
            for sample in range(samples):
                label = draw.randrange(len(COLOURS))
                image = PIL.Image.new("RGB", (draw.randint(200, 320), 240), "grey")
                for _ in range(12):
                    x, y = draw.randrange(image.width), draw.randrange(image.height)
                    PIL.ImageDraw.Draw(image).ellipse(
                        (x - 30, y - 30, x + 30, y + 30), COLOURS[label]
                    )
                image.save(jpeg := io.BytesIO(), "JPEG")
                for field, data in (("jpg", jpeg.getvalue()), ("cls", b"%d" % label)):
                    info = tarfile.TarInfo(f"{shard:05}{sample:04}.{field}")
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))


def train(shards: list[str], steps: int, classes: int, cache_dir: str | None = None) -> None:
    augment = [
        T.RandomResizedCrop(64),
        T.RandomHorizontalFlip(),
        T.ToTensor(),
        T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
    dataset = pyshard.ShardDataset(
        shards, {"image": pyshard.Image(transform=augment), "label": "cls"}, cache_dir=cache_dir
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
    if args.shards:
        try:
            train(args.shards, args.steps, args.classes)
        except pyshard.ShardError as error:
            raise SystemExit(f"error: {error}") from None
        return
    with tempfile.TemporaryDirectory() as folder:
        make_shards(Path(folder))
        train([folder], args.steps, len(COLOURS), cache_dir=folder)


if __name__ == "__main__":
    main()
