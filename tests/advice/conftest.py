import json

import pytest

import pyshard
from shards import write_tar


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def six(tmp_path):
    """Return a dataset of one shard. Sample n has the key n and the label n."""
    members = {}
    for n in range(6):
        document = json.dumps({"uid": f"u{n}", "odd": n % 2, "size": [n] * n})
        members |= {f"{n}.cls": str(n), f"{n}.txt": f"caption {n}", f"{n}.json": document}
    return pyshard.ShardDataset(write_tar(tmp_path / "six/0.tar", members), {"label": "cls"})
