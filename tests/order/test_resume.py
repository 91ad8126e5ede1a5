"""Saving a state and going on from it."""

import json
import pickle
import random
import shutil

import pytest

import pyshard
from ordering import LABELS, WAYS, epochs, flat, labels, make, numbered, take, valid_labels
from pyshard import transforms as T
from shards import numbered_shards, same, write_tar


def state_after(steps, dataset, batch_size, **order):
    loader, _ = make("loader", dataset, batch_size, **order)
    take(loader, steps)
    return loader.state_dict()


def run_with_states(loader, owner, passes):
    batches, states = [], [owner.state_dict()]
    for _ in range(passes):
        for batch in loader:
            batches.append(batch)
            states.append(json.loads(json.dumps(owner.state_dict())))
    return batches, states


@pytest.mark.parametrize("way", WAYS)
def test_resuming_from_every_step_gives_the_same_pixels(augmented, way):
    image = pyshard.Image(transform=[T.RandomResizedCrop(16), T.RandomHorizontalFlip()])
    augmented = augmented.with_fields({"image": image, **LABELS})
    expected = flat(epochs(augmented, 5, 3))
    _, states = run_with_states(*make(way, augmented, 5), 1)
    assert len(states) == 11
    for step, state in enumerate(states):
        loader, owner = make(way, augmented, 5)
        owner.load_state_dict(state)
        assert owner.state_dict() == state
        assert len(loader) == 10
        assert same(flat(loader for _ in range(2 if step == 10 else 3)), expected[step:])


@pytest.mark.parametrize("way", WAYS)
def test_a_resumed_run_resumes(augmented, way):
    batches, state = [], make(way, augmented, 5)[1].state_dict()
    for steps in [0, 7, 1, 2, 3, 7, 10]:
        loader, owner = make(way, augmented, 5)
        owner.load_state_dict(state)
        batches += take(loader, steps)
        state = owner.state_dict()
    assert same(batches, flat(epochs(augmented, 5, 3)))


@pytest.mark.filterwarnings("ignore:the global batch size changes")
@pytest.mark.parametrize("seed", range(30))
def test_any_state_goes_on_with_any_ranks_and_batch_size(tmp_path, seed):
    draw = random.Random(seed)
    dataset = numbered(tmp_path, [draw.randint(4, 20) for _ in range(draw.randint(3, 5))])
    order = {"seed": seed, "samples_per_epoch": draw.choice([None, draw.randint(12, 90)])}
    whole = [flat(labels(epoch)) for epoch in epochs(dataset, 7, 2, **order)]
    order["drop_last"] = draw.random() < 0.5

    ranks, batch_size, way = draw.randint(1, 3), draw.randint(1, 4), draw.choice(WAYS[:2])
    runs = [
        run_with_states(*make(way, dataset, batch_size, rank=r, world_size=ranks, **order), 1)
        for r in range(ranks)
    ]
    states = runs[0][1]
    assert all(run[1] == states for run in runs)
    step = draw.choice([len(states) - 1, *draw.choices(range(len(states)), k=2)])
    rest = whole[1] if step == len(states) - 1 else whole[0][step * ranks * batch_size :]

    ranks, batch_size, way = draw.randint(1, 3), draw.randint(1, 4), draw.choice(WAYS[:2])
    if order["drop_last"]:
        rest = rest if len(rest) >= ranks * batch_size else whole[1]
        rest = rest[: len(rest) - len(rest) % (ranks * batch_size)]
    sizes = set()
    for rank in range(ranks):
        workers = 2 if seed % 3 == rank == 0 else 0
        loader, owner = make(
            way, dataset, batch_size, workers=workers, rank=rank, world_size=ranks, **order
        )
        owner.load_state_dict(states[step])
        batches = list(loader)
        assert valid_labels(batches) == rest[rank::ranks]
        sizes.add(tuple(map(len, labels(batches))))
    assert len(sizes) == 1


