"""Reading ahead from local shards."""

import os

import pytest

import pyshard
import seams
from shards import numbered_shards, same


@pytest.fixture
def fetches(monkeypatch):
    """The native objects that read ahead, one for each group of samples."""
    return seams.record_native(monkeypatch, "Fetch")


def pretend(monkeypatch, reading_share, slow_share):
    """Make each batch of 8 report these shares of time spent reading, and of slow reads."""
    timings = 1.0, reading_share, 8 * slow_share, 0, 0
    monkeypatch.setattr(seams.core.BatchJob, "timings", lambda job: timings)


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
    assert sum(fetch.reads() for fetch in fetches) <= 21
    assert sum(fetch.size() for fetch in fetches) < path.stat().st_size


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
