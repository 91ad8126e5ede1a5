"""The advice about fields and their transforms leads to the right values."""

import functools
import io
import json
import re

import numpy as np
import PIL.Image
import pytest
import torch
from advising import STRICT, quoted, quoted_options, refused, warned
from torchvision.transforms import v2

import pyshard
from pyshard import Boxes, Image, Json, Loader, Mask, Text, buckets
from pyshard import transforms as T
from shards import chw, encode, picture, write_tar

pytestmark = STRICT
PHOTO = picture(12, 8)
PIXELS = chw(PHOTO)
PNG = encode(PHOTO, "PNG")
CLASSES = torch.arange(96).view(8, 12)
FLIP = T.RandomHorizontalFlip(1)


def png_of(values):
    return encode(PIL.Image.fromarray(np.ascontiguousarray(values, np.uint8)), "PNG")


def rotated(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encode(PHOTO, "PNG", exif=exif)


def mirror(image):
    return image.transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT)


def unchanged(image):
    return image


def equal(value, expected):
    value = chw(value) if isinstance(value, PIL.Image.Image) else value
    return value.shape == expected.shape and torch.allclose(
        value.double(), expected.double(), atol=1e-5
    )


@pytest.fixture
def load(dataset_of):
    """Return a function that reads fields from a sample with an image and a mask."""

    def read(*fields, files=None, **options):
        members = {"png": PNG, "mask.png": png_of(CLASSES)} | (files or {})
        return dataset_of({f"0.{name}": data for name, data in members.items()}, fields, **options)[
            0
        ]

    return read


def mask(**options):
    return Mask("mask.png", **options)


def image(*steps, **options):
    return Image("png", transform=list(steps), **options)


def test_a_file_that_some_samples_lack(dataset_of):
    create = functools.partial(dataset_of, {"0.cls": "0", "1.cls": "1", "1.txt": "b"})
    message = refused(lambda: list(create(("cls", "txt"))), "give the field a default=")
    assert list(create(("cls", "txt"), **quoted_options(message, r"pass (\S+)"))) == [(1, "b")]
    assert list(create(("cls", Text(default="")))) == [(0, ""), (1, "b")]
    message = refused(lambda: create(("text",)), "use one of those")
    assert create((quoted(message, r"('t\w+') \(1\)"),), on_missing="drop")[0] == ("b",)


def test_images_with_two_extensions(dataset_of):
    create = functools.partial(dataset_of, {"0.png": PNG, "1.bmp": encode(PHOTO, "BMP")})
    message = refused(lambda: list(create(("png",))))
    for pattern in ("use the field ('.*?')", r"or (pyshard\S+\))"):
        dataset = create((quoted(message, pattern),))
        assert [equal(value, PIXELS) for (value,) in dataset] == [True, True]

    message = refused(lambda: create(("png",), on_missing="drop"), "then call with_fields()")
    with pytest.warns(UserWarning, match="left out"):
        opened = create((quoted(message, r"the field (pyshard.Bytes\S+\))"),), on_missing="drop")
    ((value,),) = opened.with_fields(("png",))
    assert equal(value, PIXELS)


def test_text_and_json(load, dataset_of):
    files = {"txt": "é".encode("cp1252"), "json": '{"a": {"b": 3}}'}
    load = functools.partial(load, files=files)
    refused(lambda: load("txt"), "Text(encoding=...)")
    assert load(Text(encoding="cp1252")) == ("é",)
    assert load(quoted(refused(lambda: load("txt;png")), "such as (.*)")) == (b"\xe9",)

    message = refused(lambda: load(Json(path="a.c")), "Correct path=", "Json(default=...)")
    assert load(Json(path="a." + quoted(message, r"the keys (\[.*\])")[0])) == (3,)

    for text, options in [("{}", {}), ('{"n": null}', {"dtype": torch.int64})]:
        create = functools.partial(dataset_of, {"0.json": text, "1.json": '{"n": 1}'})
        refused(functools.partial(list, create((Json(path="n", **options),))), "Json(default=...)")
        assert list(create((Json(path="n", default=7, **options),))) == [(7,), (1,)]


def test_a_field_as_a_default(load):
    refused(lambda: Text("title", default=Text()), "default=None", "ShardDataset(transform=...)")
    with pytest.warns(UserWarning, match="no sample has a file"):
        value = load(
            Text("title", default=None),
            Text(),
            files={"txt": "b"},
            transform=lambda s: s[0] or s[1],
        )
    assert value == "b"


