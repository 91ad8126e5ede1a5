"""The disk cache, and the shards that go whole through it."""

import contextlib
import gzip
import lzma
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from remoting import (
    COUNT,
    FIELDS,
    PATTERN,
    assert_whole,
    epoch,
    opened,
    payload,
    scanning,
    total_bytes,
    write_shard,
)

import pyshard
import seams
from pyshard import ShardError
from shards import tar_bytes


def cache_bytes(folder=None):
    total = 0
    for root, _, names in os.walk(Path(folder or os.environ["PYSHARD_CACHE_DIR"], "remote-v1")):
        is_bookkeeping = {"launches", "claims"} & set(Path(root).parts)
        for name in () if is_bookkeeping else set(names) - {"ledger"}:
            try:
                total += os.stat(Path(root, name)).st_size
            except FileNotFoundError:
                continue
    return total


@pytest.fixture
def packed(data):
    for path in data.glob("*.tar"):
        path.with_suffix(".tar.gz").write_bytes(gzip.compress(path.read_bytes(), 1))
    return data


def test_later_epochs_download_nothing(server, manifest, data):
    dataset = opened(manifest, disk_cache_gb=1)
    assert_whole(dataset)
    assert sum(server.tar_reads()) <= total_bytes(data)
    server.forget()
    assert_whole(opened(manifest, disk_cache_gb=1), seed=1)
    assert server.tar_reads() == [1] * 6  # Each shard's version.


@pytest.mark.parametrize("ignores_range", [False, True])
def test_a_shard_that_was_published_again_is_not_stale(server, manifest, data, ignores_range):
    server.ignores_range = ignores_range
    assert opened(manifest, disk_cache_gb=1)[0]["data"] == payload(0)
    write_shard(data / "0.tar", 0, salt=1)  # Its index stays the same.
    assert opened(manifest, disk_cache_gb=1)[0]["data"] == payload(0, salt=1)


def test_the_scan_fills_the_cache(server):
    dataset = opened(f"{server.url}/{PATTERN}", disk_cache_gb=1)
    server.forget()
    assert_whole(dataset)
    assert server.requests == []


def test_a_full_cache_keeps_what_it_has(server, manifest, data):
    limit = total_bytes(data) // 2
    dataset = opened(manifest, disk_cache_gb=limit / 1e9)
    for seed in range(3):
        server.forget()
        assert_whole(dataset, seed=seed)
        assert cache_bytes() <= limit
    assert sum(server.tar_reads()) < 0.55 * total_bytes(data)


def test_an_idle_dataset_makes_room(server, data, tmp_path):
    options = {"disk_cache_gb": 0.0006, "disk_cache_dir": tmp_path / "fast"}
    opened(f"{server.url}/0.tar", **options)
    for folder in (tmp_path / "fast").glob("*/ranges/*"):
        os.utime(folder, (0, 0))
    dataset = opened(f"{server.url}/1.tar", **options)
    server.forget()
    assert sorted(epoch(dataset)) == list(range(20, 40))
    assert server.requests == []
    assert 0 < cache_bytes(tmp_path / "fast") <= 600_000


def test_a_cached_range_that_is_cut_short_is_replaced(server, manifest):
    assert_whole(dataset := opened(manifest, disk_cache_gb=1))
    for path in Path(os.environ["PYSHARD_CACHE_DIR"]).glob("remote-v1/ranges/*/*"):
        os.truncate(path, 10)
    assert_whole(dataset)
    server.forget()
    assert_whole(dataset)
    assert server.requests == []


def test_a_cache_that_cannot_be_written_only_warns(manifest, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="downloads are no longer cached"):
        assert_whole(opened(manifest, disk_cache_gb=1, disk_cache_dir=tmp_path / "file"))


def test_compressed_shards_are_downloaded_once(server, packed):
    server.faults = [None] * 6 + ["drop", 503]
    assert_whole(opened(f"{server.url}/{PATTERN}.gz"))
    server.forget()
    assert_whole(opened(f"{server.url}/{PATTERN}.gz"))
    assert server.tar_reads() == [1] * 6


