"""Loader.stats()."""

import multiprocessing
import re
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
    effort = seams.Timings(8, 4.0, reading, python_seconds=python, threads=4)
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


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.usefixtures("_forked")
def test_python_that_competes_with_the_training_loop(augmented, monkeypatch, caplog, workers):
    seams.patch(
        monkeypatch, SLOW_PYTHON_WARNING_SECONDS=0, LARGE_GIL_SHARE=0, cpus_for_workers=lambda: 8
    )
    ready = multiprocessing.Semaphore(0)

    def tokenize(samples):
        start = time.thread_time()
        while time.thread_time() < start + 0.02:
            pass
        ready.release()

    loader = pyshard.Loader(augmented, 10, collate_fn=tokenize, num_workers=workers)
    for step, _ in enumerate(loader):
        for _ in range((2, 1, 1, 1, 0)[step]):  # A step ends only when the next batch is ready.
            ready.acquire(timeout=60)
        time.sleep(0.2 * (step == 0))
    assert (0 < loader.stats()["gil_share"] < 0.5) == (workers == 0)
    advice = r"runs Python \(tokenize\) in the training process for \d+% .* num_workers=2"
    assert len(re.findall(advice, caplog.text)) == (workers == 0)
