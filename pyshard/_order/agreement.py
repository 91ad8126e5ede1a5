"""Checks that the ranks make the same passes, since each computes its share of an epoch alone.

Each rank keeps a short history of its passes in the job's store. A few times in a pass, it updates
that history and compares it with those of its two neighbours. So the work of a rank does not grow
with the world size, and the later of two ranks sees what the earlier one wrote.

A rank that is merely behind is never a mismatch. There are two kinds of evidence:

- The same loader is in a pass on each of two ranks, and neither rank has made the other's pass.
- One rank has finished a pass and moved on. The other has reached that later point without it.
"""

import atexit
import dataclasses
import functools
import json
import sys
from typing import Any, NamedTuple

from pyshard._base.errors import logger
from pyshard._order.job_store import JobStore, joined_store
from pyshard._order.order import Order
from pyshard._order.plans import Place
from pyshard._storage.cache import digest

# A pass of up to this many batches may be a look at the data. It is also how far apart two ranks
# may seem to be at the same step, because of threads that prefetch.
LOOK_BATCHES = 8
_FIRST_REPORT = LOOK_BATCHES // 2 + 1
_MAX_BATCHES_BETWEEN_REPORTS = 256
_MAX_ENTRIES = 32

_FIXES = {
    "dataset": "Give every rank the same shards in the same order, with the same filters and "
    "weights; pyshard splits them over the ranks itself",
    "seed": "Use the same seed on every rank; each sample still gets its own augmentation",
    "epoch": "Call load_state_dict() on every rank, and set_epoch() with the same epoch before "
    "each pass",
    "position": "Call load_state_dict() with the same state on every rank",
}


class _Sequel(NamedTuple):
    """A point in a later pass, which a rank reached after it had finished an earlier pass."""

    finished: int  # How often the rank had finished the earlier pass.
    key: str  # Of the later pass.
    passes: int  # How many passes with that key came before it.
    batches: int


@dataclasses.dataclass
class _Entry:
    """All of a rank's passes with one description."""

    description: dict[str, Any]
    may_have_been_dropped: bool = False  # If so, the counts may lack earlier passes.
    site: str = ""
    batches: int = 0  # Of the latest pass, or 0 if that has finished.
    longest: int = 0  # The most batches of any of them. A finished pass is longer than a look.
    is_nested: bool = True  # All of them began inside another pass of the same loader.
    is_interleaved: bool = False  # Ranks may then advance this loader at their own pace.
    nearly_finished: int = 0
    finished: int = 0
    followed_by: list[_Sequel] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _History:
    rank: int
    entries: dict[str, _Entry]  # The most recently updated entry is the last.
    alone: str = ""
    has_exited: bool = False

    @classmethod
    def parse(cls, rank: int, text: str | None) -> "_History":
        entries, *rest = json.loads(text) if text else [{}]
        return cls(rank, {key: _Entry(*values) for key, values in entries.items()}, *rest)

    def dump(self) -> str:
        newest = list(self.entries.items())[-_MAX_ENTRIES:]
        entries = {key: list(vars(entry).values()) for key, entry in newest}
        return json.dumps([entries, self.alone, self.has_exited], separators=(",", ":"))

    @property
    def is_full(self) -> bool:
        return len(self.entries) >= _MAX_ENTRIES

    def has_run(self, key: str) -> bool:
        return key in self.entries and self.entries[key].longest >= _FIRST_REPORT