@pytest.mark.parametrize(("ranks", "batch_size"), [(3, 32), (1, 32), (1, 64)])
def test_the_other_360_of_1000_samples_follow_on_other_ranks(tmp_path, ranks, batch_size, recwarn):
    dataset = numbered(tmp_path, [1000])
    before = [make("loader", dataset, 32, rank=rank, world_size=2)[0] for rank in range(2)]
    seen = valid_labels(flat(take(loader, 10) for loader in before))
    after = []
    for rank in range(ranks):
        loader, _ = make("loader", dataset, batch_size, rank=rank, world_size=ranks)
        loader.load_state_dict(before[0].state_dict())
        after.append(list(loader))
    assert len(seen) == 640
    assert sorted(seen + valid_labels(flat(after))) == list(range(1000))
    assert len(set(map(len, after))) == 1
    warned = any("changes from 64" in str(warning.message) for warning in recwarn)
    assert warned == (ranks * batch_size != 64)


@pytest.mark.parametrize("way", WAYS)
def test_nothing_consumed_is_read_again(tmp_path, way):
    read = []
    label = pyshard.Label(transform=lambda value: read.append(value) or value)
    dataset = numbered(tmp_path, [40], {"label": label})
    state = state_after(7, dataset.with_fields(LABELS), 4)
    loader, owner = make(way, dataset, 4)
    owner.load_state_dict(state)
    assert flat(labels(loader)) == read
    assert len(read) == 12


