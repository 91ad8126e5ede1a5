"""Decoding, known transforms and batching, where they run natively."""

import contextlib
import copy
import io
import itertools
import os
import pickle
import weakref

import numpy as np
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms
from torchvision.transforms import v2

import pyshard
from compat.pipelines import MARKS, PACKAGES, assert_alike, numbers
from pyshard import compat
from shards import damaged_inside, encode, picture, write_tar

pytestmark = [*MARKS, pytest.mark.codec("jpeg")]

NORMALIZE = transforms.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))
GEOMETRY = [transforms.Resize(170), transforms.CenterCrop(160)]
PREPROCESS = transforms.Compose([*GEOMETRY, transforms.ToTensor(), NORMALIZE])
BROKEN = 3, 4, 17


def jpeg(n):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return encode(picture(40 + n, 30, n), exif=exif)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    members = {}
    for n in range(24):
        data = encode(picture(30, 44, n).convert("P"), ["PNG", "GIF"][n % 2], transparency=0)
        members |= {f"{n:02}.cls": str(n), f"{n:02}.jpg": data if n % 7 == 5 else jpeg(n)}
    return str(write_tar(tmp_path_factory.mktemp("photos") / "0.tar", members))


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    members = {}
    damaged = {3: b"not an image" * 9, 4: jpeg(4)[:-300], 17: damaged_inside(picture(57, 30))}
    for n in range(24):
        data = damaged.get(n, jpeg(n))
        members |= {f"{n:02}.cls": str(n), f"{n:02}.jpg": data}
    return str(write_tar(tmp_path_factory.mktemp("flawed") / "0.tar", members))


@pytest.fixture(params=[1, 3])
def _threads(request, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(request.param), raising=False)


@pytest.fixture
def pillow_decodes(monkeypatch):
    """A list that grows whenever Pillow opens an image."""
    opened, original = [], PIL.Image.open
    monkeypatch.setattr(PIL.Image, "open", lambda *a, **k: opened.append(1) or original(*a, **k))
    return opened


def both(url, chain):
    return [list(chain(wds.WebDataset(url, shardshuffle=False))) for wds in PACKAGES]


TRANSFORMS = {
    "tensor": PREPROCESS,
    "one step": transforms.Resize(20),
    "still PIL": transforms.Compose(GEOMETRY),
    "then Python": transforms.Compose([*GEOMETRY, PIL.ImageOps.exif_transpose, np.array]),
    "Python first": transforms.Compose([PIL.ImageOps.exif_transpose, PREPROCESS]),
    "v2": v2.Compose([v2.Resize((20, 20)), v2.ToImage()]),
    "sizes differ": transforms.Compose([transforms.Resize(20), transforms.PILToTensor()]),
}


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_give_webdatasets_results(url, name):
    def chain(dataset):
        return dataset.decode("pil").to_tuple("jpg", "cls").map_tuple(TRANSFORMS[name], None)

    assert_alike(*both(url, chain), tolerance=1e-5)


def test_known_transforms_do_not_use_pillow(flawed, pillow_decodes):
    dataset = (
        compat.WebDataset(flawed)
        .select(lambda sample: int(sample["cls"]) not in BROKEN)
        .decode("pil")
        .select(lambda sample: sample["jpg"].width > 41 and sample["jpg"].mode == "RGB")
        .rename(image="jpg;png")
        .map(lambda sample: {"image": sample["image"]})
        .map_dict(image=PREPROCESS)
        .to_tuple("image")
        .batched(4)
    )
    assert [len(images) for (images,) in dataset] == [4, 4, 4, 4, 3]
    assert not pillow_decodes
    assert "'image' is native for Resize, CenterCrop, ToTensor, Normalize" in repr(dataset)
    assert "select: in Python" in repr(dataset)


def test_the_repr_gives_the_reason_for_python(url):
    dataset = compat.WebDataset(url).decode("pil").to_tuple("jpg")
    assert "Python for exif_transpose, because" in repr(
        dataset.map_tuple(TRANSFORMS["then Python"])
    )
    assert "decode: native, at full size" in repr(dataset)
    assert "map: in Python, on lazy images" in repr(dataset.map(list))
    advice = "PREPROCESS = pyshard.transforms.Compose(...)"
    assert advice in repr(dataset.map(lambda sample: PREPROCESS(sample[0])))
    assert "does not recognise this stage" in repr(dataset.compose(iter))


