"""Assigning a transform to a dataset or a loader, as one does in torchvision."""

import pytest

import pyshard
from pyshard import ShardDataset
from pyshard import transforms as T

DATASETS = {
    "dataset": lambda dataset: dataset,
    "view": lambda dataset: dataset.subset([0]),
    "mix": lambda dataset: pyshard.mix([dataset], [1]),
    "weighted": lambda dataset: pyshard.weighted(dataset, [1] * len(dataset)),
    "buckets": lambda dataset: pyshard.buckets(dataset, [0] * len(dataset)),
    "iterable": lambda dataset: pyshard.IterableShardDataset(dataset, 2),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_datasets_refuse_a_transform(augmented, kind):
    dataset = DATASETS[kind](augmented)
    for name in ("transform", "target_transform", "transforms"):
        with pytest.raises(AttributeError, match=rf"cannot set \.{name} .*with_fields"):
            setattr(dataset, name, abs)
        assert not hasattr(dataset, name)
        setattr(dataset, name, None)


def test_loaders_refuse_a_transform(augmented):
    with pytest.raises(AttributeError, match=r"on a Loader.*with_fields"):
        pyshard.Loader(augmented, 2).transform = abs


def test_the_prepared_loader_refuses_a_transform(augmented):
    pytest.importorskip("accelerate")
    from pyshard.accelerate import PreparedLoader

    with pytest.raises(AttributeError, match="never be applied"):
        PreparedLoader(pyshard.Loader(augmented, 2)).transform = abs


def test_the_data_module_refuses_a_transform(image_shards):
    pytest.importorskip("lightning")
    from pyshard.lightning import ShardDataModule

    with pytest.raises(AttributeError, match="never be applied"):
        ShardDataModule(image_shards, ["cls"], batch_size=2).transform = abs


def test_the_advice_works(augmented):
    image = pyshard.Image(transform=T.CenterCrop(5))
    assert augmented.with_fields((image,))[0][0].shape == (3, 5, 5)


def test_timms_loader_assigns_one(augmented):
    timm_data = pytest.importorskip("timm.data")
    with pytest.raises(AttributeError, match=r"pyshard.Image\(transform"):
        timm_data.create_loader(augmented, (3, 8, 8), 2, use_prefetcher=False, num_workers=1)


def apply_transform(dataset, sample):
    return dataset.transform(sample)


def test_a_subclass_may_use_its_own_transform(image_shards):
    class InGetItem(ShardDataset):
        def __getitem__(self, index):
            return apply_transform(self, super().__getitem__(index))

    class InAnotherMethod(ShardDataset):
        def collate(self, samples):
            return [self.transform(sample) for sample in samples]

    class OnlyStored(ShardDataset):
        def __init__(self, shards, transform):
            super().__init__(shards, ["cls"], transform=transform)
            self.transform = transform

    first, second = InGetItem(image_shards, ["cls"]), InAnotherMethod(image_shards, ["cls"])
    first.transform = second.transform = sum
    assert first[3] == second.collate([second[3]])[0] == OnlyStored(image_shards, sum)[3] == 3


def test_a_subclass_that_never_uses_it_refuses_it(image_shards):
    class Labels(ShardDataset):
        def __init__(self):
            super().__init__(image_shards, ["cls"], transform=sum)

    with pytest.raises(AttributeError, match=r"cannot set \.transform on a Labels"):
        Labels().transform = abs
