"""A user's own step runs in Python, and the steps around it natively."""

import gc
import io
import logging
import multiprocessing
import time
import weakref

import numpy as np
import PIL.ImageOps
import PIL.PngImagePlugin
import pytest
import torch

import pyshard
import seams
from pixels import in_python, needs_plain_pillow
from pyshard import transforms as T
from shards import chw, encode, picture, pillow

pytestmark = needs_plain_pillow
IMAGE = picture(61, 47)
NORMALIZE = T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))
invert = PIL.ImageOps.invert


def grey(image):
    return image.convert("L")


def with_alpha(image):
    return image.convert("RGBA")


def halve(tensor):
    return tensor // 2


def dataset_with(shards, steps, **options):
    return pyshard.ShardDataset(shards, (pyshard.Image(transform=steps, native=False),), **options)


def images_of(loader):
    return torch.cat([images for (images,) in loader])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "steps",
    [
        [invert, T.Resize((20, 30)), T.ToTensor(), NORMALIZE],
        [T.Resize(30), invert, T.CenterCrop(21), invert, T.Pad(2), T.PILToTensor()],
        [grey, T.Resize(19), T.ToTensor()],
        [with_alpha, T.Resize(19), T.PILToTensor()],
        [T.PILToTensor(), halve, T.CenterCrop(20), T.ToDtype(torch.float32, True), NORMALIZE],
        [T.CenterCrop(20), T.ToTensor(), torch.sqrt, NORMALIZE],
        [T.CenterCrop(20), T.ToTensor(), torch.flatten],
    ],
)
def test_the_result_is_pythons(transformed, steps, channels_last):
    batch, _ = transformed(IMAGE, steps, 5, native=False, channels_last=channels_last)
    expected = in_python(steps, IMAGE)
    torch.testing.assert_close(batch, expected.expand(5, *expected.shape))
    if batch.dim() == 4 and channels_last:
        assert batch.is_contiguous(memory_format=torch.channels_last)


def test_known_steps_after_it_are_not_called(transformed, monkeypatch):
    steps = [invert, T.Resize((20, 30)), T.ToTensor()]
    expected = in_python(steps, IMAGE)
    for step in steps[1:]:
        monkeypatch.setattr(type(step), "__call__", None)
    torch.testing.assert_close(transformed(IMAGE, steps, native=False)[0][0], expected)


@pytest.mark.since("torchvision", "0.24")
def test_a_mask_is_not_resized_as_an_image(transformed):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    from torchvision import tv_tensors

    for wrap in (tv_tensors.Mask, tv_tensors.Image):
        steps = [T.PILToTensor(), lambda t, wrap=wrap: wrap(t), v2.Resize((9, 11))]
        batch, _ = transformed(IMAGE, steps, native=False)
        assert torch.equal(batch[0], in_python(steps, IMAGE))


def test_views_with_python_before_and_inside(transformed):
    views = [[T.CenterCrop(8), invert, T.ToTensor()], [T.Resize((5, 6)), T.ToTensor()]]
    steps = [PIL.ImageOps.mirror, T.Views(views)]
    batch, _ = transformed(IMAGE, steps, 3, native=False)
    for view, expected in zip(batch, in_python(steps, IMAGE), strict=True):
        torch.testing.assert_close(view, expected.expand(3, *expected.shape))


@pytest.mark.timeout(120)
def test_draws_after_it_depend_on_the_position_alone(image_shards):
    dataset = dataset_with(image_shards, [invert, T.RandomResizedCrop(16), T.PILToTensor()])
    first = images_of(pyshard.Loader(dataset, 8, num_threads=1))
    assert torch.equal(first, images_of(pyshard.Loader(dataset, 5, num_threads=3)))
    assert torch.equal(first, images_of(pyshard.Loader(dataset, 8, num_workers=2)))
    assert not torch.equal(first, images_of(pyshard.Loader(dataset, 8, seed=1)))