def test_transforms_in_the_wrong_place(dataset_of):
    create = functools.partial(dataset_of, {"0.png": PNG})
    refused(lambda: create(("png",), transform=FLIP), "belongs in pyshard.Image(transform=...)")
    dataset, field = create(("png",)), image()
    refused_by = functools.partial(pytest.raises, AttributeError, match=r"dataset.with_fields\(\)")
    for target in (dataset, field):
        with refused_by():
            target.transform = FLIP
    assert equal(dataset.with_fields((image(FLIP),))[0][0], PIXELS.flip(2))


def test_the_limit_on_the_pixels_of_all_frames(load):
    files = {"tif": encode(PHOTO, "TIFF", save_all=True, append_images=[mirror(PHOTO)])}
    refused(lambda: load(pyshard.Images("tif", max_pixels=100), files=files), "a larger max_pixels")
    ((first, second),) = load(pyshard.Images("tif", max_pixels=200), files=files)
    assert equal(first, PIXELS)
    assert equal(second, PIXELS.flip(2))


def test_an_image_with_more_than_8_bits(load):
    depth = 600 * CLASSES
    files = {"png": encode(PIL.Image.fromarray(depth.numpy().astype(np.int32)), "TIFF")}
    field = quoted(refused(lambda: load("png", files=files)), r"with (pyshard.*\))", source="png")
    assert equal(load(field, files=files)[0], depth)


@pytest.mark.parametrize(
    "values", [CLASSES.numpy() * 9, CLASSES.numpy() / 128], ids=["int", "float"]
)
def test_a_mask_that_does_not_fit_its_type(load, values):
    np.save(stored := io.BytesIO(), values)
    load = functools.partial(load, files={"npy": stored.getvalue()})
    dtype = quoted(refused(lambda: load(Mask("npy", dtype=torch.uint8))), r"such as (\S+)")
    assert equal(load(Mask("npy", dtype=dtype))[0], torch.from_numpy(values))


def test_a_mask_with_colours(load):
    load = functools.partial(load, files={"mask.png": PNG})
    refused(lambda: load(mask()), 'Image(follow=...) and use steps with interpolation="nearest"')
    leader = image(T.Resize((16, 24), interpolation="nearest"), FLIP)
    _, colours = load(leader, Image("mask.png", follow=0))
    assert equal(colours, chw(mirror(PHOTO.resize((24, 16), PIL.Image.Resampling.NEAREST))))


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        (lambda **o: (image(FLIP), mask(**o), image()), "Pass follow= to name the image"),
        (lambda **o: (image(FLIP), mask(**o), pyshard.Geometry(0)), "Pass follow=0"),
        (
            lambda **o: (
                image(T.CenterCrop((8, 12)), FLIP),
                mask(transform=v2.CenterCrop((8, 12)), **o),
            ),
            "Pass follow=0",
        ),
    ],
    ids=["two images", "geometry", "own transform"],
)
def test_a_mask_that_may_be_misaligned(load, fields, advice):
    refused(lambda: load(*fields()), advice, "or pass follow=False")
    assert equal(load(*fields(follow=0))[1], CLASSES.flip(1))
    assert equal(load(*fields(follow=False))[1], CLASSES)


@pytest.mark.parametrize(
    ("steps", "follow", "advice"),
    [
        ((unchanged, FLIP), None, "only with steps that run in C++"),
        ((unchanged, FLIP), 0, "Put the native steps that move pixels first"),
        ((mirror,), None, "Use a step of pyshard.transforms instead, before any Python step"),
    ],
)
def test_a_flip_that_the_mask_cannot_see(load, steps, follow, advice):
    refused(lambda: load(image(*steps, native=False), mask(follow=follow)), advice)
    pixels, classes = load(image(FLIP), mask(follow=follow), transform=unchanged)
    assert equal(pixels, PIXELS.flip(2))
    assert equal(classes, CLASSES.flip(1))
    assert equal(load(image(*steps, native=False), mask(follow=False))[1], CLASSES)


