"""Shards with samples that can be told from their numbers, and ways to read them back."""

import contextlib
import random
import warnings

import pyshard
from seams import main
from shards import write_tar

SHARDS = 6
EACH = 20
COUNT = SHARDS * EACH
PATTERN = "{0..5}.tar"
FIELDS = {"label": "cls", "data": pyshard.Bytes("bin")}
BLOCKS = pyshard.Blocks(run=5, window=4)


def payload(n, salt=0):
    return random.Random(n + salt).randbytes(20_000 + 7 * n)


def write_shard(path, number, salt=0):
    members = {}
    for n in range(number * EACH, (number + 1) * EACH):
        members |= {f"{n}.bin": payload(n, salt), f"{n}.cls": str(n), f"{n}.txt": "unused"}
    return write_tar(path, members)


def write_data(folder):
    for number in range(SHARDS):
        write_shard(folder / f"{number}.tar", number)
    main(["index", str(folder), "--out", str(folder / "index"), "--quiet"])


def total_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.tar"))


@contextlib.contextmanager
def scanning():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*remote shards have no index")
        yield


def opened(shards, cache_dir=None, **storage_options):
    with scanning():
        return pyshard.ShardDataset(
            shards, FIELDS, cache_dir=cache_dir, storage_options=storage_options
        )


def checked(batches):
    """The samples' numbers. Each must have its own bytes."""
    numbers = []
    for batch in batches:
        numbers += batch["label"].tolist()
        assert batch["data"] == list(map(payload, batch["label"].tolist()))
    assert numbers
    return numbers


def epoch(dataset, shuffle=BLOCKS, **options):
    return checked(pyshard.Loader(dataset, 4, shuffle=shuffle, **options))


def assert_whole(dataset, **options):
    assert sorted(epoch(dataset, **options)) == list(range(COUNT))
