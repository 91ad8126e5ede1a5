"""Seek tables and `cache_gb` keep work from one epoch for the next, and never change a result."""

import ctypes
import gc
import os
import pickle
import random
import signal
import subprocess
import sys
from pathlib import Path

import PIL.Image
import PIL.ImageOps
import pytest
from torch.utils.data import DataLoader

import pyshard
import seams
from pyshard import transforms as T
from shards import damaged_inside, encode, picture, same, write_tar
from waiting import eventually

pytestmark = [
    pytest.mark.codec("jpeg"),
    pytest.mark.timeout(120),
    pytest.mark.skipif(sys.platform != "linux", reason="unrelated processes share it on Linux"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]
needs_tables = pytest.mark.skipif(not pyshard.build_info()["fast_jpeg"], reason="no fast path")

COUNT = 12
TRAINING = [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.ToTensor()]
EVALUATION = [T.Resize(30), T.CenterCrop(24), T.ToTensor(), T.Normalize(0.5, 0.2)]


def jpeg(n):
    """Return a JPEG that is large enough to afford a seek table."""
    exif = PIL.Image.Exif()
    exif[0x0112] = n % 8 + 1
    noise = PIL.Image.frombytes("RGB", (128, 96), random.Random(n).randbytes(128 * 96 * 3))
    return encode(PIL.Image.blend(picture(128, 96, n), noise, 0.4), quality=95, exif=exif)


@pytest.fixture
def shard(tmp_path):
    # The keys differ between tests, which therefore share no cache.
    return write_tar(
        tmp_path / "0.tar", {f"{tmp_path.name}{n:02}.jpg": jpeg(n) for n in range(COUNT)}
    )


def dataset(shard, steps=TRAINING, *others, **options):
    field = pyshard.Image("jpg", transform=steps, native=False, **options)
    return pyshard.ShardDataset(shard, (field, *others))


def epochs(data, count=3, **options):
    """Return the batches of some epochs, and the two numbers of hits in each."""
    loader, batches, hits = pyshard.Loader(data, 4, shuffle=True, seed=1, **options), [], []
    for epoch in range(count):
        loader.set_epoch(epoch)
        batches += list(loader)
        stats = loader.stats(reset=True)
        hits.append((stats["seek_table_hits"], stats["pixel_cache_hits"]))
    return batches, hits


@pytest.fixture
def uncached(monkeypatch):
    """A function that gives the batches of `dataset(...)` with no cache at all."""

    def load(*arguments, **options):
        with monkeypatch.context() as patch:
            seams.patch(patch, seek_table_limit=0)
            batches, hits = epochs(dataset(*arguments, **options))
        assert hits == [(0, 0)] * 3
        return batches

    return load


def segments():
    """Return the address and size of each cache that this process has attached."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "/SYSV" in line]
    return {(int(start, 16), int(end, 16) - int(start, 16)) for start, end in spans}


@needs_tables
@pytest.mark.parametrize("workers", [0, 2])
def test_seek_tables_come_by_default_from_the_second_epoch_on(shard, uncached, workers):
    expected = uncached(shard)
    batches, hits = epochs(dataset(shard), num_workers=workers)
    assert hits == [(0, 0), (COUNT, 0), (COUNT, 0)]
    assert same(batches, expected)


TRANSFORMS = {
    "training": TRAINING,
    "evaluation": EVALUATION,
    "fixed steps first": [T.Resize(50), T.Grayscale(), T.Pad(3), T.RandomCrop(24), T.RGB()],
    "floats": [T.CenterCrop(60), T.ToTensor(), T.Resize((20, 20)), T.RandomCrop(9)],
    "views": [T.Resize(60), T.Views([TRAINING, EVALUATION])],
    "Python first": [PIL.ImageOps.invert, *TRAINING],
    "Python last": [T.Resize((20, 20)), PIL.ImageOps.invert],
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("options", [{}, {"exif_orientation": True}], ids=["plain", "EXIF"])
def test_batches_are_the_same_with_cached_pixels(shard, uncached, name, options):
    expected = uncached(shard, TRANSFORMS[name], **options)
    batches, hits = epochs(dataset(shard, TRANSFORMS[name], cache_gb=0.01, **options))
    assert [pixels for _, pixels in hits] == [0, COUNT, COUNT]
    assert same(batches, expected)


def test_followers_see_the_same_geometry(tmp_path, uncached):
    members = {}
    for n in range(COUNT):
        mask = encode(picture(128, 96, n).convert("L"), "PNG")
        members |= {f"{n:02}.jpg": jpeg(n), f"{n:02}.b.jpg": jpeg(n + 8), f"{n:02}.png": mask}
    path = write_tar(tmp_path / "0.tar", members)
    steps = [T.Resize(60), T.Pad(2), T.CenterCrop(50), T.RandomCrop(20), T.RandomHorizontalFlip()]

    def others(**options):
        second = pyshard.Image("b.jpg", follow=0, transform=T.Grayscale(), **options)
        return second, pyshard.Mask("png", follow=0), pyshard.Geometry(0, matrix=True)

    expected = uncached(path, steps, *others())
    batches, hits = epochs(dataset(path, steps, *others(cache_gb=0.01), cache_gb=0.01))
    assert hits[-1] == (0, 2 * COUNT)
    assert same(batches, expected)


def test_a_full_cache_keeps_what_it_has(shard, uncached):
    expected = uncached(shard)
    batches, hits = epochs(dataset(shard, cache_gb=150e-6))
    assert 3 <= hits[1][1] == hits[2][1] <= 7
    assert same(batches, expected)


@pytest.mark.parametrize(("edited", "workers"), [(0, 0), (0, 1), (1, 0)])
def test_only_an_edit_to_the_cached_steps_empties_the_cache(shard, uncached, edited, workers):
    steps = [T.Resize(30), T.RandomCrop(24)]
    epochs(data := dataset(shard, steps, cache_gb=0.01))
    steps[edited] = [T.Resize(40), T.RandomCrop(20)][edited]
    batches, hits = epochs(data, num_workers=workers)
    assert [pixels for _, pixels in hits] == [COUNT * edited, COUNT, COUNT]
    assert same(batches, epochs(dataset(shard, steps))[0])


def test_datasets_that_use_one_field_share_its_limit(dataset_of):
    field = pyshard.Image(transform=T.Resize((9, 9)), cache_gb=0.01)
    mask = encode(picture(128, 96).convert("L"), "PNG")
    members = ({f"{n}.jpg": jpeg(n), f"{n}.png": mask} for n in range(3))
    before = segments()
    datasets = [dataset_of(each, (field, pyshard.Mask("png"))) for each in members]
    assert len(list(pyshard.Loader(sum(datasets), 1))) == 3
    assert sum(size > 9e6 for _, size in segments() - before) == 1


@pytest.mark.codec("png")
def test_tiny_images_can_fill_the_cache(dataset_of):
    image = encode(picture(28, 28).convert("L"), "PNG")
    field = pyshard.Image(mode="L", cache_gb=0.0006)
    data = dataset_of({f"{n}.png": image for n in range(400)}, (field,))
    assert epochs(data, 2)[1][1] == (0, 400)


def test_a_shard_with_other_bytes_in_the_same_places(tmp_path):
    def write(first):
        members = {f"{n:02}.jpg": jpeg(first + n).ljust(20_000, b"\0") for n in range(COUNT)}
        return write_tar(tmp_path / "0.tar", members)

    field = pyshard.Image(transform=TRAINING, cache_gb=0.01)
    epochs(old := pyshard.ShardDataset(write(0), (field,)))
    batches, hits = epochs(pyshard.ShardDataset(write(50), (field,)))
    assert hits[0] == (0, 0)
    del old
    assert same(batches, epochs(dataset(tmp_path / "0.tar"))[0])


@pytest.mark.parametrize("cache_gb", [None, 0.001])
@pytest.mark.parametrize("share", [0.002, 0.05, 1])
def test_damage_to_the_memory_costs_only_time(shard, uncached, cache_gb, share):
    expected, draw = uncached(shard), random.Random(0)
    gc.collect()
    before = segments()
    epochs(data := dataset(shard, cache_gb=cache_gb), 1)
    ours = segments() - before
    assert ours
    for address, size in ours:
        memory = (ctypes.c_ubyte * size).from_address(address)
        used = [n for n, byte in enumerate(bytes(memory)) if byte]
        for position in draw.sample(used, int(len(used) * share)):
            memory[position] = draw.randrange(256)
    assert same(epochs(data)[0], expected)


def test_damage_below_the_crop_has_the_same_outcome(tmp_path):
    data = bytearray(jpeg(0))
    data[-600:-300] = b"\xff\x00" * 150
    members = {"a.jpg": bytes(data), "b.jpg": damaged_inside(picture(99, 99))}
    path = write_tar(tmp_path / "0.tar", members)
    plain, cached = (dataset(path, T.CenterCrop(8), cache_gb=size) for size in (None, 0.01))
    for _ in range(2):
        assert same(plain[0], cached[0])
        with pytest.raises(pyshard.ShardError, match="bad PNG"):
            cached[1]


def test_spawned_workers_fill_the_cache_for_their_successors(shard):
    data = dataset(shard, cache_gb=0.01)
    list(DataLoader(data, 4, num_workers=1, multiprocessing_context="spawn"))
    assert epochs(data, 1)[1] == [(0, COUNT)]
    assert len(pickle.dumps(data)) < 10_000


RANK = """
import sys, pyshard
from pyshard import transforms as T
steps = [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), T.ToTensor()]
data = pyshard.ShardDataset(sys.argv[1], (pyshard.Image("jpg", transform=steps, cache_gb=0.01),))
loader = pyshard.Loader(data, 2, rank=int(sys.argv[2]), world_size=2)
list(loader)
print("loaded", flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
def test_ranks_share_the_cache_and_a_kill_frees_it(shard, tmp_path):
    def created_by(pids):
        rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
        return [row for row in rows if int(row[4]) in pids]

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": tmp_path}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, shard, n], **pipes) for n in "01"]
    pids = [rank.pid for rank in ranks]
    try:
        assert [rank.stdout.readline() for rank in ranks] == ["loaded\n"] * 2
        assert len(created_by(pids)) == 2  # One for seek tables, and one for pixels.
        assert epochs(dataset(shard, cache_gb=0.01), 1)[1] == [(0, COUNT)]
    finally:
        for rank in ranks:
            os.kill(rank.pid, signal.SIGKILL)
            rank.communicate()
    eventually(lambda: gc.collect() is not None and not created_by(pids))


@needs_tables
def test_no_tables_are_made_unless_all_fit(shard, monkeypatch):
    seams.patch(monkeypatch, seek_table_limit=shard.stat().st_size // 50)
    assert epochs(dataset(shard))[1] == [(0, 0)] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_gb": 0}, "number of gigabytes"),
        ({"cache_gb": True}, "number of gigabytes"),
        ({"cache_gb": "4"}, "number of gigabytes"),
        ({"cache_gb": 9999}, "more than the .* GB of memory.*Pass a smaller value"),
        ({"cache_gb": 1, "reducing_gap": 2}, "Remove reducing_gap"),
    ],
)
def test_bad_options(shard, options, message):
    with pytest.raises(ValueError, match=message):
        dataset(shard, **options)
