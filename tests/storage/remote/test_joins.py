"""Tables and joined shards on a server."""

import gzip

import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from remoting import BLOCKS, COUNT, checked, payload

import pyshard
from pyshard import Column, Joined, ShardDataset, ShardError
from shards import write_tar

NUMBERS = list(range(COUNT))
TABLE = pa.table({"key": NUMBERS, "n": NUMBERS, "large": list(map(payload, NUMBERS))})


def numbers_from(data, table):
    return ShardDataset(data, (Column(table, "n"),))[:][0].tolist()


@pytest.mark.parametrize("ignores_range", [False, True])
@pytest.mark.parametrize("name", ["{0..11}.parquet", "t.csv", "t.csv.gz", "t.arrow?token=secret"])
def test_every_format(server, data, name, ignores_range):
    for part in range(12):
        pq.write_table(TABLE.slice(10 * part, 10), data / f"{part}.parquet")
    pa.csv.write_csv(TABLE.drop_columns("large"), data / "t.csv")
    (data / "t.csv.gz").write_bytes(gzip.compress((data / "t.csv").read_bytes()))
    pa.feather.write_feather(TABLE, data / "t.arrow")
    server.ignores_range = ignores_range
    assert numbers_from(data, f"{server.url}/{name}") == NUMBERS
    assert "secret" not in repr(Column(f"{server.url}/{name}", "n"))


def test_only_the_columns_are_downloaded_and_only_once(server, data):
    pq.write_table(TABLE, path := data / "t.parquet")
    assert numbers_from(data, f"{server.url}/t.parquet") == NUMBERS
    assert 0 < sum(size for *_, size in server.sent) < path.stat().st_size / 5
    server.forget()
    assert numbers_from(data, f"{server.url}/t.parquet") == NUMBERS
    assert sum(size for *_, size in server.sent) <= 1
    dataset, field = ShardDataset(data), Column(f"{server.url}/t.parquet", "n")
    assert dataset.values(field).tolist() == NUMBERS
    pq.write_table(pa.table({"key": NUMBERS[::-1], "n": NUMBERS}), path)
    assert dataset.values(field).tolist() == NUMBERS[::-1]
    with pytest.raises(FileNotFoundError, match=r"absent\.parquet"):
        numbers_from(data, f"{server.url}/absent.parquet")
    with pytest.raises(ShardError, match="cannot be read from a pipe: command"):
        numbers_from(data, "pipe:cat t.parquet")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("is_own_remote", [False, True])
def test_joined_shards_are_read_ahead(server, data, manifest, tmp_path, workers, is_own_remote):
    labels = write_tar(tmp_path / "labels.tar", {f"{n}.cls": str(n) for n in range(COUNT + 9)})
    fields = {"label": "cls", "data": Joined(manifest, pyshard.Bytes("bin", default=None))}
    dataset = ShardDataset(manifest if is_own_remote else labels, fields)
    server.forget()
    found = {}
    for batch in pyshard.Loader(dataset, 4, shuffle=BLOCKS, num_workers=workers):
        found.update(zip(batch["label"].tolist(), batch["data"], strict=True))
    assert found == {n: payload(n) if n < COUNT else None for n in range(len(dataset))}
    assert len(server.tar_reads()) < COUNT / 3 * (1 + is_own_remote)
    assert checked([dataset[[7, 3]]]) == [7, 3]
    assert dataset[-1]["data"] == found[len(dataset) - 1]
