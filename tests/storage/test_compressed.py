"""Compressed shards and members."""

import bz2
import gzip
import lzma
import os
import random
import socket
import time
from pathlib import Path

import pytest

import pyshard
import seams
from pyshard import ShardDataset, ShardError
from shards import chw, encode, picture, same, tar_bytes

MEMBERS = {f"{n}.bin": random.Random(n).randbytes(40000) for n in range(10)}


def unpacked():
    files = Path(os.environ["PYSHARD_CACHE_DIR"]).glob("unpacked/*/*")
    return [path for path in files if path.suffix != ".used"]


def identities(paths):
    return {(path, path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}


def blobs(path, **options):
    return [sample["bin"] for sample in ShardDataset(path, **options)]


@pytest.mark.parametrize("codec", [gzip, bz2, lzma])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_shard_is_told_by_content_and_unpacked_once(tmp_path, codec, name):
    (tmp_path / name).write_bytes(codec.compress(tar_bytes(MEMBERS)))
    assert blobs(tmp_path) == list(MEMBERS.values())
    (copy,) = unpacked()
    made = copy.stat()
    assert ShardDataset(tmp_path).shard_counts() == {str(tmp_path / name): 10}
    assert (copy.stat().st_ino, copy.stat().st_mtime_ns) == (made.st_ino, made.st_mtime_ns)


def test_a_changed_shard_replaces_its_copy(tmp_path):
    for value in (b"old", b"newer"):
        (tmp_path / "a.tgz").write_bytes(gzip.compress(tar_bytes({"a.bin": value})))
        assert blobs(tmp_path / "a.tgz") == [value]
    assert len(unpacked()) == 1


@pytest.fixture
def on_node(tmp_path, monkeypatch):
    """A function that puts one node's own copy of a shard at the path that all nodes use."""
    for number, node in enumerate("ab"):
        (tmp_path / node).mkdir()
        (tmp_path / node / "0.tar.gz").write_bytes(gzip.compress(tar_bytes(MEMBERS), 0))
        os.utime(tmp_path / node / "0.tar.gz", (number, number))

    def switch(node, host=None):
        (tmp_path / "data").unlink(missing_ok=True)
        (tmp_path / "data").symlink_to(node)
        monkeypatch.setattr(socket, "gethostname", lambda: host or node)
        return tmp_path / "data/0.tar.gz"

    return switch


@pytest.mark.parametrize("host", [None, "same"], ids=["nodes", "containers"])
def test_nodes_with_their_own_shards_at_one_path_each_unpack_once(on_node, host):
    running = [ShardDataset(on_node(node, host)) for node in "ab"]
    copies = identities(unpacked())
    assert len(copies) == 2
    for node in "abab":
        assert blobs(on_node(node, host)) == list(MEMBERS.values())
    assert identities(unpacked()) == copies
    for dataset in running:
        assert [sample["bin"] for sample in dataset] == list(MEMBERS.values())


def test_another_nodes_copy_is_removed_after_a_month_without_use(on_node):
    def pass_days(days):
        for path in unpacked()[0].parent.glob("*.used"):
            os.utime(path, (time.time(), path.stat().st_mtime - days * 24 * 3600))

    blobs(on_node("a"))
    own = identities(unpacked())
    for _ in range(2):
        blobs(on_node("b"))
        pass_days(20)
        blobs(on_node("a"))
        assert len(unpacked()) == 2
    pass_days(20)
    blobs(on_node("a"))
    assert identities(unpacked()) == own


def test_a_full_cache_gives_up_only_this_hosts_older_copy(on_node, monkeypatch):
    monkeypatch.setenv("PYSHARD_UNPACK_LIMIT_GB", "0.0006")  # Room for one copy.
    blobs(on_node("a"))
    first = unpacked()
    with pytest.raises(ShardError, match="PYSHARD_UNPACK_LIMIT_GB"):
        blobs(on_node("b"))
    assert unpacked() == first
    assert blobs(on_node("b", host="a")) == list(MEMBERS.values())
    assert len(unpacked()) == 1


def test_a_rewritten_shard_that_two_hosts_share_keeps_one_copy(on_node):
    for value in (b"old", b"newer", b"the newest"):
        on_node("a").write_bytes(gzip.compress(tar_bytes({"a.bin": value})))
        for host in "ab":
            assert blobs(on_node("a", host)) == [value]
        assert len(unpacked()) == 1


@pytest.mark.parametrize(("in_place", "host"), [(True, "a"), (True, "new"), (False, "a")])
def test_a_full_cache_gives_up_an_outdated_copy_that_other_hosts_used(
    on_node, monkeypatch, in_place, host
):
    monkeypatch.setenv("PYSHARD_UNPACK_LIMIT_GB", "0.0006")  # Room for one copy.
    for earlier_host in "ab":
        blobs(path := on_node("a", earlier_host))
    members = {**MEMBERS, "new.bin": b"new"}
    written = path if in_place else path.with_name("next")
    written.write_bytes(gzip.compress(tar_bytes(members), 0))
    written.replace(path)
    assert blobs(on_node("a", host)) == list(members.values())
    assert len(unpacked()) == 1


def test_the_first_copy_to_be_published_stays(on_node, monkeypatch):
    """An NFS client can miss a file that another node has just published."""
    running = ShardDataset(on_node("a"))
    copies, exists = identities(unpacked()), os.path.exists
    monkeypatch.setattr(
        os.path, "exists", lambda path: "unpacked" not in str(path) and exists(path)
    )
    assert blobs(on_node("a", host="b")) == list(MEMBERS.values())
    assert identities(unpacked()) == copies
    assert running[9]["bin"] == MEMBERS["9.bin"]


def test_a_shard_beside_its_compressed_copy_is_refused(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes(MEMBERS))
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(tar_bytes(MEMBERS)))
    with pytest.raises(ShardError, match=r"would appear twice.*\*\.tar"):
        ShardDataset(tmp_path)
    count = len(ShardDataset(tmp_path / "*.tar"))
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(tar_bytes({"other.txt": ""})))
    assert len(ShardDataset(tmp_path, ("__key__",))) == count + 1


