"""The advice of `pyshard show`, `check` and `index` leads to the right output."""

import json
from pathlib import Path

import pytest
from advising import STRICT, quoted, refused

from pyshard import ShardDataset, Text
from seams import main
from shards import encode, picture, write_tar

pytestmark = STRICT


@pytest.fixture
def run(capsys):
    """Return a function that runs a command on a shard, and gives its report or raises."""
    members = {"a.photo": encode(picture(8, 8)), "a.txt": "a cat", "b.photo": encode(picture(8, 8))}
    write_tar(Path("0.tar"), members)

    def command(name, *options):
        capsys.readouterr()
        if main([name, "0.tar", *options, "--json", "--quiet"]):
            raise ValueError(capsys.readouterr().err)
        return json.loads(capsys.readouterr().out)

    return command


def test_the_options_of_show(run):
    message = refused(lambda: run("show"), "Set --image to one of")
    show = "show", "--image", quoted(message, r"one of (\[.*\])")[0]
    key = quoted(refused(lambda: run(*show, "--key", "a.photo")), r"like these: (\[.*\])")[0]
    assert [sample["key"] for sample in run(*show, "--key", key)["tiles"]] == [key]
    refused(lambda: run(*show), "Pass --force, or set --out to a new file")
    Path("folder.png").mkdir()
    refused(lambda: run(*show, "--out", "folder.png"), "the name of a file")
    for options in (["--force"], ["--out", "new.png"]):
        assert sorted(sample["key"] for sample in run(*show, *options)["tiles"]) == ["a", "b"]


def test_a_file_of_counts(run):
    refused(lambda: run("index", "--counts", "0.tar"), "Choose another path")
    run("index", "--counts", "counts.json")
    assert list(json.loads(Path("counts.json").read_text()).values()) == [2]


def test_a_field_that_check_finds_missing(capsys):
    write_tar(Path("0.tar"), {"a.cls": "0", "a.txt": "a cat", "b.cls": "1"})
    assert main(["check", "0.tar"]) == 0
    assert 'needs on_missing="drop", or a default=' in capsys.readouterr().out
    assert list(ShardDataset("0.tar", ("txt",), on_missing="drop")) == [("a cat",)]
    assert list(ShardDataset("0.tar", (Text(default=""),))) == [("a cat",), ("",)]
