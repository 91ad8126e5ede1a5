"""Shards behind HTTP: what is read, and how much is downloaded."""

import json
import os
import pickle
from pathlib import Path

import pytest
from remoting import (
    BLOCKS,
    COUNT,
    FIELDS,
    PATTERN,
    assert_whole,
    checked,
    epoch,
    opened,
    payload,
    total_bytes,
    write_shard,
)
from server import Server
from torch.utils.data import DataLoader

import pyshard
from pyshard import ShardError
from pyshard import transforms as T
from seams import importable, main
from shards import USUAL_COLLECTOR, run_script, same, write_tar


def test_the_scan_is_announced_and_cached(server, data):
    with pytest.warns(
        UserWarning, match=f"6 remote shards .* reads up to {total_bytes(data):,} bytes"
    ):
        dataset = pyshard.ShardDataset(f"{server.url}/{PATTERN}", FIELDS)
    assert epoch(dataset) == epoch(opened(data))
    assert list(dataset.shard_counts()) == [f"{server.url}/{n}.tar" for n in range(6)]

    write_shard(data / "2.tar", 2, salt=1)
    server.forget()
    assert opened(f"{server.url}/{PATTERN}")[40]["data"] == payload(40, salt=1)
    assert {name for name, _, size in server.sent if size > 1} == {"2.tar"}


def test_a_published_index_is_copied_once_and_nothing_is_scanned(server, manifest):
    dataset = pyshard.ShardDataset(manifest, FIELDS)
    assert [Path(request.path).suffix for request in server.requests] == [".json", ".idx"]
    assert_whole(dataset)
    server.forget()
    assert len(pyshard.ShardDataset(manifest, FIELDS)) == COUNT
    assert len(server.requests) == 1


def test_a_damaged_copy_of_the_index_is_replaced(manifest):
    opened(manifest)
    (copy,) = Path(os.environ["PYSHARD_CACHE_DIR"]).glob("published-*/*.idx")
    copy.write_bytes(copy.read_bytes()[:-1])
    assert_whole(opened(manifest))


def test_a_lost_segment_means_a_scan(manifest, data):
    next((data / "index").glob("*.idx")).unlink()
    with pytest.warns(UserWarning, match="scanned again: there is no such file"):
        assert_whole(opened(manifest))


def test_an_index_made_from_urls(server, tmp_path, capsys):
    out = tmp_path / "out"
    arguments = ["--out", str(out), "--storage-option", 'headers={"X-Key": "k"}']
    assert main(["index", f"{server.url}/{PATTERN}?sig=SECRET", *arguments]) == 0
    assert all(request.headers["x-key"] == "k" for request in server.requests)
    assert not any(b"SECRET" in path.read_bytes() for path in out.iterdir())
    server.forget()
    dataset = opened(out, cache_dir=tmp_path / "empty")
    assert server.requests == []
    assert_whole(dataset)
    assert main(["index", str(out), "--seek"]) == 1
    assert "needs the shards on a disk" in capsys.readouterr().err


def test_local_shards_load_no_network_library(data, tmp_path):
    script = """
        import sys
        from seams import importable, main

        main(["index", sys.argv[1], "--quiet"])
        print(sorted({"filelock", "fsspec", "http.client", "obstore", "urllib3"} & {*sys.modules}))
    """
    result = run_script(script, data / "*.tar", cwd=tmp_path, env=importable())
    assert result.stdout.splitlines()[-1] == "[]"


def test_images_are_decoded_as_from_a_disk(image_shards, server):
    fields = (pyshard.Image(transform=[T.RandomResizedCrop(24)]), "txt")
    server.folder = image_shards
    with pytest.warns(UserWarning, match="no index"):
        far = pyshard.ShardDataset(f"{server.url}/{{0000..0002}}.tar", fields)
    near = pyshard.ShardDataset(image_shards, fields)
    assert same(*(list(pyshard.Loader(ds, 8, shuffle=BLOCKS)) for ds in (far, near)))
    assert main(["check", f"{server.url}/0000.tar", "--quiet"]) == 0


@pytest.mark.parametrize("world_size", [1, 3])
def test_ranks_download_the_data_once_in_large_reads(server, manifest, data, world_size):
    dataset = opened(manifest)
    ranks = [epoch(dataset, rank=rank, world_size=world_size) for rank in range(world_size)]
    assert sorted(n for rank in ranks for n in rank) == list(range(COUNT))
    assert sum(server.tar_reads()) <= total_bytes(data)
    assert len(server.tar_reads()) <= COUNT / BLOCKS.run * 1.5


