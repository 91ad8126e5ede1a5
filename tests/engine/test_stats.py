"""Loader.stats()."""

import time

import pytest

import pyshard
import seams


@pytest.mark.parametrize(
    ("reading", "python", "away", "limit"),
    [(0.1, 0.1, 0, "decoding"), (2, 0.1, 0, "reading"), (2, 1.5, 0, "python"), (2, 1.5, 11, None)],
)
def test_the_limit(reading, python, away, limit):
    stats = seams.Stats()
    effort = seams.Timings(8, 4.0, reading, 0, python, threads=4)
    stats.add(8, effort, waited=100, away=None)
    assert stats.as_dict()["limit"] is None
    stats.add(8, effort, waited=1, away=away)
    assert stats.as_dict()["limit"] == limit


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.usefixtures("_forked")
def test_each_stage_is_counted(augmented, workers):
    def collate(samples):
        time.sleep(0.01)
        return pyshard.collate(samples)

    loader = pyshard.Loader(augmented, 10, collate_fn=collate, num_workers=workers)
    list(loader)
    stats = loader.stats()
    assert (stats["batches"], stats["samples"], stats["replaced"]) == (5, 46, 0)
    assert stats["python_seconds"] >= 0.05
    assert all(stats[f"{stage}_seconds"] > 0 for stage in ("wait", "read", "decode"))


def test_a_failed_batch_is_not_counted(augmented):
    loader = pyshard.Loader(augmented, 10, collate_fn=lambda samples: 1 / (len(samples) - 6))
    with pytest.raises(ZeroDivisionError):
        list(loader)
    assert (loader.stats()["batches"], loader.stats()["samples"]) == (4, 40)
