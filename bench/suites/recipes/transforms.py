"""Transforms as people write them. Each function imports the optional package that it needs."""

from __future__ import annotations

import random
from typing import Any

import torch
from PIL import Image, ImageFilter
from torchvision import transforms as V
from torchvision.transforms import v2

from bench.data.task import CROP, MEAN, STD
from pyshard import transforms as T


class UserBlur:
    def __call__(self, image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


class PixelValues:
    """Calls a transformers image processor as a dataset would."""

    def __init__(self, processor: Any) -> None:
        self.processor = processor

    def __call__(self, image: Image.Image) -> Any:
        return self.processor(image, return_tensors="pt")["pixel_values"][0]


def for_pyshard(transform: Any) -> Any:
    """The transform itself, unless it calls a processor and this build has a step for those."""
    step = getattr(T, "Processor", None)
    return step(transform.processor) if step and isinstance(transform, PixelValues) else transform


def _normalised(*steps: Any) -> Any:
    return V.Compose([*steps, V.ToTensor(), V.Normalize(MEAN, STD)])


def _crop_and_flip(side: int = CROP) -> list[Any]:
    return [V.RandomResizedCrop(side), V.RandomHorizontalFlip()]


def plain() -> Any:
    return _normalised(*_crop_and_flip())


def to_1024() -> Any:
    crop = V.RandomResizedCrop(1024, interpolation=V.InterpolationMode.BICUBIC)
    return _normalised(crop, V.RandomHorizontalFlip())


def deit() -> Any:
    import timm.data

    return timm.data.create_transform(
        CROP,
        is_training=True,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )


def v2_tensor() -> Any:
    return v2.Compose(
        [
            v2.ToImage(),
            v2.RandomResizedCrop(CROP, antialias=True),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(MEAN, STD),
        ]
    )


def autoaugment() -> Any:
    return _normalised(*_crop_and_flip(), V.AutoAugment())


def warps() -> Any:
    return _normalised(
        V.RandomResizedCrop(CROP),
        V.RandomRotation(15),
        V.RandomAffine(10, translate=(0.1, 0.1), scale=(0.9, 1.1)),
        V.RandomPerspective(),
    )


def vit_processor() -> Any:
    import transformers

    return PixelValues(transformers.ViTImageProcessor())


def lambda_last() -> Any:
    return V.Compose([*_crop_and_flip(256), V.ToTensor(), V.Lambda(lambda x: x * 2 - 1)])


def lambda_first() -> Any:
    return _normalised(V.Lambda(lambda image: image.convert("RGB")), *_crop_and_flip())


def user_blur() -> Any:
    return _normalised(*_crop_and_flip(), UserBlur(), V.ColorJitter(0.4, 0.4, 0.2, 0.1))


def open_clip_training() -> Any:
    import open_clip

    return open_clip.image_transform(CROP, is_train=True)


def timm_training() -> Any:
    import timm.data

    return timm.data.create_transform(CROP, is_training=True)


def trivial_augment() -> Any:
    """torchvision's own recipe for its best ImageNet weights."""
    return V.Compose(
        [
            V.RandomResizedCrop(CROP),
            V.RandomHorizontalFlip(),
            V.TrivialAugmentWide(interpolation=V.InterpolationMode.BILINEAR),
            V.ToTensor(),
            V.Normalize(MEAN, STD, inplace=True),
        ]
    )


def dino() -> Any:
    def view(size: int, scale: tuple[float, float], blur: float, solarize: float = 0) -> Any:
        return V.Compose(
            [
                V.RandomResizedCrop(size, scale, interpolation=V.InterpolationMode.BICUBIC),
                V.RandomHorizontalFlip(),
                V.RandomApply([V.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
                V.RandomGrayscale(0.2),
                V.RandomApply([V.GaussianBlur(9)], blur),
                V.RandomSolarize(128, solarize),
                V.ToTensor(),
                V.Normalize(MEAN, STD, inplace=True),
            ]
        )

    large = [view(CROP, (0.4, 1), blur=1), view(CROP, (0.4, 1), blur=0.1, solarize=0.2)]
    return T.Views(large + [view(96, (0.05, 0.4), blur=0.5)] * 8)
