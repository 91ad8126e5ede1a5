"""write() copies stored members, so it refuses views whose fields have other values."""

import pyarrow as pa
import pytest

import pyshard
from pyshard import Image, ShardDataset, Text
from pyshard import transforms as T
from shards import encode, picture, write_tar

MEMBERS = {"a.jpg": encode(picture(16, 16)), "a.txt": "old"}
VIEWS = {
    "Column": lambda _: {"fields": [pyshard.Column(pa.table({"key": ["a"], "v": ["new"]}), "v")]},
    "Joined": lambda other: {"fields": [pyshard.Joined(other, "txt")]},
}


@pytest.mark.parametrize("name", VIEWS)
def test_values_that_would_not_be_written_are_refused(dataset_of, tmp_path, name):
    view = dataset_of(MEMBERS, **VIEWS[name](write_tar(tmp_path / "other.tar", {"a.txt": "new"})))
    with pytest.raises(ValueError, match=rf"not the values of .*{name}.*pyshard\.Writer"):
        view.write(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    manifest = view.with_fields(["__key__"]).write(tmp_path / "out")
    assert ShardDataset(manifest, (pyshard.Bytes("jpg"), "txt"))[0] == tuple(MEMBERS.values())


def test_every_part_of_a_sum_is_checked(dataset_of, tmp_path):
    column = pyshard.Column(pa.table({"key": ["b"], "v": ["new"]}), "v")
    both = dataset_of(MEMBERS, ["txt"]) + dataset_of({"b.txt": "b"}, [column])
    with pytest.raises(ValueError, match="not the values of field 0"):
        both.write(tmp_path / "out")


@pytest.mark.parametrize(
    "steps", [None, T.Resize(8), T.RandomCrop(8), [T.CenterCrop(8), T.ToTensor()]]
)
def test_a_dataset_for_training_is_copied(dataset_of, tmp_path, steps):
    fields = Image(transform=steps), Text(transform=str.upper), pyshard.Index(), pyshard.Size()
    view = dataset_of(MEMBERS, fields, transform=list)
    manifest = view.write(tmp_path / "out")
    assert ShardDataset(manifest, (pyshard.Bytes("jpg"), "txt"))[0] == tuple(MEMBERS.values())
