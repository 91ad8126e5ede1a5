"""What the tests of pyshard.compat share."""

import numpy as np
import PIL.Image
import pytest
import torch
import webdataset

from pyshard import compat

PACKAGES = compat, webdataset
IS_OLD = not hasattr(webdataset.cache, "FileCache")
MARKS = [
    pytest.mark.timeout(60),
    pytest.mark.filterwarnings("ignore:This DataLoader will", "ignore:.*shardshuffle"),
]


def assert_alike(ours, theirs, tolerance=0.0):
    assert type(ours) == type(theirs)  # noqa: E721  The type of a lazy image only equals Pillow's.
    if isinstance(theirs, PIL.Image.Image):
        assert (ours.mode, ours.info) == (theirs.mode, theirs.info)
        ours, theirs = np.array(ours), np.array(theirs)
    if isinstance(theirs, dict):
        # Only newer versions of webdataset add this key.
        assert ours.keys() - {"__local_path__"} == theirs.keys() - {"__local_path__"}
        for name in theirs:
            assert_alike(ours[name], theirs[name], tolerance)
    elif isinstance(theirs, (list, tuple)):
        assert len(ours) == len(theirs)
        for mine, other in zip(ours, theirs, strict=True):
            assert_alike(mine, other, tolerance)
    elif isinstance(theirs, (np.ndarray, torch.Tensor)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert np.allclose(ours, theirs, rtol=0, atol=tolerance)
    else:
        assert ours == theirs


def on_consumers(monkeypatch, ranks, workers, work):
    """Return `work(rank)` for each worker of each rank. Both packages read these variables."""
    results = []
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", str(ranks))
        for rank in range(ranks):
            patch.setenv("RANK", str(rank))
            results.append([])
            for worker in range(workers or 1):
                if workers:
                    patch.setenv("NUM_WORKERS", str(workers))
                    patch.setenv("WORKER", str(worker))
                results[-1].append(work(rank))
    return results


def on_ranks(monkeypatch, ranks, work):
    return [result for (result,) in on_consumers(monkeypatch, ranks, 0, work)]


def numbers(value):
    """Return the integers in nested lists, tuples, arrays and tensors, in order."""
    if isinstance(value, (list, tuple)) or getattr(value, "ndim", 0):
        return [number for item in value for number in numbers(item)]
    return [int(value)]


def labelled(urls, wds=compat, **options):
    return wds.WebDataset(urls, **options).decode().to_tuple("cls")
