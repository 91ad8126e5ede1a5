"""Compares the geometric steps and the output types with torchvision's results on PIL images."""

import pickle
import random

import numpy as np
import PIL
import PIL.Image
import pytest
import torch
import torchvision.transforms as V
from torchvision.transforms import functional as VF

import pyshard
from pixels import MEAN, STD, TOLERANCE, assert_close, distance, in_python, needs_plain_pillow
from pyshard import Image, ShardError
from pyshard import transforms as T
from shards import chw, picture, run_script, same


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic", "lanczos"])
def test_resize_equals_pillows(transformed, interpolation, mode):
    draw = random.Random(interpolation)
    sizes = [(1, 1, 7, 5), (5000, 1, 30, 30), (1, 5000, 30, 30), (3, 700, 9, 40), (64, 64, 64, 9)]
    sizes += [
        [draw.choice([draw.randint(1, 40), draw.randint(1, 400)]) for _ in range(4)]
        for _ in range(25)
    ]
    for width, height, *size in sizes:
        image = picture(width, height).convert(mode)
        expected = V.Resize(size, V.InterpolationMode(interpolation))(image)
        images, _ = transformed(image, T.Resize(size, interpolation), mode=mode)
        assert_close(images[0], chw(expected))


CHAINS = [
    lambda m: [m.Resize(40)],
    lambda m: [m.Resize([40], max_size=50)],
    lambda m: [m.Resize(41, 3), m.CenterCrop(32)],
    lambda m: [m.CenterCrop((30, 91))],
    lambda m: [m.CenterCrop(200), m.Resize(50)],
    lambda m: [m.Resize(20), m.CenterCrop((27, 24))],
    lambda m: [m.Resize(70), m.Resize((31, 47), 3)],
    lambda m: [m.RandomHorizontalFlip(1), m.CenterCrop((21, 20)), m.Resize(33)],
    lambda m: [m.Resize(50), m.RandomHorizontalFlip(1), m.CenterCrop((21, 31)), m.CenterCrop(10)],
    lambda m: [m.RandomHorizontalFlip(1), m.RandomHorizontalFlip(1), m.RandomHorizontalFlip(0)],
    lambda m: [m.Compose([m.Compose([m.Resize(30)]), m.PILToTensor()]), m.RandomHorizontalFlip(1)],
]


@pytest.mark.parametrize("size", [(83, 60), (60, 83), (64, 64)])
@pytest.mark.parametrize("chain", CHAINS)
def test_chains_equal_torchvisions(transformed, chain, size):
    image = picture(*size)
    expected = V.Compose(chain(V))(image)
    expected = expected if torch.is_tensor(expected) else chw(expected)
    assert_close(transformed(image, chain(T))[0][0], expected)
    called = in_python(chain(T), image)
    assert_close(called if torch.is_tensor(called) else chw(called), expected)


def test_an_elongated_image_is_resized_only_under_the_crop(transformed):
    image = PIL.Image.new("RGB", (5000, 1), (9, 99, 199))
    images, _ = transformed(image, [T.Resize(256), T.CenterCrop(224)])
    assert images[0].flatten(1).unique(dim=1).tolist() == [[9], [99], [199]]
    with pytest.raises(ShardError, match="over the limit of 536870912 pixels"):
        transformed(image, T.Resize(1000))


def test_the_geometry_reproduces_a_random_resized_crop(transformed):
    image = picture(150, 111)
    steps = [T.RandomResizedCrop((40, 56), interpolation="bicubic"), T.RandomHorizontalFlip()]
    images, geometry = transformed(image, steps, 40)
    assert geometry[:, :2].unique(dim=0).tolist() == [[111, 150]]
    assert geometry[:, 6].unique().tolist() == [0, 1]
    for actual, (_, _, *box, flipped) in zip(images, geometry.tolist(), strict=True):
        expected = VF.resized_crop(image, *box, (40, 56), V.InterpolationMode.BICUBIC)
        assert_close(actual, chw(VF.hflip(expected) if flipped else expected))


