"""Loader(device=...): on the meta device, against a stand-in for CUDA, and on a GPU."""

import collections
import dataclasses
import itertools

import pytest
import torch
from fake_cuda import FakeCuda

import pyshard
import seams
from ordering import labels, numbered, take
from pyshard import Loader, ShardError, collate
from shards import run, same

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor
    name: str


class Boxed:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, device):
        return Boxed(self.tensor.to(device))


class Features(collections.UserDict):
    def to(self, device):
        raise AssertionError("its tensors can be copied ahead")


def of_every_kind(samples):
    label = collate(samples)["label"]
    nested = Pair([label], {"text": "a", "bytes": b"b", "array": label.numpy(), "none": None})
    return nested, Record(label, "c"), Boxed(label), Features(ids=label)


@pytest.fixture
def dataset(tmp_path):
    return numbered(tmp_path, [22])


@pytest.fixture
def cuda(monkeypatch):
    yield FakeCuda(monkeypatch)
    seams.copy_stream.cache_clear()


@pytest.mark.parametrize("device", ["meta", "stand-in", pytest.param(0, marks=pytest.mark.gpu)])
def test_tensors_move_and_other_values_pass(dataset, device, request):
    if device == "stand-in":
        device, _ = "cuda:1", request.getfixturevalue("cuda")
    loader = Loader(dataset, 4, collate_fn=of_every_kind, device=device)
    pair, record, boxed, features = next(iter(loader))
    moved = pair.first[0], record.values, boxed.tensor, features["ids"]
    assert {tensor.device for tensor in moved} == {torch.device(device)}
    assert pair.second.pop("array").tolist() == [0, 1, 2, 3]
    assert (pair.second, record.name) == ({"text": "a", "bytes": b"b", "none": None}, "c")


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_those_of_the_host(augmented, workers):
    loader = Loader(augmented, 8, shuffle=True, device="cpu", num_workers=workers)
    assert same(list(loader), list(Loader(augmented, 8, shuffle=True)))


def test_a_copy_runs_a_batch_ahead_and_the_consumer_waits_for_its_own(dataset, cuda):
    batches = iter(Loader(dataset, 4, device="cuda:2"))
    for step in range(6):
        with torch.cuda.stream(consumer := torch.cuda.Stream()):
            batch = next(batches)
        copies = [entry for entry in cuda.log if entry[0] == "copy"]
        assert len(copies) == len(batch) * min(step + 2, 6)
        ((_, _, event),) = (e for e in cuda.log if e[0] == "wait" and e[1] is consumer)
        recorded, side = cuda.place("event", event)
        assert side.device == torch.device("cuda:2")
        # Its event follows its own copies at once, and not those of the next batch.
        before = cuda.log[recorded - len(batch) : recorded]
        assert [id(entry[2]) for entry in before] == list(map(id, batch.values()))
        for tensor in batch.values():
            assert tensor.is_async
            assert cuda.place("copy", tensor)[1] is side
            assert cuda.place("record", tensor)[1] is consumer
        assert batch["label"].tolist() == list(range(22))[4 * step :][:4]
    assert next(batches, None) is None


def test_the_state_counts_only_what_was_handed_over(dataset, cuda):
    loader, resumed = (Loader(dataset, 4, shuffle=True, device="cuda") for _ in range(2))
    first = labels(take(batches := iter(loader), 2))
    assert loader.state_dict()["position"] == 8
    resumed.load_state_dict(loader.state_dict())
    whole = labels(Loader(dataset, 4, shuffle=True))
    assert first + labels(resumed) == first + labels(batches) == whole


def test_an_error_comes_at_its_own_step(dataset_of, cuda):
    members = {f"{n}.cls": "x" if n == 2 else str(n) for n in range(5)}
    batches = iter(Loader(dataset_of(members, {"label": "cls"}), 1, device="cuda"))
    assert labels(take(batches, 2)) == [[0], [1]]
    with pytest.raises(ShardError):
        next(batches)
    assert labels(batches) == [[3], [4]]


