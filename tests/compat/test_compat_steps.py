"""Lengths, shares and epochs of pyshard.compat, and what it does about bad samples."""

import itertools
import pickle

import pytest
from torch.utils.data import DataLoader

import pyshard
from pyshard import compat as wds
from shards import encode, picture, write_tar
from storage.remote.server import Server

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("ignore:This DataLoader will")]


def labelled(shards, **options):
    return wds.WebDataset(shards, **options).decode().to_tuple("cls")


def labels(batches):
    return [[int(label) for label in batch[0]] for batch in batches]


def flat(lists):
    return list(itertools.chain.from_iterable(lists))


def on_ranks(monkeypatch, count, work):
    monkeypatch.setenv("WORLD_SIZE", str(count))
    results = []
    for rank in range(count):
        monkeypatch.setenv("RANK", str(rank))
        results.append(work())
    return results


@pytest.mark.usefixtures("_forked")
def test_a_plain_dataloader_on_two_ranks(image_shards, monkeypatch):
    persistence = iter([False, True])  # The ranks agree on the epoch either way.

    def two_epochs():
        dataset = labelled(image_shards).shuffle(10)
        assert len(dataset) == 23
        loader = DataLoader(dataset, 5, num_workers=2, persistent_workers=next(persistence))
        return labels(loader), labels(loader)

    first, second = on_ranks(monkeypatch, 2, two_epochs)
    for a, b in zip(first, second, strict=True):
        assert list(map(len, a)) == list(map(len, b))
        assert sorted(flat(a + b)) == list(range(46))
    assert first[0] != first[1]


LOADERS = {
    "batch_size": (lambda ds: wds.WebLoader(ds, batch_size=5), [5, 5, 5, 1]),
    "drop_last": (lambda ds: wds.WebLoader(ds, 5, drop_last=True), [5, 5, 5]),
    "batched": (lambda ds: wds.WebLoader(ds.batched(6, partial=False), None), [6, 6]),
    "again": (
        lambda ds: wds.WebLoader(ds.batched(3), None).unbatched().shuffle(4.0).batched(7),
        [7, 7, 2],
    ),
    "epoch of the loader": (lambda ds: wds.WebLoader(ds, 4).with_epoch(9), [4] * 9),
}


@pytest.mark.parametrize("name", LOADERS)
def test_the_steps_of_a_web_loader(image_shards, monkeypatch, name):
    make, sizes = LOADERS[name]

    def epoch():
        loader = pickle.loads(pickle.dumps(make(labelled(image_shards, shardshuffle=100))))
        batches = labels(loader)
        assert len(loader) == len(sizes)
        assert list(map(len, batches)) == sizes
        return flat(batches)

    assert len(set(flat(on_ranks(monkeypatch, 3, epoch)))) == min(46, 3 * sum(sizes))


def test_with_epoch_counts_for_each_worker(image_shards):
    loader = wds.WebLoader(labelled(image_shards).with_epoch(10), 5, num_workers=2)
    assert len(loader) == 4
    assert flat(labels(loader)) == list(range(20))


def test_resampled(image_shards):
    dataset = labelled(image_shards, resampled=True)
    assert sorted(flat(itertools.islice(dataset, 92))) == sorted([*range(46)] * 2)
    with pytest.raises(TypeError, match="with_epoch"):
        len(dataset)
    loader = wds.WebLoader(dataset, 4).with_epoch(3)
    assert labels(loader) != labels(loader)
    assert len(dataset.with_epoch(7)) == len(list(dataset)) == 7
    assert len(dataset.with_length(99)) == 99


def test_passes_are_counted_by_the_dataset(image_shards):
    dataset = labelled(image_shards).shuffle(10)
    assert labels(wds.WebLoader(dataset, 8)) != labels(wds.WebLoader(dataset, 8))
    assert labels(dataset.batched(8)) == labels(dataset.batched(8))


def test_no_nodesplitter(image_shards, monkeypatch):
    a, b = on_ranks(monkeypatch, 2, lambda: flat(labelled(image_shards, nodesplitter=None)))
    assert a == b == list(range(46))