@pytest.mark.parametrize("padding_mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize("padding", [4, (1, 7), (30, 0, 2, 25)])
def test_random_crop_with_padding(transformed, padding, padding_mode):
    image, fill = picture(20, 14), (1, 2, 3)
    step = T.RandomCrop((24, 12), padding, True, fill, padding_mode)
    padded = VF.pad(image, padding, fill, padding_mode)
    padded = chw(VF.pad(padded, [0, max(24 - padded.height, 0)], fill, padding_mode))
    images, geometry = transformed(image, step, 20)
    for actual, (top, left) in zip(images, geometry[:, 2:4].tolist(), strict=True):
        assert torch.equal(actual, padded[:, top : top + 24, left : left + 12])
    windows = padded.unfold(1, 24, 1).unfold(2, 12, 1).permute(1, 2, 0, 3, 4)
    for called in (chw(step(image)), step(chw(image))):
        assert (windows == called).flatten(2).all(2).any()


def test_a_random_crop_larger_than_the_image_suggests_a_fix(transformed):
    with pytest.raises(ShardError, match=r"sample 'a'.*20x14.*pad_if_needed"):
        transformed(picture(20, 14), T.RandomCrop(16))


@pytest.mark.parametrize(
    ("size", "options"),
    [((80, 60), {}), ((200, 16), {}), ((30, 90), {"scale": (0.5, 1), "ratio": (0.5, 3)})],
)
def test_random_resized_crops_follow_torchvisions_distribution(transformed, size, options):
    image, reference = picture(*size), V.RandomResizedCrop(2, **options)
    torch.manual_seed(0)
    theirs = torch.tensor(
        [reference.get_params(image, reference.scale, reference.ratio) for _ in range(3000)]
    )
    ours = transformed(image, T.RandomResizedCrop(2, **options), 3000)[1][:, 2:6]
    for measure in (*(lambda box, i=i: box[:, i] for i in range(4)), lambda b: b[:, 2] / b[:, 3]):
        assert distance(measure(ours), measure(theirs)) < 0.05


def test_crop_positions_and_flips_are_uniform_and_independent(transformed):
    steps = [T.RandomCrop(2), T.RandomHorizontalFlip(0.25)]
    geometry = transformed(picture(4, 3), steps, 6000)[1]
    cases, counts = geometry[:, [2, 3, 6]].unique(dim=0, return_counts=True)
    assert len(cases) == 2 * 3 * 2
    expected = torch.where(cases[:, 2] == 1, 250, 750)
    assert ((counts - expected).abs() < 4 * expected.sqrt()).all()


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("width", [48, 37])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.uint8])
def test_output_types_and_layouts(transformed, dtype, width, mode, channels_last):
    image = picture(width, 35).convert(mode)
    steps, expected = [T.CenterCrop((35, width)), T.PILToTensor()], chw(image)
    if dtype != torch.uint8:
        mean, std = MEAN[: len(mode)], STD[: len(mode)]
        steps += [T.ToDtype(torch.float32, scale=True), T.Normalize(mean, std), T.ToDtype(dtype)]
        expected = VF.normalize(VF.to_tensor(image), mean, std).to(dtype)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for chain in (steps, steps[1:]):  # Only the first has a fixed size, and is written in place.
        images, _ = transformed(image, chain, 3, mode=mode, channels_last=channels_last)
        assert images.is_contiguous(memory_format=layout)
        torch.testing.assert_close(images[2], expected)
    torch.testing.assert_close(in_python(steps, image), expected)


def test_to_tensor_spans_exactly_0_to_1(transformed):
    image = PIL.Image.linear_gradient("L")
    images, _ = transformed(image, [T.RGB(), T.ToTensor()], mode="L")
    torch.testing.assert_close(images[0], VF.to_tensor(image.convert("RGB")), rtol=2e-7, atol=0)
    assert (images.min(), images.max()) == (0, 1)


def test_the_scalar_kernels_give_the_same_batch(tmp_path, augmented):
    (tmp_path / "dataset").write_bytes(pickle.dumps(augmented))
    script = """
        import pickle, torch, pyshard
        assert pyshard.build_info()["simd"] == "scalar"
        torch.save(list(pyshard.Loader(pickle.load(open("dataset", "rb")), 46)), "batches")
    """
    run_script(script, cwd=tmp_path, env={"PYSHARD_SIMD": "scalar"})
    assert same(torch.load(tmp_path / "batches"), list(pyshard.Loader(augmented, 46)))


