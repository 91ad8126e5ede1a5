"""The image that a user's function gets is lazy, and behaves exactly as Pillow's does."""

import copy
import gc
import io
import pickle
import random
import tracemalloc

import numpy as np
import PIL.Image
import PIL.ImageChops
import PIL.ImageDraw
import PIL.ImageEnhance
import PIL.ImageFilter
import PIL.ImageOps
import PIL.ImageStat
import PIL.PngImagePlugin
import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import pyshard
from pixels import MEAN, STD, needs_plain_pillow
from pyshard import compat
from shards import encode, picture, pillow, run_script, write_tar

pytestmark = pytest.mark.codec("jpeg")


def files():
    exif, text = PIL.Image.Exif(), PIL.PngImagePlugin.PngInfo()
    exif[0x0112] = 6
    text.add_text("prompt", "a cat")
    image = picture(61, 47)
    return {
        "jpeg": encode(image, exif=exif, dpi=(90, 90), icc_profile=b"profile"),
        "grey jpeg": encode(image.convert("L")),
        "progressive": encode(image, progressive=True),
        "png": encode(image, "PNG", pnginfo=text),
        "palette": encode(image.convert("P"), "PNG"),
        "transparent": encode(image, "PNG", transparency=(1, 2, 3)),
        "alpha": encode(image.convert("RGBA"), "PNG"),
        "webp": encode(image, "WEBP"),
        "gif": encode(image, "GIF"),
    }


FILES = files()


def lazily(function, data=FILES["jpeg"], mode="RGB"):
    """Return what a function gives for the lazy image of a file."""
    results = []
    stages = (
        compat.decode("pilrgb" if mode == "RGB" else "pill"),
        compat.map_dict(jpg=lambda image: results.append(function(image))),
    )
    list(compat.DataPipeline(lambda: [{"__key__": "a", "jpg": data}], *stages))
    return results[0]


def is_lazy(image):
    return isinstance(image, PIL.Image.Image) and type(image) is not PIL.Image.Image


def box(draw, image):
    if draw.random() < 0.2:  # It may be outside the image, empty, reversed or not whole.
        return tuple(draw.uniform(-5, 70) for _ in range(4))
    left, top = (draw.randrange(max(side, 1)) for side in image.size)
    return (
        left,
        top,
        draw.randint(left + 1, image.width + 1),
        draw.randint(top + 1, image.height + 1),
    )


def size(draw):
    return draw.choice([tuple, list])(draw.randint(draw.random() > 0.03, 80) for _ in range(2))