@pytest.mark.parametrize("follow", [None, 0])
def test_a_mask_of_several_views(load, follow):
    refused(
        lambda: load(image(T.Views([FLIP, []])), mask(follow=follow)), "ne Image field for each"
    )
    *_, first, second = load(image(FLIP), image(), mask(follow=0), mask(follow=1))
    assert equal(first, CLASSES.flip(1))
    assert equal(second, CLASSES)


def test_a_follower_with_its_own_moves(load):
    coin = T.RandomHorizontalFlip()
    advice = "Put that step into the transform of field 0", "pass follow=False"
    refused(lambda: load(image(), image(coin, follow=0)), *advice)
    assert equal(*load(image(coin), image(follow=0)))

    steps = T.Resize((8, 12)), T.CenterCrop(4)
    refused(lambda: load(image(*steps), image(*steps, follow=0)), "Remove those steps", advice[1])
    for follower in (image(follow=0), image(*steps, follow=False)):
        assert equal(load(image(*steps), follower)[1], PIXELS[:, 2:6, 4:8])

    message = refused(lambda: load(image(FLIP), mask(follow="image")))
    (leader,) = quoted(message, "Pass one of (.*)")
    assert equal(load(image(FLIP), mask(follow=leader))[1], CLASSES.flip(1))


def test_a_step_that_would_blend_a_mask(load):
    def resized(step, **options):
        return load(mask(transform=step, **options))[0]

    message = refused(lambda: resized(v2.Resize((4, 6))), "nearest-neighbour", "torch.float32")
    resize = quoted(message, r"Resize a mask with (\S+),")
    assert equal(resized(resize((4, 6), "nearest")), CLASSES[::2, ::2])
    blended = v2.Resize((4, 6))(CLASSES[None].float())[0]
    assert equal(resized(resize((4, 6)), dtype=torch.float32), blended)


def test_a_mask_of_an_image_with_an_exif_rotation(load):
    upside_down = functools.partial(load, files={"png": rotated(3)})
    upright = image(exif_orientation=True)
    refused(lambda: upside_down(upright, mask()), "upright=True if", "upright=False if")
    for follow in (None, 0):
        fields = image(), mask(upright=True, follow=follow)
        refused(functools.partial(upside_down, *fields), "exif_orientation=True")
    assert equal(upside_down(upright, mask(upright=True))[1], CLASSES)
    assert equal(upside_down(upright, mask(upright=False))[1], CLASSES.flip(0, 1))

    refused(lambda: image(follow=0, exif_orientation=True), "leave out exif_orientation")
    assert equal(upside_down(upright, image(follow=0))[1], PIXELS.flip(1, 2))

    sideways = functools.partial(load, files={"png": rotated(6), "mask.png": png_of(CLASSES.T)})
    refused(lambda: sideways(image(FLIP), mask()), "give the image exif_orientation=True")
    options = quoted_options(refused(lambda: sideways(upright, mask(upright=False))), r"fits (\S+)")
    assert equal(sideways(upright, mask(**options))[1], CLASSES.T)


def test_a_mask_of_another_shape(load):
    load = functools.partial(load, image(FLIP), files={"mask.png": png_of(CLASSES[:2])})
    options = quoted_options(refused(lambda: load(mask())), r"needs (\S+)")
    assert equal(load(mask(**options))[1], CLASSES[:2])


def test_a_mask_whose_image_is_missing(dataset_of):
    members = {"0.mask.png": png_of(CLASSES), "1.mask.png": png_of(CLASSES), "1.png": PNG}

    def masks(field, **options):
        return [
            equal(m, CLASSES.flip(1)) for _, m in dataset_of(members, (field, mask()), **options)
        ]

    refused(lambda: masks(image(FLIP, default=None)), 'on_missing="drop"', "a PIL image as its")
    assert masks(image(FLIP), on_missing="drop") == [True]
    assert masks(image(FLIP, default=PHOTO)) == [True, True]


@pytest.mark.parametrize(
    ("stored", "format"),
    [
        ([6, 4, 9, 6], "xyxyn"),
        ([0.5, 0.5, 0.75, 0.75], "xyxy"),
        ([6, 4, 3, 2], "xyxy"),
        ([0.5, 0.5, 0.25, 0.25], "xyxyn"),
    ],
)
def test_boxes_in_another_format(load, stored, format):
    def boxes(**options):
        files = {"json": json.dumps({"annotations": [{"bbox": stored}]})}
        return load(image(), Boxes(follow=0, **options), files=files)[1]["boxes"].tolist()

    path = quoted(refused(lambda: boxes(path="annotations")), 'such as (".*")')
    options = quoted_options(refused(lambda: boxes(path=path, format=format)), r"ass (format=\S+)")
    assert boxes(path=path, **options) == [[6, 4, 9, 6]]


