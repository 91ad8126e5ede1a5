"""Compares the native and Python results of torchvision's steps, on PIL images and tensors."""

import itertools

import PIL.ImageFilter
import pytest
import torch
import torchvision.transforms as v1
from torchvision.transforms import v2

from outcomes import (
    assert_among,
    assert_same_distribution,
    assert_same_outcomes,
    native_draws,
    python_draws,
)
from pixels import needs_plain_pillow
from pyshard import transforms as T
from shards import chw, picture

pytestmark = needs_plain_pillow

MODES = v1.InterpolationMode
IMAGE, SMALL = picture(75, 53), picture(20, 16).point(lambda level: 30 + level * 3 // 4)
# Each entry gives the torchvision module, and the conversion that precedes the tested step.
STARTS = {
    "pil": (v1, []),
    "pil2": (v2, []),
    "v1": (v1, [v1.PILToTensor()]),
    "v2": (v2, [v2.ToImage()]),
}
starts = pytest.mark.parametrize("start", STARTS)


@pytest.fixture
def both(dataset_of):
    def draw(start, make, count=1, image=IMAGE):
        module, before = STARTS[start]
        transform = module.Compose([*before, make(module)])
        ours = native_draws(dataset_of, image, transform, count)
        return ours, python_draws(image, transform, count)

    return draw


def on_tensors(start):
    return start in ("v1", "v2")


@starts
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.RandomInvert(1),
        lambda m: m.RandomPosterize(3, 1),
        lambda m: m.RandomSolarize(100, 1),
        lambda m: m.RandomAutocontrast(1),
        lambda m: m.RandomEqualize(1),
        lambda m: m.RandomAdjustSharpness(0.3, 1),
        lambda m: m.RandomAdjustSharpness(2.7, 1),
        lambda m: m.Grayscale(3),
        lambda m: m.RandomGrayscale(1),
        lambda m: m.ColorJitter(brightness=(1.3, 1.3)),
        lambda m: m.ColorJitter(contrast=(0.6, 0.6)),
        lambda m: m.ColorJitter(saturation=(1.7, 1.7)),
        lambda m: m.ColorJitter(hue=(-0.21, -0.21)),
        lambda m: m.CenterCrop((60, 40)),
        lambda m: m.Pad([1, 2, 3, 4], padding_mode="reflect"),
        lambda m: m.Pad(2, fill=77),
    ],
)
@pytest.mark.since("torchvision", "0.24")
def test_single_steps(both, start, mode, make):
    image = IMAGE.point(lambda level: 30 + level * 3 // 4).convert(mode)
    assert_among(*both(start, make, image=image), tolerance=int(on_tensors(start)))


@starts
@pytest.mark.parametrize("size", [(31, 44), (90, 121), (53, 20), 17])
@pytest.mark.parametrize("mode", list(MODES))
@pytest.mark.since("torchvision", "0.24")
def test_resizes(both, start, size, mode):
    pillows_own = MODES.BOX, MODES.HAMMING, *([MODES.LANCZOS] if start == "v1" else [])
    if on_tensors(start) and mode in pillows_own:
        with pytest.raises(ValueError, match="supported only for PIL images"):
            both(start, lambda m: m.Resize(size, mode))
        return
    tolerance = start == "v1" and "nearest" not in mode.value
    assert_among(*both(start, lambda m: m.Resize(size, mode, antialias=True)), tolerance)


@pytest.mark.parametrize("start", ["pil2", "v2"])
@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.Resize(None, max_size=40),
        lambda m: m.ScaleJitter((30, 50), (1.3, 1.3)),
        lambda m: m.RandomShortestSize([20, 33, 60], 70),
        lambda m: m.RandomResize(20, 24),
    ],
)
@pytest.mark.since("torchvision", "0.24")
def test_resizes_of_v2(both, start, make):
    assert_same_outcomes(*both(start, make, 200))


@starts
@pytest.mark.parametrize("mode", [MODES.NEAREST, MODES.BILINEAR, MODES.BICUBIC])
@pytest.mark.parametrize(
    "make",
    [
        lambda m, mode: m.RandomRotation((17, 17), mode),
        lambda m, mode: m.RandomRotation((-131.5, -131.5), mode, expand=True, fill=(9, 99, 200)),
        lambda m, mode: m.RandomRotation((90, 90), mode, expand=True),
        lambda m, mode: m.RandomRotation((180, 180), mode),
        lambda m, mode: m.RandomRotation((33, 33), mode, center=(10, 20), fill=128),
        lambda m, mode: m.RandomAffine((21, 21), None, (0.83, 0.83), (7, 7, -12, -12), mode, 60),
        lambda m, mode: m.RandomAffine(
            (-4, -4), scale=(1.7, 1.7), interpolation=mode, center=(3, 9)
        ),
        lambda m, mode: m.RandomAffine(0, (0.02, 0.02), interpolation=mode),
    ],
)
def test_warps(both, start, mode, make):
    if on_tensors(start) and mode is MODES.BICUBIC:
        with pytest.raises(ValueError, match="nearest or bilinear"):
            both(start, lambda m: make(m, mode))
        return
    ours, theirs = both(
        start, lambda m: make(m, mode), 150 if make(v1, mode).degrees[0] == 0 else 1
    )
    assert_among(ours, theirs, tolerance=int(mode is not MODES.NEAREST))


