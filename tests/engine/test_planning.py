"""The work of planning reads grows no faster than the samples."""

import itertools
import os
import sys
import threading

import pyshard
import seams
from shards import write_tar

PACKAGE = os.path.dirname(pyshard.__file__) + os.sep


def lines_run(loader):
    """The lines that an epoch runs anywhere in pyshard. Unlike time, they hardly vary."""
    lines = itertools.count()

    def count_line(*_):
        next(lines)
        return count_line

    def on_call(frame, *_):
        return count_line if frame.f_code.co_filename.startswith(PACKAGE) else None

    previous = sys.gettrace(), threading.gettrace()
    sys.settrace(on_call)
    threading.settrace(on_call)
    try:
        assert sum(1 for _ in loader) == len(loader)
    finally:
        sys.settrace(previous[0])
        threading.settrace(previous[1])
    return next(lines)


def test_ten_times_the_samples_in_one_window_take_ten_times_the_work(tmp_path, monkeypatch):
    dataset = pyshard.ShardDataset(
        write_tar(tmp_path / "a.tar", {f"{n}.cls": "1" for n in range(8000)}), ["cls"]
    )
    fetches = seams.record_native(monkeypatch, "Fetch")
    small, large = (
        lines_run(pyshard.Loader(dataset.subset(range(size)), 8, shuffle=pyshard.Blocks()))
        for size in (800, 8000)
    )
    assert len(fetches) == 2  # Each epoch was read ahead, as one window.
    assert 5 * small < large < 11 * small
