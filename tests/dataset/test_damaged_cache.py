"""A cached result with a range of zeros in it, as a crash can leave, is noticed and rebuilt."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pyshard
from shards import write_tar

SIZE = 600
NUMBERS = list(range(1, SIZE + 1))
WIDTH = 256  # With this many numbers for each sample, a result is large enough to be mapped.


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_tar(folder / "0.tar", {f"k{n}.cls": str(n) for n in NUMBERS})
    rows = NUMBERS[::-1]
    pq.write_table(pa.table({"key": [f"k{n}" for n in rows], "n": rows}), folder / "t.parquet")
    return folder


def numbers(dataset, data):
    return dataset.values("cls").tolist() == NUMBERS


def arrays(dataset, data):
    field = pyshard.Label(transform=lambda n: np.full(WIDTH, n))
    return dataset.values(field, cache_key="k").tolist() == [[n] * WIDTH for n in NUMBERS]


def strings(dataset, data):
    return dataset.values("__key__").tolist() == [f"k{n}" for n in NUMBERS]


def column(dataset, data):
    view = dataset.with_fields((pyshard.Column(data / "t.parquet", "n"),))
    return view[:][0].tolist() == NUMBERS


def buckets(dataset, data):
    loader = pyshard.Loader(pyshard.buckets(dataset, np.array(NUMBERS) % 3), 8)
    batches = [labels.tolist() for (labels,) in loader]
    has_each_sample = sorted(n for batch in batches for n in batch) == NUMBERS
    return has_each_sample and all(len({n % 3 for n in batch}) == 1 for batch in batches)


@pytest.mark.parametrize(
    ("kind", "is_correct"),
    [
        ("values", numbers),
        ("values", arrays),
        ("values", strings),
        ("matches", column),
        ("columns", column),
        ("buckets", buckets),
    ],
)
def test_a_range_of_zeros_is_noticed_and_rebuilt(data, tmp_path, kind, is_correct):
    def launch():
        return is_correct(pyshard.ShardDataset(data / "0.tar", ("cls",), cache_dir=tmp_path), data)

    assert launch()
    files = (path for path in tmp_path.glob(f"{kind}-*/**/*") if path.is_file())
    path = max(files, key=lambda path: path.stat().st_size)
    intact = path.read_bytes()
    with open(path, "r+b") as file:
        file.seek(len(intact) // 2)
        file.write(bytes(len(intact) // 4))
    assert path.read_bytes() != intact
    assert launch()
    assert path.read_bytes() == intact
