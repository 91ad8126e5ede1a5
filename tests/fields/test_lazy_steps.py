"""A transform that starts with a user's function gets an image that is not decoded yet."""

import contextlib
import threading

import numpy as np
import PIL.Image
import PIL.ImageFilter
import PIL.ImageOps
import pytest
import torch

import pyshard
from pixels import in_python, needs_plain_pillow
from pyshard import transforms as T
from shards import chw, damaged_inside, encode, picture, pillow, write_tar
from waiting import eventually

pytestmark = [needs_plain_pillow, pytest.mark.codec("jpeg"), pytest.mark.codec("png")]

BROKEN = 2, 9, 10
FINISH = [T.Resize((12, 12)), T.PILToTensor()]


def jpeg(n):
    exif = PIL.Image.Exif()
    exif[0x0112] = n % 8 + 1
    return encode(picture(50 + n, 40, n), exif=exif)


def shard(folder, broken=()):
    members = {}
    for n in range(16):
        data = jpeg(n) if n != 5 else encode(picture(50, 40), "BMP")
        if n in broken:
            data = data[:-200] if n == 9 else damaged_inside(picture(50 + n, 40))
        members |= {f"{n:02}.jpg": data, f"{n:02}.cls": str(n)}
    return write_tar(folder / "0.tar", members), members


def catching(kind):
    def step(image):
        with contextlib.suppress(kind):
            return PIL.ImageOps.invert(image)
        assert kind is BaseException
        return picture(9, 9)

    return step


def failing_on_damage(image):
    if image.width - 50 in BROKEN:
        raise KeyError("the damage comes first")
    return image


FUNCTIONS = {
    "only records": lambda image: image.convert("RGB").crop((1, 2, 30, 31)),
    "blurs": lambda image: image.filter(PIL.ImageFilter.GaussianBlur(1.5)),
    "uses the pixels": catching(Exception),
    "catches everything": catching(BaseException),
    "uses only the size": lambda image: picture(*image.size),
    "calls a Compose": lambda image, compose=T.Compose([T.CenterCrop(20)]): compose(image),  # noqa: B008
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("rest", [FINISH, None])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_result_is_pillows(tmp_path, name, rest, threads):
    path, members = shard(tmp_path)
    steps = [FUNCTIONS[name], *(rest or [lambda image: image.resize((12, 12))])]
    field = pyshard.Image(transform=steps, native=False, exif_orientation=True, reducing_gap=1)
    loader = pyshard.Loader(pyshard.ShardDataset(path, (field, "cls")), 4, num_threads=threads)
    for images, labels in loader:
        for image, n in zip(images, labels, strict=True):
            upright = PIL.ImageOps.exif_transpose(pillow(members[f"{n:02}.jpg"]))
            expected = in_python(steps, upright)
            assert torch.equal(image, expected if rest else chw(expected))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("function", [*FUNCTIONS.values(), failing_on_damage])
def test_a_damaged_image_is_a_bad_sample(tmp_path, function, threads):
    path, _ = shard(tmp_path, BROKEN)
    fields = pyshard.Image(transform=[function, *FINISH], native=False), "cls"
    dataset = pyshard.ShardDataset(path, fields)
    with pytest.raises(pyshard.ShardError, match=r"'02'.*: member 'jpg': bad PNG"):
        list(pyshard.Loader(dataset, 4, num_threads=threads))
    dataset = pyshard.ShardDataset(path, fields, on_error="replace")
    labels = torch.cat([n for _, n in pyshard.Loader(dataset, 4, num_threads=threads)])
    assert len(labels) == 16
    assert set(labels.tolist()) == set(range(16)) - set(BROKEN)


def test_max_pixels_applies_before_the_function_is_called(tmp_path):
    calls = []
    field = pyshard.Image(transform=calls.append, native=False, max_pixels=99)
    with pytest.raises(pyshard.ShardError, match="max_pixels=99"):
        pyshard.ShardDataset(shard(tmp_path)[0], (field,))[0]
    assert not calls


def test_other_threads_decode_while_a_function_that_needs_pixels_runs(tmp_path, monkeypatch):
    jobs, new_job, threads = [], pyshard._core.ImageJob, set()

    def noted(pipeline, image, *others):
        jobs.append(job := new_job(pipeline, image, *others))
        return job

    def function(image):
        threads.add(threading.get_ident())
        if image.width == 50 + 12:  # The last batch starts, and this thread runs none of its jobs.
            ahead.append(len(jobs))
            eventually(lambda: all(job.has_ended(0) for job in jobs))
        return torch.tensor(np.asarray(image).mean())

    ahead = []
    dataset = pyshard.ShardDataset(
        shard(tmp_path)[0], (pyshard.Image(transform=function, native=False),)
    )
    list(pyshard.Loader(dataset, 4, num_threads=2))
    monkeypatch.setattr(pyshard._core, "ImageJob", noted)
    list(pyshard.Loader(dataset, 4, num_threads=2))
    assert ahead[-1] == 15  # One for each JPEG, including those that the function has yet to see.
    assert len(threads) <= 2  # One in each pass.
