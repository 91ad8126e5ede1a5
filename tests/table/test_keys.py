"""Subsets by key."""

import numpy as np
import pytest

import seams
from pyshard import Loader, ShardDataset
from shards import numbered_shards

KEYS = ["000017", "000002", "000017", "000011"]


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    seams.patch(monkeypatch, KEY_CHUNK_SIZE=3)
    return ShardDataset(numbered_shards(tmp_path, [10, 0, 30]), ("cls",))


@pytest.mark.parametrize(
    "form",
    [
        list,
        iter,
        np.array,
        lambda keys: np.array(keys, "S9"),
        lambda keys: np.array(keys, object),
        lambda keys: [key.encode() for key in keys],
    ],
)
def test_keys_keep_their_order_and_repeats(dataset, form):
    view = dataset.subset(form(KEYS))
    assert list(view.keys()) == KEYS
    by_index = dataset.subset([17, 2, 17, 11])
    assert Loader(view, 1).state_dict() == Loader(by_index, 1).state_dict()
    assert not seams.has_key_table(dataset)
    dataset[KEYS[0]]
    assert seams.has_key_table(dataset)


def test_a_set_takes_the_datasets_order(dataset):
    backwards = dataset.subset(range(39, -1, -1))
    assert list(backwards.subset(set(dataset.keys())).keys()) == list(backwards.keys())
    assert list(dataset.subset({33, -1, 8})) == [(8,), (33,), (39,)]
    assert len(dataset.subset(set())) == len(dataset.subset(np.array([], "U3"))) == 0


@pytest.mark.parametrize("dtype", ["u8,u8", ">u8,>u8"])
def test_uids(dataset_of, dtype):
    pairs = [(0, 0), (1, 2**64 - 1), (2**63 + 10, 256)]
    members = {f"{high:016x}{low:016x}.cls": str(n) for n, (high, low) in enumerate(pairs)}
    assert list(dataset_of(members, ("cls",)).subset(np.array(pairs, dtype)[::-2])) == [(2,), (0,)]


def test_keys_that_are_not_ascii(dataset_of):
    dataset = dataset_of({"é.cls": "0", "\udcff.cls": "1"}, ("cls",))
    assert list(dataset.subset(["\udcff", "é".encode(), b"\xff"])) == [(1,), (0,), (1,)]


def test_missing_keys_are_counted(dataset):
    for take in (dataset.subset, dataset.__getitem__):
        with pytest.raises(KeyError, match=r"4 of the 5 keys, such as \['a', 'b', 'c'\]"):
            take(["a", "000001", "b", "c", "d"])


def test_only_distinct_samples_make_a_key_ambiguous(dataset):
    assert list(dataset.subset([5, 5, 1, 1, 5]).subset(["000005"])) == [(5,)]
    both = dataset + dataset.subset([2])
    assert list(both.subset(["000003"])) == [(3,)]
    with pytest.raises(KeyError, match="'000002' is ambiguous: 2 samples"):
        both.subset(KEYS)


def test_wrong_keys(dataset):
    with pytest.raises(TypeError, match="only keys, or only indices"):
        dataset.subset(["000001", 2])
    with pytest.raises(TypeError, match="u8,u8"):
        dataset.subset(np.zeros(2, "u4,u4"))
    with pytest.raises(ValueError, match="one dimension"):
        dataset.subset(np.array([KEYS]))


@pytest.mark.parametrize("single", [5, slice(5), np.array(5), None])
def test_one_value_is_not_a_subset(dataset, single):
    with pytest.raises(TypeError, match=r"subset\(range\(n\)\)"):
        dataset.subset(single)
