"""Threads, forks, signals and exits."""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import seams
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
from waiting import eventually

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_the_bytes_do_not_depend_on_threads_or_prefetch(augmented):
    expected = list(Loader(augmented, 5, shuffle=True, num_threads=1, prefetch_batches=1))
    assert same(
        list(Loader(augmented, 5, shuffle=True, num_threads=7, prefetch_batches=20)), expected
    )


@pytest.mark.parametrize(("threads", "depth", "ahead"), [(2, 3, 12), (2, 1, 4), (8, 2, 24)])
def test_prefetch_is_bounded_and_keeps_the_threads_busy(
    image_shards, monkeypatch, threads, depth, ahead
):
    seen, jobs = [], seams.record_native(monkeypatch, "BatchJob")
    dataset = ShardDataset(image_shards, (Label(transform=seen.append),))
    batches = iter(
        Loader(dataset, 4, num_threads=threads, prefetch_batches=depth, samples_per_epoch=99)
    )
    assert seen == []
    next(batches)
    eventually(lambda: len(seen) >= 4 + ahead)
    assert 4 * len(jobs) == 4 + ahead
    assert seen == list(range(4 + ahead))


@contextlib.contextmanager
def holding_the_gil():
    """Keep the GIL throughout the block, and fail if another Python thread was able to run."""
    interval, entered, intruded = sys.getswitchinterval(), threading.Event(), threading.Event()
    witness = threading.Thread(target=lambda: entered.wait() and intruded.set())
    sys.setswitchinterval(1000)
    try:
        witness.start()
        entered.set()
        yield
        assert not intruded.is_set(), "the GIL was released"
    finally:
        sys.setswitchinterval(interval)
        witness.join()


def sleep_with_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def test_decoding_goes_on_while_python_holds_the_gil(augmented, monkeypatch):
    """The prefetched jobs are withheld from the pool until this thread has taken the GIL."""
    dataset = augmented.with_fields((Image(transform=[T.RandomResizedCrop(96), T.ToTensor()]),))
    options = {"samples_per_epoch": 96, "num_threads": 1, "prefetch_batches": 2}
    expected = [images.numpy().tobytes() for (images,) in Loader(dataset, 32, **options)]
    create_job, submit = seams.core.BatchJob, seams.core.ThreadPool.submit
    outputs, withheld = [], []

    def note_output(spec, samples, seeds, rows, slots, fetches):
        [[output]] = slots
        output[...] = 0  # A reused buffer may already hold the right pixels.
        outputs.append(memoryview(output))
        return create_job(spec, samples, seeds, rows, slots, fetches)

    def submit_only_the_first(pool, job):
        if len(outputs) == 1:
            submit(pool, job)
        else:
            withheld.append((pool, job))

    monkeypatch.setattr(seams.core, "BatchJob", note_output)
    monkeypatch.setattr(seams.core.ThreadPool, "submit", submit_only_the_first)
    batches = iter(Loader(dataset, 32, **options))
    next(batches)
    assert [job.has_ended(0) for _, job in withheld] == [False, False]
    with holding_the_gil():
        for pool, job in withheld:
            submit(pool, job)
        # Asking an unfinished job would release the GIL, so watch its memory instead.
        eventually(lambda: list(map(bytes, outputs[1:])) == expected[1:], sleep_with_the_gil)
        _, second_job = withheld[0]
        assert second_job.wait(0)  # The pool's only thread has moved on to the third.


def test_peeking_leaks_nothing(augmented):
    loader, process = Loader(augmented, 4, num_threads=3), psutil.Process()

    def peek(rounds):
        for _ in range(rounds):
            next(iter(loader))

    peek(100)
    threads, descriptors, rss = process.num_threads(), process.num_fds(), process.memory_info().rss
    peek(1000)
    eventually(lambda: process.num_threads() <= threads)
    eventually(lambda: process.num_fds() <= descriptors)
    eventually(lambda: process.memory_info().rss - rss < 20e6)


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


@pytest.mark.parametrize(("batch_size", "error"), [(4, RuntimeError), (46, StopIteration)])
def test_closed_iterators_do_not_move_the_position(augmented, batch_size, error):
    loader = Loader(augmented, batch_size)
    iterators = [iter(loader) for _ in range(3)]
    for batches in iterators:
        next(batches)
    loader.close()
    state = loader.state_dict()
    for batches in iterators:
        with pytest.raises(error):
            next(batches)
    assert loader.state_dict() == state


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


def interrupt(work, has_started):
    """Press Ctrl-C shortly after `work` has started, and expect it to raise KeyboardInterrupt."""
    returned = threading.Event()

    def press():
        eventually(has_started)
        if not returned.wait(0.1):  # Let the main thread begin to wait.
            os.kill(os.getpid(), signal.SIGINT)

    presser = threading.Thread(target=press)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            presser.start()
            work()
    finally:
        returned.set()
        presser.join()


def has_completed(job):
    try:
        return job.wait(0)
    except seams.CancelledError:
        return False


@pytest.mark.parametrize("way", ["loader", "dataset"])
@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_while_waiting_for_a_batch(dataset_of, monkeypatch, way):
    """A batch takes tens of seconds. Ctrl-C must take effect before it is complete."""
    field = Image(transform=T.Resize((8, 8)))
    members = {"a.jpg": encode(picture(1500, 1500), quality=95)}
    dataset = dataset_of(members, (field,), num_threads=2)
    loader = Loader(dataset, 5000, samples_per_epoch=10**6, num_threads=2)
    jobs = seams.record_native(monkeypatch, "BatchJob")
    interrupt(lambda: next(iter(loader)) if way == "loader" else dataset[[0] * 5000], lambda: jobs)
    loader.close()
    assert not any(map(has_completed, jobs))


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_while_waiting_keeps_the_prefetched_batches(image_shards):
    seen, released, main = [], threading.Event(), threading.get_ident()

    def transform(label):
        released.wait(60)
        seen.append(label)
        return label

    def is_waiting():
        return sys._current_frames()[main].f_code is seams.wait_for_batch.__code__

    batches = iter(Loader(ShardDataset(image_shards, (Label(transform=transform),)), 4))
    interrupt(lambda: next(batches), is_waiting)
    released.set()
    assert [n for (labels,) in batches for n in labels.tolist()] == seen == list(range(46))


def test_ctrl_c_while_a_native_error_is_translated(monkeypatch):
    """Creating the Python error runs Python code, which handles a signal that is pending."""

    def interrupted(*arguments):
        raise KeyboardInterrupt

    seams.patch(monkeypatch, DataError=interrupted)
    with pytest.raises(KeyboardInterrupt):
        seams.core.Segment.of(b"not a segment")


@pytest.mark.usefixtures("ctrl_c_raises")
def test_ctrl_c_while_indexing(tmp_path, monkeypatch):
    """The whole scan takes tens of seconds. Ctrl-C must take effect early in it."""
    shard = write_tar(tmp_path / "first", {})
    size = shard.write_bytes(tar_bytes({"a": b""})[:512] * 100_000)
    for number in range(1000):
        os.link(shard, tmp_path / f"{number}.tar")
    jobs = seams.record_native(monkeypatch, "ScanJob")

    def scanned_shards():
        return sum(job.bytes_done() for job in jobs) / size

    interrupt(lambda: ShardDataset(tmp_path, num_threads=2), scanned_shards)
    assert scanned_shards() < 250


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
            signal.alarm(60)
            torch.ones(1 << 20).sum()
            os._exit(0)
        assert os.wait()[1] == 0
    """
    run_script(source, image_shards, cwd=tmp_path)
