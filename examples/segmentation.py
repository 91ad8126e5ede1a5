"""Train a tiny segmentation model, on images whose masks follow their augmentation.

Your own shards need a .jpg and a .png mask in each sample, with 255 for "ignore". Without any,
some are made.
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

import pyshard
from pyshard import transforms as T

COLOURS = ("grey", "red", "green", "blue")  # The first is the ground's.
IGNORE = 255


def make_shard(path: Path, samples: int = 256) -> None:
    """Discs, each with its colour's number in the mask."""
    draw = random.Random(0)
    with tarfile.open(path, "w") as tar:
        for number in range(samples):
            size = draw.randint(90, 140), draw.randint(90, 140)
            image, mask = PIL.Image.new("RGB", size, COLOURS[0]), PIL.Image.new("L", size)
            for label in draw.choices(range(1, len(COLOURS)), k=5):
                x, y = map(draw.randrange, size)
                for picture, ink in ((image, COLOURS[label]), (mask, label)):
                    PIL.ImageDraw.Draw(picture).ellipse((x - 20, y - 20, x + 20, y + 20), ink)
            for picture, field, kind in ((image, "jpg", "JPEG"), (mask, "png", "PNG")):
                picture.save(data := io.BytesIO(), kind)
                info = tarfile.TarInfo(f"{number:06}.{field}")
                info.size = len(data.getvalue())
                tar.addfile(info, io.BytesIO(data.getvalue()))


def train(shards: list[str], classes: int, epochs: int, cache_dir: str | None = None) -> None:
    steps = [
        T.ScaleJitter((96, 96), (0.5, 2.0)),
        T.RandomRotation(15, T.InterpolationMode.BILINEAR),
        T.RandomCrop(64, pad_if_needed=True),
        T.RandomHorizontalFlip(),
        T.ColorJitter(0.2, 0.2),
        T.ToTensor(),
        T.Normalize([0.5], [0.25]),
    ]
    fields = {
        "image": pyshard.Image("jpg", transform=steps),
        "mask": pyshard.Mask("png", follow="image", fill=IGNORE),
    }
    loader = pyshard.Loader(
        pyshard.ShardDataset(shards, fields, cache_dir=cache_dir), 16, shuffle=True
    )

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, classes, 1))
    optimizer = torch.optim.Adam(model.to(device).parameters(), 0.02)
    for epoch in range(epochs):
        right = counted = 0
        for batch in loader:
            images, masks = (batch[name].to(device, non_blocking=True) for name in fields)
            scores = model(images)
            loss = nn.functional.cross_entropy(scores, masks, ignore_index=IGNORE)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            right += int((scores.argmax(1) == masks).sum())
            counted += int((masks != IGNORE).sum())
        print(f"epoch {epoch}: {right / counted:.1%} of the pixels are right")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", nargs="*", help="tars, folders or patterns")
    parser.add_argument("--classes", type=int, default=21, help="of your own shards")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    if args.shards:
        train(args.shards, args.classes, args.epochs)
        return
    with tempfile.TemporaryDirectory() as folder:
        make_shard(Path(folder, "00000.tar"))
        train([folder], len(COLOURS), args.epochs, cache_dir=folder)


if __name__ == "__main__":
    main()
