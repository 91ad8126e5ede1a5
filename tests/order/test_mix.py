"""Mixes of datasets: their shares, their sources' chains, resume, and how they are read."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import pyshard
import seams
from ordering import LABELS, epochs, flat, labels, make, numbered, take, valid_labels
from shards import same, write_tar
from storage.remote.server import Server

BLOCKS = pyshard.Blocks(run=2, window=2, lanes=2)
SHUFFLES = [False, True, BLOCKS]


@pytest.fixture
def sources(tmp_path):
    """The labels 0 to 16, and 17 to 22."""
    whole = numbered(tmp_path, [17, 6])
    return [whole.subset(range(17)), whole.subset(range(17, 23))]


@pytest.fixture
def mixed(sources):
    return pyshard.mix(sources, [1, 2])


def dealt(sizes, weights, size, *, epoch=0, rank=0, ranks=1, blocks=None):
    """The source of each of a rank's samples, and the samples, without any shards."""
    share = seams.core.Share(
        dataset_size=sum(sizes),
        epoch_size=size,
        shuffle=True,
        seed=3,
        drop_last=False,
        batch_size=1,
        rank=rank,
        world_size=ranks,
        epoch=epoch,
        consumed=0,
        blocks=blocks,
        sources=list(zip(sizes, weights, strict=True)),
    )
    indices, _, _, valid = share.picks(0, min(share.samples, 50_000))
    assert valid.any()
    return np.searchsorted(np.cumsum(sizes), indices[valid], "right"), indices[valid]


def worst_error(owners, weights):
    assert len(owners)
    counts = np.bincount(owners, minlength=len(weights)).tolist()
    shares = (Fraction(len(owners) * weight, sum(weights)) for weight in weights)
    return max(abs(count - share) for count, share in zip(counts, shares, strict=True))


WEIGHTS = pytest.mark.parametrize(
    ("weights", "bound"),
    [([1, 1], 1), ([7, 3], 1), ([2**42 + 1, 2**35], 1), ([5, 3, 1], 2), ([9, 1, 40, 7, 2], 3)],
)


@WEIGHTS
@pytest.mark.parametrize("epoch", [0, 2**53 - 1])
def test_shares_over_all_ranks(weights, bound, epoch):
    sizes = [100] * len(weights)
    first, second = (dealt(sizes, weights, 3333, epoch=epoch + n)[0] for n in range(2))
    for owners in (first, first[:1024], first[1024:3072], first[3072:], np.append(first, second)):
        assert worst_error(owners, weights) < bound
    huge = dealt([2**59] * len(weights), weights, 2**62, epoch=epoch)[0]
    assert worst_error(huge[:4096], weights) < bound