def test_resuming_far_into_an_epoch_takes_no_time(tmp_path):
    loader, _ = make("loader", numbered(tmp_path, [5]), 5, samples_per_epoch=10**18)
    loader.load_state_dict({**loader.state_dict(), "epoch": 10**9, "position": 10**18 - 5})
    assert sorted(valid_labels(loader)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("set_first", [True, False])
@pytest.mark.parametrize(
    ("steps", "epoch", "skipped"), [(2, 0, 2), (2, 1, 0), (6, 0, 6), (6, 1, 0)]
)
def test_a_position_applies_once_and_only_to_its_epoch(
    tmp_path, way, set_first, steps, epoch, skipped
):
    dataset = numbered(tmp_path, [46])
    expected = epochs(dataset, 8, 2)[epoch]
    loader, owner = make(way, dataset, 8)
    if set_first:
        owner.set_epoch(epoch)
    owner.load_state_dict(state_after(steps, dataset, 8))
    if not set_first:
        owner.set_epoch(epoch)
    assert same(list(loader), expected[skipped:])
    owner.set_epoch(epoch)
    assert same(list(loader), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", WAYS)
def test_a_finished_epoch_stays_finished_with_a_smaller_batch(tmp_path, way):
    dataset = numbered(tmp_path, [46])
    loader, owner = make(way, dataset, 2, drop_last=True)
    owner.load_state_dict(state_after(5, dataset, 8, drop_last=True))
    assert same(list(loader), epochs(dataset, 2, 2)[1])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("workers", "done", "looked"), [(0, 2, 1), (0, 2, 3), (2, 2, 1)])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_look_keeps_a_loaded_position(tmp_path, way, workers, done, looked, sets_epoch):
    dataset = numbered(tmp_path, [46])
    loader, owner = make(way, dataset, 3, workers=workers)
    owner.load_state_dict(state_after(done, dataset, 3))
    take(loader, looked)
    if sets_epoch:
        owner.set_epoch(0)
    first, second = epochs(dataset, 3, 2)
    assert same([list(loader), list(loader)], [first[done:], second])


def test_a_state_overrules_an_epoch_that_was_chosen_for_an_earlier_pass(tmp_path):
    dataset = numbered(tmp_path, [46])
    loader, _ = make("loader", dataset, 8)
    loader.set_epoch(3)
    take(batches := iter(loader), 2)
    loader.load_state_dict(state := state_after(2, dataset, 8))
    list(batches)
    assert loader.state_dict() == state
    assert same(list(loader), epochs(dataset, 8, 1)[0][2:])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.since("torch", "2.4")
def test_a_distributed_checkpoint_cannot_hide_the_repeats(tmp_path):
    import torch.distributed.checkpoint as dcp

    dataset = numbered(tmp_path, [46])
    saved, same_options, plain = (make("loader", dataset, 8, repeats=n)[0] for n in (3, 3, 1))
    take(batches := iter(saved), 2)
    dcp.save({"loader": saved}, checkpoint_id=tmp_path / "saved")
    dcp.load({"loader": same_options}, checkpoint_id=tmp_path / "saved")
    assert same(list(same_options), list(batches))
    with pytest.raises(ValueError, match="saved with repeats=3, not 1"):
        dcp.load({"loader": plain}, checkpoint_id=tmp_path / "saved")


@pytest.mark.parametrize("way", WAYS)
def test_a_loaded_state_survives_pickling(tmp_path, way):
    dataset = numbered(tmp_path, [46])
    loader, owner = make(way, dataset, 8)
    owner.load_state_dict(state_after(2, dataset, 8))
    assert same(list(pickle.loads(pickle.dumps(loader))), epochs(dataset, 8, 1)[0][2:])


def test_a_wrapper_that_forwards_attributes_has_the_state_of_its_dataset(tmp_path):
    dataset = numbered(tmp_path, [6, 4])

    class Wrapper:
        def __len__(self):
            return len(dataset)

        def __getattr__(self, name):
            return getattr(dataset, name)

    states = [pyshard.ShardSampler(each).state_dict() for each in (Wrapper(), dataset)]
    assert states[0] == states[1]


@pytest.mark.parametrize("way", WAYS)
def test_a_state_fits_the_same_samples_anywhere_and_no_others(tmp_path, way):
    dataset = numbered(tmp_path / "here", [6, 4])
    state = state_after(1, dataset, 4)
    moved = pyshard.ShardDataset(shutil.copytree(tmp_path / "here", tmp_path / "moved"), ("txt",))
    loader, owner = make(way, moved, 4)
    owner.load_state_dict(state)
    assert [len(captions) for (captions,) in loader] == [4, 2]

    other_keys = write_tar(tmp_path / "other.tar", {f"x{n}.cls": "0" for n in range(10)})
    for other in (
        pyshard.ShardDataset(other_keys, LABELS),
        pyshard.ShardDataset(numbered_shards(tmp_path / "swapped", [6, 4])[::-1], LABELS),
        dataset.subset(range(9, -1, -1)),
    ):
        with pytest.raises(ValueError, match="from another dataset"):
            make(way, other, 4)[1].load_state_dict(state)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "saved with seed=1, not 0"),
        ({"shuffle": False}, "saved with shuffle=False, not True"),
        ({"samples_per_epoch": 5}, "saved with samples_per_epoch=5, not None"),
        ({"version": 3}, "has version 3"),
        ({"position": 11}, "position must be at most 10"),
        ({"epoch": -1}, "epoch must be at least 0"),
        ({"global_batch_size": 0}, "global_batch_size must be at least 1"),
    ],
)
def test_a_state_with_other_settings_is_refused(tmp_path, way, change, message):
    _, owner = make(way, numbered(tmp_path, [10]), 4)
    before = owner.state_dict()
    with pytest.raises(ValueError, match=message):
        owner.load_state_dict({**before, **change})
    assert owner.state_dict() == before


@pytest.mark.parametrize("state", [None, {}, {"version": 1}, {"loader": {}}])
def test_something_that_is_no_state_is_refused(tmp_path, state):
    with pytest.raises(ValueError, match=r"pass what state_dict\(\) returned"):
        pyshard.Loader(numbered(tmp_path, [10]), 4).load_state_dict(state)
