"""Every kind of image gives Pillow's pixels, or a clear error."""

import io
import shutil
import struct
import subprocess
import zlib

import numpy as np
import PIL.features
import PIL.Image
import PIL.ImageFile
import PIL.ImageOps
import pytest
import torch

import pyshard
from pixels import TOLERANCE, assert_close
from pyshard import Geometry, Image, ShardError
from pyshard import transforms as T
from seams import main
from shards import chw, encode, picture, pillow, write_tar

SOURCE = picture(131, 93)
JPEG = encode(SOURCE)


def cjpeg(*options, image=SOURCE):
    if not shutil.which("cjpeg"):
        pytest.skip("needs cjpeg, from libjpeg-turbo's programs")
    ppm = encode(image, "PPM")
    return subprocess.run(["cjpeg", *options], input=ppm, capture_output=True, check=True).stdout


def without_huffman_tables(data):
    while (at := data.find(b"\xff\xc4", 0, data.index(b"\xff\xda"))) >= 0:
        data = data[:at] + data[at + 2 + int.from_bytes(data[at + 2 : at + 4], "big") :]
    return data


def as_ycck(cmyk):
    at = cmyk.index(b"Adobe") + 11
    return cmyk[:at] + b"\x02" + cmyk[at + 1 :]


def with_segment(data, marker, body):
    return data[:2] + bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2, "big") + body + data[2:]


def with_alpha(image):
    image = image.copy()
    image.putalpha(picture(*image.size, seed=5).convert("L"))
    return image


def avif():
    if "avif" not in PIL.features.get_supported_modules():
        pytest.skip("this Pillow has no AVIF")
    return encode(SOURCE, "AVIF")


CMYK = PIL.Image.merge("CMYK", [*SOURCE.split(), picture(131, 93, seed=1).convert("L")])
KINDS = {
    "4:2:0": lambda: JPEG,
    "4:2:2": lambda: encode(SOURCE, subsampling=1),
    "4:4:4": lambda: encode(SOURCE, subsampling=0, quality=100),
    "grey": lambda: encode(SOURCE.convert("L")),
    "cmyk": lambda: encode(CMYK),
    "ycck": lambda: as_ycck(encode(CMYK)),
    "progressive": lambda: encode(SOURCE, progressive=True),
    "no tables": lambda: without_huffman_tables(JPEG),
    "trailing bytes": lambda: JPEG + b"trailer" * 9,
    "broken exif": lambda: with_segment(JPEG, 0xE1, b"Exif\0\0II*\0\xff\xff\xff\x7f"),
    "broken xmp": lambda: with_segment(JPEG, 0xE1, b"http://ns.adobe.com/xap/1.0/\0<x\xff"),
    "rgb-coded": lambda: cjpeg("-rgb"),
    "restarts": lambda: cjpeg("-restart", "3B"),
    "arithmetic": lambda: cjpeg("-arithmetic"),
    **{
        f"sampling {sampling}": lambda sampling=sampling: cjpeg("-sample", sampling)
        for sampling in ("2x1,2x1,2x1", "4x2", "2x4", "1x2", "4x1", "3x2", "2x2,2x1,1x2", "1x1,2x2")
    },
    "png": lambda: encode(SOURCE, "PNG"),
    "png alpha": lambda: encode(with_alpha(SOURCE), "PNG"),
    "png palette": lambda: encode(SOURCE.quantize(13), "PNG", transparency=2),
    "png 1 bit": lambda: encode(SOURCE.convert("1"), "PNG"),
    "webp": lambda: encode(SOURCE, "WEBP"),
    "webp alpha": lambda: encode(with_alpha(SOURCE), "WEBP", lossless=True),
    "webp animated": lambda: encode(SOURCE, "WEBP", save_all=True, append_images=[CMYK]),
    "gif": lambda: encode(SOURCE, "GIF"),
    "bmp": lambda: encode(SOURCE, "BMP"),
    "avif": avif,
}


@pytest.fixture
def load(dataset_of):
    return lambda data, **options: dataset_of({"a.jpg": data}, (Image(**options),))[0][0]


