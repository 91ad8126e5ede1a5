"""How samples are divided among ranks and workers, where webdataset's whole shards matter."""

import os
import random

import pytest
import torch
from torch.utils.data import DataLoader

from compat.pipelines import MARKS, PACKAGES, labelled, numbers, on_consumers, on_ranks
from pyshard import compat as wds
from shards import numbered_shards, run_script

pytestmark = MARKS


def shards(folder, sizes):
    return list(map(str, numbered_shards(folder, sizes)))


def pipeline(urls, *stages, wds=wds):
    source = wds.SimpleShardList(urls), wds.split_by_node, wds.split_by_worker
    labels = wds.decode(), wds.to_tuple("cls")
    return wds.DataPipeline(*source, wds.tarfile_to_samples(), *labels, *stages)


@pytest.mark.parametrize("sizes", [[100], [50, 50]])
def test_slices_give_the_training_and_validation_sets_of_webdataset(tmp_path, monkeypatch, sizes):
    urls = shards(tmp_path, sizes)

    def part(wds, batch_size, *bounds):
        def labels(_):
            stages = wds.shuffle(100, rng=random.Random(0)), wds.slice(*bounds)
            return numbers(list(pipeline(urls, *stages, wds.batched(batch_size), wds=wds)))

        return on_consumers(monkeypatch, 1, 2, labels)

    ours, theirs = ([part(wds, 16, 40), part(wds, 10, 40, None)] for wds in PACKAGES)
    assert ours == theirs
    assert sorted(numbers(ours)) == list(range(100))


@pytest.mark.parametrize(
    ("sizes", "ranks"), [([32, 32, 16], 2), ([16, 16, 16], 4), ([20], 2), ([19, 40, 7], 2)]
)
@pytest.mark.parametrize("shuffle", ["none", "before", "after"])
@pytest.mark.parametrize("in_loader", [False, True])
def test_dropping_partial_batches_loses_no_sample_for_good(
    tmp_path, monkeypatch, sizes, ranks, shuffle, in_loader
):
    dataset = labelled(shards(tmp_path, sizes))
    dataset = dataset.shuffle(9) if shuffle == "before" else dataset
    if in_loader:
        dataset = wds.WebLoader(dataset, 16, drop_last=True)
    else:
        dataset = dataset.batched(16, partial=False)
    dataset = dataset.shuffle(5) if shuffle == "after" else dataset
    missing = set(range(sum(sizes)))
    for _ in range(40 if shuffle == "before" else 1):
        by_rank = on_ranks(monkeypatch, ranks, lambda _: list(dataset))
        assert len(set(map(len, by_rank))) == 1
        if not (missing := missing - set(numbers(by_rank))):
            break
    assert not missing


