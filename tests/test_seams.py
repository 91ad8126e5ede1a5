"""The tests' access to private names, in seams.py."""

import pytest

import seams


def test_every_seam_exists():
    for name in seams.LOCATIONS:
        getattr(seams, name)


@pytest.mark.parametrize("location", ["pyshard:gone", "pyshard.gone:name", "pyshard:Loader.gone"])
def test_a_missing_seam_cannot_be_read_or_patched(monkeypatch, location):
    monkeypatch.setitem(seams.LOCATIONS, "moved", location)
    with pytest.raises(seams.MissingSeam, match="Update tests/seams"):
        _ = seams.moved
    with pytest.raises(seams.MissingSeam):
        seams.patch(monkeypatch, moved=1)
    with pytest.raises(seams.MissingSeam):
        seams.patch_process(moved=1)
