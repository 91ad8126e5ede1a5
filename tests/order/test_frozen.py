"""Literal values that saved states depend on. To change one is to make a new state version."""

import pytest

import pyshard
from ordering import WAYS, make, take
from pyshard import transforms as T

VERSION_1_STATE = {
    "version": 1,
    "fingerprint": "d0f1138de67e4efc810da664127e4c81",
    "shuffle": True,
    "seed": 7,
    "drop_last": False,
    "samples_per_epoch": None,
    "global_batch_size": 6,
    "epoch": 2,
    "position": 12,
}


@pytest.fixture
def dataset(image_shards):
    image = pyshard.Image(transform=[T.RandomResizedCrop(8), T.RandomHorizontalFlip()])
    fields = {"image": image, "geometry": pyshard.Geometry("image"), "label": "cls"}
    return pyshard.ShardDataset(image_shards, fields)


def fingerprint(dataset):
    return pyshard.Loader(dataset, 1).state_dict()["fingerprint"]


@pytest.mark.parametrize(
    ("size", "epoch", "options", "first"),
    [
        (10, 0, {}, [6, 5, 2, 7, 3, 9, 4, 1, 8, 0]),
        (10, 1, {}, [8, 7, 2, 4, 6, 9, 1, 3, 0, 5]),
        (10, 0, {"seed": 1}, [9, 4, 6, 8, 0, 7, 3, 2, 1, 5]),
        (65_537, 3, {"seed": 2**64 - 1}, [28206, 31272, 8079, 15196, 20792]),
        (115_000_000, 7, {"seed": 42, "rank": 5, "world_size": 8}, [111170402, 44988501, 77625875]),
        (7, 2, {"samples_per_epoch": 10}, [0, 1, 6, 3, 4, 5, 0, 2, 2, 3]),
    ],
)
def test_the_permutation(size, epoch, options, first):
    sampler = pyshard.ShardSampler(range(size), **options)
    sampler.set_epoch(epoch)
    assert take(sampler, len(first)) == first


@pytest.mark.parametrize(
    ("size", "epoch", "blocks", "options", "first"),
    [
        (10, 0, {"run": 3, "window": 1}, {}, [8, 9, 7, 1, 2, 3, 5, 4, 6, 0]),
        (11, 1, {"run": 2, "window": 2, "lanes": 2}, {}, [0, 7, 1, 3, 9, 6, 8, 2, 4, 10, 5]),
        (7, 2, {"run": 2, "window": 2}, {"samples_per_epoch": 10}, [5, 5, 6, 4, 0, 3, 1, 2, 1, 5]),
        (115_000_000, 7, {}, {"seed": 42, "rank": 5, "world_size": 8}, [62408345, 71158343]),
    ],
)
def test_the_blocks(size, epoch, blocks, options, first):
    sampler = pyshard.ShardSampler(range(size), shuffle=pyshard.Blocks(**blocks), **options)
    sampler.set_epoch(epoch)
    assert take(sampler, len(first)) == first


@pytest.mark.parametrize(
    ("epoch", "options", "first"),
    [
        (0, {}, [0, 1, 2, 3, 4, 29, 20, 5, 6, 30]),
        (0, {"shuffle": True}, [11, 8, 12, 15, 13, 40, 23, 5, 10, 33]),
        (
            3,
            {"shuffle": True, "seed": 7, "rank": 1, "world_size": 3},
            [28, 12, 14, 30, 20, 3, 15, 2, 10, 4],
        ),
        (
            2**53,
            {"shuffle": True, "samples_per_epoch": 2**62, "rank": 5, "world_size": 999},
            [32, 17, 33, 11, 17, 20, 20, 25, 8, 19],
        ),
        (
            1,
            {"shuffle": pyshard.Blocks(run=2, window=2, lanes=3)},
            [39, 44, 12, 2, 7, 11, 1, 13, 10, 0],
        ),
        (
            2,
            {
                "shuffle": pyshard.Blocks(run=3, lanes=16),
                "samples_per_epoch": 5001,
                "rank": 3,
                "world_size": 400,
            },
            [2, 28, 24, 21, 23, 2, 12, 1, 7, 23],
        ),
    ],
)
def test_the_mix(dataset, epoch, options, first):
    sources = [dataset.subset(range(*ends)) for ends in [(0, 20), (20, 29), (29, 46)]]
    mixed = pyshard.mix(sources, [0.5, 0.3, 0.2])
    loader = pyshard.Loader(mixed, 10, **options)
    loader.set_epoch(epoch)
    assert take(loader.sampler, len(first)) == first
    assert fingerprint(mixed) == "7a0563ef0ed01baa0e680b9bc6031d10"


