"""Threads, forks, signals and exits."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from pyshard import Image, Label, Loader, ShardDataset, ShardSampler, collate
from pyshard import transforms as T
from shards import (
    USUAL_COLLECTOR,
    chw,
    encode,
    picture,
    pillow,
    run_script,
    same,
    tar_bytes,
    write_tar,
)

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_bytes_do_not_depend_on_threads_or_prefetch(augmented):
    expected = list(Loader(augmented, 5, shuffle=True, num_threads=1, prefetch_batches=1))
    assert same(
        list(Loader(augmented, 5, shuffle=True, num_threads=7, prefetch_batches=20)), expected
    )


@pytest.mark.parametrize(("threads", "depth", "ahead"), [(2, 3, 12), (2, 1, 4), (8, 2, 24)])
def test_prefetch_is_bounded_and_keeps_the_threads_busy(image_shards, threads, depth, ahead):
    seen = []
    dataset = ShardDataset(image_shards, (Label(transform=seen.append),))
    batches = iter(
        Loader(dataset, 4, num_threads=threads, prefetch_batches=depth, samples_per_epoch=99)
    )
    assert seen == []
    next(batches)
    eventually(lambda: len(seen) >= 4 + ahead)
    time.sleep(0.1)
    assert seen == list(range(4 + ahead))


def test_decoding_goes_on_while_python_holds_the_gil(augmented):
    batches = iter(Loader(augmented, 32, samples_per_epoch=96))
    next(batches)
    job = batches._source._stream._producer._pending[-1].batch._jobs[0].native
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        ctypes.PyDLL(None).sleep(1)  # Unlike time.sleep, it keeps the GIL.
        assert job.wait(0)
    finally:
        sys.setswitchinterval(interval)


def test_peeking_leaks_nothing(augmented):
    loader, process = Loader(augmented, 4, num_threads=3), psutil.Process()

    def usage_after(rounds):
        for _ in range(rounds):
            next(iter(loader))
        time.sleep(0.05)
        return process.num_threads(), process.num_fds(), process.memory_info().rss

    before, after = usage_after(100), usage_after(1000)
    assert after[0] <= before[0]
    assert after[1] <= before[1]
    assert after[2] - before[2] < 20e6


def test_close_stops_the_threads_and_the_loader_still_works(augmented):
    loader = Loader(augmented, 4, num_threads=3)
    before = psutil.Process().num_threads()
    batches = iter(loader)
    first = next(batches)
    assert psutil.Process().num_threads() > before
    loader.close()
    eventually(lambda: psutil.Process().num_threads() <= before)
    with pytest.raises(RuntimeError, match="closed"):
        next(batches)
    assert same(next(iter(loader)), first)


def test_forking_while_another_iterator_prefetches(augmented, tmp_path):
    (tmp_path / "dataset").write_bytes(pickle.dumps(augmented))
    script = """
        import os, pickle, pyshard
        dataset = pickle.load(open("dataset", "rb"))
        indices = list(pyshard.ShardSampler(dataset))[:4]
        expected = dataset[indices]["image"].numpy()
        endless = iter(pyshard.Loader(dataset, 8, samples_per_epoch=10**9, prefetch_batches=4))
        for _ in range(60):
            next(endless)
            if (child := os.fork()) == 0:
                right = (dataset[indices]["image"].numpy() == expected).all()
                try:
                    next(endless)
                except RuntimeError:
                    del endless
                    os._exit(0 if right else 1)
                os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
        print("done")
    """
    assert run_script(script, cwd=tmp_path).stdout == "done\n"


def test_forked_workers_while_another_iterator_prefetches(augmented):
    endless = iter(Loader(augmented, 8, samples_per_epoch=10**9))
    expected = list(Loader(augmented, 23))
    for _ in range(3):
        next(endless)
        sampler = ShardSampler(augmented, shuffle=False)
        options = {"collate_fn": collate, "num_workers": 2, "multiprocessing_context": "fork"}
        assert same(list(DataLoader(augmented, 23, sampler=sampler, **options)), expected)


def test_exit_in_mid_epoch(augmented, tmp_path):
    """With an idle iterator, a daemon thread that consumes, and one that is blocked in next."""
    (tmp_path / "dataset").write_bytes(pickle.dumps(augmented))
    script = """
        import os, pickle, sys, threading, time, pyshard
        dataset = pickle.load(open("dataset", "rb"))
        pyshard.Loader, pyshard.IterableShardDataset

        def slow(samples):
            time.sleep(0.2)
            return pyshard.collate(samples)

        def consume(source):
            for _ in source:
                pass

        for number in (0, 1, 4):  # Each child goes through the interpreter's whole exit.
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                continue
            endless = {"samples_per_epoch": 10**9}
            idle = iter(pyshard.Loader(dataset, 8, **endless))
            next(idle)
            for source in (
                pyshard.Loader(dataset, 2, **endless),
                pyshard.Loader(dataset, 8, collate_fn=slow, **endless),
                pyshard.IterableShardDataset(dataset, 8, **endless),
            ):
                threading.Thread(target=consume, args=(source,), daemon=True).start()
            time.sleep(0.03 * number)
            sys.exit()
    """
    result = run_script(
        script,
        cwd=tmp_path,
        env={**USUAL_COLLECTOR, "PYTHONWARNINGS": "ignore::DeprecationWarning"},
    )
    assert result.stderr == ""


def interrupted_after(seconds, work):
    """How long `work` went on after Ctrl-C."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))
    start = time.monotonic()
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)
    return time.monotonic() - start - seconds


