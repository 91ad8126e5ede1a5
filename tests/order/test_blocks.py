"""shuffle=Blocks(...): what the order promises, and how it resumes."""

import dataclasses
import json
import pickle
import random
import runpy
import sys
import warnings

import numpy as np
import pytest

import pyshard
import seams
from ordering import WAYS, epochs, make, numbered, take, valid_labels
from pyshard import Blocks
from shards import ROOT, run, same

SMALL = Blocks(run=3, window=2)


def share(size, blocks, rank=0, world_size=1, place=(0, 0), samples_per_epoch=None, seed=0):
    options = {"shuffle": blocks, "seed": seed, "samples_per_epoch": samples_per_epoch}
    epoch, consumed = place
    return seams.native_share(
        size, rank=rank, world_size=world_size, epoch=epoch, consumed=consumed, **options
    )


def samples(share):
    indices, _, _, valid = share.picks(0, share.samples)
    return indices[valid].tolist()


def stretches(indices):
    """How many reads of neighbours it takes to get them."""
    return 1 + int((np.diff(np.sort(indices)) > 1).sum())


def test_each_sample_comes_once_a_round_on_any_number_of_ranks():
    draw = random.Random(0).randint
    for seed in range(400):
        size, ranks = draw(1, 90), draw(1, 5)
        blocks = Blocks(run=draw(1, 12), window=draw(1, 6), lanes=draw(1, 9))
        alone = samples(share(size, blocks, samples_per_epoch=2 * size, seed=seed))
        assert sorted(alone[:size]) == sorted(alone[size:]) == list(range(size)), (size, blocks)
        for rank in range(ranks):
            second = share(size, blocks, rank, ranks, (1, 0), seed=seed)
            assert samples(second) == alone[size + rank :: ranks], (size, blocks)


@pytest.mark.parametrize("name", ["run", "window", "lanes"])
def test_huge_values(name):
    for blocks in (Blocks(**{name: 2**62}), Blocks(**{"run": 2**32, "window": 2**32, name: 2**62})):
        assert sorted(samples(share(50, blocks))) == list(range(50))
        indices = share(2**62, blocks, place=(2**53, 2**62 - 9)).picks(0, 9)[0].tolist()
        assert len({index for index in indices if 0 <= index < 2**62}) == 9


@pytest.mark.parametrize("consumed", [0, 1000, 1001])
def test_a_rank_reads_few_runs_in_each_window(consumed):
    for rank in range(4):
        mine = share(10_007, Blocks(run=10, window=8), rank, 4, (3, consumed))
        indices, _, _, valid = mine.picks(0, mine.samples)
        indices, windows = indices[valid], mine.windows(0, mine.samples)[valid]
        _, starts, counts = np.unique(windows, return_index=True, return_counts=True)
        assert set(np.diff(windows)) == {0, 1}
        assert set(counts[1:-1]) == {80}
        # A lane may begin inside a run, and one run wraps around the dataset's end.
        assert all(stretches(window) <= 10 for window in np.split(indices, starts[1:])[1:])
        assert stretches(indices[starts[1] :][:20]) > 10  # It is shuffled.


def test_runs_move_from_epoch_to_epoch():
    blocks = Blocks(run=100, window=1)
    firsts = [samples(share(1000, blocks, place=(epoch, 0)))[:100] for epoch in range(8)]
    assert len({min(first) % 100 for first in firsts}) > 4


def test_window_numbers():
    blocks = Blocks(run=2, window=2, lanes=2)
    two_rounds = share(9, blocks, samples_per_epoch=18)
    assert two_rounds.windows(0, 99).tolist() == [0] * 8 + [1] + [2] * 8 + [3]
    assert share(9, blocks, 1, 2, (1, 0)).windows(3, 2).tolist() == [2, 2]  # The last is padding.
    assert share(9, True, place=(1, 0)).windows(2, 3).tolist() == [0, 0, 0]
    assert share(0, blocks).windows(0, 3).tolist() == []


def test_the_default_run_fills_a_large_read(dataset_of):
    dataset = dataset_of({f"{n}.bin": bytes(400_000) for n in range(3)})
    saved = pyshard.Loader(dataset, 1, shuffle=Blocks(), rank=0, world_size=3).state_dict()
    assert saved["shuffle"] == {"run": 4, "window": 64, "lanes": 3}
    assert pyshard.ShardSampler(range(9), shuffle=Blocks()).state_dict()["shuffle"]["run"] == 64
    assert list(pyshard.Loader(dataset_of({}), 1, shuffle=Blocks())) == []


def test_the_lanes_follow_a_world_size_that_comes_late(monkeypatch):
    sampler = pyshard.ShardSampler(range(20), shuffle=SMALL)
    assert len(sampler) == 20
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert sampler.state_dict()["shuffle"]["lanes"] == 4


@pytest.mark.parametrize(("way", "workers"), [("iterable", 2), ("sampler", 0), ("loader", 1)])
def test_all_ways_give_the_same_batches(augmented, way, workers):
    order = {"shuffle": SMALL, "rank": 1, "world_size": 3, "seed": 5}
    loader, _ = make(way, augmented, 4, workers=workers, **order)
    assert same([list(loader), list(loader)], epochs(augmented, 4, 2, **order))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.filterwarnings("ignore:.*ranks read each lane", "ignore:the global batch size changes")
