"""Filters over remote shards."""

import gzip

import pytest
from remoting import COUNT, epoch, opened, scanning

import pyshard
from shards import tar_bytes


def test_a_filter_reads_ahead_and_notices_an_edit(server, manifest):
    view = opened(manifest).filter(lambda n: n % 2, "cls", cache_key="odd")
    assert 0 < len(server.requests) < COUNT / 3  # For the pass itself and three spot checks.
    assert sorted(epoch(view)) == list(range(1, COUNT, 2))
    assert len(opened(manifest).filter(lambda n: n % 3, "cls", cache_key="odd")) == COUNT * 2 // 3
    assert len(view.filter("7".__eq__, pyshard.Key())) == 1


@pytest.mark.parametrize("order", [range(60), [7 * n % 60 for n in range(60)]])
def test_checks_download_at_most_one_compressed_shard(data, server, tmp_path, order):
    for shard in range(6):
        members = {f"{n}.json": f'{{"n": {n}}}' for n in range(10 * shard, 10 * shard + 10)}
        (data / f"{shard}.tar.gz").write_bytes(gzip.compress(tar_bytes(members)))
    field = pyshard.Json(path="n", default=0)

    def downloads(name, use):
        with scanning():
            dataset = pyshard.ShardDataset(
                f"{server.url}/{{0..5}}.tar.gz",
                [field],
                storage_options={"disk_cache_dir": tmp_path / name},
            )
        use(dataset.subset(order))
        return len(list((tmp_path / name).glob("remote-v1/whole/[0-9a-f]*")))

    def select(view):
        assert view.values(field).tolist() == list(order)
        assert len(view.filter(lambda n: n % 2, field, cache_key="odd")) == 30

    assert downloads("first", select) == 6
    assert downloads("opened", len) == 0
    assert downloads("cached", select) == 1
    with pytest.warns(UserWarning, match="60 of 60 samples get the default"):
        downloads("misspelt", lambda view: view.values(pyshard.Json(path="m", default=0)))
