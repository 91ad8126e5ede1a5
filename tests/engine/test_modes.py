"""No thread-local mode of the consumer changes a batch."""

import contextlib

import pytest
import torch
from torch.utils.data import DataLoader

import pyshard
from pyshard import transforms as T
from shards import same


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


MODES = {
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "device": lambda: torch.device("meta"),
    "dtype": lambda: default_dtype(torch.float64),
}


def darken(sample):
    if sample["label"] % 2:
        sample["image"].mul_(0.5)
    sample["product"] = sample["image"][0] @ torch.ones(8, 2, dtype=torch.float32)
    return sample


def collate_in_place(samples):
    batch = pyshard.collate(samples)
    batch["image"].add_(1)
    return batch


def batches(way, shards):
    native = [T.RandomResizedCrop(8), T.TrivialAugmentWide(), T.ToTensor()]
    in_python = [lambda image: image, T.Resize((4, 4)), T.RandomVerticalFlip(1), T.ToTensor()]
    fields = {
        "image": pyshard.Image(transform=native),
        "small": pyshard.Image(transform=in_python, native=False),
        "array": pyshard.Array(default=[0.1]),
        "label": "cls",
    }
    dataset = pyshard.ShardDataset(shards, fields, transform=darken, on_error="replace")
    if way in ("threads", "workers"):
        workers = int(way == "workers")
        return list(pyshard.Loader(dataset, 8, num_workers=workers, collate_fn=collate_in_place))
    if way == "iterable":
        samples = list(pyshard.IterableShardDataset(dataset, 8))
        return [pyshard.collate(samples)]
    return [dataset[list(pyshard.ShardSampler(dataset))]]


@pytest.mark.filterwarnings("ignore:no sample has a file")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", ["threads", "workers", "iterable", "indexing"])
@pytest.mark.usefixtures("_forked")
def test_batches_are_as_in_training(image_shards, way, mode):
    expected = batches(way, image_shards)
    with MODES[mode]():
        found = batches(way, image_shards)
    assert same(found, expected)
    assert not any(value.is_inference() for batch in found for value in batch.values())
    assert sorted(n for batch in found for n in batch["label"].tolist()) == list(range(46))


def test_the_consumer_keeps_its_modes(augmented):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        next(iter(pyshard.Loader(augmented, 4)))
        product = torch.ones(2, 2) @ torch.ones(2, 2)
    assert (product.is_inference(), product.dtype) == (True, torch.bfloat16)


@pytest.mark.parametrize("way", ["loader", "DataLoader"])
def test_lightning_predicts_every_sample(image_shards, way):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def predict_step(self, batch):
            return batch["label"]

    fields = {"image": pyshard.Image(transform=[T.Resize((8, 8)), T.ToTensor()]), "label": "cls"}
    dataset = pyshard.ShardDataset(image_shards, fields, transform=darken, on_error="replace")
    loader = (pyshard.Loader if way == "loader" else DataLoader)(dataset, batch_size=8)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    assert torch.cat(trainer.predict(Model(), loader)).tolist() == list(range(46))