def test_a_step_after_it_can_fail_a_sample(dataset_of):
    members = {f"{n}.png": encode(picture(n, n), "PNG") for n in (30, 4, 31, 32)}
    fields = pyshard.Image(transform=[invert, T.RandomCrop(16)], native=False), "__key__"
    with pytest.raises(pyshard.ShardError, match=r"'4'.*the transform of member 'png'"):
        list(pyshard.Loader(dataset_of(members, fields), 4))
    ((images, keys),) = pyshard.Loader(dataset_of(members, fields, on_error="replace"), 4)
    assert images.shape == (4, 3, 16, 16)
    assert "4" not in keys


@pytest.mark.since("albumentations", "2.0")
def test_albumentations_is_taken_as_it_is(image_shards):
    A = pytest.importorskip("albumentations")
    plain = images_of(pyshard.Loader(dataset_with(image_shards, []), 8))
    fixed = A.Compose([A.VerticalFlip(p=1), A.ToFloat()])
    floats = images_of(pyshard.Loader(dataset_with(image_shards, fixed), 8))
    torch.testing.assert_close(floats, plain.flip(2) / 255)

    dataset = dataset_with(image_shards, [A.Compose([A.HorizontalFlip()]), T.PILToTensor()])
    first = images_of(pyshard.Loader(dataset, 8))
    flipped = (first == plain.flip(3)).flatten(1).all(1)
    assert torch.equal(first[~flipped], plain[~flipped])
    assert 8 < flipped.sum() < 38
    np.random.seed(5)
    assert torch.equal(first, images_of(pyshard.Loader(dataset, 7)))


@pytest.mark.timeout(120)
@pytest.mark.usefixtures("_forked")
def test_auto_workers_are_for_python_only(image_shards, monkeypatch):
    def worker_of(_):
        info = torch.utils.data.get_worker_info()
        return torch.tensor(info.id if info else -1)

    seams.patch(monkeypatch, cpus_for_workers=lambda: 3)
    native = pyshard.Loader(dataset_with(image_shards, [T.Resize(8)]), 8, num_workers="auto")
    children = set(multiprocessing.active_children())
    for _ in native:
        assert set(multiprocessing.active_children()) <= children
    loader = pyshard.Loader(dataset_with(image_shards, [worker_of]), 8, num_workers="auto")
    assert set(images_of(loader).tolist()) == {0, 1, 2}
    with pytest.raises(TypeError, match='an integer or "auto"'):
        pyshard.Loader(loader.dataset, 8, num_workers="all")


def test_waiting_for_python_is_told_once(image_shards, monkeypatch, caplog):
    def slow(image):
        time.sleep(0.003)
        return image

    seams.patch(monkeypatch, cpus_for_workers=lambda: 4)
    seams.patch(monkeypatch, SLOW_PYTHON_WARNING_SECONDS=0.01)
    loader = pyshard.Loader(dataset_with(image_shards, [slow]), 4)
    with caplog.at_level(logging.WARNING, "pyshard"):
        images_of(loader), images_of(loader)
    (message,) = caplog.messages
    assert "slow" in message
    assert 'num_workers="auto" would spread it over 4' in message


def test_torchs_threads_are_given_back(image_shards):
    def thread_count(_):
        return torch.tensor(torch.get_num_threads())

    dataset = dataset_with(image_shards, [thread_count])
    torch.set_num_threads(2)
    try:
        assert images_of([dataset[:1]]).tolist() == [1] or not torch.backends.openmp.is_available()
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def same(image):
    return image


def test_a_sum_may_mix_layouts(image_shards):
    steps = [same, T.Resize((16, 16)), T.ToTensor()]
    field = pyshard.Image(transform=steps, native=False, channels_last=True)
    both = dataset_with(image_shards, steps) + pyshard.ShardDataset(image_shards, (field,))
    first, second = images_of(pyshard.Loader(both, len(both))).chunk(2)
    assert torch.equal(first, second)


@pytest.mark.usefixtures("_forked")
def test_samples_of_unknown_size_take_no_shared_memory(image_shards):
    def count_shared(samples):
        return sum(image.is_shared() for (image,) in samples), len(samples)

    dataset = dataset_with(image_shards, [same, T.ToTensor()])
    loader = torch.utils.data.DataLoader(
        dataset, 4, collate_fn=count_shared, num_workers=1, timeout=60
    )
    assert list(next(iter(loader))) == [0, 4]


