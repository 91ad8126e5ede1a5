"""Which epoch a pass is."""

import pytest

import pyshard
from ordering import WAYS, epochs, flat, labels, make, numbered, take
from shards import same

PERSISTENT = {"workers": 2, "outer_options": {"persistent_workers": True}}


@pytest.fixture
def dataset(tmp_path):
    return numbered(tmp_path, [20, 9, 17])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("options", [{}, {"workers": 2}, PERSISTENT], ids=["0", "2", "persistent"])
def test_each_pass_is_the_next_epoch_until_set_epoch_decides(dataset, way, options):
    expected = epochs(dataset, 8, 6)
    assert len({tuple(flat(labels(epoch))) for epoch in expected}) == 6
    loader, owner = make(way, dataset, 8, **options)
    assert same([list(loader) for _ in range(3)], expected[:3])
    owner.set_epoch(5)
    assert same([list(loader), list(loader)], [expected[5], expected[5]])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["0", "persistent"])
def test_a_full_epoch_follows_an_unfinished_pass(dataset, way, options):
    expected = epochs(dataset, 8, 3)
    loader, _ = make(way, dataset, 8, **options)
    assert same(take(loader, len(loader)), expected[0])
    assert same(take(loader, 2), expected[1][:2])
    assert same(list(loader), expected[2])


@pytest.mark.parametrize("batch_size", [8, 100])
def test_a_peek_at_a_loader_is_not_a_pass(dataset, batch_size):
    expected = epochs(dataset, batch_size, 2)
    loader, _ = make("loader", dataset, batch_size)
    assert same(next(iter(loader)), expected[0][0])
    assert same([list(loader), list(loader)], expected)
    assert not same(*expected)


@pytest.mark.parametrize("way", WAYS)
def test_the_epoch_is_fixed_at_the_first_batch_not_at_iter(dataset, way):
    loader, owner = make(way, dataset, 8)
    iter(loader)
    batches = iter(loader)
    owner.set_epoch(2)
    first = next(batches)
    owner.set_epoch(0)
    assert same([first, *batches], epochs(dataset, 8, 3)[2])


def test_a_loaders_sampler_drives_it_and_shows_its_next_pass(dataset):
    loader, _ = make("loader", dataset, 8, drop_last=True)
    assert isinstance(loader.sampler, pyshard.ShardSampler)
    assert (loader.batch_sampler.batch_size, loader.batch_sampler.sampler) == (8, loader.sampler)
    for _ in range(2):
        assert list(loader.sampler) == flat(labels(loader))
    loader.sampler.set_epoch(0)
    assert same([list(loader)], epochs(dataset, 8, 1, drop_last=True))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("epoch", [-1, 1.5, None, 2**60])
def test_a_bad_epoch_is_refused(dataset, way, epoch):
    with pytest.raises((TypeError, ValueError), match="epoch must be"):
        make(way, dataset, 8)[1].set_epoch(epoch)
