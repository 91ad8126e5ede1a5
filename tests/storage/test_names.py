"""Every way of naming shards."""

import json
import os
from pathlib import Path

import pytest

from pyshard import Joined, ShardDataset, ShardError, compat
from seams import main
from shards import numbered_shards, write_tar


@pytest.fixture
def folder(tmp_path, monkeypatch):
    numbered_shards(tmp_path / "data", [1, 1, 1])
    for other in ("0000.parquet", "0000_stats.json", "._0000.tar"):
        (tmp_path / "data" / other).write_text("no tar")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / "data"


def labels(shards):
    return ShardDataset(shards, ("cls",))[:][0].tolist()


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        ("data/0001.tar", [1]),
        ("data", [0, 1, 2]),
        ("~/data/", [0, 1, 2]),
        ("data/*", [0, 1, 2]),
        ("**/000[12].tar", [1, 2]),
        ("data/{0000..0002}.tar", [0, 1, 2]),
        ("data/000{2,0}.tar", [2, 0]),
        ("data/0002.tar::data/{0000..0001}.tar", [2, 0, 1]),
        (["data/0001.tar", "data/../data/000[0].tar"], [1, 0]),
    ],
)
def test_patterns(folder, shards, expected):
    assert labels(shards) == expected


def test_paths_urls_and_generators(folder):
    assert labels(folder) == [0, 1, 2]
    assert labels((folder / "0002.tar").as_uri()) == [2]
    assert labels(folder / f"000{n}.tar" for n in (1, 0)) == [1, 0]


def test_a_file_whose_name_looks_like_a_pattern(tmp_path):
    assert labels(write_tar(tmp_path / "a{1,2}[x]::\udcff.tar", {"a.cls": "7"})) == [7]


def test_the_dataset_outlives_a_change_of_folder(folder):
    dataset = ShardDataset("data", ("cls",))
    os.chdir(folder)
    assert dataset[2] == (2,)


@pytest.mark.parametrize(
    "shards", ["data/0009.tar", "data/*.tgz", "data/{0002..0003}.tar", "x.json"]
)
def test_no_match_names_the_pattern(folder, shards):
    with pytest.raises(FileNotFoundError, match=r"0009\.tar|\*\.tgz|0003\.tar|x\.json") as caught:
        ShardDataset(shards)
    assert isinstance(caught.value, ShardError)


@pytest.mark.parametrize(
    ("shards", "cause"),
    [
        (".", r"contains no tar.*\*\*"),
        ([], "empty"),
        ("", "empty"),
        ("data/{0..99999999999}.tar", "limit of 5,000,000 shards"),
        ("data/{0..999}{0..999}{0..999}.tar", "limit of 5,000,000 shards"),
        ("data/{0..1.tar", "unbalanced"),
        ("ftp://127.0.0.1/a.tar", "ftp:// is not supported"),
        ("data/0000_stats.json", "JSON"),
    ],
)
def test_wrong_names(folder, shards, cause):
    with pytest.raises(ShardError, match=cause):
        ShardDataset(shards)


def test_a_named_pipe_does_not_block(tmp_path):
    os.mkfifo(tmp_path / "a.tar")
    with pytest.raises(ShardError, match="regular file"):
        ShardDataset(tmp_path / "a.tar")


def test_a_shard_listed_twice_warns(folder):
    with pytest.warns(UserWarning, match="listed 2 times"):
        assert labels(["data/0001.tar", "data/0001.tar"]) == [1, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_counts_file_lists_the_shards(folder, encoding):
    counts = {str(folder / "0002.tar"): 1, "0000.tar": "1", "../data/0001.tar": 1.0}
    (folder / "counts.json").write_text(json.dumps(counts), encoding)
    assert labels("data/counts.json") == [2, 0, 1]


def test_a_wrong_count_warns(folder):
    (folder / "counts.json").write_text('{"0000.tar": 5}')
    with pytest.warns(UserWarning, match="says 5 samples, but the shard has 1"):
        assert labels("data/counts.json") == [0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[]", "expected shard paths"),
        ("{}", "expected shard paths"),
        ('{"0000.tar": []}', "not a whole number"),
        ('{"a.tar": 1, "a.tar": 1}', "the same key twice"),
    ],
)
def test_a_json_file_that_is_no_counts_file(folder, text, cause):
    (folder / "counts.json").write_text(text)
    with pytest.raises(ShardError, match=rf"counts\.json: .*{cause}"):
        ShardDataset("data/counts.json")


@pytest.mark.parametrize("text", ["0000.tar\n0001.tar", "{0000..0001}.tar", "0001.tar", "*1.tar"])
def test_a_shard_missing_beside_its_list_is_not_taken_from_the_working_folder(folder, text):
    write_tar(folder / "val/0000.tar", {"a.cls": "7"})
    (folder / "val/list.txt").write_text(text)
    os.chdir(folder)
    with pytest.raises(FileNotFoundError, match=r"val/(000|\*)1\.tar"):
        labels("val/list.txt")


def test_a_list_may_be_relative_to_the_working_folder_as_a_whole(folder):
    (folder / "list.txt").write_text("data/0002.tar\ndata/*0.tar")
    assert labels("data/list.txt") == [2, 0]


def test_energons_list_is_relative_to_its_dataset(folder, tmp_path):
    write_tar(tmp_path / "0001.tar", {"a.cls": "7"})
    (folder / ".nv-meta").mkdir()
    (folder / ".nv-meta/.info.json").write_text('{"shard_counts": {"0001.tar": 1}}')
    assert labels("data/.nv-meta/.info.json") == [1]


@pytest.mark.parametrize(
    "name",
    ["pipe:touch made #.tar", "a::pipe:touch made #.tar", "file:0.tar", "{pipe:touch made #,}.tar"],
)
def test_an_existing_file_is_only_a_file(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_tar(Path(name), {"a.cls": "7"})
    Path("list.txt").write_text(name)
    assert main(["index", name, "--out", ".", "--counts", "counts.json", "--quiet"]) == 0
    listings = ["list.txt", "counts.json", "pyshard-index.json"]
    for shards in [name, Path(name), f"{name}\n", "*.tar", ".", *listings]:
        assert labels(shards) == [7]
    assert ShardDataset(name, (Joined(name, "cls"),))[0] == (7,)
    assert len(list(compat.WebDataset(name))) == 1
    assert not Path("made").exists()


@pytest.mark.parametrize(
    "name", ["pipe:touch made", "0000.tar::pipe:touch made", "0000.tar\npipe:touch made"]
)
def test_a_path_is_never_a_command(folder, name):
    os.chdir(folder)
    with pytest.raises(FileNotFoundError, match="pipe:touch made: there is no such file"):
        labels(Path(name))
    assert not Path("made").exists()


def test_a_path_may_be_a_pattern_in_a_folder_of_any_name(tmp_path):
    numbered_shards(odd := tmp_path / "a::pipe:true #", [1, 1])
    assert labels(odd / "*.tar") == labels(odd / "{0000..0001}.tar") == [0, 1]


@pytest.mark.filterwarnings("ignore:.*remote shards have no index")
def test_a_command_runs_only_if_the_string_starts_with_it(folder):
    for text in ("data/0000.tar::pipe:touch made", "a\npipe:touch made", "{pipe:touch made,a}"):
        with pytest.raises(ShardError, match="each command is a separate string"):
            labels(text)
    assert not Path("made").exists()
    assert labels(["data/0000.tar", "pipe:cat data/0002.tar::pipe:cat data/0001.tar"]) == [0, 2, 1]