@pytest.mark.parametrize("at", range(1, 8))
def test_an_interrupt_during_a_copy_loses_nothing(dataset, cuda, monkeypatch, at):
    calls, move = itertools.count(1), torch.Tensor.to

    def interrupted(*given, **options):
        if next(calls) == 3 * at:
            raise KeyboardInterrupt
        return move(*given, **options)

    monkeypatch.setattr(torch.Tensor, "to", interrupted)
    batches, seen = iter(Loader(dataset, 4, device="cuda")), []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(batches)
    assert labels([*seen, *batches]) == labels(Loader(dataset, 4))


@pytest.mark.parametrize(("device", "expected"), [(None, 3), ("cuda", 3), ("cuda:1", 1)])
def test_collate_fn_runs_on_the_ranks_gpu(dataset, cuda, device, expected):
    torch.cuda.set_device(3)
    loader = Loader(dataset, 4, collate_fn=lambda _: torch.cuda.current_device(), device=device)
    assert set(loader) == {expected}
    assert torch.cuda.current_device() == 3


def test_a_subclass_keeps_attributes_of_its_own(dataset):
    class Moving(Loader):
        def __init__(self, device):
            super().__init__(dataset, 22)
            self.device = self._device = self.batch_sampler = device

    assert labels(Moving("nowhere")) == [list(range(22))]


def test_a_device_that_is_not_there_is_named(dataset, cuda, monkeypatch):
    with pytest.raises(ValueError, match=r"sees only 4 GPUs\. Use the local rank"):
        next(iter(Loader(dataset, 4, device="cuda:4")))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match=r"CUDA is not available\. Remove the device argument"):
        next(iter(Loader(dataset, 4, device="cuda")))


def delay():
    """Block the current CUDA stream for about a second, and return the event that ends it."""
    torch.cuda._sleep(2_000_000_000)
    return torch.cuda.current_stream().record_event()


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"pin_memory": False}], ids=str)
def test_batches_arrive_on_the_gpu(augmented, options):
    batches = list(Loader(augmented, 8, shuffle=True, device="cuda", **options))
    assert all(tensor.is_cuda for batch in batches for tensor in batch.values())
    on_host = [{name: tensor.cpu() for name, tensor in batch.items()} for batch in batches]
    assert same(on_host, list(Loader(augmented, 8, shuffle=True, pin_memory=False)))


@pytest.mark.gpu
@pytest.mark.parametrize("late", ["consumer", "copy"])
def test_no_buffer_is_reused_or_read_too_early(augmented, late):
    """A late consumer needs record_stream. A late copy needs the event, and its pinned source."""
    expected = torch.cat([batch["image"] for batch in Loader(augmented, 4, pin_memory=False)])
    loader = Loader(augmented, 4, device="cuda:0")
    loader.set_epoch(0)
    # Getting more memory could wait for the device, so both allocators get a whole pass's now.
    # What they keep must not hold the right pixels already.
    for warming in (Loader(augmented, 4, pin_memory=True), loader):
        for batch in list(warming):
            batch["image"].zero_()
    found, start = torch.zeros_like(expected, device="cuda:0"), 0
    torch.cuda.synchronize()
    side = seams.copy_stream(torch.device("cuda:0"))
    with torch.cuda.stream(side if late == "copy" else torch.cuda.current_stream()):
        delayed = delay()
    for batch in loader:
        found[start : start + 4].copy_(batch["image"])
        start += 4
        del batch
    assert not delayed.query(), "the delay ended too soon to show anything"
    assert torch.equal(found.cpu(), expected)


@pytest.mark.gpu
def test_a_look_at_one_batch_does_not_start_cuda(image_shards, tmp_path):
    script = (
        "import sys, torch, pyshard\n"
        "next(iter(pyshard.Loader(pyshard.ShardDataset(sys.argv[1], ('cls',)), 2)))\n"
        "print(torch.cuda.is_initialized())"
    )
    shard = next(iter(pyshard.ShardDataset(image_shards, ("cls",)).shard_counts()))
    assert run("-c", script, shard, cwd=tmp_path).stdout.strip() == "False"


@pytest.mark.gpu
def test_a_graph_is_captured_in_mid_pass(augmented):
    batches = iter(Loader(augmented, 4, collate_fn=lambda s: collate(s)["image"] + 0, device=0))
    static, graph = next(batches).clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        doubled = static * 2
    static.copy_(second := next(batches))
    graph.replay()
    assert torch.equal(doubled, second * 2)
