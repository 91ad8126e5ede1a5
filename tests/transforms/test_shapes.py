"""Tests of the steps whose output shape depends on the shape of the image."""

import math

import numpy as np
import pytest

import seams
from pixels import needs_plain_pillow
from pyshard import ShardError
from pyshard import transforms as T
from shards import chw, picture, same

SIZES = np.exp(np.random.default_rng(0).uniform(2.6, 7.8, (3000, 2))).astype(np.int64)
SIZES[:400] = SIZES[:400] // 14 * 14 + 14  # Multiples of half a patch test rounding to even.


def shapes_of(step):
    codes = seams.native_pipeline(step).shapes_for(SIZES)
    return [(code >> 32, code & 0xFFFFFFFF) for code in codes.tolist()]


def test_aspect_shapes():
    shapes = T.aspect_shapes(1024 * 1024)
    assert shapes[:4] == [(1408, 704), (1344, 768), (1280, 768), (1216, 832)]
    assert shapes == [shape[::-1] for shape in reversed(shapes)]
    assert {(1024, 1024), (896, 1152), (832, 1216), (768, 1344)} < set(shapes)  # As in SDXL.
    for height, width in T.aspect_shapes(300_000, step=16, max_ratio=3.5):
        assert (height % 16, width % 16) == (0, 0)
        assert max(height / width, width / height) <= 3.5
        assert height * width <= 300_000 < height * width + 16 * max(height, width)
    assert T.aspect_shapes(512 * 512, max_ratio=1) == [(512, 512)]
    with pytest.raises(ValueError, match="height times width"):
        T.aspect_shapes(1024)


def test_the_bucket_is_the_nearest_by_logarithm():
    shapes = T.aspect_shapes(512 * 512, max_ratio=3)
    for (height, width), found in zip(SIZES, shapes_of(T.ResizeToBucket(shapes)), strict=True):
        apart = {shape: abs(math.log(height / width * shape[1] / shape[0])) for shape in shapes}
        assert apart[found] == pytest.approx(min(apart.values()))


@needs_plain_pillow
@pytest.mark.parametrize(("size", "cover"), [((200, 90), (71, 32)), ((50, 61), (48, 59))])
def test_the_image_is_resized_to_cover_the_bucket_and_cropped(transformed, size, cover):
    image, shapes = picture(*size), [(32, 64), (48, 48)]
    height, width = shapes[size[0] < size[1]]
    images, geometry = transformed(image, T.ResizeToBucket(shapes, interpolation="lanczos"), 1)
    resized = chw(image.resize(cover, 1))
    *stored, top, left, _, _, _ = geometry[0].tolist()
    assert (stored, geometry[0, 4:6].tolist()) == ([size[1], size[0]], [height, width])
    assert same(images[0], resized[:, top : top + height, left : left + width])
    starts = transformed(image, T.ResizeToBucket(shapes), 200)[1][:, 2:4].sum(1)
    assert set(starts.tolist()) == set(range(sum(cover) - height - width + 1))
    centred = T.ResizeToBucket(np.array(shapes), crop="center")
    assert same(transformed(image, centred)[0][0], chw(centred(image)))


@pytest.mark.parametrize(("least", "most"), [(None, 1280), (256, 256), (1, 9)])
@pytest.mark.since("transformers", "5")
def test_the_sizes_of_qwen(least, most):
    qwen = pytest.importorskip("transformers.models.qwen2_vl.image_processing_qwen2_vl")
    bounds = (least or 4) * 28 * 28, most * 28 * 28
    expected = [qwen.smart_resize(*size, 28, *bounds) for size in SIZES.tolist()]
    assert shapes_of(T.ResizeToPatches(28, most, min_patches=least)) == expected


@pytest.mark.parametrize("most", [1, 256, 1024])
def test_the_sizes_of_siglip2(most):
    siglip = pytest.importorskip("transformers.models.siglip2.image_processing_siglip2")
    expected = [siglip.get_image_size_for_max_num_patches(*s, 16, most) for s in SIZES.tolist()]
    assert shapes_of(T.ResizeToPatches(16, most, rule="siglip2")) == expected


@needs_plain_pillow
def test_patches_natively_and_in_python(transformed):
    image, step = picture(150, 100), T.ResizeToPatches(28, 6)
    assert same(transformed(image, step)[0][0], chw(image.resize((84, 56), 3)))
    assert same(chw(step(image)), chw(image.resize((84, 56), 3)))
    with pytest.raises(ShardError, match="over 200 to 1"):
        transformed(picture(402, 2), step)
    with pytest.raises(ValueError, match="Remove min_patches"):
        T.ResizeToPatches(16, 256, min_patches=4, rule="siglip2")