def test_ctrl_c_while_waiting_for_a_batch(dataset_of):
    field = Image(transform=T.Resize((8, 8)))
    dataset = dataset_of({"a.jpg": encode(picture(1500, 1500), quality=95)}, (field,))
    loader = Loader(dataset, 5000, samples_per_epoch=10**6)
    assert interrupted_after(0.2, lambda: next(iter(loader))) < 1
    assert interrupted_after(0.2, lambda: dataset[[0] * 5000]) < 1


def test_ctrl_c_while_indexing(tmp_path):
    shard = write_tar(tmp_path / "first", {})
    shard.write_bytes(tar_bytes({"a": b""})[:512] * 100_000)
    for number in range(1000):
        os.link(shard, tmp_path / f"{number}.tar")
    assert interrupted_after(0.3, lambda: ShardDataset(tmp_path)) < 1


def test_3000_shards_under_a_low_descriptor_limit(tmp_path):
    for n in range(3000):
        (tmp_path / f"{n:04}.tar").write_bytes(tar_bytes({f"{n}.cls": str(n)})[:2048])
    script = """
        import resource, pyshard
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        dataset = pyshard.ShardDataset(".", ("cls",))
        loader = pyshard.Loader(dataset, 64, shuffle=True, num_threads=8)
        print(sorted(n for (labels,) in loader for n in labels.tolist()) == list(range(3000)))
    """
    assert run_script(script, cwd=tmp_path).stdout == "True\n"


def index_memory(samples):
    """In a worker: the index's private and resident bytes, and all anonymous bytes."""
    maps = [m for m in psutil.Process().memory_maps() if m.path.endswith(".idx")]
    anonymous = psutil.Process().memory_info()
    return (
        sum(m.anonymous for m in maps),
        sum(m.rss for m in maps),
        anonymous.rss - anonymous.shared,
    )


@linux
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_share_one_index_of_a_million_samples(tmp_path, method):
    shard = write_tar(tmp_path / "first", {f"{n:09}.cls": "1" for n in range(2000)})
    for number in range(500):
        os.link(shard, tmp_path / f"{number}.tar")
    dataset = ShardDataset(tmp_path, ("cls",))
    assert len(dataset) == 1_000_000
    assert len(pickle.dumps(dataset)) < 200_000
    workers = 4 if method == "fork" else 1
    loader = DataLoader(
        dataset,
        2000,
        sampler=ShardSampler(dataset, samples_per_epoch=80_000),
        collate_fn=index_memory,
        num_workers=workers,
        multiprocessing_context=multiprocessing.get_context(method),
    )
    private, mapped, anonymous = torch.tensor(list(loader))[2 * workers :: workers].T
    assert private.max() == 0
    assert mapped.min() > 15e6
    assert anonymous[-1] - anonymous[0] < 5e6


def test_other_users_of_libjpeg_in_any_order(tmp_path):
    data = encode(picture(64, 48))
    write_tar(tmp_path / "a.tar", {"a.jpg": data})
    (tmp_path / "a.jpg").write_bytes(data)
    torch.save(chw(pillow(data)), tmp_path / "expected")
    script = """
        import importlib, importlib.util, os, numpy, torch

        def by_cv2(cv2):
            return torch.from_numpy(cv2.imread("a.jpg")).flip(2).permute(2, 0, 1)

        readers = {
            "pyshard": lambda m: m.ShardDataset("a.tar", ("jpg",))[0][0],
            "PIL.Image": lambda m: torch.from_numpy(numpy.array(m.open("a.jpg"))).permute(2, 0, 1),
            "torchvision.io": lambda m: m.decode_jpeg(m.read_file("a.jpg")),
            **({"cv2": by_cv2} if importlib.util.find_spec("cv2") else {}),
        }
        for names in (list(readers), list(readers)[::-1]):
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                continue
            for name, module in [(name, importlib.import_module(name)) for name in names]:
                assert torch.equal(readers[name](module), torch.load("expected")), name
            os._exit(0)
        print("done")
    """
    assert run_script(script, cwd=tmp_path).stdout == "done\n"


def test_ranks_can_be_forked_after_everything_is_made(image_shards, tmp_path):
    """A child hangs in torch's first parallel operation if its parent has run one."""
    source = """
        import copy, os, signal, sys
        import torch
        import pyshard
        from pyshard import compat

        torch.set_num_threads(2)
        dataset = pyshard.ShardDataset(sys.argv[1], ("jpg", "cls"))
        mixed = pyshard.mix([dataset.filter(bool, "cls"), dataset.subset([1])], [1, 1])
        pyshard.Loader(mixed, 4), pyshard.ShardSampler(dataset)
        copy.deepcopy(pyshard.IterableShardDataset(mixed, 4))
        len(compat.WebLoader(compat.WebDataset(sys.argv[1]).decode("pil"), 4))
        if os.fork() == 0:
            signal.alarm(10)
            torch.ones(1 << 20).sum()
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run_script(source, image_shards, cwd=tmp_path)
