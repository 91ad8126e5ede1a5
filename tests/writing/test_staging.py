"""Finished shards are kept, whatever goes wrong when they are moved into place."""

import errno
import os
import re
import shutil
from pathlib import Path

import pytest

from pyshard import ShardDataset, ShardError
from seams import main
from shards import numbered_shards


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ShardDataset(numbered_shards(tmp_path / "in", [6]), ("cls",))


@pytest.fixture
def on_rename(monkeypatch):
    """Acts like gcsfuse, which has no modes and renames only files. It calls the list's hooks."""
    rename, hooks = os.rename, []

    def refuse(*_, **__):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    def rename_file(source, target):
        if os.path.isdir(source):
            refuse()
        for hook in hooks:
            hook(Path(target))
        rename(source, target)

    monkeypatch.setattr(os, "rename", rename_file)
    monkeypatch.setattr(shutil, "copymode", refuse)
    return hooks


@pytest.mark.usefixtures("on_rename")
def test_write_and_pack_where_folders_cannot_be_renamed(dataset):
    os.mkdir("out")
    assert list(ShardDataset(dataset.write("out"), ("cls",))) == list(dataset)
    assert sorted(os.listdir("out")) == ["00000.tar", "index"]

    os.mkdir("photos")
    for name in "ab":
        Path(f"photos/{name}.jpg").write_text(name)
        assert main(["pack", "photos", "--out", "packed", "--force", "--quiet"]) == 0
    assert len(ShardDataset("packed")) == len(ShardDataset("packed/index")) == 2
    assert sorted(os.listdir()) == ["in", "out", "packed", "photos"]


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), KeyboardInterrupt()], ids=repr)
def test_a_move_that_stops_half_way_can_be_finished(dataset, on_rename, caplog, error):
    def fail(target):
        if target.name == "00001.tar":
            raise error

    on_rename.append(fail)
    with pytest.raises(type(error)) as caught:
        dataset.write("out", shard_mb=0.006)
    with pytest.raises(ShardError, match="unfinished"):
        ShardDataset("out")

    advice = re.search(r"still in (\S+); move .* delete (\S+)", f"{caught.value} {caplog.text}")
    shutil.copytree(advice[1], "out", copy_function=shutil.copyfile, dirs_exist_ok=True)
    os.remove(f"out/{advice[2]}")
    assert list(ShardDataset("out/index", ("cls",))) == list(dataset)


@pytest.mark.usefixtures("dataset")
def test_the_earlier_output_stays_intact_if_nothing_can_be_renamed(on_rename, capsys):
    def fail(target):
        if target.parent.name == "old":
            raise OSError(errno.EIO, "I/O error")

    os.mkdir("photos")
    on_rename.append(fail)
    for name, status in (("a", 0), ("b", 1)):
        Path(f"photos/{name}.jpg").write_text(name)
        assert main(["pack", "photos", "--out", "packed", "--force", "--quiet"]) == status
    message = capsys.readouterr().err
    assert "earlier output" not in message
    assert len(ShardDataset("packed")) == 1
    assert len(ShardDataset(re.search(r"kept in (\S+);", message)[1])) == 2


def test_a_folder_that_is_filled_meanwhile_loses_nothing(dataset, monkeypatch):
    def fill(_):
        os.makedirs("out", exist_ok=True)
        Path("out/mine.txt").touch()

    monkeypatch.setattr(os, "fsync", fill)
    with pytest.raises(OSError, match="is not empty") as caught:
        dataset.write("out")
    os.rename(re.search(r"kept in (\S+);", str(caught.value))[1], "other")
    assert list(ShardDataset("other/index", ("cls",))) == list(dataset)
    assert os.listdir("out") == ["mine.txt"]
