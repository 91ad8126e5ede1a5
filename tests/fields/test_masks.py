"""Masks and images that follow another, and the matrix of its moves."""

import pickle

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch

import pyshard
from curating import npy
from pyshard import Geometry, Image, Mask, ShardError
from pyshard import transforms as T
from shards import encode, picture, same, write_tar

v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")

PHOTO = picture(83, 61)
CLASSES = np.random.default_rng(0).integers(0, 200, (61, 83), np.uint8)


def paletted(values, **options):
    image = PIL.Image.fromarray(values).convert("P")
    image.putpalette(np.random.default_rng(1).integers(0, 256, 768).tolist())
    return encode(image, "PNG", **options)


def draws(dataset, count=12):
    options = {"samples_per_epoch": count, "collate_fn": list}
    return next(iter(pyshard.Loader(dataset, count, **options)))


def pair(dataset_of, steps, *more, photo=None, mask=None, fill=255, upright=None, **options):
    members = {"a.jpg": photo or encode(PHOTO, "PNG"), "a.png": mask or paletted(CLASSES)}
    fields = (
        Image("jpg", transform=steps, **options),
        Mask(follow=0, fill=fill, upright=upright),
        *more,
    )
    return dataset_of(members, fields)


FIXED = [  # Steps that draw nothing, or always the same.
    lambda t, fill: [t.Resize(40)],
    lambda t, fill: [t.Resize((150, 31)), t.CenterCrop((100, 20))],
    lambda t, fill: [t.Resize(97, t.InterpolationMode.NEAREST_EXACT), t.Resize(50)],
    lambda t, fill: [t.RandomHorizontalFlip(1), t.Resize(33), t.RandomVerticalFlip(1)],
    lambda t, fill: [t.Pad([3, 1, 0, 7], fill), t.Resize(45)],
    lambda t, fill: [t.Pad(9, padding_mode="reflect"), t.Pad(2, padding_mode="edge")],
    lambda t, fill: [t.Pad(5, padding_mode="symmetric"), t.ColorJitter(0.5), t.CenterCrop(50)],
    lambda t, fill: [t.RandomRotation((31, 31), t.InterpolationMode.BILINEAR, fill=fill)],
    lambda t, fill: [t.PILToTensor(), t.RandomRotation((-70, -70), expand=True, fill=fill)],
    lambda t, fill: [t.Resize(70), t.RandomAffine((9, 9), None, (0.7, 0.7), (12, 12), fill=fill)],
    lambda t, fill: [t.RandomRotation((5, 5), fill=fill), t.RandomRotation((40, 40), fill=fill)],
]


@pytest.mark.parametrize("steps", FIXED)
@pytest.mark.parametrize("kind", ["PNG", "BMP"])  # Pillow decodes the second.
@pytest.mark.since("torchvision", "0.24")
def test_a_mask_is_that_of_torchvision(dataset_of, steps, kind):
    theirs = v2.Compose(steps(v2, {tv_tensors.Mask: 255, "others": 0}))
    _, expected = theirs(PHOTO, tv_tensors.Mask(CLASSES[None]))
    dataset = pair(dataset_of, steps(T, 0), photo=encode(PHOTO, kind))
    assert same(dataset[0][1], expected[0].as_subclass(torch.Tensor).long())
    assert same(dataset[[0, 0]][1][1], dataset[0][1])


def test_with_the_parameters_that_were_drawn(dataset_of):
    steps = [T.RandomResizedCrop((48, 40)), T.RandomHorizontalFlip()]
    for _, mask, geometry in draws(pair(dataset_of, steps, Geometry(0))):
        _, _, *box, flipped = geometry.tolist()
        expected = v2.functional.resized_crop(tv_tensors.Mask(CLASSES), *box, [48, 40]).long()
        assert torch.equal(mask, expected.flip(-1) if flipped else expected)


