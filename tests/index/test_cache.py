"""The cached index: reuse, changed shards, damage, and many processes at once."""

import errno
import os
import pickle
import shutil
import socket
import threading
import time
from pathlib import Path

import pytest

import seams
from pyshard import Loader, ShardDataset, ShardError
from shards import numbered_shards, run_script, write_tar

DAY = 24 * 3600


@pytest.fixture
def cache():
    return Path(os.environ["PYSHARD_CACHE_DIR"])


@pytest.fixture
def scanned(monkeypatch):
    """The names of the shards that get scanned."""
    names, scan_job = [], seams.core.ScanJob

    def record(paths):
        names.extend(os.path.basename(path).decode() for path in paths)
        return scan_job(paths)

    monkeypatch.setattr(seams.core, "ScanJob", record)
    return names


def labels(shards, **options):
    return ShardDataset(shards, ("cls",), **options)[:][0].tolist()


def test_each_shard_is_scanned_once(tmp_path, scanned):
    paths = numbered_shards(tmp_path, [2] * 40)
    assert labels(paths[:39]) == list(range(78))
    assert len(scanned) == 39
    assert labels(paths[38:36:-1]) == [76, 77, 74, 75]
    assert labels(paths) == list(range(80))
    assert scanned[39:] == ["0039.tar"]


def test_cache_dir_wins_over_the_environment(tmp_path, cache):
    labels(numbered_shards(tmp_path, [1]), cache_dir=tmp_path / "mine")
    assert list((tmp_path / "mine").rglob("*.idx"))
    assert not list(cache.iterdir())


def test_shards_indexed_one_by_one_are_merged(tmp_path, scanned):
    paths = numbered_shards(tmp_path, [1] * 32)
    for path in paths:
        labels(path)
    dataset = ShardDataset(paths, ("cls",))
    assert dataset[:][0].tolist() == list(range(32))
    assert len(scanned) == 32
    assert seams.index_segment_count(dataset) == 2


def test_the_index_is_small(tmp_path, cache):
    members = {f"{n:09}.{f}": bytes(size) for n in range(500) for f, size in SIZES.items()}
    ShardDataset(write_tar(tmp_path / "a.tar", members))
    assert 0 < sum(path.stat().st_size for path in cache.rglob("*.idx")) <= 48 * 500


SIZES = {"jpg": 20000, "json": 700, "txt": 200}


def test_a_shard_replaced_in_place_is_indexed_again(tmp_path, cache):
    path = write_tar(tmp_path / "a.tar", {"a.cls": "1"})
    before, old = path.stat(), ShardDataset(path)
    write_tar(path, {"b.cls": "2"})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # The size is the same too.
    assert ShardDataset(path)[0] == {"__key__": "b", "cls": 2}
    with pytest.raises(ShardError, match=r"a\.tar: sample 'a'.*has changed"):
        old[0]
    let_time_pass(cache, 8 * DAY)
    assert ShardDataset(path)[0] == {"__key__": "b", "cls": 2}
    assert len(list(cache.rglob("*.idx"))) == len(list(cache.rglob("*.json"))) == 1


def let_time_pass(cache, seconds):
    for path in cache.rglob("*"):
        os.utime(path, (time.time(), path.stat().st_mtime - seconds))


def test_two_nodes_with_their_own_copies_share_a_cache(tmp_path, cache, scanned):
    numbered_shards(tmp_path / "first", [2] * 20)
    shutil.copytree(tmp_path / "first", tmp_path / "second", copy_function=shutil.copyfile)

    def launch(node):
        (tmp_path / node).rename(tmp_path / "data")
        assert labels(tmp_path / "data") == list(range(40))
        (tmp_path / "data").rename(tmp_path / node)

    for _ in range(5):
        launch("first")
        launch("second")
        let_time_pass(cache, 3 * DAY)
    assert len(scanned) == 40
    assert len(list(cache.rglob("*.idx"))) == 4

    for _ in range(3):  # The first node is retired.
        launch("second")
        let_time_pass(cache, 3 * DAY)
    assert len(scanned) == 40
    assert len(list(cache.rglob("*.idx"))) == 2


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_the_first_index_to_be_published_stays(tmp_path, cache, monkeypatch, has_hard_links):
    """On NFS, a node can miss another node's file until it tries to publish its own."""
    paths = numbered_shards(tmp_path, [3])
    labels(paths)
    (segment,) = cache.rglob("*.idx")
    inode, hidden = segment.stat().st_ino, segment.rename(tmp_path / "hidden")
    scan_job = seams.core.ScanJob

    def reveal_and_scan(paths):
        hidden.rename(segment)
        return scan_job(paths)

    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(seams.core, "ScanJob", reveal_and_scan)
    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    assert labels(paths) == [0, 1, 2]
    assert segment.stat().st_ino == inode
    assert not list(cache.rglob("*.part"))

    monkeypatch.setattr(seams.core, "ScanJob", scan_job)
    assert labels(paths, cache_dir=tmp_path / "empty") == [0, 1, 2]
    assert len(list((tmp_path / "empty").rglob("*.idx"))) == 1


