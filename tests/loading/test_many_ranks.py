"""Real process groups. Starting one takes seconds, so each checks a lot."""

import re

import pytest
import torch
from launching import EXAMPLES, HERE, LAUNCH_SECONDS, launch, reports

import pyshard
from ordering import LABELS, WAYS, epochs, flat, labels
from shards import encode, numbered_shards, picture, same, write_tar

pytestmark = pytest.mark.timeout(2 * LAUNCH_SECONDS + 30)


def load(path):
    return torch.load(path, weights_only=False)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    numbered_shards(folder / "shards", [41, 6, 17])
    (folder / "output").write_text(launch(folder, HERE / "on_torchrun.py", torchrun=2))
    return folder, reports(folder, 2)


@pytest.mark.parametrize("name", [*WAYS, "fork", "spawn", "forkserver"])
def test_each_rank_gets_its_share_of_a_dataset_made_before_the_group(two_ranks, name):
    folder, ranks = two_ranks
    dataset = pyshard.ShardDataset(folder / "shards", LABELS)
    assert ranks[0]["hash"] != ranks[1]["hash"]
    assert sorted(flat(flat(report["labels"][name] for report in ranks))) == list(range(64))
    for rank, report in enumerate(ranks):
        assert report["steps before the group"] == 16
        assert report["labels"][name] == labels(*epochs(dataset, 4, 1, rank=rank, world_size=2))


def test_the_state_is_equal_on_all_ranks(two_ranks):
    first, second = (report["state"] for report in two_ranks[1])
    assert first == second
    assert (first["global_batch_size"], first["position"]) == (8, 64)


def test_rank_0_can_evaluate_alone(two_ranks):
    assert two_ranks[1][0]["alone"] == list(range(64))


def test_the_latents_example_writes_each_sample_once_and_learns(two_ranks):
    folder, _ = two_ranks
    latents = pyshard.ShardDataset(folder / "latents")
    assert list(latents.shard_counts().values()) == [51, 50]
    assert sorted(latents.keys()) == [f"{n:06}" for n in range(101)]
    first, last = re.search(r"loss (\S+) -> (\S+) in", (folder / "output").read_text()).groups()
    assert float(last) < float(first) / 2


@pytest.mark.slow
def test_imagenet_example_on_three_ranks_is_killed_and_resumes(tmp_path):
    numbered_shards(tmp_path / "train", [20, 3, 15], image_size=(40, 32))
    numbered_shards(tmp_path / "val", [7, 3], image_size=(40, 32))
    options = ["train", "val", "--classes=38", "--size=16", "--batch-size=2", "--epochs=3"]
    options.append("--save-every=2")
    script = HERE / "twice_and_killed.py"
    output = launch(tmp_path, script, "imagenet_ddp", 10, *options, torchrun=3, killed=True)
    assert output.count("of 10 correct") == 4
    state = load(tmp_path / "killed/last.pt")["loader"]
    assert (state["epoch"], state["position"]) == (1, 12)

    output = launch(tmp_path, EXAMPLES / "imagenet_ddp.py", *options, "--out=killed", torchrun=3)
    assert output.count("of 10 correct") == 2
    whole, resumed = (load(tmp_path / name / "last.pt") for name in ("whole", "killed"))
    assert resumed["loader"] == whole["loader"]
    # DDP lays out its buckets anew after a first step, and sums of three depend on their order.
    torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=1e-6)


def check_lightning_reports(folder, ranks, batch_size, steps, val_size):
    found = reports(folder, ranks)
    dataset = pyshard.ShardDataset(folder / "shards", LABELS)
    assert found[0]["shown"] == [[steps, steps]]
    for rank, report in enumerate(found):
        expected = epochs(dataset, batch_size, 1, drop_last=True, rank=rank, world_size=ranks)
        assert report["train"] == labels(*expected)
        assert (len(report["train"]), report["weight"]) == (steps, found[0]["weight"])
    for name in ("val", *WAYS):
        assert sorted(flat(report[name] for report in found)) == list(range(val_size)), name


@pytest.mark.slow
def test_laion_example_on_two_ranks_is_killed_and_resumes(tmp_path):
    pytest.importorskip("lightning")
    numbered_shards(tmp_path / "shards", [1147, 1203])
    numbered_shards(tmp_path / "val", [41, 23])
    for shard, size in enumerate([90, 45, 9, 7]):
        members = {f"{shard}-{n}.jpg": encode(picture(24, 20, seed=n)) for n in range(size)}
        members |= {f"{shard}-{n}.txt": f"photo {n} of {shard}" for n in range(size)}
        write_tar(tmp_path / "laion" / f"{shard}.tar", members)
    options = ["laion", "--devices=2", "--size=16", "--batch-size=16", "--epochs=3"]
    options.append("--save-every=3")
    launch(tmp_path, HERE / "twice_and_killed.py", "laion_lightning", 8, *options, killed=True)
    check_lightning_reports(tmp_path, ranks=2, batch_size=16, steps=73, val_size=64)
    saved = load(tmp_path / "killed/last.ckpt")
    assert (saved["epoch"], saved["global_step"]) == (1, 6)

    output = launch(tmp_path, EXAMPLES / "laion_lightning.py", *options, "--out=killed")
    assert "Restored all states" in output
    assert "test_loss" in output
    whole, resumed = (load(tmp_path / name / "final.ckpt") for name in ("whole", "killed"))
    assert resumed["global_step"] == whole["global_step"] == 12
    assert same(resumed["state_dict"], whole["state_dict"])