class PassCheck:
    """Reports one pass, and raises ValueError if a neighbouring rank disagrees.

    Args:
        site: Identifies the loader on all ranks.
        batches: The batch that the consumer is at when the last one is asked for.
        batches_ahead: How many batches a DataLoader prefetches.
        is_in_background: True if another thread drives the pass, and may be far ahead of its use.
        alone: The arguments that make one rank load everything, for error messages.
    """

    _most_recent: object = None  # Identifies the pass that had the latest batch in this process.

    def __init__(
        self,
        store: JobStore,
        order: Order,
        start: Place,
        *,
        site: object,
        batches: int,
        batches_ahead: int,
        is_nested: bool,
        is_in_worker: bool,
        is_in_background: bool,
        alone: str,
    ) -> None:
        self._store, self._order, self._start = store, order, start
        self._site, self._is_nested, self._alone = digest([site])[:12], is_nested, alone
        self._is_in_worker = is_in_worker
        # Ranks may draw from several shuffled loaders at random, which a worker cannot see.
        self._may_drift = is_in_background or (is_in_worker and bool(order.shuffle))
        self._look_may_finish = batches_ahead > 0 and batches <= LOOK_BATCHES
        self._nearly_finished_at = max(batches - batches_ahead - LOOK_BATCHES, 1)
        self._next_report = min(_FIRST_REPORT, self._nearly_finished_at)
        self._token = object()
        self._batches = 0
        self._has_reported = self._is_nearly_finished = self._was_interrupted = False

    def advance(self, batches: int) -> None:
        if PassCheck._most_recent is not self._token:
            self._was_interrupted |= self._batches > 0
            PassCheck._most_recent = self._token
        self._batches = batches
        if batches >= self._next_report:
            doubled = max(2 ** (batches - 1).bit_length() + 1, _FIRST_REPORT)  # 5, 9, 17 and so on.
            self._next_report = min(doubled, batches + _MAX_BATCHES_BETWEEN_REPORTS)
            if batches < self._nearly_finished_at:
                self._next_report = min(self._next_report, self._nearly_finished_at)
            self._report(is_at_end=False)

    def finish(self) -> None:
        self._report(is_at_end=True)

    @functools.cached_property
    def _description(self) -> dict[str, Any]:
        order = self._order
        varies = not order.is_same_in_every_epoch
        is_cut_by_batch = order.drop_last or order.is_gathered or order.yields_batches
        return {
            "dataset": f"{len(order.dataset):,} samples ({order.population.fingerprint()[:16]})",
            "seed": order.seed if varies else None,
            "shuffle": repr(order.blocks or order.shuffle),
            "batch_size": order.batch_size if varies or is_cut_by_batch else None,
            "drop_last": order.drop_last,
            "samples_per_epoch": order.samples_per_epoch,
            "repeats": order.repeats,
            "epoch": self._start.epoch if varies and not order.repeats_first_epoch else None,
            "position": self._start.position,
        }

    def _report(self, is_at_end: bool) -> None:
        store, key = self._store, digest([self._description])[:12]
        is_near_end = is_at_end or self._batches >= self._nearly_finished_at
        mine = _History(store.rank, {})

        def change(text: str | None) -> str:
            nonlocal mine
            mine = _History.parse(store.rank, text)
            self._record(mine, key, is_near_end, is_at_end)
            return mine.dump()

        store.update(change)
        self._has_reported, self._is_nearly_finished = True, is_near_end
        for theirs in _neighbours(store):
            pair = mine, theirs
            if error := _conflict(*pair, self._site) or _skip(*pair) or _skip(*pair[::-1]):
                raise ValueError(error)

    def _record(self, history: _History, key: str, is_near_end: bool, is_at_end: bool) -> None:
        is_finished = is_at_end and not self._look_may_finish
        new = _Entry(self._description, may_have_been_dropped=history.is_full)
        entry = history.entries.pop(key, new)
        # Earlier passes finished before this one began, unless one of them interrupted it.
        is_later = not (self._has_reported or self._was_interrupted or self._is_in_worker)
        batches = max(entry.batches, 0 if is_later else self._batches)
        passes = entry.nearly_finished - self._is_nearly_finished
        for other in history.entries.values():
            if other.finished > (other.followed_by[-1][0] if other.followed_by else 0):
                other.followed_by = [
                    *other.followed_by[-1:],
                    _Sequel(other.finished, key, passes, batches),
                ]
        entry.site = self._site
        entry.batches = 0 if is_finished else self._batches
        entry.longest = max(
            entry.longest,
            self._batches,
            is_at_end * _FIRST_REPORT,
            is_finished * (LOOK_BATCHES + 1),
        )
        entry.is_nested &= self._is_nested
        entry.is_interleaved |= self._was_interrupted or self._may_drift
        entry.nearly_finished += is_near_end and not self._is_nearly_finished
        entry.finished += is_finished
        history.entries[key], history.alone = entry, self._alone


def _neighbours(store: JobStore) -> list[_History]:
    ranks = {(store.rank + step) % store.world_size for step in (-1, 1)}
    return [_History.parse(rank, store.read(rank)) for rank in sorted(ranks)]


