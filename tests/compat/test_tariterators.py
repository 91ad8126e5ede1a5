"""The native parser of tar streams, and readers that are built on it."""

import bz2
import gzip
import io
import lzma
import random
import tarfile

import pytest

from compat.pipelines import MARKS, PACKAGES, labelled, numbers
from pyshard import compat
from pyshard.compat.tariterators import (
    base_plus_ext,
    tar_file_expander,
    tar_file_iterator,
    url_opener,
    valid_sample,
)
from shards import numbered_shards, tar_bytes, write_tar
from storage.remote.server import Server

pytestmark = MARKS


class Trickle(io.BytesIO):
    """Returns a random number of bytes for each read, as a pipe may."""

    rng = random.Random(0)

    def read(self, size=-1):
        return super().read(min(size, self.rng.choice([1, 7, 512, 5000])))


def special(name, kind):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, "a.txt"
    return info


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("stream", [io.BytesIO, Trickle])
def test_files_are_those_of_webdataset(format, compress, stream):
    members = [
        ("a.txt", b"first"),
        special("folder", tarfile.DIRTYPE),
        special("link.txt", tarfile.SYMTYPE),
        special("hard.txt", tarfile.LNKTYPE),
        ("long/" * 60 + "é\udcff.bin", random.Random(0).randbytes(600_000)),
        ("empty.txt", b""),
        ("__meta__/b.txt", b"skipped"),
        ("block.bin", bytes(512)),
    ]
    data = compress(tar_bytes(members, format))
    expected = list(PACKAGES[1].tariterators.tar_file_iterator(io.BytesIO(data)))
    assert list(tar_file_iterator(stream(data))) == expected
    assert len(expected) == 4


@pytest.mark.parametrize(
    ("damage", "files", "cause"),
    [
        (lambda data: b"", 0, "the file is empty"),
        (lambda data: b"<html>" + data, 0, "HTML"),
        (lambda data: data[:1100], 1, "cut short inside a header"),
        (lambda data: data[:1540], 1, "cut short inside member 'b.txt'"),
        (lambda data: data[:1024] + b"x" * 512 + data[1536:], 1, r"checksum.*offset 1024"),
    ],
)
def test_damage_is_raised_after_the_files_before_it(damage, files, cause):
    found = []
    with pytest.raises(tarfile.ReadError, match=cause):
        found.extend(
            tar_file_iterator(io.BytesIO(damage(tar_bytes({"a.txt": "1", "b.txt": "2" * 9}))))
        )
    assert len(found) == files


def own_reader(shards):
    """Groups files as readers for webdataset 0.2 do, which expect a name in every dict."""
    sample = None
    for file in tar_file_expander(url_opener(shards)):
        (key, extension), data = base_plus_ext(file["fname"]), file["data"]
        if key is None:
            continue
        if sample is None or key != sample["__key__"]:
            if valid_sample(sample):
                yield sample
            sample = {"__key__": key, "__url__": file["__url__"]}
        sample[extension] = data
    yield sample


def test_a_reader_for_old_versions_works_on_any_source(image_shards):
    with Server(image_shards) as server:
        urls = [f"{image_shards}/0000.tar", f"pipe:cat {image_shards}/0001.tar"]
        shards = compat.SimpleShardList([*urls, f"{server.url}/0002.tar"])
        dataset = compat.DataPipeline(shards, own_reader, compat.to_tuple("cls"))
        assert numbers(list(dataset)) == list(range(46))


def test_a_failed_download_names_its_shard_without_secrets(image_shards):
    with Server(image_shards) as server, pytest.raises(FileNotFoundError) as caught:
        list(labelled(f"{server.url}/gone.tar?token=hidden", resampled=True))
    assert "gone.tar" in str(caught.value)
    assert "hidden" not in str(caught.value)


def test_a_scheme_of_your_own(tmp_path, monkeypatch):
    (path,) = numbered_shards(tmp_path, [4])
    for scheme in ("mine", "s3"):
        monkeypatch.setitem(compat.gopen_schemes, scheme, lambda *_: io.BytesIO(path.read_bytes()))
        assert sorted(numbers(list(labelled(f"{scheme}://a/0.tar").shuffle(9)))) == [0, 1, 2, 3]


def test_a_patched_reader_is_used(tmp_path, monkeypatch):
    def one_file_each(files, **_):
        return ({"name": file["fname"]} for file in files if file)

    monkeypatch.setattr(compat.tariterators, "group_by_keys", one_file_each)
    dataset = compat.WebDataset(write_tar(tmp_path / "0.tar", {"a.txt": "", "a.cls": ""}))
    assert sorted(dataset.shuffle(9).to_tuple("name")) == [("a.cls",), ("a.txt",)]
