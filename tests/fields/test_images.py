"""Samples with several images."""

import pytest

import pyshard
from ordering import WAYS, make
from pyshard import Image, Images, ShardError
from pyshard import transforms as T
from shards import chw, encode, picture, same

NAMES = ["10.jpg", "2.jpg", "jpg", "1.jpg", "left.jpg"]
IN_ORDER = [3, 1, 0, 2, 4]


@pytest.fixture
def dataset(dataset_of):
    kinds = ["PNG", "BMP", "PNG", "PNG", "PNG"]
    members = {
        f"a.{name}": encode(picture(20 + n, 16, n), kinds[n]) for n, name in enumerate(NAMES)
    }
    members |= {"a.jpg.txt": "", "b.txt": "", "c.7.JPG": encode(picture(9, 9), "PNG")}
    return dataset_of(members)


def test_every_member_in_natural_order(dataset):
    with pytest.raises(ShardError, match="'b': it has no member"):
        dataset.with_fields((Images(),))
    (batch,) = dataset.with_fields((Images(default=[]),))[:]
    expected = [chw(picture(20 + n, 16, n)) for n in IN_ORDER]
    assert same(batch, [expected, [], [chw(picture(9, 9))]])
    assert same(dataset.subset([0]).with_fields((Images("l*;1*"),))[0][0], expected[::2])
    with pytest.raises(ShardError, match=r"no member for field 0, Images\('\*.png'\)"):
        dataset.with_fields((Images("*.png"),))


@pytest.mark.parametrize("python", [[], [lambda image: image]])
@pytest.mark.parametrize("way", WAYS)
def test_each_takes_the_options_and_draws_of_an_image(dataset, way, python):
    options = {"transform": [*python, T.RandomResizedCrop(8), T.ToTensor()], "channels_last": True}
    view = dataset.subset([0, 0])
    several = view.with_fields((Images(native=False, **options),))
    ((found,),) = make(way, several, 2)[0]
    for place, number in enumerate(IN_ORDER):
        one = view.with_fields((Image(NAMES[number], native=False, **options),))
        ((expected,),) = make("loader", one, 2)[0]
        assert same([images[place] for images in found], list(expected))


def test_one_bad_image_is_a_bad_sample(dataset_of):
    good = encode(picture(8, 8))
    members = {"a.0.jpg": good, "b.0.jpg": good, "b.1.jpg": good[:200], "c.0.jpg": good}
    with pytest.raises(ShardError, match=r"'b': member '1.jpg'"):
        dataset_of(members, (Images(),))[:]
    assert dataset_of(members, (Images(), pyshard.Key()), on_error="replace")[:][1] == list("acc")