@pytest.mark.parametrize("change", ["cut", "rewritten", "removed"])
def test_a_shard_that_changes_during_an_epoch_raises(tmp_path, change):
    paths = numbered_shards(tmp_path, [40, 40])
    batches = iter(Loader(ShardDataset(paths, ("cls",), on_error="replace"), 4))
    next(batches)
    if change == "cut":
        os.truncate(paths[1], 3000)
    elif change == "rewritten":
        paths[1].write_bytes(paths[0].read_bytes())
    else:
        paths[1].unlink()
    with pytest.raises(ShardError, match=r"0001\.tar: sample '00004") as caught:
        list(batches)
    assert isinstance(caught.value, FileNotFoundError) == (change == "removed")


def test_a_damaged_index_is_rebuilt(tmp_path, cache):
    paths = numbered_shards(tmp_path, [3, 4])
    labels(paths)
    (segment,) = cache.rglob("*.idx")
    good = segment.read_bytes()
    flips = [good[:i] + bytes([good[i] ^ 0x10]) + good[i + 1 :] for i in range(0, len(good), 7)]
    zeros = [good[:i] + bytes(32) + good[i + 32 :] for i in range(0, len(good) - 32, 32)]
    for bad in [b"", good[:-1], good + b"x", *flips, *zeros]:
        segment.unlink()
        segment.write_bytes(bad)
        assert labels(paths) == list(range(7))
        labels(paths)
        assert segment.read_bytes() == good


def test_a_damaged_hint_is_ignored(tmp_path, cache, scanned):
    paths = numbered_shards(tmp_path, [3])
    labels(paths)
    (hint,) = cache.rglob("*.json")
    for text in ("", "[1]", '["gone.idx"]', "7"):
        hint.write_text(text)
        assert labels(paths) == [0, 1, 2]
    assert len(scanned) == 1


def test_an_unwritable_cache_keeps_the_index_in_memory(tmp_path):
    paths = numbered_shards(tmp_path, [3])
    with pytest.warns(UserWarning, match="cannot be stored.*cache_dir="):
        assert labels(paths, cache_dir=paths[0] / "below-a-file") == [0, 1, 2]


def test_an_unwritable_cache_gives_one_warning_at_the_users_line(tmp_path):
    paths = numbered_shards(tmp_path, [3])

    def compute():
        for _ in range(2):
            dataset = ShardDataset(paths, ("cls",), cache_dir=paths[0] / "below-a-file")
            assert dataset.values("cls").tolist() == [0, 1, 2]

    with pytest.warns(UserWarning, match="cannot be stored") as caught:
        compute()
    assert [warning.filename for warning in caught] == [__file__]


def test_a_pickle_carries_paths_not_tables(tmp_path):
    dataset = ShardDataset(numbered_shards(tmp_path, [3000]), ("cls",))
    dataset["000007"]
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 2000
    assert pickle.loads(pickled)[2999] == (2999,)
    numbered_shards(tmp_path, [5])
    with pytest.raises(ShardError, match="changed since the dataset was created"):
        pickle.loads(pickled)[0]


def marker_of(cache, paths):
    (path,) = paths
    status = path.stat()
    version = path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    marker = cache / "index-v1" / "claims" / seams.cache_digest(version)
    marker.parent.mkdir(parents=True)
    return marker


def test_a_live_claim_is_waited_for(tmp_path, cache, scanned):
    paths = numbered_shards(tmp_path, [2])
    labels(paths, cache_dir=tmp_path / "other")
    marker = marker_of(cache, paths)
    marker.write_text(f"{socket.gethostname()} {os.getpid()}")

    def finish():
        (segment,) = (tmp_path / "other").rglob("*.idx")
        segment.rename(cache / "index-v1" / segment.name)
        marker.unlink()

    threading.Timer(0.3, finish).start()
    assert labels(paths) == [0, 1]
    assert len(scanned) == 1