def test_a_cut_shard(tmp_path):
    data = gzip.compress(tar_bytes(MEMBERS))
    (path := tmp_path / "a.tgz").write_bytes(data[: len(data) * 55 // 100])
    with pytest.raises(ShardError, match=r"a\.tgz: the compressed file is cut short"):
        ShardDataset(path)
    with pytest.warns(UserWarning, match="cut short"):
        assert blobs(path, on_bad_shard="salvage") == list(MEMBERS.values())[:5]


def test_a_corrupt_shard_gives_no_samples(tmp_path):
    data = bytearray(gzip.compress(tar_bytes(MEMBERS)))
    data[len(data) // 2] ^= 1
    (path := tmp_path / "a.tgz").write_bytes(data)
    with pytest.raises(ShardError, match=r"a\.tgz: the compressed data is corrupt"):
        ShardDataset(path)
    with pytest.warns(UserWarning, match="data is corrupt"):
        assert blobs(path, on_bad_shard="salvage") == []


def test_the_limits_on_unpacking(tmp_path, monkeypatch):
    (path := tmp_path / "a.tbz").write_bytes(bz2.compress(tar_bytes({"a.bin": bytes(4 << 20)})))
    with monkeypatch.context() as patch:
        patch.setenv("PYSHARD_UNPACK_LIMIT_GB", "0.001")
        with pytest.raises(ShardError, match=r"PYSHARD_UNPACK_LIMIT_GB=0\.001"):
            ShardDataset(path)
    seams.patch(monkeypatch, UNPACK_GROWTH_FLOOR_BYTES=1 << 20)
    with pytest.raises(ShardError, match="limit of 500 times its size"):
        ShardDataset(path)
    assert unpacked() == []


def test_gzipped_members(dataset_of):
    image = picture(9, 7)
    plain = {"txt": "é".encode(), "json": b"[1]", "png": encode(image, "PNG"), "bin": b"raw"}
    members = {f"a.{field}.gz": gzip.compress(data) for field, data in plain.items()}
    values = ["é", [1], chw(image), b"raw"]
    every = dataset_of(members)[0]
    assert same([every[f"{field}.gz"] for field in plain], values)
    assert same(dataset_of(members, ("txt", "json", pyshard.Image(), "bin.gz"))[0], values)
    assert dataset_of(members, (pyshard.Bytes("bin.gz"),))[0] == (members["a.bin.gz"],)


def test_bad_gzipped_members(dataset_of, monkeypatch):
    seams.patch(monkeypatch, MAX_UNPACKED_MEMBER_BYTES=1 << 20)
    big = gzip.compress(b"a" * (2 << 20))
    dataset = dataset_of({"a.txt.gz": big, "b.txt.gz": big[:99], "c.txt.gz": b"plain"})
    for key, cause in {"a": "over the limit", "b": "not valid gzip", "c": "not valid gzip"}.items():
        with pytest.raises(ShardError, match=rf"sample '{key}': member 'txt\.gz': .*{cause}"):
            dataset[key]
