"""The rows of the suite recipes. They name their transforms, so reading them imports no torch."""

from __future__ import annotations

from dataclasses import dataclass

from bench.data.task import CROP

# The set-ups of webdataset. Ratios are against the faster one.
PEERS = ("webdataset", "pillow-simd")


@dataclass(frozen=True)
class Recipe:
    title: str
    transform: str  # the function in `transforms` that makes it
    workload: str = "imagenet"
    sides: tuple[int, ...] = (CROP,)  # of each view that it gives
    needs: tuple[str, ...] = ()  # modules beyond torchvision
    loader_options: tuple[tuple[str, object], ...] = ()


RECIPES = {
    "plain": Recipe("Random resized crop, flip, normalise", "plain"),
    "deit": Recipe("timm's DeiT: RandAugment, bicubic, erasing", "deit", needs=("timm.data",)),
    "v2-tensor": Recipe("torchvision v2, ToImage first", "v2_tensor"),
    "autoaugment": Recipe("AutoAugment", "autoaugment"),
    "warps": Recipe("Rotation, affine and perspective", "warps"),
    "vit-processor": Recipe(
        "ViTImageProcessor",
        "vit_processor",
        needs=("transformers.models.vit.image_processing_vit",),
    ),
    "lambda-last": Recipe("A lambda on the tensor, last; to 256", "lambda_last", "laion", (256,)),
    "lambda-first": Recipe("A lambda that converts to RGB, first", "lambda_first"),
    "user-blur": Recipe("A PIL blur of the user's, before the jitter", "user_blur"),
    "user-blur-auto": Recipe(
        'A PIL blur of the user\'s, with num_workers="auto"',
        "user_blur",
        loader_options=(("num_workers", "auto"),),
    ),
    "to-1024": Recipe("3 megapixels to 1024, bicubic", "to_1024", "megapixels", (1024,)),
    "open_clip": Recipe("open_clip, training", "open_clip_training", "laion", needs=("open_clip",)),
    "timm": Recipe("timm, training", "timm_training", needs=("timm.data",)),
    "trivial-augment": Recipe("torchvision with TrivialAugmentWide", "trivial_augment"),
    "dino": Recipe("DINO, 2 + 8 views", "dino", sides=(CROP,) * 2 + (96,) * 8),
}