def test_resuming_from_every_step_adopts_the_run_and_the_lanes(tmp_path, way):
    dataset = numbered(tmp_path, [13, 10])
    two_lanes = dataclasses.replace(SMALL, lanes=2)
    whole = [valid_labels(epoch) for epoch in epochs(dataset, 4, 2, shuffle=two_lanes)]
    loader, owner = make(way, dataset, 2, shuffle=SMALL, rank=0, world_size=2)
    states = [owner.state_dict(), *(owner.state_dict() for _ in loader)]
    for step, state in enumerate(json.loads(json.dumps(states))):
        for size in (1, 2, 3):
            for rank in range(size):
                ranks = {"rank": rank, "world_size": size}
                loader, owner = make(way, dataset, 2, shuffle=Blocks(window=2), **ranks)
                owner.load_state_dict(state)
                for epoch, start in ((0, 4 * step), (1, 0)):
                    owner.set_epoch(epoch)
                    assert valid_labels(loader) == whole[epoch][start + rank :: size], (step, ranks)
                assert owner.state_dict()["shuffle"] == state["shuffle"]


def test_persistent_workers_adopt_a_state_that_is_loaded_later(tmp_path):
    dataset, saved = numbered(tmp_path, [23]), Blocks(run=3, window=2, lanes=2)
    options = {"shuffle": Blocks(window=2), "outer_options": {"persistent_workers": True}}
    loader, stream = make("iterable", dataset, 4, workers=2, **options)
    list(loader)
    other = pyshard.Loader(dataset, 4, shuffle=saved)
    take(other, 2)
    stream.load_state_dict(other.state_dict())
    first, second = epochs(dataset, 4, 2, shuffle=saved)
    assert same([list(loader), list(loader)], [first[2:], second])


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_new_workers_keep_what_earlier_ones_adopted(tmp_path):
    outer = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    dataset, saved = numbered(tmp_path, [23]), Blocks(run=3, window=2, lanes=2)
    other, loader = (
        make("iterable", dataset, 4, workers=2, outer=outer, shuffle=shuffle)[0]
        for shuffle in (saved, Blocks(window=2))
    )
    take(other, 2)
    loader.load_state_dict(other.state_dict())
    first, second = epochs(dataset, 4, 2, shuffle=saved)
    assert same([list(loader), list(loader)], [first[2:], second])


def test_what_was_adopted_is_pickled_and_gives_way_to_the_next_state():
    sampler = pyshard.ShardSampler(range(40), shuffle=Blocks())
    for size in (3, 5):
        other = pyshard.ShardSampler(range(40), shuffle=Blocks(run=size, lanes=size))
        sampler.load_state_dict(other.state_dict())
        assert list(pickle.loads(pickle.dumps(sampler))) == list(other)
    assert sampler.shuffle == Blocks()


@pytest.mark.parametrize(
    ("saved", "given"),
    [
        (SMALL, True),
        (True, SMALL),
        (SMALL, Blocks(run=4, window=2)),
        (SMALL, Blocks(run=3)),
        (SMALL, Blocks(window=2, lanes=2)),
    ],
)
def test_a_state_with_another_shuffle_is_refused(saved, given):
    state = pyshard.ShardSampler(range(9), shuffle=saved).state_dict()
    with pytest.raises(ValueError, match=r"saved with shuffle=.*Blocks\(run=.*use the same value"):
        pyshard.ShardSampler(range(9), shuffle=given).load_state_dict(state)


def test_a_refused_state_leaves_nothing_behind():
    sampler = pyshard.ShardSampler(range(9), shuffle=Blocks(window=2))
    before = sampler.state_dict()
    state = pyshard.ShardSampler(range(9), shuffle=SMALL).state_dict()
    for damage in ({"seed": 1}, {"position": 10}, {"shuffle": {"run": 3, "window": 2}}):
        with pytest.raises((TypeError, ValueError), match="the state"):
            sampler.load_state_dict(state | damage)
    assert sampler.state_dict() == before


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("lanes", "indices", "expected"),
    [
        (None, [0, 2, 3, 7], None),
        (8, [0, 2, 3, 7], None),
        (6, [0, 2, 3, 7], "with Blocks(lanes=6) on 4 ranks, 2 ranks read each lane"),
        (None, [7, 2, 3, 0], 'split(by="shard")'),
    ],
)
def test_scattered_reads_warn_once_when_a_pass_starts(tmp_path, way, lanes, indices, expected):
    dataset = numbered(tmp_path, [8]).subset(indices)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader, _ = make(way, dataset, 1, shuffle=Blocks(lanes=lanes), rank=1, world_size=4)
        assert (len(loader), caught) == (1, [])
        assert len(take(loader, 9) + take(loader, 9)) == 2
    assert [expected in str(warning.message) for warning in caught] == [True] * bool(expected)


def test_blocks_are_plain_values():
    blocks = Blocks(run=np.int64(3))
    assert repr(blocks) == "Blocks(run=3, window=64, lanes=None)"
    assert {blocks, pickle.loads(pickle.dumps(blocks))} == {Blocks(run=3)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        blocks.run = 4


def test_blocks_need_no_torch(tmp_path):
    source = "import sys, pyshard; pyshard.Blocks(); assert 'torch' not in sys.modules"
    run("-c", source, cwd=tmp_path)


def test_the_benchmark_prints_its_table(monkeypatch, capsys):
    pytest.importorskip("webdataset")
    monkeypatch.setattr(sys, "argv", ["bench", "shuffle", "--samples", "16384"])
    monkeypatch.syspath_prepend(ROOT)
    runpy.run_module("bench", run_name="__main__")
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[2:]]
    classes = [int(row[3]) for row in rows]
    assert len(classes) == 8
    assert 220 < classes[0] < 232  # 256 draws from 1,000 classes give 226.
    assert classes[1] < classes[2] < classes[3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run": 0}, "run must be at least 1"),
        ({"window": None}, "window must be an integer"),
        ({"lanes": 1.5}, "lanes must be an integer"),
        ({"lanes": 2**63}, "lanes must be at most"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Blocks(**options)
