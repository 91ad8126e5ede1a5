"""The lists of wids and Energon, and patterns that other tools read differently."""

import gzip
import json
import os

import pytest

from pyshard import ShardDataset, ShardError
from shards import numbered_shards, write_tar
from storage.remote.server import Server

SPLITS = "split_parts:\n  train:\n  - '000{0..1}.tar'\n  val:\n  - 0002.tar\n  test: []\n"


@pytest.fixture
def data(tmp_path):
    numbered_shards(tmp_path / "data", [2, 3, 1])
    return tmp_path / "data"


@pytest.fixture
def meta(data):
    (meta := data / ".nv-meta").mkdir()
    counts = {"0000.tar": 2, "0001.tar": 3, "0002.tar": 1}
    (meta / ".info.json").write_text(json.dumps({"shard_counts": counts}))
    return meta


def labels(shards):
    return ShardDataset(shards, ("cls",))[:][0].tolist()


def test_wids_datasets_and_bases(data, tmp_path):
    def listed(folder, **content):
        (folder / "wids.json").write_text(json.dumps({"wids_version": 1, **content}))
        return labels(folder / "wids.json")

    first, last = [{"url": "0000.tar", "nsamples": 2}], [{"url": "0002.tar", "nsamples": 1}]
    assert listed(data, shardlist=first, datasets=[{"shardlist": last}]) == [0, 1, 5]
    assert listed(tmp_path, datasets=[{"base": "data", "shardlist": last}]) == [5]
    assert listed(tmp_path, base=str(data), shardlist=first) == [0, 1]
    assert listed(data, base=str(tmp_path / "moved"), shardlist=first) == [0, 1]
    with pytest.raises(ShardError, match=r"source_url.*in a list"):
        listed(data, shardlist=first, datasets=[{"source_url": "other.json"}])


def test_energon_splits_are_never_merged(data, meta):
    (meta / "split.yaml").write_text(SPLITS)
    assert labels(f"{meta}/.info.json#train") == [0, 1, 2, 3, 4]
    assert labels(f"{meta}/split.yaml#val") == [5]
    for shards in (data, meta / ".info.json", meta / "split.yaml", f"{meta}/.info.json#test"):
        with pytest.raises(ShardError, match=r"\['train', 'val'\].*split.yaml#NAME"):
            labels(shards)
    assert labels(f"{data}/*.tar") == list(range(6))


def test_energon_excludes(data, meta):
    def exclude(*names):
        parts = {"train": ["0000.tar", "0001.tar"], "val": []}
        (meta / "split.json").write_text(json.dumps({"split_parts": parts, "exclude": names}))

    exclude("0000.tar", "0002.tar/5")
    assert labels(data) == [2, 3, 4]
    exclude("0001.tar/3")
    with pytest.raises(ShardError, match=r"single samples.*0001.tar/3.*filter"):
        labels(data)


def test_energon_over_http(data, meta):
    (meta / "split.yaml").write_text(SPLITS)
    with Server(data) as server:
        assert labels(f"{server.url}/.nv-meta/.info.json#val") == [5]


def test_variables_and_brackets_are_named(data, tmp_path, monkeypatch):
    monkeypatch.setenv("DD", str(data))
    with pytest.raises(ShardError, match=r"\$\{DD\}.*expandvars"):
        labels("${DD}/0000.tar")
    assert labels(os.path.expandvars("${DD}/0000.tar")) == [0, 1]
    data.rename(tmp_path / "b[1]")
    with pytest.raises(ShardError, match=r"write \[\[\]"):
        labels(f"{tmp_path}/b[1]/*.tar")
    assert labels(f"{tmp_path}/b[[]1]/*.tar") == list(range(6))


def test_a_table_and_a_split_file_beside_the_shards_are_ignored(tmp_path):
    write_tar(tmp_path / "00000.tar", {"a.txt": "a"})
    (tmp_path / "stats.csv").write_text("shard,count\n0,1\n")
    assert ShardDataset(sorted(tmp_path.iterdir()), ("txt",))[:] == (["a"],)
    packed = gzip.compress(bytes(range(256)))
    (tmp_path / "meta.csv.gz.part1").write_bytes(packed[:100])
    (tmp_path / "meta.csv.gz.part2").write_bytes(packed[100:])
    assert ShardDataset(tmp_path, ("txt",))[:] == (["a"],)


def test_a_list_whose_splits_are_in_a_column_named_subset(tmp_path):
    for name in "ab":
        write_tar(tmp_path / f"{name}.tar", {"0.txt": name})
    (tmp_path / "list.csv").write_text("path,subset\na.tar,train\nb.tar,val\n")
    assert ShardDataset(f"{tmp_path}/list.csv#val", ("txt",))[:] == (["b"],)
