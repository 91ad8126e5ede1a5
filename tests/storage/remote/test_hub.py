"""The Hugging Face Hub, on a stand-in."""

import multiprocessing
import os
import shutil

import pytest
from remoting import COUNT, PATTERN, assert_whole, epoch, opened, scanning, write_shard
from server import Server

import pyshard
import seams
from pyshard import ShardError
from seams import main
from shards import write_tar

HUB = "hf://datasets/me/data"
MANIFEST = "index/pyshard-index.json"


@pytest.fixture
def hub(server):
    return server.hub


@pytest.fixture(params=["hf", "resolve"])
def root(request, server):
    return HUB if request.param == "hf" else f"{server.url}/datasets/me/data/resolve/main"


@pytest.mark.parametrize(
    "shards",
    ["", "/*.tar", "/**/*.tar", f"@refs/pr/1/{PATTERN}", "@refs%2Fpr%2F1/", "/index"],
)
def test_every_way_to_name_shards(server, shards):
    dataset = opened(f"{HUB}{shards}")
    assert len(dataset) == COUNT
    assert dataset[COUNT - 1]["label"] == COUNT - 1


@pytest.mark.parametrize(
    "pattern", ["*.tar", "**/*.tar", "**", "s**/?.tar", "*/[!1].tar", ".*/*.tar", "**/.*.tar"]
)
def test_a_remote_glob_matches_what_a_local_one_does(server, data, pattern):
    for name in ["0", "._0", "sub/1", "sub/2", "sub/.3", "sub/deep/4", ".git/5", ".git/.6"]:
        write_tar(data / "tree" / f"{name}.tar", {"a.cls": "0", "a.bin": b""})
    remote, local = (opened(f"{root}/tree/{pattern}").shard_counts() for root in (HUB, data))
    assert [name.replace(HUB, str(data)) for name in remote] == list(local)


@pytest.mark.parametrize("shards", ["", "/*"])
def test_an_unfinished_upload_is_refused(server, data, shards):
    (data / "5.tar").rename(data / "5.tar.part")
    with pytest.raises(ShardError, match=r"unfinished or misnamed, such as .*5\.tar\.part"):
        opened(HUB + shards)


def test_the_hub_is_asked_once_a_shard_until_a_signature_expires(hub, root):
    dataset = opened(f"{root}/{MANIFEST}")
    hub.asked.clear()
    assert_whole(dataset)
    assert hub.asked == {"resolvers": 6}
    hub.skipped_seconds = hub.signed_seconds
    assert_whole(dataset)
    assert_whole(dataset)
    assert hub.asked == {"resolvers": 12}


def one_rank(rank, results):
    with scanning():
        dataset = pyshard.ShardDataset(f"{HUB}/many/*.tar", ("cls",))
    loader = pyshard.Loader(dataset, 64, shuffle=pyshard.Blocks(run=1), rank=rank, world_size=8)
    results.put([label for (labels,) in loader for label in labels.tolist()])


@pytest.mark.slow
@pytest.mark.timeout(110)
def test_eight_ranks_on_1024_shards_stay_within_the_anonymous_limit(hub, data):
    for n in range(1024):
        write_tar(data / "many" / f"{n}.tar", {f"{n}.cls": str(n)})
    hub.page, context = 1000, multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [context.Process(target=one_rank, args=(n, results), daemon=True) for n in range(8)]
    for rank in ranks:
        rank.start()
    assert sorted(n for _ in ranks for n in results.get(timeout=100)) == list(range(1024))
    assert hub.refused == 0
    assert hub.asked["api"] == 8 * 2
    assert 1024 <= hub.asked["resolvers"] < 1024 + 8


def test_a_new_commit_is_seen_at_once_by_the_next_run(hub, data):
    assert_whole(opened(f"{HUB}/{PATTERN}"))
    for number in range(6):
        write_shard(data / f"{number}.tar", 5 - number)
    hub.commit = "1" * 40
    assert epoch(opened(f"{HUB}/{PATTERN}"), False)[::20] == [100, 80, 60, 40, 20, 0]


