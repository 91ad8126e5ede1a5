"""What the tests of order share: the three ways to load, behind one face."""

import functools
import itertools

from torch.utils.data import DataLoader

import pyshard
from shards import numbered_shards

LABELS = {"label": "cls", "valid": pyshard.Valid()}
WAYS = ("loader", "iterable", "sampler")


def numbered(folder, sizes, fields=LABELS):
    return pyshard.ShardDataset(numbered_shards(folder, sizes), fields)


def make(way, dataset, batch_size, *, workers=0, outer=DataLoader, outer_options=None, **order):
    """Something to iterate, and the object that has its `set_epoch` and state."""
    order = {"shuffle": True, **order}
    if way == "loader":
        loader = pyshard.Loader(dataset, batch_size, num_workers=workers, **order)
        return loader, loader
    options = {"num_workers": workers, "collate_fn": pyshard.collate, **(outer_options or {})}
    outer = functools.partial(outer, batch_size=batch_size, **options)
    if way == "iterable":
        stream = pyshard.IterableShardDataset(dataset, batch_size, **order)
        return outer(stream), stream
    sampler = pyshard.ShardSampler(dataset, **order)
    return outer(dataset, sampler=sampler, drop_last=sampler.drop_last), sampler


def epochs(dataset, batch_size, count, **order):
    """The batches of a Loader's first epochs, which everything else is held to."""
    loader, _ = make("loader", dataset, batch_size, **order)
    found = [list(loader) for _ in range(count)]
    assert all(found)
    return found


def labels(batches):
    return [batch["label"].tolist() for batch in batches]


def flat(lists):
    return list(itertools.chain.from_iterable(lists))


def valid_labels(batches):
    return flat(batch["label"][batch["valid"]].tolist() for batch in batches)


def take(batches, count):
    return list(itertools.islice(batches, count))
