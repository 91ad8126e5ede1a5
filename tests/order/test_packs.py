"""Packs hold each sample once, and are ordered and resumed as samples are."""

import collections

import numpy as np
import pytest
from torch.utils.data import DataLoader

import pyshard
from ordering import flat, numbered
from pyshard import Loader, packed

LENGTHS = np.random.default_rng(0).integers(1, 40, 61)


@pytest.fixture
def dataset(tmp_path):
    return numbered(
        tmp_path, [30, 31], {"label": "cls", "valid": pyshard.Valid(), "seed": pyshard.Seed()}
    )


def contents(batches):
    return [[(s["label"], s["seed"]) for s in pack if s["valid"]] for pack in flat(batches)]


def ranks(source, world_size, batch_size, **options):
    options = {"shuffle": True, "world_size": world_size, **options}
    return [Loader(source, batch_size, rank=rank, **options) for rank in range(world_size)]


@pytest.mark.parametrize(("seed", "shuffle"), [(0, True), (0, False), (None, pyshard.Blocks())])
@pytest.mark.parametrize("world_size", [1, 3])
def test_each_sample_comes_once_in_equal_steps(dataset, seed, shuffle, world_size):
    source = packed(dataset, LENGTHS, 64, seed=seed)
    loaders = ranks(source, world_size, 2, shuffle=shuffle)
    batches = [list(loader) for loader in loaders]
    assert set(map(len, batches)) == {len(loaders[0])}
    packs = [[label for label, _ in pack] for pack in contents(flat(batches)) if pack]
    assert (sorted(flat(packs)), len(packs)) == (list(range(61)), len(source))
    assert max(LENGTHS[pack].sum() for pack in packs) <= 64


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_run_resumes_from_every_step_on_another_world_size(dataset, is_mixed):
    source = packed(dataset, LENGTHS, 64)
    if is_mixed:
        source = pyshard.mix([source, packed(dataset.subset(range(9)), LENGTHS[:9], 50)], [2, 1])
    (single,) = ranks(source, 1, 4)
    states, expected = [single.state_dict()], []
    for batch in single:
        expected.append(sorted(contents([batch])))
        states.append(single.state_dict())
    for step, state in enumerate(states[:-1]):
        for loader in (loaders := ranks(source, 2, 2)):
            loader.load_state_dict(state)
        found = [sorted(filter(None, contents(each))) for each in zip(*loaders, strict=True)]
        assert found == expected[step:]
    with pytest.raises(ValueError, match="another dataset"):
        ranks(packed(dataset, LENGTHS, 64, seed=1), 1, 4)[0].load_state_dict(states[1])


def test_a_mix_shares_the_packs_by_its_weights(dataset):
    parts = dataset.subset(range(10)), dataset.subset(range(10, 61))
    source = pyshard.mix([packed(part, [1] * len(part), 3) for part in parts], [3, 1])
    packs = contents(Loader(source, 4, shuffle=True, samples_per_epoch=80))
    kinds = collections.Counter(frozenset(label < 10 for label, _ in pack) for pack in packs)
    assert kinds == {frozenset([True]): 60, frozenset([False]): 20}


def test_workers_and_the_standard_loader_give_the_same_packs(dataset):
    source = packed(dataset, LENGTHS, 64)
    expected = contents(Loader(source, 3, shuffle=True))
    assert contents(Loader(source, 3, shuffle=True, num_workers=1)) == expected
    stream = pyshard.IterableShardDataset(source, 3, shuffle=True)
    assert contents(DataLoader(stream, 3, collate_fn=pyshard.collate, num_workers=1)) == expected
    stream.set_epoch(0)
    assert contents(DataLoader(stream, 3)) == expected


def test_blocks_read_packs_of_neighbours(tmp_path):
    dataset = numbered(tmp_path, [600])
    source = packed(dataset, np.resize(LENGTHS, 600), 100, seed=None)
    spans = [np.ptp([sample["label"] for sample in pack]) for (pack,) in Loader(source, 1)]
    assert np.median(spans) < 40
    plain, ours = (Loader(x, 1, shuffle=pyshard.Blocks()).state_dict() for x in (dataset, source))
    assert ours["shuffle"]["run"] < plain["shuffle"]["run"]


def test_a_bad_sample_is_left_out(dataset_of, caplog):
    members = {f"{n}.cls": "bad" if n == 2 else str(n) for n in range(4)}
    source = packed(dataset_of(members, ("cls",), on_error="replace"), [1] * 4, 4, seed=None)
    assert list(Loader(source, 1)) == [[[(0,), (1,), (3,)]]]
    assert "left out a bad sample" in caplog.text
    with pytest.raises(pyshard.ShardError, match="sample '2'"):
        list(Loader(packed(dataset_of(members, ("cls",)), [1] * 4, 4), 1))


def test_many_lengths_fill_the_budget(dataset):
    lengths = np.random.default_rng(1).lognormal(6, 1, 30_000).clip(1, 4096).astype(int)
    source = packed(dataset.subset(np.zeros(len(lengths), int)), lengths, 4096)
    assert 0.97 < lengths.sum() / (4096 * len(source)) <= 1


def test_what_is_refused(dataset):
    source = packed(dataset, LENGTHS, 64)
    for call, message in [
        (lambda: packed(dataset, LENGTHS, 30), "longer than the budget of 30, such as '"),
        (lambda: packed(dataset, LENGTHS[1:], 64), "each of the 61 samples"),
        (lambda: packed(dataset, LENGTHS - 0.5, 64), "whole numbers"),
        (lambda: pyshard.mix([source, dataset], [1, 1]), "call packed"),
        (lambda: pyshard.buckets(pyshard.mix([source], [1]), LENGTHS), "either packed"),
        (lambda: pyshard.ShardSampler(source), "IterableShardDataset"),
        (lambda: source[0], "cannot be indexed"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
