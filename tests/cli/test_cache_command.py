"""`pyshard cache`: sizes by kind, and pruning beside running jobs and users' files."""

import gc
import gzip
import os
import re
import time
from pathlib import Path

import pytest

import pyshard
import seams
from seams import main
from shards import numbered_shards, run
from storage.remote.server import Server

HASH = "0123456789abcdef01234567"
pytestmark = pytest.mark.filterwarnings("ignore:.*remote shards have no index")


@pytest.fixture
def cache():
    return Path(os.environ["PYSHARD_CACHE_DIR"])


def stored(cache):
    files = (path.relative_to(cache) for path in cache.rglob("*") if path.is_file())
    return {str(path) for path in files if path.parts[0] != "usage-v1"} - {"remote-v1/ledger"}


def write(cache, *names):
    for name in names:
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("12345")


def make_old(cache, days):
    gc.collect()
    for path in cache.rglob("*"):
        os.utime(path, (time.time() - days * 24 * 3600,) * 2, follow_symlinks=False)


def is_even(label):
    return label % 2 == 0


def test_every_kind_is_counted_and_can_be_deleted(cache, tmp_path, report):
    pa = pytest.importorskip("pyarrow")
    first, second = numbered_shards(tmp_path / "data", [4, 4], image_size=(256, 256))
    second.with_suffix(".tgz").write_bytes(gzip.compress(second.read_bytes()))
    report("index", first, "--out", tmp_path / "data/index", "--seek")
    table = pa.table({"key": [f"{n:06}" for n in range(8)], "score": range(8)})
    fields = {"label": "cls", "score": pyshard.Column(table, "score")}
    dataset = pyshard.ShardDataset([first, second.with_suffix(".tgz")], fields)
    dataset.filter(is_even, "cls", cache_key="even").values("cls")
    pyshard.buckets(dataset, [0, 1] * 4)
    pyshard.packed(dataset, [1] * 8, 4)
    with Server(tmp_path / "data") as server:
        for name in ("index/pyshard-index.json", "0001.tgz"):
            options = {"storage_options": {"disk_cache_gb": 1}}
            pyshard.ShardDataset(f"{server.url}/{name}", ("cls",), **options)[0]
    del dataset, fields
    gc.collect()

    before, shown = stored(cache), report("cache")
    kinds = "buckets columns filters index matches packs published remote seek unpacked values"
    assert sorted(shown["kinds"]) == kinds.split()
    size = sum((cache / name).stat().st_size for name in before)
    assert shown["total"] == {"bytes": size, "files": len(before)}
    assert report("cache", "--prune")["deleted"]["files"] == 0
    report("cache", "--all")
    assert stored(cache) == before
    older = [re.sub(r"(?<=-v)[2-9]", lambda v: str(int(v[0]) - 1), name) for name in before]
    write(cache, *(older := set(older) - before))
    assert report("cache", "--prune")["deleted"]["files"] == len(older)
    assert stored(cache) == before
    assert report("cache", "--prune", "--all")["deleted"] == shown["total"]
    assert stored(cache) == set()
    assert int((cache / "remote-v1/ledger").read_text()) == 0


def test_only_what_is_out_of_date_is_pruned(cache, tmp_path, report):
    used, unused = numbered_shards(tmp_path, [4, 5])
    pyshard.ShardDataset(used).values("cls")
    needed = stored(cache)
    pyshard.ShardDataset(unused).values("cls")
    write(cache, f"index-v1/claims/{HASH}", f"seek-v1/.{'a' * 32}.{'b' * 8}.part")
    make_old(cache, days=10)
    pyshard.ShardDataset(used).values("cls")
    gc.collect()
    write(cache, f"filters-v1/{HASH}/0-4.bits", recent := f"seek-v1/claims/{HASH}")
    with seams.partial_file_beside(cache / "seek-v1/new") as part, open(part, "wb", 0) as file:
        seams.lock_partial_file(file)
        file.write(b"being built")
        found = report("cache", "--prune")["out_of_date"]
        assert [found[reason]["files"] for reason in found] == [1, 2, 0]
        assert part.exists()
    report("cache", "--prune", "--unused-days", 9)
    assert stored(cache) == {*needed, recent}


def test_files_of_the_user_are_never_deleted(cache, tmp_path, report):
    write(tmp_path / "other", f"{HASH}.npy", f"{HASH}.tar")
    own = "notes.txt", "unpacked/0.tar", f"unpacked/{HASH}/0.tar", f"index/{HASH}.idx", ".a.part"
    own += "index-v1/0.idx", "index-v1/claims/2024.pdf", f"filters-v1/{HASH}/notes.txt"
    write(cache, *own, f"filters-v1/{HASH}/0-4.bits", "remote-v1/whole/0.tar")
    (cache / "matches-v4").symlink_to(tmp_path / "other")
    (cache / f"unpacked/{HASH[::-1]}").symlink_to(tmp_path / "other")
    make_old(cache, days=99)
    assert report("cache", "--prune", "--all")["deleted"] == {"bytes": 5, "files": 1}
    assert stored(cache) == {*own, "remote-v1/whole/0.tar"}
    assert len(list((tmp_path / "other").iterdir())) == 2


def test_a_running_job_keeps_its_results(cache, tmp_path):
    (shard,) = numbered_shards(tmp_path, [8])
    shard.with_suffix(".tgz").write_bytes(gzip.compress(shard.read_bytes()))
    dataset = pyshard.ShardDataset(shard.with_suffix(".tgz"), ("cls",))
    packs = pyshard.packed(dataset, [1] * 8, 4)
    write(cache, other := f"matches-v4/{HASH}.npy")
    before = stored(cache)
    result = run("-X", "importtime", "-m", "pyshard", "cache", "--prune", "--all", cwd=tmp_path)
    assert "torch" not in result.stderr
    assert "in use by running jobs" in result.stdout
    assert {name for name in before - stored(cache) if "hints" not in name} == {other}
    assert dataset[:][0].tolist() == list(range(8))
    del dataset, packs
    gc.collect()
    assert main(["cache", "--prune", "--all"]) == 0
    assert stored(cache) == set()


AT_EXIT = """
import atexit, sys

@atexit.register  # It runs after the finalisers of everything that is imported later.
def write_reports():
    reports = [open(f"{sys.argv[1]}/{n}.report", "w") for n in range(8)]
    cache.get("values-v2/" + "1" * 24)

from pyshard._storage.cache import Cache
cache = Cache(None)
cache.get("values-v2/" + "0" * 24)
"""


def test_using_the_cache_at_exit_does_not_write_to_other_files(tmp_path):
    run("-c", AT_EXIT, tmp_path, cwd=tmp_path)
    assert [path.read_text() for path in tmp_path.glob("*.report")] == [""] * 8
