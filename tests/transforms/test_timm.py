"""Compares the native and Python results of the transforms that timm and open_clip create."""

import pytest
import torch

from outcomes import (
    assert_among,
    assert_same_distribution,
    assert_same_outcomes,
    native_draws,
    python_draws,
)
from pixels import needs_plain_pillow
from pyshard import Image
from shards import picture

data = pytest.importorskip("timm.data")
augment = pytest.importorskip("timm.data.auto_augment")
pytestmark = needs_plain_pillow

IMAGE = picture(75, 53).point(lambda level: 30 + level * 3 // 4)
SMALL = IMAGE.resize((26, 20))
FLOAT_ERROR = 1e-5


@pytest.fixture
def both(dataset_of):
    def draw(transform, count=1, image=IMAGE):
        ours = native_draws(dataset_of, image, transform, count)
        return ours, python_draws(image, transform, count)

    return draw


@pytest.mark.parametrize("magnitude", [0, 3, 9, 25])
@pytest.mark.parametrize("name", sorted(set(augment.NAME_TO_OP) - {"GaussianBlurRand"}))
def test_each_operation(both, name, magnitude):
    hparams = {"translate_const": 17, "img_mean": (124, 116, 104), "magnitude_max": 14}
    is_warp = name.startswith(("Rotate", "Shear", "Translate"))
    assert_same_outcomes(*both(augment.AugmentOp(name, 0.8, magnitude, hparams), 100), int(is_warp))


@pytest.mark.parametrize("name", ["Rotate", "ShearY", "TranslateXRel"])
def test_the_nearest_filter_on_grayscale(both, name):
    op = augment.AugmentOp(
        name, 1, 7, {"interpolation": 0, "img_mean": (99,), "translate_pct": 0.2}
    )
    assert_same_outcomes(*both(op, 40, IMAGE.convert("L")))


@pytest.mark.parametrize(
    "text",
    [
        *("rand-m9-mstd0.5-inc1", "rand-m7-n3-p0.9-mstd101", "rand-m15-mmax20-mstd4-n1-p1"),
        *("rand-m5-tweights-p1", "rand-n1-t3a-p1-mstd3", "rand-t3aw"),
        *("v0", "v0r-mstd2", "original", "originalr", "3a"),
        *("augmix-m5-w4-d2", "augmix-m9-a0.3-b1", "augmix-m7-w1-mstd1"),
    ],
)
def test_automatic_augmentations(both, text):
    whole = data.create_transform(20, is_training=True, auto_augment=text, interpolation="random")
    (step,) = [step for step in whole.transforms if type(step).__module__ == augment.__name__]
    assert_same_distribution(*both(step, 1500, SMALL))
    assert "python" not in repr(Image(transform=whole, native=True))


@pytest.mark.parametrize(
    "options",
    [
        {"re_prob": 0.7, "re_mode": "const"},
        {"re_prob": 1, "re_mode": "rand", "re_count": 3},
        {"re_prob": 0.9, "re_mode": "pixel", "re_count": 2},
        {"train_crop_mode": "rkrc"},
        {"train_crop_mode": "rkrr", "interpolation": "random"},
        {"grayscale_prob": 0.4, "gaussian_blur_prob": 0.5, "color_jitter_prob": 0.5, "vflip": 0.3},
        {"no_aug": True},
        {"use_prefetcher": True, "auto_augment": "3a"},
        {"naflex": True, "patch_size": 4, "max_seq_len": 20},
    ],
)
def test_training(both, options):
    still = {"scale": (1, 1), "hflip": 0, "color_jitter": 0} if "re_prob" in options else {}
    transform = data.create_transform(16, is_training=True, **still, **options)
    assert_same_distribution(*both(transform, 1000, SMALL))


@pytest.mark.parametrize("image", [IMAGE, picture(47, 133)])
@pytest.mark.parametrize(
    "options",
    [
        {"crop_mode": "squash"},
        {"crop_mode": "border", "crop_pct": 1.0},
        {"crop_mode": "border", "crop_pct": 0.8, "interpolation": "lanczos"},
        {"crop_border_pixels": 3, "interpolation": "hamming"},
        {"naflex": True, "patch_size": 8, "max_seq_len": 30},
    ],
)
def test_evaluation(both, options, image):
    assert_among(*both(data.create_transform((3, 32, 40), **options), 1, image), FLOAT_ERROR)


def test_erased_noise_is_standard_normal(both):
    transform = data.create_transform(48, is_training=True, re_prob=1, re_mode="pixel")
    noises = [torch.stack(side) for side in both(transform, 200, IMAGE.point(lambda _: 0))]
    ours, theirs = (noise[(noise != noise.mode(-1, True)[0].amin(-2, True))] for noise in noises)
    shares = torch.tensor([0.001, 0.05, 0.3, 0.5, 0.9, 0.999])
    torch.testing.assert_close(ours.quantile(shares), theirs.quantile(shares), atol=0.12, rtol=0)


def test_an_unknown_version_runs_in_python(monkeypatch):
    def refuses(reason):
        transform = data.create_transform(32, is_training=True, auto_augment="rand-m9")
        with pytest.raises(ValueError, match=f"RandAugment cannot run natively.*{reason}"):
            Image(transform=transform, native=True)

    with monkeypatch.context() as patch:
        patch.setattr(augment, "_LEVEL_DENOM", 30.0)
        refuses("scales the magnitude of Rotate differently")
    with monkeypatch.context() as patch:
        patch.setitem(augment.NAME_TO_OP, "Invert", lambda image, **_: image)
        refuses("not part of timm")
    monkeypatch.setattr(augment.invert, "__qualname__", "cutout")
    refuses("does not support this version")


@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
@pytest.mark.parametrize("size", [32, (24, 40)])
def test_open_clips_evaluation(both, mode, size):
    make = pytest.importorskip("open_clip").image_transform
    assert_among(*both(make(size, False, resize_mode=mode, fill_color=70)), FLOAT_ERROR)


@pytest.mark.parametrize(
    "options",
    [
        {"color_jitter": (0.3, 0.3, 0.3, 0.1), "color_jitter_prob": 0.8, "gray_scale_prob": 0.3},
        {"use_timm": True, "re_prob": 0.5, "color_jitter": 0.4},
    ],
)
def test_open_clips_training(both, options):
    transform = pytest.importorskip("open_clip").image_transform(16, True, aug_cfg=options)
    assert_same_distribution(*both(transform, 1000, SMALL))


def test_open_clips_random_resize(both):
    resize = pytest.importorskip("open_clip.transform").ResizeKeepRatio
    step = resize(
        30, 0.5, random_scale_prob=0.6, random_aspect_prob=0.7, random_aspect_range=(1, 2)
    )
    assert_same_distribution(*both(step, 1000, SMALL))
