"""Different samples that have the same key, as in any two img2dataset outputs."""

import pickle

import pyarrow as pa
import pytest

import pyshard
import seams
from pyshard import Column, Joined, Json, Key, ShardDataset, ShardError
from shards import write_tar

ERROR = r"share a key: '01' in .*a\.tar, and '01' in .*b\.tar"


@pytest.fixture
def shards(tmp_path):
    """The key 01 is in both."""
    return [
        write_tar(tmp_path / f"{name}.tar", {f"{k}.json": f'{{"uid": "{name}{k}"}}' for k in keys})
        for name, keys in (("a", ["00", "01"]), ("b", ["01", "02"]))
    ]


@pytest.fixture(params=["Column", "Joined"])
def field_of(request, tmp_path_factory):
    """Makes a field that reads the given values by key."""

    def make(values, **options):
        if request.param == "Column":
            return Column(pa.table({"key": [*values], "v": [*values.values()]}), "v", **options)
        members = {f"{key}.txt": value for key, value in values.items()}
        path = write_tar(tmp_path_factory.mktemp("side") / "0.tar", members)
        return Joined(path, "txt", **options)

    return make


VALUES = {"00": "x", "01": "y", "02": "z"}


def test_every_way_to_match_them_raises(shards, field_of):
    field, whole = field_of(VALUES), ShardDataset(shards)
    first, second = (ShardDataset(shard, (field,)) for shard in shards)
    renamed = field_of({f"n{k}": v for k, v in VALUES.items()}, on=Key(transform="n{}".format))
    for match in (
        lambda: ShardDataset(shards, (field,)),
        lambda: whole.with_fields((renamed,)),
        lambda: whole.values(field),
        lambda: whole.filter(bool, field),
        lambda: (ShardDataset(shards[0]) + ShardDataset(shards[1])).with_fields((field,)),
        lambda: first + second,
        lambda: pyshard.mix([first, second], [1, 1]),
    ):
        with pytest.raises(ShardError, match=ERROR):
            match()


def test_each_advice_works(shards, field_of):
    by_uid = field_of({"a00": "w", "a01": "x", "b01": "y", "b02": "z"}, on=Json(path="uid"))
    assert ShardDataset(shards, (by_uid,))[:] == (list("wxyz"),)
    first = ShardDataset(shards[0], (field_of(VALUES),))
    second = ShardDataset(shards[1], (field_of({k: v.upper() for k, v in VALUES.items()}),))
    assert (first + second)[:] == (list("xyYZ"),)
    allowed = field_of(VALUES, allow_shared_keys=True)
    assert ShardDataset(shards, (allowed,))[:] == (list("xyyz"),)


def test_only_different_samples_of_the_view_count(shards, field_of):
    field = field_of(VALUES)
    assert ShardDataset(shards).subset([3, 1, 1]).with_fields((field,))[:] == (list("zyy"),)
    assert ShardDataset([shards[0]] * 2, (field,))[:] == (list("xyxy"),)
    first, second = (ShardDataset(shard, (field,)) for shard in shards)
    assert (first + first + second.subset([1]))[:] == (list("xyxyz"),)
    without_a_row = ShardDataset(shards, (field_of({"00": "x", "02": "z"}),), on_missing="drop")
    assert without_a_row[:] == (list("xz"),)


def test_a_transform_may_map_different_keys_to_one_row(shards, field_of):
    first_digit = Key(transform=lambda key: key[0])
    dataset = ShardDataset(shards[0], (field_of({"0": "x"}, on=first_digit),))
    assert dataset[:] == (list("xx"),)
    assert len(dataset.subset(["0"], on=first_digit)) == 2


def test_subset_by_a_shared_key_raises(shards):
    dataset = ShardDataset(shards)
    for values, on in (([1], "__key__"), (["n01"], Key(transform="n{}".format))):
        with pytest.raises(KeyError, match=ERROR):
            dataset.subset(values, on=on)
    with pytest.raises(KeyError, match="'01' is ambiguous"):
        dataset.subset(["01"])
    assert list(dataset.subset([2, 0], on="__key__").keys()) == ["02", "00"]
    assert dataset.subset(["b01"], on=Json(path="uid"))[0]["json"] == {"uid": "b01"}


def test_a_field_that_was_pickled_without_the_option(shards, field_of):
    field = field_of(VALUES)
    seams.remove_shared_keys_option(field)
    with pytest.raises(ShardError, match=ERROR):
        ShardDataset(shards, (pickle.loads(pickle.dumps(field)),))
