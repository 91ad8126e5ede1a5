"""Run on three ranks by torchrun. Each program gets a new process group, and its error is noted."""

import contextlib
import datetime
import functools
import gc
import json
import multiprocessing
import os
import queue
import random
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import ConcatDataset, DataLoader, random_split

import pyshard
from ordering import LABELS, WAYS, make, take
from pyshard import Loader, compat

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FILES = sorted(Path("shards").glob("*.tar"))
DATA = pyshard.ShardDataset(FILES, LABELS)  # 360 samples, which is 30 steps.
VAL = DATA.subset(range(150))
MISTAKES, RIGHT = {}, {}
store, steps = None, 0


def program(table, **variants):
    def register(function):
        for name, options in (variants or {"": {}}).items():
            table[f"{function.__name__} {name}".strip()] = functools.partial(function, **options)
        return function

    return register


EACH_WAY = {way: {"way": way} for way in WAYS}
EACH_WAY |= {f"{way} with workers": {"way": way, "workers": 1} for way in WAYS[1:]}


class OtherRankFailedError(Exception):
    pass


def in_step():
    """Stands for the all_reduce of a training step, but ends when another rank has raised."""
    global steps
    steps += 1
    store.add(f"step {steps}", 1)
    while store.add(f"step {steps}", 0) < WORLD_SIZE:
        if store.add("failed", 0):
            raise OtherRankFailedError
        time.sleep(0.0005)
    dist.all_reduce(torch.zeros(1))


def train(loader):
    for _ in loader:
        in_step()


@program(MISTAKES, **EACH_WAY, spawned={"way": "iterable", "workers": 1, "method": "spawn"})
def seed_plus_rank(way, workers=0, method=None):
    options = {"multiprocessing_context": method}
    train(make(way, DATA, 4, workers=workers, outer_options=options, seed=RANK)[0])


@program(MISTAKES, iterable={"way": "iterable"}, sampler={"way": "sampler"})
def seed_plus_rank_in_a_short_epoch(way):
    train(make(way, DATA, 40, workers=1, seed=RANK)[0])


@program(MISTAKES)
def shards_in_another_order():
    train(Loader(pyshard.ShardDataset(FILES[RANK:] + FILES[:RANK], LABELS), 4, shuffle=True))


@program(MISTAKES)
def shards_split_by_hand():
    train(Loader(pyshard.ShardDataset(FILES[RANK::WORLD_SIZE], LABELS), 4))


@program(MISTAKES)
def filter_by_rank():
    train(Loader(DATA.filter(lambda label: label != RANK, "cls"), 4, shuffle=True))


@program(MISTAKES)
def one_step_with_another_seed():
    train(Loader(DATA, 120, shuffle=True, seed=RANK))


@program(MISTAKES, **EACH_WAY)
def state_on_rank_0_only(way, workers=0):
    loader, owner = make(way, DATA, 4, workers=workers)
    if RANK == 0:
        owner.load_state_dict({**owner.state_dict(), "position": 120})
    train(loader)


@program(MISTAKES)
def epoch_by_rank():
    loader = Loader(DATA, 4, shuffle=True)
    train(loader)
    loader.set_epoch(RANK + 1)
    train(loader)


@program(MISTAKES, whole={"size": 4, "workers": 0}, prefetched={"size": 60, "workers": 1})
def an_extra_pass_on_rank_0(size, workers):
    """Rank 0 is then an epoch ahead, although every rank goes through the same epochs."""
    loader, _ = make("sampler", DATA, size, workers=workers)
    if RANK == 0:
        take(loader, 1 if workers else None)
    in_step()
    for _ in range(3):
        train(loader)


@program(MISTAKES)
def random_split_by_rank():
    part, _ = random_split(DATA, [300, 60], torch.Generator().manual_seed(RANK))
    train(make("sampler", part, 4)[0])


@program(MISTAKES)
def shards_concatenated_by_rank():
    parts = ConcatDataset([pyshard.ShardDataset(each, LABELS) for each in FILES[RANK::WORLD_SIZE]])
    train(make("sampler", parts, 4)[0])


@program(MISTAKES)
def validation_on_rank_0_with_another_training_loader():
    for _ in range(3):
        train(range(40))
        if RANK == 0:
            list(Loader(VAL, 4))


