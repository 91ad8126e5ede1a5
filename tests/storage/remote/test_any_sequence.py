"""Whatever befalls a loader, what it hands out and what follows its state is the epoch, once."""

import contextlib
import itertools
import os
import random
import sys

import pytest
from remoting import BLOCKS, COUNT, checked, opened
from torch.utils.data import default_collate

import pyshard
import seams

pytestmark = [
    pytest.mark.usefixtures("_forked"),  # Workers start hundreds of times.
    pytest.mark.filterwarnings("ignore:.*(global batch size changes|each remote sample|lanes=)"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]

PACKAGE = os.path.dirname(pyshard.__file__)
BATCH_SIZE = 3
DISTRACTIONS = "peek", "kept peek", "look", "whole pass", "set_epoch"


@contextlib.contextmanager
def interrupt_at(count):
    """Ctrl-C at the `count`-th of the places where Python would handle it, in pyshard's code."""
    places, pid = itertools.count(), os.getpid()

    def profile(frame, event, function):
        if event == "c_return" and function.__name__ == "__enter__":
            return  # Newer Pythons report it, but handle no signal until the block has begun.
        ours = frame.f_code.co_filename.startswith(PACKAGE) and os.getpid() == pid
        if ours and event in ("call", "c_return") and next(places) == count:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


class Rank:
    """A Loader, or an IterableShardDataset whose samples are put together here."""

    def __init__(self, dataset, workers, **order):
        if workers is None:
            self.source = pyshard.IterableShardDataset(dataset, BATCH_SIZE, **order)
        else:
            self.source = pyshard.Loader(dataset, BATCH_SIZE, num_workers=workers, **order)
        self.is_loader = workers is not None
        self.items = iter(self.source)
        self.steps = 0
        self.samples = []

    def take(self):
        """The step's samples that are not padding. None at the end."""
        if self.is_loader:
            batch = next(self.items, None)
        else:
            self.samples += itertools.islice(self.items, BATCH_SIZE - len(self.samples))
            samples, self.samples = self.samples, []
            batch = default_collate(samples) if samples else None
        self.steps += 1
        return batch and list(
            itertools.compress(checked([{**batch, "data": list(batch["data"])}]), batch["valid"])
        )

    def look(self, batches, keep=False):
        """Another pass over the same source, of so many batches. None is a whole pass."""
        count = batches and batches * (1 if self.is_loader else BATCH_SIZE)
        nested = iter(self.source)
        list(itertools.islice(nested, count))
        self.kept = nested if keep else None

    def close(self):
        (self.source if self.is_loader else self.items).close()


class Job:
    def __init__(self, dataset, outage, workers, seed):
        self.random = random.Random(seed)
        self.dataset, self.outage, self.workers = dataset, outage, workers
        self.order = {"shuffle": self.random.choice([False, True, BLOCKS]), "seed": seed}
        self.chance = random.Random(-seed)  # For the distractions.
        self.epoch = self.chance.randrange(3)
        self.handed_out = []
        self.met = set()
        self.distractions = itertools.cycle(self.chance.sample(DISTRACTIONS, len(DISTRACTIONS)))
        self.start(None)
        self.save()

    def start(self, state):
        world_size = self.random.choice([1, 2] if self.workers else [1, 2, 3, 7])
        self.ranks = [
            Rank(self.dataset, self.workers, rank=rank, world_size=world_size, **self.order)
            for rank in range(world_size)
        ]
        for rank in self.ranks:
            rank.source.set_epoch(self.epoch)
            if state:
                rank.source.load_state_dict(state)

    def save(self):
        states = [rank.source.state_dict() for rank in self.ranks]
        assert states == states[:1] * len(states)
        self.saved = states[0], len(self.handed_out)

    def crash(self):
        state, count = self.saved
        del self.handed_out[count:]
        self.start(state)

    def close(self):
        for rank in self.ranks:
            rank.close()
        first = self.ranks[0]
        if first.is_loader and first.steps and self.is_in_mid_epoch():
            with pytest.raises(seams.CancelledError):
                next(first.items)
        self.save()
        self.crash()

    def distract(self):
        """One rank makes another pass or calls set_epoch, and the state must not notice."""
        rank = self.chance.choice(self.ranks)
        # A pass that has had one batch cannot be told from a peek whose iterator was kept.
        if rank.steps < 2 or not self.is_in_mid_epoch():
            return
        before = rank.source.state_dict()
        kind = next(self.distractions)
        self.met.add(kind)
        if kind == "set_epoch":
            rank.source.set_epoch(self.chance.randrange(4))
            rank.look(self.chance.choice([0, 1, 3]))
            rank.source.set_epoch(self.epoch)
        else:
            rank.look({"look": 3, "whole pass": None}.get(kind, 1), keep=kind == "kept peek")
        assert rank.source.state_dict() == before, kind

    def is_in_mid_epoch(self):
        return len(self.handed_out) < COUNT

    def trouble(self):
        kind = self.random.choices(["none", "outage", "interrupt"], [5, 1, 4])[0]
        if kind == "interrupt":
            return interrupt_at(int(self.random.expovariate(1 / 40)))
        return self.outage() if kind == "outage" else contextlib.nullcontext()

    def step(self):
        """False at the epoch's end."""
        for number, rank in enumerate(self.ranks):
            trouble = self.trouble()
            while True:
                try:
                    with trouble:
                        samples = rank.take()
                    break
                except (pyshard.ShardError, KeyboardInterrupt) as error:
                    self.met.add(type(error))
                    may_repeat = self.outage.may_repeat and self.random.random() < 0.5
                    trouble = self.trouble() if may_repeat else contextlib.nullcontext()
                if number == 0 and not rank.samples and self.random.random() < 0.3:
                    self.save()
                    if self.random.random() < 0.5:
                        self.crash()
                        return True
            self.handed_out += samples or []
        return samples is not None

    def run(self):
        while self.step():
            if self.chance.random() < (0.1 if self.workers else 0.6):
                self.distract()
            events = [lambda: None, self.save, self.crash, self.close]
            (event,) = self.random.choices(events, [12, 4, 1, 1])
            event()
        return self.handed_out


@pytest.fixture(params=["disk", "server"])
def troubled(request, data, monkeypatch):
    """A dataset, and a context in which its shards cannot be read."""
    if request.param == "server":
        server = request.getfixturevalue("server")
        seams.tolerate_slow_replies(monkeypatch)
        dataset = opened(f"{server.url}/index/pyshard-index.json", timeout_seconds=0.4)

        @contextlib.contextmanager
        def outage():
            server.always = 503
            try:
                yield
            finally:
                server.always = None

    else:
        dataset = opened(data)
        times = {path: path.stat().st_mtime_ns for path in data.glob("*.tar")}

        @contextlib.contextmanager
        def outage():
            try:
                for path in times:
                    os.utime(path, (1, 1))
                yield
            finally:
                for path, time in times.items():
                    os.utime(path, ns=(time, time))

    outage.may_repeat = request.param == "server"  # A changed shard is only tried twice.
    fields = {"label": "cls", "data": pyshard.Bytes("bin"), "valid": pyshard.Valid()}
    return dataset.with_fields(fields), outage


@pytest.mark.parametrize("workers", [0, 2, None], ids=["threads", "workers", "iterable"])
def test_the_epoch_arrives_exactly_once(troubled, workers):
    met = set()
    for seed in range(int(os.environ.get("PYSHARD_TEST_SEEDS", 1 if workers else 3))):
        job = Job(*troubled, workers, seed)
        assert sorted(job.run()) == list(range(COUNT)), seed
        met |= job.met
    assert KeyboardInterrupt in met
    assert workers or met > {*DISTRACTIONS, KeyboardInterrupt}


@pytest.mark.parametrize("workers", [0, None], ids=["threads", "iterable"])
def test_an_interrupt_at_every_place_of_a_step(data, workers):
    dataset = opened(data).subset(range(12))
    dataset = dataset.with_fields({"label": "cls", "data": "bin", "valid": pyshard.Valid()})
    for count in itertools.count():
        rank, numbers, interrupted = Rank(dataset, workers), [], False
        for _ in range(4):
            try:
                with interrupt_at(count):
                    numbers += rank.take()
            except KeyboardInterrupt:
                interrupted = True
                assert rank.source.state_dict()["position"] == len(numbers) + len(rank.samples)
                numbers += rank.take()
        assert (numbers, rank.take()) == (list(range(12)), None), count
        if not interrupted:
            break
    assert count > 50