@pytest.mark.parametrize("tells_version", [True, False])
@pytest.mark.parametrize("changes", [False, True])
def test_a_broken_download_continues_only_with_the_same_file(server, data, changes, tells_version):
    server.tells_version = tells_version
    content = random.Random(0).randbytes(5_000_000)
    (path := data / "large.tar.gz").write_bytes(gzip.compress(tar_bytes({"a.bin": content}), 0))
    downloads = []

    def drop_the_first(request):
        if "range" in request.headers:
            return None
        downloads.append(request)
        if changes and downloads[1:]:
            path.write_bytes(gzip.compress(tar_bytes({"a.bin": content[::-1]}), 0))
            os.utime(path, (0, 0))
        return len(downloads) == 1 and "drop"

    server.judge = drop_the_first
    error = pytest.raises(ShardError, match="changed during its download")
    with scanning(), error if changes else contextlib.nullcontext():
        assert pyshard.ShardDataset(f"{server.url}/{path.name}", ("bin",))[0] == (content,)
    assert len(downloads) == 2


def test_the_first_copy_of_a_commands_output_stays(data, tmp_path):
    """The command publishes a copy itself, as another node would that could not see the claim."""
    whole, name = Path(os.environ["PYSHARD_CACHE_DIR"], "remote-v1/whole"), tmp_path / "name"
    race = f"test -e {name} && ln {data}/0.tar $(cat {name})"
    dataset = opened(f"pipe:{race}; cat {data}/0.tar")
    [copy] = whole.iterdir()
    copy.unlink()
    name.write_text(str(copy))
    with pytest.warns(UserWarning, match="downloaded again"):
        assert dataset[0]["data"] == payload(0)
    assert copy.samefile(data / "0.tar")
    assert cache_bytes() == copy.stat().st_size


def test_a_cut_compressed_shard(server, packed):
    os.truncate(packed / "0.tar.gz", 200_000)
    with pytest.raises(ShardError, match="the compressed file is cut short"):
        opened(f"{server.url}/0.tar.gz")
    with pytest.warns(UserWarning, match="only the complete samples"):
        dataset = pyshard.ShardDataset(f"{server.url}/0.tar.gz", FIELDS, on_bad_shard="salvage")
    assert epoch(dataset, False) == list(range(9))


def test_a_compressed_shard_under_a_plain_name(server, packed):
    os.replace(packed / "0.tar.gz", packed / "0.tar")
    with pytest.raises(ShardError, match="its name has no compression suffix"):
        opened(f"{server.url}/0.tar")


def test_a_shard_that_is_larger_than_the_cache(data):
    with pytest.raises(ShardError, match=r"larger than disk_cache_gb=0\.0001"):
        opened(f"pipe:cat {data}/0.tar", disk_cache_gb=0.0001)
    assert cache_bytes() == 0


def test_commands_run_once(data, tmp_path):
    (data / "5.tar").write_bytes(lzma.compress((data / "5.tar").read_bytes(), preset=0))
    shards = f"pipe:echo ran >> {tmp_path}/log; TOKEN=hidden cat {data}/{PATTERN}"
    dataset = opened(shards)
    assert_whole(dataset)
    assert_whole(dataset, num_workers=1)
    assert (tmp_path / "log").read_text() == "ran\n" * 6
    assert all(f" {n}.tar #" in name for n, name in enumerate(dataset.shard_counts()))
    files = Path(os.environ["PYSHARD_CACHE_DIR"]).rglob("*.idx")
    assert {b"hidden" in path.read_bytes() for path in files} == {False}


@pytest.mark.parametrize("size", [0, 30_000, 10**7])
def test_a_command_that_fails(data, size):
    with pytest.raises(ShardError, match="exit status 3: no luck"):
        opened(f"pipe:head -c {size} {data}/0.tar; echo no luck >&2; exit 3")
    assert cache_bytes() == 0


