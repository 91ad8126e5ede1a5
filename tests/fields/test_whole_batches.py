"""The quick ways to a field's values give what the plain ones give."""

import json
import os
import random

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import DataLoader

import pyshard
import seams
from curating import npy
from ordering import WAYS, make, take
from pyshard import Array, Json, ShardError, Size
from shards import encode, picture, same

TOKENS = [
    *["0", "-0", "-0.0", "1", "-1", "255", "256", "0.1", "1e5", "1E-400", "1e999", "2.5e+3"],
    *["16777217", "65520", "true", "false", "null", "NaN", "Infinity", "-Infinity", "01", "1."],
    *["nan", "[]", "{}", "[1,2]", "[[],[1]]", "[1,[2]]", "[0.5,null]", "[true,2]"],
    *map(str, [2**53 + 1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 2**64, 10**40]),
    *['"a"', '"7"', r'"\ud800"', r'"\ud83d\ude00\u0000"', '"é"', '"\t"', '{"0":1,"0":2}'],
    "0.1234567890123456789012345678901234567890",
    *("[" * depth + "]" * depth for depth in (70, 300)),
]
FORMS = ['{"a":%s}', '{"a":%s,"b":%s}', '{"a":%s,"\\u0061":%s}', "[%s,%s]", ' {"a":[%s]}\n', "%s"]


def outcome(dataset, index):
    try:
        value = dataset[index][0]
    except (ShardError, ValueError) as error:
        return str(error)
    return repr((value.dtype, value.tolist()) if torch.is_tensor(value) else value)


@pytest.mark.parametrize(
    "dtype", [None, torch.float32, torch.half, torch.int64, torch.uint8, torch.bool]
)
def test_json_is_what_python_makes_of_it(dataset_of, monkeypatch, dtype):
    assert pyshard.build_info()["json"] or not os.environ.get("CI")
    draw = random.Random(0)
    texts = ['{"a":%s}' % token for token in TOKENS] + ['\ufeff{"a":1}', '{"a":1}x', ""]  # noqa: UP031
    texts += [f % tuple(draw.choices(TOKENS, k=f.count("%"))) for f in FORMS for _ in range(15)]
    dataset = dataset_of({f"{n}.json": text for n, text in enumerate(texts)})
    asked = [*range(len(texts)), *([n, draw.randrange(20)] for n in range(len(texts)))]
    fields = [Json(path=path, dtype=dtype) for path in ("a", "1", "a.0")]
    fields.append(Json(path="a", dtype=dtype, default=1))
    quick = [[outcome(dataset.with_fields((f,)), n) for n in asked] for f in fields]
    seams.patch(monkeypatch, json_probe=lambda steps: None)
    assert quick == [[outcome(dataset.with_fields((f,)), n) for n in asked] for f in fields]


def test_json_of_many_shapes(dataset_of):
    documents = [{"v": [n, n]} for n in range(3)] + [{"v": "bad"}, {"v": [4, 4]}]
    members = {f"{n}.json": json.dumps(document) for n, document in enumerate(documents)}
    dataset = dataset_of(members, (Json(path="v", dtype=torch.int32),), on_error="replace")
    assert dataset[:][0][:, 0].tolist() == [0, 1, 2, 4, 4]
    wide = dataset.with_fields((Json(path="v.0", dtype=torch.float32),))
    samples = (dataset + wide).__getitems__([0, 6, 2, 7])
    assert [sample[0].tolist() for sample in samples] == [[0, 0], 1.0, [2, 2], 2.0]
    plain = dataset.with_fields((Json(path="v.0"),))
    assert same((plain + wide)[[0, 6, 7]][0], [0, torch.tensor(1.0), torch.tensor(2.0)])


BASE = np.arange(6).reshape(2, 3)
ARRAYS = [BASE.astype(kind) for kind in ("f2", ">f4", "<i8", "?", "c8")]
ARRAYS += [np.asfortranarray(BASE), BASE[:0], np.float32(3)]


@pytest.mark.parametrize("array", ARRAYS)
@pytest.mark.parametrize("tail", [b"", b"tail"])
def test_arrays_are_what_numpy_reads(dataset_of, array, tail):
    arrays = [array, np.ones_like(array)]
    dataset = dataset_of({f"{n}.npy": npy(a) + tail for n, a in enumerate(arrays)}, (Array(),))
    assert dataset[:][0].tolist() == [each.tolist() for each in arrays]
    assert same(dataset[:][0][1], dataset[1][0])


def test_arrays_of_one_size_need_not_be_alike(dataset_of):
    arrays = [BASE, BASE.T.copy(), BASE.astype("f8")]
    dataset = dataset_of({f"{n}.npy": npy(a) for n, a in enumerate(arrays)}, (Array(),))
    samples = dataset.__getitems__(range(3))
    assert all(same(found, torch.tensor(a)) for (found,), a in zip(samples, arrays, strict=True))


def turned(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("upright", [False, True])
def test_a_size_is_that_of_the_decoded_image(dataset_of, upright):
    image, members = picture(300, 70), []
    for options in ({}, {"exif": turned(3)}, {"exif": turned(6)}):
        members += [encode(image, kind, **options) for kind in ("JPEG", "PNG", "WEBP", "TIFF")]
    members += [encode(image, "WEBP", lossless=True), encode(image, "GIF"), encode(image, "BMP")]
    members += [encode(image, progressive=True), encode(image.convert("CMYK"))]
    members += [encode(image, icc_profile=bytes(n), exif=turned(8)) for n in (900, 9000, 200_000)]
    members += [members[0].replace(b"\xff\xdb", junk + b"\xff\xdb", 1) for junk in (b"\xff", b"ab")]
    fields = Size(exif_orientation=upright), pyshard.Image(exif_orientation=upright)
    dataset = dataset_of({f"{n}.jpg": data for n, data in enumerate(members)}, fields)
    assert [size.tolist() for size, _ in dataset] == [[*pixels.shape[1:]] for _, pixels in dataset]
    assert dataset.values(fields[0]).tolist() == [size.tolist() for size, _ in dataset]


def test_a_size_needs_only_the_header(dataset_of):
    heads = [encode(picture(300, 70), kind)[:700] for kind in ("JPEG", "PNG", "WEBP")]
    members = {f"{n}.jpg": head for n, head in enumerate(heads)} | {"3.txt": "", "4.jpg": "<html>"}
    dataset = dataset_of(members, (Size(default=(0, 0)),))
    assert dataset[:4][0].tolist() == [[70, 300]] * 3 + [[0, 0]]
    with pytest.raises(ShardError, match="not an image in a known format"):
        dataset[4]


@pytest.mark.parametrize("way", WAYS)
def test_indices_and_seeds(augmented, way):
    fields = {"label": "cls", "index": pyshard.Index(), "seed": pyshard.Seed()}
    dataset = augmented.subset(range(45, 5, -1)).with_fields(fields)
    loader, _ = make("loader", dataset, 8)
    first, second = list(loader), list(loader)
    assert all((batch["index"] == 45 - batch["label"]).all() for batch in first)
    seeds = torch.cat([batch["seed"] for batch in first + second])
    assert (seeds.dtype, len(seeds.unique()), seeds.min() >= 0) == (torch.int64, 80, True)
    loader.set_epoch(0)
    take(loader, 2)
    outer, owner = make(way, dataset, 8)
    owner.load_state_dict(loader.state_dict())
    assert same(list(outer), first[2:])
    plain = next(iter(DataLoader(dataset, 8)))
    assert len(plain["seed"].unique()) == 8