def test_the_native_draws(dataset):
    loader = pyshard.Loader(dataset, 6, shuffle=True, seed=7)
    loader.set_epoch(2)
    assert next(iter(loader))["geometry"].tolist() == [
        [40, 56, 4, 11, 15, 17, 1],
        [40, 56, 16, 12, 17, 17, 0],
        [40, 56, 14, 23, 26, 23, 0],
        [40, 56, 7, 28, 26, 24, 1],
        [40, 56, 2, 23, 38, 28, 0],
        [40, 56, 10, 15, 13, 14, 0],
    ]


def test_the_fingerprint_and_the_samples_of_each_kind_of_view(dataset):
    shuffled, listed = (dataset.split((0.5, 0.5), seed=seed)[1] for seed in (0, None))
    by_shard = dataset.split((0.7, 0.3), by="shard")[0]
    for view, expected, first in [
        (dataset, "d0f1138de67e4efc810da664127e4c81", [0, 1, 2]),
        (dataset.with_fields(("txt",)), "d0f1138de67e4efc810da664127e4c81", [0, 1, 2]),
        (dataset.subset([5, 3, 3]), "7e7f79e7829dbaa5fe2297d32b8988b7", [5, 3, 3]),
        (shuffled, "7836c0eb34f2928cfa573a49dddc9611", [42, 27, 0]),
        (listed, "73b8bcf87517d06e0d540f2e648904f1", [23, 24, 25]),
        (by_shard, "a903802577363f5653b8a33e6f5b84df", [0, 1, 2]),
        (dataset + dataset.subset([1]), "d50ed41903308f8021955376b010a4e2", [0, 1, 2]),
    ]:
        assert (fingerprint(view), list(map(int, view.keys()[:3]))) == (expected, first)


def test_the_fingerprint_with_dropped_samples(dataset_of):
    dataset = dataset_of({"a.cls": "0", "b.txt": "x", "c.cls": "1"}, ("cls",), on_missing="drop")
    assert fingerprint(dataset) == "72ad8b5982896ebf5a733a9aaf7960a1"


@pytest.mark.parametrize("way", WAYS)
def test_a_version_1_state_keeps_loading(dataset, way):
    loader, owner = make(way, dataset, 6, seed=7)
    owner.load_state_dict(VERSION_1_STATE)
    batch = next(iter(loader))
    assert batch["label"].tolist() == [18, 28, 24, 5, 21, 36]
    assert batch["geometry"][0].tolist() == [40, 56, 1, 17, 37, 29, 1]


def test_a_version_1_state_with_blocks(dataset):
    state = VERSION_1_STATE | {"shuffle": {"run": 3, "window": 2, "lanes": 2}}
    loader = pyshard.Loader(dataset, 6, shuffle=pyshard.Blocks(window=2), seed=7)
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    assert next(iter(loader))["label"].tolist() == [8, 29, 20, 21, 18, 27]


def test_a_state_is_these_plain_values(dataset):
    loader = pyshard.Loader(dataset, 6, shuffle=True, seed=7)
    loader.set_epoch(2)
    take(loader, 2)
    state = loader.state_dict()
    assert state == VERSION_1_STATE
    assert set(map(type, state.values())) == {int, str, bool, type(None)}
