"""Split tars and parallel tars. Each test follows the advice in the error."""

import gzip
import pickle
import re
import subprocess

import pytest

import pyshard
from pyshard import ShardDataset, ShardError
from shards import tar_bytes, write_tar
from storage.remote.server import Server

pytestmark = pytest.mark.filterwarnings("ignore:.*remote shards have no index")
WHOLE = tar_bytes({f"{n}.cls": str(n) for n in range(30)})
FIELDS = {"text": "txt", "label": "cls"}


def advice(shards, fields=("cls",), **options):
    with pytest.raises(ShardError) as caught:
        ShardDataset(shards, fields, **options)
    assert "salvage" not in caught.value.cause
    return re.search("`(.*)`", caught.value.cause)[1]


def split(folder, name, counters, content=WHOLE):
    folder.mkdir()
    size = -(-len(content) // len(counters))
    parts = [folder / name.format(counter) for counter in counters]
    for number, part in enumerate(parts):
        part.write_bytes(content[number * size :][:size])
    return parts


def labels(shards):
    return ShardDataset(shards, ("cls",))[:][0].tolist()


@pytest.mark.parametrize(
    ("name", "counters"),
    [
        ("a.tar.part{:02}", range(3)),
        ("a.part{:02}", range(2)),
        ("a.tar.{}", ["aa", "ab", "ac"]),
        ("a.tar.{:03}", range(1, 13)),
        ("a.tar.gz.{:02}", range(3)),
        ("a.tgz.part_{}", ["aa", "ab"]),
        ("a.tar.part{}", range(1, 13)),
    ],
    ids=str,
)
def test_the_parts_of_a_tar_are_joined(tmp_path, name, counters):
    folder = tmp_path / "it's $(my) data"
    parts = split(folder, name, counters, gzip.compress(WHOLE) if "gz" in name else WHOLE)
    (command,) = {advice(shards) for shards in (folder, f"{folder}/*", parts, parts[0], parts[1])}
    subprocess.run(command, shell=True, check=True, timeout=30)
    assert labels(folder) == list(range(30))
    with pytest.raises(ShardError, match="is the joined tar, open that"):
        labels(parts)


def test_remote_parts_are_joined_after_their_download(tmp_path):
    parts = split(tmp_path / "data", "a.tar.part{:02}", range(3))
    with Server(tmp_path / "data") as server:
        command = advice([f"{server.url}/{part.name}" for part in parts])
    subprocess.run(command, shell=True, check=True, timeout=30, cwd=tmp_path / "data")
    assert labels(tmp_path / "data") == list(range(30))


def test_a_missing_part_is_reported_beside_whole_tars(tmp_path):
    split(tmp_path / "data", "a.tar.{}", ["aa", "ab", "ac"])[1].unlink()
    (tmp_path / "data/b.tar").write_bytes(WHOLE)
    with pytest.raises(ShardError, match="other parts are missing"):
        labels(tmp_path / "data")


def test_whole_tars_may_be_numbered_like_parts(tmp_path):
    assert labels([write_tar(tmp_path / f"a.tar.0{n}", {f"{n}.cls": str(n)}) for n in (0, 1)]) == [
        0,
        1,
    ]


@pytest.mark.parametrize("on_missing", ["raise", "drop"])
@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("images.tar:{n}", "labels.tar:{n}"),
        ("images/0{half}.tar:{n}", "labels/0{half}.tar:{n}"),
        ("all.tar:images/{n}", "all.tar:labels/{n}"),
        ("all.tar:./set/images/{half}/{n}", "all.tar:./set/labels/{half}/{n}"),
        ("images.tar:images/{n}", "labels.tar:{n}"),
        ("all.tar:{n}", "all.tar:labels/{n}"),
    ],
)
def test_parallel_tars_and_folders_are_joined(tmp_path, text, label, on_missing):
    tars = {}
    for place, extension, numbers in ((text, "txt", range(6)), (label, "cls", range(5, -1, -1))):
        for n in numbers:
            tar, key = place.format(n=n, half=n // 3).split(":")
            tars.setdefault(tar, {})[f"{key}.{extension}"] = str(n)
    shards = [write_tar(tmp_path / name, members) for name, members in tars.items()]
    code = advice(shards, FIELDS, on_missing=on_missing)
    assert "pyshard.Joined" in code
    exec(code, names := {"pyshard": pyshard})
    batch = pickle.loads(pickle.dumps(names["dataset"]))[:]
    assert (batch["text"], batch["label"].tolist()) == (list("012345"), list(range(6)))