def test_unshuffled_ranks_leave_one_anothers_samples_alone(server, manifest, data):
    for rank in range(2):
        assert epoch(opened(manifest), False, rank=rank, world_size=2) == [*range(rank, COUNT, 2)]
    assert sum(server.tar_reads()) <= total_bytes(data)


def test_a_resume_downloads_only_what_is_left(server, manifest):
    loader = pyshard.Loader(opened(manifest), 4, shuffle=BLOCKS)
    first = checked(batch for _, batch in zip(range(17), loader, strict=False))
    state = loader.state_dict()
    loader.close()
    with Server(server.folder) as other:
        resumed = pyshard.Loader(opened(manifest.replace(server.url, other.url)), 4, shuffle=BLOCKS)
        resumed.load_state_dict(state)
        rest = checked(resumed)
    assert sorted(first + rest) == list(range(COUNT))
    assert sum(other.tar_reads()) <= sum(len(payload(n)) + 3072 for n in rest)


def test_reading_ahead_is_bounded(server, manifest, data):
    dataset = opened(manifest, read_ahead_mb=0.3)
    loader = pyshard.Loader(dataset, 2, shuffle=BLOCKS, prefetch_batches=1)
    with pytest.warns(UserWarning, match="over half of read_ahead_mb=0.3"):
        so_far = [sum(server.tar_reads()) for _ in loader]
    assert all(size <= (step + 2) * 2 * 24_000 + 300_000 for step, size in enumerate(so_far))
    assert sum(server.tar_reads()) > 0.8 * total_bytes(data)


def test_a_global_shuffle_works_and_names_blocks(manifest):
    with pytest.warns(UserWarning, match=r"slow. Use shuffle=pyshard.Blocks\(\)"):
        assert_whole(opened(manifest), shuffle=True)


def test_random_access_views_and_sums(server, manifest, data):
    far = opened(manifest)
    assert far["77"]["data"] == payload(77)
    assert checked([far[[5, 6, 6, 100]]]) == [5, 6, 6, 100]
    mixed = opened([data / "0.tar", f"{server.url}/1.tar"])
    total = mixed + far.subset(range(40, 80)) + opened(data).subset(range(80, COUNT))
    assert_whole(pickle.loads(pickle.dumps(total)))


def test_a_bad_sample_is_replaced(server, data):
    content = (data / "0.tar").read_bytes()
    at = content.index(b"3.cls") + 512
    (data / "0.tar").write_bytes(content[:at] + b"x" + content[at + 1 :])
    with pytest.warns(UserWarning, match="no index"):
        dataset = pyshard.ShardDataset(f"{server.url}/0.tar", FIELDS, on_error="replace")
    assert epoch(dataset, False)[:5] == [0, 1, 2, 4, 4]


@pytest.mark.usefixtures("_forked")
def test_a_loaders_workers_share_its_downloads(server, manifest, data):
    dataset = opened(manifest)
    assert epoch(dataset, num_workers=2) == epoch(opened(data))
    assert len(server.tar_reads()) <= COUNT / BLOCKS.run * 1.5
    server.always = 404
    loader = pyshard.Loader(dataset, 4, num_workers=2)
    with pytest.raises(FileNotFoundError, match=r"0\.tar: sample '0': there is no such file"):
        next(iter(loader))
    loader.close()


def test_a_spawned_worker_that_cannot_open_the_index(server, manifest, start_workers_by):
    start_workers_by("spawn")
    loader = pyshard.Loader(opened(manifest), 4, num_workers=1)
    server.always = 404
    with pytest.raises(pyshard.ShardError) as raised:
        next(iter(loader))
    assert raised.value.shard.endswith("/pyshard-index.json")
    loader.close()


@pytest.mark.parametrize("iterable", [False, True])
def test_forked_workers_download_for_themselves(manifest, iterable):
    dataset = opened(manifest)
    if iterable:
        dataset = pyshard.IterableShardDataset(dataset, 8)
    options = {"collate_fn": pyshard.collate, "multiprocessing_context": "fork", "timeout": 30}
    assert checked(DataLoader(dataset, 8, num_workers=2, **options)) == list(range(COUNT))


