"""Train a tiny denoiser on aspect buckets, with SDXL's conditioning on size and crop.

Your own shards need an image in each sample. Without any, some are made.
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


def make_shard(path: Path, samples: int = 256) -> None:
    """Discs on plain ground, in pictures of many ratios."""
    draw = random.Random(0)
    with tarfile.open(path, "w") as tar:
        for number in range(samples):
            ground, disc = (tuple(draw.choices(range(256), k=3)) for _ in range(2))
            image = PIL.Image.new("RGB", (draw.randint(90, 200), draw.randint(90, 200)), ground)
            PIL.ImageDraw.Draw(image).ellipse((20, 20, 80, 80), disc)
            image.save(jpeg := io.BytesIO(), "JPEG")
            info = tarfile.TarInfo(f"{number:06}.jpg")
            info.size = jpeg.tell()
            tar.addfile(info, io.BytesIO(jpeg.getvalue()))


class Denoiser(nn.Module):
    """It takes any shape, and six numbers: the original size, the crop's corner and the target."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.condition = nn.Linear(6, width)
        self.first, self.last = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, 3, 3, padding=1)

    def forward(self, noisy: torch.Tensor, conditioning: torch.Tensor) -> torch.Tensor:
        shift = self.condition(conditioning / 1024)[:, :, None, None]
        noise: torch.Tensor = self.last(nn.functional.silu(self.first(noisy) + shift))
        return noise


def train(shards: list[str], side: int, epochs: int, cache_dir: str | None = None) -> None:
    shapes = T.aspect_shapes(side * side, step=side // 8)
    # The flip comes first, so that the crop's corner is that in the flipped image, as in SDXL.
    steps = [
        T.RandomHorizontalFlip(),
        T.ResizeToBucket(shapes),
        T.ToTensor(),
        T.Normalize([0.5], [0.5]),
    ]
    fields = {
        "image": pyshard.Image(transform=steps, exif_orientation=True),
        "size": pyshard.Size(exif_orientation=True),
        "geometry": pyshard.Geometry("image"),
    }
    buckets = pyshard.buckets(pyshard.ShardDataset(shards, fields, cache_dir=cache_dir), "image")
    print(buckets.counts())
    loader = pyshard.Loader(buckets, 8, shuffle=True)

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Denoiser().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    losses = []
    for _ in range(epochs):
        for batch in loader:
            images = batch["image"].to(device, non_blocking=True)
            conditioning = torch.cat([batch["size"], batch["geometry"][:, 2:6]], 1).to(device)
            noise = torch.randn_like(images)
            loss = nn.functional.mse_loss(model(images + noise, conditioning), noise)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            losses.append(loss.item())
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} in {len(losses)} steps")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", nargs="*", help="tars, folders or patterns")
    parser.add_argument("--side", type=int, default=64, help="of the square bucket; SDXL's is 1024")
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    if args.shards:
        train(args.shards, args.side, args.epochs)
        return
    with tempfile.TemporaryDirectory() as folder:
        make_shard(Path(folder, "00000.tar"))
        train([folder], args.side, args.epochs, cache_dir=folder)


if __name__ == "__main__":
    main()