def saved(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def set_pixel(image):
    image.load()[0, 0] = 7 if image.mode == "L" else (7, 8, 9)


def late_call(image):
    crop = image.crop
    image.paste(5, (0, 0, 3, 3))
    return crop((0, 0, 2, 2))


# Each takes a random generator, an image and another image.
RECORDED = [
    lambda d, a, b: a.convert(d.choice(["L", "RGB", "RGB", "RGBA", "P", "1", "F", "nothing"])),
    lambda d, a, b: a.convert(mode=d.choice(["L", None])),
    lambda d, a, b: a.crop(box(d, a)),
    lambda d, a, b: a.crop(box=d.choice([None, list(box(d, a)), np.array(box(d, a)).tolist()])),
    lambda d, a, b: a.resize(size(d)),
    lambda d, a, b: a.resize(size(d), d.choice([*PIL.Image.Resampling, 99, "cubic"])),
    lambda d, a, b: a.resize(
        size=size(d), resample=d.randrange(6), reducing_gap=d.choice([None, 2])
    ),
    lambda d, a, b: a.transpose(d.choice([*PIL.Image.Transpose, -1, 7])),
    lambda d, a, b: a.filter(
        PIL.ImageFilter.GaussianBlur(d.choice([0, 1, d.random() * 9, (1, 2)]))
    ),
    lambda d, a, b: a.filter(d.choice([PIL.ImageFilter.GaussianBlur, PIL.ImageFilter.SHARPEN])),
    lambda d, a, b: a.copy(),
]
OTHERS = [
    lambda d, a, b: a.resize(size(d), 2, (0.5, 0, a.width, a.height)),
    lambda d, a, b: a.resize((d.uniform(1, 9), 4)),
    lambda d, a, b: a.convert("L", (0.2, 0.3, 0.5, 0)),
    lambda d, a, b: a.rotate(d.choice([0, 90, 33]), expand=d.random() < 0.5),
    lambda d, a, b: a.transform(size(d), PIL.Image.Transform.EXTENT, box(d, a)),
    lambda d, a, b: a.reduce(2),
    lambda d, a, b: a.point(lambda level: 255 - level),
    lambda d, a, b: a.quantize(8),
    lambda d, a, b: a.split(),
    lambda d, a, b: a.getchannel(0),
    lambda d, a, b: a.effect_spread(0),
    lambda d, a, b: (a.size, a.width, a.height, a.mode, a.format, a.getbands(), dict(a.info)),
    lambda d, a, b: (
        a.readonly,
        a.palette is None,
        a.has_transparency_data,
        repr(a).split(" at ")[0],
    ),
    lambda d, a, b: (hasattr(a, "shape"), getattr(a, "filename", None), hasattr(a, "tobytes")),
    lambda d, a, b: (a.getpixel((0, 0)), a.getextrema(), a.histogram(), a.getbbox(), a.entropy()),
    lambda d, a, b: (a.getcolors(9), a.getpalette(), a.getprojection(), a.tell(), a.tobytes()),
    lambda d, a, b: dict(a.getexif()),
    lambda d, a, b: ({PIL.Image.Image: 1}.get(type(a)), type(a) in (str, PIL.Image.Image)),
    lambda d, a, b: (a == b, a != b, a == a.copy()),
    lambda d, a, b: saved(a),
    lambda d, a, b: d.choice([np.array, np.asarray])(a),
    lambda d, a, b: PIL.Image.fromarray(np.asarray(a)),
    lambda d, a, b: d.choice([copy.copy, copy.deepcopy])(a),
    lambda d, a, b: pickle.loads(pickle.dumps(a)),
    lambda d, a, b: PIL.Image.blend(a, b, 0.3),
    lambda d, a, b: PIL.ImageChops.difference(a, b),
    lambda d, a, b: PIL.ImageEnhance.Contrast(a).enhance(0.5),
    lambda d, a, b: PIL.ImageStat.Stat(a).mean,
    lambda d, a, b: d.choice([PIL.ImageOps.exif_transpose, PIL.ImageOps.mirror])(a),
    lambda d, a, b: d.choice([PIL.ImageOps.fit, PIL.ImageOps.pad, PIL.ImageOps.contain])(
        a, size(d)
    ),
    lambda d, a, b: PIL.Image.Image.transpose(a, 2),
]
IN_PLACE = [
    lambda d, a, b: a.paste(b.copy(), (d.randrange(9), 0)),
    lambda d, a, b: a.paste(9, (0, 0, 5, 5)),
    lambda d, a, b: a.putpixel((0, 0), 3),
    lambda d, a, b: a.putalpha(128),
    lambda d, a, b: a.putdata([1]),
    lambda d, a, b: a.thumbnail(size(d)),
    lambda d, a, b: a.frombytes(bytes(len(a.tobytes()))),
    lambda d, a, b: a.info.update(note=d.random()),
    lambda d, a, b: a.info.update(transparency=1 if a.mode == "L" else (1, 2, 3)),
    lambda d, a, b: a.info.pop("exif", None),
    lambda d, a, b: setattr(a, d.choice(["info", "label"]), {"own": 1}),
    lambda d, a, b: getattr(a, "label", None),
    lambda d, a, b: PIL.ImageDraw.Draw(a).line((0, 0, 30, 20), 200),
    lambda d, a, b: PIL.ImageOps.exif_transpose(a, in_place=True),
    lambda d, a, b: set_pixel(a),
    lambda d, a, b: late_call(a),
]


def content(value):
    """Return a value that is equal for two results only if a program cannot tell them apart."""
    if isinstance(value, PIL.Image.Image):
        return value.mode, value.size, dict(value.info), value.tobytes(), value.getpalette()
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.flags.writeable, value.tobytes()
    return list(map(content, value)) if isinstance(value, tuple) else repr(value)


def random_uses(seed, image):
    """Apply random methods to an image and to the results, and return all that can be observed."""
    draw, images, seen = random.Random(seed), [image], []
    for _ in range(draw.randint(1, 12)):
        use = draw.choice(draw.choices([RECORDED, OTHERS, IN_PLACE], [4, 1, 1])[0])
        first = images[-1] if draw.random() < 0.6 else draw.choice(images)
        try:
            result = use(draw, first, draw.choice(images))
        except Exception as error:
            result = type(error), str(error)
        if isinstance(result, PIL.Image.Image):
            if min(result.size):
                images.append(result)  # Its pixels are only compared at the end.
        else:
            seen.append(content(result))
    draw.shuffle(images)
    return seen + list(map(content, images))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", FILES)
def test_random_uses_give_pillows_results(name, mode):
    data, first = FILES[name], 1000 * list(FILES).index(name) + 500 * (mode == "L")
    for seed in range(first, first + 150):
        actual = lazily(lambda image, seed=seed: random_uses(seed, image), data, mode)
        assert actual == random_uses(seed, pillow(data, mode)), seed


@needs_plain_pillow
def test_the_recorded_methods_do_not_use_pillows_pixels(monkeypatch):
    def views(image):
        blurred = image.convert("RGB").crop((3, 4, 50, 40)).filter(PIL.ImageFilter.GaussianBlur(1))
        result = blurred.resize((20, 24)).transpose(PIL.Image.Transpose.ROTATE_90).convert("L")
        return is_lazy(result), result.size, result.info["dpi"], np.asarray(result)

    *_, expected = views(pillow(FILES["jpeg"]))
    lazily(views)
    monkeypatch.setattr(PIL.Image.Image, "load", None)
    *facts, actual = lazily(views)
    assert facts == [True, (24, 20), (90, 90)]
    assert np.array_equal(actual, expected)


def torchvision_steps(V):
    return V.Compose(
        [
            V.RandomResizedCrop(32),
            V.RandomHorizontalFlip(),
            V.RandomApply([V.ColorJitter(0.4, 0.4, 0.4, 0.1), V.RandomRotation(20)]),
            V.RandomCrop(30, padding=2),
            V.RandomGrayscale(0.3),
            V.CenterCrop(28),
            V.PILToTensor(),
        ]
    )


def timm_steps(**options):
    return pytest.importorskip("timm.data").create_transform(32, **options)


def processor(name):
    instance = getattr(pytest.importorskip("transformers"), name)()
    return lambda image: instance(image, return_tensors="pt")["pixel_values"]


LIBRARIES = {
    "v1": lambda: torchvision_steps(v1),
    "v2": lambda: torchvision_steps(v2),
    "v1 floats": lambda: v1.Compose([v1.Resize(30), v1.ToTensor(), v1.Normalize(MEAN, STD)]),
    "v2 image": lambda: v2.Compose([v2.ToImage(), v2.Resize(30, antialias=True)]),
    "ten crops": lambda: lambda image: torch.stack([*map(v1.ToTensor(), v1.TenCrop(20)(image))]),
    "timm": lambda: timm_steps(is_training=True, auto_augment="rand-m9"),
    "timm, evaluation": timm_steps,
    "CLIP": lambda: processor("CLIPImageProcessor"),
    "ViT": lambda: processor("ViTImageProcessor"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LIBRARIES)
def test_libraries_give_the_same_results(name):
    transform = LIBRARIES[name]()
    for seed in range(8):

        def seeded(image, seed=seed):
            torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
            return transform(image)

        assert torch.equal(lazily(seeded), seeded(pillow(FILES["jpeg"])))


@pytest.fixture
def decodes(monkeypatch):
    """A list that grows whenever native code starts to decode a file for a lazy image."""
    files, job = [], pyshard._core.ImageJob

    def counted(pipeline, image, *others):
        files.extend([image] if isinstance(image, bytes) else [])
        return job(pipeline, image, *others)

    monkeypatch.setattr(pyshard._core, "ImageJob", counted)
    return files


def test_the_views_of_an_image_share_one_decode(decodes):
    def views(image):
        return [np.array(image.crop((n, n, n + 9, n + 9))) for n in range(12)]

    samples = [{"__key__": str(n), "jpg": encode(picture(40, 30, n))} for n in range(20)]
    pipeline = compat.DataPipeline(
        lambda: samples, compat.decode("pil"), compat.map_dict(jpg=views)
    )
    assert len(list(pipeline)) == 20
    assert len(decodes) == 21  # Only the first image is decoded in part before it is reused.


def kept_by_field(path, keep):
    field = pyshard.Image(transform=lambda image: keep(image) or torch.zeros(1), native=False)
    list(pyshard.Loader(pyshard.ShardDataset(path, (field, "bin")), 4))


def kept_by_map(path, keep):
    dataset = compat.WebDataset(str(path), shardshuffle=False).decode("pil")
    list(dataset.select(lambda sample: keep(sample["jpg"])).map(len).select(lambda _: False))


@pytest.mark.parametrize("load", [kept_by_field, kept_by_map])
def test_a_kept_image_stays_valid_and_holds_only_its_own_bytes(tmp_path, load):
    members, kept = {}, []
    for n in range(12):
        members |= {f"{n:02}.jpg": encode(picture(40, 30, n)), f"{n:02}.bin": bytes(2**20)}
    load(path := write_tar(tmp_path / "0.tar", members), lambda image: None)
    tracemalloc.start()
    try:
        load(path, lambda image: kept.append(image.crop((1, 2, 30, 20))))
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 2**19
    finally:
        tracemalloc.stop()
    path.unlink()
    assert all(map(is_lazy, kept))
    expected = [pillow(members[f"{n:02}.jpg"]).crop((1, 2, 30, 20)) for n in range(12)]
    assert kept == expected


OTHER_PILLOWS = {
    # Its images keep their size outside of their attributes.
    "unknown internals": """
sizes = {}
PIL.Image.Image._size = property(
    lambda image: sizes[id(image)][0],
    lambda image, size: sizes.__setitem__(id(image), (size, image)),
)
expects_lazy = False
""",
    "another default filter": """
resize = PIL.Image.Image.resize
PIL.Image.Image.resize = lambda image, size, resample=None: resize(image, size, resample or 0)
expects_lazy = True
""",
}


@pytest.mark.parametrize("change", OTHER_PILLOWS)
def test_a_pillow_that_differs_gives_its_own_results(tmp_path, change):
    (tmp_path / "a.jpg").write_bytes(FILES["jpeg"])
    script = f"""
import PIL.Image
{OTHER_PILLOWS[change]}
from pyshard import compat

def check(image):
    assert (type(image) is not PIL.Image.Image) == expects_lazy
    assert image.resize((9, 7)) == PIL.Image.open("a.jpg").convert("RGB").resize((9, 7))
    print("checked")

samples = [dict(__key__="a", jpg=open("a.jpg", "rb").read())]
list(compat.DataPipeline(lambda: samples, compat.decode("pil"), compat.map_dict(jpg=check)))
"""
    assert "checked" in run_script(script, cwd=tmp_path).stdout
