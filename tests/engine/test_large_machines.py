"""Limits that only matter with hundreds of CPUs or thousands of shards."""

import os
import resource
import select
import sys
from pathlib import Path

import PIL.features
import pytest
import torch
from fake_cuda import FakeCuda
from torch.nn.utils.rnn import pack_sequence

import seams
from ordering import labels, numbered
from pyshard import Image, Loader, ShardDataset
from pyshard import transforms as T
from shards import encode, picture


@pytest.mark.parametrize(("limit", "ahead"), [(4 << 30, 48), (20 << 18, 20), (1, 8)])
def test_small_batches_are_made_ahead_within_a_limit(augmented, monkeypatch, limit, ahead):
    seams.patch(monkeypatch, MAX_BYTES_AHEAD=limit)  # A batch takes 2**18 bytes when pinned.
    options = {"num_threads": 32, "samples_per_epoch": 200}
    expected = labels(Loader(augmented, 2, **options))
    cuda, loader, most = FakeCuda(monkeypatch), Loader(augmented, 2, **options), 0
    for batch, wanted in zip(loader, expected, strict=True):
        assert batch["label"].tolist() == wanted
        most = max(most, sum(tensor.dim() == 4 for tensor in cuda.alive()))
    assert ahead < most <= ahead + 2


def test_the_limit_counts_the_bytes_that_wait_for_the_device(image_shards, monkeypatch):
    seams.patch(monkeypatch, MAX_BYTES_AHEAD=20 << 15)  # A batch takes 2**15 bytes with 8 bits.
    image = Image(transform=[T.Resize((64, 64)), T.ToTensor()])
    cuda, most = FakeCuda(monkeypatch), 0
    options = {"num_threads": 32, "samples_per_epoch": 100, "device": "cuda"}
    for _ in Loader(ShardDataset(image_shards, (image,)), 2, **options):
        most = max(most, sum(t.dim() == 4 and t.dtype == torch.uint8 for t in cuda.alive()))
    seams.copy_stream.cache_clear()
    seams.conversion_factors.cache_clear()
    assert 20 <= most <= 24


def test_measuring_a_batch_leaves_it_as_it_is(tmp_path):
    def collate(samples):
        own = torch.tensor([sample["label"] for sample in samples])
        return {"y": own}, pack_sequence([own])

    for step, (mapping, packed) in enumerate(
        Loader(numbered(tmp_path, [4]), 2, collate_fn=collate)
    ):
        assert mapping["y"].tolist() == packed.data.tolist() == [2 * step, 2 * step + 1]


@pytest.mark.usefixtures("_forked")
@pytest.mark.parametrize(("workers", "expected"), [("auto", 5), (7, 7)])
def test_auto_starts_only_the_workers_whose_batches_fit(tmp_path, monkeypatch, workers, expected):
    seams.patch(monkeypatch, MAX_BYTES_AHEAD=10 << 20, cpus_for_workers=lambda: 224)

    def collate(samples):
        info = torch.utils.data.get_worker_info()
        return samples[0]["label"], info.num_workers, torch.empty(1 << 20, dtype=torch.uint8)

    loader = Loader(numbered(tmp_path, [6]), 1, collate_fn=collate, num_workers=workers)
    first, second = ([batch[:2] for batch in loader] for _ in range(2))
    assert second == [(label, expected) for label in range(6)]
    assert first[1:] == second[1:]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_all_shards_stay_open_under_a_high_limit(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 4096:
        pytest.skip("the limit on descriptors is low")
    dataset = numbered(tmp_path, [1] * 1020)
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, hard))
    try:
        assert len(labels(Loader(dataset, 1020, shuffle=True))[0]) == 1020
        opened = {os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()}
        assert opened >= set(map(str, tmp_path.glob("*.tar")))
        with open(os.devnull) as other:  # select() takes only descriptors below 1024.
            assert select.select([other], [], [], 0)[0]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_file_is_mapped_in_the_way_that_fuse_with_direct_io_refuses(tmp_path):
    dataset = numbered(tmp_path, [5]).filter(lambda label: label > 1, "cls", cache_key="late")
    assert len(dataset[:]["label"]) == 3
    lines = Path("/proc/self/maps").read_text().splitlines()
    modes = {line.split()[1] for line in lines if os.environ["PYSHARD_CACHE_DIR"] in line}
    assert modes == {"r--p"}


@pytest.mark.since("PIL", "11.3")
def test_an_avif_image_is_decoded_on_one_thread(dataset_of, monkeypatch):
    if not PIL.features.check("avif"):
        pytest.skip("Pillow has no AVIF codec")
    from PIL import AvifImagePlugin as plugin

    dataset = dataset_of({"a.avif": encode(picture(16, 16), "AVIF")}, ("avif",))
    threads, create = [], plugin._avif.AvifDecoder
    monkeypatch.setattr(plugin._avif, "AvifDecoder", lambda *a: threads.append(a[-1]) or create(*a))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(PIL, "__version__", "12.1.0")
    with pytest.warns(UserWarning, match="holds the GIL.*Install Pillow 13"):
        assert dataset[0][0].shape == (3, 16, 16)
    assert (threads, plugin.DEFAULT_MAX_THREADS) == ([1], 0)
