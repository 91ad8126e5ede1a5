"""Batches that each hold one shape or label."""

import json
import pickle
import shutil
from collections import Counter

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import DataLoader

import pyshard
from ordering import flat, labels, numbered, take, valid_labels
from pyshard import Loader, ShardError, buckets
from pyshard import transforms as T
from shards import encode, picture, same, write_tar

SHAPES = [(16, 32), (24, 24), (32, 16)]
SIZES = [(40, 20), (30, 31), (18, 40), (50, 22), (41, 21)]  # Widths and heights.
COUNT = 47
BUCKET_OF = [SHAPES[(0, 1, 2, 0, 0)[n % 5]] for n in range(COUNT)]
STEPS = [T.ResizeToBucket(SHAPES), T.RandomHorizontalFlip(), T.ToTensor()]
FIELDS = {
    "image": pyshard.Image("jpg", transform=STEPS),
    "mask": pyshard.Mask(follow="image"),
    "label": "cls",
    "valid": pyshard.Valid(),
}
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader")


def members(bad=()):
    made = {}
    for n in range(COUNT):
        image = picture(*SIZES[n % 5], seed=n)
        made[f"{n}.jpg"] = bad[n] if n in bad else encode(image, "BMP" if n % 7 == 0 else "JPEG")
        made |= {f"{n}.png": encode(image.convert("L"), "PNG"), f"{n}.cls": str(n)}
    return made


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    return write_tar(tmp_path_factory.mktemp("shapes") / "0.tar", members())


@pytest.fixture
def dataset(shard):
    return pyshard.ShardDataset(shard, FIELDS)


