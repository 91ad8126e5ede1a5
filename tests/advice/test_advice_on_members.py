"""The advice about arrays, sounds, videos and unusual images leads to the right values."""

import io
import json
import zipfile

import numpy as np
import PIL.Image
import pytest
import torch
from advising import STRICT, quoted, refused

import seams
from pyshard import Array, Audio, Bytes, Image, Json, Mask, Video
from pyshard import transforms as T
from shards import chw, encode, picture

pytestmark = STRICT
NUMBERS = np.arange(6)


@pytest.fixture
def read(dataset_of):
    return lambda name, data, field: dataset_of({f"0.{name}": data}, (field,))[0][0]


def saved(save, *arguments, **options):
    save(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def test_the_name_of_an_array(read):
    single, several = saved(np.save, NUMBERS), saved(np.savez, x=NUMBERS, y=-NUMBERS)
    refused(lambda: read("npy", single, Array(name="x")), "leave name= out of Array()")
    assert read("npy", single, Array()).tolist() == NUMBERS.tolist()
    message = refused(lambda: read("npz", several, Array("npz")), "Array(name=...)")
    name = quoted(message, r"arrays (\[.*\])")[1]
    assert read("npz", several, Array("npz", name=name)).tolist() == (-NUMBERS).tolist()


def test_arrays_in_formats_that_are_refused(read):
    safetensors = pytest.importorskip("safetensors.torch")
    tensor = torch.from_numpy(NUMBERS)
    pickled = saved(lambda file: torch.save(tensor, file))
    refused(lambda: read("pt", pickled, Array("pt")), "store arrays as safetensors")
    assert torch.equal(read("pt", safetensors.save({"x": tensor}), Array("pt")), tensor)

    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", saved(np.save, NUMBERS))
    refused(lambda: read("npz", file.getvalue(), Array("npz")), "with numpy.savez_compressed")
    assert torch.equal(read("npz", saved(np.savez_compressed, NUMBERS), Array("npz")), tensor)


def test_json_over_the_size_limit(read, monkeypatch):
    seams.patch(monkeypatch, MAX_JSON_BYTES=10)
    text = json.dumps(numbers := NUMBERS.tolist())
    refused(lambda: read("json", text, Json()), "arrays as .npy", "Bytes(transform=...)")
    assert read("json", text, Bytes("json", transform=json.loads)) == numbers
    assert read("npy", saved(np.save, numbers), Array()).tolist() == numbers


def test_the_limit_of_pillow(read, monkeypatch):
    data = encode(photo := picture(12, 8), "BMP")
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    refused(lambda: read("bmp", data, Image()), "raise PIL.Image.MAX_IMAGE_PIXELS")
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 96)
    assert torch.equal(read("bmp", data, Image()), chw(photo))


def test_masks_in_formats_that_cannot_hold_them(read, dataset_of):
    deep = b"P3 1 1 1000 700 700 700"
    refused(lambda: read("ppm", deep, Mask("ppm")), "store it as a grey PNG")
    grey = encode(PIL.Image.fromarray(np.array([[700]], np.uint16)), "PNG")
    assert read("png", grey, Mask("png")).tolist() == [[700]]

    jpeg, png = encode(PIL.Image.new("L", (1, 1), 128)), PIL.Image.new("LA", (1, 1), (128, 9))
    dataset = dataset_of({"0.jpg": jpeg, "0.png": encode(png, "PNG")})

    def mask(extension, **options):
        return dataset.with_fields((Mask(extension, **options),))[0][0].tolist()

    refused(lambda: mask("jpg", channel="alpha"), "file with the transparency", "out channel=")
    assert (mask("png", channel="alpha"), mask("jpg")) == ([[9]], [[128]])


@pytest.fixture
def clips():
    for package in ("av", "soundfile", "soxr"):
        pytest.importorskip(package)
    return pytest.importorskip("clips")


@pytest.mark.parametrize("format", ["flac", "mp4"])
def test_a_sound_that_is_too_long(read, clips, monkeypatch, format):
    data = clips.sound((wave := clips.sweep(4, 8000))[None], 8000, format, "flac")
    seams.patch(monkeypatch, MAX_AUDIO_VALUES=16000)
    refused(lambda: read("x", data, Audio("x", rate=8000)), "Audio(seconds=...)")
    part = read("x", data, Audio("x", rate=8000, seconds=0.5, start="first"))
    assert np.allclose(part.flatten(), wave[:4000], atol=1e-4)


def test_a_video_over_the_limits(read, clips, monkeypatch):
    def first(data, **options):
        return read("mp4", data, Video(start="first", **options))

    frames, _ = clips.all_frames(data := clips.video(count=4))
    seams.patch(monkeypatch, MAX_CLIP_BYTES=frames[:2].nbytes)
    refused(lambda: first(data, frames=4), "Take fewer frames", "resize them in the transform")
    assert torch.equal(first(data, frames=2), frames[:2])
    small = first(data, frames=4, transform=T.Resize((24, 32), "nearest-exact"))
    assert torch.equal(small, frames[..., 1::2, 1::2])

    seams.patch(monkeypatch, MAX_VIDEO_FRAMES=4)
    refused(lambda: first(clips.remuxed(data, repeats=2), frames=2), "split it")
    assert torch.equal(first(data, frames=2), frames[:2])
