"""The iterable dataset in a DataLoader's worker processes."""

import copy
import multiprocessing
import pickle
import time

import pytest
import torch
from torch.utils.data import DataLoader

import pyshard
import seams
from ordering import epochs, labels, make, numbered, take
from shards import same


@pytest.fixture
def dataset(tmp_path):
    return numbered(tmp_path, [20, 9, 17])


def with_workers(dataset, **options):
    return make("iterable", dataset, 8, workers=2, outer_options=options)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_every_start_method_gives_the_loaders_epochs_persistent_or_not(augmented, method):
    multiprocessing.set_forkserver_preload([seams.iterable_module.__name__])
    expected = epochs(augmented, 8, 3)
    stream = pyshard.IterableShardDataset(augmented, 8, shuffle=True)
    options = {"num_workers": 2, "collate_fn": pyshard.collate, "multiprocessing_context": method}
    passing = DataLoader(stream, 8, **options)
    persistent = DataLoader(stream, 8, persistent_workers=True, **options)
    assert same([list(passing), list(persistent), list(persistent)], expected)
    stream.set_epoch(0)
    assert same(list(persistent), expected[0])


@pytest.mark.parametrize("prefetch_factor", [1, 8])
def test_prefetching_changes_nothing(augmented, prefetch_factor):
    loader, _ = with_workers(augmented, prefetch_factor=prefetch_factor)
    assert same([list(loader)], epochs(augmented, 8, 1))


@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set")
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_pinning_changes_nothing(augmented, gpu):
    batches = list(with_workers(augmented, pin_memory=True)[0])
    assert same([batches], epochs(augmented, 8, 1))
    assert not gpu or all(batch["image"].is_pinned() for batch in batches)


def test_default_collate_works_too(augmented):
    assert same([list(with_workers(augmented, collate_fn=None)[0])], epochs(augmented, 8, 1))


def collate_and_look(samples):
    shared = all(sample["image"].is_shared() for sample in samples)
    images = pyshard.collate(samples)["image"]
    return shared and images.data_ptr() == samples[0]["image"].data_ptr()


@pytest.mark.parametrize("way", ["iterable", "sampler"])
@pytest.mark.parametrize("batch_size", [2, 8])
def test_workers_decode_straight_into_shared_memory(augmented, way, batch_size):
    options = {"collate_fn": collate_and_look}
    loader, _ = make(way, augmented, batch_size, workers=2, outer_options=options)
    assert list(loader) == [True] * len(loader)


def test_epochs_advance_when_torch_is_seeded_before_each(dataset):
    loader, _ = with_workers(dataset)
    with torch.random.fork_rng(devices=[]):
        for expected in epochs(dataset, 8, 10):
            torch.manual_seed(0)
            assert same(list(loader), expected)


def test_loaders_with_other_worker_counts_share_the_epochs(dataset):
    stream = pyshard.IterableShardDataset(dataset, 8, shuffle=True)
    passes = [
        list(DataLoader(stream, 8, num_workers=workers, collate_fn=pyshard.collate))
        for workers in (2, 0, 1, 2)
    ]
    assert same(passes, epochs(dataset, 8, 4))


def with_a_late_worker(dataset, state=None):
    """Worker 1 of the first pass starts only once the event is set."""
    event = multiprocessing.get_context("fork").Event()
    loader, stream = with_workers(
        dataset,
        multiprocessing_context="fork",
        worker_init_fn=lambda worker: worker == 1 and event.wait(30),
    )
    if state:
        stream.load_state_dict(state)
    batches = iter(loader)
    loader.worker_init_fn = None
    return loader, stream, next(batches), batches, event


def test_a_late_worker_keeps_to_its_pass_when_another_has_begun(dataset):
    expected = epochs(dataset, 8, 3)
    loader, _, first, rest, event = with_a_late_worker(dataset)
    second = list(loader)
    event.set()
    assert same([[first, *rest], second, list(loader)], expected)


def test_a_late_worker_keeps_to_its_pass_after_set_epoch(dataset):
    _, stream, first, rest, event = with_a_late_worker(dataset)
    stream.set_epoch(3)
    event.set()
    assert same([[first, *rest]], epochs(dataset, 8, 1))


def test_a_late_worker_resumes_after_the_other_has_reached_the_end(dataset):
    take(saved := make("loader", dataset, 8)[0], 3)
    _, stream, first, rest, event = with_a_late_worker(dataset, saved.state_dict())
    while seams.has_unused_state(stream):
        time.sleep(0.01)
    event.set()
    assert same([first, *rest], epochs(dataset, 8, 1)[0][3:])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_from_the_same_epoch_on_its_own(dataset, clone):
    expected = epochs(dataset, 8, 3)
    loader, _ = with_workers(dataset)
    list(loader)
    other = clone(loader)
    assert same([list(other), list(other)], expected[1:])
    other.dataset.set_epoch(0)
    assert same(list(loader), expected[1])


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loaders_state_reaches_the_workers(dataset, persistent):
    expected = epochs(dataset, 8, 2)
    saved, _ = make("loader", dataset, 8)
    take(saved, 3)
    loader, stream = with_workers(dataset, persistent_workers=persistent)
    list(loader)
    stream.load_state_dict(saved.state_dict())
    assert same([list(loader), list(loader)], [expected[0][3:], expected[1]])


def test_the_parent_does_not_make_up_a_state_for_its_workers(dataset):
    loader, stream = with_workers(dataset)
    take(loader, 2)
    with pytest.raises(RuntimeError, match="StatefulDataLoader"):
        stream.state_dict()


def test_a_state_can_end_inside_a_batch(dataset):
    stream, other = (pyshard.IterableShardDataset(dataset, 8) for _ in range(2))
    assert len(take(stream, 11)) == 11
    other.load_state_dict(stream.state_dict())
    assert labels([pyshard.collate(list(other))]) == [list(range(11, 46))]
