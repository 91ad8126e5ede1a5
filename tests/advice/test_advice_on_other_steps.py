"""The advice about steps of timm, Hugging Face and albumentations makes them run in C++."""

import pytest
import torch
from advising import STRICT, quoted, refused
from torchvision.transforms import v2

from pyshard import Image
from pyshard import transforms as T
from shards import chw, encode, picture

pytestmark = STRICT
PHOTO = picture(24, 16)


@pytest.fixture
def native(dataset_of):
    """Return a function that applies steps to the photo, and raises unless all run in C++."""

    def apply(*steps):
        field = Image(transform=list(steps), native=True)
        (result,) = dataset_of({"0.png": encode(PHOTO, "PNG")}, (field,))[0]
        return result if torch.is_tensor(result) else chw(result)

    return apply


def test_the_erasing_of_timm(native):
    erasing = pytest.importorskip("timm.data.random_erasing").RandomErasing(1, mode="pixel")
    for before in ([], [T.PILToTensor()]):
        refused(lambda: native(*before, erasing), "Put the step after ToTensor()")  # noqa: B023
    is_kept = torch.isclose(native(T.ToTensor(), erasing), chw(PHOTO) / 255)
    assert 0.6 < is_kept.float().mean() < 1


def test_the_operations_of_timm(native):
    operation = pytest.importorskip("timm.data.auto_augment").AugmentOp
    invert = operation("Invert", 1)
    refused(lambda: native(T.PILToTensor(), invert), "Move it before the conversion to a tensor")
    assert torch.equal(native(invert, T.PILToTensor()), 255 - chw(PHOTO))

    def rotate(mean):
        return native(operation("Rotate", 1, hparams={"img_mean": mean}))

    refused(lambda: rotate(99), "Give img_mean three values")
    assert rotate((99, 99, 99))[:, 0, 0].tolist() == [99] * 3


def test_a_step_of_albumentations(native, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    flip = pytest.importorskip("albumentations").HorizontalFlip(p=1)
    refused(lambda: native(flip), "Use the equivalent torchvision steps")
    expected = chw(flip(image=chw(PHOTO).permute(1, 2, 0).numpy())["image"])
    assert torch.equal(native(v2.RandomHorizontalFlip(1)), expected)


def assert_like(result, processor):
    """The results may differ by one 8-bit value."""
    expected = processor(PHOTO, return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(result, expected, rtol=0, atol=1.01 / 255 / min(processor.image_std))


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


SHORT, SQUARE = {"shortest_edge": 8}, {"height": 8, "width": 8}


def test_a_processor_in_the_wrong_place(native, transformers):
    processor = transformers.ViTImageProcessor(size=SQUARE)
    message = refused(lambda: native(processor))
    wrapped = quoted(message, r"Wrap it as (.*?\))", processor=processor)
    refused(lambda: native(T.PILToTensor(), wrapped), "Remove the conversion before it")
    assert_like(native(wrapped), processor)


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        ({"do_pad": True}, "set the processor's do_pad=False", {"do_pad": False}),
        ({"do_resize": False}, "keep do_resize=True", {"do_resize": True}),
        ({"size": {"shortest_edge": 4}}, "at least its crop_size", {"size": SHORT}),
        ({"size": {**SHORT, "longest_edge": 9}}, "only a shortest_edge", {"size": SHORT}),
        ({"size": {**SHORT, "longest_edge": 9}}, "a height and a width", {"size": SQUARE}),
    ],
)
def test_the_settings_of_a_processor(native, transformers, wrong, advice, right):
    def create(options):
        return transformers.CLIPImageProcessor(**{"size": SHORT, "crop_size": SQUARE} | options)

    refused(lambda: native(T.Processor(create(wrong))), advice)
    assert_like(native(T.Processor(create(right))), create(right))


def test_a_processor_without_a_native_version(native, transformers):
    processor = transformers.BlipImageProcessor(size=SQUARE)
    refused(lambda: native(T.Processor(processor)), "as steps of pyshard.transforms")
    normalize = T.Normalize(processor.image_mean, processor.image_std)
    assert_like(native(T.Resize((8, 8), "bicubic"), T.ToTensor(), normalize), processor)
