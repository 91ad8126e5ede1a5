"""on_error."""

import logging

import pytest
import torch
from torch.utils.data import DataLoader

from pyshard import Image, IterableShardDataset, Key, Loader, ShardError, Valid, collate
from pyshard import transforms as T
from shards import encode, picture, same

FIELDS = Image(transform=T.Resize((8, 8))), "cls", Key(), Valid()


def members(count, bad):
    made = {}
    for n in range(count):
        jpeg = encode(picture(24, 24, n))
        made |= {f"{n:03}.jpg": jpeg[:-60] if n in bad else jpeg, f"{n:03}.cls": str(n)}
    return made


@pytest.mark.parametrize("workers", [0, 2])
def test_a_replacement_is_the_next_decodable_sample(dataset_of, caplog, workers):
    dataset = dataset_of(members(8, bad={2, 3, 7}), FIELDS, on_error="replace")
    loader = Loader(dataset, 4, num_workers=workers)
    batches = list(loader)
    images, labels, valid = (torch.cat([batch[i] for batch in batches]) for i in (0, 1, 3))
    assert labels.tolist() == [0, 1, 4, 4, 4, 5, 6, 0]
    assert batches[0][2] == ["000", "001", "004", "004"]
    assert valid.tolist() == [True, True, False, False, True, True, True, False]
    assert torch.equal(images, dataset[labels][0])
    assert loader.stats()["replaced"] == 3
    assert [f"sample '00{n}'" in caplog.text for n in (2, 3, 7, 4)] == [True, True, True, False]
    stream = IterableShardDataset(dataset, 4)
    assert same(list(DataLoader(stream, 4, num_workers=workers, collate_fn=collate)), batches)


def test_a_replacement_never_leaves_the_view(dataset_of):
    dataset = dataset_of(members(8, bad={2}), FIELDS, on_error="replace")
    assert dataset.subset([6, 2])[1][1:] == (6, "006", False)


def test_one_bad_image_on_one_rank_leaves_the_steps_equal(dataset_of, caplog):
    dataset = dataset_of(members(12, bad={5}), FIELDS, on_error="replace")
    steps = [len(list(Loader(dataset, 2, rank=rank, world_size=2))) for rank in range(2)]
    assert steps == [3, 3]
    assert "sample '005'" in caplog.text


@pytest.mark.parametrize(("count", "tries"), [(3, 3), (150, 100)])
def test_replacement_gives_up(dataset_of, count, tries):
    dataset = dataset_of(members(count, bad=range(count)), FIELDS, on_error="replace")
    with pytest.raises(ShardError, match=f"sample '000'.*{tries} samples in a row are bad"):
        next(iter(Loader(dataset, 64)))


def test_the_log_is_not_flooded(dataset_of, caplog):
    labels = {f"{n:04}.cls": "bad" if n % 2 else "1" for n in range(1200)}
    loader = Loader(dataset_of(labels, ("cls",), on_error="replace"), 100)
    assert len(list(loader)) == 12
    assert loader.stats()["replaced"] == 600
    assert sum(record.levelno >= logging.WARNING for record in caplog.records) == 25


def refuse_odd(sample):
    if sample[0] % 2:
        raise ArithmeticError("odd")
    return sample


def test_a_failing_transform(dataset_of):
    labels = {f"{n}.cls": str(n) for n in range(4)}
    with pytest.raises(ShardError, match=r"sample '1'.*transform: ArithmeticError: odd") as caught:
        dataset_of(labels, ("cls",), transform=refuse_odd)[:]
    assert isinstance(caught.value.__cause__, ArithmeticError)
    dataset = dataset_of(labels, ("cls",), transform=refuse_odd, on_error="replace")
    assert dataset[:][0].tolist() == [0, 2, 2, 0]


def test_an_error_comes_in_its_turn_and_the_epoch_can_go_on(dataset_of):
    batches = iter(Loader(dataset_of(members(6, bad={3}), FIELDS), 2))
    assert next(batches)[1].tolist() == [0, 1]
    with pytest.raises(ShardError) as caught:
        next(batches)
    assert caught.value.key == "003"
    assert next(batches)[1].tolist() == [4, 5]


def test_an_error_leaves_a_dataloader_worker_with_its_text(dataset_of):
    with pytest.raises(ShardError, match=r"made-0\.tar: sample '001': member 'jpg'"):
        list(DataLoader(dataset_of(members(2, bad={1}), FIELDS), 2, num_workers=1))
