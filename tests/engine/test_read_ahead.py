"""Reading ahead from local shards."""

import os

import pytest

import pyshard
from pyshard._engine import read_ahead as _read_ahead
from pyshard._engine.batch import Batch, Timings
from shards import numbered_shards, same


@pytest.fixture
def fetches(monkeypatch):
    """The reads and the bytes of each stretch that is started."""
    started, start = [], _read_ahead.Fetch.start

    def note(self, *arguments):
        started.append((self.native.reads(), self.size))
        return start(self, *arguments)

    monkeypatch.setattr(_read_ahead.Fetch, "start", note)
    return started


def pretend(monkeypatch, reading_share, slow_share):
    def effort(batch, _):
        size = len(batch.plan.indices)
        return Timings(size, 1.0, reading_share, size * slow_share)

    monkeypatch.setattr(Batch, "timings", effort)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.usefixtures("_forked")
def test_slow_reads_turn_it_on_and_change_no_batch(augmented, monkeypatch, fetches, workers):
    def epoch():
        options = {"samples_per_epoch": 200, "num_workers": workers}
        return list(pyshard.Loader(augmented, 8, shuffle=True, **options))

    for shares in ((0.9, 0.01), (0.1, 0.9)):
        pretend(monkeypatch, *shares)
        expected = epoch()
        assert fetches == []
    pretend(monkeypatch, 0.9, 0.9)
    assert same(epoch(), expected)
    assert fetches != []


def test_a_run_of_blocks_takes_one_read(tmp_path, fetches):
    (path,) = numbered_shards(tmp_path, [1000])
    dataset = pyshard.ShardDataset(path, ("cls", "txt"))
    loader = pyshard.Loader(dataset, 7, shuffle=pyshard.Blocks(run=50, window=4))
    assert sorted(n for labels, _ in loader for n in labels.tolist()) == list(range(1000))
    assert len(fetches) == 5
    assert sum(reads for reads, _ in fetches) <= 21
    assert sum(size for _, size in fetches) < path.stat().st_size


def test_a_failed_read_is_raised_by_its_own_batch(tmp_path):
    paths = numbered_shards(tmp_path, [4, 4, 4])
    dataset = pyshard.ShardDataset(paths, ("cls",))
    os.unlink(paths[1])
    batches = iter(pyshard.Loader(dataset, 1, shuffle=pyshard.Blocks(run=4)))
    labels = []
    for _ in range(12):
        try:
            labels.append(int(next(batches)[0]))
        except FileNotFoundError as error:
            labels.append(error.shard)
    assert sorted(n for n in labels if n != str(paths[1])) == [0, 1, 2, 3, 8, 9, 10, 11]
