"""The advice of pyshard.compat about ranks and loaders leads to the right samples and lengths."""

from pathlib import Path

import pytest
from advising import STRICT, quoted_options, refused
from torch.utils.data import DataLoader, IterableDataset

from shards import numbered_shards

pytest.importorskip("webdataset")
wds = pytest.importorskip("pyshard.compat")
pytestmark = STRICT


@pytest.fixture
def shards():
    return list(map(str, numbered_shards(Path(), [2, 2])))


def pipeline(shards, **options):
    return wds.WebDataset(shards, shardshuffle=False, **options).map(lambda s: int(s["cls"]))


def test_a_pipeline_that_accelerate_would_split_again(shards, monkeypatch):
    accelerate = pytest.importorskip("accelerate")

    def prepared(rank, **options):
        monkeypatch.setenv("RANK", str(rank))
        loader = DataLoader(pipeline(shards, **options), 1)
        loader = accelerate.data_loader.prepare_data_loader(
            loader, num_processes=2, process_index=rank
        )
        return [int(label) for label in loader]

    accelerate.Accelerator(cpu=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    message = refused(lambda: prepared(0, nodesplitter=wds.split_by_node), "remove split_by_node")
    options = quoted_options(message, r"pass (nodesplitter=\w+)")
    assert [prepared(rank, **options) for rank in range(2)] == [[0, 2], [1, 3]]


def test_the_length_of_resampled_shards(shards):
    def create():
        return pipeline(shards[:1], resampled=True).slice(4)

    refused(create().with_length, "with_length(n)")
    assert (len(sized := create().with_length(4)), list(sized)) == (4, [0, 1, 0, 1])


def test_the_length_of_another_dataset():
    class Numbers(IterableDataset):
        def __iter__(self):
            return iter(range(3))

    refused(wds.WebLoader(Numbers(), None).with_length, "call with_length(n)")
    sized = wds.WebLoader(Numbers(), None).with_length(3)
    assert (len(sized), list(sized)) == (3, [0, 1, 2])
