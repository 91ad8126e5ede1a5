"""Compares the color, blur, erasing and augmentation steps with torchvision on PIL images."""

import collections
import itertools

import numpy as np
import PIL.Image
import pytest
import torch
import torchvision.transforms as v1
from torchvision.transforms import autoaugment, v2
from torchvision.transforms import functional as VF

from pixels import assert_close, distance, in_python, needs_plain_pillow
from pyshard import transforms as T
from shards import chw, picture

IMAGE = picture(67, 45)
MODULES = pytest.mark.parametrize("module", [T, v1, v2], ids=["ours", "v1", "v2"])


def pinned(value):
    return value, value


# Steps whose random parameters have only one possible value, each with a tolerance out of 255.
PINNED = {
    **{
        f"{name} {factor}": (lambda m, n=name, f=factor: m.ColorJitter(**{n: pinned(f)}), 0)
        for name in ("brightness", "contrast", "saturation")
        for factor in (0.0, 0.375, 1.625, 300.0)
    },
    **{f"hue {h}": (lambda m, h=h: m.ColorJitter(hue=pinned(h)), 0) for h in (-0.5, -0.125, 0.25)},
    "grey": (lambda m: m.Grayscale(), 0),
    "grey 3": (lambda m: m.Grayscale(3), 0),
    "random grey": (lambda m: m.RandomGrayscale(1.0), 0),
    "never grey": (lambda m: m.RandomGrayscale(0.0), 0),
    "solarize": (lambda m: m.RandomSolarize(128, 1.0), 0),
    "solarize between": (lambda m: m.RandomSolarize(99.5, 1.0), 0),
    "blur": (lambda m: m.GaussianBlur(23, 2.0), 1),
    "slight blur": (lambda m: m.GaussianBlur(23, 0.3), 1),
    "uneven blur": (lambda m: m.GaussianBlur((3, 9), 5.0), 1),
    "apply": (lambda m: m.RandomApply([m.RandomVerticalFlip(1), m.CenterCrop(20)], 1.0), 0),
    "never apply": (lambda m: m.RandomApply([m.CenterCrop(20)], 0.0), 0),
    "pad": (lambda m: m.Pad((1, 2, 3, 4), fill=77), 0),
    "reflect": (lambda m: m.Pad((5, 9), padding_mode="reflect"), 0),
}


@MODULES
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", PINNED)
@needs_plain_pillow
def test_a_pinned_step(transformed, name, mode, module):
    make, tolerance = PINNED[name]
    image = IMAGE.convert(mode)
    expected = chw(make(v1 if module is T else module)(image))
    assert_close(transformed(image, make(module), mode=mode)[0][0], expected, tolerance)
    if module is T:
        assert_close(chw(make(T)(image)), expected, tolerance)
        assert_close(make(T)(chw(image)), expected, tolerance)


def test_hue_over_all_colors():
    colours = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[:, :, :3]
    image = PIL.Image.fromarray(colours)
    assert_close(
        chw(T.ColorJitter(hue=pinned(0.0625))(image)), chw(VF.adjust_hue(image, 0.0625)), 0
    )


@needs_plain_pillow
def test_jitter_takes_every_order_equally_often(transformed):
    changes = [
        lambda image: VF.adjust_brightness(image, 1.5),
        lambda image: VF.adjust_contrast(image, 0.5),
        lambda image: VF.adjust_saturation(image, 2.0),
        lambda image: VF.adjust_hue(image, 0.25),
    ]
    orders = [chw(in_python(order, IMAGE)) for order in itertools.permutations(changes)]
    step = v1.ColorJitter(*map(pinned, (1.5, 0.5, 2.0, 0.25)))
    counts = counted(transformed(IMAGE, step, 2400)[0])
    assert counts.keys() == counted(orders).keys()
    assert all(60 < count < 140 for count in counts.values())