@pytest.mark.usefixtures("_forked")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_keeps_the_batches_of_shards_that_are_buckets(tmp_path, monkeypatch, workers):
    loader = wds.WebLoader(labelled(shards(tmp_path, [32, 32, 16])), 16, num_workers=workers)
    by_rank = on_ranks(monkeypatch, 2, lambda _: list(loader))
    assert list(map(len, by_rank)) == on_ranks(monkeypatch, 2, lambda _: len(loader)) == [3, 3]
    assert set(numbers(by_rank)) == set(range(80))
    assert all(len({n // 16 for n in numbers(batch)}) == 1 for own in by_rank for batch in own)


def progress(items):
    yield from items


@pytest.mark.parametrize(
    ("sizes", "before", "own", "after"),
    [
        ([25] * 4, [], progress, [wds.shuffle(10)]),
        ([20, 10, 20, 10], [wds.batched(4)], progress, []),
        ([20, 10, 20, 10], [wds.shuffle(10)], progress, [wds.batched(4)]),
        ([20, 10, 20, 10], [], wds.select(bool), []),
    ],
)
def test_one_rank_may_have_an_extra_stage(tmp_path, monkeypatch, sizes, before, own, after):
    urls = shards(tmp_path, sizes)
    by_rank = on_ranks(
        monkeypatch, 2, lambda rank: list(pipeline(urls, *before, *[own] * (rank == 0), *after))
    )
    assert sorted(numbers(by_rank)) == list(range(sum(sizes)))


@pytest.mark.parametrize("handler", [wds.reraise_exception, wds.ignore_and_continue])
def test_each_node_may_hold_only_its_own_shards(tmp_path, monkeypatch, handler):
    urls = shards(tmp_path, [10, 12, 9, 14])

    def labels(rank):
        for url in urls[1 - rank :: 2]:
            os.rename(url, f"{url}.away")
        found = list(labelled(urls, nodesplitter=wds.split_by_node, handler=handler).shuffle(10))
        for url in urls[1 - rank :: 2]:
            os.rename(f"{url}.away", url)
        return found

    assert sorted(numbers(on_ranks(monkeypatch, 2, labels))) == list(range(45))


@pytest.mark.usefixtures("_forked")
def test_workers_may_split_the_samples_after_a_shard_shuffle(tmp_path):
    dataset = labelled(shards(tmp_path, [9] * 8), shardshuffle=100, workersplitter=None)
    loader = DataLoader(dataset.compose(wds.split_by_worker), None, num_workers=2)
    assert sorted(numbers(list(loader))) == list(range(72))


@pytest.mark.skipif(torch.__version__ < "2.4", reason="ranks are compared from torch 2.4 on")
@pytest.mark.timeout(120)
def test_ranks_raise_only_if_they_divide_the_same_pipeline_differently(tmp_path):
    script = """
        import os, sys, torch.distributed as dist, torch.multiprocessing as mp
        from torch.utils.data import DataLoader
        from pyshard import compat as wds

        def progress(items):
            yield from items

        def dataset(urls=sys.argv[1:], **options):
            return wds.WebDataset(urls, nodesplitter=wds.split_by_node, **options)

        def extra_stage(rank, **options):
            samples = dataset()
            list(DataLoader(samples if rank else samples.compose(progress), None, **options))

        def in_forked_workers(rank):
            extra_stage(rank, num_workers=1, multiprocessing_context="fork")

        def in_spawned_workers(rank):
            extra_stage(rank, num_workers=1 - rank, multiprocessing_context=["spawn", None][rank])

        def missing_on_one_rank(rank):
            os.chdir("." if rank else "node")
            try:
                list(dataset())
            finally:
                os.chdir("." if rank else "..")

        def peek(rank):
            samples = dataset()
            list(samples if rank else samples.slice(3))

        def statistics_first(rank):
            samples = dataset()
            list(samples.compose(progress)) if rank == 0 else next(iter(samples))
            dist.barrier()
            next(iter(samples))
            dist.barrier()
            list(samples)

        def other_shards(rank):
            samples = dataset(sys.argv[1 + rank :])
            list(samples if rank else samples.compose(progress))

        def other_sites(rank):
            if rank:
                list(dataset())
            else:
                list(dataset().compose(progress))

        def main(rank, port):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            store = dist.TCPStore("127.0.0.1", port)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            mistakes = extra_stage, in_forked_workers, in_spawned_workers, missing_on_one_rank
            for program in (*mistakes, peek, statistics_first, other_shards, other_sites):
                try:
                    program(rank)
                except ValueError as error:
                    assert "wds.slice(None)" in str(error), error
                    os.write(1, f"{program.__name__}\\n".encode())
                dist.barrier()

        if __name__ == "__main__":
            server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            mp.start_processes(main, (server.port,), 2, start_method="fork")
    """
    names = [path.name for path in numbered_shards(tmp_path, [20, 10, 20, 10])]
    (tmp_path / "node").mkdir()
    for name in names[::2]:
        os.link(tmp_path / name, tmp_path / "node" / name)
    raised = set(run_script(script, *names, cwd=tmp_path).stdout.split())
    mistakes = {"extra_stage", "in_forked_workers", "in_spawned_workers", "missing_on_one_rank"}
    assert raised == mistakes