def test_images_from_a_reader_of_your_own(pillow_decodes):
    def samples():
        return ({"__key__": str(n), "jpg": jpeg(n)} for n in range(5))

    def run(wds):
        return list(wds.DataPipeline(samples, wds.decode("pill"), wds.map_dict(jpg=GEOMETRY[0])))

    ours = run(compat)
    assert not pillow_decodes
    assert_alike(ours, run(PACKAGES[1]))


def paste_in_place(image):
    image.paste(0, (0, 0, 9, 9))
    return image


def with_new_info(image):
    image.info = {}
    return image


@pytest.mark.parametrize(
    "function",
    [
        PIL.ImageOps.exif_transpose,
        paste_in_place,
        with_new_info,
        copy.copy,
        copy.deepcopy,
        lambda image: pickle.loads(pickle.dumps(image)),
        lambda image: PIL.Image.fromarray(np.asarray(image)),
        lambda image: image if isinstance(image, PIL.Image.Image) and image == image.copy() else 0,
    ],
)
def test_functions_may_use_an_image_before_its_transform(url, function):
    def chain(dataset):
        return dataset.decode("pil").to_tuple("jpg").map_tuple(function).map_tuple(PREPROCESS)

    assert_alike(*both(url, chain), tolerance=1e-5)


def test_an_image_that_is_not_transformed_comes_out_decoded(url):
    def chain(dataset):
        pairs = dataset.decode("pil").to_tuple("jpg", "jpg", "jpg")
        return pairs.map(lambda s: (s[0], s[1], {"nested": [s[2]]})).map_tuple(PREPROCESS)

    assert_alike(*both(url, chain), tolerance=1e-5)


def swallowing(sample):
    try:
        sample["jpg"].load()
    except Exception:
        pytest.fail("under webdataset, a damaged image never gets here")
    return sample


def catching_everything(sample):
    with contextlib.suppress(BaseException):
        sample["jpg"].load()
    return sample | {"jpg": picture(9, 9)}


BETWEEN = {
    "bare except": lambda ds: ds.map(catching_everything),
    "only the size": lambda ds: ds.map_dict(jpg=lambda image: picture(*image.size)),
    "hidden": lambda ds: ds.map_dict(jpg=lambda i: lambda: i).map_dict(jpg=lambda get: get()),
    "recorded": lambda ds: ds.map_dict(jpg=lambda image: image.resize((20, 9)).crop((1, 1, 9, 7))),
    "nothing": lambda ds: ds,
    "select": lambda ds: ds.select(lambda sample: sample["jpg"].getpixel((0, 0))),
    "map": lambda ds: ds.map(swallowing),
    "generator": lambda ds: ds.compose(lambda samples: map(swallowing, samples)),
}


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("continues", [True, False])
def test_a_damaged_image_goes_to_the_handler_of_decode(flawed, between, continues):
    def run(wds):
        errors = []

        def handler(error):
            errors.append((type(error), getattr(error, "key", None)))
            return continues or len(errors) < 2

        dataset = BETWEEN[between](
            wds.WebDataset(flawed, shardshuffle=False).decode("pil", handler=handler)
        )
        batches = list(dataset.to_tuple("jpg", "cls").map_tuple(PREPROCESS).batched(4))
        return batches, errors

    (ours, our_errors), (theirs, their_errors) = map(run, PACKAGES)
    assert_alike(ours, theirs, 1e-5)
    assert sorted(our_errors, key=str) == sorted(their_errors, key=str)
    assert len(our_errors) == (3 if continues else 2)


def test_a_late_error_is_as_short_as_webdatasets(flawed):
    errors = []
    dataset = compat.WebDataset(flawed).decode("pil", handler=lambda e: errors.append(e) or True)
    assert len(list(dataset.map_dict(jpg=PREPROCESS))) == 21
    assert max(len(repr(error)) for error in errors) < 200


@pytest.mark.usefixtures("_threads")
def test_a_function_for_whole_batches_gets_only_good_images(flawed):
    def chain(dataset):
        batches = dataset.decode("pil", handler=lambda _: True).to_tuple("jpg").batched(4)
        return batches.map_tuple(lambda images: torch.stack([PREPROCESS(i) for i in images]))

    assert_alike(*both(flawed, chain), tolerance=1e-5)


