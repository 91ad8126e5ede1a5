"""Filters over remote shards."""

from remoting import COUNT, epoch, opened

import pyshard


def test_a_filter_reads_ahead_and_notices_an_edit(server, manifest):
    view = opened(manifest).filter(lambda n: n % 2, "cls", cache_key="odd")
    assert 0 < len(server.requests) < COUNT / 3  # For the pass itself and three spot checks.
    assert sorted(epoch(view)) == list(range(1, COUNT, 2))
    assert len(opened(manifest).filter(lambda n: n % 3, "cls", cache_key="odd")) == COUNT * 2 // 3
    assert len(view.filter("7".__eq__, pyshard.Key())) == 1
