"""Samples with several images."""

import gzip
import io

import PIL.TiffImagePlugin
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
    with pytest.raises(ShardError, match="'b': the sample has no file"):
        dataset.with_fields((Images(),))
    (batch,) = dataset.with_fields((Images(default=[]),))[:]
    expected = [chw(picture(20 + n, 16, n)) for n in IN_ORDER]
    assert same(batch, [expected, [], [chw(picture(9, 9))]])
    assert same(dataset.subset([0]).with_fields((Images("l*;1*"),))[0][0], expected[::2])
    with pytest.raises(ShardError, match=r"no file for field Images\('\*.png'\)"):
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


def test_by_default_it_takes_every_image_format(dataset_of):
    images = [picture(8 + n, 8, n) for n in range(4)]
    members = {
        f"a.{n}.{extension}": encode(images[n], "PNG")
        for n, extension in enumerate(["jpg", "png", "jpeg"])
    }
    members |= {"a.3.bmp.gz": gzip.compress(encode(images[3], "BMP")), "a.txt": ""}
    assert same(dataset_of(members, (Images(),))[0][0], list(map(chw, images)))


@pytest.mark.parametrize("format", ["TIFF", "PNG", "GIF", "WEBP"])
def test_each_page_or_frame_is_an_image(dataset_of, format):
    first, *others = pages = [picture(12, 8, n).quantize(16).convert("RGB") for n in range(3)]
    data = encode(first, format, save_all=True, append_images=others, lossless=True)
    members = {"a.0.img": data, "a.1.png": encode(first, "PNG"), "b.img": data}
    (batch,) = dataset_of(members, (Images(transform=T.CenterCrop(6)),))[:]
    expected = [chw(T.CenterCrop(6)(page)) for page in pages]
    assert same(batch, [[*expected, expected[0]], expected])
    with pytest.raises(ShardError, match=r"'0.img': its frames have more than max_pixels=200"):
        dataset_of(members, (Images(max_pixels=200),))[0]


def test_pages_may_differ_and_a_thumbnail_is_no_page(dataset_of):
    pages = [picture(12, 8), picture(3, 2), picture(5, 9).convert("L")]
    with PIL.TiffImagePlugin.AppendingTiffWriter(buffer := io.BytesIO()) as file:
        for page, subfile_type in zip(pages, [2, 1, 2], strict=True):
            page.save(file, "TIFF", tiffinfo={254: subfile_type})
            file.newFrame()
    data = buffer.getvalue()
    dataset = dataset_of({"a.tif": data, "b.tif": data[:-30]}, (Images(),))
    assert same(dataset[0][0], [chw(pages[0]), chw(pages[2].convert("RGB"))])
    with pytest.raises(ShardError, match="'b': member 'tif'"):
        dataset[1]