@pytest.fixture
def crops(dataset_of):
    """Random crops of one image, with their slices."""

    def make(data, size, count=24, **options):
        fields = Image(transform=T.RandomCrop(size), **options), Geometry(0)
        loader = pyshard.Loader(dataset_of({"a.jpg": data}, fields), count, samples_per_epoch=count)
        for crop, geometry in zip(*next(iter(loader)), strict=True):
            top, left, height, width = geometry[2:6].tolist()
            yield crop, np.s_[:, top : top + height, left : left + width]

    return make


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("kind", KINDS)
def test_pixels_equal_pillows(load, crops, kind, mode):
    data = KINDS[kind]()
    expected = chw(pillow(data).convert(mode))
    tolerance = TOLERANCE if mode == "L" else 0
    assert_close(load(data, mode=mode), expected, tolerance)
    for size in ((1, 1), (17, 2), (40, 64), (90, 127)):
        for crop, where in crops(data, size, mode=mode):
            assert_close(crop, expected[where], tolerance)


@pytest.mark.parametrize(
    ("codec", "kind"), [("jpeg", "cmyk"), ("jpeg", "ycck"), ("png", "png"), ("webp", "webp")]
)
def test_these_are_native(load, monkeypatch, codec, kind):
    if codec not in pyshard.build_info()["codecs"]:
        pytest.skip(f"needs the native {codec} codec")
    data = KINDS[kind]()
    monkeypatch.delattr(PIL.Image, "open")
    assert load(data).shape == (3, 93, 131)


def test_formats_mix_in_one_batch(dataset_of):
    files = [KINDS[kind]() for kind in ("gif", "4:2:0", "png", "bmp", "webp")]
    members = {f"{n}.jpg": data for n, data in enumerate(files)}
    (images,) = dataset_of(members, (Image(transform=T.CenterCrop((91, 129))),))[:]
    assert torch.equal(images, torch.stack([chw(pillow(d))[:, 1:-1, 1:-1] for d in files]))


@pytest.mark.codec("jpeg")
@pytest.mark.parametrize("kind", ["4:2:0", "4:4:4", "progressive", "restarts"])
def test_a_jpeg_that_lacks_only_its_end_marker(load, crops, kind):
    data = KINDS[kind]()
    expected = chw(pillow(data))
    assert torch.equal(load(data[:-2]), expected)
    for crop, where in crops(data[:-2], 20):
        assert torch.equal(crop, expected[where])


