"""The commands index and check, and published indexes."""

import gzip
import json
import os
import pickle
import shutil

import pytest

import seams
from pyshard import ShardDataset, ShardError
from seams import main
from shards import encode, numbered_shards, picture, run, tar_bytes, write_tar


@pytest.fixture
def data(tmp_path, monkeypatch):
    numbered_shards(tmp_path / "data", [3, 0, 2] + [1] * 17)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "data"


def labels(shards):
    return ShardDataset(shards, ("cls",))[:][0].tolist()


def test_index_shows_progress_and_needs_no_torch(data, tmp_path):
    result = run("-X", "importtime", "-m", "pyshard", "index", "data", cwd=tmp_path)
    assert result.stdout == "22 samples in 20 shards\n"
    assert "Indexing: 100%" in result.stderr
    assert "torch" not in result.stderr


def test_counts(data, capsys):
    assert main(["index", "data/{0000..0002}.tar", "--counts", "counts.json", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == 5
    counts = json.loads((data.parent / "counts.json").read_text())
    assert counts == {str(data / f"000{n}.tar"): count for n, count in enumerate([3, 0, 2])}
    assert labels("counts.json") == [0, 1, 2, 3, 4]


def test_counts_never_replaces_a_shard(data, capsys):
    assert main(["index", "--counts", "data/0000.tar", "data/0002.tar"]) == 1
    assert "would replace" in capsys.readouterr().err
    assert labels("data/0000.tar") == [0, 1, 2]


def test_a_mistake_gets_one_line(data, capsys):
    assert main(["index", "nowhere/*.tar"]) == 1
    assert capsys.readouterr().err == "error: nowhere/*.tar: no file matches this pattern\n"


def test_a_bad_shard_stops_indexing_unless_salvaged(data, capsys):
    os.truncate(data / "0000.tar", 5000)
    assert main(["index", "data", "--quiet"]) == 1
    assert "--salvage" in capsys.readouterr().err
    assert main(["index", "data", "--quiet", "--salvage"]) == 0
    assert capsys.readouterr().out == "21 samples in 20 shards\n"


@pytest.fixture
def published(data, tmp_path):
    """A published index, after it was copied elsewhere with its data."""
    assert main(["index", "data", "--out", "data/index", "--quiet"]) == 0
    shutil.copytree(data, tmp_path / "copy", copy_function=shutil.copy)
    shutil.rmtree(data)
    return tmp_path / "copy" / "index"


def test_a_published_index_needs_no_scan(published, monkeypatch):
    monkeypatch.delattr(seams.core, "ScanJob")
    assert labels(published) == labels(published / "pyshard-index.json") == list(range(22))
    assert pickle.loads(pickle.dumps(ShardDataset(published)))[21]["cls"] == 21


def test_publishing_again_leaves_no_stale_segments(published):
    assert main(["index", "copy/0000.tar", "--out", str(published), "--quiet"]) == 0
    assert len(list(published.glob("*.idx"))) == 1
    assert labels(published) == [0, 1, 2]


def test_a_published_index_notices_changed_and_missing_shards(published):
    shard = published.parent / "0003.tar"
    write_tar(shard, {"other.cls": "9"})  # The size stays the same.
    with pytest.raises(ShardError, match=r"0003\.tar.*has changed"):
        labels(published)
    os.truncate(shard, 512)
    with pytest.raises(ShardError, match=r"0003\.tar.*has changed"):
        ShardDataset(published)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=r"0003\.tar"):
        ShardDataset(published)


def test_a_damaged_published_index_is_scanned_again(published):
    first, second = published.glob("*.idx")
    first.write_bytes(first.read_bytes()[:-1] + b"?")
    second.write_bytes(b"lost")
    with pytest.warns(UserWarning, match="scanned again"):
        assert labels(published) == list(range(22))
    assert first.exists()
    assert second.exists()


def test_an_index_from_a_later_release_is_refused(published):
    manifest = published / "pyshard-index.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 99}))
    with pytest.raises(ShardError, match=r"version 99.*Upgrade"):
        ShardDataset(published)


def test_a_version_1_index_still_opens(tmp_path, monkeypatch):
    """Published indexes must open for good. If this fails, write a migration; keep the bytes."""
    monkeypatch.delattr(seams.core, "ScanJob")
    write_tar(tmp_path / "a.tar", {"a.cls": "4", "a.txt": "four", "b.cls": "5"})
    (tmp_path / "a.idx").write_bytes(bytes.fromhex(VERSION_1_SEGMENT))
    (tmp_path / "pyshard-index.json").write_text(
        '{"format": "pyshard-index", "version": 1,'
        ' "segments": [{"file": "a.idx", "shards": ["a.tar"]}]}'
    )
    assert list(ShardDataset(tmp_path / "pyshard-index.json")) == [
        {"__key__": "a", "cls": 4, "txt": "four"},
        {"__key__": "b", "cls": 5},
    ]


VERSION_1_SEGMENT = (
    "505953484152441a01000000f9d08bac1257e3b92e2005612e746172805000007719c929fc8ea87f8414d89f"
    "ce51648a000002010203636c7303747874010103636c73000000000f00000001610002017bfa6a570204dc39"
    "6d9c0162010a013d94e078"
)


def test_check_passes_good_shards(data, capsys):
    assert main(["check", "data"]) == 0
    out, err = capsys.readouterr()
    assert out == "22 samples in 20 shards: 0 bad shards, 0 bad samples\n"
    assert "Checking: 100%" in err


def test_check_lists_everything_that_is_bad(tmp_path, capsys):
    jpeg = encode(picture(64, 64))
    members = {f"{n:02}.jpg": jpeg for n in range(40)}
    members |= {"07.jpg": jpeg[:900], "19.json": "{", "39.cls": "cat"}
    write_tar(tmp_path / "0.tar", members)
    (tmp_path / "1.tar").write_bytes(tar_bytes(members)[:20000])
    (tmp_path / "2.tar").write_bytes(gzip.compress(tar_bytes({"z.txt": b"\xff"})))
    shards = str(tmp_path / "{0..3}.tar")

    assert main(["check", shards, "--json", "--quiet"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["shards"] == 4
    assert sorted(bad["shard"][-5:] for bad in report["bad_shards"]) == ["1.tar", "3.tar"]
    found = [(bad["shard"][-5], bad["key"]) for bad in report["bad_samples"]]
    assert found == [("0", "07"), ("0", "19"), ("0", "39"), ("1", "07"), ("2", "z")]

    assert main(["check", shards, "--quiet"]) == 1
    assert "0.tar: sample '39': member 'cls': a label must be" in capsys.readouterr().out


def test_an_interrupted_run_goes_on_where_it_stopped(data, monkeypatch):
    scanned, scan = [], seams.core.ScanJob
    monkeypatch.setattr(
        seams.core, "ScanJob", lambda paths: scanned.append(len(paths)) or scan(paths)
    )
    with monkeypatch.context() as patch:
        add, stored = seams.add_index_segment, []

        def add_and_stop(catalog, content):
            if not stored:  # The two groups are scanned at the same time, so either may be first.
                add(catalog, content)
                stored.append(len(seams.core.Segment.of(content).shards()))
            raise KeyboardInterrupt

        seams.patch(patch, add_index_segment=add_and_stop)
        assert main(["index", "data"]) == 130
    scanned.clear()
    assert main(["index", "data"]) == 0
    assert (stored, scanned) in [([16], [4]), ([4], [16])]


@pytest.mark.parametrize(
    ("first", "other"),
    [
        ({"TORCHELASTIC_RUN_ID": "a", "RANK": "0"}, {"RANK": "1"}),
        ({"SLURM_ARRAY_TASK_MIN": "3", "SLURM_ARRAY_TASK_ID": "3"}, {"SLURM_ARRAY_TASK_ID": "4"}),
    ],
)
def test_the_first_task_of_a_job_writes_the_results(data, monkeypatch, first, other):
    for environment in ({**first, **other}, first):
        assert not (data / "index").exists()
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        assert main(["index", "data", "--out", "data/index"]) == 0
        monkeypatch.setattr(seams.core, "ScanJob", None)  # The other task's work counts.
    assert labels("data/index") == list(range(22))