@program(MISTAKES, **EACH_WAY)
def validation_on_rank_0(way, workers=0):
    loader, val = Loader(DATA, 4, shuffle=True), make(way, VAL, 4, workers=workers, shuffle=False)
    for _ in range(2):
        train(loader)
        if RANK == 0:
            list(val[0])


@program(MISTAKES)
def validation_on_rank_0_inside_an_epoch():
    for step, _ in enumerate(Loader(DATA, 1, shuffle=True), 1):
        if RANK == 0 and step % 20 == 0:
            list(Loader(VAL, 25))
        in_step()


@program(MISTAKES)
def validation_on_rank_0_after_the_others_have_finished():
    if RANK == 0:
        dist.barrier()
        list(Loader(VAL, 4))
    list(Loader(DATA, 4, shuffle=True))
    if RANK != 0:
        dist.barrier()


@program(RIGHT, **EACH_WAY)
def logging_on_rank_0(way, workers=0):
    (loader, owner), val = make(way, DATA, 2, workers=workers), Loader(VAL, 4)
    seen = []
    needs_set_epoch = way == "iterable" and workers  # Otherwise each of its passes is an epoch.
    for epoch in range(2):
        if needs_set_epoch:
            owner.set_epoch(epoch)
        if RANK == 0:
            take(loader, 1), take(loader, 5), take(val, 3), take(Loader(VAL, 2, seed=9), 20)
        for step, batch in enumerate(loader):
            seen += batch["label"].tolist()
            if RANK == 0 and step % 12 == 3:
                take(loader, 12 if step == 15 else 2)
                assert workers or owner.state_dict()["position"] == 6 * (step + 1)
            in_step()
        list(val)
    dist.all_gather_object(everyone := [None] * WORLD_SIZE, seen)
    assert sorted(label for labels in everyone for label in labels) == sorted([*range(360)] * 2)


@program(RIGHT, **{str(count): {"epochs": count} for count in (2, 12, 50)})
def ranks_that_run_one_after_another(epochs):
    """No rank waits for another, however far ahead it is."""
    loader, val = Loader(DATA, 10, shuffle=True), Loader(VAL, 25)
    for turn in (1, 0, 2):
        for _ in range(epochs * (turn == RANK)):
            list(loader), list(val), take(Loader(DATA, 4), 12)
        in_step()


@program(RIGHT)
def peeks_at_a_shuffled_validation_set():
    """The history of passes is short, and these peeks push older passes out of it on rank 0."""
    loader, val = Loader(DATA, 12, shuffle=True), Loader(VAL, 25, shuffle=True)
    plain, small = Loader(VAL, 25), Loader(VAL, 10, shuffle=True)
    for epoch in range(41):
        train(loader)
        if RANK == 0:
            small.set_epoch(epoch)
            next(iter(val)), next(iter(small))
        if epoch % 20 == 0:
            train(val), train(plain)


@program(RIGHT, iterable={"way": "iterable"}, sampler={"way": "sampler"})
def a_look_that_workers_prefetch_to_the_end(way):
    options = {"prefetch_factor": 8}
    val, _ = make(way, VAL, 5, workers=1, outer_options=options, shuffle=False)
    if RANK == 0:
        take(val, 2)
    train(Loader(DATA, 4))


@program(RIGHT)
def a_thread_that_prefetches():
    loader, val, queued = Loader(DATA, 2), Loader(VAL, 4), queue.Queue(64 if RANK else 1)
    threading.Thread(target=lambda: [*map(queued.put, loader)], daemon=True).start()
    for step in range(len(loader)):
        queued.get(timeout=60)
        if step == 20:
            train(val)
        in_step()
    train(val)


@program(RIGHT)
def a_dataset_from_rank_0():
    dist.broadcast_object_list(sent := [pyshard.IterableShardDataset(VAL, 2)])
    loader = DataLoader(sent[0], 2, num_workers=1, persistent_workers=True)
    for _ in range(2):
        train(loader), train(Loader(DATA, 12))


@program(RIGHT)
def validation_with_a_batch_size_for_each_rank():
    list(Loader(VAL, 2 + RANK))
    train(Loader(DATA, 4))


@program(RIGHT)
def rank_0_makes_its_pass_first():
    loader = Loader(DATA, 4, shuffle=True)
    if RANK != 0:
        in_step()
    list(loader)
    if RANK == 0:
        in_step()
    train(loader), train(loader)


