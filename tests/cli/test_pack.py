"""The command pack."""

import json
import os
import sys

import pytest

from pyshard import Bytes, Key, ShardDataset
from seams import core, main
from shards import encode, picture, run


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def tree(tmp_path):
    """Three classes of ten."""
    names = [f"{kind}/{n}.JPEG" for kind in ("dog", "cat", "owl/barn") for n in range(10)]
    write(tmp_path / "tree", {name: encode(picture(16, 12, n)) for n, name in enumerate(names)})
    return tmp_path / "tree"


def test_classes_are_those_of_image_folder(tree, tmp_path, report, monkeypatch):
    folder = pytest.importorskip("torchvision.datasets").ImageFolder(tree)
    found = report("pack", tree, "--out", "out", "--shard-samples", 8)
    assert (found["layout"], found["shards"], found["samples"]) == ("classes", 4, 30)
    assert json.loads((tmp_path / "out" / "classes.json").read_text()) == folder.classes

    monkeypatch.delattr(core, "ScanJob")  # The index comes with it.
    dataset = ShardDataset(found["manifest"], (Bytes("jpg"), "cls"))
    assert list(dataset.shard_counts().values()) == [8, 8, 8, 6]
    assert sorted(dataset) == sorted(((tree / p).read_bytes(), n) for p, n in folder.samples)
    labels = dataset[:][1].tolist()
    assert labels != sorted(labels)


def test_captions_and_awkward_names_read_back_in_webdataset(tmp_path, report):
    webdataset = pytest.importorskip("webdataset")
    stems = ["plain", "v1.2", "v1%2E2", "__meta__", "naïve 猫", "deep/" + "x" * 150]
    files = {"twin.jpg": b"1", "twin.png": b"2", "twin.txt": "twins", "alone.jpg": b"3"}
    for stem in stems:
        files |= {f"{stem}.jpg": f"image {stem}", f"{stem}.txt": f"text {stem}"}
    write(tmp_path / "in", files | {"notes.md": "?"})
    found = report("pack", "in", "--out", "out", "--layout", "captions")
    assert {why: s["examples"] for why, s in found["skipped"].items()} == {
        "not_an_image": ["notes.md"],
        "no_caption": ["alone.jpg"],
    }

    theirs = webdataset.WebDataset("out/00000.tar", shardshuffle=False)
    theirs = list(theirs.to_tuple("__key__", "jpg;png", "txt"))
    assert theirs == list(ShardDataset("out", (Key(), Bytes("jpg;png"), Bytes("txt"))))
    expected = [(f"image {stem}".encode(), f"text {stem}".encode()) for stem in stems]
    assert sorted(s[1:] for s in theirs) == sorted([*expected, (b"1", b"twins"), (b"2", b"twins")])


def test_shards_keep_to_the_size_and_depend_only_on_files_and_seed(tree, tmp_path, report):
    def tars(out, *options):
        report("pack", tree, "--out", out, "--shard-mb", 0.02, *options)
        return [path.read_bytes() for path in sorted((tmp_path / out).glob("*.tar"))]

    first = tars("a")
    assert len(first) > 1
    assert all(17_000 < len(tar) <= 20_000 for tar in first[:-1])
    os.utime(tree / "cat" / "0.JPEG", (0, 0))
    assert tars("b") == first != tars("c", "--seed", 1)


def test_it_replaces_only_its_own_output_and_only_when_asked(tree, tmp_path, report, refusal):
    report("pack", tree, "--out", "out", "--shard-samples", 8)
    assert "--force" in refusal("pack", tree, "--out", "out")
    report("pack", tree, "--out", "out", "--force")
    assert len(ShardDataset("out").shard_counts()) == 1

    write(tmp_path / "out", {"mine.txt": "keep"})
    before = contents(tmp_path / "out")
    assert "mine.txt is not output" in refusal("pack", tree, "--out", "out", "--force")
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (OSError("full"), 1)])
def test_a_failed_run_changes_nothing(tree, tmp_path, report, monkeypatch, error, status):
    report("pack", tree, "--out", "out")
    before = contents(tmp_path)

    def fail(_):
        raise error

    monkeypatch.setattr(os, "fsync", fail)
    for out in ("out", "new"):
        assert main(["pack", "tree", "--out", out, "--force", "--seed", "1"]) == status
    assert contents(tmp_path) == before
    assert sorted(os.listdir(tmp_path)) == ["out", "tree"]


def test_mistakes(tree, tmp_path, refusal):
    assert "is not a folder" in refusal("pack", "nowhere", "--out", "out")
    assert "is inside the input folder" in refusal("pack", tree, "--out", tree / "out")
    assert "no captions" in refusal("pack", tree, "--out", "out", "--layout", "captions")
    assert os.listdir(tmp_path) == ["tree"]


def test_it_needs_no_torch_and_show_names_the_classes(tree, tmp_path, report):
    result = run("-X", "importtime", "-m", "pyshard", "pack", "tree", "--out", "out", cwd=tmp_path)
    assert result.stdout.startswith("30 images of 3 classes in 1 shard")
    assert "torch" not in result.stderr
    assert "pyarrow" not in result.stderr
    assert report("show", "out", "--key", "owl/barn/3")["tiles"][0]["caption"] == "2: owl"


@pytest.mark.skipif(sys.platform == "darwin", reason="its file names are always UTF-8")
def test_the_locale_changes_nothing(tmp_path, report):
    write(tmp_path / "in", {"猫/naïve.jpg": b"1", "猫/not \udce9.jpg": b"2"})
    report("pack", "in", "--out", "here")
    legacy = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    run("-m", "pyshard", "pack", "in", "--out", "là", cwd=tmp_path, env=legacy)
    assert contents(tmp_path / "là") == contents(tmp_path / "here")
    assert sorted(ShardDataset("là").keys()) == ["猫/naïve", "猫/not %E9"]


def test_it_replaces_a_pack_that_was_moved_and_indexed_again(tree, tmp_path, report, refusal):
    report("pack", tree, "--out", "first")
    os.rename("first", "out")
    report("index", "out", "--seek", "--out", "out/index")
    assert list((tmp_path / "out" / "index").glob("*.seek"))
    write(tmp_path / "out", {"index/mine.idx": "keep"})
    assert "mine.idx is not output" in refusal("pack", tree, "--out", "out", "--force")
    os.remove("out/index/mine.idx")
    report("pack", tree, "--out", "out", "--force")
    assert not list((tmp_path / "out" / "index").glob("*.seek"))


def test_a_read_only_folder_is_refused_before_any_work(tree, tmp_path, refusal, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)  # Even for root.
    assert "is read-only" in refusal("pack", tree, "--out", "out")
    assert sorted(os.listdir(tmp_path)) == ["out", "tree"]
