"""Files that someone else rewrites, shrinks or abandons while they are in use."""

import gzip
import os
import random
import sys
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import pyshard
import seams
from seams import main
from shards import encode, picture, run_script, tar_bytes, write_tar


def write_texts(path, text):
    return write_tar(path, {f"{path.stem}{n}.txt": text for n in range(40)})


@pytest.fixture
def manifest(tmp_path):
    for name in "ab":
        write_texts(tmp_path / "data" / f"{name}.tar", "old")
        os.utime(tmp_path / "data" / f"{name}.tar", (1000, 1000))
    main(["index", str(tmp_path / "data"), "--out", str(tmp_path / "index"), "--quiet"])
    return tmp_path / "index" / "pyshard-index.json"


@pytest.mark.parametrize("name", ["a", "b"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_published_shard_is_overwritten_in_mid_epoch(manifest, tmp_path, name, workers):
    batches = iter(pyshard.Loader(pyshard.ShardDataset(manifest, ["txt"]), 2, num_workers=workers))
    seen = [next(batches)]
    write_texts(tmp_path / "data" / f"{name}.tar", "new")
    with pytest.raises(pyshard.ShardError, match=rf"{name}\.tar.*has changed"):
        seen += batches
    assert {text for (texts,) in seen for text in texts} == {"old"}
    assert pyshard.ShardDataset(manifest, ["txt"])[f"{name}0"] == ("new",)


@pytest.mark.usefixtures("_forked")
def test_what_one_worker_saw_holds_for_the_next(manifest, tmp_path, monkeypatch):
    seams.patch(monkeypatch, CHECKED_PUBLISHED_SHARDS=1)  # Opening does not check b.tar.
    loader = pyshard.Loader(pyshard.ShardDataset(manifest, ["txt"]), 40, num_workers=1)
    assert len(list(loader)) == 2
    write_texts(tmp_path / "data" / "b.tar", "new")
    with pytest.raises(pyshard.ShardError, match="has changed"):
        list(loader)


def test_a_spawned_worker_knows_what_its_parent_saw(manifest, tmp_path):
    dataset = pyshard.ShardDataset(manifest, ["txt"])
    write_texts(tmp_path / "data" / "b.tar", "new")
    with pytest.raises(Exception, match=r"b\.tar.*has changed"):
        list(DataLoader(dataset, 40, num_workers=1, multiprocessing_context="spawn"))


@pytest.mark.codec("jpeg")
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, mapped bytes are read directly")
def test_index_files_shrink_or_change_while_in_use(tmp_path):
    jpeg = encode(picture(150, 110), quality=92)
    for shard in range(2):
        members = {f"{shard}-{n}.jpg": jpeg for n in range(150)}
        write_tar(tmp_path / "data" / f"{shard}.tar", members)
    script = """
        import itertools, os, pathlib, warnings
        import torch, pyshard
        from seams import main

        warnings.simplefilter("ignore")
        fields = pyshard.Key(), pyshard.Image(transform=pyshard.transforms.RandomResizedCrop(8))
        harms = [lambda old: b"", lambda old: old[:4096], lambda old: old[::-1], lambda old: old]
        ways = itertools.product(["data", "index/pyshard-index.json"], [".idx", ".seek"], harms)
        for number, (shards, suffix, harm) in enumerate(ways):
            os.environ["PYSHARD_CACHE_DIR"] = cache = f"cache{number}"
            main(["index", "data", "--out", "index", "--seek", "--quiet"])
            expected = list(pyshard.Loader(pyshard.ShardDataset(shards, fields), 10))
            batches = iter(pyshard.Loader(pyshard.ShardDataset(shards, fields), 10))
            found = [next(batches)]
            paths = list(pathlib.Path(cache if shards == "data" else "index").rglob(f"*{suffix}"))
            assert paths
            for path in paths:
                path.write_bytes(harm(path.read_bytes()))
            found += batches
            for (keys, images), (wanted, pixels) in zip(found, expected, strict=True):
                assert keys == wanted and torch.equal(images, pixels)
        print(number + 1)
    """
    assert run_script(script, cwd=tmp_path, env=seams.importable()).stdout.split()[-1] == "16"


@pytest.fixture
def packed(tmp_path, monkeypatch):
    """Shards that unpack to 1 MB each, under a limit of 2.5."""
    monkeypatch.setenv("PYSHARD_UNPACK_LIMIT_GB", "0.0025")
    for n in range(5):
        members = {f"{n}.bin": random.Random(n).randbytes(1_000_000)}
        (tmp_path / f"{n}.tar.gz").write_bytes(gzip.compress(tar_bytes(members), 0))
    return Path(os.environ["PYSHARD_CACHE_DIR"], "unpacked")


def test_the_parts_of_killed_jobs_make_room(packed, tmp_path):
    script = """
        import os, signal, sys
        import seams

        seams.patch_process(flush_unpacked_shard=lambda _: os.kill(os.getpid(), signal.SIGKILL))
        seams.main(["index", sys.argv[1]])
    """
    for n in range(4):
        job = run_script(script, f"{n}.tar.gz", cwd=tmp_path, env=seams.importable(), check=False)
        assert job.returncode == -9
        assert 900_000 < sum(path.stat().st_size for path in packed.glob("*/*")) <= 2_500_000
    assert len(pyshard.ShardDataset(tmp_path / "{3..4}.tar.gz")) == 2
    assert not list(packed.glob("*/*.part"))


def test_the_parts_of_running_jobs_count_and_stay(packed, tmp_path):
    with seams.partial_file_beside(packed / "other" / "shard") as part, open(part, "wb") as file:
        seams.lock_partial_file(file)
        file.write(bytes(2_000_000))
        with pytest.raises(pyshard.ShardError, match="PYSHARD_UNPACK_LIMIT_GB"):
            pyshard.ShardDataset(tmp_path / "0.tar.gz")
        assert part.exists()
