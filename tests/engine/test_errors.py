"""What an error leaves behind."""

import gc
import sys

import PIL.Image
import psutil
import pytest
from torch.utils.data import DataLoader

import pyshard
import seams
from shards import encode, run_script, write_tar
from waiting import eventually


def refuse(_):
    raise ValueError("no")


@pytest.fixture
def _without_the_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_without_the_collector")
@pytest.mark.parametrize("way", ["threads", "workers", "iterable", "filter"])
@pytest.mark.parametrize("cause", ["transform", "member", "read"])
def test_caught_errors_keep_no_threads(dataset_of, tmp_path, way, cause):
    members = {f"{n}.cls": "x" if cause == "member" else "1" for n in range(20)}
    label = pyshard.Label(transform=refuse if cause == "transform" else None)
    dataset = dataset_of(members, [label], num_threads=3)
    if cause == "read":
        (tmp_path / "made-0.tar").unlink()
    run = {
        "threads": lambda: list(pyshard.Loader(dataset, 4)),
        "workers": lambda: list(pyshard.Loader(dataset, 4, num_workers=1)),
        "iterable": lambda: list(DataLoader(pyshard.IterableShardDataset(dataset, 4), 4)),
        "filter": lambda: dataset.filter(bool, label),
    }[way]
    process, caught = psutil.Process(), 0
    threads, children = process.num_threads(), len(process.children())
    for _ in range(6):
        try:
            run()
        except pyshard.ShardError:
            caught += 1
    assert caught == 6
    eventually(lambda: process.num_threads() <= threads)  # A queue's thread may still be ending.
    assert len(process.children()) <= children


@pytest.mark.parametrize("way", ["threads", "workers", "iterable"])
def test_a_bad_sample_moves_no_position_and_ends_no_epoch(dataset_of, way):
    dataset = dataset_of({f"{n}.cls": "x" if n == 2 else str(n) for n in range(6)}, ["cls"])
    if way == "iterable":
        owner = pyshard.IterableShardDataset(dataset, 2)
        batches = iter(DataLoader(owner, 2))
    else:
        batches = iter(owner := pyshard.Loader(dataset, 2, num_workers=int(way == "workers")))
    assert next(batches)[0].tolist() == [0, 1]
    with pytest.raises(pyshard.ShardError, match="sample '2'"):
        next(batches)
    assert owner.state_dict()["position"] == 2
    assert [labels.tolist() for (labels,) in batches] == [[4, 5]]
    assert owner.state_dict()["position"] == 6


@pytest.mark.codec("jpeg")
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.parametrize("source", ["jpg", "bin"])
@pytest.mark.parametrize("shuffle", ["False", "pyshard.Blocks()"])
def test_out_of_memory_names_the_sample_and_the_size(tmp_path, source, shuffle):
    def member(is_large):
        if source == "bin":
            return bytes(150_000_000 if is_large else 1)
        return encode(PIL.Image.new("L", (8000, 8000) if is_large else (8, 8)))

    write_tar(
        tmp_path / "a.tar", {f"large.{source}": member(True), f"tiny.{source}": member(False)}
    )
    script = f"""
        import resource, psutil, pyshard

        options = dict(on_error="replace", num_threads=1, storage_options={{"connections": 1}})
        dataset = pyshard.ShardDataset("a.tar", ["{source}"], **options)
        list(pyshard.Loader(dataset.subset(["tiny"]), 1, shuffle={shuffle}))
        cap = psutil.Process().memory_info().vms + 100_000_000
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        try:
            list(pyshard.Loader(dataset.subset(["large"]), 1, shuffle={shuffle}))
        except MemoryError as error:
            print(isinstance(error, pyshard.ShardError), error.shard, error.key, error.cause)
    """
    words = run_script(script, cwd=tmp_path, env={"MALLOC_ARENA_MAX": "1"}).stdout.split()
    assert words[:6] == ["True", str(tmp_path / "a.tar"), "large", "out", "of", "memory"]
    assert int(words[words.index("for") + 1]) >= 64_000_000


def test_a_pass_that_ends_in_an_error_is_followed_by_the_next_epoch(dataset_of):
    loader = pyshard.Loader(dataset_of({"a.cls": "1", "b.cls": "x", "c.cls": "3"}, ["cls"]), 1)
    for epoch in range(3):
        with pytest.raises(pyshard.ShardError):
            list(loader)
        assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (epoch, 1)


def test_a_lost_shard_is_tried_again_only_once(dataset_of, tmp_path, monkeypatch):
    loader = pyshard.Loader(dataset_of({f"{n}.cls": "1" for n in range(9)}, ["cls"]), 1)
    (tmp_path / "made-0.tar").unlink()
    pools = seams.record_native(monkeypatch, "ThreadPool")
    batches = iter(loader)
    for _ in range(9):
        with pytest.raises(FileNotFoundError):
            next(batches)
    assert list(batches) == []
    assert len(pools) == 2  # The first pool of decoding threads, and one for the retry.


def test_a_lack_of_memory_in_python_replaces_no_sample(dataset_of):
    def greedy(label):
        return bytes(label << 60)

    dataset = dataset_of(
        {"a.cls": "1", "b.cls": "0"}, [pyshard.Label(transform=greedy)], on_error="replace"
    )
    with pytest.raises(MemoryError, match=r"sample 'a'.*out of memory"):
        dataset[0]