@pytest.mark.parametrize("lenient_pillow", [False, True])
@pytest.mark.parametrize(
    "kind", ["4:2:0", "progressive", "restarts", "arithmetic", "png", "webp", "gif", "bmp"]
)
def test_a_cut_image_is_an_error_wherever_the_crop_lies(
    dataset_of, monkeypatch, kind, lenient_pillow
):
    monkeypatch.setattr(PIL.ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_pillow)
    data = KINDS[kind]()
    cuts = [*range(3, len(data) - 40, len(data) // 23)]
    cuts += [at for at in range(len(data)) if data[at : at + 2] == b"\xff\xda"]
    members = {f"{cut}.jpg": data[:cut] for cut in cuts}
    dataset = dataset_of(members, (Image(transform=T.RandomCrop(4)),))
    for key in map(str, cuts):
        with pytest.raises(ShardError, match=f"sample '{key}': member 'jpg'"):
            dataset[key]


@pytest.mark.codec("jpeg")
def test_a_cut_jpeg_with_an_end_marker_never_gives_grey(load):
    with pytest.raises(ShardError, match="ends before the image does"):
        load(JPEG[: len(JPEG) // 2] + b"\xff\xd9")


@pytest.mark.codec("jpeg")
@pytest.mark.parametrize("optimize", [False, True])
def test_a_jpeg_whose_tail_is_zeros(load, optimize):
    data = encode(SOURCE, optimize=optimize)
    with pytest.raises(ShardError, match="ends before the image does"):
        load(data[: len(data) // 2].ljust(9 * len(data), b"\0"))
    assert torch.equal(load(data + bytes(999)), chw(pillow(data)))


@pytest.mark.codec("webp")
def test_a_garbled_webp_is_an_error_if_that_shows_within_the_crop(dataset_of):
    data = encode(picture(200, 200).resize((400, 400)), "WEBP")
    random = np.random.default_rng(0)
    members = {
        f"{at}.jpg": data[:at] + random.bytes(64) + data[at + 64 :]
        for at in range(99, len(data) - 64, len(data) // 60)
    }

    def accepted(transform):
        dataset = dataset_of(members, ("jpg",), on_error="replace")
        return list(dataset.filter(lambda _: True, Image(transform=transform)).keys())

    assert 0 < len(accepted(None)) < len(members)
    assert accepted(T.CenterCrop((400, 4))) == accepted(None)
    assert set(accepted(T.CenterCrop(4))) > set(accepted(None))


@pytest.mark.codec("webp")
@pytest.mark.parametrize("seed", range(8))
def test_a_crop_of_a_lossy_webp_has_its_alpha(load, crops, seed):
    image = picture(120, 120, seed)
    alpha = np.random.default_rng(seed).integers(0, 3, (120, 120), np.uint8)
    alpha[:, 0] = np.arange(120) * 37 % 200  # Rows that differ favour the horizontal filter.
    image.putalpha(PIL.Image.fromarray(alpha.cumsum(1, np.uint8)))
    data = encode(image, "WEBP", method=seed % 7)
    expected = load(data, background="red")
    for crop, where in crops(data, (17, 17), 4, background="red"):
        assert torch.equal(crop, expected[where])


@pytest.mark.parametrize(("data", "cause"), [(b"", "empty"), (b"<html>", "starts b'<html>'")])
def test_what_is_no_image(load, data, cause):
    with pytest.raises(ShardError, match=rf"made-0\.tar: sample 'a': .*{cause}") as caught:
        load(data)
    assert (caught.value.shard[-10:], caught.value.key) == ("made-0.tar", "a")


def test_postscript_is_never_run(load):
    with pytest.raises(ShardError, match="not an image in a known format"):
        load(encode(SOURCE, "EPS"))


def oriented(orientation, format="JPEG", image=SOURCE):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encode(image, format, exif=exif.tobytes())


def upright(data):
    return PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).convert("RGB")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation(load, crops, orientation, format):
    data = oriented(orientation, format)
    assert torch.equal(load(data), chw(pillow(data)))
    expected = chw(upright(data))
    assert torch.equal(load(data, exif_orientation=True), expected)
    for crop, where in crops(data, (30, 70), 6, exif_orientation=True):
        assert torch.equal(crop, expected[where])


@pytest.mark.parametrize("kind", ["broken exif", "broken xmp"])
def test_broken_metadata_leaves_the_image_as_stored(load, kind):
    assert torch.equal(load(KINDS[kind](), exif_orientation=True), chw(pillow(JPEG)))


@pytest.mark.codec("jpeg")
def test_orientation_in_xmp(load):
    data = with_segment(JPEG, 0xE1, b'http://ns.adobe.com/xap/1.0/\0<a tiff:Orientation="6"/>')
    assert torch.equal(load(data, exif_orientation=True), chw(upright(oriented(6))))


@pytest.mark.parametrize(
    "data",
    [
        *(KINDS[kind]() for kind in ("png", "png alpha", "png palette", "webp alpha")),
        encode(with_alpha(SOURCE.convert("L")), "PNG"),
        encode(with_alpha(SOURCE), "TIFF"),
        encode(SOURCE.quantize(13), "GIF", transparency=2),
    ],
    ids=lambda data: "",
)
def test_background(load, data):
    front = pillow(data, "RGBA")
    expected = PIL.Image.new("RGB", front.size, (255, 100, 0))
    expected.paste(front, mask=front)
    assert torch.equal(load(data, background=(255, 100, 0)), chw(expected))
    assert_close(load(data, background="#ff6400", mode="L"), chw(expected.convert("L")))


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_16_bit_grey_keeps_256_levels(load, format):
    levels = (np.arange(256, dtype=np.uint16) * 257).reshape(16, 16)
    image = load(encode(PIL.Image.fromarray(levels), format), mode="L")
    assert image.flatten().tolist() == list(range(256))


def claiming(format, width, height):
    data = bytearray(encode(picture(8, 8), format))
    if format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    elif format == "PNG":
        struct.pack_into(">II", data, 16, width, height)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    else:
        struct.pack_into("<ii", data, 18, width, height)
    return bytes(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP"])
def test_a_small_file_that_claims_a_huge_image(load, format):
    with pytest.raises(ShardError, match=r"limit of (max_pixels=)?178956970"):
        load(claiming(format, 60000, 60000))
    with pytest.raises(ShardError, match="member 'jpg'"):
        load(claiming(format, 9000, 9000), transform=T.CenterCrop(8))


@pytest.mark.parametrize("kind", ["4:2:0", "png", "webp", "gif"])
def test_max_pixels(load, kind):
    assert load(KINDS[kind](), max_pixels=131 * 93).shape == (3, 93, 131)
    with pytest.raises(ShardError, match="131x93, over the limit of max_pixels=12182"):
        load(KINDS[kind](), max_pixels=131 * 93 - 1)


@pytest.mark.codec("jpeg")
def test_the_limit_on_progressive_scans(load):
    data = KINDS["progressive"]()
    first_scan = data[data.index(b"\xff\xda") : data.index(b"\xff\xc4", data.index(b"\xff\xda"))]
    with pytest.raises(ShardError, match="limit of 256 progressive scans"):
        load(data.replace(first_scan, first_scan * 300))


@pytest.mark.codec("jpeg")
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
@pytest.mark.parametrize(("gap", "reduced"), [(1.0, True), (3.0, True), (30.0, False)])
def test_reducing_gap(dataset_of, orientation, gap, reduced):
    smooth = picture(60, 45).resize((1203, 901), PIL.Image.BICUBIC)
    steps = [T.RandomResizedCrop(32, scale=(0.2, 1)), T.RandomHorizontalFlip()]
    batches = []
    for options in ({}, {"reducing_gap": gap}):
        field = Image(transform=steps, exif_orientation=True, **options)
        dataset = dataset_of({"a.jpg": oriented(orientation, image=smooth)}, (field,))
        batches += next(iter(pyshard.Loader(dataset, 8, samples_per_epoch=8)))
    difference = (batches[0].float() - batches[1]).abs()
    assert (difference.max() > 0) == reduced
    assert difference.mean() < 1


@pytest.mark.codec("jpeg")
@pytest.mark.parametrize("sampling", ["2x2", "4x2", "2x4", "1x1"])
def test_a_reduced_crop_equals_pillows_draft(load, sampling):
    data = cjpeg("-sample", sampling, image=picture(512, 512))
    draft = PIL.Image.open(io.BytesIO(data))
    draft.draft("RGB", (128, 128))
    image = load(data, transform=[T.CenterCrop(192), T.Resize(48)], reducing_gap=1)
    assert torch.equal(image, chw(draft)[:, 40:88, 40:88])


@pytest.mark.parametrize(
    ("values", "dtype"),
    [([0.25, 0.5], "float32"), ([1e3, 7], "float32"), ([70000, 7], "int64"), ([-5, 7], "int64")],
)
def test_values_that_8_bits_cannot_hold_are_an_error(dataset_of, values, dtype):
    stored = np.array([values], np.float32 if dtype == "float32" else np.int32)
    dataset = dataset_of({"a.tif": encode(PIL.Image.fromarray(stored), "TIFF")})
    with pytest.raises(ShardError, match=rf"pyshard.Mask\(source, dtype=torch.{dtype}\)"):
        dataset[0]
    mask = pyshard.Mask("tif", dtype=getattr(torch, dtype))
    assert dataset.with_fields((mask,))[0][0].tolist() == [values]


def test_a_depth_map_is_not_bad_data(tmp_path):
    depth = encode(PIL.Image.fromarray(np.float32([[0.5, 1e3]])), "TIFF")
    assert main(["check", str(write_tar(tmp_path / "a.tar", {"a.tif": depth})), "--quiet"]) == 0


def test_32_bit_integers_that_fit_are_kept(dataset_of):
    data = encode(PIL.Image.fromarray(np.array([[0, 255]], np.int32)), "TIFF")
    assert dataset_of({"a.tif": data}, (Image(mode="L"),))[0][0].tolist() == [[[0, 255]]]


def test_a_12_bit_tiff_uses_the_whole_range(dataset_of):
    data = encode(PIL.Image.frombytes("I;16", (2, 1), b"\xff\xf8\x00\x00"), "TIFF")
    bits = b"\x02\x01\x03\x00\x01\x00\x00\x00"  # The BitsPerSample tag, up to its value.
    dataset = dataset_of({"a.tif": data.replace(bits + b"\x10", bits + b"\x0c")})
    assert dataset[0]["tif"][0].tolist() == [[255, 128]]
