"""With device=, images travel with 8 bits a value, and become floats on the device."""

import pytest
import torch
from fake_cuda import FakeCuda

import pyshard
import seams
from pyshard import Image, Loader, ShardDataset
from pyshard import transforms as T
from shards import encode, picture

CROP = [T.RandomResizedCrop(24), T.RandomHorizontalFlip()]
FLOATS = [T.ToTensor(), T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.1))]
LATE = {
    "normalised": Image(transform=[*CROP, *FLOATS]),
    "channels last": Image(transform=[*CROP, *FLOATS], channels_last=True),
    "grey": Image(transform=[*CROP, T.ToTensor(), T.Normalize(0.3, 0.7)], mode="L"),
    "float16": Image(transform=[*CROP, *FLOATS, T.ToDtype(torch.float16)]),
    "bfloat16": Image(transform=[*CROP, *FLOATS, T.ToDtype(torch.bfloat16)]),
    "views": Image(transform=T.Views([[*CROP, *FLOATS], [T.CenterCrop(8), T.ToTensor()]])),
    "cached": Image(transform=[T.Resize((9, 9)), *FLOATS], cache_gb=0.01),
}
EARLY = {
    "erased": Image(transform=[*CROP, *FLOATS, T.RandomErasing(1)]),
    "resized as floats": Image(transform=[*FLOATS, T.Resize((9, 9))]),
    "a Python step": Image(transform=[*CROP, *FLOATS, torch.neg], native=False),
    "a default": Image(transform=[*CROP, *FLOATS], default=torch.zeros(3, 24, 24)),
}


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def sent(request, monkeypatch):
    """The dtypes of the batches of images that have been copied to the GPU."""
    if request.param == "stand-in":
        FakeCuda(monkeypatch)
    dtypes, move = set(), torch.Tensor.to

    def to(tensor, target, **options):
        is_images = tensor.dim() == 4 and tensor.shape[-1] > 1
        if is_images and tensor.device.type == "cpu" and str(target).startswith("cuda"):
            dtypes.add(tensor.dtype)
        return move(tensor, target, **options)

    monkeypatch.setattr(torch.Tensor, "to", to)
    yield dtypes
    seams.copy_stream.cache_clear()
    seams.conversion_factors.cache_clear()


def assert_as_on_the_host(dataset, **options):
    on_host = Loader(dataset, 8, shuffle=True, pin_memory=False, **options)
    on_gpu = Loader(dataset, 8, shuffle=True, device="cuda", **options)
    for (found, *_), (expected, *_) in zip(on_gpu, on_host, strict=True):
        assert isinstance(found, list) == isinstance(expected, list)
        for ours, theirs in zip(*([x] if torch.is_tensor(x) else x for x in (found, expected))):  # noqa: B905
            assert (ours.device.type, ours.stride()) == ("cuda", theirs.stride())
            ours = ours.as_subclass(torch.Tensor).cpu()
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", LATE)
def test_bytes_are_sent_and_give_the_same_floats(image_shards, sent, name):
    assert_as_on_the_host(ShardDataset(image_shards, (LATE[name], "cls")))
    assert sent == {torch.uint8}


@pytest.mark.parametrize("name", EARLY)
def test_a_field_that_needs_floats_on_the_host_sends_floats(image_shards, sent, name):
    assert_as_on_the_host(ShardDataset(image_shards, (EARLY[name], "cls")))
    assert sent == {torch.float32}


def test_so_do_functions_of_samples_and_sums_that_normalise_differently(image_shards, sent):
    dataset = ShardDataset(image_shards, (LATE["normalised"],))
    assert_as_on_the_host(dataset, collate_fn=lambda samples: (pyshard.collate(samples)[0] + 1,))
    shifted = ShardDataset(image_shards, (LATE["normalised"],), transform=lambda s: (s[0] + 1,))
    assert_as_on_the_host(shifted)
    other = ShardDataset(image_shards, (Image(transform=[*CROP, T.ToTensor()]),))
    assert_as_on_the_host(dataset + other)
    assert sent == {torch.float32}


@pytest.mark.usefixtures("_forked")
def test_workers_buckets_other_formats_and_replacements(dataset_of, sent):
    members = {f"{n}.img": encode(picture(40, 20 + n % 2 * 40, n), "BMP") for n in range(9)}
    members |= {"9.img": encode(picture(40, 20))[:-99], "10.img": encode(picture(40, 20))}
    dataset = dataset_of(members, (LATE["normalised"],), on_error="replace")
    assert_as_on_the_host(dataset, num_workers=1)
    steps = [T.ResizeToBucket([(16, 32), (32, 16)]), *FLOATS]
    assert_as_on_the_host(pyshard.buckets(dataset.with_fields((Image(transform=steps),)), 0))
    assert sent == {torch.uint8}


def test_replacements_for_a_whole_bucket_are_converted_once(dataset_of, sent):
    members = {f"{n}.png": encode(picture(32, 64, n), "PNG") for n in range(4)}
    members |= {f"{n}.png": encode(picture(64, 32, n), "PNG")[:-99] for n in (4, 5)}
    image = Image(transform=[T.ResizeToBucket([(16, 32), (32, 16)]), *FLOATS])
    assert_as_on_the_host(pyshard.buckets(dataset_of(members, (image,), on_error="replace"), 0))
    assert sent == {torch.uint8, torch.float32}


def test_an_edit_takes_effect(image_shards, sent):
    steps = [*CROP, T.ToTensor()]
    dataset = ShardDataset(image_shards, (Image(transform=steps),))
    assert_as_on_the_host(dataset)
    for step in (T.Normalize(0.5, 0.1), T.RandomErasing(1)):
        steps.append(step)
        assert_as_on_the_host(dataset)
