"""Every sample once, in equal steps, whichever way it is loaded."""

import random

import pytest
import torch
from torch.utils.data import DistributedSampler

import pyshard
from ordering import WAYS, epochs, flat, labels, make, numbered, valid_labels
from pyshard import transforms as T
from shards import encode, picture, same

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize("workers", [0, 1, 4])
@pytest.mark.parametrize(("drop_last", "steps"), [(True, 3), (False, 4)])
def test_uneven_shards_give_every_rank_the_same_steps(tmp_path, workers, drop_last, steps):
    dataset = numbered(tmp_path, [10, 3, 7])
    seen = []
    for rank in range(3):
        order = {"drop_last": drop_last, "rank": rank, "world_size": 3}
        loader, _ = make("iterable", dataset, 2, workers=workers, **order)
        batches = list(loader)
        assert len(batches) == len(loader) == steps
        seen += valid_labels(batches)
    assert len(seen) == len(set(seen)) == (18 if drop_last else 20)


def test_what_is_dropped_varies_by_epoch(tmp_path):
    dataset = numbered(tmp_path, [10, 3, 7])
    ranks = [epochs(dataset, 2, 4, drop_last=True, rank=rank, world_size=3) for rank in range(3)]
    kept = {frozenset(valid_labels(flat(epoch))) for epoch in zip(*ranks, strict=True)}
    assert len(kept) == 4


def test_one_shard_feeds_more_workers_than_there_are_batches(tmp_path):
    dataset = numbered(tmp_path, [100])
    ranks = [
        labels(make("iterable", dataset, 5, workers=8, rank=rank, world_size=4)[0])
        for rank in range(4)
    ]
    assert [len(batches) for batches in ranks] == [5] * 4
    assert sorted(flat(flat(ranks))) == list(range(100))


@pytest.mark.parametrize("way", WAYS)
def test_fewer_samples_than_ranks_are_padded(tmp_path, way):
    dataset = numbered(tmp_path, [3])
    ranks = [
        list(make(way, dataset, 2, shuffle=False, rank=rank, world_size=4)[0]) for rank in range(4)
    ]
    assert [labels(batches) for batches in ranks] == [[[0]], [[1]], [[2]], [[0]]]
    assert [valid_labels(batches) for batches in ranks] == [[0], [1], [2], []]


@pytest.mark.parametrize("way", ["loader", "iterable"])
def test_an_epoch_without_steps_warns_on_every_rank(tmp_path, way):
    dataset = numbered(tmp_path, [3])
    for rank in range(4):
        loader, _ = make(way, dataset, 1, drop_last=True, rank=rank, world_size=4)
        with pytest.warns(UserWarning, match="3 samples do not fill a global batch of 4"):
            assert list(loader) == []
        assert len(loader) == 0


@pytest.mark.parametrize("way", WAYS)
def test_an_empty_dataset_has_no_steps(tmp_path, way):
    loader, _ = make(way, numbered(tmp_path, [3]).subset([]), 2)
    assert (len(loader), list(loader), list(loader)) == (0, [], [])


@pytest.mark.parametrize(("drop_last", "sizes"), [(True, [8] * 5), (False, [8] * 5 + [6])])
def test_only_the_last_batch_is_short_with_three_workers(tmp_path, drop_last, sizes):
    loader, _ = make("iterable", numbered(tmp_path, [46]), 8, workers=3, drop_last=drop_last)
    assert [len(batch) for batch in labels(loader)] == sizes
    assert len(loader) == len(sizes)


@pytest.mark.parametrize("way", WAYS)
def test_valid_makes_a_metric_equal_to_one_ranks(tmp_path, way):
    dataset = numbered(tmp_path, [21])
    batches = flat(make(way, dataset, 4, rank=rank, world_size=2)[0] for rank in range(2))
    assert len(flat(labels(batches))) == 22
    assert torch.tensor(valid_labels(batches)).double().mean() == 10


