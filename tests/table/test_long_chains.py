"""The cost of a view depends on its samples, and not on how many steps or datasets built it.

These tests count calls and bytes. They do not measure time.
"""

import hashlib
import pickle
import random
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pyshard
import seams
from pyshard import Column, Joined, Json, Key, Loader, ShardDataset
from shards import numbered_shards, write_tar

SIZE = 1300


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return numbered_shards(tmp_path_factory.mktemp("long"), [500, 300, 100, 400])


@pytest.fixture
def dataset(shards):
    return ShardDataset(shards, ("cls",))


def labels(dataset):
    return [int(key) for key in dataset.keys()]  # noqa: SIM118


def count_calls(function):
    calls = 0

    def count(_frame, event, _argument):
        nonlocal calls
        calls += event == "call"

    previous = sys.getprofile()
    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(previous)
    return calls


# Each step takes a view and the list of its labels, and returns the next view and list.


def mask(view, expected):
    return view.subset(np.arange(len(view)) != 7), expected[:7] + expected[8:]


def reverse(view, expected):
    return view.subset(np.arange(len(view))[::-1]), expected[::-1]


def reverse_and_mask(view, expected):
    return mask(*reverse(view, expected))


def split(view, expected):
    return view.split([1 - 1e-7, 1e-7], seed=None)[0], expected[:-1]


def rotate(view, expected):
    return view.subset(range(1, len(view))) + view.subset([0]), expected[1:] + expected[:1]


def add_subset(view, expected):
    return view + view.subset([-1, 3]), [*expected, expected[-1], expected[3]]


def prepend_mask(view, expected):
    return view.subset(np.arange(len(view)) == 5) + view, [expected[5], *expected]


@pytest.mark.parametrize(
    "step", [mask, reverse, reverse_and_mask, split, rotate, add_subset, prepend_mask]
)
def test_1200_steps_in_a_row(dataset, step):
    view, expected, calls = dataset, list(range(SIZE)), []
    for number in range(1200):
        view, expected = step(view, expected)
        if not 100 <= number < 1100:
            keys = view.keys()
            calls.append(count_calls(lambda: (keys[0], keys[-1])))  # noqa: B023
    assert max(calls[-100:]) <= max(calls[:100])
    assert labels(view) == labels(pickle.loads(pickle.dumps(view))) == expected
    assert view[-1] == (expected[-1],)
    assert sum(view.shard_counts().values()) == len(expected)
    assert Loader(view, 1).state_dict()
    assert len(pickle.dumps(view)) < 500 * (SIZE + len(view))


def test_1200_random_splits_in_a_row(dataset):
    view, removed = dataset, []
    for seed in range(1200):
        view, last = view.split([1 - 1e-7, 1e-7], seed=seed)
        removed += labels(last)
    assert sorted(labels(pickle.loads(pickle.dumps(view))) + removed) == list(range(SIZE))


@pytest.mark.parametrize("fields", [None, ("cls",)])
def test_adding_a_subset_does_not_double_the_work_for_a_batch(dataset, fields):
    calls = []
    for _ in range(40):
        subset = dataset.subset([0, -1])
        dataset = dataset + (subset.with_fields(fields) if fields else subset)
        dataset[0]
        calls.append(count_calls(lambda: dataset[0]))  # noqa: B023
    assert calls[-1] <= calls[0] * (40 if fields else 1)  # New fields need one new binding.


def test_a_long_chain_of_masks_takes_two_bits_for_each_sample(dataset):
    sizes, view = [], dataset
    for _ in range(100):
        view = view.subset(np.ones(SIZE, bool))
        sizes.append(len(pickle.dumps(view)) - len(pickle.dumps(dataset)))
    assert min(sizes[30:]) < 2 * SIZE // 8 + 300


def test_weights_still_apply_at_the_end_of_a_long_chain(dataset_of):
    members = {"a.cls": "bad", "b.cls": "1", "c.cls": "2"}
    view = dataset_of(members, ("cls",), on_error="replace")
    for _ in range(40):
        view = view.subset([True] * 3)
        weighted = pyshard.weighted(view, [1, 0, 1])
        for source in (weighted, pyshard.mix([weighted], [1]), pyshard.mix([weighted] * 2, [1, 1])):
            assert set(next(iter(Loader(source, 3)))[0].tolist()) == {2}


