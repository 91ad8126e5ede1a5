"""What would otherwise be left out, or ignored, without a word."""

import numpy as np
import pytest
from torch.utils.data import DataLoader
from torchvision import transforms as torchvision

import pyshard
from pyshard import transforms as T
from shards import encode, picture

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

JPEG = encode(picture(8, 8))
MIXED = {f"{n}.{'jpg' if n < 10 else 'JPEG'}": JPEG for n in range(100)}


def test_images_under_another_extension(dataset_of):
    advice = r"'jpg;jpeg', or pyshard.Image\(\)"
    with pytest.raises(pyshard.ShardError, match=f"90 samples would be left out.*{advice}"):
        dataset_of(MIXED, ["jpg"], on_missing="drop")
    with pytest.raises(pyshard.ShardError, match="90 samples would be left out"):
        dataset_of(MIXED, on_missing="drop").values(pyshard.Size("jpg"))
    with pytest.warns(UserWarning, match="90 samples are left out"):
        only_jpg = dataset_of(MIXED, [pyshard.Bytes("jpg")], on_missing="drop")
    assert len(only_jpg.with_fields(["jpg"])) == 10
    with pytest.raises(pyshard.ShardError, match=advice) as raised:
        dataset_of(MIXED, ["jpg"])
    assert "drop" not in raised.value.cause
    with pytest.warns(UserWarning, match=f"90 samples get the default.*{advice}"):
        dataset_of(MIXED, [pyshard.Image("jpg", default=None)])
    assert len(dataset_of(MIXED, ["jpg;jpeg"])) == len(dataset_of(MIXED, [pyshard.Image()])) == 100


def test_a_true_gap_is_only_logged(dataset_of, caplog):
    caplog.set_level("INFO", "pyshard")
    members = {"a.jpg": JPEG, "a.png": JPEG, "b.png": JPEG, "b.depth.webp": JPEG}
    assert len(dataset_of(members, ["jpg", "png"], on_missing="drop")) == 1
    assert "left out 1 samples" in caplog.text
    members = {"a.jpg": JPEG, "a.png": JPEG, "b.jpg": JPEG}
    assert len(dataset_of(members, {"mask": "png"}, on_missing="drop")) == 1


def test_views_with_no_samples(dataset_of):
    dataset = dataset_of({"a.txt": "a", "b.txt": "b", "b.cls": "1"}, ["txt"], on_missing="drop")
    with pytest.warns(UserWarning, match="kept none of the 2 samples.*returns"):
        empty = dataset.filter(lambda text: None, "txt")
    with pytest.warns(UserWarning, match="no samples"):
        dataset.subset([])
    with pytest.warns(UserWarning, match="no samples"):
        dataset.subset([0]).with_fields(["cls"])
    for batches in (
        pyshard.Loader(empty, 2),
        pyshard.Loader(dataset.split([1, 0])[1], 2),
        DataLoader(pyshard.IterableShardDataset(empty, 2), 2),
        DataLoader(empty, 2, sampler=pyshard.ShardSampler(empty)),
    ):
        with pytest.warns(UserWarning, match="the epoch is empty"):
            assert list(batches) == []


def beside_geometry(dataset_of, *steps):
    image = pyshard.Image(transform=[T.RandomResizedCrop(4), *steps], native=False)
    return dataset_of({"a.jpg": JPEG}, (image, pyshard.Geometry(0)))


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (T.RandomVerticalFlip(), "RandomVerticalFlip"),
        (torchvision.RandomVerticalFlip(), "RandomVerticalFlip"),
        (T.RandomApply([T.RandomVerticalFlip()]), "RandomVerticalFlip"),
        (T.Views([T.Resize(2), T.RandomVerticalFlip()]), "RandomVerticalFlip"),
        (T.RandAugment(), "RandAugment"),
        (torchvision.RandomRotation(30), "RandomRotation"),
        (lambda image: image.rotate(90), "<lambda>"),
    ],
)
def test_geometry_cannot_tell(dataset_of, step, name):
    with pytest.warns(UserWarning, match=f"Geometry do not describe how {name} may crop, flip"):
        beside_geometry(dataset_of, step)


def test_geometry_beside_steps_that_keep_places(dataset_of):
    steps = T.RandomHorizontalFlip(), torchvision.RandomPosterize(3), T.ToTensor()
    assert beside_geometry(dataset_of, *steps)[0][1][:2].tolist() == [8, 8]


def test_keys_as_bytes(dataset_of):
    dataset = dataset_of({"002.cls": "2", "003.cls": "3", "caf\udce9.cls": "4"}, ["cls"])
    assert (dataset[b"003"], dataset[b"caf\xe9"]) == ((3,), (4,))
    assert dataset[np.array([b"003", b"002"])][0].tolist() == [3, 2]
