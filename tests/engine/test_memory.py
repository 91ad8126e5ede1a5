"""Who owns a batch: pooled, shared and pinned memory."""

import gc
import os
import sys
import weakref

import pytest
import torch
from fake_cuda import FakeCuda
from torch.utils.data import DataLoader, get_worker_info

import seams
from pyshard import Image, IterableShardDataset, Loader, ShardDataset, collate
from pyshard import transforms as T
from shards import encode, picture, same


def copies(batches):
    return [{name: value.clone() for name, value in batch.items()} for batch in batches]


def in_workers(dataset):
    return DataLoader(IterableShardDataset(dataset, 4), 4, num_workers=2, collate_fn=collate)


@pytest.mark.parametrize(
    "make", [lambda d: Loader(d, 4), lambda d: Loader(d, 4, num_workers=2), in_workers]
)
def test_batches_that_are_held_are_never_overwritten(augmented, make):
    expected = copies(Loader(augmented, 4))
    assert same(list(make(augmented)), expected)
    slivers = [batch["image"][-1, 1].numpy() for batch in make(augmented)]
    assert same(list(map(torch.from_numpy, slivers)), [b["image"][-1, 1] for b in expected])


def test_dead_buffers_are_reused(augmented):
    loader = Loader(augmented, 4, prefetch_batches=2, samples_per_epoch=200, pin_memory=False)
    marks = []
    for batch in loader:
        marks.append(batch["image"].data_ptr())
    assert len(marks) == 50
    assert len(set(marks)) <= 4
    assert seams.buffer_pool_count(loader) == 1


def file_of_batch(samples):
    assert get_worker_info() is not None
    images = collate(samples)["image"]
    assert images.is_shared()
    return images, os.fstat(images.untyped_storage()._get_shared_fd()).st_ino


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reuses shared buffers")
def test_a_workers_dead_buffers_are_reused(augmented):
    options = {"samples_per_epoch": 200, "pin_memory": False}
    loader = Loader(augmented, 4, num_workers=1, collate_fn=file_of_batch, **options)
    files = set()
    for (images, file), expected in zip(loader, Loader(augmented, 4, **options), strict=True):
        assert torch.equal(images, expected["image"])
        files.add(file)
    assert len(files) <= 12


def test_a_batch_outlives_its_loader_and_dataset(image_shards):
    def first():
        dataset = ShardDataset(image_shards, (Image(transform=T.Resize((200, 200))),))
        return next(iter(Loader(dataset, 8)))[0]

    batch = first()
    gc.collect()
    assert torch.equal(batch, first())


def test_a_pinned_batch_is_the_allocators_own_tensor(augmented, monkeypatch):
    expected = copies(Loader(augmented, 4, pin_memory=False))
    cuda = FakeCuda(monkeypatch, 3)
    batches = list(Loader(augmented, 4))
    assert same(batches, expected)
    handed_over = [id(tensor) for batch in batches for tensor in batch.values()]
    assert sorted(handed_over) == sorted(map(id, cuda.alive()))
    assert len(cuda.made) == len(handed_over)
    assert cuda.contexts == {3}


def test_no_pinned_tensor_is_kept_or_written_after_it_is_handed_over(augmented, monkeypatch):
    cuda = FakeCuda(monkeypatch, 3)
    batches = iter(Loader(augmented, 4))
    dropped = weakref.ref(next(batches)["image"])
    held = next(batches)["image"].fill_(7)
    assert dropped() is None
    assert sum(tensor.dim() == 4 for tensor in cuda.alive()) == 3
    del batches  # In mid-epoch, while threads write to two more.
    assert [id(tensor) for tensor in cuda.alive()] == [id(held)]
    assert (held == 7).all()