def counted(images):
    return collections.Counter(image.contiguous().numpy().tobytes() for image in images)


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.ColorJitter(brightness=0.6),
        lambda m: m.ColorJitter(contrast=(0.1, 0.9)),
        lambda m: m.ColorJitter(saturation=1.5),
        lambda m: m.ColorJitter(hue=0.3),
        lambda m: m.GaussianBlur(5),
        lambda m: m.RandomGrayscale(0.3),
        lambda m: m.RandomSolarize(100, 0.8),
        lambda m: m.RandomVerticalFlip(0.2),
        lambda m: m.RandomApply([m.RandomGrayscale(0.5), m.RandomSolarize(0, 0.5)], 0.7),
        lambda m: m.RandAugment(3, 20),
    ],
)
def test_draws_follow_torchvisions_distribution(transformed, make):
    image = picture(12, 10)
    weights = torch.randn(3, 10, 12, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    step = make(v1)
    theirs = torch.stack([chw(step(image)) for _ in range(1200)])
    ours = transformed(image, step, 3000)[0]
    assert distance(*((images * weights).sum((1, 2, 3)) for images in (ours, theirs))) < 0.07


def every_outcome(step, image, bins):
    """Return every result of one operation of `step`, repeated in proportion to its probability."""
    if isinstance(step, (v1.RandAugment, v1.TrivialAugmentWide)):
        size = [(image.height, image.width)] if isinstance(step, v1.RandAugment) else []
        space = {n: m for n, (m, _) in step._augmentation_space(31, *size).items()}
        signed = {
            n for n, (_, is_signed) in step._augmentation_space(31, *size).items() if is_signed
        }

        def apply(name, magnitude):
            return autoaugment._apply_op(image, name, magnitude, step.interpolation, step.fill)
    else:
        rules = step._AUGMENTATION_SPACE
        space = {n: rule(31, image.height, image.width) for n, (rule, _) in rules.items()}
        signed = {name for name, (_, is_signed) in rules.items() if is_signed}

        def apply(name, magnitude):
            return step._apply_image_or_video_transform(
                image, name, magnitude, step.interpolation, step._fill
            )

    for (name, table), bin, sign in itertools.product(space.items(), bins, (1, -1)):
        magnitude = 0.0 if table is None or table.dim() == 0 else float(table[bin])
        yield chw(apply(name, magnitude * sign if name in signed else magnitude))


def nearest(images, outcomes):
    """Return the closest outcome to each image, and the largest pixel difference from it."""
    gaps = torch.cdist(images.flatten(1).float(), outcomes.flatten(1).float(), p=float("inf"))
    return gaps.min(1)


@pytest.mark.parametrize("module", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("magnitude", [2, 9, 30])
@needs_plain_pillow
def test_rand_augment(transformed, magnitude, interpolation, mode, module):
    image = IMAGE.point(lambda level: 20 + level * 7 // 8).convert(mode)
    fill = [9, 99, 199][: len(mode)]
    step = module.RandAugment(1, magnitude, 31, v1.InterpolationMode(interpolation), fill)
    outcomes = torch.stack(list(every_outcome(step, image, [magnitude])))
    ours = transformed(image, step, 400, mode=mode)[0].unique(dim=0)
    assert nearest(ours, outcomes).values.max() <= (interpolation == "bilinear")
    assert nearest(outcomes, ours).values.max() <= (interpolation == "bilinear")


@pytest.mark.parametrize(("module", "size"), [(v1, (40, 40)), (v2, (45, 34))], ids=["v1", "v2"])
@needs_plain_pillow
def test_trivial_augment_wide(transformed, module, size):
    image, step = picture(*size), module.TrivialAugmentWide()
    expected = counted(every_outcome(step, image, range(31)))
    found = counted(transformed(image, step, 14 * 31 * 2 * 14)[0])
    assert found.keys() == expected.keys()
    assert all(abs(found[k] - 14 * n) < 5 * (14 * n) ** 0.5 for k, n in expected.items())


@MODULES
@pytest.mark.parametrize("channels_last", [False, True])
def test_random_erasing(transformed, module, channels_last):
    image, value = picture(40, 30), (2.0, 3.0, 4.0)
    steps = [T.ToTensor(), module.RandomErasing(0.75, value=value)]
    images = transformed(image, steps, 2000, channels_last=channels_last)[0]
    torch.manual_seed(0)
    reference = module.RandomErasing(0.75, value=value)
    theirs = torch.stack([reference(VF.to_tensor(image)) for _ in range(2000)])

    erased = images[:, 0] == 2
    expected = torch.where(erased[:, None], torch.tensor(value).view(3, 1, 1), VF.to_tensor(image))
    torch.testing.assert_close(images, expected)
    assert torch.equal(erased.sum((1, 2)), erased.any(1).sum(1) * erased.any(2).sum(1))
    for axis, measure in itertools.product((1, 2), (torch.sum, torch.argmax)):
        sides = (measure((batch[:, 0] == 2).any(axis).int(), 1) for batch in (images, theirs))
        assert distance(*sides) < 0.06


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_erasing_with_noise(transformed, dtype):
    black = PIL.Image.new("RGB", (40, 40))
    steps = [T.PILToTensor(), T.ToDtype(dtype), v2.RandomErasing(1.0, value="random")]
    images = transformed(black, steps, 50)[0].float()
    torch.manual_seed(0)
    assert distance(images[images != 0], torch.randn(50_000)) < 0.015