@pytest.mark.usefixtures("_threads")
def test_an_error_comes_after_the_samples_before_it(flawed):
    dataset = compat.WebDataset(flawed).decode("pil").to_tuple("cls", "jpg")
    samples = iter(dataset.map_tuple(None, PREPROCESS, handler=compat.ignore_and_continue))
    assert [label for label, _ in itertools.islice(samples, 3)] == [0, 1, 2]
    with pytest.raises(Exception, match=r"^$|cannot identify"):
        next(samples)


def test_truncated_images_load_if_pillow_is_told_to(flawed, monkeypatch):
    monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", True)

    def chain(dataset):
        return dataset.decode("pil", handler=lambda _: True).to_tuple("jpg").map_tuple(PREPROCESS)

    ours, theirs = both(flawed, chain)
    assert len(ours) == 23
    assert_alike(ours, theirs, 1e-5)


def test_a_transform_that_fails_goes_to_its_own_handler(url):
    errors = []
    dataset = compat.WebDataset(url).decode("pil").to_tuple("jpg", "cls")
    crop = transforms.RandomCrop((30, 60))
    kept = dataset.map_tuple(crop, handler=lambda error: errors.append(error) or True)
    assert [label for _, label in kept] == [20, 21, 22, 23]
    assert {type(error) for error in errors} == {ValueError}


def test_pillows_limit_on_pixels_applies(url, monkeypatch):
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 100)
    dataset = compat.WebDataset(url).decode("pil", handler=compat.ignore_and_continue)
    assert list(dataset.map_dict(jpg=PREPROCESS)) == []


def test_members_that_no_stage_uses_are_not_decoded(flawed):
    assert numbers(list(compat.WebDataset(flawed).decode("pil").to_tuple("cls"))) == [*range(24)]


def test_random_steps_follow_torchs_seed(url):
    dataset = compat.WebDataset(url).decode("pil").to_tuple("jpg")
    dataset = dataset.map_tuple(
        transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
    )

    def epoch(seed):
        if seed is not None:
            torch.manual_seed(seed)
        return next(iter(dataset.batched(4)))[0]

    assert torch.equal(first := epoch(0), epoch(0))
    assert not torch.equal(first, epoch(None))


@pytest.mark.usefixtures("_threads")
def test_an_edit_to_the_transform_takes_effect_within_a_pass(url):
    steps = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    dataset = compat.WebDataset(url, resampled=True).decode("pil").to_tuple("jpg")
    samples = iter(dataset.map_tuple(steps))
    assert next(samples)[0].shape == (3, 8, 8)
    steps.transforms[0].size = 12, 12
    after_those_in_progress = itertools.islice(samples, 64, None)
    assert next(after_those_in_progress)[0].shape == (3, 12, 12)


@pytest.mark.usefixtures("_forked")
@pytest.mark.parametrize("form", ["batched", "torch's collation", "own collation", "WebLoader"])
def test_batches_from_workers_stay_valid(flawed, form):
    def batches(wds):
        dataset = wds.WebDataset(flawed, shardshuffle=False).decode(
            "pil", handler=wds.ignore_and_continue
        )
        dataset = dataset.to_tuple("jpg", "cls").map_tuple(PREPROCESS).repeat(3)
        if form == "WebLoader":
            return list(wds.WebLoader(dataset, 4, num_workers=1))
        options = {"torch's collation": [default_collate], "own collation": [list]}.get(form, [])
        return list(DataLoader(dataset.batched(4, *options), None, num_workers=1))

    assert_alike(*map(batches, PACKAGES), tolerance=1e-5)


@pytest.mark.usefixtures("_forked")
def test_a_worker_may_hold_many_batches(url):
    def count_files(batches):
        held = list(batches)
        yield len(held), len(os.listdir("/dev/fd")) - before

    before = len(os.listdir("/dev/fd"))
    dataset = compat.WebDataset(url, resampled=True).decode("pil").to_tuple("jpg")
    dataset = dataset.map_tuple(PREPROCESS).batched(1).slice(200).compose(count_files)
    ((held, files),) = DataLoader(dataset, None, num_workers=1)
    assert held == 200
    assert files < 100


def test_a_single_sample_holds_only_its_own_memory(url):
    (image,) = next(
        iter(compat.WebDataset(url).decode("pil").to_tuple("jpg").map_tuple(PREPROCESS))
    )
    torch.save(image, saved := io.BytesIO())
    assert saved.tell() < 1.1 * image.nbytes


