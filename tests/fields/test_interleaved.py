"""What samples of several images and of text need: names, sizes and padding."""

import pytest
import torch

import pyshard
from shards import chw, encode, picture


def test_images_by_name_and_their_sizes(dataset_of):
    images = {"0.10.png": picture(8, 6), "0.2.bmp": picture(4, 5), "1.left.png": picture(3, 2)}
    members = {name: encode(image, name[-3:]) for name, image in images.items()} | {"2.txt": ""}
    fields = {
        "images": pyshard.Images(names=True, default={}),
        "sizes": pyshard.Size("*.png;*.bmp", default=None),
    }
    dataset = dataset_of(members, fields)
    for batch in (dataset[:], pyshard.collate(list(dataset), as_list=["sizes"])):
        assert [list(own) for own in batch["images"]] == [["2.bmp", "10.png"], ["left.png"], []]
        assert torch.equal(batch["images"][0]["2.bmp"], chw(images["0.2.bmp"]))
        assert [each.tolist() for each in batch["sizes"][:2]] == [[[5, 4], [6, 8]], [[2, 3]]]
        assert batch["sizes"][2] is None
    with pytest.raises(TypeError, match="reads several files"):
        pyshard.Joined("other.tar", fields["sizes"])


def test_collate_pads_to_the_largest():
    samples = [{"ids": [1, 2], "map": torch.ones(1, 2)}, {"ids": [], "map": torch.ones(2, 1)}]
    batch = pyshard.collate(samples, pad={"ids": -100, "map": 0.5})
    assert (batch["ids"].tolist(), batch["ids"].dtype) == ([[1, 2], [-100, -100]], torch.int64)
    assert batch["map"].tolist() == [[[1, 1], [0.5, 0.5]], [[1, 0.5], [1, 0.5]]]
    assert pyshard.collate([([],), ([[1, 2]],)], pad={0: 0})[0].tolist() == [[[0, 0]], [[1, 2]]]
    assert pyshard.collate([([],)], pad={0: 0})[0].dtype == torch.int64


@pytest.mark.parametrize(
    ("values", "pad", "message"),
    [
        (["a", "bc"], {0: 0}, "not numbers"),
        ([[1], [[1]]], {0: 0}, "dimensions"),
        ([torch.ones(1, dtype=torch.uint8)], {0: -100}, "cannot hold the fill value -100"),
        ([[1]], {"ids": 0}, "no such fields"),
    ],
)
def test_what_cannot_be_padded(values, pad, message):
    with pytest.raises(ValueError, match=message):
        pyshard.collate([(value,) for value in values], pad=pad)