def invert(image):
    return 1 - image if torch.is_tensor(image) else image.point(lambda level: 255 - level)


@pytest.mark.parametrize("place", range(5))
def test_python_takes_over_from_the_first_unknown_step(transformed, place):
    def steps(module):
        known = [
            module.Resize(30),
            module.CenterCrop(24),
            module.ToTensor(),
            module.Normalize(MEAN, STD),
        ]
        return [*known[:place], invert, *known[place:]]

    image = picture(50, 40)
    with pytest.warns(UserWarning, match="step invert cannot run natively") as caught:
        images, _ = transformed(image, steps(T), native=None)
    assert len(caught) == 1
    torch.testing.assert_close(
        images[0], V.Compose(steps(V))(image), atol=1e-5 + TOLERANCE / 55, rtol=0
    )


def test_a_pil_result_becomes_a_tensor(transformed):
    image = picture(9, 7)
    images, _ = transformed(image, lambda image: [image, invert(image)], 2, native=False)
    assert same(images, [chw(image).expand(2, -1, -1, -1), 255 - chw(image).expand(2, -1, -1, -1)])


def test_geometry_after_to_tensor_runs_on_the_tensor(transformed):
    def steps(module):
        return [module.ToTensor(), module.Resize(20, antialias=True), module.CenterCrop(25)]

    images, _ = transformed(picture(50, 40), steps(T), native=False)
    torch.testing.assert_close(images[0], V.Compose(steps(V))(picture(50, 40)))


def test_a_subclass_is_not_treated_as_its_base_step():
    class Resize(T.Resize):
        pass

    with pytest.raises(ValueError, match="Resize cannot run natively"):
        Image(transform=Resize(8), native=True)


def test_repr_shows_which_steps_run_where(dataset_of):
    field = Image(transform=[T.Resize(8), invert, T.ToTensor()], native=False)
    assert repr(dataset_of({"a.jpg": b""}, {"image": field})) == (
        "ShardDataset(1 samples, 1 shards, "
        "fields={'image': Image(native=[Resize], python=[invert], native=[ToTensor])})"
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.Resize(0), "size must be at least 1"),
        (lambda: T.Resize((1, 2, 3)), "size must be 1 or 2 integers"),
        (lambda: T.Resize(8.5), "size must be an integer"),
        (lambda: T.Resize((8, 8), max_size=9), "max_size cannot be combined"),
        (lambda: T.Resize(8, "cubic"), "interpolation must be one of"),
        (lambda: T.RandomResizedCrop(8, scale=(1, 0.5)), r"scale must be \(low, high\)"),
        (lambda: T.RandomHorizontalFlip(2), "p must be between"),
        (lambda: T.Normalize(0, 0), "std must not be 0"),
        (lambda: Image(transform=[T.Normalize(MEAN, STD)]), "Put ToTensor"),
        (lambda: Image(transform=[T.PILToTensor(), T.Normalize(0, 1)]), "Put ToDtype"),
        (lambda: Image(transform=[T.ToTensor(), T.Normalize(MEAN, STD)], mode="L"), "1 channels"),
        (lambda: Image(transform=[T.ToTensor]), r"write ToTensor\(\)"),
        (lambda: Image(transform=[T.ToTensor(), T.ColorJitter(1)]), "before ToTensor"),
        (lambda: Image(transform=[T.Views([[]]), T.ToTensor()]), "inside each view"),
        (lambda: Image(transform="resize"), "transform must be a callable"),
        (lambda: Image(mode="RGBA"), "mode must be 'RGB' or 'L'"),
        (lambda: Image(reducing_gap=0.5), "at least 1"),
        (lambda: Image(background=(1, 2)), "background must be like"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@needs_plain_pillow
@pytest.mark.parametrize("mode", ["bicubic", "bilinear", "box", "hamming", "lanczos"])
@pytest.mark.parametrize("size", [(50_000, 2), (2, 50_000)])
def test_a_resize_with_tens_of_thousands_of_taps(transformed, mode, size):
    noise = np.random.default_rng(0).integers(100, 256, (*size, 3), np.uint8)
    image, step = PIL.Image.fromarray(noise), T.Resize((2, 2), mode)
    assert torch.equal(transformed(image, step)[0][0], chw(step(image)))