@starts
@pytest.mark.parametrize("mode", [MODES.BILINEAR, MODES.BICUBIC])
@pytest.mark.since("torchvision", "0.24")
def test_perspectives(both, start, mode):
    if on_tensors(start) and mode is MODES.BICUBIC:
        return
    ours, _ = both(start, lambda m: m.RandomPerspective(0.13, 1, mode, 50), 20, SMALL)
    module, before = STARTS[start]
    image, corners = v1.Compose(before)(SMALL), [[0, 0], [19, 0], [19, 15], [0, 15]]
    theirs = []
    for moves in itertools.product([(0, 0), (0, 1), (1, 0), (1, 1)], repeat=4):
        moved = [[abs(x - a), abs(y - b)] for (x, y), (a, b) in zip(corners, moves, strict=True)]
        warped = module.functional.perspective(image, corners, moved, mode, [50] * 3)
        theirs.append(warped.as_subclass(torch.Tensor) if before else chw(warped))
    assert_among(ours, theirs, 1)


OPERATIONS = [
    *("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", "Brightness", "Color", "Contrast"),
    *("Sharpness", "Posterize", "Solarize", "AutoContrast", "Equalize", "Invert"),
]


@starts
@pytest.mark.parametrize(("mode", "fill"), [(MODES.NEAREST, None), (MODES.BILINEAR, (1, 90, 250))])
@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_of_a_policy(both, start, mode, fill, name):
    def make(module):
        step = module.AutoAugment(interpolation=mode, fill=fill)
        # These shears avoid exact ties, which torch rounds differently on different CPUs.
        bins = [None] if name in OPERATIONS[-3:] else [4, 7]
        step.policies = step._policies = [((name, 1.0, n), (name, 0.0, n)) for n in bins]
        return step

    tolerance = int(mode is MODES.BILINEAR or on_tensors(start))
    assert_same_outcomes(*both(start, make, 60), tolerance)


@pytest.mark.parametrize("policy", list(v1.AutoAugmentPolicy))
def test_our_policies_are_the_published_ones(policy):
    assert T.AutoAugment(policy).policies == v1.AutoAugment(policy).policies


@pytest.mark.parametrize("start", ["pil", "v2"])
@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.RandomChoice([m.Pad(1), m.RandomInvert(), m.Grayscale(3)], [1, 2, 5]),
        lambda m: m.RandomChoice([m.Compose([m.Pad(1), m.Grayscale()]), m.Grayscale()]),
        lambda m: m.RandomOrder([m.Pad(1), m.RandomInvert(1), m.Pad((2, 0), fill=9)]),
    ],
)
def test_choices(both, start, make):
    assert_same_outcomes(*both(start, make, 600, SMALL))


RANDOM = [
    lambda m: m.AutoAugment(),
    lambda m: m.AutoAugment(v1.AutoAugmentPolicy.SVHN),
    lambda m: m.AugMix(),
    lambda m: m.AugMix(10, 2, 1, 0.3, False, MODES.NEAREST, 128),
    lambda m: m.RandomRotation(40, expand=True),
    lambda m: m.RandomAffine((5, 30), (0.1, 0.3), (0.6, 1.2), 20),
    lambda m: m.RandomPerspective(0.7, 0.8),
]


@pytest.mark.parametrize("start", ["pil", "v2"])
@pytest.mark.parametrize("make", RANDOM)
def test_distributions(both, start, make):
    assert_same_distribution(*both(start, make, 1000, SMALL))


def test_the_comparison_of_distributions_can_fail(both):
    ours, _ = both("pil", lambda m: m.AugMix(alpha=0.4), 1000, SMALL)
    with pytest.raises(AssertionError):
        assert_same_distribution(ours, python_draws(SMALL, v1.AugMix(), 1000))


@pytest.mark.parametrize(
    "make",
    [
        *RANDOM,
        lambda m: m.ScaleJitter((30, 50)),
        lambda m: m.RandomShortestSize(range(8, 30), 31),
        lambda m: m.Resize(None, max_size=13),
        lambda m: m.RandomChoice([m.RandomPosterize(2), m.RandomEqualize()], [1, 3]),
        lambda m: m.RandomOrder([m.RandomAutocontrast(), m.RandomAdjustSharpness(3), m.Pad(1)]),
    ],
)
@pytest.mark.since("torchvision", "0.24")
def test_our_steps_are_torchvisions(dataset_of, make):
    theirs = python_draws(SMALL, make(v2), 400)
    assert_same_distribution(native_draws(dataset_of, SMALL, make(T), 1000), theirs)
    assert_same_distribution(python_draws(SMALL, make(T), 400), theirs)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("radius", [0, 0.1, 0.77, 2, 9.5, 200])
def test_pillows_blur(dataset_of, mode, radius):
    image = IMAGE.convert(mode)
    expected = [chw(image.filter(PIL.ImageFilter.GaussianBlur(radius)))]
    assert_among(native_draws(dataset_of, image, T.PillowGaussianBlur(radius), 1), expected)


def test_pillows_blur_draws_its_radius(dataset_of):
    def blur(image):
        radius = 0.3 + 1.7 * float(torch.rand(()))
        return image.filter(PIL.ImageFilter.GaussianBlur(radius)) if torch.rand(()) < 0.7 else image

    ours = native_draws(dataset_of, SMALL, T.PillowGaussianBlur((0.3, 2), 0.7), 2000)
    assert_same_distribution(ours, python_draws(SMALL, blur, 2000))


def test_steps_after_erasing_a_uint8_tensor(both):
    def make(m):
        return m.Compose([m.RandomErasing(1, value=200), m.RandomInvert(1), m.Pad(1)])

    assert_same_distribution(*both("v2", make, 1000, SMALL))