@pytest.mark.parametrize("spec", ["torchrgb", "torchrgb8", "torchl", "rgb8", "l"])
def test_arrays_are_contiguous(url, spec):
    samples = compat.WebDataset(url).decode(spec)
    assert all(torch.as_tensor(copy.copy(sample["jpg"])).is_contiguous() for sample in samples)


def test_a_truncated_image_never_reaches_a_function_that_keeps_images(flawed):
    def chain(dataset):
        kept = []

        def mosaic(sample):
            kept.append(sample["jpg"].resize((8, 8)))
            return np.hstack([np.asarray(image) for image in kept[-4:]])

        dataset = dataset.select(lambda sample: int(sample["cls"]) != 17)
        return (
            dataset.decode("pil", handler=lambda _: True)
            .to_tuple("jpg", "cls")
            .map(lambda pair: (mosaic({"jpg": pair[0]}), pair[1]))
        )

    assert_alike(*both(flawed, chain))


def test_a_function_may_catch_the_errors_of_files_that_it_opens_itself(url):
    compose, data = pyshard.transforms.Compose(GEOMETRY), damaged_inside(picture(40, 30))

    def function(sample):
        with pytest.raises(OSError, match=r"broken|unrecognized"):
            compose(data)
        return sample

    assert len(list(compat.WebDataset(url).decode("pil").map(function))) == 24


def test_thumbnails_in_a_shuffle_buffer_do_not_hold_their_whole_images(monkeypatch):
    decoded, take = [], pyshard._core.ImageJob.take

    def noted(job):
        views = (result := take(job)).views
        decoded.extend(weakref.ref(flat) for flat, height, _ in views if height == 30)
        return result

    def thumbnail(image):
        return image.resize((4, 4)) if np.asarray(image).any() else None

    monkeypatch.setattr(pyshard._core.ImageJob, "take", noted)
    stages = compat.decode("pil"), compat.map_dict(jpg=thumbnail), compat.shuffle(200, initial=200)
    samples = [{"__key__": str(n), "jpg": jpeg(n % 9)} for n in range(200)]
    items = iter(compat.DataPipeline(lambda: samples, *stages, compat.map(dict)))
    next(items)
    assert len(decoded) == 200
    assert sum(pixels() is not None for pixels in decoded) <= 1


def test_seeded_results_do_not_depend_on_the_number_of_cpus(url, monkeypatch):
    steps = [transforms.RandomResizedCrop(8), transforms.ToTensor(), lambda x: x + torch.rand(1)]
    dataset = compat.WebDataset(url, shardshuffle=False).repeat(5).decode("pil").to_tuple("jpg")
    results = []
    for cpus in (1, 3):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _, n=cpus: range(n), raising=False)
        torch.manual_seed(0)
        results.append(list(dataset.map_tuple(transforms.Compose(steps))))
    assert_alike(*results)


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("first", [[], [PIL.ImageOps.invert]])
@pytest.mark.parametrize("old_seed", [0, 99])
def test_a_stage_may_seed_torch_for_each_sample(url, first, old_seed):
    steps = transforms.Compose([*first, transforms.RandomResizedCrop(16), transforms.PILToTensor()])

    def seed(sample):
        torch.manual_seed(sample["cls"])
        return sample

    def chain(dataset):
        torch.manual_seed(old_seed)
        dataset = dataset.decode("pil").map(lambda sample: sample | {"copy": sample["jpg"]})
        dataset = dataset.map(seed).map_dict(jpg=steps).map(seed)
        return dataset.map_dict(copy=lambda image: steps(image)).to_tuple("jpg", "copy")

    assert_alike(*both(url, chain))


@pytest.mark.parametrize("odd", [None, "shape", "dtype", "missing"])
@pytest.mark.parametrize("size", [4, 5])
def test_large_tensors_from_a_function_are_batched_as_in_webdataset(odd, size):
    def samples():
        for n in range(10):
            image = torch.full((3, 90, 90 + (odd == "shape" and n == 6)), n / 2)
            image = image.double() if odd == "dtype" and n == 6 else image
            yield {"n": n, **({} if odd == "missing" and n == 4 else {"image": image})}

    def outcome(wds):
        try:
            return list(wds.DataPipeline(samples, wds.batched(size, default_collate)))
        except (RuntimeError, KeyError) as error:
            return [type(error).__name__]

    assert_alike(*map(outcome, PACKAGES))
