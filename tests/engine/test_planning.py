"""The work of planning reads grows no faster than the samples."""

import sys

import pyshard
from shards import write_tar


def lines_run(batches):
    """Of the read-ahead. Unlike time, their number is the same on every run."""
    count = 0

    def trace(frame, *_):
        nonlocal count
        count += 1
        return trace if frame.f_code.co_filename.endswith("read_ahead.py") else None

    sys.settrace(trace)
    try:
        assert sum(1 for _ in batches) == len(batches)
    finally:
        sys.settrace(None)
    return count


def test_ten_times_the_samples_in_one_window_take_ten_times_the_work(tmp_path):
    dataset = pyshard.ShardDataset(
        write_tar(tmp_path / "a.tar", {f"{n}.cls": "1" for n in range(8000)}), ["cls"]
    )
    small, large = (
        lines_run(pyshard.Loader(dataset.subset(range(size)), 8, shuffle=pyshard.Blocks()))
        for size in (800, 8000)
    )
    assert large < 11 * small
