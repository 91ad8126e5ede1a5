"""Servers that misbehave."""

import os
import threading
import time
import traceback

import pytest
from remoting import COUNT, PATTERN, assert_whole, epoch, opened, total_bytes, write_shard
from server import Server

import pyshard
import seams
from pyshard import ShardError

PASSING = ["drop", 408, 429, 503]


def test_passing_faults_lose_nothing(server, manifest, tmp_path):
    server.faults = ["drop", 429]
    dataset = opened(manifest)
    server.faults = [*PASSING]
    assert_whole(dataset)
    assert server.faults == []
    server.faults = [None] * 6 + PASSING
    assert_whole(opened(f"{server.url}/{PATTERN}"))
    assert server.faults == []


def test_one_stall_is_tried_again(server, manifest):
    dataset = opened(manifest, timeout_seconds=3)
    server.faults = ["stall"]
    assert_whole(dataset)


@pytest.mark.timeout(20)
@pytest.mark.parametrize("when", ["opening", "reading"])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (404, "no such file"),
        (403, "403 Forbidden; check the credentials"),
        (503, r"503 Service Unavailable \(tried \d+ times"),
        ("stall", "sent nothing for too long"),
    ],
)
def test_a_lasting_fault_names_the_url_without_its_secrets(server, monkeypatch, when, fault, cause):
    if fault != "stall":
        seams.tolerate_slow_replies(monkeypatch)
    secret = "".join(["hid", "den"])  # Tracebacks show source lines.
    url = server.url.replace("//", f"//me:{secret}@") + f"/0.tar?X-Amz-Signature={secret}"
    dataset = opened(url, timeout_seconds=1) if when == "reading" else None
    server.always = fault
    with pytest.raises(ShardError, match=cause) as caught:
        epoch(dataset or opened(url, timeout_seconds=1))
    assert caught.value.shard == f"{server.url}/0.tar"
    assert isinstance(caught.value, FileNotFoundError) == (fault == 404)
    assert secret not in "".join(traceback.format_exception(caught.value))


def test_a_failed_download_is_never_replaced(server, manifest):
    dataset = pyshard.ShardDataset(manifest, ("bin",), on_error="replace")
    server.always = 403
    with pytest.raises(ShardError, match="403 Forbidden"):
        dataset[3]


@pytest.mark.timeout(20)
def test_a_closed_port_does_not_take_the_whole_timeout(data):
    pytest.importorskip("obstore")
    with Server(data) as server:
        pass
    with pytest.raises(ShardError, match=r"the connection failed.*refused"):
        opened(f"{server.url}/0.tar")


@pytest.mark.parametrize("published", [False, True])
def test_a_server_that_ignores_ranges(server, manifest, data, published):
    server.ignores_range = True
    dataset = opened(manifest if published else f"{server.url}/{PATTERN}")
    assert_whole(dataset)
    server.forget()
    assert_whole(dataset)
    assert server.requests == []


def test_redirects_are_followed(server, data):
    assert_whole(opened(f"{server.url}/moved/index/pyshard-index.json"))
    assert sum(server.tar_reads()) <= total_bytes(data)


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize("change", ["content", "shorter", "longer"])
def test_an_object_that_changes_is_an_error(server, manifest, data, published, change):
    dataset = opened(manifest if published else f"{server.url}/{PATTERN}")
    assert_whole(dataset)
    if change == "content":  # Its size and its headers stay the same.
        write_shard(data / "3.tar", 3, salt=1)
    else:
        os.truncate(data / "3.tar", 1024 if change == "shorter" else 1 << 20)
    with pytest.raises(ShardError, match=r"3\.tar: sample .* has changed since it was indexed"):
        epoch(dataset)


@pytest.mark.timeout(20)
def test_closing_stops_the_retries(server, data):
    dataset = opened([data / "0.tar", f"{server.url}/1.tar"])
    server.forget()
    requested, closed = threading.Event(), threading.Event()

    def fail_after_closing(request):
        requested.set()
        closed.wait(60)
        return 503

    server.judge = fail_after_closing
    loader = pyshard.Loader(dataset, 1, prefetch_batches=1)
    batches = iter(loader)
    next(batches)
    assert requested.wait(60)
    loader.close()
    closed.set()
    time.sleep(0.6)  # The first retry would come within 0.2 s.
    assert len(server.requests) == 1


@pytest.mark.usefixtures("_forked")
def test_reads_in_the_queue_do_not_each_wait_out_the_timeout(server, manifest):
    dataset = opened(manifest, timeout_seconds=0.4, connections=1).subset(range(0, COUNT, 10))
    loader = pyshard.Loader(dataset, len(dataset), num_workers=1)
    server.forget()
    server.always = "stall"
    with pytest.raises(ShardError, match="sent nothing for too long"):
        next(iter(loader))
    assert 0 < len(server.requests) <= 4


class _Clock(threading.Event):
    """Time that passes only when it is told to."""

    now = 1.0

    def monotonic(self):
        return self.now

    def wait(self, timeout=None):
        self.now += timeout
        assert self.now < 20_000


@pytest.mark.parametrize(
    ("seconds", "failure", "tries"),
    [
        (1000, (None, "a long download broke"), range(3, 4)),
        (0, (429, "come back later", 300), range(3, 20)),
    ],
)
def test_patience_is_neither_short_nor_endless(monkeypatch, seconds, failure, tries):
    error = seams.RequestError(*failure)
    clock = _Clock()
    seams.patch(monkeypatch, retry_clock=clock)
    starts = []

    def attempt():
        starts.append(clock.now)
        clock.now += seconds
        raise error

    with pytest.raises(ShardError, match=error.text):
        seams.retry_loop(seams.RetryPolicy(120), "name", attempt, clock)
    assert len(starts) in tries


def test_urls_that_differ_only_in_what_looks_like_a_signature(server):
    with pytest.raises(ShardError, match="differ only in") as caught:
        opened([f"{server.url}/0.tar?token={token}" for token in ("first", "second")])
    assert "first" not in str(caught.value)