def on_ranks(source, whole_batch, world_size, state=None, **order):
    """By step, the batches of all ranks."""
    order = {"shuffle": True, "world_size": world_size, **order}
    loaders = [
        Loader(source, whole_batch // world_size, rank=r, **order) for r in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return list(zip(*loaders, strict=True))


def by_sample(step):
    return {
        label: image.numpy().tobytes()
        for batch in step
        for label, image, valid in zip(
            *(batch[n] for n in ("label", "image", "valid")), strict=True
        )
        for label in [label.item()] * bool(valid)
    }


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("world_size", [1, 2, 3, 6])
def test_every_sample_once_and_one_shape_at_each_step(dataset, world_size, shuffle):
    source = buckets(dataset, "image")
    assert source.counts() == Counter(BUCKET_OF)
    steps = on_ranks(source, 6, world_size, shuffle=shuffle)
    assert len(steps) == len(Loader(source, 6 // world_size, rank=0, world_size=world_size)) == 9
    assert sorted(valid_labels(flat(steps))) == list(range(COUNT))
    for step in steps:
        (shape,) = {batch["image"].shape for batch in step}
        assert (
            {BUCKET_OF[n] for n in flat(labels(step))} == {shape[2:]} == {step[0]["mask"].shape[1:]}
        )
        assert sum((~batch["valid"]).sum() for batch in step) < world_size


def test_the_order_is_frozen_and_new_in_each_epoch(dataset):
    loader = Loader(buckets(dataset, "image"), 4, shuffle=True, seed=3)
    first, second = labels(loader), labels(loader)
    state = loader.state_dict()
    assert first[:2] == [[38, 4, 13, 45], [33, 29, 40, 9]]
    assert (state["fingerprint"], state["batches"]) == (
        "3a8a8637c267ba26b176646d",
        "92c81ae07522680e",
    )
    assert {frozenset(batch) for batch in first} != {frozenset(batch) for batch in second}
    assert [BUCKET_OF[b[0]] for b in first] != [BUCKET_OF[b[0]] for b in second]


def test_drop_last_drops_another_tail_in_each_epoch(dataset):
    loader = Loader(buckets(dataset, "image"), 4, shuffle=True, drop_last=True)
    epochs = [labels(loader) for _ in range(8)]
    assert {len(set(flat(epoch))) for epoch in epochs} == {len(loader) * 4} == {44}
    assert len(set(flat(flat(epochs)))) == COUNT
    with pytest.warns(UserWarning, match=r"9 samples are never loaded.*\(32, 16\)"):
        assert len(list(Loader(buckets(dataset, "image"), 10, drop_last=True))) == 3


@pytest.mark.parametrize("drop_last", [False, True])
def test_resuming_from_every_step_on_another_world_size(dataset, drop_last):
    source = buckets(dataset, "image")
    expected = list(map(by_sample, on_ranks(source, 6, 2, drop_last=drop_last)))
    loader = Loader(source, 3, shuffle=True, drop_last=drop_last, rank=1, world_size=2)
    for step, _ in enumerate(loader, 1):
        state = json.loads(json.dumps(loader.state_dict()))
        rest = on_ranks(source, 6, 3, state, drop_last=drop_last)
        if step < len(expected):
            assert list(map(by_sample, rest)) == expected[step:]
            with pytest.raises(ValueError, match="same global batch sizes"):
                on_ranks(source, 4, 2, state, drop_last=drop_last)
    other = Loader(source, 2, shuffle=True)  # After an epoch, any size will do.
    other.load_state_dict(state)
    assert (len(list(other)), other.state_dict()["epoch"]) == (len(other), 1)


def test_a_state_knows_its_buckets(dataset):
    state = Loader(buckets(dataset, "image"), 4).state_dict()
    for other in (dataset, buckets(dataset, np.arange(COUNT) % 2)):
        with pytest.raises(ValueError, match="another dataset"):
            Loader(other, 4).load_state_dict(state)
    with pytest.raises(ValueError, match="another dataset"):
        Loader(buckets(dataset, "image"), 4).load_state_dict(Loader(dataset, 4).state_dict())


@pytest.mark.parametrize("way", ["loader", "iterable", "sampler", "sampler over buckets"])
@pytest.mark.parametrize("workers", [0, 2])
def test_all_faces_agree_and_resume(dataset_of, way, workers):
    dataset = dataset_of(members({5: encode(picture(40, 20))[:-90]}), FIELDS, on_error="replace")
    source = pickle.loads(pickle.dumps(buckets(dataset, "image", batch_size={(24, 24): 2})))
    loader = Loader(source, 4, shuffle=True)
    first, second = list(loader), list(loader)
    loader.set_epoch(0)
    take(loader, 3)
    if way == "loader":
        outer = owner = Loader(source, 4, shuffle=True, num_workers=workers)
    elif way == "iterable":
        owner = pyshard.IterableShardDataset(source, 4, shuffle=True)
        outer = DataLoader(owner, batch_size=None, num_workers=workers)
    else:
        owner = source.batch_sampler(4)
        given = dataset if way == "sampler" else source
        outer = DataLoader(given, batch_sampler=owner, num_workers=workers)
    owner.load_state_dict(loader.state_dict())
    assert len(outer) == len(first)
    assert same(list(outer), first[3:])
    assert same(list(outer), second)


@pytest.mark.parametrize("style", ["iterable", "sampler"])
def test_stateful_dataloader(dataset, style):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    source = buckets(dataset, "image")

    def make():
        if style == "sampler":
            return stateful(dataset, batch_sampler=source.batch_sampler(4), num_workers=2)
        return stateful(pyshard.IterableShardDataset(source, 4, shuffle=True), None, num_workers=2)

    before, after = make(), make()
    head = take(before, 5)
    after.load_state_dict(before.state_dict())
    assert same(head + list(after), list(Loader(source, 4, shuffle=True)))


def test_each_bucket_may_have_its_batch_size(dataset):
    for sizes in ({(16, 32): 7, (32, 16): 1}, lambda shape: {16: 7, 24: 5, 32: 1}[shape[0]]):
        batches = Loader(buckets(dataset, "image", batch_size=sizes), 5, drop_last=True)
        assert {(len(b["image"]), b["image"].shape[2]) for b in batches} == {
            (7, 16),
            (5, 24),
            (1, 32),
        }
    with pytest.raises(ValueError, match=r"none of them is a bucket.* such as \(\d+, \d+\)"):
        buckets(dataset, "image", batch_size={"16x32": 2})
    with pytest.raises(TypeError, match="a single size for all buckets to the loader"):
        buckets(dataset, "image", batch_size=4)


@pytest.mark.parametrize(
    "by", [[n % 3 for n in range(12)], list("abc" * 4), torch.tensor([[1, 2], [2, 1], [1, 1]] * 4)]
)
def test_by_labels(tmp_path, by):
    source = buckets(numbered(tmp_path, [5, 7]), by)
    assert list(source.counts().values()) == [4, 4, 4]
    batches = labels(Loader(source, 4, shuffle=True))
    assert sorted(map(sorted, batches)) == [list(range(first, 12, 3)) for first in range(3)]


def test_over_views_sums_and_joins(dataset, shard):
    other = FIELDS | {"image": pyshard.Image("png", transform=[T.Resize((8, 9)), T.ToTensor()])}
    view = dataset.filter(lambda n: n % 2, "cls") + dataset.subset([4, 4, 0]).with_fields(other)
    source = buckets(view, "image")
    assert source.counts() == Counter([*BUCKET_OF[1::2], *[(8, 9)] * 3])
    assert sorted(valid_labels(Loader(source, 4))) == sorted([*range(1, COUNT, 2), 4, 4, 0])
    joined = dataset.with_fields(FIELDS | {"image": pyshard.Joined(shard, FIELDS["image"])})
    assert same(
        list(Loader(buckets(joined, "image"), 4)), list(Loader(buckets(dataset, "image"), 4))
    )


def test_a_bad_header_follows_on_error(dataset_of):
    damaged = members({2: b"<html>", 7: encode(picture(18, 40))[:-60]})
    with pytest.raises(ShardError, match=r"'2': member 'jpg'.*on_error="):
        buckets(dataset_of(damaged, FIELDS), "image")
    batches = list(Loader(buckets(dataset_of(damaged, FIELDS, on_error="replace"), "image"), 4))
    assert sorted(valid_labels(batches)) == sorted(set(range(COUNT)) - {2, 7})
    assert len(flat(labels(batches))) == COUNT
    assert all({BUCKET_OF[n] for n in b["label"]} == {b["image"].shape[2:]} for b in batches)


def test_a_bucket_with_no_good_sample_gives_a_batch_of_another(dataset_of):
    cut = {n: encode(picture(30, 31))[:-60] for n in range(1, COUNT, 5)}
    loader = Loader(buckets(dataset_of(members(cut), FIELDS, on_error="replace"), "image"), 4)
    assert sorted(valid_labels(batches := list(loader))) == sorted(set(range(COUNT)) - set(cut))
    assert all(batch["image"].shape[2:] == batch["mask"].shape[1:] for batch in batches)
    assert len(loader.sampler) == len(list(loader.sampler)) == len(batches)


def test_given_sizes_are_not_read_and_are_held_to(dataset_of):
    sizes = np.array([SIZES[n % 5][::-1] for n in range(COUNT)])
    unread = dataset_of(members({2: b"<html>"}), FIELDS)
    assert buckets(unread, "image", sizes=sizes).counts() == Counter(BUCKET_OF)
    for wrong in (2, 7):  # Pillow decodes the second.
        turned = np.where(np.arange(COUNT)[:, None] == wrong, sizes[:, ::-1], sizes)
        with pytest.raises(ShardError, match=rf"'{wrong}'.*shape \(32, 16\), and its bucket has"):
            list(Loader(buckets(dataset_of(members(), FIELDS), "image", sizes=turned), 4))


def test_upright_sizes(dataset_of):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    image = pyshard.Image(transform=STEPS, exif_orientation=True)
    fields = image, pyshard.Size(exif_orientation=True), pyshard.Geometry(0)
    source = buckets(dataset_of({"a.jpg": encode(picture(40, 20), exif=exif)}, fields), 0)
    ((images, sizes, geometry),) = Loader(source, 1)
    assert (source.counts(), images.shape[2:]) == ({(32, 16): 1}, (32, 16))
    assert (sizes.tolist(), geometry[0, :6].tolist()) == ([[40, 20]], [20, 40, 0, 0, 32, 16])


def test_images_are_decoded_straight_into_the_batch(dataset, monkeypatch):
    monkeypatch.delattr(torch, "stack")
    assert len(list(Loader(buckets(dataset, "image", sizes=dataset_sizes()), 4))) == 13


def test_zeros_in_the_cached_buckets_are_noticed_and_rebuilt(shard, tmp_path):
    def epoch():
        dataset = pyshard.ShardDataset(shard, FIELDS, cache_dir=tmp_path)
        return labels(Loader(buckets(dataset, "image"), 4))

    expected = epoch()
    [path] = (path for path in tmp_path.glob("buckets-*/*") if path.is_file())
    intact = path.read_bytes()
    for start in range(0, len(intact) - 64, 64):
        path.write_bytes(intact[:start] + bytes(64) + intact[start + 64 :])
        assert epoch() == expected
        assert path.read_bytes() == intact


@pytest.mark.timeout(120)
@pytest.mark.parametrize("is_cached", [True, False])
def test_a_spawned_worker_gets_the_buckets(shard, tmp_path, is_cached):
    dataset = pyshard.ShardDataset(shard, FIELDS, cache_dir=tmp_path)
    source = buckets(dataset, "image")
    if not is_cached:
        shutil.rmtree(next(tmp_path.glob("buckets-*")))
    stream = pyshard.IterableShardDataset(source, 4)
    loader = DataLoader(stream, None, num_workers=1, multiprocessing_context="spawn")
    assert labels(loader) == labels(Loader(source, 4))


def dataset_sizes():
    return [SIZES[n % 5][::-1] for n in range(COUNT)]


def test_what_is_refused_names_the_way_round(dataset):
    source = buckets(dataset, "image")
    drawn = pyshard.Image(transform=T.RandomShortestSize([8, 16]))
    late = pyshard.Image(transform=[lambda image: image, STEPS[0]], native=False)
    cases = [
        (lambda: buckets(dataset, "image", batch_size={}, global_batch_size={}), "not both"),
        (lambda: pyshard.mix([source], [1]), "mix the datasets first"),
        (lambda: pyshard.ShardSampler(source), "batch_sampler"),
        (lambda: list(DataLoader(source, 2)), "batch_sampler"),
        (lambda: Loader(source, 2, repeats=2), "repeats cannot"),
        (lambda: buckets(dataset, "label"), "must name an image field"),
        (lambda: buckets(dataset, [1, 2]), "label for each of the 47"),
        (lambda: buckets(dataset, [np.nan] * COUNT), "no missing values"),
        (lambda: buckets(dataset, "image", sizes=np.zeros((COUNT, 2))), r"sizes\[0\] is"),
        (lambda: buckets(dataset.with_fields((drawn,)), 0), "depend on its random draws"),
        (lambda: buckets(dataset.with_fields((late,)), 0), "runs in or after a Python step"),
    ]
    for attempt, message in cases:
        with pytest.raises((TypeError, ValueError), match=message):
            attempt()
    with pytest.warns(UserWarning, match="Blocks means shuffle=True"):
        blocks = Loader(source, 4, shuffle=pyshard.Blocks())
    assert labels(blocks) == labels(Loader(source, 4, shuffle=True))
    with pytest.warns(UserWarning, match="no samples"):
        assert list(Loader(buckets(dataset.subset([]), "image"), 4)) == []


@pytest.mark.parametrize("order", [1, -1])
def test_among_equal_ratios_an_image_gets_the_largest_shape_without_upscaling(dataset_of, order):
    step = T.ResizeToBucket([(32, 32), (16, 16), (64, 64), (16, 32), (32, 64)][::order])
    shapes = {(8, 8): (16, 16), (32, 32): (32, 32), (70, 63): (32, 32), (90, 90): (64, 64)}
    shapes |= {(31, 70): (16, 32), (40, 80): (32, 64)}
    images = [picture(width, height) for height, width in shapes]
    members = {f"{n}.jpg": encode(image) for n, image in enumerate(images)}
    dataset = dataset_of(members, (pyshard.Image(transform=step), pyshard.Index()))
    expected = list(shapes.values())
    assert [step(image).size[::-1] for image in images] == expected
    assert [sample[0].shape[1:] for sample in dataset] == expected
    batches = pyshard.Loader(pyshard.buckets(dataset, 0), 1)
    assert {int(index): image.shape[2:] for image, index in batches} == dict(enumerate(expected))
