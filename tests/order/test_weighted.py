"""Weighted sampling, and repeated augmentation."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import pyshard
from ordering import LABELS, WAYS, epochs, flat, labels, make, numbered, take, valid_labels
from shards import same

SHUFFLES = [False, True, pyshard.Blocks(run=3, window=2)]


@pytest.fixture
def dataset(tmp_path):
    return numbered(tmp_path, [20, 9, 11])


def counts(source, epoch, size, world_size=1, **order):
    found = []
    for rank in range(world_size):
        sampler = pyshard.ShardSampler(source, rank=rank, world_size=world_size, **order)
        sampler.set_epoch(epoch)
        found += [index for index in sampler if index.valid]
    return np.bincount(found, minlength=size)


@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize("length", [None, 7, 333])
def test_each_sample_comes_its_share_rounded_down_or_up(dataset, shuffle, length):
    random = np.random.default_rng(0)
    for epoch in range(20):
        weights = random.exponential(size=40) ** 3 * (random.random(40) > 0.3)
        source = pyshard.weighted(dataset, weights)
        found = counts(source, epoch, 40, 3, shuffle=shuffle, samples_per_epoch=length)
        share = (length or 40) * weights / weights.sum()
        assert found.sum() == (length or 40)
        assert ((np.floor(share) <= found) & (found <= np.ceil(share))).all()


def test_rounding_has_no_bias(dataset):
    weights = np.linspace(0.01, 1, 40) ** 2
    source = pyshard.weighted(dataset, weights)
    mean = np.mean([counts(source, epoch, 40) for epoch in range(2000)], axis=0)
    assert np.abs(mean - 40 * weights / weights.sum()).max() < 0.045  # Four standard errors.


@pytest.mark.parametrize("scale", [1, 0.1, 1e-310, 5e307])
def test_whole_shares_are_exact_at_any_scale(dataset, scale):
    weights = np.array([3, 0, 1, 0] * 10)
    for epoch in range(10):
        assert (counts(pyshard.weighted(dataset, weights * scale), epoch, 40) == weights).all()


def test_the_weighted_order_is_frozen(dataset):
    source = pyshard.weighted(dataset, np.arange(40) % 7 / 3)
    loader = pyshard.Loader(source, 8, shuffle=True, seed=1, repeats=2)
    loader.set_epoch(5)
    state, fingerprint = loader.state_dict(), "c28212af527bddf8f59a59568d78763a"
    assert (state["version"], state["fingerprint"]) == (2, f"{fingerprint} repeats=2")
    assert labels(loader)[0] == [11, 11, 3, 3, 27, 27, 25, 25]
    loader.load_state_dict({**state, "version": 1, "fingerprint": fingerprint})
    assert labels(loader)[0] == [10, 10, 4, 4, 27, 27, 25, 25]


@pytest.mark.filterwarnings("ignore:this dataset's samples are not in the order")
@pytest.mark.parametrize("shuffle", SHUFFLES)
@pytest.mark.parametrize(
    ("classes", "order"),
    [(2, {"repeats": 2}), (2, {"samples_per_epoch": 300}), (100, {"samples_per_epoch": 60})],
)
def test_classes_that_are_stored_in_turn_all_come(dataset, shuffle, classes, order):
    source = pyshard.weighted(dataset.subset(np.arange(6000) % 40), np.ones(6000))
    for epoch in range(5):
        found = counts(source, epoch, 6000, shuffle=shuffle, **order).reshape(-1, classes).sum(0)
        if classes == 2:
            assert abs(found[0] / found.sum() - 0.5) < 0.1
        else:
            assert np.count_nonzero(found) > 35  # 60 independent draws give 45.


def test_unshuffled_weights_keep_the_stored_order(dataset):
    source = pyshard.weighted(dataset, np.arange(40) % 7 / 3)
    found = flat(labels(pyshard.Loader(source, 8)))
    assert found == sorted(found)


def test_under_a_sampler_a_sample_without_weight_replaces_none(dataset_of):
    members = {f"{n}.cls": "bad" if n in (2, 6) else str(n) for n in range(8)}
    dataset = dataset_of(members, LABELS, on_error="replace")
    sampler = pyshard.ShardSampler(pyshard.weighted(dataset, [0, 1, 1, 0, 0, 1, 1, 0]))
    assert set(flat(labels(DataLoader(dataset, 3, sampler=sampler)))) == {1, 5}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("workers", [0, 2])
def test_all_faces_agree_and_resume(augmented, way, workers):
    source, order = pyshard.weighted(augmented, np.arange(46.0)), {"repeats": 3, "seed": 2}
    first, second = epochs(source, 4, 2, **order)
    loader, _ = make("loader", source, 4, **order)
    take(loader, 5)
    if way == "sampler":
        owner = pyshard.ShardSampler(source, **order)
        outer = DataLoader(augmented, 4, sampler=owner, num_workers=workers)
    else:
        outer, owner = make(way, pickle.loads(pickle.dumps(source)), 4, workers=workers, **order)
    owner.load_state_dict(loader.state_dict())
    assert same(list(outer), first[5:])
    assert same(list(outer), second)


def test_a_state_knows_its_weights_and_repeats(dataset):
    weights = np.arange(40)
    state = pyshard.Loader(pyshard.weighted(dataset, weights), 4).state_dict()
    assert "repeats" not in state
    for alike in (weights * 4.0, weights.tolist(), torch.tensor(weights).bfloat16()):
        pyshard.Loader(pyshard.weighted(dataset, alike), 4).load_state_dict(state)
    for other in (dataset, pyshard.weighted(dataset, weights[::-1])):
        with pytest.raises(ValueError, match="its weights differ"):
            pyshard.Loader(other, 4).load_state_dict(state)
    plain, twice = pyshard.Loader(dataset, 4), pyshard.Loader(dataset, 4, repeats=2)
    with pytest.raises(ValueError, match="saved with repeats=1, not 2"):
        twice.load_state_dict(plain.state_dict())
    with pytest.raises(ValueError, match="saved with repeats=2, not 1"):
        plain.load_state_dict(twice.state_dict())


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_source_of_a_mix_may_be_weighted(dataset, shuffle):
    heavy = pyshard.weighted(dataset.subset(range(4)), [0, 1, 0, 4])
    mixed = pyshard.mix([dataset.subset(range(10, 40)), heavy], [3, 1])
    for batches in epochs(mixed, 8, 2, shuffle=shuffle, samples_per_epoch=40):
        found = Counter(valid_labels(batches))
        assert found == {**dict.fromkeys(range(10, 40), 1), 1: 2, 3: 8}


@pytest.mark.parametrize("in_mix", [False, True])
def test_a_sample_without_weight_replaces_none(dataset_of, in_mix):
    members = {f"{n}.cls": "bad" if n in (2, 6) else str(n) for n in range(8)}
    dataset = dataset_of(members, LABELS, on_error="replace")
    source = pyshard.weighted(dataset, [0, 1, 1, 0, 0, 1, 1, 0])
    source = pyshard.mix([source, source], [1, 1]) if in_mix else source
    (batch,) = pyshard.Loader(source, 16, samples_per_epoch=8)
    assert sorted(batch["label"].tolist()) == [1] * 4 + [5] * 4
    assert batch["valid"].sum() == 4
    with pytest.raises(pyshard.ShardError, match="2 samples in a row are bad"):
        list(pyshard.Loader(pyshard.weighted(dataset, np.isin(range(8), (2, 6))), 8))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], "2 weights for 40 samples"),
        ([1] * 39 + [-1], r"weights\[39\] is -1"),
        ([1, float("nan")] * 20, r"weights\[1\] is nan"),
        ([float("inf")] * 40, r"weights\[0\] is inf"),
        ([0] * 40, "no sample has a weight"),
        (np.ones((40, 1)), "a number for each sample"),
        (["1"] * 40, "a number for each sample"),
        ({0: 1}, "a number for each sample"),
    ],
)
def test_bad_weights_are_refused(dataset, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pyshard.weighted(dataset, weights)


def test_a_plain_dataloader_cannot_bypass_the_weights(dataset):
    with pytest.raises(TypeError, match="would ignore the weights"):
        next(iter(DataLoader(pyshard.weighted(dataset, np.ones(40)))))


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_copies_go_to_different_ranks_with_their_own_draws(augmented, shuffle):
    order = {"shuffle": shuffle, "repeats": 2, "world_size": 2}
    ranks = [epochs(augmented, 23, 2, rank=rank, **order) for rank in range(2)]
    for (mine,), (theirs,) in zip(*ranks, strict=True):
        assert mine["label"].tolist() == theirs["label"].tolist()
        assert (mine["image"] != theirs["image"]).flatten(1).any(1).sum() > 20
    assert sorted(flat(labels(flat(ranks[0])))) == list(range(46))  # The second epoch has the rest.


def test_repeats_keep_the_length(dataset):
    first, second = (flat(labels(e)) for e in epochs(dataset, 8, 2, shuffle=False, repeats=3))
    assert first == [n // 3 for n in range(40)]
    assert second == [14 + n // 3 for n in range(40)]
    with pytest.raises(ValueError, match="repeats must be at least 1"):
        pyshard.Loader(dataset, 8, repeats=0)


def test_ranks_that_share_copies_share_a_lane(dataset):
    order = {"shuffle": pyshard.Blocks(), "rank": 0, "world_size": 8}
    lanes = [pyshard.Loader(dataset, 1, repeats=n, **order).state_dict() for n in (1, 3, 4)]
    assert [state["shuffle"]["lanes"] for state in lanes] == [8, 8, 2]