def test_signatures_are_kept_private_and_out_of_the_cache(hub, tmp_path):
    hub.signature, hub.token = "SECRET", "hf_SECRET"
    assert_whole(opened(HUB, tmp_path / "cache", token=hub.token, disk_cache_gb=1))
    private = tmp_path / f"pyshard-{os.getuid()}"
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert "SECRET" not in str(path)
        assert (b"SECRET" in path.read_bytes()) == (path.parent == private and not path.suffix)
        assert b"hf_SECRET" not in path.read_bytes()
    assert private.stat().st_mode & 0o777 == 0o700

    shutil.rmtree(private)
    private.mkdir(0o755)
    assert_whole(opened(HUB, token=hub.token))
    assert list(private.iterdir()) == []


def test_a_spent_limit_is_waited_out(hub, monkeypatch, caplog):
    seams.tolerate_slow_replies(monkeypatch)
    hub.window_starts_when_spent = True
    hub.limits["resolvers"], hub.window_seconds = 4, 1.5
    assert_whole(opened(f"{HUB}/{PATTERN}", timeout_seconds=0.8))
    assert 0 < hub.refused <= 2
    assert "429 Too Many Requests; waiting" in caplog.text


@pytest.mark.timeout(10)
def test_the_threads_behind_a_silent_hub_do_not_each_wait_it_out(server):
    server.always = "stall"
    with pytest.raises(ShardError, match="sent nothing for too long"):
        opened(f"{HUB}/{{0..63}}.tar", timeout_seconds=1)


def test_a_mirror_gives_every_page_itself(hub, data):
    with Server(data) as real:
        hub.linked_url = real.url
        assert len(opened(HUB)) == COUNT
    assert real.requests == []


@pytest.mark.parametrize("where", ["option", "environment", "file", "true", "header"])
def test_the_token_goes_to_the_hub_alone(hub, root, data, tmp_path, monkeypatch, where):
    hub.token = "hf_dummy"
    with pytest.raises(ShardError, match=r"401.*HF_TOKEN"):
        opened(f"{root}/{PATTERN}")
    if where in ("environment", "true"):
        monkeypatch.setenv("HF_TOKEN", hub.token)
    if where == "file":
        (tmp_path / "hub").mkdir()
        (tmp_path / "hub" / "token").write_text(f"{hub.token}\n")
    options = {
        "option": {"token": f"{hub.token}\n"},
        "true": {"token": True},
        "header": {"headers": {"Authorization": f"Bearer {hub.token}"}},
    }
    with Server(data) as storage:
        hub.storage_url = storage.url
        assert_whole(opened(f"{root}/{PATTERN}", **options.get(where, {})))
    assert storage.requests
    assert not any("authorization" in request.headers for request in storage.requests)


def test_a_token_that_is_renewed_is_taken_up(hub, tmp_path):
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub" / "token").write_text("hf_old")
    hub.token = "hf_old"
    dataset = opened(HUB)
    hub.token = hub.signature = "hf_new"
    (tmp_path / "hub" / "token").write_text(hub.token)
    assert_whole(dataset)


@pytest.mark.parametrize(("token", "status"), [(False, 401), ("hf_stranger", 403)])
def test_a_gated_dataset_says_so(hub, token, status):
    hub.token, hub.is_gated = "hf_member", True
    with pytest.raises(ShardError, match=f"{status}.*gated: accept its terms"):
        opened(HUB, token=token)
    assert len(opened(HUB, token=hub.token)) == COUNT


def test_an_index_in_a_local_folder_leads_to_the_hub(server, root, tmp_path):
    shards = f"{root}/{PATTERN}" + ("" if root == HUB else "?download=true")
    assert main(["index", shards, "--out", str(tmp_path / "out"), "--quiet"]) == 0
    server.forget()
    dataset = opened(tmp_path / "out", tmp_path / "empty")
    assert server.requests == []
    assert_whole(dataset)


def test_the_hubs_faults(server, data):
    server.faults = [429, 503]
    dataset = opened(HUB)
    shutil.copy(data / "1.tar", data / "0.tar")
    server.hub.signature = "second"
    with pytest.raises(ShardError, match="has changed"):
        dataset[0]
    with pytest.raises(FileNotFoundError, match="me/other"):
        opened("hf://datasets/me/other/0.tar")
    with pytest.raises(ShardError, match="expected hf://datasets/OWNER/NAME"):
        pyshard.ShardDataset("hf://me/data/0.tar")
