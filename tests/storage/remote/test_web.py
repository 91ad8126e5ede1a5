"""HTTP servers that answer a little differently, limit requests, or use TLS."""

import email.utils
import gzip
import json
import logging
import threading
import time
import warnings
from pathlib import Path

import pytest
from remoting import COUNT, FIELDS, PATTERN, assert_whole, checked, epoch, opened, total_bytes
from server import Server
from torch.utils.data import DataLoader

import pyshard
import seams
from pyshard import ShardError
from seams import main
from shards import write_tar


@pytest.mark.parametrize("where", ["workers", "here"])
def test_an_outage_at_the_first_read_is_waited_out(server, tmp_path, monkeypatch, where):
    seams.patch(monkeypatch, FIRST_RETRY_PAUSE_SECONDS=0.001)
    main(["index", f"{server.url}/{PATTERN}", "--out", str(tmp_path / "out"), "--quiet"])
    dataset = opened(tmp_path / "out")
    server.faults = ["hang up"] * 5  # A host that may be misspelt gets four tries.
    options = {"num_workers": 1, "timeout": 30} if where == "workers" else {}
    assert checked(DataLoader(dataset.subset([7]), collate_fn=pyshard.collate, **options)) == [7]
    assert server.faults == []


@pytest.mark.parametrize(("status", "form"), [(429, "seconds"), (503, "date")])
def test_no_request_is_sent_inside_a_named_wait(
    server, manifest, monkeypatch, caplog, status, form
):
    seams.tolerate_slow_replies(monkeypatch)
    dataset = opened(manifest, timeout_seconds=0.6)  # A named wait does not count.
    after = 1 if form == "seconds" else email.utils.formatdate(time.time() + 2, usegmt=True)
    server.forget()
    server.faults = [(status, b"", {"Retry_After": after})]
    waiting = threading.Thread(target=dataset.__getitem__, args=(0,))
    waiting.start()
    while "as it requested" not in caplog.text:
        time.sleep(0.01)
    assert_whole(dataset)
    waiting.join()
    assert server.requests[1].time - server.requests[0].time >= 1
    assert caplog.text.count("as it requested") == 1


def test_a_wait_of_days_is_refused_at_once(server):
    server.always = 429, b"", {"Retry_After": 86400}
    with pytest.raises(ShardError, match="asks for a wait of 86400 s"):
        opened(f"{server.url}/0.tar")


def test_signed_urls_share_their_connections(server, data):
    for n in range(200):
        write_tar(data / f"s{n}.tar", {f"{n}.cls": str(n), f"{n}.bin": b""})
    urls = [f"{server.url}/s{n}.tar?Signature={n}" for n in range(200)]
    dataset = opened(urls, connections=4)
    assert dataset[range(200)]["label"].tolist() == list(range(200))
    assert server.connections <= 4


def test_one_ignored_range_is_asked_again(server, manifest, data):
    dataset = opened(manifest)
    server.forget()
    server.faults = ["whole"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_whole(dataset)
    assert all("range" in request.headers for request in server.requests)


def test_ranges_that_never_work_are_warned_of_and_tried_again_later(server, manifest, monkeypatch):
    seams.patch(monkeypatch, WITHOUT_RANGES_SECONDS=0)
    dataset, server.ignores_range = opened(manifest), True
    with pytest.warns(UserWarning, match="ignores range requests, so such files are downloaded"):
        assert dataset[0]["label"] == 0
    server.ignores_range = False
    server.forget()
    assert dataset[30]["label"] == 30
    assert max(server.tar_reads()) < 30_000


@pytest.mark.filterwarnings("ignore:.*ignores range requests")
@pytest.mark.parametrize("ignores_range", [False, True])
@pytest.mark.parametrize("shards", [PATTERN, "index/pyshard-index.json"])
def test_replies_without_a_length(server, shards, ignores_range):
    server.tells_length, server.ignores_range = False, ignores_range
    assert_whole(opened(f"{server.url}/{shards}"))


@pytest.mark.filterwarnings("ignore:.*ignores range requests")
@pytest.mark.parametrize("name", ["0.tar", "0.tar.gz"])
def test_a_cut_reply_without_a_length_is_asked_again(server, data, name):
    (data / "0.tar.gz").write_bytes(gzip.compress((data / "0.tar").read_bytes()))
    server.tells_length, server.ignores_range = False, name == "0.tar"
    cuts = ["drop"]
    server.judge = lambda request: (
        "range" not in request.headers
        and len(server.requests) > (4 if name == "0.tar" else 0)
        and cuts
        and cuts.pop()
    )
    assert len(epoch(opened(f"{server.url}/{name}"))) == 20
    assert cuts == []


@pytest.mark.parametrize(
    "name",
    [
        "http://me:SECRET/x@h/0.tar",
        "http://me:SECRET#x@h/{0..1}.tar",
        "s3://me:SECRET@b/d",
        Path("http://me:SECRET@h/0.tar"),
    ],
)
def test_a_misplaced_password_is_not_shown(name):
    with pytest.raises((ShardError, TypeError), match=r"%2F|storage_options|as a string") as caught:
        opened(name)
    assert "SECRET" not in str(caught.value)


def test_an_index_is_found_by_its_folder(server):
    assert len(opened(f"{server.url}/index/")) == COUNT


def test_no_proxy_takes_ranges_of_addresses(server, data, monkeypatch):
    with Server(data) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "example.com, 127.0.0.0/8")
        assert len(opened(f"{server.url}/0.tar")) == 20
    assert proxy.requests == []