MOVES = [
    [T.RandomResizedCrop(70), T.RandomHorizontalFlip(), T.RandomVerticalFlip()],
    [T.ScaleJitter((120, 120), (0.5, 2)), T.RandomCrop(64, pad_if_needed=True)],
    [T.RandomPerspective(p=1), T.RandomRotation(60, expand=True), T.CenterCrop(150)],
    [T.RandomChoice([T.RandomAffine(20, (0.2, 0.2), shear=10), T.Pad(4)]), T.Resize(90)],
    [T.ResizeToBucket([(64, 64), (48, 96)]), T.RandomApply([T.RandomCrop(40)])],
]


@pytest.mark.parametrize("steps", MOVES)
@pytest.mark.parametrize("orientation", [1, 2, 5, 6, 7])
def test_the_matrix_leads_to_where_each_value_went(dataset_of, steps, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    places = np.arange(61 * 83, dtype=np.int32).reshape(61, 83)
    options = {"photo": encode(PHOTO, exif=exif), "mask": npy(places), "exif_orientation": True}
    dataset = pair(dataset_of, steps, Geometry(0, matrix=True), fill=-1, upright=False, **options)
    for image, mask, matrix in draws(dataset):
        assert mask.shape == image.shape[1:]
        y, x = (mask >= 0).nonzero().T
        back = torch.stack([x + 0.5, y + 0.5, torch.ones(len(x))], 1) @ matrix.inverse().T
        found = torch.stack([mask[y, x] % 83, mask[y, x] // 83], 1) + 0.5
        assert (back[:, :2] / back[:, 2:] - found).abs().mean() < 0.8


def test_the_matrix_of_plain_moves_is_exact(dataset_of):
    steps = [T.Pad([1, 2, 0, 1]), T.Resize((32, 21)), T.RandomHorizontalFlip(1)]
    matrix = pair(dataset_of, steps, Geometry(0, matrix=True))[0][2]
    assert same(matrix, torch.tensor([[-0.25, 0, 20.75], [0, 0.5, 1], [0, 0, 1]]))


@pytest.mark.parametrize("steps", [*MOVES, [T.RandAugment(3), T.RandomCrop(50)]])
@pytest.mark.parametrize("kinds", [("PNG", "PNG"), ("BMP", "PNG"), ("PNG", "BMP")])
def test_an_image_takes_the_moves_and_not_the_colours(dataset_of, steps, kinds):
    members = {f"a.{n}": encode(PHOTO, kind) for n, kind in zip("xy", kinds, strict=True)}
    invert = T.RandomInvert(1)
    fields = {"second": Image("y", follow="first", transform=invert)}  # It may come first.
    alone = {"first": Image("x", transform=[*steps, invert])}
    samples = draws(pickle.loads(pickle.dumps(dataset_of(members, fields | alone))))
    assert same(
        [s["first"] for s in samples], [s["first"] for s in draws(dataset_of(members, alone))]
    )
    equal = [torch.equal(sample["first"], sample["second"]) for sample in samples]
    assert all(equal) if steps in MOVES else not all(equal)


@pytest.mark.since("torchvision", "0.24")
def test_colour_steps_and_mixtures_leave_a_mask_alone(dataset_of):
    steps = [T.AugMix(10), T.RandomErasing(1), v2.GaussianNoise()]
    steps[1:1] = [T.ToTensor()]
    for _, mask in draws(pair(dataset_of, steps, native=False)):
        assert torch.equal(mask, torch.tensor(CLASSES).long())


def two_bits():
    image = PIL.Image.fromarray(CLASSES % 4).convert("P")
    return encode(image, "PNG", bits=2)


DEPTH = (np.arange(61 * 83).reshape(61, 83) * 12).astype(np.uint16)
STORED = {
    "palette": (paletted(CLASSES, transparency=3), CLASSES),
    "grey": (encode(PIL.Image.fromarray(CLASSES), "PNG"), CLASSES),
    "grey as RGB": (encode(PIL.Image.fromarray(CLASSES).convert("RGBA"), "PNG"), CLASSES),
    "two bits": (two_bits(), CLASSES % 4),
    "one bit": (encode(PIL.Image.fromarray(CLASSES > 99), "PNG"), CLASSES > 99),
    "one bit TIFF": (encode(PIL.Image.fromarray(CLASSES > 99), "TIFF"), CLASSES > 99),
    "GIF": (encode(PIL.Image.fromarray(CLASSES).convert("P"), "GIF", optimize=False), CLASSES),
    "16 bits": (encode(PIL.Image.fromarray(DEPTH), "PNG"), DEPTH),
    "32 bits": (encode(PIL.Image.fromarray(DEPTH.astype("i4") * -99), "TIFF"), DEPTH * -99.0),
    "floats": (encode(PIL.Image.fromarray(DEPTH.astype("f4") / 8), "TIFF"), DEPTH / 8),
    "PGM": (b"P5 # A comment.\n4 1 20\n\0\1\2\x14", np.array([[0, 1, 2, 20]])),
    "deep PGM": (b"P2 3 1 1000 1 300 1000", np.array([[1, 300, 1000]])),
    "npy": (npy(np.asfortranarray(DEPTH.astype(">u4"))[None]), DEPTH),
}


@pytest.mark.parametrize("name", STORED)
def test_the_values_are_those_that_are_stored(dataset_of, name):
    data, values = STORED[name]
    for dtype in (torch.float64, torch.float32, *[torch.int64, torch.int32] * (name != "floats")):
        (mask,) = dataset_of({"a.png": data}, (Mask(dtype=dtype),))[0]
        assert (mask.dtype, mask.tolist()) == (dtype, values.tolist())


@pytest.mark.parametrize(
    ("data", "dtype", "message"),
    [
        (STORED["palette"][0], torch.int8, "does not fit torch.int8"),
        (STORED["grey"][0], torch.bool, "does not fit torch.bool"),
        (STORED["16 bits"][0], torch.uint8, "holds 264, which does not fit"),
        (STORED["16 bits"][0], torch.half, "does not fit"),
        (STORED["floats"][0], torch.int64, "holds 1.5.*torch.float32"),
        (npy([[np.nan]]), torch.int64, "holds nan"),
        (npy([[1e300]]), torch.float32, "does not fit"),
        (npy(np.array([[2**63]], "u8")), torch.int64, "does not fit"),
        (b"P3 1 1 1000 7 7 7", torch.int64, "store it as a grey PNG"),
        (npy([1, 2]), torch.int64, "height x width"),
        (encode(PHOTO, "PNG"), torch.int64, "has colours"),
        (STORED["grey"][0][:-400], torch.int64, "PNG|truncated"),
    ],
    ids=range(12),
)
def test_what_a_mask_cannot_hold_is_an_error(dataset_of, data, dtype, message):
    with pytest.raises(ShardError, match=message):
        dataset_of({"a.png": data}, (Mask(dtype=dtype),))[0]


def test_a_follower_needs_its_leaders_ratio(dataset_of):
    half = CLASSES[:30, :41]
    mask = pair(dataset_of, None, mask=paletted(half))[0][1]
    assert (mask.shape, mask[0, 0], mask[-1, -1]) == ((61, 83), half[0, 0], half[-1, -1])
    for values, message in ((CLASSES.T.copy(), "same way up"), (CLASSES[:60], "same ratio")):
        for field in (Mask(follow=0), Image("png", follow=0)):
            dataset = pair(dataset_of, None, mask=paletted(values)).with_fields(("jpg", field))
            with pytest.raises(ShardError, match=f"stored as 83x61.*{message}"):
                dataset[0]
    small = dataset_of({"a.x": encode(PHOTO), "a.y": encode(PHOTO.resize((41, 30)), "PNG")})
    first, second = small.with_fields(
        (Image("x", transform=T.RandomCrop(40)), Image("y", follow=0))
    )[0]
    assert (first.float() - second).abs().mean() < 30


def test_defaults_transforms_joins_and_replacements(dataset_of, tmp_path):
    members = {f"{n}.jpg": encode(PHOTO) for n in range(4)}
    masks = {"0.png": paletted(CLASSES), "2.png": b"bad", "3.png": paletted(CLASSES // 2)}
    image = Image("jpg", transform=T.CenterCrop((21, 23)))
    joined = pyshard.Joined(write_tar(tmp_path / "m.tar", masks), Mask(follow=0, default=255))
    own = Mask(follow=0, default=255, transform=lambda mask: mask + 1)
    _, *found = dataset_of(members | masks, (image, joined, own), on_error="replace")[:]
    centre = torch.tensor(CLASSES[20:41, 30:53]).long()
    expected = torch.stack([centre, torch.full((21, 23), 255), centre // 2, centre // 2])
    assert same(found, [expected, expected + 1])


def test_what_cannot_be_followed_is_refused(dataset_of):
    dataset = dataset_of({"a.jpg": encode(PHOTO), "a.png": paletted(CLASSES)})
    late = Image("jpg", transform=[lambda image: image, T.RandomCrop(8)], native=False)
    views = Image("jpg", transform=T.Views([T.Resize(8)] * 2))

    def blur_and_flip(image):
        return image

    class FlipWith(T.Compose):
        pass

    named = Image("jpg", transform=blur_and_flip, native=False)
    holding = Image("jpg", transform=FlipWith([T.ToTensor()]), native=False)
    cases = [
        ((named, Mask(follow=0)), "cannot see how blur_and_flip moves pixels"),
        ((holding, Mask(follow=0)), "cannot see how FlipWith moves pixels"),
        ((late, Mask(follow=0)), "cannot see how <lambda> moves pixels"),
        ((late, Geometry(0, matrix=True)), "cannot see how <lambda> moves pixels"),
        ((views, Mask(follow=0)), "several views"),
        (("jpg", Mask(follow="image")), r"must name an Image.*\[0\]"),
        ((Image(follow=1), Image(follow=0)), "that has no follow= itself. Add such an Image"),
    ]
    for fields, message in cases:
        with pytest.raises(ValueError, match=message):
            dataset.with_fields(fields)
    with pytest.raises(ValueError, match="fill=-1 does not fit"):
        Mask(fill=-1, dtype=torch.uint8)


def test_odd_types_transforms_and_defaults(dataset_of):
    dataset = dataset_of({"a.png": STORED["16 bits"][0], "b.jpg": encode(PHOTO), "c.txt": ""})
    fields = Mask(dtype=getattr(torch, "uint16", torch.int32)), Mask(transform=lambda m: True)
    found = dataset.subset([0]).with_fields(fields)[0]
    assert (found[0].tolist(), found[1]) == (DEPTH.tolist(), True)
    image = Image("jpg", transform=T.CenterCrop(4), default=torch.zeros(3, 4, 4, dtype=torch.uint8))
    masks = dataset.subset([1, 2]).with_fields((image, Mask(follow=0, default=255)))[:][1]
    assert same(masks, torch.full((2, 4, 4), 255))
    red = Image("png", follow=0, default=PIL.Image.new("RGB", (1, 1), "red"))
    assert dataset.subset([1]).with_fields((image, red))[0][1][:, 3, 3].tolist() == [255, 0, 0]


def beside(dataset_of, steps, *fields):
    members = {"a.jpg": encode(PHOTO, "PNG"), "a.png": paletted(CLASSES)}
    return dataset_of(members, (Image("jpg", transform=steps, native=False), *fields))


@pytest.mark.parametrize("matrix", [False, True])
def test_a_script_with_a_geometry_may_align_the_mask_itself(dataset_of, matrix):
    flip, geometry = T.RandomHorizontalFlip(1), Geometry(0, matrix=matrix)
    with pytest.raises(ValueError, match=r"Geometry.*follow=0.*follow=False"):
        beside(dataset_of, flip, Mask(), geometry)
    for steps, follow, expected in [
        (flip, 0, CLASSES[:, ::-1]),
        (flip, False, CLASSES),
        (T.Resize(8), None, CLASSES),
    ]:
        _, mask, _ = beside(dataset_of, steps, Mask(follow=follow), geometry)[0]
        assert np.array_equal(mask, expected)


@pytest.mark.parametrize("first", [[], [T.Resize(32)]])
def test_an_unknown_step_that_moves_nothing_leaves_the_mask_as_stored(dataset_of, first):
    steps = [*first, T.ToTensor(), v2.Lambda(lambda x: x * 2 - 1)]
    image, mask = beside(dataset_of, steps, Mask())[0]
    assert image.min() < 0
    assert np.array_equal(mask, CLASSES)


@pytest.mark.parametrize("step", [lambda x: x.flip(-1), lambda x: x[:, 3:]])
def test_an_unknown_step_that_moves_the_image_is_refused_when_it_runs(dataset_of, step):
    dataset = beside(dataset_of, [T.ToTensor(), step], Mask())
    with pytest.raises(ValueError, match=r"field 1 cannot follow.*follow=False"):
        dataset[0]
    _, mask = beside(dataset_of, [T.ToTensor(), step], Mask(follow=False))[0]
    assert np.array_equal(mask, CLASSES)
    with pytest.raises(ValueError, match=r"cannot repeat <lambda>.*follow=False"):
        beside(dataset_of, [T.RandomCrop(8), T.ToTensor(), step], Mask())


def with_alpha(mode):
    image = PHOTO.convert(mode)
    image.putalpha(PIL.Image.fromarray(CLASSES))
    return image


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (encode(with_alpha("RGB"), "PNG"), CLASSES),
        (encode(with_alpha("L"), "PNG"), CLASSES),
        (encode(with_alpha("RGB"), "WEBP"), CLASSES),
        (paletted(CLASSES, transparency=bytes(range(255, -1, -1))), 255 - CLASSES),
        (encode(PIL.Image.fromarray(CLASSES), "PNG", transparency=7), (CLASSES != 7) * 255),
        (encode(PHOTO, "WEBP"), np.full_like(CLASSES, 255)),
    ],
    ids=["RGBA", "LA", "WebP", "palette", "colour key", "opaque"],
)
def test_the_alpha_channel_is_a_mask_for_the_image_in_the_same_file(dataset_of, data, expected):
    fields = Image(transform=T.RandomCrop(32)), Mask(channel="alpha", follow=0), Geometry(0)
    for _, mask, geometry in draws(dataset_of({"a.png": data}, fields), 3):
        top, left = geometry[2:4].tolist()
        assert np.array_equal(mask, expected[top : top + 32, left : left + 32])


def test_an_image_prefers_another_file_to_that_of_an_alpha_mask(dataset_of):
    members = {"a.png": encode(with_alpha("L"), "PNG"), "a.bmp": encode(PHOTO, "BMP")}
    image, mask = dataset_of(members, (Image(), Mask(channel="alpha")))[0]
    assert np.array_equal(image.permute(1, 2, 0), PHOTO)
    assert np.array_equal(mask, CLASSES)


@pytest.mark.parametrize(
    ("data", "channel", "message"),
    [
        (encode(with_alpha("RGB"), "PNG"), None, r'Mask\(channel="alpha"\)'),
        (encode(PHOTO), "alpha", "a JPEG has no alpha channel"),
        (npy(CLASSES), "alpha", "leave channel= out"),
    ],
    ids=["transparent", "JPEG", "npy"],
)
def test_a_mask_with_the_wrong_channel_is_refused(dataset_of, data, channel, message):
    with pytest.raises(ShardError, match=message):
        dataset_of({"a.png": data}, (Mask(channel=channel),))[0]
