"""Boxes move as torchvision's do, and stay on their objects."""

import json

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import pyshard
from pyshard import Boxes, Image, Loader, ShardError
from pyshard import transforms as T
from shards import encode, picture

BOXES = [[2, 3, 20, 15], [25, 18, 39, 30], [44, 1, 60, 10], [3, 30, 12, 39]]
LEVELS = [60, 110, 160, 210]


def scene():
    image = PIL.Image.new("RGB", (60, 40))
    for box, level in zip(BOXES, LEVELS, strict=True):
        image.paste((level,) * 3, box)
    return image


def members(document=None, image=None, count=1):
    document = document or {"boxes": BOXES, "levels": LEVELS}
    files = {"png": image or encode(scene(), "PNG"), "json": json.dumps(document)}
    return {f"{n}.{name}": data for n in range(count) for name, data in files.items()}


def fields(steps=None, **options):
    options = {"path": "boxes", "labels": "levels", **options}
    return Image(transform=steps, exif_orientation=True), Boxes(follow=0, **options)


@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize((20, 90)), v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1)],
        [v2.CenterCrop(20), v2.Pad([30, 5, 20, 10])],
        [v2.Pad(7), v2.CenterCrop((30, 80))],
        [v2.RandomRotation((20, 20))],
        [v2.RandomAffine((10, 10), scale=(0.8, 0.8), shear=(5, 5))],
    ],
    ids=str,
)
def test_fixed_steps_give_torchvisions_boxes(dataset_of, steps):
    pytest.importorskip("torchvision", "0.23")  # It added clamping_mode.
    given = tv_tensors.BoundingBoxes(
        torch.tensor(BOXES).float(), format="xyxy", canvas_size=(40, 60), clamping_mode="hard"
    )
    expected = v2.Compose(steps)(scene(), given)[1].as_subclass(torch.Tensor)
    kept = (expected[:, 2:] > expected[:, :2]).all(1)
    _, target = dataset_of(members(), fields(steps))[0]
    torch.testing.assert_close(target["boxes"], expected[kept], atol=1e-3, rtol=0)
    assert torch.equal(target["labels"], torch.tensor(LEVELS)[kept])


@pytest.mark.parametrize("module", [T, v2])
def test_boxes_enclose_what_random_steps_leave_of_their_objects(dataset_of, module):
    steps = [
        module.RandomCrop((25, 30)),
        module.RandomZoomOut(side_range=(1, 2), p=0.8),
        module.RandomHorizontalFlip(),
        module.RandomCrop(24),
    ]
    ((images, targets),) = Loader(dataset_of(members(count=60), fields(steps)), 60)
    for image, target in zip(images, targets, strict=True):
        expected = {}
        for level in set(image.unique().tolist()) - {0}:
            rows, columns = np.nonzero(image[0].numpy() == level)
            expected[level] = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert (
            dict(zip(target["labels"].tolist(), target["boxes"].tolist(), strict=True)) == expected
        )
    assert {len(target["boxes"]) for target in targets} >= {0, 1, 2}


def test_zooming_out_keeps_the_aspect_and_the_pixels(dataset_of):
    step, image = T.RandomZoomOut(7, (2, 2), p=1), picture(60, 40)
    native, target = dataset_of(members(image=encode(image, "PNG")), fields(step))[0]
    left, top = (target["boxes"][0, :2] - torch.tensor(BOXES[0][:2])).int().tolist()
    expected = PIL.Image.new("RGB", (120, 80), (7, 7, 7))
    expected.paste(image, (left, top))
    assert torch.equal(native, T.PILToTensor()(expected))
    assert step(image).size == (120, 80)


@pytest.mark.parametrize("module", [T, v2])
def test_photometric_distortion_has_torchvisions_outcomes(dataset_of, module):
    image, ranges = picture(60, 40), [(1.1, 1.1), (0.6, 0.6), (1.4, 1.4), (0.04, 0.04)]
    theirs = v2.RandomPhotometricDistort(*ranges, p=1)
    torch.manual_seed(0)
    expected = {T.PILToTensor()(theirs(image)).numpy().tobytes() for _ in range(120)}
    step = module.RandomPhotometricDistort(*ranges, p=1)
    dataset = dataset_of(members(image=encode(image, "PNG")), fields(step))
    ((images, targets),) = Loader(dataset, 120, samples_per_epoch=120)
    assert {each.numpy().tobytes() for each in images} == expected
    assert len(expected) == 12
    assert targets[0]["boxes"].tolist() == BOXES


def test_formats_paths_visibility_and_collation(dataset_of):
    objects = [{"box": [0.25, 0.5, 0.5, 0.5], "name": "cat"}, {"box": [0.5] * 4, "name": "dog"}]
    options = {"path": "objects.*.box", "labels": "objects.*.name", "format": "cxcywhn"}
    given = fields(T.CenterCrop((40, 20)), min_visibility=0.5, **options)
    dataset = dataset_of(members({"objects": objects}, count=2), given)
    for _, targets in (dataset[:], pyshard.collate([dataset[0], dataset[1]])):
        found = [(each["boxes"].tolist(), each["labels"]) for each in targets]
        assert found == [([[0, 10, 20, 30]], ["dog"])] * 2
    with pytest.raises(ShardError, match='Pass format="xyxy"'):
        dataset_of(members(), fields(format="xyxyn"))[0]
    _, target = dataset_of(members({"boxes": [], "levels": []}), fields())[0]
    assert (target["boxes"].shape, target["labels"].dtype) == ((0, 4), torch.int64)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_image_needs_upright(dataset_of, orientation):
    (exif := PIL.Image.Exif())[0x0112] = orientation
    files = members(image=encode(scene(), "PNG", exif=exif))
    with pytest.raises(ShardError, match="upright=True"):
        dataset_of(files, fields())[0]
    image, target = dataset_of(files, fields(upright=False))[0]
    for (left, top, right, bottom), level in zip(target["boxes"].int(), LEVELS, strict=True):
        assert (image[:, top:bottom, left:right] == level).sum() == (image == level).sum() > 0
    assert dataset_of(files, fields(upright=True))[0][1]["boxes"][0].tolist() == BOXES[0]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"boxes": [[9, 9, 3, 3]], "levels": [1]}, 'format="xywh"'),
        ({"boxes": [[0.1, 0.1, 0.5, 0.5]], "levels": [1]}, 'format="xyxyn"'),
        ({"boxes": [[1, 2, 3]], "levels": [1]}, "four numbers"),
        ({"boxes": BOXES, "levels": [1]}, "4 boxes, but 1 labels"),
        ({"bbox": []}, r"has the keys \['bbox'\]"),
    ],
)
def test_wrong_annotations_are_bad_samples(dataset_of, document, message):
    with pytest.raises(ShardError, match=message):
        dataset_of(members(document), fields())[0]