def test_the_first_shuffled_batch_holds_most_classes(dataset_of):
    dataset = dataset_of({f"{n}.cls": str(n) for n in range(20)}, {"label": "cls"})
    by_class = dataset.subset(torch.arange(20_000) // 1000)
    for seed in range(10):
        batch = next(iter(pyshard.Loader(by_class, 256, shuffle=True, seed=seed)))
        assert len(batch["label"].unique()) >= 18


@pytest.mark.parametrize("size", [1, 2, 65_536, 65_537, 10_007])
def test_the_shuffle_is_a_bijection(size):
    assert sorted(pyshard.ShardSampler(range(size), seed=size)) == list(range(size))


def test_seed_and_epoch_are_not_interchangeable():
    orders = set()
    for seed, epoch in [(0, 1), (1, 0), (0, 2), (1, 1), (2, 0)]:
        sampler = pyshard.ShardSampler(range(50), seed=seed)
        sampler.set_epoch(epoch)
        orders.add(tuple(sampler))
    assert len(orders) == 5


def test_crops_differ_by_sample_rank_and_epoch_and_by_nothing_else(dataset_of):
    jpeg = encode(picture(160, 120))
    image = pyshard.Image(transform=[T.RandomResizedCrop(16)])
    dataset = dataset_of({f"{n}.jpg": jpeg for n in range(64)}, {"image": image})
    ranks = [epochs(dataset, 8, 2, rank=rank, world_size=2, num_threads=1) for rank in range(2)]
    images = torch.cat([batch["image"] for batch in flat(flat(ranks))])
    assert len(images.unique(dim=0)) == 128

    assert same(epochs(dataset, 8, 2, rank=1, world_size=2, num_threads=3), ranks[1])
    for way in WAYS:
        loader, _ = make(way, dataset, 8, workers=2, rank=1, world_size=2)
        assert same(list(loader), ranks[1][0])


def test_a_step_depends_only_on_the_global_batch_size(augmented):
    whole = list(pyshard.Loader(augmented, 12, shuffle=True, drop_last=True))
    for rank in range(3):
        (batches,) = epochs(augmented, 4, 1, drop_last=True, rank=rank, world_size=3)
        assert same(batches, [{k: v[rank::3] for k, v in batch.items()} for batch in whole])


@pytest.mark.parametrize("seed", range(24))
def test_the_three_ways_deal_the_chain_of_permutations(tmp_path, seed):
    draw = random.Random(seed)
    dataset = numbered(tmp_path, [draw.randint(1, 15) for _ in range(draw.randint(1, 4))])
    ranks, batch_size, workers = draw.randint(1, 4), draw.randint(1, 5), draw.randint(1, 3)
    size = draw.choice([len(dataset), draw.randint(1, 3 * len(dataset))])
    step = ranks * batch_size
    order = {"shuffle": draw.random() < 0.8, "seed": draw.getrandbits(64)}
    sampler = pyshard.ShardSampler(dataset, **order)
    chain = flat(list(sampler) for _ in range(6))
    order["drop_last"] = draw.random() < 0.5 and size >= step
    order["samples_per_epoch"] = None if size == len(dataset) else size
    end = size // step * step if order["drop_last"] else size + -size % ranks

    for rank in range(ranks):
        for way in WAYS:
            forks = workers if rank == ranks - 1 and way == WAYS[seed % 3] else 0
            loader, _ = make(
                way, dataset, batch_size, workers=forks, rank=rank, world_size=ranks, **order
            )
            positions = range(rank, end, ranks)
            steps = [positions[i : i + batch_size] for i in range(0, len(positions), batch_size)]
            assert len(loader) == len(steps)
            for epoch in range(2):
                batches = list(loader)
                expected = [[chain[epoch * size + p % size] for p in step] for step in steps]
                assert labels(batches) == expected
                assert flat(b["valid"].tolist() for b in batches) == [p < size for p in positions]


def test_the_sampler_is_a_distributed_sampler_that_builds_no_list():
    sampler = pyshard.ShardSampler(range(10**15), rank=2, world_size=3)
    assert isinstance(sampler, DistributedSampler)
    assert (sampler.rank, sampler.num_replicas, sampler.total_size) == (2, 3, 10**15 + 2)
    sampler.epoch = 4
    index = next(iter(sampler))
    assert 0 <= index < 10**15
    assert (index.seed, index.epoch, index.position, index.valid) == (0, 4, 2, True)


def test_ranks_come_late_from_the_environment_unless_they_are_given(tmp_path, monkeypatch):
    dataset = numbered(tmp_path, [6])
    found, alone = pyshard.Loader(dataset, 6), pyshard.Loader(dataset, 6, rank=0, world_size=1)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert labels(found) == [[1, 3, 5]]
    assert labels(alone) == [[0, 1, 2, 3, 4, 5]]
    with pytest.raises(ValueError, match="Pass rank= too"):
        len(pyshard.Loader(dataset, 6, world_size=3))
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(ValueError, match="RANK=2 and WORLD_SIZE=2"):
        len(found)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 2, "world_size": 2}, "rank must be at most 1"),
        ({"world_size": 0}, "world_size must be at least 1"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"shuffle": 1000}, "shuffle must be True or False"),
        ({"samples_per_epoch": 0}, "samples_per_epoch must be at least 1"),
    ],
)
def test_bad_options_are_named(tmp_path, way, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(way, numbered(tmp_path, [3]), 2, **options)