@pytest.mark.filterwarnings("ignore:1 remote shards have no index")
def test_remote_shards_are_shuffled_in_blocks(image_shards):
    with Server(image_shards) as server:
        dataset = wds.WebDataset(f"{server.url}/0001.tar").shuffle(10)
        assert isinstance(dataset._order(1).shuffle, pyshard.Blocks)
        assert [sample["__url__"] for sample in dataset] == [f"{server.url}/0001.tar"] * 9


@pytest.fixture
def flawed(tmp_path):
    members = {}
    for n in range(5):
        members[f"{n}.jpg"] = b"broken" if n == 1 else encode(picture(8, 8))
        members |= {} if n == 3 else {f"{n}.txt": str(n)}
    return write_tar(tmp_path / "flawed.tar", members)


def test_bad_samples_are_replaced_and_incomplete_ones_dropped(flawed):
    dataset = wds.WebDataset(flawed).decode("pilrgb", handler=wds.warn_and_continue)
    with pytest.raises(pyshard.ShardError, match="1 of 5 samples lack"):
        dataset.to_tuple("jpg", "txt")
    with pytest.warns(UserWarning, match="1 of 5 samples lack"):
        dataset = dataset.to_tuple("jpg", "txt", handler=wds.warn_and_continue)
    with pytest.warns(UserWarning, match="sample '1'"):
        assert list(dataset.map(lambda pair: pair[1])) == ["0", "2", "2", "4"]


def test_each_stage_has_its_own_handler(flawed):
    dataset = wds.WebDataset(flawed).map(lambda s: s["txt"], handler=wds.ignore_and_continue)
    assert list(dataset) == [b"0", b"1", b"2", b"4", b"4"]
    with pytest.raises(ZeroDivisionError):
        list(dataset.map(lambda _: 1 / 0))
    with pytest.raises(pyshard.ShardError, match="5 samples in a row"):
        list(dataset.map(lambda _: 1 / 0, handler=wds.ignore_and_continue))


def test_unused_members_are_not_decoded(flawed):
    dataset = wds.WebDataset(flawed).decode("pil")
    assert len(list(dataset.rename(key="__key__").to_tuple("key"))) == 5
    with pytest.raises(pyshard.ShardError, match="sample '1'"):
        list(dataset)


def test_a_damaged_shard(flawed):
    data = flawed.read_bytes()
    flawed.write_bytes(data[: data.index(b"1.txt") + 100])
    with pytest.raises(pyshard.ShardError, match="is cut short"):
        wds.WebDataset(flawed)
    with pytest.warns(UserWarning, match=r"flawed\.tar.*is cut short"):
        salvaged = wds.WebDataset(flawed, handler=wds.ignore_and_continue)
    assert [sample["__key__"] for sample in salvaged] == ["0"]


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda ds: ds.select(bool), r"filter\(predicate"),
        (lambda ds: list(ds.map(lambda _: None, wds.ignore_and_continue)), r"filter\(predicate"),
        (lambda ds: ds.decode(handler=wds.warn_and_stop), "on_error"),
        (lambda ds: list(ds.map(lambda _: 1 / 0, handler=lambda _: False)), "on_error"),
        (lambda ds: list(ds.batched(2).map(int, wds.ignore_and_continue)), "before batched"),
        (lambda ds: wds.WebLoader(ds, None).unbatched(), "must follow batched"),
        (lambda ds: list(wds.WebLoader(ds, 2).map(lambda b: [b[0][:1]]).unbatched()), "filter"),
        (lambda ds: wds.DataPipeline, "pyshard.Loader"),
        (lambda ds: wds.RandomMix, "pyshard.mix"),
        (lambda ds: wds.handle_extension, r"function of \(key, data\)"),
        (lambda ds: wds.WebDataset("x.tar", nodesplitter=iter), "rank="),
        (lambda ds: ds.decode("jpeg"), "pilrgb"),
    ],
)
def test_refusals_name_the_remedy(image_shards, call, remedy):
    with pytest.raises((AttributeError, ValueError, pyshard.ShardError), match=remedy):
        call(labelled(image_shards))