@pytest.mark.parametrize(
    ("output", "status", "cause"),
    [
        (b"", 0, "not a tar"),
        (b"<html>503 Service Unavailable</html>" * 20, 0, "not a tar"),
        (gzip.compress(b"")[:10] + b"\xff" * 300_000, 3, "exit status 3"),
    ],
    ids=["nothing", "page", "corrupt"],
)
def test_a_command_that_went_wrong_runs_again(data, tmp_path, output, status, cause):
    (tmp_path / "output").write_bytes(output)
    (tmp_path / "status").write_text(str(status))
    command = f"pipe:cat {tmp_path}/output; exit $(cat {tmp_path}/status)"
    with pytest.raises(ShardError, match=cause):
        opened(command)
    os.replace(data / "0.tar", tmp_path / "output")
    (tmp_path / "status").write_text("0")
    assert len(opened(command)) == 20


@pytest.mark.timeout(20)
def test_a_command_that_stalls(data):
    with pytest.raises(ShardError, match="sent nothing for too long"):
        opened(f"pipe:head -c 600 {data}/0.tar; sleep 60", timeout_seconds=0.3)


@pytest.mark.timeout(30)
def test_a_break_ends_the_commands_in_silence(data, tmp_path, capfd):
    psutil = pytest.importorskip("psutil")
    slow, pid = tmp_path / "slow", tmp_path / "pid"
    pause = f"if test -e {slow}; then echo $$ > {pid}.new; mv {pid}.new {pid}; sleep 60; fi"
    dataset = opened([data / "0.tar", f"pipe:{pause}; cat {data}/1.tar"])
    slow.touch()
    for path in Path(os.environ["PYSHARD_CACHE_DIR"]).glob("remote-v1/whole/*"):
        path.unlink()
    for _ in pyshard.Loader(dataset, 2):
        while not pid.exists():
            time.sleep(0.01)
        break
    while psutil.pid_exists(int(pid.read_text())) or cache_bytes():
        time.sleep(0.01)
    assert capfd.readouterr().err == ""


def test_a_command_whose_output_changes(data):
    dataset = opened(f"pipe:cat {data}/0.tar")
    next(Path(os.environ["PYSHARD_CACHE_DIR"]).glob("remote-v1/whole/*")).unlink()
    os.truncate(data / "0.tar", 10240)
    with pytest.raises(ShardError, match="output has changed"), pytest.warns(match="again"):
        dataset[0]


# Without torch, so that four of them start quickly.
READER = """
import sys, warnings
from pathlib import Path
from seams import shard_reader

warnings.simplefilter("ignore")
shards, folder, limit, first = sys.argv[1:]
read = shard_reader(shards, {"disk_cache_gb": float(limit), "connections": 2})
for step in range(6):
    shard = (int(first) + step) % 6
    assert read(shard) == Path(folder, f"{shard}.tar").read_bytes()
"""


@pytest.mark.timeout(90)
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_four_processes_a_small_cache_and_a_kill(server, packed, tmp_path, suffix):
    limit = int(total_bytes(packed) / 6 * 2.2)
    shards = f"{server.url}/{PATTERN}{suffix}"

    def start(first):
        arguments = [shards, packed, limit / 1e9, first]
        command = [sys.executable, "-c", READER, *map(str, arguments)]
        return subprocess.Popen(command, cwd=tmp_path, env=os.environ | seams.importable())

    server.seconds_per_64_kb = 0.05
    victim = start(0)
    while max(server.tar_reads(), default=0) <= 1:
        assert victim.poll() is None
        time.sleep(0.005)
    others = [start(first) for first in (1, 3, 5)]
    time.sleep(0.1)
    victim.kill()
    victim.wait()
    server.seconds_per_64_kb = 0.002
    try:
        while any(process.poll() is None for process in others):
            with seams.lock_ledger(ledger_file()):
                assert cache_bytes() <= limit
            time.sleep(0.01)
    finally:
        for process in others:
            process.kill()
    assert [process.wait() for process in others] == [0, 0, 0]
    assert len(opened(shards, disk_cache_gb=limit / 1e9)) == COUNT


def ledger_file():
    folder = Path(os.environ["PYSHARD_CACHE_DIR"], "remote-v1")
    folder.mkdir(exist_ok=True)
    return folder / "ledger"
