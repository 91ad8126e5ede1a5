"""The transforms and the measurement of the suite augment."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import open_clip
import timm.data
import torch
from torchvision import transforms as V

from bench.contenders import with_pyshard, with_webdataset
from bench.data.task import BATCH_SIZE, CROP, MEAN, STD, Task
from bench.harness.isolation import MeasurementError
from bench.harness.measure import rates
from pyshard.transforms import Views


def _trivial_augment() -> Any:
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


def _dino() -> Any:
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
    return Views(large + [view(96, (0.05, 0.4), blur=0.5)] * 8)


TRANSFORMS: dict[str, Callable[[], Any]] = {
    "open_clip": lambda: open_clip.image_transform(CROP, is_train=True),
    "timm": lambda: timm.data.create_transform(CROP, is_training=True),
    "trivial-augment": _trivial_augment,
    "dino": _dino,
}
STREAMS = {"pyshard": with_pyshard.loader, "webdataset": with_webdataset.stream}


def versions() -> dict[str, Any]:
    others = {"open_clip": open_clip.__version__, "timm": timm.__version__}
    return {**with_pyshard.versions(), **with_webdataset.versions(), **others}


def measure(loader: str, transform: str, task: Task, seconds: float) -> dict[str, float]:
    batches = STREAMS[loader](task, TRANSFORMS[transform]())
    images = next(batches)[0]
    sides = [CROP] * 2 + [96] * 8 if transform == "dino" else [CROP]
    found = [(view.shape, view.dtype) for view in (images if transform == "dino" else [images])]
    if found != [((BATCH_SIZE, 3, side, side), torch.float32) for side in sides]:
        raise MeasurementError(f"{loader} gave {found}")
    del images
    return rates(batches, task.threads, seconds)
