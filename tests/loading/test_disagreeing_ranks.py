"""Mistakes that make real ranks disagree raise, and right programs never do."""

import re

import pytest
import torch
from launching import HERE, LAUNCH_SECONDS, launch, reports

from shards import numbered_shards

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(LAUNCH_SECONDS + 30),
    pytest.mark.skipif(torch.__version__ < "2.4", reason="ranks are compared from torch 2.4 on"),
]

WAYS = "loader", "iterable", "sampler", "iterable with workers", "sampler with workers"
SEED = r"the seed is (\d) on rank \1, but (\d) on rank \2\. Use the same seed"
DATASET = r"the dataset is \d+ samples \(\w+\) on rank \d, but .* the same shards"
ALONE = r"rank 0 has finished a loop over 150 samples .* pass rank=0, world_size=1"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disagreeing")
    numbered_shards(folder / "shards", [60] * 6)
    output = launch(folder, HERE / "on_disagreeing_ranks.py", torchrun=3)
    return reports(folder, 3), output


@pytest.mark.parametrize(
    ("name", "message", "max_steps"),
    [
        *((f"seed_plus_rank {way}", SEED, 4) for way in (*WAYS, "spawned")),
        *((f"seed_plus_rank_in_a_short_epoch {way}", SEED, 3) for way in WAYS[1:3]),
        ("shards_in_another_order", DATASET, 4),
        ("shards_split_by_hand", DATASET, 4),
        ("filter_by_rank", DATASET, 4),
        ("one_step_with_another_seed", SEED, 1),
        *((f"state_on_rank_0_only {way}", "position is 120 on rank 0, but 0", 8) for way in WAYS),
        ("an_extra_pass_on_rank_0 whole", "the epoch is 1 on rank 0, but 0", 1 + 4),
        ("an_extra_pass_on_rank_0 prefetched", r"the epoch is \d on rank 0, .* next\(iter", 1 + 4),
        ("random_split_by_rank", DATASET, 4),
        ("shards_concatenated_by_rank", DATASET, 4),
        ("validation_on_rank_0_with_another_training_loader", ALONE, 80),
        ("epoch_by_rank", r"the epoch is \d on rank \d, but .* set_epoch", 30 + 8),
        *((f"validation_on_rank_0 {way}", ALONE, 30 + 8) for way in WAYS),
        ("validation_on_rank_0_inside_an_epoch", ALONE, 64),
        ("validation_on_rank_0_after_the_others_have_finished", ALONE, 0),
    ],
    ids=lambda value: value if re.fullmatch(r"[\w ]+", str(value)) else "",
)
def test_a_mistake_raises_soon_and_names_what_differs(job, name, message, max_steps):
    errors = [report[name] for report in job[0] if report[name]]
    assert errors
    assert all(re.search(message, each["error"]) for each in errors), errors
    prefetched = 2 * name.endswith(("iterable with workers", "spawned"))
    assert min(each["steps"] for each in errors) <= max_steps + prefetched


def test_right_programs_never_raise(job):
    for report in job[0]:
        assert len(report["right programs"]) >= 15
        assert {name: report[name] for name in report["right programs"] if report[name]} == {}


def test_a_file_store_works_too(job):
    assert any(re.search(SEED, report["with a file store"]["error"]) for report in job[0])


def test_few_steps_call_the_store(job):
    assert all(0 < report["store calls"] <= 60 for report in job[0])


def test_a_last_validation_on_rank_0_is_reported_when_the_others_exit(job):
    assert re.search(ALONE.replace("150", "77"), job[1])
