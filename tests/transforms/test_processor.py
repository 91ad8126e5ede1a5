"""Compares `Processor` with the Hugging Face image processors that it wraps."""

import pytest
import torch

from outcomes import assert_among, native_draws
from pixels import needs_plain_pillow
from pyshard import Image
from pyshard import transforms as T
from shards import picture

transformers = pytest.importorskip("transformers")
pytestmark = needs_plain_pillow

since_5 = pytest.mark.since("transformers", "5")

IMAGES = picture(150, 111), picture(41, 97), picture(67, 64)
SQUARE, SHORT = {"height": 48, "width": 40}, {"shortest_edge": 45}
CROP = {"height": 38, "width": 42}


def pixel_values(processor, image):
    return processor(image, return_tensors="pt")["pixel_values"][0]


@pytest.mark.parametrize("back_end", ["", pytest.param("Pil", marks=since_5)])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ViT", {}),
        ("ViT", {"size": SQUARE, "resample": 0, "do_normalize": False}),
        ("ViT", {"size": SQUARE, "do_rescale": False, "image_mean": 100, "image_std": 50}),
        ("ViT", {"do_resize": False, "do_rescale": False, "do_normalize": False}),
        ("CLIP", {}),
        ("CLIP", {"size": SHORT, "crop_size": CROP, "resample": 1}),
        ("Siglip", {"size": SQUARE}),
        ("Bit", {"size": SHORT, "crop_size": CROP, "rescale_factor": 1 / 127.5}),
        ("DeiT", {}),
        ("ConvNext", {"size": SHORT, "crop_pct": 0.875}),
        ("ConvNext", {}),
    ],
)
def test_known_processors(dataset_of, family, options, back_end):
    processor = getattr(transformers, f"{family}ImageProcessor{back_end}")(**options)
    for image in IMAGES:
        ours = native_draws(dataset_of, image, T.Processor(processor), 1)
        assert_among(ours, [pixel_values(processor, image)], 1e-5)


def test_grayscale_images_and_earlier_steps(dataset_of):
    processor, image = transformers.CLIPImageProcessor(), IMAGES[0].convert("L")
    ours = native_draws(dataset_of, image, [T.CenterCrop(90), T.Processor(processor)], 1)
    assert_among(ours, [pixel_values(processor, T.CenterCrop(90)(image))], 1e-5)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: transformers.MobileViTImageProcessor(), "implementation of the processor"),
        (lambda: transformers.CLIPImageProcessor(size=SHORT), "may pad"),
        pytest.param(
            lambda: transformers.ViTImageProcessor(size={**SHORT, "longest_edge": 50}),
            "size is",
            marks=since_5,
        ),
    ],
)
def test_unsupported_processors_run_in_python(transformed, make, reason):
    with pytest.warns(UserWarning, match=f"Processor cannot run natively.*{reason}"):
        batch, _ = transformed(IMAGES[0], T.Processor(make()), native=None)
    assert torch.equal(batch[0], pixel_values(make(), IMAGES[0]))


@since_5
def test_a_version_with_different_results_runs_in_python(monkeypatch):
    kind = transformers.ViTImageProcessorPil
    monkeypatch.setattr(kind, "rescale", lambda self, image, scale: image * scale - 0.5)
    with pytest.raises(ValueError, match="returned different pixels"):
        Image(transform=T.Processor(kind(size={"height": 13, "width": 17})), native=True)


def test_an_unwrapped_processor_keeps_its_result(transformed):
    processor = transformers.ViTImageProcessor(size=SQUARE)
    with pytest.warns(UserWarning, match=r"transforms\.Processor\(processor\)"):
        batch, _ = transformed(IMAGES[0], processor, native=None)
    assert torch.equal(batch["pixel_values"][0][0], pixel_values(processor, IMAGES[0]))
