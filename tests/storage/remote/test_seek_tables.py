"""Published seek tables are downloaded for the shards that are decoded, and change no pixel."""

import os
import time
import warnings
from pathlib import Path

import pytest

import pyshard
import seams
from pyshard import transforms as T
from seams import main
from shards import encode, picture, same, write_tar

pytestmark = pytest.mark.codec("jpeg")

FIELDS = (pyshard.Image(transform=[T.RandomResizedCrop(32)]), "txt")


@pytest.fixture
def data(tmp_path):
    for shard in range(3):
        members = {}
        for n in range(4 * shard, 4 * shard + 4):
            members |= {f"{n}.jpg": encode(picture(150, 110, n), quality=92), f"{n}.txt": str(n)}
        write_tar(tmp_path / "data" / f"{shard}.tar", members)
    folder = tmp_path / "data"
    options = ["--out", str(folder / "index"), "--cache-dir", str(tmp_path / "publisher")]
    assert main(["index", str(folder), "--seek", *options]) == 0
    return folder


def epoch(dataset, **options):
    return list(pyshard.Loader(dataset, 4, **options))


def sections(folder):
    """Of the one seek file there."""
    for path in Path(folder).rglob("*.seek"):
        file = seams.core.SeekFile(bytes(path))
        return [file.section(n) for n in range(3)]
    return None


def wait_for(expected):
    deadline = time.monotonic() + 20
    while sections(os.environ["PYSHARD_CACHE_DIR"]) != expected:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def downloaded(server):
    return sum(size for name, _, size in server.sent if name.endswith(".seek"))


def test_only_the_tables_of_decoded_shards_are_downloaded_and_only_once(server, manifest, data):
    first, second, third = sections(data)
    epoch(pyshard.ShardDataset(manifest, FIELDS))
    dataset = pyshard.ShardDataset(manifest, FIELDS, seek_tables=True)
    epoch(dataset.with_fields(("txt",)))
    assert not any(request.path.endswith(".seek") for request in server.requests)

    epoch(dataset.subset(range(4, 8)))
    wait_for([bytes(len(first)), second, bytes(len(third))])
    expected = epoch(pyshard.ShardDataset(data / "*.tar", FIELDS))
    assert same(epoch(dataset), expected)
    wait_for([first, second, third])
    assert same(epoch(pyshard.ShardDataset(manifest, FIELDS, seek_tables=True)), expected)
    assert downloaded(server) == next(data.rglob("*.seek")).stat().st_size + 1  # To ask its size.


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.usefixtures("_forked")
def test_downloaded_tables_are_used(manifest, data, num_workers):
    [image] = pyshard.ShardDataset(data / "*.tar", (pyshard.Bytes("jpg"),))[0]
    content = (data / "0.tar").read_bytes()
    place = content.index(image) + image.index(b"\xff\xdb") + 5
    (data / "0.tar").write_bytes(content[:place] + b"\7" + content[place + 1 :])
    dataset = pyshard.ShardDataset(manifest, FIELDS, seek_tables=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        epoch(dataset)
    wait_for(sections(data))
    again = pyshard.ShardDataset(manifest, FIELDS, seek_tables=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with pytest.raises(UserWarning, match="built for a different image"):
            # Tables are attached in the background, so the first images may go without.
            epoch(again, num_workers=num_workers, samples_per_epoch=12_000)


@pytest.mark.parametrize("damage", [None, b"", b"<html>" * 100], ids=["gone", "empty", "page"])
def test_a_missing_or_damaged_file_only_warns(manifest, data, damage, recwarn):
    path = next(data.rglob("*.seek"))
    path.unlink() if damage is None else path.write_bytes(damage)
    dataset = pyshard.ShardDataset(manifest, FIELDS, seek_tables=True)
    assert same(epoch(dataset), epoch(pyshard.ShardDataset(data / "*.tar", FIELDS)))
    deadline = time.monotonic() + 20
    while not recwarn.list and time.monotonic() < deadline:
        time.sleep(0.01)
    assert ["only speed up" in str(warning.message) for warning in recwarn] == [True]
    wait_for(None)


def test_shards_without_published_tables_are_named(manifest, data):
    main(["index", str(data / "*.tar"), "--out", str(data / "index")])
    with pytest.warns(UserWarning, match=r"no effect on 3 remote shards.*0\.tar.*--seek --out"):
        assert len(epoch(pyshard.ShardDataset(manifest, FIELDS, seek_tables=True))) == 3


def test_a_damaged_download_is_not_kept(manifest, data, recwarn):
    path = next(data.rglob("*.seek"))
    content = path.read_bytes()
    place = content.index(sections(data)[2]) + len(sections(data)[2]) - 1
    path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
    dataset = pyshard.ShardDataset(manifest, FIELDS, seek_tables=True)
    epoch(dataset.subset(range(8, 12)))
    deadline = time.monotonic() + 20
    while not any("tables are damaged" in str(warning.message) for warning in recwarn):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    wait_for(None)


def test_the_claim_of_a_dead_node_expires(manifest, data, monkeypatch):
    seams.patch(monkeypatch, CLAIM_EXPIRY_SECONDS=0.05)
    dataset = pyshard.ShardDataset(manifest, FIELDS, seek_tables=True)
    first, second, third = sections(data)
    epoch(dataset.subset(range(4)))
    wait_for([first, bytes(len(second)), bytes(len(third))])
    [copy] = Path(os.environ["PYSHARD_CACHE_DIR"]).rglob("*.seek")
    (copy.parent / "claims" / f"{copy.stem}-1").write_text("another-node 1234")
    for _ in range(5):
        epoch(dataset)
        time.sleep(0.1)
    wait_for([first, second, third])