@program(RIGHT)
def loaders_side_by_side():
    first, second = (Loader(data, 4, shuffle=True) for data in (DATA, VAL))
    for _ in range(3):
        train(zip(first, second, strict=False))
        train(zip(second, first, strict=False))


@program(RIGHT)
def loaders_drawn_at_random():
    def endless(loader):
        while True:
            yield from loader

    draws = random.Random(RANK)
    tasks = [endless(Loader(data, 5, shuffle=True)) for data in (DATA, VAL, VAL.subset(range(99)))]
    train(next(draws.choice(tasks)) for _ in range(300))


@program(RIGHT)
def loaders_created_in_another_order():
    names = ["train", "val"][:: -1 if RANK else 1]
    loaders = {name: Loader(DATA if name == "train" else VAL, 4, shuffle=True) for name in names}
    for _ in range(2):
        train(loaders["train"])
        train(loaders["val"])


@program(RIGHT)
def validation_inside_an_epoch():
    val = Loader(VAL, 4)
    for step, _ in enumerate(Loader(DATA, 1, shuffle=True), 1):
        if step % 16 == 1:
            list(val)
        in_step()


@program(RIGHT)
def explicit_ranks():
    train(Loader(DATA, 4, shuffle=True, seed=RANK, rank=RANK, world_size=WORLD_SIZE))
    for _ in range(2):
        if RANK == 0:
            assert len(list(Loader(VAL, 10, rank=0, world_size=1))) == 15
        train(Loader(DATA, 4, seed=RANK))  # Without a shuffle, the seed chooses no samples.


@program(RIGHT)
def a_resume_after_a_peek():
    loader = Loader(DATA, 4, shuffle=True)
    take(loader, 6 * (RANK == 1))
    loader.load_state_dict({**loader.state_dict(), "epoch": 2, "position": 120})
    train(loader)
    train(loader)


@program(RIGHT)
def webdataset_with_seed_plus_rank():
    train(compat.WebDataset(FILES).shuffle(10, seed=RANK).to_tuple("cls").batched(4))


@program(RIGHT)
def resampled_webdataset_with_seed_plus_rank():
    samples = compat.WebDataset(FILES, resampled=True, seed=RANK).to_tuple("cls").with_epoch(80)
    train(DataLoader(samples, 4))


def store_calls():
    """How often a rank calls the store in an epoch of 1,200 steps."""
    calls, exchange = [], dist.Store.compare_set
    dist.Store.compare_set = lambda *arguments: calls.append(None) or exchange(*arguments)
    try:
        list(Loader(DATA, 1, shuffle=True, samples_per_epoch=1200 * WORLD_SIZE))
    finally:
        dist.Store.compare_set = exchange
    return len(calls)


@contextlib.contextmanager
def new_group(name, server):
    global store, steps
    store, steps = dist.PrefixStore(f"steps of {name}", server), 0
    dist.init_process_group(
        "gloo",
        store=dist.PrefixStore(name, server),
        rank=RANK,
        world_size=WORLD_SIZE,
        timeout=datetime.timedelta(seconds=60),
    )
    yield
    dist.barrier()
    dist.destroy_process_group()
    gc.collect()  # An error leaves its DataLoader in a cycle, which later workers must not inherit.


def main():
    multiprocessing.set_start_method("fork")
    gc.freeze()
    server = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    report = {}
    for name, run in (MISTAKES | RIGHT).items():
        with new_group(name, server):
            try:
                report[name] = run()
            except ValueError as error:
                report[name] = {"error": str(error), "steps": steps}
                store.add("failed", 1)
            except OtherRankFailedError:
                report[name] = None
    with new_group("calls", server):
        report["store calls"] = store_calls()
    with new_group("file", dist.FileStore("store", WORLD_SIZE)):
        try:
            seed_plus_rank("loader")
        except (ValueError, OtherRankFailedError) as error:
            store.add("failed", 1)
            report["with a file store"] = {"error": str(error)}
    Path(f"rank{RANK}.json").write_text(json.dumps(report | {"right programs": list(RIGHT)}))

    with new_group("last", server):
        train(Loader(DATA, 4))
        if RANK == 0:
            list(Loader(VAL.subset(range(77)), 4))  # Only the others' exit shows that they skip it.


if __name__ == "__main__":
    main()
