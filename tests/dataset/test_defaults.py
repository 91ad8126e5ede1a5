"""A default that nearly every sample gets is counted in a warning."""

import pyarrow as pa
import pytest

from pyshard import Column, Joined, Json, ShardDataset, Text
from shards import write_tar

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SIZE = 300
KEYS = [f"{n:03}" for n in range(SIZE)]


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    """Every sample has a similarity of 0, every fifth has "some", and three have "rare"."""
    members = {}
    for n, key in enumerate(KEYS):
        more = ', "some": 1' * (n % 5 == 0) + ', "rare": 1' * (n < 3)
        members[f"{key}.json"] = f'{{"similarity": 0.0, "empty": null{more}}}'
    return write_tar(tmp_path_factory.mktemp("json") / "0.tar", members)


@pytest.fixture
def dataset(shard):
    return ShardDataset(shard, ["__key__"])


@pytest.mark.parametrize(("path", "count"), [("similarty", 300), ("rare", 297)])
def test_a_json_path_that_few_samples_have(dataset, shard, path, count):
    field = Json(path=path, default=0.0)
    message = f"{count} of 300 samples get the default of .*path='{path}'"
    for each in (field, field, Joined(shard, field)):  # The second result comes from the cache.
        with pytest.warns(UserWarning, match=message):
            assert dataset.values(each).sum() == SIZE - count
    with pytest.warns(UserWarning, match=message):
        dataset.filter(lambda value: value < 1, field)


def test_a_misspelt_path_is_noticed_at_opening(dataset, shard):
    fields = {"caption": Json(path="captoin", default="")}
    for open_dataset in (lambda: ShardDataset(shard, fields), lambda: dataset.with_fields(fields)):
        with pytest.warns(UserWarning, match="256 of 256 randomly chosen samples get the default"):
            open_dataset()


def test_null_counts_only_where_the_default_replaces_it(dataset):
    assert dataset.with_fields([Json(path="empty", default=1)])[0] == (None,)
    with pytest.warns(UserWarning, match="300 of 300 samples get the default"):
        dataset.values(Json(path="empty", default=1, on_null="default"))


def test_values_that_equal_the_default_or_are_sparse_are_fine(dataset, dataset_of):
    assert not dataset.values(Json(path="similarity", default=0.0)).any()
    assert dataset.values(Json(path="some", default=0)).sum() == SIZE / 5
    members = {"a.json": '{"v": 1}', "b.json": "not JSON"} | {f"{k}.txt": "" for k in KEYS[:30]}
    assert dataset_of(members, [Json(path="v", default=0)])[0] == (1,)


def test_a_side_that_matches_few_samples(dataset, shard, tmp_path):
    column = Column(pa.table({"key": KEYS[:4], "v": [1, 1, 1, None]}), "v", default=0)
    other = write_tar(tmp_path / "other.tar", {f"{key}.txt": "new" for key in KEYS[:3]})
    for field in (column, Joined(other, Text(default=""))):
        with pytest.warns(UserWarning, match="297 of 300 samples get the default"):
            dataset.values(field)
        with pytest.warns(UserWarning, match="297 of 300 samples get the default"):
            ShardDataset(shard, [field])


def test_only_the_samples_of_the_view_count(dataset):
    column = Column(pa.table({"key": KEYS[:3], "v": [1, 1, 1]}), "v", default=0)
    assert dataset.subset(range(4)).values(column).tolist() == [1, 1, 1, 0]
    with pytest.warns(UserWarning, match="10 of 10 samples get the default"):
        dataset.subset(range(10, 20)).values(column)
