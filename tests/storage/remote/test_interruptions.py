"""Failed reads, interrupts and the collector, against a server."""

import os
import signal
import threading

import pytest
from remoting import BLOCKS, COUNT, EACH, checked, opened, write_shard
from torch.utils.data import DataLoader

import pyshard
import seams
from shards import USUAL_COLLECTOR, run_script


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("then", ["resume", "go on"])
def test_a_failed_batch_is_not_handed_out(server, manifest, monkeypatch, workers, then):
    seams.tolerate_slow_replies(monkeypatch)

    def make():
        dataset = opened(manifest, timeout_seconds=0.4, read_ahead_mb=0.2)
        return pyshard.Loader(dataset, 4, num_workers=workers)

    batches = iter(loader := make())
    before = [next(batches)]
    server.always = 503
    for _ in range(3):
        with pytest.raises(pyshard.ShardError, match="503"):
            before += batches
        assert loader.state_dict()["position"] == 4 * len(before)
    server.always = None
    if then == "resume":
        (batches := make()).load_state_dict(loader.state_dict())
    assert checked([*before, *batches]) == list(range(COUNT))


@pytest.mark.parametrize("gone_for_good", ["404", "503"])
def test_a_loop_that_catches_every_error_ends(server, manifest, monkeypatch, caplog, gone_for_good):
    seams.tolerate_slow_replies(monkeypatch)
    seams.patch(monkeypatch, MAX_BATCH_TRIES=2)
    batches = iter(pyshard.Loader(opened(manifest, timeout_seconds=0.1), COUNT // 2))
    server.always = int(gone_for_good)
    for _ in range(2 if gone_for_good == "404" else 4):
        with pytest.raises(pyshard.ShardError):
            next(batches)
    assert list(batches) == []
    assert caplog.text.count("skipped a batch that could not be read") == 2


@pytest.mark.parametrize("way", ["threads", "workers", "iterable"])
def test_the_loop_goes_on_after_ctrl_c(server, manifest, way, ctrl_c_raises):
    dataset = opened(manifest, read_ahead_mb=0.2)
    if way == "iterable":
        stream = pyshard.IterableShardDataset(dataset, 4)
        batches = iter(DataLoader(stream, 4, collate_fn=pyshard.collate))
    else:
        batches = iter(pyshard.Loader(dataset, 4, num_workers=int(way == "workers")))
    before = [next(batches)]
    server.seconds_per_64_kb = 0.5
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        timer.start()
        before += batches
    server.seconds_per_64_kb = 0
    assert checked([*before, *batches]) == list(range(COUNT))


def test_an_abandoned_iterator_may_be_collected_on_any_thread(server, manifest, tmp_path):
    """The collector runs inside the pauses of the threads that retry a request."""
    script = """
        import gc, sys, threading, time, weakref
        import pyshard

        abandoned = None

        def trace(frame, event, _):
            pauses = frame.f_back and frame.f_back.f_code.co_name == sys.argv[2]
            if not pauses or frame.f_code.co_name != "wait":
                return None
            lines = iter(range(10**6))

            def on_line(*_):
                if next(lines) == line and abandoned and abandoned():
                    gc.collect()
                return on_line

            return on_line

        def is_fetching():
            return any(thread.name == "pyshard-fetch" for thread in threading.enumerate())

        gc.disable()
        threading.settrace(trace)
        dataset = pyshard.ShardDataset(sys.argv[1], ("cls", "bin"))
        for line in range(3):
            cycle = [iter(pyshard.Loader(dataset, 4, prefetch_batches=8))]
            cycle.append(cycle)
            next(cycle[0])
            assert is_fetching()
            abandoned, cycle = weakref.ref(cycle[0]), None
            while abandoned():
                time.sleep(0.05)
        while is_fetching():
            time.sleep(0.05)
        print("collected")
    """

    class OneShardFails(type(server.folder)):
        def __truediv__(self, name):
            if name == "1.tar":
                raise ConnectionError
            return super().__truediv__(name)

    server.folder = OneShardFails(server.folder)
    retry_loop = seams.retry_loop.__name__
    result = run_script(script, manifest, retry_loop, cwd=tmp_path, env=USUAL_COLLECTOR)
    assert result.stdout == "collected\n"


def test_workers_notice_a_published_shard_that_changed_between_epochs(data, manifest):
    loader = pyshard.Loader(opened(manifest), EACH, shuffle=BLOCKS, num_workers=1)
    assert len(checked(loader)) == COUNT
    write_shard(data / "3.tar", 3, salt=1)
    with pytest.raises(pyshard.ShardError, match=r"3\.tar.*has changed"):
        checked(loader)


def test_a_stored_filter_notices_new_bytes_behind_a_published_index(data, manifest):
    def kept():
        view = opened(manifest).filter(lambda data: data[0] < 128, "bin", cache_key="low")
        return [sample["data"][0] for sample in view]

    before = kept()
    write_shard(data / "0.tar", 0, salt=1)
    assert before != (after := kept())
    assert max(after) < 128


def test_an_option_that_would_be_ignored_is_named(data, manifest):
    with pytest.raises(ValueError, match=r"'disk_cache_gbs'.*did you mean 'disk_cache_gb'"):
        opened(manifest, disk_cache_gbs=5)
    with pytest.warns(UserWarning, match="'revision', which these shards do not use"):
        opened("hf://datasets/me/data/0.tar", revision="v2")
    with pytest.warns(UserWarning, match="'disk_cache_gbs'.*did you mean 'disk_cache_gb'"):
        opened(data, disk_cache_gbs=5)


@pytest.mark.filterwarnings("error::UserWarning")
def test_options_in_use_are_not(manifest):
    assert len(opened(manifest, client_options={"user_agent": "me"}, connections=2)) == COUNT
    assert len(opened("hf://datasets/me/data/0.tar", token="secret")) == EACH