@WEIGHTS
@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_shares_of_each_window_on_each_rank(weights, bound, ranks):
    for rank in range(0, ranks, max(ranks // 8, 1)):
        owners, _ = dealt([100] * len(weights), weights, 3333, epoch=1, rank=rank, ranks=ranks)
        for start in range(0, len(owners), 1024 // ranks):
            assert worst_error(owners[start : start + 1024 // ranks], weights) < bound


@pytest.mark.parametrize("blocks", [None, (4, 4, 1)])
@pytest.mark.parametrize("ranks", [2, 3, 6, 7, 24, 2048])
def test_no_world_size_falls_in_step_with_the_sources(ranks, blocks):
    for weights in ([1, 1], [2, 1], [6, 1]):
        owners, _ = dealt([50, 50], weights, 900 * ranks, rank=1, ranks=ranks, blocks=blocks)
        assert worst_error(owners, weights) < 60  # Four standard deviations of random draws.


@WEIGHTS
@pytest.mark.parametrize("ranks", [3, 4])
def test_shares_with_a_lane_for_each_rank(weights, bound, ranks):
    for rank in range(ranks):
        options = {"epoch": 5, "rank": rank, "ranks": ranks, "blocks": (4, 4, ranks)}
        owners, _ = dealt([100] * len(weights), weights, 1001, **options)
        assert worst_error(owners, weights) < bound + 2


@pytest.mark.parametrize("blocks", [None, (3, 2, 4)])
@pytest.mark.parametrize("size", [1, 7, 1501])
def test_no_sample_repeats_before_its_source_is_through(size, blocks):
    sizes = [37, 5, 20]
    passes = [dealt(sizes, [3, 2, 1], size, epoch=n, blocks=blocks) for n in range(400 // size + 2)]
    owners, indices = map(np.concatenate, zip(*passes, strict=True))
    for source, length in enumerate(sizes):
        own = indices[owners == source] - sum(sizes[:source])
        rounds = own[: len(own) // length * length].reshape(-1, length)
        assert (np.sort(rounds) == np.arange(length)).all()
        assert (rounds[0] != rounds[1]).any()


def test_unshuffled_sources_come_in_order(mixed):
    seen = flat(labels(flat(epochs(mixed, 5, 3, shuffle=False))))
    assert [label for label in seen if label < 17] == [n % 17 for n in range(23)]
    assert [label for label in seen if label >= 17] == [17 + n % 6 for n in range(46)]
    assert seen == flat(labels(flat(epochs(mixed, 5, 3, shuffle=False, seed=9))))


@pytest.mark.filterwarnings("ignore:.*ranks read each lane")
@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_ranks_share_one_order_with_padding_or_without_the_tail(mixed, shuffle):
    order = flat(labels(epochs(mixed, 4, 1, shuffle=shuffle)[0]))
    assert len(order) == len(mixed) == 23
    for rank in range(3):
        options = {"shuffle": shuffle, "rank": rank, "world_size": 3}
        padded = epochs(mixed, 3, 1, **options)[0]
        assert flat(labels(padded)) == (order + order[:1])[rank::3]
        assert valid_labels(padded) == order[rank::3]
        assert flat(labels(epochs(mixed, 3, 1, drop_last=True, **options)[0])) == order[rank:18:3]


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_resuming_from_every_step_on_other_ranks(mixed, shuffle):
    options = {"shuffle": shuffle, "samples_per_epoch": 16}
    order = flat(labels(flat(epochs(mixed, 4, 2, **options))))
    loader = pyshard.Loader(mixed, 4, **options)
    for step, state in enumerate([loader.state_dict() for _ in loader], 1):
        for rank in range(2):
            resumed = pyshard.Loader(mixed, 2, rank=rank, world_size=2, **options)
            resumed.load_state_dict(state)
            rest = list(resumed) + (list(resumed) if step < 4 else [])
            assert flat(labels(rest)) == order[4 * step + rank :: 2]


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("way", "workers"), [("loader", 2), ("iterable", 0), ("iterable", 2)])
def test_every_way_gives_the_same_batches(mixed, way, workers):
    loader, _ = make(way, pickle.loads(pickle.dumps(mixed)), 4, workers=workers)
    assert same(list(loader), epochs(mixed, 4, 1)[0])


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")
def test_stateful_dataloader(mixed):
    outer = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    first, second = (make("iterable", mixed, 4, workers=2, outer=outer)[0] for _ in range(2))
    take(first, 3)
    second.load_state_dict(first.state_dict())
    assert same(list(second), epochs(mixed, 4, 1)[0][3:])


def test_a_state_fits_the_same_sources_in_the_same_ratios(sources):
    a, b = sources
    state = pyshard.Loader(pyshard.mix([a, b], [0.7, 0.3]), 4).state_dict()
    for weights in ([7, 3], np.array([70, 30]), torch.tensor([3.5, 1.5]), [Fraction(7, 3), 1]):
        pyshard.Loader(pyshard.mix((a, b), weights), 4).load_state_dict(state)
    for other in (pyshard.mix([a, b], [3, 7]), pyshard.mix([b, a], [7, 3]), a + b):
        with pytest.raises(ValueError, match="from another dataset"):
            pyshard.Loader(other, 4).load_state_dict(state)


def test_a_replacement_comes_from_the_same_source(dataset_of):
    a = dataset_of({"a.cls": "0", "b.cls": "bad"}, LABELS, on_error="replace")
    b = dataset_of({"c.cls": "1", "d.cls": "bad"}, LABELS, on_error="replace")
    (batch,) = pyshard.Loader(pyshard.mix([a, b], [1, 1]), 4)
    assert sorted(batch["label"].tolist()) == [0, 0, 1, 1]
    assert sorted(valid_labels([batch])) == [0, 1]


@pytest.mark.filterwarnings("ignore:.*have no index")
@pytest.mark.parametrize("batches_ahead", [4096, 12])
def test_remote_blocks_are_read_whole_and_by_one_rank(tmp_path, monkeypatch, batches_ahead):
    seams.patch(monkeypatch, MAX_BATCHES_AHEAD=batches_ahead)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, size in (("a", 384), ("b", 128)):
        write_tar(tmp_path / f"{name}.tar", {f"{name}{n}.bin": bytes(7680) for n in range(size)})
    fields = {"key": pyshard.Key(), "data": pyshard.Bytes("bin")}
    options = {"shuffle": pyshard.Blocks(run=16, window=2), "rank": 1, "world_size": 2}
    with Server(tmp_path) as server:
        local, remote = (
            pyshard.mix([pyshard.ShardDataset(f"{at}/{n}.tar", fields) for n in "ab"], [3, 1])
            for at in (tmp_path, server.url)
        )
        server.forget()
        assert same(list(pyshard.Loader(remote, 8, **options)), epochs(local, 8, 1, **options)[0])
        sizes = [size for *_, size in server.sent]
    assert 256 * 7680 <= sum(sizes) <= 1.1 * 256 * 8192
    assert len(sizes) <= (28 if batches_ahead == 4096 else 128)  # The rank has 16 runs.


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ([1], ValueError, "one weight for each"),
        ([1, 0], ValueError, r"weights\[1\] must be finite and above 0"),
        ([-1, 2], ValueError, "above 0"),
        ([1, float("nan")], ValueError, "finite"),
        ([1, float("inf")], ValueError, "finite"),
        ([1, 1e-30], ValueError, "too small"),
        ([1, "2"], TypeError, "must be a number"),
        ([1, True], TypeError, "must be a number"),
        (0.5, TypeError, "must be a list"),
        ({1, 2}, TypeError, "must be a list"),
    ],
)
def test_bad_weights(sources, weights, error, message):
    with pytest.raises(error, match=message):
        pyshard.mix(sources, weights)


def test_bad_sources(sources, mixed):
    a, b = sources
    for datasets, error, message in [
        ([], ValueError, "at least one"),
        (a, TypeError, "must be a list"),
        ([a, mixed], TypeError, "in one mix"),
        ([a, [1, 2]], TypeError, "needs a pyshard.ShardDataset"),
        ([a, b.subset([])], ValueError, r"datasets\[1\] has no samples"),
        ([a, b.with_fields({"label": "txt"})], ValueError, "with_fields"),
    ]:
        with pytest.raises(error, match=message):
            pyshard.mix(datasets, [1, 1])


def test_the_map_style_ways_refuse_a_mix(mixed):
    with pytest.raises(TypeError, match="IterableShardDataset"):
        pyshard.ShardSampler(mixed)
    with pytest.raises(TypeError, match="IterableShardDataset"):
        next(iter(DataLoader(mixed, batch_size=2)))