def random_chain(first, second, seed, steps):
    """Apply random steps of every kind. Changing this function invalidates `RELEASED`."""
    draw, view = random.Random(seed), first
    for _ in range(steps):
        size, choice = len(view), draw.random()
        if choice < 0.3:
            view = view.subset([draw.random() < 0.98 for _ in range(size)])
        elif choice < 0.45:
            indices = [int(draw.random() * size) for _ in range(size)]
            view = view.subset(sorted(indices) if draw.random() < 0.5 else indices)
        elif choice < 0.7:
            view = view.split([0.95, 0.05], seed=None if draw.random() < 0.5 else 3)[0]
        elif choice < 0.85:
            view = view + view.subset([int(draw.random() * size) for _ in range(9)])
        elif choice < 0.95:
            view = second.split([0.3, 0.7], seed=None)[0] + view
        else:
            view = view + first
    return view


def summary(view):
    """Hash the resume state and the order of a view, and those of its split by shard."""
    parts = [view, *view.split([0.5, 0.5], by="shard", seed=1)]
    states = [Loader(part, 4, shuffle=pyshard.Blocks()).state_dict() for part in parts]
    values = [(state["fingerprint"], state["shuffle"]["run"]) for state in states]
    return hashlib.sha256(repr([values, list(map(labels, parts))]).encode()).hexdigest()[:16]


# Computed with the code of release ab3ac50, which never flattens a chain.
RELEASED = {
    0: "2112c4f09cd68865",
    1: "f1f9189ac60f8a55",
    2: "91863fdf776e0e2e",
    4: "a14f1fdb5c99e1c8",
    9: "6062a2c1003e2a21",
    10: "02a9b3f19586696d",
}


@pytest.mark.parametrize("seed", RELEASED)
def test_long_chains_keep_the_released_fingerprints_and_order(dataset, tmp_path, seed):
    second = ShardDataset(numbered_shards(tmp_path, [9, 30]), ("cls",))
    assert summary(random_chain(dataset, second, seed, 80)) == RELEASED[seed]


@pytest.fixture(scope="module")
def small_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return [
        write_tar(folder / f"{n}.tar", {f"{n:02}.json": f'{{"uid": "{n:02}"}}'}) for n in range(40)
    ]


def sum_of(shards):
    first, *others = (ShardDataset(shard, (Key(),)) for shard in shards)
    return sum(others, first)


KEYS = [f"{n:02}" for n in range(40)]


@pytest.mark.parametrize("on", ["key", "json", "column"])
def test_a_column_on_a_sum_reads_its_table_once(small_shards, tmp_path, monkeypatch, on):
    opened, open_file = [], pq.ParquetFile
    monkeypatch.setattr(pq, "ParquetFile", lambda *a, **k: opened.append(a) or open_file(*a, **k))
    key_sets, counts = seams.record_native(monkeypatch, "KeySet"), []
    for size in (1, 40):
        path = tmp_path / f"{size}.parquet"
        pq.write_table(pa.table({"key": KEYS, "id": KEYS, "value": range(40)}), path)
        key = {"key": Key(), "json": Json(path="uid"), "column": Column(path, "id")}[on]
        view = sum_of(small_shards[:size]).with_fields((Column(path, "value", key="id", on=key),))
        assert view[:][0].tolist() == list(range(size))
        counts.append((len(opened), len(key_sets)))
        del opened[:], key_sets[:]
    assert counts[1] == counts[0] > (0, 0)
    assert pickle.loads(pickle.dumps(view))[-1] == (39,)


def test_joined_shards_on_a_sum_are_opened_and_matched_once(small_shards, tmp_path, monkeypatch):
    other = write_tar(tmp_path / "other.tar", {f"{key}.txt": key for key in KEYS})
    ShardDataset(other)
    datasets, counts = [sum_of(small_shards[:1]), sum_of(small_shards[1:])], []
    indexes, key_sets = (seams.record_native(monkeypatch, name) for name in ("Index", "KeySet"))
    for dataset in datasets:
        assert dataset.with_fields((Joined(other, "txt"),))[:] == (list(dataset.keys()),)
        counts.append((len(indexes), len(key_sets)))
        del indexes[:], key_sets[:]
    assert counts == [(1, 1), (1, 1)]


def test_keys_that_differ_in_leading_zeros_are_hashed_once_as_text(
    small_shards, tmp_path, monkeypatch
):
    key_sets, counts = seams.record_native(monkeypatch, "KeySet"), []
    for size in (1, 40):
        path = tmp_path / f"{size}.csv"
        path.write_text("key,value\n7,-1\n" + "".join(f"{key},{int(key)}\n" for key in KEYS))
        values = sum_of(small_shards[:size]).values(Column(path, "value"))
        assert values.tolist() == list(range(size))
        counts.append(len(key_sets))
        key_sets.clear()
    assert counts[1] == counts[0]
