"""A failed read is a ReadError wherever it is raised, and a bad sample never is."""

import pickle

import pytest
import torch

import pyshard
from pyshard import ReadError, ShardError, compat
from shards import write_tar

pytestmark = [
    pytest.mark.usefixtures("_forked"),
    pytest.mark.filterwarnings("ignore:.*remote shards have no index"),
]


def from_data_loader(dataset):
    batches = iter(torch.utils.data.DataLoader(dataset, num_workers=1, timeout=30))
    try:
        return list(batches)
    finally:
        batches._shutdown_workers()  # Left to the garbage collector, this takes five seconds.


CONSUMERS = {
    "indexing": lambda dataset: [dataset[0]],
    "threads": lambda dataset: pyshard.Loader(dataset, 1),
    "workers": lambda dataset: pyshard.Loader(dataset, 1, num_workers=1),
    "DataLoader": from_data_loader,
}


def error_of(consume, *arguments):
    with pytest.raises(ShardError) as caught:
        list(consume(*arguments))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.cause) == (caught.type, caught.value.cause)
    return copy


@pytest.mark.parametrize("consume", CONSUMERS.values(), ids=CONSUMERS)
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_failed_read_differs_from_a_bad_sample(data, server, consume, is_remote):
    path = write_tar(data / "bad.tar", {"0.cls": "not a number"})
    dataset = pyshard.ShardDataset(f"{server.url}/bad.tar" if is_remote else path, ("cls",))
    assert not isinstance(error_of(consume, dataset), ReadError)
    path.write_bytes(b"")
    server.always = 403
    assert isinstance(error_of(consume, dataset), ReadError)


def test_a_failure_while_opening(server):
    server.always = 403
    for shard in (f"{server.url}/0.tar", "pipe:false", "absent.tar"):
        assert isinstance(error_of(pyshard.ShardDataset, shard), ReadError)


def test_a_failed_read_in_a_transform_is_not_replaced(data):
    other = pyshard.ShardDataset(data / "1.tar", ("cls",))
    (data / "1.tar").write_bytes(b"")
    options = {"transform": lambda _: other[0], "on_error": "replace"}
    dataset = pyshard.ShardDataset(data / "0.tar", ("cls",), **options)
    assert isinstance(error_of(pyshard.Loader, dataset, 1), ReadError)


@pytest.mark.parametrize("is_remote", [False, True])
def test_compat(data, server, is_remote):
    url = f"{server.url}/index/pyshard-index.json" if is_remote else f"{data}/0.tar"
    dataset = compat.WebDataset(url, shardshuffle=False).with_length()
    (data / "0.tar").unlink()
    assert isinstance(error_of(iter, dataset), ReadError)


@pytest.mark.parametrize("url", ["absent.tar", "pipe:exec >&-; sleep 0.1; false"])
def test_a_stream_of_compat_fails_with_an_os_error_too(url):
    error = error_of(iter, compat.WebDataset(url, shardshuffle=False))
    assert isinstance(error, ReadError)
    assert isinstance(error, OSError)
