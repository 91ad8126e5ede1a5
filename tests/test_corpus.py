"""Real tars and images, held to tarfile, webdataset, Pillow and torchvision."""

import io
import json
import os
import tarfile
import warnings
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import torchvision.transforms as torchvision
from webdataset.tariterators import base_plus_ext

import pyshard
import seams
from pixels import assert_close
from pyshard import ShardDataset, ShardError
from pyshard import transforms as T
from shards import chw, tar_bytes


def listed(kind):
    folder = os.environ.get("PYSHARD_TEST_DATA")
    if not folder:
        return [None]
    return sorted(json.loads(Path(folder, "corpus", "expected.json").read_text())[kind])


def members_by_tarfile(path):
    """Key and field to bytes, or None for a sparse member; and whether tarfile found damage."""
    members, repeated = {}, False
    try:
        with tarfile.open(path, encoding="utf-8", errors="surrogateescape") as tar:
            for info in tar:
                key, field = base_plus_ext(info.name)
                if key is None or os.path.basename(info.name).startswith("."):
                    continue
                if not (info.isreg() or info.islnk() or info.issym()):
                    continue
                try:
                    file = tar.extractfile(info)
                except (KeyError, RecursionError):
                    continue
                if file is not None:
                    repeated |= (key, field.lower()) in members
                    members[key, field.lower()] = None if info.issparse() else file.read()
    except (tarfile.TarError, ValueError):
        return members, True
    return members, repeated


def members_by_pyshard(path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dataset = ShardDataset(path, on_bad_shard="salvage")
    names = seams.native_index(dataset).field_counts()
    fields = {name: pyshard.Bytes([name], default=None) for name in names}
    samples = dataset.with_fields({"__key__": pyshard.Key(), **fields})
    return {(s["__key__"], f): s[f] for s in samples for f in fields if s[f] is not None}


# What pyshard knowingly does otherwise. docs/reference/bad-data.md gives the reasons.
MISREAD_BY_TARFILE = {"tar/tar-stream/gnu-incremental.tar": [("test", "txt")]}
WITHOUT_END_MARKER = {
    "tar/go/gnu-incremental.tar",
    "tar/go/gnu-multi-hdrs.tar",
    "tar/go/pax-multi-hdrs.tar",
    "tar/go/pax-pos-size-file.tar",
    "tar/go/ustar-file-reg.tar",
    "tar/libarchive/test_compat_plexus_archiver_tar.tar",
    "tar/libarchive/test_compat_tar_hardlink_1.tar",
}
ENDINGS = {"images/pillow/truncated_jpeg.jpg": b"\xd9"}  # All that these files lack.


@pytest.mark.filterwarnings("ignore:.*(end-of-archive|left out|were joined)")
@pytest.mark.parametrize("name", listed("tars"))
def test_tars(real_files, tmp_path, name):
    path = real_files / "corpus" / name
    expected, damaged = members_by_tarfile(path)
    found = members_by_pyshard(path)
    if name in MISREAD_BY_TARFILE:
        assert list(found) == MISREAD_BY_TARFILE[name]
    elif damaged or None in expected.values():
        with pytest.raises(ShardError, match="is cut short" if damaged else "is sparse"):
            ShardDataset(path)
        sparse = {key for (key, _), data in expected.items() if data is None}
        whole = {member: data for member, data in expected.items() if member[0] not in sparse}
        # Nothing shows that the only sample before a cut has all its members.
        alone = damaged and len({key for key, _ in expected}) == 1
        assert found == ({} if alone else whole)

        # That may be nothing, so a whole sample goes in front. It fills one record.
        first = b"x" * (tarfile.RECORDSIZE - tarfile.BLOCKSIZE)
        record = tar_bytes({"first.txt": first})[: tarfile.RECORDSIZE]
        (longer := tmp_path / "longer.tar").write_bytes(record + path.read_bytes())
        assert members_by_pyshard(longer) == {("first", "txt"): first, **whole}
    else:
        if name in WITHOUT_END_MARKER:
            with pytest.raises(ShardError, match="no end-of-archive marker"):
                ShardDataset(path)
        dataset = ShardDataset(
            path, on_bad_shard="salvage" if name in WITHOUT_END_MARKER else "raise"
        )
        assert list(dataset.keys()) == list(dict.fromkeys(key for key, _ in expected))
        assert found == expected


def by_pillow(data):
    with warnings.catch_warnings(), PIL.Image.open(io.BytesIO(data)) as image:
        warnings.simplefilter("ignore")
        if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
            return PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
        return image.convert("RGB")


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("name", listed("images"))
def test_images(real_files, dataset_of, name):
    path = real_files / "corpus" / name
    dataset = dataset_of({"a.jpg": path.read_bytes()}, ("jpg", pyshard.Image(mode="L")))
    try:
        expected = by_pillow(path.read_bytes() + ENDINGS.get(name, b""))
    except (OSError, SyntaxError, ValueError):
        with pytest.raises(ShardError, match="sample 'a': member 'jpg'"):
            dataset[0]
        return
    whole, grey = dataset[0]
    assert torch.equal(whole, chw(expected))
    assert_close(grey, chw(expected.convert("L")))

    size = (expected.height + 2) // 3, (expected.width + 2) // 3
    cropped = dataset.with_fields(
        (pyshard.Image(transform=T.RandomCrop(size)), pyshard.Geometry(0))
    )
    for crop, geometry in zip(
        *next(iter(pyshard.Loader(cropped, 6, samples_per_epoch=6))), strict=True
    ):
        top, left, height, width = geometry[2:6].tolist()
        assert torch.equal(crop, whole[:, top : top + height, left : left + width])


@pytest.mark.codec("jpeg")
def test_the_eval_transform_on_every_photograph(real_files, dataset_of):
    photos = sorted((real_files / "photos").glob("*.JPEG"))
    assert len(photos) >= 250

    def steps(module):
        return [module.Resize(256), module.CenterCrop(224), module.PILToTensor()]

    members = {photo.name: photo.read_bytes() for photo in photos}
    (images,) = dataset_of(members, (pyshard.Image(transform=steps(T), native=True),))[:]
    reference = torchvision.Compose(steps(torchvision))
    for image, photo in zip(images, photos, strict=True):
        assert_close(image, reference(by_pillow(photo.read_bytes())))
