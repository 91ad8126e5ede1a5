"""The advice about files that list shards leads to the samples of those shards."""

import json
import re
from pathlib import Path

import pytest
from advising import STRICT, epoch, quoted, refused

from pyshard import Column, ShardDataset
from shards import numbered_shards

pytestmark = STRICT
BOTH = "0000.tar\n0001.tar\n"


@pytest.fixture(autouse=True)
def _two_shards(_in_tmp_path):
    numbered_shards(Path(), [2, 1])


def listed(name, content=None):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return epoch(ShardDataset(name, {"label": "cls"}))


EDITS = [
    ("txt", "# Nothing yet\n", "put one path on each line", BOTH),
    ("txt", "0000.tar " * 120_000, "put one shard on each line", BOTH),
    ("txt", f"# Café\n{BOTH}".encode("cp1252"), "save it as UTF-8", f"# Café\n{BOTH}"),
    (
        "json",
        '{"0000.tar": 2, "0001.tar": 1, "0000.tar": 2}',
        "remove one of the two",
        '{"0000.tar": 2, "0001.tar": 1}',
    ),
    ("csv", "url,n\n0000.tar,2\n,1\n", "add it", "url,n\n0000.tar,2\n0001.tar,1\n"),
    ("csv", f"url\n{BOTH}0000.tar\n", "List each shard once", f"url\n{BOTH}"),
    ("csv", "url,masks\n0000.tar,m0.tar\n", "keep only the one with the shards", f"url\n{BOTH}"),
    ("csv", "part\n0000\n0001\n", 'Put the paths under "shard"', "shard\n0000\n0001\n"),
    (
        "jsonl",
        '{"part": "0000"}\n{"part": "0001"}\n',
        'Put the paths under "shard"',
        '{"shard": "0000"}\n{"shard": "0001"}\n',
    ),
]


@pytest.mark.parametrize(
    ("extension", "wrong", "advice", "right"), EDITS, ids=[e[2] for e in EDITS]
)
def test_a_list_that_must_be_edited(extension, wrong, advice, right):
    refused(lambda: listed(f"list.{extension}", wrong), advice)
    assert listed(f"list.{extension}", right) == [0, 1, 2]


@pytest.mark.parametrize("example", [r"like (\[.*?\])", r"like (\{.*?\})"])
def test_the_examples_of_a_json_list(example):
    content = quoted(refused(lambda: listed("list.json", "[1, 2]")), example)
    numbered_shards(Path("large"), [1000])[0].rename("0.tar")
    assert listed("list.json", json.dumps(content)) == list(range(1000))


@pytest.mark.parametrize("shard", ["", "0000.tar"])
def test_a_table_of_samples(shard):
    table = f"key,score,source\n000001,7,{shard}\n000000,5,{shard}\n"
    refused(lambda: listed("t.csv", table), "pass the tars as the shards", "pyshard.Column")
    assert list(ShardDataset("0000.tar", (Column("t.csv", "score"),))) == [(5,), (7,)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.csv", "url,split\n0000.tar,train\n0001.tar,val\n"),
        (
            "list.json",
            '{"splits": {"a": {"filenames": ["0000.tar"]}, "b": {"filenames": ["0001.tar"]}}}',
        ),
    ],
)
def test_a_list_with_splits(name, content):
    message = refused(lambda: listed(name, content), "name one after a #")
    form = re.search("as in (.*)", message)[1]
    splits = quoted(message, r"the splits (\[.*\])")
    assert [listed(form.replace("NAME", split)) for split in splits] == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("name", "content"),
    [("list.csv", f"url\n{BOTH}"), ("list.json", json.dumps(BOTH.split()))],
)
def test_a_list_without_splits(name, content):
    Path(name).write_text(content)
    refused(lambda: listed(f"{name}#train"), "remove #train from the path")
    assert listed(name) == [0, 1, 2]
