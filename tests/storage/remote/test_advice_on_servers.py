"""The advice about remote shards leads to the right samples."""

import gzip
import re
import shlex

from remoting import (
    BLOCKS,
    COUNT,
    EACH,
    FIELDS,
    PATTERN,
    assert_whole,
    epoch,
    opened,
    scanning,
    write_shard,
)
from server import Server

import pyshard
from advice.advising import STRICT, quoted, refused, warned
from seams import main

pytestmark = STRICT
FIRST = list(range(EACH))


def test_a_folder_on_a_web_server(server, manifest):
    refused(lambda: opened(f"{server.url}/*.tar"), "a brace pattern", "pyshard-index.json")
    assert_whole(opened(f"{server.url}/{PATTERN}"))
    assert_whole(opened(manifest))


def test_a_global_shuffle(manifest):
    message = warned(lambda: epoch(opened(manifest), shuffle=True), "Use shuffle=")
    assert_whole(opened(manifest), shuffle=quoted(message, r"Use shuffle=(\S+)"))


def test_a_window_that_is_larger_than_the_read_ahead(manifest):
    blocks = pyshard.Blocks(run=EACH, window=6)
    warned(lambda: epoch(opened(manifest, read_ahead_mb=1), blocks), "Raise read_ahead_mb")
    assert_whole(opened(manifest, read_ahead_mb=16), shuffle=blocks)
    assert_whole(opened(manifest, read_ahead_mb=1), shuffle=pyshard.Blocks(run=2, window=2))


def test_shards_without_an_index(server, manifest):
    shards = f"{server.url}/{PATTERN}"
    warned(lambda: pyshard.ShardDataset(shards, FIELDS), "open its pyshard-index.json")
    assert_whole(pyshard.ShardDataset(manifest, FIELDS))


def test_a_published_shard_that_has_changed(data, manifest):
    write_shard(data / "0.tar", 6)
    message = refused(lambda: epoch(opened(manifest)), "if its index was published")
    command = shlex.split(re.search("`pyshard (.*)`", message)[1])
    assert main([*command, str(data / "index"), str(data), "--quiet"]) == 0
    assert sorted(epoch(opened(manifest))) == list(range(EACH, COUNT + EACH))


def test_a_compressed_shard(data, server):
    (data / "a.tar").write_bytes(gzip.compress((data / "0.tar").read_bytes(), 1))
    refused(lambda: opened(f"{server.url}/a.tar"), "Rename it", "a pipe: command")
    assert sorted(epoch(opened(f"pipe:cat {data / 'a.tar'}"))) == FIRST
    (data / "a.tar").rename(data / "a.tar.gz")
    url = f"{server.url}/a.tar.gz"
    refused(lambda: epoch(opened(url, disk_cache_gb=1e-4)), "increase that in storage_options")
    assert sorted(epoch(opened(url, disk_cache_gb=1))) == FIRST


def test_a_disk_cache_that_cannot_be_written(data, manifest, tmp_path):
    def load(folder):
        assert_whole(opened(manifest, disk_cache_gb=1, disk_cache_dir=folder), shuffle=BLOCKS)

    warned(lambda: load(data / "0.tar/cache"), "set disk_cache_dir in storage_options")
    load(tmp_path / "writable")


def test_a_private_certificate_authority(data, authority):
    pem, context = authority
    with Server(data, context) as server:
        url = f"{server.url}/0.tar"
        refused(lambda: opened(url), "PEM file as ca_file in storage_options")
        assert sorted(epoch(opened(url, ca_file=pem))) == FIRST


def test_urls_that_differ_only_in_their_signatures(server):
    first, second = (f"{server.url}/0.tar?sig={n}" for n in "ab")
    parameter = re.search(r"such as (\S+)", refused(lambda: opened([first, second])))[1]
    assert sorted(epoch(opened([first, second + parameter]))) == sorted(FIRST * 2)


def test_a_password_with_reserved_characters(server):
    def url(password):
        return server.url.replace("//", f"//user:{password}@") + "/0.tar"

    message = refused(lambda: opened(url("a/b?c#d")))
    escapes = str.maketrans(dict(re.findall(r"(\S) as (%\w\w)", message)))
    assert sorted(epoch(opened(url("a/b?c#d".translate(escapes))))) == FIRST
    assert server.requests[-1].headers["authorization"] == "Basic dXNlcjphL2I/YyNk"


def test_a_misspelt_option(manifest):
    name = quoted(refused(lambda: opened(manifest, conections=2)), r"did you mean (\S+)\?")
    assert_whole(opened(manifest, **{name: 2}))


def test_an_index_of_urls_with_a_query(server, tmp_path, capsys):
    server.judge = lambda request: None if request.query == "sig=a&v=1" else 403
    out = "--out", str(tmp_path / "published"), "--quiet"
    with scanning():
        assert main(["index", f"{server.url}/0.tar?sig=a&v=1", *out]) == 1
        assert "pass it as --storage-option query=..." in capsys.readouterr().err
        query = "--storage-option", "query=sig=a&v=1"
        assert main(["index", f"{server.url}/0.tar", *query, *out]) == 0
    dataset = opened(tmp_path / "published/pyshard-index.json", query="sig=a&v=1")
    assert sorted(epoch(dataset)) == FIRST
