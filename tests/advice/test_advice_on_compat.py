"""The advice of pyshard.compat leads to the right samples and lengths."""

import pickle
from pathlib import Path

import pytest
from advising import STRICT, quoted, refused, warned

from shards import numbered_shards, write_tar

pytest.importorskip("webdataset")
wds = pytest.importorskip("pyshard.compat")
pytestmark = STRICT


def pipeline(shards="0000.tar", **options):
    return wds.WebDataset(shards, shardshuffle=False, **options)


def labels(samples):
    return [int(sample["cls"]) for sample in samples]


def test_a_pickled_member():
    write_tar(Path("0000.tar"), {"0.pyd": pickle.dumps([1, 2])})
    message = warned(lambda: list(pipeline().decode()), "If you trust the shards")
    decoded = quoted(message, "write (.*)", decode=pipeline().decode, wds=wds, pickle=pickle)
    assert [sample["pyd"] for sample in decoded] == [[1, 2]]


def test_a_length_that_is_unknown():
    numbered_shards(Path(), [3])
    refused(lambda: pipeline().repeat().with_length(), "End it with with_epoch(n)")
    ended = pipeline().repeat().with_epoch(4).with_length()
    assert (len(ended), labels(ended)) == (4, [0, 1, 2, 0])

    refused(lambda: pipeline().select(bool).with_length(), "call with_length(n)")
    selected = pipeline().select(bool).with_length(3)
    assert (len(selected), labels(selected)) == (3, [0, 1, 2])


def test_a_variable_in_a_shard_name(monkeypatch):
    numbered_shards(Path("data"), [3])
    refused(lambda: list(pipeline("${FOLDER}/0000.tar")), "set $WDS_FOLDER")
    monkeypatch.setenv("WDS_FOLDER", "data")
    assert labels(pipeline("${FOLDER}/0000.tar")) == [0, 1, 2]