def _conflict(mine: _History, theirs: _History, site: str) -> str | None:
    """The error, if the loader from `site` is in different passes on the two ranks."""
    first, second = sorted((mine, theirs), key=lambda history: history.rank)
    runs = [
        [k for k, e in each.entries.items() if e.site == site and not e.is_nested]
        for each in (first, second)
    ]
    runs = [
        list(filter(each.has_run, keys)) for each, keys in zip((first, second), runs, strict=True)
    ]
    if not all(runs) or second.has_run(runs[0][-1]) or first.has_run(runs[1][-1]):
        return None
    if (first.is_full or second.is_full) and set(runs[0]).isdisjoint(runs[1]):
        return None  # One rank may be so far ahead that it has forgotten the other's pass.
    one, other = first.entries[runs[0][-1]], second.entries[runs[1][-1]]
    names = [name for name, value in one.description.items() if other.description[name] != value]
    if {"epoch", "position"} >= set(names) and min(one.longest, other.longest) <= LOOK_BATCHES:
        return None  # One rank may be looking at another epoch.
    differences = "; ".join(
        f"the {name} is {one.description[name]} on rank {first.rank}, but "
        f"{other.description[name]} on rank {second.rank}"
        for name in names
    )
    fix = _FIXES.get(names[0], "Create the loader with the same options on every rank")
    return (
        f"the ranks disagree about a pass, so samples would be lost and repeated: {differences}. "
        f"{fix}. If each rank is meant to load data of its own, pass {mine.alone}"
    )


def _skip(ahead: _History, behind: _History) -> str | None:
    """The error, if `ahead` has finished a pass that `behind` has left out."""
    for key, entry in _unmatched(ahead, behind).items():
        done = behind.entries[key].nearly_finished if key in behind.entries else 0
        has_passed = any(
            sequel.finished > done and _has_reached(behind, sequel, key in behind.entries)
            for sequel in map(_Sequel._make, entry.followed_by)
        )
        has_exited = behind.has_exited and not (behind.has_run(key) or behind.is_full)
        is_mutual = not (ahead.is_full or behind.is_full) and _unmatched(behind, ahead)
        if has_passed or has_exited or is_mutual:
            epoch = entry.description["epoch"]
            return (
                f"rank {ahead.rank} has finished a pass over {entry.description['dataset']}"
                f"{'' if epoch is None else f' in epoch {epoch}'} that rank {behind.rank} has "
                f"skipped, so it has seen only its own share of the samples. To load all samples "
                f"on one rank, as for validation, pass {ahead.alone}. Otherwise make the same "
                "passes in the same order on every rank"
            )
    return None


def _unmatched(ahead: _History, behind: _History) -> dict[str, _Entry]:
    """The recent passes that `ahead` has finished more often than `behind` has."""
    everything = [*ahead.entries.values(), *behind.entries.values()]
    interleaved = {entry.site for entry in everything if entry.is_interleaved}
    absent = _Entry({})
    return {
        key: entry
        for key, entry in list(ahead.entries.items())[-_MAX_ENTRIES // 4 :]
        if entry.finished > (other := behind.entries.get(key, absent)).nearly_finished
        and not (other.may_have_been_dropped or {entry.site, other.site} & interleaved)
    }


def _has_reached(history: _History, sequel: _Sequel, is_known: bool) -> bool:
    """`is_known` says whether the history has an entry for the earlier pass."""
    keys, (_, key, passes, batches) = list(history.entries), sequel
    if (entry := history.entries.get(key)) is None:
        return False
    is_long_ago = key in keys[: _MAX_ENTRIES // 2] or entry.finished > passes + 1
    if history.is_full and is_long_ago and not is_known:
        return False  # The history may have dropped the pass that seems to be missing.
    is_in_pass = key == keys[-1] and entry.finished == passes
    return entry.finished > passes or (is_in_pass and entry.batches > batches + LOOK_BATCHES)


@atexit.register
def _check_at_exit() -> None:
    """A rank that exits will make no more passes, which is evidence too."""
    store = joined_store()
    has_crashed = hasattr(sys, "last_value")
    if store is None or not (store.is_own and store.outlives_ranks) or has_crashed:
        return
    mine = _History.parse(store.rank, store.read(store.rank))
    mine.has_exited = True
    store.update(lambda _: mine.dump())
    for theirs in _neighbours(store):
        # A failed exit would make torchrun kill ranks that may still be saving a checkpoint.
        if error := _skip(theirs, mine):
            logger.error("%s", error)