def test_a_negative_width_is_not_blamed_on_the_format(load):
    field = Boxes(path="boxes", format="xywh", follow=0)
    message = refused(lambda: load(image(), field, files={"json": '{"boxes": [[6, 4, -3, 2]]}'}))
    assert message.endswith("negative width or height in the format 'xywh'")


def test_boxes_of_an_image_with_an_exif_rotation(load):
    def boxes(**options):
        fields = image(exif_orientation=True), Boxes(path="boxes", follow=0, **options)
        files = {"png": rotated(3), "json": '{"boxes": [[0, 0, 3, 2]]}'}
        return load(*fields, files=files)[1]["boxes"].tolist()

    refused(boxes, "upright=True if", "upright=False if")
    assert boxes(upright=True) == [[0, 0, 3, 2]]
    assert boxes(upright=False) == [[9, 6, 12, 8]]


def test_what_geometry_cannot_report(load):
    late = image(unchanged, FLIP, native=False)
    refused(lambda: load(late, pyshard.Geometry(0)), "Move it before the first Python step")
    early = image(FLIP, unchanged, native=False)
    warned(lambda: load(early, pyshard.Geometry(0)), "Python steps into the dataset's transform=")
    assert load(image(FLIP), pyshard.Geometry(0), transform=unchanged)[1][-1] == 1
    vertical = image(T.RandomVerticalFlip(1))
    message = warned(lambda: load(vertical, pyshard.Geometry(0)), "Pass matrix=True")
    geometry = pyshard.Geometry(0, **quoted_options(message, r"Pass (\S+)"))
    assert load(vertical, geometry)[1].tolist() == [[1, 0, 0], [0, -1, 8], [0, 0, 1]]


FLOATS = PIXELS / 255
HALF = T.Normalize(0.5, 0.5)
ERASE = functools.partial(T.RandomErasing, 0)
TO_FLOAT = T.ToDtype(torch.float32, scale=True)
SMALL = chw(PHOTO.resize((6, 4), PIL.Image.Resampling.BOX))


class Flip(v2.RandomHorizontalFlip):
    pass


# The steps that are refused, the advice, the steps that follow it, and their result.
STEPS = [
    ([T.ToTensor], "write ToTensor()", [T.ToTensor()], FLOATS),
    ([T.ToTensor(), T.ToTensor()], "Remove one of the conversions", [T.ToTensor()], FLOATS),
    ([HALF], "Put ToTensor() before it", [T.ToTensor(), HALF], 2 * FLOATS - 1),
    ([TO_FLOAT], "Put ToTensor() before it", [T.ToTensor(), TO_FLOAT], FLOATS),
    (
        [T.PILToTensor(), HALF],
        "Put ToDtype(torch.float32, scale=True) before",
        [T.PILToTensor(), TO_FLOAT, HALF],
        2 * FLOATS - 1,
    ),
    (
        [T.ToTensor(), T.Normalize([0.5] * 2, 0.5)],
        "one value for each channel",
        [T.ToTensor(), T.Normalize([0.5] * 3, 0.5)],
        2 * FLOATS - 1,
    ),
    ([ERASE()], "Put it after ToTensor()", [T.ToTensor(), ERASE()], FLOATS),
    ([T.ToTensor(), ERASE(value=[0, 0])], "a single value", [T.ToTensor(), ERASE(value=0)], FLOATS),
    (
        [T.PILToTensor(), ERASE(value="random")],
        "Convert the image to floats before",
        [T.PILToTensor(), TO_FLOAT, ERASE(value="random")],
        FLOATS,
    ),
    (
        [T.ToTensor(), ERASE(), HALF],
        "Make RandomErasing the last step",
        [T.ToTensor(), HALF, ERASE()],
        2 * FLOATS - 1,
    ),
    (
        [T.ToTensor(), T.RandomInvert(1)],
        "before ToTensor()",
        [T.RandomInvert(1), T.ToTensor()],
        1 - FLOATS,
    ),
    (
        [T.ToTensor(), v2.RandomInvert(1)],
        "Move the step before that conversion",
        [v2.RandomInvert(1), T.ToTensor()],
        1 - FLOATS,
    ),
    (
        [T.RandomApply([FLIP, T.ToTensor()], 1)],
        "out of the random container",
        [T.RandomApply([FLIP], 1), T.ToTensor()],
        FLOATS.flip(2),
    ),
    (
        [T.PILToTensor(), T.Resize((4, 6), "box")],
        "Resize the image before converting it",
        [T.Resize((4, 6), "box"), T.PILToTensor()],
        SMALL,
    ),
    (
        [T.ToTensor(), v2.Resize((4, 6), antialias=False)],
        "Set antialias=True",
        [T.ToTensor(), v2.Resize((4, 6), antialias=True)],
        v2.Resize((4, 6))(FLOATS),
    ),
    (
        [T.PILToTensor(), v2.RandomRotation((180, 180), v2.InterpolationMode.BICUBIC)],
        "or move the step before the conversion",
        [v2.RandomRotation((180, 180), v2.InterpolationMode.BICUBIC), T.PILToTensor()],
        PIXELS.flip(1, 2),
    ),
    ([Flip(1)], "Use the base class", [v2.RandomHorizontalFlip(1)], PIXELS.flip(2)),
    ([lambda image: image.convert("RGB")], "converts to RGB, remove it", [], PIXELS),
]


