"""Runs a pretrained model on photographs through its own transform, on PIL and in pyshard."""

from __future__ import annotations

import argparse
import sys
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import PIL.Image
import timm
import timm.data
import torch
from tqdm import tqdm

import pyshard


def from_timm(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    model = timm.create_model(name, pretrained=True).eval()
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def from_hugging_face(name: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(name).eval()
    # Called from Python, the step only calls the processor.
    step = pyshard.transforms.Processor(AutoImageProcessor.from_pretrained(name))
    return lambda batch: model(batch).logits, step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--images",
        type=Path,
        required=True,
        metavar="DIR",
        help="ImageNet JPEGs whose names start with their synset, as n01440764_tench.JPEG",
    )
    parser.add_argument(
        "--model",
        default="resnet50.a1_in1k",
        help="timm's name for it, or Hugging Face's, with a slash",
    )
    args = parser.parse_args()

    classes = {name: n for n, name in enumerate(timm.data.ImageNetInfo().label_names())}
    photos = sorted(p for p in args.images.iterdir() if p.suffix.lower() in (".jpg", ".jpeg"))
    if not photos or not all(photo.name[:9] in classes for photo in photos):
        sys.exit(f"{args.images} must hold JPEGs whose names start with an ImageNet synset")
    labels = torch.tensor([classes[photo.name[:9]] for photo in photos])
    model, transform = (from_hugging_face if "/" in args.model else from_timm)(args.model)

    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        with tarfile.open(Path(folder, "photos.tar"), "w", dereference=True) as tar:
            for number, photo in enumerate(photos):
                tar.add(photo, f"{number}.jpg")
        fields = pyshard.Image(transform=transform, native=True), pyshard.Key()
        dataset = pyshard.ShardDataset(folder, fields, cache_dir=folder)
        pairs, largest = [], 0.0
        for ours, keys in tqdm(pyshard.Loader(dataset, 25), unit="batch"):
            images = (PIL.Image.open(photos[int(key)]).convert("RGB") for key in keys)
            theirs = torch.stack([transform(image) for image in images])
            largest = max(largest, float((ours - theirs).abs().max()))
            pairs.append(torch.stack([model(batch).argmax(1) for batch in (theirs, ours)]))

    by_pil, by_pyshard = torch.cat(pairs, dim=1)
    print(f"{args.model} on {len(photos)} photographs")
    print(f"top-1 through PIL:      {(by_pil == labels).float().mean():.1%}")
    print(f"top-1 through pyshard:  {(by_pyshard == labels).float().mean():.1%}")
    print(f"predictions that differ: {int((by_pil != by_pyshard).sum())}")
    print(f"largest difference between inputs: {largest:.1e}")
