"""Runs the manual's page on Ray, and checks Ray Data. test_ray.py starts it beside demo/."""

import json
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import ray
import torch

import pyshard
import pyshard.ray
from pyshard import transforms as T
from shards import ROOT, blocks, encode, picture, write_tar


def watched(train, folder):
    """Return `train`, which records its optimizer steps, and whose rank 1 dies once."""

    def run(config):
        from torch.optim.optimizer import register_optimizer_step_post_hook

        rank, original = torch.distributed.get_rank(), torch.nn.functional.cross_entropy
        life, labels = int(os.path.exists(f"{folder}/died")), []

        def cross_entropy(logits, targets):
            labels.append(targets.tolist())
            Path(f"{folder}/life{life}-rank{rank}.json").write_text(json.dumps(labels))
            return original(logits, targets)

        def die(*_):
            if (life, rank, len(labels)) == (0, 1, 5):
                ray.train.get_all_reported_checkpoints()  # This waits until Ray knows of them.
                Path(f"{folder}/died").touch()
                os._exit(1)

        torch.nn.functional.cross_entropy = cross_entropy
        register_optimizer_step_post_hook(die)
        train(config)

    return run


def check_the_manual():
    functions, fit, inference = blocks(ROOT / "docs/how-to/ray.md")
    exec(functions, names := {"__name__": "__main__"})
    names["train"] = watched(names["train"], os.getcwd())
    exec(fit, names)
    dataset = pyshard.ShardDataset("demo/shards", ("cls",))
    for rank in range(2):
        loader = pyshard.Loader(dataset, 8, shuffle=True, rank=rank, world_size=2)
        expected = [labels.tolist() for _ in range(2) for (labels,) in loader]
        first, second = (json.loads(Path(f"life{n}-rank{rank}.json").read_text()) for n in (0, 1))
        assert first[:4] + second == expected
    exec(inference, names)


def check_rows():
    members = {}
    for n in range(23):
        members[f"{n:02}.jpg"] = b"bad" if n == 7 else encode(picture(20 + n, 30, n))
        members |= {f"{n:02}.txt": f"text {n}", f"{n:02}.json": json.dumps({"n": n})}
    steps = [T.RandomResizedCrop(8), T.ToTensor(), T.ToDtype(torch.bfloat16)]
    fields = {"crop": pyshard.Image(transform=steps), "whole": "jpg", "index": pyshard.Index()}
    fields |= {"text": "txt", "about": "json"}
    shard = write_tar(Path("0.tar").resolve(), members)
    dataset = pyshard.ShardDataset(shard, fields, on_error="replace")
    rows = pyshard.ray.read_shards(dataset, seed=3, override_num_blocks=3).take_all()
    samples = [sample for (sample,) in pyshard.Loader(dataset, 1, seed=3, collate_fn=list)]
    assert sorted(row["index"] for row in rows) == [n for n in range(23) if n != 7]
    for row in rows:
        sample = samples[row["index"]]
        assert (row["text"], row["about"]) == (sample["text"], sample["about"])
        np.testing.assert_array_equal(row["crop"], sample["crop"].float())
        np.testing.assert_array_equal(row["whole"], sample["whole"])
    with pytest.raises(Exception, match=r"0\.tar.*07"):
        pyshard.ray.read_shards(pyshard.ShardDataset(shard, fields)).take_all()
    assert pyshard.ray.read_shards(dataset.subset([])).take_all() == []


def check_json():
    large = 2**60 + 1
    documents = [{"a": 0}, {"a": 0.5, "b": None}, {"id": large}, {"a": "text"}, {"b": [{}, 1]}] * 2
    members = {f"{n}.json": json.dumps(document) for n, document in enumerate(documents)}
    dataset = pyshard.ShardDataset(write_tar(Path("1.tar").resolve(), members), {"about": "json"})
    rows = pyshard.ray.read_shards(dataset, override_num_blocks=4)
    found = rows.take_batch(10)["about"]
    assert sorted(map(json.dumps, found)) == sorted(members.values())

    def ids(default):
        fields = {"id": pyshard.Json(path="id", default=default)}
        return pyshard.ray.read_shards(dataset.with_fields(fields)).take_batch(10)["id"].tolist()

    assert set(ids(-1)) == {-1, large}
    with pytest.raises(Exception, match=f"would round {large} in 'id'"):
        ids(None)


def check_the_example():
    sys.argv = ["", "demo/shards", "--out", "embeddings"]
    example = runpy.run_path(str(ROOT / "examples/ray_embeddings.py"), run_name="__main__")
    found = {row["key"]: row["embedding"] for row in ray.data.read_parquet("embeddings").take_all()}
    assert pyarrow.parquet.read_table("embeddings").num_rows == len(found) == 96
    model, steps = example["load_model"](None)
    dataset = pyshard.ShardDataset("demo/shards", (pyshard.Image(transform=steps), "__key__"))
    images, keys = dataset[:]
    np.testing.assert_allclose([found[key] for key in keys], model(images).detach(), atol=1e-5)


if __name__ == "__main__":
    ray.init(num_cpus=3, include_dashboard=False, object_store_memory=200 << 20)
    for check in (check_the_manual, check_rows, check_json, check_the_example):
        check()
        print("passed", check.__name__)
