"""Buckets of a mix or of a weighted dataset, and batch sizes over all ranks."""

import collections

import numpy as np
import pytest
from torch.utils.data import DataLoader

import pyshard
from ordering import flat, labels, numbered
from pyshard import Loader, buckets
from shards import encode, picture

KINDS = np.array([0] * 7 + [1] * 3 + [0] * 10 + [1] * 29 + [2])
SIZES = {0: 4, 1: 8, 2: 4}


@pytest.fixture
def dataset(tmp_path):
    return numbered(tmp_path, [50], {"label": "cls", "seed": pyshard.Seed()})


def mixed(dataset):
    return pyshard.mix([dataset.subset(range(10)), dataset.subset(range(10, 50))], [3, 1])


def weighted(dataset):
    return pyshard.weighted(dataset, np.arange(50) % 4)


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize(
    ("make", "weights"),
    [(mixed, [12] * 10 + [1] * 40), (weighted, np.arange(50) % 4), (lambda x: x, [1] * 50)],
)
def test_every_sample_has_its_share_over_the_epochs(dataset, make, weights, shuffle):
    source = buckets(make(dataset), KINDS, batch_size=SIZES)
    loader = Loader(source, 1, shuffle=shuffle, samples_per_epoch=200)
    batches = flat(labels(loader) for _ in range(10))
    assert len(batches) == 10 * len(loader)
    assert {(*set(KINDS[batch]), len(batch)) for batch in batches} == set(SIZES.items())
    counts = np.bincount(flat(batches), minlength=50)
    expected = np.array(weights) / sum(weights) * counts.sum()
    assert counts.sum() == pytest.approx(2000, rel=0.03)
    np.testing.assert_allclose(counts, expected, rtol=0.1, atol=2)
    assert np.array_equal(counts == 0, expected == 0)


@pytest.mark.parametrize("make", [mixed, weighted, lambda x: x])
def test_a_run_resumes_from_every_step_on_another_world_size(dataset, make):
    def pairs(*batches):
        return set(flat(zip(b["label"].tolist(), b["seed"].tolist(), strict=True) for b in batches))

    source = buckets(make(dataset), KINDS, global_batch_size=SIZES)
    single = Loader(source, 1, shuffle=True)
    single.set_epoch(2)
    states, expected = [single.state_dict()], []
    for batch in single:
        expected.append(pairs(batch))
        states.append(single.state_dict())
    for step, state in enumerate(states[:-1]):
        loaders = [Loader(source, 1, shuffle=True, rank=n, world_size=4) for n in range(4)]
        for loader in loaders:
            loader.load_state_dict(state)
        found = [pairs(*batches) for batches in zip(*loaders, strict=True)]
        for own, wanted in zip(found, expected[step:], strict=True):
            assert own >= wanted  # The last batch of a plain bucket has padding.
            assert own == wanted or len(wanted) % 4
    with pytest.raises(ValueError, match="global_batch_size of bucket 0 is 4, which 3 ranks"):
        list(Loader(source, 1, rank=0, world_size=3))


def test_shapes_of_a_mix_with_a_batch_sampler_and_a_bad_sample(dataset_of):
    parts = []
    for first in (0, 6):
        members = {}
        for n in range(first, first + 6):
            data = encode(picture(16 + 8 * (n % 2), 16), "PNG")
            members |= {f"{n}.png": data[:-99] if n == 3 else data, f"{n}.cls": str(n)}
        parts.append(dataset_of(members, {"image": "png", "label": "cls"}, on_error="replace"))
    source = buckets(pyshard.mix([pyshard.weighted(parts[0], [1] * 6), parts[1]], [2, 1]), "image")
    batches = list(Loader(source, 2, shuffle=True, samples_per_epoch=36))
    for batch in batches:
        assert set((16 + 8 * (batch["label"] % 2)).tolist()) == {batch["image"].shape[-1]}
    assert set(collections.Counter(flat(labels(batches)))) == set(range(12)) - {3}
    sampler = source.batch_sampler(2, samples_per_epoch=36)
    assert labels(DataLoader(source, batch_sampler=sampler)) == labels(batches)


def test_a_short_epoch_still_replaces_from_the_same_bucket(dataset_of):
    members = {f"{n}.cls": "bad" if n == 3 else str(n) for n in range(40)}
    dataset = dataset_of(members, {"label": "cls"}, on_error="replace")
    loader = Loader(buckets(dataset, np.arange(40) < 4), 1, samples_per_epoch=10)
    assert sum(label < 4 for _ in range(8) for (label,) in labels(loader)) == 8