@pytest.mark.parametrize("spelt", ["a%2Bb.tar", "a+b.tar"])
def test_a_path_is_sent_as_it_is_spelt(server, data, spelt):
    (data / "0.tar").rename(data / "a+b.tar")
    assert len(epoch(opened(f"{server.url}/{spelt}"))) == 20
    assert {request.target for request in server.requests} == {f"/{spelt}"}


@pytest.mark.parametrize("store", ["https", "s3", "hub"])
def test_an_authority_of_ones_own(data, authority, monkeypatch, store):
    pytest.importorskip("obstore")
    pem, context = authority
    with Server(data.parent if store == "s3" else data, context) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        root = {"https": server.url, "s3": "s3://data", "hub": "hf://datasets/me/data"}[store]
        options = {"endpoint": server.url, "skip_signature": True} if store == "s3" else {}
        with pytest.raises(ShardError, match=r"certificate is not trusted \(.*[Ii]ssuer.*ca_file"):
            opened(f"{root}/0.tar", **options)
        assert server.connections <= 2
        assert_whole(opened(f"{root}/{PATTERN}", ca_file=pem, **options))
        for client in ({"root_certificate": pem.read_text()}, {"allow_invalid_certificates": True}):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Unverified HTTPS")
                assert len(opened(f"{root}/0.tar", client_options=client, **options)) == 20


@pytest.mark.parametrize("how", ["variable", "option"])
def test_a_proxy_is_used(server, data, monkeypatch, how):
    with Server(data) as unused:
        proxy = server.url.replace("//", "//me:secret@")
        if how == "variable":
            monkeypatch.setenv("http_proxy", proxy)
        client = {"proxy_url": proxy} if how == "option" else {}
        assert len(opened(f"{unused.url}/0.tar", client_options=client)) == 20
    assert unused.requests == []
    assert {r.headers["proxy-authorization"] for r in server.requests} == {"Basic bWU6c2VjcmV0"}


def test_a_redirect_to_another_host_drops_the_login(server, data):
    with Server(data) as other:
        server.judge = lambda request: (302, b"", {"Location": other.url + request.path})
        assert len(opened(f"{server.url}/0.tar", headers={"authorization": "a", "X-B": "b"})) == 20
    assert {("authorization" in r.headers, r.headers["x-b"]) for r in other.requests} == {(0, "b")}


def test_a_redirect_uses_the_proxy_of_its_target(server, data, monkeypatch):
    with Server(data) as target, Server(data) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", server.url.removeprefix("http://"))
        server.judge = lambda request: (302, b"", {"Location": target.url + request.path})
        assert len(opened(f"{server.url}/0.tar")) == 20
    assert {request.target for request in proxy.requests} == {f"{target.url}/0.tar"}
    assert target.requests == []


def test_no_log_holds_a_secret(server, caplog):
    caplog.set_level(logging.DEBUG)
    server.faults = [503, "drop", (429, b"", {"Retry_After": "0.1"})]
    assert_whole(opened(server.url.replace("//", "//me:SECRET@") + f"/{PATTERN}?a='')&sig=SECRET"))
    assert "GET /0.tar" in caplog.text
    assert "SECRET" not in caplog.text
    with pytest.raises(ValueError, match=r"'Authorization' .* contains a line break") as caught:
        opened(f"{server.url}/0.tar", headers={"Authorization": "SECRET\n"})
    assert "SECRET" not in str(caught.value)


def test_a_scan_skips_large_members(server, data, capsys):
    members = {}
    for n in range(12):
        members |= {f"{n}.bin": bytes([n]) * 700_000, f"{n}.cls": str(n), f"{n}.txt": "a" * 9000}
    size = write_tar(data / "large.tar", members).stat().st_size
    assert main(["index", f"{server.url}/large.tar", "--json"]) == 0
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert result["bytes_read"] == sum(server.tar_reads()) - 1 < size / 15
    assert result["bytes_read"] + result["bytes_skipped"] == size
    dataset = pyshard.ShardDataset(f"{server.url}/large.tar", FIELDS)
    assert [sample["data"] for sample in dataset] == [members[f"{n}.bin"] for n in range(12)]

    server.forget()
    assert len(opened(f"{server.url}/{PATTERN}")) == COUNT
    assert len(server.requests) <= 6 * 4
    assert sum(server.tar_reads()) < 1.01 * (total_bytes(data) - size)


@pytest.mark.filterwarnings("default")
def test_a_local_index_of_signed_shards_opens_with_their_query(server, tmp_path, capsys):
    server.judge = lambda request: request.query != "sv=1&sig=a%2Bb" and 403
    shards, out = f"{server.url}/{PATTERN}?sv=1&sig=a%2Bb", tmp_path / "out"
    assert main(["index", shards, "--out", str(out)]) == 0
    assert "pass them as query or headers" in capsys.readouterr().err
    assert_whole(opened(out, query="?sv=1&sig=a%2Bb"))
