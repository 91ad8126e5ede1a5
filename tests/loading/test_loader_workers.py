"""Loader(num_workers=)."""

import gc
import multiprocessing
import os
import random

import numpy as np
import pytest
import torch

import pyshard
from ordering import WAYS, epochs, flat, labels, make, numbered, take
from shards import same


def test_workers_change_neither_batches_nor_states(augmented):
    def run(workers):
        loader, _ = make("loader", augmented, 5, workers=workers, rank=1, world_size=2)
        return [(batch, loader.state_dict()) for _ in range(2) for batch in loader]

    assert same(run(2), run(0))


def add_draws(sample):
    return {**sample, "draws": np.array([random.random(), np.random.rand(), torch.rand(1).item()])}


def test_python_transforms_are_seeded_from_the_position(image_shards):
    dataset = pyshard.ShardDataset(image_shards, {"label": "cls"}, transform=add_draws)
    loader, _ = make("loader", dataset, 8, workers=1)
    first, second = list(loader), list(loader)
    other_rank = list(make("loader", dataset, 8, workers=1, rank=1, world_size=2)[0])
    draws = torch.cat([batch["draws"] for batch in first + second + other_rank])
    assert all(len(column.unique()) == len(column) for column in draws.T)
    for way in WAYS:
        assert same(list(make(way, dataset, 8, workers=2)[0]), first)

    saved, _ = make("loader", dataset, 8)
    take(saved, 3)
    resumed, _ = make("loader", dataset, 8, workers=2)
    resumed.load_state_dict(saved.state_dict())
    assert same(list(resumed), first[3:])


def test_the_parents_generator_is_left_alone(tmp_path):
    before = torch.get_rng_state()
    assert len(list(pyshard.Loader(numbered(tmp_path, [8]), 2, num_workers=2))) == 4
    assert torch.equal(torch.get_rng_state(), before)


def process_id(samples):
    return os.getpid()


def test_collate_fn_runs_in_the_workers(tmp_path):
    loader = pyshard.Loader(numbered(tmp_path, [8]), 2, num_workers=2, collate_fn=process_id)
    assert len(set(loader) - {os.getpid()}) == 2


def test_an_error_keeps_its_shard_and_key_and_the_epoch_goes_on(dataset_of):
    dataset = dataset_of({"a.cls": "0", "b.cls": "cat", "c.cls": "2"}, {"label": "cls"})
    batches = iter(pyshard.Loader(dataset, 1, num_workers=2))
    first = next(batches)
    with pytest.raises(pyshard.ShardError) as caught:
        next(batches)
    assert (caught.value.shard, caught.value.key) == (*dataset.shard_counts(), "b")
    assert "in a worker process" in str(caught.value.__cause__)
    assert labels([first, *batches]) == [[0], [2]]


class AwkwardError(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} because {why}")


def fail_awkwardly(samples):
    raise AwkwardError("no batch", "of a test")


def test_an_error_that_does_not_pickle_keeps_its_text(tmp_path):
    loader = pyshard.Loader(numbered(tmp_path, [2]), 2, num_workers=1, collate_fn=fail_awkwardly)
    with pytest.raises(RuntimeError, match="AwkwardError: no batch because of a test"):
        list(loader)


def test_replacements_are_counted_and_logged_in_the_parent(dataset_of, caplog):
    members = {"a.cls": "0", "b.cls": "cat", "c.cls": "2"}
    loader = pyshard.Loader(
        dataset_of(members, {"label": "cls"}, on_error="replace"), 2, num_workers=2
    )
    assert flat(labels(loader)) == [0, 2, 2]
    assert loader.stats()["replaced"] == 1
    assert "sample 'b'" in caplog.text


@pytest.mark.parametrize("ending", ["last batch", "dropped", "closed"])
def test_workers_end_with_their_pass(tmp_path, ending):
    before = set(multiprocessing.active_children())
    loader = pyshard.Loader(numbered(tmp_path, [8]), 2, num_workers=2)
    batches = iter(loader)
    next(batches)
    assert len(set(multiprocessing.active_children()) - before) == 2
    if ending == "last batch":
        take(batches, 3)
    elif ending == "dropped":
        del batches
    else:
        loader.close()
        with pytest.raises(RuntimeError, match="the loader was closed"):
            next(batches)
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.gpu
def test_the_workers_batches_are_pinned(augmented):
    batches = list(make("loader", augmented, 8, workers=2, pin_memory=True)[0])
    assert all(value.is_pinned() for batch in batches for value in batch.values())
    assert same([batches], epochs(augmented, 8, 1))


def test_workers_in_a_garbage_cycle_end_by_themselves(augmented):
    before = set(multiprocessing.active_children())
    cycle = [iter(pyshard.Loader(augmented, 4, num_workers=1))]
    cycle.append(cycle)
    next(cycle[0])
    (worker,) = set(multiprocessing.active_children()) - before
    del cycle
    gc.collect()
    worker.join(30)
    assert worker.exitcode == 0


@pytest.mark.usefixtures("_forked")
@pytest.mark.parametrize("loader", [pyshard.Loader, torch.utils.data.DataLoader])
def test_workers_do_not_finalise_the_garbage_that_they_inherit(augmented, loader):
    finalised = []

    class Decoder:
        def __del__(self):
            finalised.append(True)

    def collate(_):
        gc.collect()
        return gc.isenabled(), len(finalised)

    thresholds = gc.get_threshold()
    gc.set_threshold(0)
    try:
        garbage = Decoder()
        garbage.cycle = garbage
        del garbage
        batches = loader(augmented.subset([0]), 1, num_workers=1, collate_fn=collate)
        assert [tuple(batch) for batch in batches] == [(True, 0)]
        assert gc.isenabled()
    finally:
        gc.set_threshold(*thresholds)
