"""The map-style dataset under the standard DataLoader, and collate."""

import collections
import functools

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
)

import pyshard
from pyshard import Image, ShardDataset, collate
from pyshard import transforms as T
from shards import encode, picture, same


@pytest.fixture
def dataset(image_shards):
    image = Image(transform=[T.Resize((96, 128)), T.ToTensor()])
    return ShardDataset(image_shards, {"image": image, "label": "cls", "caption": "txt"})


def check(dataset, batches):
    """Returns the labels, having checked each image and caption against its label."""
    everything, labels = dataset[:], []
    for batch in batches:
        assert torch.equal(batch["image"], everything["image"][batch["label"]])
        assert list(batch["caption"]) == [f"caption {n}" for n in batch["label"]]
        labels += batch["label"].tolist()
    return labels


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate_fn", [default_collate, collate])
def test_samplers(dataset, collate_fn, workers):
    def labels(source=dataset, **options):
        loader = DataLoader(source, collate_fn=collate_fn, num_workers=workers, **options)
        return check(dataset, list(loader))

    assert sorted(labels(batch_size=8, shuffle=True)) == list(range(46))
    assert labels(batch_sampler=[[5, 5, 40], [0]]) == [5, 5, 40, 0]
    weighted = WeightedRandomSampler([0] * 45 + [1], 5)
    assert labels(batch_size=2, sampler=weighted) == [45] * 5
    assert labels(Subset(dataset, [9, 3]), batch_size=2) == [9, 3]
    assert labels(ConcatDataset([dataset, dataset]), batch_sampler=[[45, 46]]) == [45, 0]


@pytest.mark.parametrize("workers", [0, 2])
def test_automatic_batching_off(dataset, workers):
    batches = BatchSampler(RandomSampler(dataset), 8, drop_last=False)
    loader = DataLoader(dataset, batch_size=None, sampler=batches, num_workers=workers)
    assert sorted(check(dataset, list(loader))) == list(range(46))
    singles = DataLoader(dataset, batch_size=None, num_workers=workers)
    assert same(list(singles), list(dataset))


def test_spawned_workers(dataset):
    loader = DataLoader(dataset, 8, num_workers=1, multiprocessing_context="spawn")
    assert check(dataset, loader) == list(range(46))


def test_a_subclass_is_not_bypassed(image_shards):
    class Shifted(ShardDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] + 100

    shifted = Shifted(image_shards, ("cls",))
    assert next(iter(DataLoader(shifted.subset([1, 2]), 2))).tolist() == [101, 102]
    with pytest.raises(TypeError, match="Shifted overrides"):
        pyshard.Loader(shifted, 2)


def test_plain_indices_draw_from_torchs_generator(augmented):
    def draw(seed):
        torch.manual_seed(seed)
        return augmented[[0, 0]]["image"]

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))
    assert not torch.equal(*draw(1))


def test_a_transform_of_the_whole_sample(image_shards):
    dataset = ShardDataset(
        image_shards, ("cls", "txt"), transform=lambda s: {"n": s[0] + len(s[1])}
    )
    assert dataset[1] == {"n": 10}
    assert same(next(iter(pyshard.Loader(dataset, 2))), {"n": torch.tensor([9, 10])})


@pytest.mark.parametrize("channels_last", [False, True])
def test_collate_does_not_copy_a_batch_buffer(image_shards, channels_last):
    field = Image(transform=T.CenterCrop(32), channels_last=channels_last)
    with torch.inference_mode():
        samples = ShardDataset(image_shards, (field,)).__getitems__([4, 2, 9])
        (batch,) = collate(samples)
    assert batch.data_ptr() == samples[0][0].data_ptr()
    assert same([batch], default_collate(samples))
    for others in (samples[::-1], samples[:2], [samples[0], samples[1], samples[1]]):
        assert same(collate(others), default_collate(others))


def test_collate_never_aliases_a_users_tensors():
    table = torch.arange(12).view(4, 3)
    for samples in ([table[0], table[1]], list(table), [table]):
        collate(samples).zero_()
    assert table.sum() == 66


def test_collate_equals_default_collate():
    Pair = collections.namedtuple("Pair", "a b")
    samples = [
        {
            "int": n,
            "float": n / 2,
            "bool": n > 0,
            "array": np.full((2, 2), n, np.float32),
            "scalar": np.int16(n),
            "nested": {"pair": Pair(torch.tensor([n]), np.zeros(1)), "list": [torch.ones(2)]},
            "text": str(n),
        }
        for n in range(3)
    ]
    assert same(collate(samples), default_collate(samples))
    assert isinstance(collate(samples)["nested"]["pair"], Pair)


def test_collate_leaves_json_and_none():
    samples = [({"w": 1}, None, [1, 2], [], 2**70, 2**60 + 1), ({"w": 2}, 3, [3, 4], [], 1, 0.5)]
    assert collate(samples) == tuple(map(list, zip(*samples, strict=True)))


def test_unequal_shapes(dataset_of):
    members = {"a.jpg": encode(picture(9, 8)), "b.jpg": encode(picture(7, 8))}
    dataset = dataset_of(members, {"image": "jpg"})
    with pytest.raises(ValueError, match=r"field 'image'.*\(3, 8, 9\) and \(3, 8, 7\).*as_list"):
        next(iter(pyshard.Loader(dataset, 2)))
    loader = pyshard.Loader(dataset, 2, collate_fn=functools.partial(collate, as_list=["image"]))
    assert [image.shape[2] for image in next(iter(loader))["image"]] == [9, 7]
    with pytest.raises(ValueError, match=r"as_list names \['img'\]"):
        collate([dataset[0]], as_list=["img"])