@pytest.mark.parametrize(("wrong", "advice", "right", "result"), STEPS, ids=[s[1] for s in STEPS])
def test_steps_that_are_refused_or_not_native(load, wrong, advice, right, result):
    refused(lambda: load(image(*wrong, native=True)), advice)
    assert equal(load(image(*right, native=True))[0], result)


def test_a_python_step(load):
    refused(lambda: image(mirror, native=True), "leave out native=True")
    warned(lambda: image(mirror), "native=False to silence this")
    assert equal(load(image(mirror, native=False))[0], PIXELS.flip(2))


def test_steps_around_views(load):
    refused(lambda: image(T.Views([FLIP, []]), T.ToTensor()), "Put the step inside each view")
    nested = T.Views([T.Views([FLIP, []])])
    refused(lambda: image(nested, native=True), "a single Views at the top level")
    ((first, second),) = load(image(T.Views([[FLIP, T.ToTensor()], T.ToTensor()]), native=True))
    assert equal(first, FLOATS.flip(2))
    assert equal(second, FLOATS)


@pytest.mark.parametrize("before", [[], [unchanged]], ids=["native", "python"])
def test_a_crop_that_is_larger_than_the_image(load, before):
    def cropped(*steps, **options):
        return load(image(*before, *steps, T.RandomCrop((16, 24), **options), native=False))[0]

    assert re.search("esize .* first, or set pad_if_needed=True", refused(cropped))
    nearest = PHOTO.resize((24, 16), PIL.Image.Resampling.NEAREST)
    assert equal(cropped(T.Resize((16, 24), "nearest")), chw(nearest))
    padded = cropped(pad_if_needed=True)
    padded = chw(padded) if isinstance(padded, PIL.Image.Image) else padded
    assert (padded.shape, padded.sum()) == ((3, 16, 24), PIXELS.sum())


@pytest.fixture
def bucketed(dataset_of):
    """Return a function that gives the shapes of the batches of a wide and a tall image."""

    def shapes(*steps, third=None, sizes=None, **options):
        members = {"0.png": PNG, "1.png": encode(picture(8, 12), "PNG")} | (third or {})
        dataset = dataset_of(members, (image(*steps, T.PILToTensor(), native=False),), **options)
        return sorted(tuple(x.shape[2:]) for (x,) in Loader(buckets(dataset, 0, sizes=sizes), 4))

    return shapes


def test_buckets_of_shapes_that_cannot_be_known(bucketed):
    resize = T.ResizeToBucket([(4, 6), (6, 4)])
    refused(lambda: bucketed(unchanged, resize), "Move it before the first Python step")
    assert bucketed(resize, unchanged) == [(4, 6), (6, 4)]

    choice = T.RandomChoice([T.Resize(4), T.Resize(8)])
    refused(lambda: bucketed(choice), "replace the steps that choose a random size")
    assert bucketed(resize) == [(4, 6), (6, 4)]


