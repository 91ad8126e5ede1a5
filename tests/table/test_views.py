"""Indexing a dataset, and its views."""

import pickle
import random

import numpy as np
import pytest
import torch

from pyshard import Image, Index, Loader, ShardDataset, ShardError, Text
from pyshard import transforms as T
from shards import numbered_shards, write_tar

SIZES = [10, 3, 0, 7, 5]


@pytest.fixture
def dataset(tmp_path):
    return ShardDataset(numbered_shards(tmp_path, SIZES), ("cls",))


def labels(dataset):
    return [label for batch in Loader(dataset, 9) for label in batch[0].tolist()]


def test_ways_to_index(dataset):
    for index in (12, -13, np.int32(12), torch.tensor(12), np.array(12), "000012"):
        assert dataset[index] == (12,)
    for index in ([3, 1], (3, 1), np.array([3, 1]), torch.tensor([3, 1]), slice(3, 0, -2)):
        assert dataset[index][0].tolist() == [3, 1]
    assert dataset[["000003", "000001"]][0].tolist() == [3, 1]
    assert dataset.__getitems__([3, -1]) == [(3,), (24,)]


@pytest.mark.parametrize(
    ("index", "error"),
    [
        (25, IndexError),
        ([0, -26], IndexError),
        (2**70, IndexError),
        ("nope", KeyError),
        (1.0, TypeError),
        ([True, False], TypeError),
        (b"\x01", KeyError),
        ([], ValueError),
    ],
)
def test_wrong_indices(dataset, index, error):
    with pytest.raises(error):
        dataset[index]


def test_keys_and_counts(dataset):
    keys = dataset.keys()
    assert (len(keys), keys[-1], keys[9:11]) == (25, "000024", ["000009", "000010"])
    assert list(dataset.shard_counts().values()) == SIZES


def test_chains_of_views_equal_the_same_on_lists(dataset):
    draw = random.Random(0)
    shard_of = [shard for shard, size in enumerate(SIZES) for _ in range(size)]
    for _ in range(40):
        view, expected, is_sum = dataset, list(range(25)), False
        for _ in range(3):
            step = draw.choice(["subset", "keys", "add", "split", "shards", "pickle"])
            chosen = draw.choices(range(len(view)), k=12)
            if step == "subset":
                view, expected = view.subset(chosen), [expected[i] for i in chosen]
            elif step == "keys" and not is_sum:  # The keys of a sum may be ambiguous.
                expected = [expected[i] for i in chosen]
                view = view.subset(f"{n:06}" for n in expected)
            elif step == "add":
                view, expected = view + dataset.subset([4, 2]), [*expected, 4, 2]
                is_sum = True
            elif step == "pickle":
                view = pickle.loads(pickle.dumps(view))
            elif step != "keys" and len(view) > 4:
                by = "sample" if step == "split" else "shard"
                parts = view.split([0.5, 0.5], by=by, seed=draw.choice([None, 3]))
                assert sorted(labels(parts[0]) + labels(parts[1])) == sorted(expected)
                view = max(parts, key=len)
                expected = labels(view)
        assert labels(view) == expected
        assert list(view.keys()) == [f"{n:06}" for n in expected]
        counts = [sum(shard_of[n] == shard for n in expected) for shard in range(5)]
        assert list(view.shard_counts().values()) == counts


def test_split_by_sample(dataset):
    assert [labels(part) for part in dataset.split([0.8, 0.2], seed=None)] == [
        list(range(20)),
        list(range(20, 25)),
    ]
    assert [len(part) for part in dataset.split([0.99, 0.005, 0, 0.005])] == [23, 1, 0, 1]
    first, again, other = (labels(dataset.split([0.5, 0.5], seed=s)[0]) for s in (1, 1, 2))
    assert first == again
    assert set(first) != set(other)


def test_split_by_shard_keeps_shards_whole(dataset):
    parts = dataset.split([0.6, 0.2, 0.2], by="shard", seed=None)
    assert [labels(part) for part in parts] == [[*range(13)], [*range(13, 20)], [*range(20, 25)]]
    halves = [
        part.shard_counts().values() for part in dataset.split([0.5, 0.5], by="shard", seed=5)
    ]
    assert [sorted(pair) for pair in zip(*halves, strict=True)] == [[0, size] for size in SIZES]
    assert all(map(sum, halves))


def test_wrong_splits(dataset):
    with pytest.raises(ValueError, match="add up to 1"):
        dataset.split([8, 2])
    with pytest.raises(ValueError, match="5 shards cannot be split into 10 parts"):
        dataset.split([0.1] * 10, by="shard")


def test_with_fields_settles_only_the_views_own_samples(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.cls": "1", "b.cls": "2", "b.txt": "two"})
    assert list(ShardDataset(path, ("cls",)).subset([1]).with_fields({"t": "txt"})) == [
        {"t": "two"}
    ]
    with pytest.raises(ShardError, match="sample 'a'"):
        ShardDataset(path, ("cls",)).with_fields(("txt",))
    dropping = ShardDataset(path, ("cls",), on_missing="drop").subset([1, 0, 1])
    assert list(dropping.with_fields(("txt",))) == [("two",), ("two",)]


def test_index_is_refused_where_with_fields_drops_samples(dataset_of):
    members = {"a.cls": "0", "b.cls": "1", "b.txt": "b", "c.cls": "2", "c.txt": "c"}
    dataset = dataset_of(members, ("cls",), on_missing="drop")
    with pytest.raises(ValueError, match=r"1 of the 3 samples lack .*Index\(\) would not give"):
        dataset.with_fields(("txt", Index()))
    assert list(dataset.with_fields((Text(default=""), Index()))) == [("", 0), ("b", 1), ("c", 2)]
    captioned = dataset.with_fields(("txt",))
    assert list(captioned.with_fields(("txt", Index()))) == [("b", 0), ("c", 1)]
    assert list(dataset_of(members, ("txt", Index()), on_missing="drop")) == [("b", 0), ("c", 1)]


def test_the_data_module_may_drop_samples_beside_index(tmp_path):
    pytest.importorskip("lightning")
    from pyshard.lightning import ShardDataModule

    path = write_tar(tmp_path / "a.tar", {"a.cls": "0", "b.txt": "b"})
    module = ShardDataModule(
        path, ("txt", Index()), val_shards=path, batch_size=1, on_missing="drop"
    )
    assert list(module.train_dataset) == list(module.val_dataset) == [("b", 0)]


def test_a_sum_keeps_each_sides_fields(image_shards):
    def flipped(p):
        steps = [T.CenterCrop(32), T.RandomHorizontalFlip(p)]
        return ShardDataset(image_shards, {"image": Image(transform=steps)})

    images = (flipped(0) + flipped(1))[[5, 46 + 5]]["image"]
    assert torch.equal(images[0], images[1].flip(-1))
    with pytest.raises(ValueError, match="with_fields"):
        ShardDataset(image_shards, ("txt", "cls")) + ShardDataset(image_shards, ("cls", "txt"))


def test_the_builtin_sum_adds_datasets(dataset):
    parts = [dataset.subset([3, 1]), dataset.subset([7]), dataset.subset([0])]
    assert labels(sum(parts)) == [3, 1, 7, 0]
    assert labels(sum(parts[:1])) == [3, 1]
    with pytest.raises(TypeError, match="unsupported operand"):
        sum(parts, 1)