def test_bad_samples_and_early_breaks_leave_no_batch_to_the_collector(dataset_of, monkeypatch):
    members = {}
    for n in range(12):
        image = [b"<html>", encode(picture(9, 9)), encode(picture(9, 9), "BMP")][n % 3]
        members |= {f"{n}.jpg": image, f"{n}.cls": b"\xff" if n % 4 == 0 else "1"}
    fields = Image(transform=T.Resize((8, 8))), "cls"
    loader = Loader(dataset_of(members, fields, on_error="replace"), 4)
    cuda = FakeCuda(monkeypatch, 3)
    gc.disable()
    try:
        assert sum(1 for _ in loader) == 3
        for _ in range(50):
            next(iter(loader))
        assert cuda.made
        assert cuda.alive() == []
    finally:
        gc.enable()


def test_what_collate_fn_makes_is_pinned(augmented, monkeypatch):
    FakeCuda(monkeypatch, 3)
    loader = Loader(augmented, 4, collate_fn=lambda s: (collate(s), {"ids": [torch.ones(2)]}, "x"))
    batch, extra, text = next(iter(loader))
    assert all(tensor.is_pinned() for tensor in (*batch.values(), extra["ids"][0]))
    assert text == "x"


@pytest.mark.usefixtures("_forked")
@pytest.mark.parametrize("workers", [0, 1])
def test_an_expanded_tensor_and_a_slice_are_pinned(augmented, monkeypatch, workers):
    FakeCuda(monkeypatch)

    def expand(samples):
        return torch.arange(3).expand(2, 3), collate(samples)["image"][1:]

    ids, images = next(iter(Loader(augmented, 4, collate_fn=expand, num_workers=workers)))
    assert (ids.tolist(), ids.is_pinned(), images.is_pinned()) == ([[0, 1, 2]] * 2, True, True)


@pytest.mark.usefixtures("_forked")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"device": "cuda:3"}], ids=str)
def test_a_rank_that_never_selects_its_gpu_gets_no_context_on_gpu_0(
    augmented, monkeypatch, options
):
    cuda = FakeCuda(monkeypatch, None)
    list(Loader(augmented, 23))
    assert (cuda.made, cuda.contexts) == ([], set())
    torch.ones(1).to(torch.device("cuda:3"))
    list(Loader(augmented, 23, collate_fn=collate, **options))
    seams.copy_stream.cache_clear()
    assert cuda.made
    assert cuda.contexts == {3}


def test_by_default_nothing_is_pinned_before_cuda_has_started(augmented, monkeypatch):
    cuda = FakeCuda(monkeypatch, 3)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with monkeypatch.context() as patches:
        patches.delattr(torch.cuda, "current_device")  # It would start CUDA.
        list(Loader(augmented, 8))
    assert cuda.made == []
    assert next(iter(Loader(augmented, 8, pin_memory=True)))["image"].is_pinned()


def test_pinning_without_cuda_warns(augmented, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match="CUDA is not available"):
        assert len(list(Loader(augmented, 46, pin_memory=True))) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate_fn", [None, collate])
def test_batches_are_pinned(augmented, collate_fn, workers):
    for batch in Loader(augmented, 8, num_workers=workers, collate_fn=collate_fn, pin_memory=True):
        assert all(tensor.is_pinned() for tensor in batch.values())


@pytest.mark.gpu
@pytest.mark.parametrize("collate_fn", [None, collate])
def test_a_queued_copy_gets_the_right_bytes_after_the_host_tensor_is_dropped(augmented, collate_fn):
    expected = [batch["image"] for batch in Loader(augmented, 4, pin_memory=False)]
    torch.zeros(1 << 22, device="cuda")  # Later allocations need not wait for the device.
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)
    queued = torch.cuda.Event()
    queued.record()
    copied = []
    for batch in Loader(augmented, 4, collate_fn=collate_fn):
        copied.append(batch["image"].to("cuda", non_blocking=True))
        assert len(copied) > 1 or not queued.query()
        del batch
    assert same([tensor.cpu() for tensor in copied], expected)
