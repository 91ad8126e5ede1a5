"""accelerate, transformers' Trainer, Lightning and Fabric, on two real ranks."""

from importlib import util

import pytest
from launching import HERE, LAUNCH_SECONDS, launch, reports

from ordering import flat
from shards import numbered_shards

FRAMEWORKS = "accelerate", "trainer", "lightning", "fabric"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(LAUNCH_SECONDS + 30),
    pytest.mark.skipif(
        not all(map(util.find_spec, ("accelerate", "lightning", "transformers"))),
        reason="needs the frameworks",
    ),
]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    numbered_shards(folder / "shards", [16, 2, 7], image_size=(16, 12))
    numbered_shards(folder / "val", [19], image_size=(16, 12))
    output = launch(folder, HERE / "on_frameworks.py", torchrun=2)
    assert "has skipped" not in output  # The ranks are also compared when they exit.
    return reports(folder, 2)


@pytest.mark.parametrize("data", ["plain", "mix", "buckets"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_resumed_run_ends_with_the_same_weights(ranks, framework, data):
    if framework == "trainer":
        pytest.importorskip("transformers", "5")
    first, second = (report[framework][data] for report in ranks)
    assert first["weights"] == second["weights"]
    assert len(first["resumed"]) >= 3
    assert all(weights == first["weights"] for weights in first["resumed"] + second["resumed"])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_weights_tell_one_order_from_another(ranks, framework):
    ends = {tuple(ranks[0][framework][data]["weights"]) for data in ("plain", "mix", "buckets")}
    assert len(ends) == 3


@pytest.mark.parametrize("data", ["plain", "buckets"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_evaluation_counts_each_sample_once(ranks, framework, data):
    for report in ranks:
        assert sorted(report[framework]["evaluated"][data]) == list(range(19))


@pytest.mark.parametrize("framework", ["accelerate", "trainer"])
def test_gathered_predictions_are_in_the_datasets_order(ranks, framework):
    assert ranks[0][framework]["evaluated"]["plain"] == list(range(19))


def test_the_trainers_loss_is_the_one_that_its_own_loader_gives(ranks):
    ours, its_own = ranks[0]["trainer"]["losses"]
    assert ours == its_own > 0


@pytest.mark.parametrize("data", ["plain", "mix", "buckets"])
def test_accumulation_ends_with_the_epoch_and_the_rate_with_the_run(ranks, data):
    run = ranks[0]["accelerate"][data]
    assert run["synced"] == [False, True, False, True, True] * 2
    assert run["rates"][-2] > run["rates"][-1] == 0
    assert ranks[0]["lightning"][data]["last rate"] == 0


@pytest.mark.parametrize(
    "name",
    [
        *("loader", "map", "unsplit iterable", "unsplit sampler"),
        *("unprepared iterable", "unprepared sampler", "unprepared compat"),
    ],
)
def test_accelerates_own_prepare_delivers_everything(ranks, name):
    seen = flat(report["bare accelerate"][name] for report in ranks)
    assert (len(seen), set(seen)) == (26, set(range(25)))


@pytest.mark.parametrize("name", ["iterable", "sampler", "compat"])
def test_splitting_a_second_time_raises_with_advice_that_applies(ranks, name):
    advice = ranks[0]["bare accelerate"][name]
    assert "leave this DataLoader out of prepare()" in advice
    assert ("rank=0, world_size=1" in advice) == (name != "compat")


def test_the_fabric_recipe_resumes_from_a_sharded_checkpoint(ranks):
    for report in (each["sharded fabric"] for each in ranks):
        if report is None:
            pytest.skip("needs FSDP2 and Lightning's ModelParallelStrategy")
        rest, resumed = report["rest"]
        assert report["is sharded"]
        assert (len(rest), resumed) == (3, rest)


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_a_seed_that_differs_by_rank_raises(ranks, framework):
    assert "Use the same seed on every rank" in ranks[1]["disagreement"][framework]