def test_buckets_with_bad_images_or_sizes(bucketed):
    bad = {"2.png": b"no image"}
    options = quoted_options(refused(lambda: bucketed(third=bad)), r"pass (\S+)$")
    assert bucketed(third=bad, **options) == [(8, 12), (12, 8)]

    message = refused(lambda: bucketed(sizes=[8, 12]))
    sizes = quoted(message, r"as (np.*\)) does", heights=[8, 12], widths=[12, 8])
    refused(lambda: bucketed(sizes=sizes[:, ::-1]), "heights and widths as the image field sees")
    assert bucketed(sizes=sizes) == [(8, 12), (12, 8)]


def test_options_that_do_not_combine(load):
    refused(lambda: image(cache_gb=0.01, reducing_gap=2), "Remove reducing_gap")
    refused(lambda: image(cache_gb=0), "Pass None for no cache")
    refused(lambda: load(image(cache_gb=9999)), "Pass a smaller value")
    for size in (0.01, None):
        assert equal(load(image(cache_gb=size))[0], PIXELS)

    refused(lambda: pyshard.Images("png", follow=0), "pyshard.Image(follow=...)")
    refused(lambda: image(upright=False), "Pass follow= with the image field's name")
    assert equal(load(image(FLIP), image(follow=0, upright=False))[1], PIXELS.flip(2))

    refused(lambda: T.Resize((4, 6), max_size=9), "the shorter side as size, or remove max_size")
    for step in (T.Resize(4, "box", max_size=9), T.Resize((4, 6), "box")):
        assert equal(load(image(step))[0], SMALL)


def test_views_of_a_video(load):
    clips = pytest.importorskip("clips")
    load = functools.partial(load, files={"mp4": (data := clips.video(count=2))})
    video = functools.partial(pyshard.Video, frames=2)
    refused(lambda: load(video(transform=T.Views([[], FLIP]))), "a Video field for each view")
    plain, flipped = load(video(), video(transform=FLIP))
    assert equal(plain, clips.all_frames(data)[0])
    assert equal(flipped, plain.flip(3))


def test_a_mirrored_border_of_a_random_crop(load):
    crop = functools.partial(v2.RandomCrop, (12, 16), pad_if_needed=True, padding_mode="reflect")
    refused(lambda: image(crop(padding=2), native=True), "Replace padding= with a separate Pad")
    field = image(v2.Pad(2, padding_mode="reflect"), crop(), native=True)
    assert equal(load(field)[0], chw(crop(padding=2)(PHOTO)))


def test_buckets_of_a_follower_or_of_views(dataset_of):
    fields = image(T.Views([[], FLIP])), image(), image(follow=1)
    dataset = dataset_of({"0.png": PNG}, fields)
    for by in (0, 2):
        refused(functools.partial(buckets, dataset, by), "another image field, or an array")
    for by in (1, [0]):
        ((_, _, follower),) = Loader(buckets(dataset, by), 1)
        assert equal(follower[0], PIXELS)


def test_buckets_with_an_unknown_size(dataset_of):
    dataset = dataset_of({"0.png": PNG, "1.png": PNG}, (image(),))
    sizes = np.array([[np.nan, np.nan], [8, 12]])
    refused(lambda: buckets(dataset, 0, sizes=sizes), "remove such samples with subset()")
    assert buckets(dataset.subset([1]), 0, sizes=sizes[1:]).counts() == {(8, 12): 1}


def test_several_joined_images(dataset_of, tmp_path):
    other = write_tar(
        tmp_path / "other.tar", {"1.a.png": PNG, "1.b.png": encode(mirror(PHOTO), "PNG")}
    )
    refused(lambda: pyshard.Joined(other, pyshard.Images()), "a separate Joined field for each")
    fields = tuple(pyshard.Joined(other, Image(name)) for name in ("a.png", "b.png"))
    ((first, second),) = dataset_of({"1.cls": "0"}, fields)
    assert equal(first, PIXELS)
    assert equal(second, PIXELS.flip(2))


def test_too_many_extensions_or_no_fields(dataset_of):
    members = {"0.cls": "3"} | {f"0.{n}.txt": "a" for n in range(1100)}
    refused(lambda: dataset_of(members), "or pass fields=")
    assert list(dataset_of(members, ("cls",))) == [(3,)]
    refused(lambda: dataset_of({"0.cls": "3"}, {}), "leave it out")
    assert dataset_of({"0.cls": "3"})[0]["cls"] == 3
