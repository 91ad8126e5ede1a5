"""Random pipelines on random shards, with webdataset as the oracle.

Set PYSHARD_TEST_SEEDS to try more of them.
"""

import collections
import os
import random

import pytest
from torchvision import transforms

from compat.pipelines import IS_OLD, MARKS, PACKAGES, assert_alike, numbers, on_consumers
from shards import encode, picture, pillow, write_tar

pytestmark = MARKS
SEEDS = range(int(os.environ.get("PYSHARD_TEST_SEEDS", 60)))
PREPROCESS = transforms.Compose([transforms.Resize((24, 20)), transforms.ToTensor()])
IMAGES = [encode(picture(20 + n, 30 - n, n), kind) for n, kind in enumerate(["JPEG", "PNG"] * 3)]
EXPECTED = [PREPROCESS(pillow(image)) for image in IMAGES]


class Recipe:
    """A random pipeline that yields (image, label), and that either package can build."""

    def __init__(self, seed, folder):
        self.rng = rng = random.Random(seed)
        is_even = rng.random() < 0.3
        sizes = [8 if is_even else rng.randint(2, 14) for _ in range(rng.randint(1, 7))]
        self.size, self.urls, labels = sum(sizes), [], iter(range(sum(sizes)))
        self.broken = set(rng.sample(range(self.size), self.size // 6 * (rng.random() < 0.25)))
        for number, size in enumerate(sizes):
            members = {}
            for n in (next(labels) for _ in range(size)):
                image = IMAGES[n % 6]
                image = image[: len(image) // 2] if n in self.broken else image
                members |= {f"{n}.cls": str(n), f"{n}.{'png' if n % 2 else 'jpg'}": image}
            self.urls.append(str(write_tar(folder / f"{number}.tar", members)))

        self.is_fluent = rng.random() < 0.5
        self.shuffles_shards = rng.random() < 0.3
        self.shuffle_at = rng.choice([None, None, 0, 1, 2])
        self.selects, self.has_generator = rng.random() < 0.25, rng.random() < 0.15
        self.form = rng.choice(["map_tuple", "map_dict", "function"])
        self.batch_size, self.partial = rng.choice([None, 2, 4, 5]), rng.random() < 0.7
        self.slice = rng.choice([(3,), (2, None), (1, None, 2)]) if rng.random() < 0.2 else None
        self.shuffles_shards &= not self.slice  # The slice would choose other samples in each pass.

    @property
    def is_ordered(self):
        return not self.shuffles_shards and self.shuffle_at is None

    @property
    def drops_batches(self):
        return bool(self.batch_size) and not self.partial

    @property
    def has_filter(self):
        return bool(self.selects or self.has_generator or self.slice)

    @property
    def kept(self):
        return [n for n in range(self.size) if n not in self.broken and (n % 3 or not self.selects)]

    def build(self, wds, is_resampled=False):
        stages = [wds.decode("pil", handler=wds.ignore_and_continue)]
        if self.selects:
            stages.append(wds.select(lambda s: s["cls"] % 3))
        if self.has_generator:
            stages.append(lambda samples: (sample for sample in samples))
        if self.form == "map_dict":
            stages += [wds.rename(image="jpg;png"), wds.map_dict(image=PREPROCESS)]
            stages.append(wds.to_tuple("image", "cls"))
        else:
            function = PREPROCESS if self.form == "map_tuple" else lambda x: PREPROCESS(x)
            stages += [wds.to_tuple("jpg;png", "cls"), wds.map_tuple(function)]
        if self.shuffle_at is not None:
            stages.insert(self.shuffle_at, wds.shuffle(10))
        if self.slice:
            stages.insert(1 if self.shuffle_at != 0 else 0, wds.slice(*self.slice))
        if self.batch_size:
            stages.append(wds.batched(self.batch_size, partial=self.partial))

        if self.is_fluent and not is_resampled:
            options = {"shardshuffle": 10 * self.shuffles_shards, "nodesplitter": wds.split_by_node}
            if wds is PACKAGES[0] or not IS_OLD:
                options["empty_check"] = False
            return wds.WebDataset(self.urls, **options).compose(*stages)
        source = [wds.SimpleShardList(self.urls), wds.split_by_node, wds.split_by_worker]
        source = [wds.ResampledShards(self.urls)] if is_resampled else source
        source += [wds.shuffle(10)] * self.shuffles_shards
        return wds.DataPipeline(*source, wds.tarfile_to_samples(), *stages)

    def check_images(self, items):
        """Every image must be the one that belongs to its label."""
        for images, labels in items:
            for image, label in (
                zip(images, labels, strict=True) if self.batch_size else [(images, labels)]
            ):
                assert_alike(image, EXPECTED[int(label) % 6], 1e-6)


def labels_of(items):
    return numbers([labels for _, labels in items])


@pytest.mark.parametrize("seed", SEEDS)
def test_one_process_gets_the_items_of_webdataset(seed, tmp_path):
    recipe = Recipe(seed, tmp_path)
    ours, theirs = (list(recipe.build(wds)) for wds in PACKAGES)
    recipe.check_images(ours)
    assert len(ours) == len(theirs)
    if recipe.is_ordered:
        assert_alike(ours, theirs, 1e-6)
    elif not recipe.drops_batches:
        assert sorted(labels_of(ours)) == sorted(labels_of(theirs))


@pytest.mark.parametrize("seed", SEEDS)
def test_ranks_and_workers_get_all_samples_of_webdataset(seed, tmp_path, monkeypatch):
    recipe = Recipe(seed, tmp_path)
    ranks, workers = recipe.rng.randint(1, 4), recipe.rng.randint(1, 3)

    def one_pass(wds):
        shares = on_consumers(monkeypatch, ranks, workers, lambda _: list(recipe.build(wds)))
        return [[item for share in own for item in share] for own in shares]

    by_rank, theirs = map(one_pass, PACKAGES)
    counts = collections.Counter(n for items in by_rank for n in labels_of(items))
    expected = {n for items in theirs for n in labels_of(items)}
    for items in by_rank:
        recipe.check_images(items)

    batch_size, repeats = recipe.batch_size or 1, counts.total() - len(counts)
    if recipe.slice:
        assert list(map(len, by_rank)) == list(map(len, theirs))
    if not recipe.drops_batches:
        assert set(counts) == expected
        assert repeats <= (0 if recipe.has_filter else (ranks - 1) * batch_size)
    else:
        assert set(counts) <= set(recipe.kept)
        assert repeats <= ranks * batch_size
        # A sample that a handler drops can take the rest of a worker's last batch with it.
        allowance = min(len(recipe.broken), ranks * workers) * (batch_size - 1)
        missing = expected - set(counts)
        for _ in range(0 if recipe.is_ordered else 100):  # Other passes drop other remainders.
            if len(missing) <= allowance:
                break
            missing -= {n for items in one_pass(PACKAGES[0]) for n in labels_of(items)}
        assert len(missing) <= allowance
        assert counts or not expected or recipe.broken
    if not recipe.has_filter and not recipe.broken:
        assert len(set(map(len, by_rank))) == 1
        lengths = on_consumers(monkeypatch, ranks, 0, lambda _: loader_length(recipe, workers))
        assert lengths == [[len(items)] for items in by_rank]


def loader_length(recipe, workers):
    wds = PACKAGES[0]
    return len(wds.WebLoader(recipe.build(wds), None, num_workers=workers).with_length())


@pytest.mark.parametrize("seed", SEEDS)
def test_with_epoch_gives_the_steps_of_webdataset(seed, tmp_path, monkeypatch):
    recipe = Recipe(seed, tmp_path)
    ranks, workers, steps = (recipe.rng.randint(1, n) for n in (3, 2, 12))
    is_resampled = recipe.rng.random() < 0.5 and not recipe.slice
    if not recipe.kept:
        pytest.skip("an endless pipeline that drops every sample never yields")

    def one_pass(wds, _):
        dataset = recipe.build(wds, is_resampled)
        # An old webdataset would repeat an empty pass forever.
        is_empty = wds is PACKAGES[1] and not is_resampled and not list(dataset)
        return [] if is_empty else list(dataset.with_epoch(steps))

    ours, theirs = (
        [
            share
            for own in on_consumers(monkeypatch, ranks, workers, lambda r, w=wds: one_pass(w, r))
            for share in own
        ]
        for wds in PACKAGES
    )
    drops = recipe.selects or recipe.broken
    for mine, other in zip(ours, theirs, strict=True):
        if recipe.slice:
            assert len(mine) == len(other)
        elif other and (not drops or (all(theirs) and not recipe.drops_batches)):
            assert len(mine) == len(other) == steps
        elif not (drops or recipe.has_generator) and recipe.size >= (recipe.batch_size or 1):
            assert len(mine) == steps  # Unlike in webdataset, a worker needs no shard of its own.
    assert any(ours) or not any(theirs) or (recipe.broken and recipe.drops_batches)
    for share in ours:
        recipe.check_images(share)
        assert len(share) in (0, steps)
        assert set(labels_of(share)) <= set(recipe.kept)