def test_a_claim_from_a_dead_node_expires(tmp_path, cache, monkeypatch):
    seams.patch(monkeypatch, CLAIM_EXPIRY_SECONDS=0.2)
    paths = numbered_shards(tmp_path, [2])
    (marker := marker_of(cache, paths)).write_text("another-node 1")
    assert labels(paths) == [0, 1]
    assert not marker.exists()


def test_a_stuck_task_is_taken_over(cache, monkeypatch):
    """The first process still responds, but its work does not advance."""
    seams.patch(monkeypatch, CLAIM_EXPIRY_SECONDS=1.5)
    started, taken_over = threading.Event(), threading.Event()

    def hang(_):
        started.set()
        taken_over.wait(60)

    def share(run, **options):
        seams.Cache(cache).share_work({"tasks/a": None}, lambda _: False, run, **options)

    stuck = threading.Thread(target=share, args=(hang,), kwargs={"progress": lambda: 0})
    stuck.start()
    assert started.wait(60)
    alive = []
    share(lambda _: alive.append(stuck.is_alive()))
    taken_over.set()
    stuck.join()
    assert alive == [True]


@pytest.mark.parametrize("size", [100, 3 << 20])
def test_an_entry_is_replaced_only_if_it_is_damaged(cache, size):
    first, second = b"1" * size, b"2" * size
    assert seams.Cache(cache).put("values/a", first) == first
    assert seams.Cache(cache).put("values/a", second) == first
    with open(cache / "values" / "a", "r+b") as file:
        file.seek(size // 2)
        file.write(bytes(8))
    os.utime(cache / "values" / "a", (0, 0))  # The clock may not have ticked since it was stored.
    assert seams.Cache(cache).get("values/a") is None
    assert seams.Cache(cache).get_or_build("values/a", lambda file: file.write(second)) == second
    assert seams.Cache(cache).get("values/a") == second


def test_a_process_and_its_spawned_workers_verify_a_large_entry_once(tmp_path, cache):
    seams.Cache(cache).put("values/a", b"1" * (3 << 20))
    (tmp_path / "reading.py").write_text(
        "import seams\n"
        "def read_without_hashing(cache):\n"
        "    seams.core.hash_bytes = None\n"
        "    print(len(cache.get('values/a')), flush=True)\n"
    )
    script = """
        import multiprocessing, os, sys
        import seams
        sys.path.append(os.getcwd())
        from reading import read_without_hashing

        if __name__ == "__main__":
            seams.Cache(None).get("values/a")
            read_without_hashing(other := seams.Cache(None))
            spawn = multiprocessing.get_context("spawn")
            spawn.Process(target=read_without_hashing, args=(other,)).start()
    """
    result = run_script(script, cwd=tmp_path, env=seams.importable())
    assert result.stdout.split() == [str(3 << 20)] * 2


def test_eight_processes_open_a_cold_dataset(tmp_path, cache):
    """One is killed while it holds a claim, and one finds the disk full."""
    numbered_shards(tmp_path / "data", [5] * 160)
    (tmp_path / "data").chmod(0o555)
    script = """
        import multiprocessing, os, resource, signal, warnings
        import seams
        from pyshard import ShardDataset

        def open_dataset(number, results):
            if number == 0:
                seams.core.ScanJob = lambda paths: os.kill(os.getpid(), signal.SIGKILL)
            if number == 1:
                warnings.simplefilter("ignore")
                resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
            results.put(ShardDataset("data", ("cls",))[:][0].tolist() == list(range(800)))

        fork = multiprocessing.get_context("fork")
        results = fork.Queue()
        children = [fork.Process(target=open_dataset, args=(n, results)) for n in range(8)]
        children[0].start()
        children[0].join()
        for child in children[1:]:
            child.start()
        print(children[0].exitcode, [results.get(timeout=60) for _ in children[1:]])
    """
    result = run_script(script, cwd=tmp_path, env=seams.importable())
    assert result.stdout.strip() == f"-9 {[True] * 7}"
    assert not list(cache.rglob("*.part"))
    assert labels(tmp_path / "data") == list(range(800))