def test_leaving_in_mid_download_is_quick_and_silent(server, manifest, tmp_path):
    server.seconds_per_64_kb = 0.1
    script = """
        import sys, pyshard
        dataset = pyshard.ShardDataset(sys.argv[1], ("bin",))
        batches = iter(pyshard.Loader(dataset, 1, shuffle=pyshard.Blocks(run=20, window=1)))
        next(batches)
    """
    assert run_script(script, manifest, cwd=tmp_path, env=USUAL_COLLECTOR, timeout=30).stderr == ""


def test_a_counts_file_and_its_signature_lead_to_the_shards(server, data):
    (data / "counts.json").write_text(json.dumps({f"{n}.tar": 20 for n in range(6)}))
    assert_whole(opened(f"{server.url}/counts.json?sv=1&sig=a%2Bb"))
    assert {request.query for request in server.requests} == {"sv=1&sig=a%2Bb"}


def test_a_new_signature_is_the_same_shard_and_another_query_is_not(server):
    opened(f"{server.url}/0.tar?X-Amz-Signature=1&id=1")
    server.forget()
    opened(f"{server.url}/0.tar?X-Amz-Signature=2&id=1")
    assert server.tar_reads() == [1]
    opened(f"{server.url}/0.tar?X-Amz-Signature=2&id=2")
    assert sum(server.tar_reads()) > 400_000


def test_a_password_in_the_url(server):
    dataset = opened(server.url.replace("//", "//me:p%40ss@") + "/0.tar")
    assert {request.headers["authorization"] for request in server.requests} == {
        "Basic bWU6cEBzcw=="
    }
    assert list(dataset.shard_counts()) == [f"{server.url}/0.tar"]


@pytest.mark.parametrize("where", ["local", "remote"])
def test_a_listing_never_runs_a_command(server, data, tmp_path, where):
    command = f"pipe:touch {tmp_path}/made"
    (data / "counts.json").write_text(json.dumps({command: 1}))
    path = data / "index" / "pyshard-index.json"
    path.write_text(path.read_text().replace("../0.tar", command))
    for name in ("counts.json", "index/pyshard-index.json"):
        with pytest.raises(ShardError, match="run only when you pass them yourself"):
            opened(data / name if where == "local" else f"{server.url}/{name}")
    assert not (tmp_path / "made").exists()


def test_a_remote_listing_stays_on_its_host(server, data):
    with Server(data) as other:
        (data / "counts.json").write_text(json.dumps({f"{other.url}/0.tar": 20}))
        with pytest.raises(ShardError, match="would be sent your credentials"):
            opened(f"{server.url}/counts.json", headers={"Authorization": "secret"})
        assert other.requests == []
        assert len(opened(data / "counts.json")) == 20


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("*.tar", "HTTP cannot list"),
        ("", "HTTP cannot list"),
        ("empty.tar", "the file is empty"),
        ("cut.tar", "cut short"),
    ],
)
def test_mistakes(server, data, name, cause):
    (data / "empty.tar").touch()
    (data / "cut.tar").write_bytes((data / "0.tar").read_bytes()[:30_000])
    with pytest.raises(ShardError, match=cause):
        opened(f"{server.url}/{name}")


@pytest.mark.parametrize(
    "options", [{"connections": 0}, {"timeout_seconds": "1"}, {"disk_cache_gb": -1}, {"headers": 1}]
)
def test_wrong_options_are_named(data, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        opened(data, **options)


@pytest.mark.parametrize("shuffle", [False, True])
def test_buckets_download_only_their_samples(server, data, shuffle):
    write_tar(data / "small.tar", {f"{n}.bin": bytes(8000) for n in range(600)})
    main(["index", str(data / "small.tar"), "--out", str(data / "small"), "--quiet"])
    dataset = pyshard.ShardDataset(f"{server.url}/small/pyshard-index.json", ("bin",))
    source = pyshard.buckets(dataset.subset(range(0, 600, 3)), [n % 2 for n in range(200)])
    server.forget()
    for rank in range(2):
        loader = pyshard.Loader(source, 10, shuffle=shuffle, rank=rank, world_size=2)
        assert sum(len(batch[0]) for batch in loader) == 100
    assert 1 <= sum(server.tar_reads()) / (200 * 8000) < 1.1
