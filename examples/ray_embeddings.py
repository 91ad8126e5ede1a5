"""Compute an embedding for each image with Ray Data, and store them as Parquet.

    python examples/ray_embeddings.py 'laion/*.tar' --out embeddings --model resnet50.a1_in1k

Without --model, a small untrained network stands in for one of timm's.
"""

import argparse
from pathlib import Path
from typing import Any

import ray
import torch
from torch import nn

import pyshard
import pyshard.ray
from pyshard import transforms as T


def load_model(name: str | None) -> tuple[nn.Module, Any]:
    """Return a model that gives embeddings, and its image transform."""
    if name is None:
        torch.manual_seed(0)  # Each of Ray's actors must get the same weights.
        layers = nn.Conv2d(3, 16, 8, stride=8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(*layers), [T.Resize(64), T.CenterCrop(64), T.ToTensor()]
    import timm

    model = timm.create_model(name, pretrained=True, num_classes=0)
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


class Embed:
    def __init__(self, name: str | None) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = load_model(name)[0].to(self.device).eval()

    @torch.inference_mode()
    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        images = torch.tensor(batch["image"], device=self.device)
        return {"key": batch["key"], "embedding": self.model(images).cpu().numpy()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", help="a pattern, in quotes")
    parser.add_argument("--out", type=Path, required=True, help="a folder that all nodes share")
    parser.add_argument("--model", help="the name of one of timm's pretrained models")
    args = parser.parse_args()

    image = pyshard.Image(transform=load_model(args.model)[1])
    dataset = pyshard.ShardDataset(args.shards, {"image": image, "key": pyshard.Key()})
    samples = pyshard.ray.read_shards(dataset)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    embeddings = samples.map_batches(
        Embed,
        fn_constructor_args=(args.model,),
        batch_size=64,
        num_gpus=min(gpus, 1),
        compute=ray.data.ActorPoolStrategy(size=max(gpus, 1)),
    )
    embeddings.write_parquet(str(args.out.resolve()))
    print(f"The embeddings are in {args.out}")


if __name__ == "__main__":
    main()
