"""The iterable dataset and the sampler under torchdata's StatefulDataLoader."""

import copy

import pytest

from ordering import epochs, flat, labels, make, numbered, take
from shards import same

torchdata = pytest.importorskip("torchdata.stateful_dataloader")

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital"),
    pytest.mark.parametrize("way", ["iterable", "sampler"]),
]


def stateful(way, dataset, batch_size, workers, persistent=False, **order):
    # Epochs have to be longer than the prefetch; see test_short_epochs_resume_with_set_epoch.
    options = {"prefetch_factor": 1, "persistent_workers": persistent} if workers else {}
    outer = torchdata.StatefulDataLoader
    return make(
        way, dataset, batch_size, workers=workers, outer=outer, outer_options=options, **order
    )


def states_of_an_epoch(loader):
    """Before the loop, at each step, and after the loop."""
    states = [copy.deepcopy(loader.state_dict())]
    states += [copy.deepcopy(loader.state_dict()) for _ in loader]
    return [*states, copy.deepcopy(loader.state_dict())]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("size", "drop_last"), [(9, False), (11, False), (11, True)])
def test_resuming_from_every_step(tmp_path, way, workers, size, drop_last):
    setup = way, numbered(tmp_path, [size]), 3, workers
    expected = epochs(setup[1], 3, 3, drop_last=drop_last)
    steps = len(expected[0])
    # The two cases in which only the DataLoader knows that its last batch was the last.
    empty_pass = drop_last if way == "sampler" else (size, drop_last, workers) == (11, False, 0)
    for step, state in enumerate(states_of_an_epoch(stateful(*setup, drop_last=drop_last)[0])):
        loader, _ = stateful(*setup, drop_last=drop_last)
        loader.load_state_dict(state)
        if step < steps - 1:
            assert same(list(loader), expected[0][step:]), step
        elif step < steps or (step == steps and empty_pass):
            assert same([list(loader), list(loader)], [expected[0][step:], expected[1]]), step
        else:
            assert same([list(loader), list(loader)], expected[1:]), step


@pytest.mark.parametrize("workers", [0, 2])
def test_resuming_from_every_step_with_set_epoch(augmented, way, workers):
    setup = way, augmented, 5, workers
    ranks = {"rank": 1, "world_size": 3}
    expected = epochs(augmented, 5, 4, **ranks)
    loader, owner = stateful(*setup, **ranks)
    owner.set_epoch(2)
    *during, after = states_of_an_epoch(loader)
    for step, state in [*enumerate(during), (None, after)]:
        loader, owner = stateful(*setup, **ranks)
        loader.load_state_dict(state)
        if step is not None:
            owner.set_epoch(2)
            assert same(list(loader), expected[2][step:]), step
        if step in (len(during) - 1, None):
            owner.set_epoch(3)
            assert same(list(loader), expected[3]), step


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (3, True)])
def test_a_resumed_run_resumes(tmp_path, way, workers, persistent):
    dataset = numbered(tmp_path, [15])
    batches, state = [], {}
    for steps in [1, 4, 1, 1, 3, 5]:
        loader, _ = stateful(way, dataset, 3, workers, persistent)
        loader.load_state_dict(state)
        batches += take(loader, steps)
        state = copy.deepcopy(loader.state_dict())
    assert same(batches + list(loader), flat(epochs(dataset, 3, 4)))


def test_persistent_workers_go_on_after_a_finished_state(tmp_path, way):
    setup = way, numbered(tmp_path, [15]), 3, 2, True
    state = states_of_an_epoch(stateful(*setup)[0])[-1]
    loader, _ = stateful(*setup)
    loader.load_state_dict(state)
    assert same([list(loader), list(loader)], epochs(setup[1], 3, 3)[1:])


def test_short_epochs_resume_with_set_epoch(tmp_path, way):
    setup = way, numbered(tmp_path, [6]), 3, 3
    expected = epochs(setup[1], 3, 2)[1]
    *_, last_batch, after = states_of_an_epoch(stateful(*setup)[0])
    for state, epoch in [(last_batch, None), (last_batch, 1), (after, 1)]:
        loader, owner = stateful(*setup)
        loader.load_state_dict(state)
        if epoch is not None:
            owner.set_epoch(epoch)
        assert same(list(loader), expected)


def test_another_epoch_is_whole_after_a_state_from_mid_epoch(tmp_path, way):
    setup = way, numbered(tmp_path, [15]), 3, 2
    state = states_of_an_epoch(stateful(*setup)[0])[1]
    loader, owner = stateful(*setup)
    loader.load_state_dict(state)
    owner.set_epoch(1)
    assert sorted(labels(loader)) == sorted(labels(epochs(setup[1], 3, 2)[1]))


def test_a_state_from_another_dataset_is_refused(tmp_path, way):
    dataset = numbered(tmp_path, [15])
    state = states_of_an_epoch(stateful(way, dataset, 3, 0)[0])[1]
    loader, _ = stateful(way, dataset.subset(range(14)), 3, 0)
    loader.load_state_dict(state)
    with pytest.raises(ValueError, match="from another dataset"):
        list(loader)
