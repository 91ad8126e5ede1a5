"""Encode images to latents on any number of ranks, and then train from those.

    torchrun --nproc-per-node 2 examples/write_latents.py 'laion/*.tar' --out latents

Your own shards need an image and a caption in each sample. Without any, some are made.
"""

import argparse
import os
import random
from pathlib import Path

import PIL.Image
import torch
import torch.distributed as dist
import torch.distributed.nn  # Before the group is made: see imagenet_ddp.py.
from torch import nn

import pyshard
from pyshard import transforms as T


def make_shards(folder: Path, samples: int = 101) -> None:
    draw = random.Random(0)
    with pyshard.Writer(folder, shard_samples=40) as writer:
        for number in range(samples):
            colour = tuple(draw.choices(range(256), k=3))
            image = PIL.Image.new("RGB", (96, 72), colour)
            writer.write(f"{number:06}", {"jpg": image, "txt": f"the colour {colour}"})


@torch.no_grad()
def encode(shards: str, folder: Path, device: torch.device) -> None:
    """Each rank writes shards of its own. Padding is not valid, so each sample is written once."""
    torch.manual_seed(0)
    encoder = nn.Conv2d(3, 4, 8, stride=8).to(device)  # In place of a pretrained autoencoder.
    image = pyshard.Image(transform=[T.Resize(64), T.CenterCrop(64), T.ToTensor()])
    dataset = pyshard.ShardDataset(shards, (image, pyshard.Key(), pyshard.Valid()))
    with pyshard.Writer(folder) as writer:
        for images, keys, valid in pyshard.Loader(dataset, 16, device=device):
            latents = encoder(images).bfloat16().cpu()
            for key, latent, is_valid in zip(keys, latents, valid.tolist(), strict=True):
                if is_valid:
                    writer.write(key, {"safetensors": latent})


def train(shards: str, folder: Path, device: torch.device) -> list[float]:
    """It reads the captions from the first shards, and none of their images."""
    latent = pyshard.Joined(folder, pyshard.Array("safetensors"))
    dataset = pyshard.ShardDataset(shards, {"latent": latent, "caption": "txt"})
    model: nn.Module = nn.Conv2d(4, 4, 3, padding=1).to(device)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.02), []
    loader = pyshard.Loader(dataset, 8, shuffle=True, device=device)
    for _ in range(5):
        for batch in loader:
            clean = batch["latent"].float()
            loss = (model(clean + 0.3 * torch.randn_like(clean)) - clean).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", nargs="?", help="a pattern, in quotes")
    parser.add_argument("--out", type=Path, required=True, help="a new folder, for the latents")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if "RANK" in os.environ:
        dist.init_process_group()
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    wait_for_all = dist.barrier if dist.is_initialized() else lambda: None

    shards = args.shards or str(args.out / "images")
    if is_first and not args.shards:
        make_shards(Path(shards))
    wait_for_all()
    encode(shards, args.out, device)
    wait_for_all()
    losses = train(shards, args.out, device)
    if is_first:
        print(f"{len(pyshard.ShardDataset(args.out))} latents are in {args.out}")
        print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} in {len(losses)} steps")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