def test_steps_that_are_native_only_on_grey_draw_anew(image_shards):
    steps = [same, T.RandomApply([T.Grayscale(1), T.RandomInvert(1)])]
    field = pyshard.Image(transform=steps, mode="L", native=False)
    dataset = pyshard.ShardDataset(image_shards, (field,))
    assert len({int(dataset[0][0].sum()) for _ in range(40)}) == 2


def test_a_step_after_it_need_not_pickle(image_shards):
    resize = T.Resize((8, 8))
    resize.note = lambda: None
    assert dataset_with(image_shards, [same, resize])[0][0].shape == (3, 8, 8)


def with_metadata(format):
    exif = PIL.Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "A camera"
    if format != "late PNG":
        return encode(IMAGE, format, exif=exif, icc_profile=b"A profile")
    data = encode(IMAGE, "PNG", exif=exif, icc_profile=b"A profile")
    start, end = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
    return data[:start] + data[end:-12] + data[start:end] + data[-12:]  # EXIF after the pixels.


@pytest.mark.parametrize("format", ["JPEG", "PNG", "late PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("before", [[], [T.Resize(20)], [invert, T.RandomInvert(1)]])
def test_it_gets_the_metadata_that_pillow_gives(dataset_of, format, before):
    def describe(image):
        return image.info.get("icc_profile"), image.info.get("dpi"), dict(image.getexif())

    data = with_metadata(format)
    fields = [
        pyshard.Image(transform=[*before, describe], native=False),
        pyshard.Images(transform=[*before, T.Views([describe])], native=False),
    ]
    expected = describe(pillow(data))
    assert expected[0] == b"A profile"
    assert dataset_of({"a.jpg": data}, fields)[0] == (expected, [[expected]])


@pytest.mark.parametrize("options", [{}, {"save_all": True, "append_images": [invert(IMAGE)]}])
def test_a_png_is_not_decoded_again_for_its_metadata(dataset_of, monkeypatch, options):
    data = encode(IMAGE, "PNG", dpi=(72, 72), **options)
    data = data[:-12] + b"\0\0\0\x09tEXtdate\x002020" + bytes(4) + data[-12:]  # A wrong checksum.
    (expected := PIL.Image.open(io.BytesIO(data))).load()
    field = pyshard.Image(transform=lambda image: image.info, native=False)
    dataset = dataset_of({"a.png": data}, (field,))
    if not options:
        assert expected.info["date"] == "2020"
        monkeypatch.setattr(PIL.PngImagePlugin.PngImageFile, "load", None)
    assert dataset[0] == (expected.info,)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("exif_orientation", [False, True])
def test_exif_transpose_rotates_exactly_once(dataset_of, format, exif_orientation):
    data = with_metadata(format)
    steps = [PIL.ImageOps.exif_transpose, T.RandomInvert(0), PIL.ImageOps.exif_transpose]
    field = pyshard.Image(transform=steps, exif_orientation=exif_orientation, native=False)
    (image,) = dataset_of({"a.jpg": data}, (field,))[0]
    assert image.shape == (3, 61, 47)
    assert torch.equal(image, chw(PIL.ImageOps.exif_transpose(pillow(data))))


def test_the_rest_of_the_exif_survives_the_rotation(dataset_of):
    read = pyshard.Image(transform=lambda i: dict(i.getexif()), exif_orientation=True, native=False)
    assert dataset_of({"a.jpg": with_metadata("JPEG")}, (read,))[0] == ({0x010F: "A camera"},)


@pytest.mark.usefixtures("_forked")
def test_a_worker_does_not_collect_its_parents_garbage(image_shards):
    """A finaliser could wait there for a thread that only the parent has."""

    def collect(image):
        gc.collect()
        return torch.tensor([garbage() is not None, gc.isenabled()])

    class Cycle(list):
        pass

    loader = pyshard.Loader(dataset_with(image_shards, [collect]), 46, num_workers=1)
    cycle = Cycle()
    cycle.append(cycle)
    garbage = weakref.ref(cycle)
    gc.collect()  # It is now in the oldest generation, which the parent leaves alone for a while.
    del cycle
    assert images_of(loader).all()
    assert gc.isenabled()
