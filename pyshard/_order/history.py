"""A rank's recent passes, and the rules for when two ranks' passes disagree.

A rank that is merely behind is never a mismatch. There are two kinds of evidence:

- The same loader is in different passes on two ranks. Either neither rank has made the other's
  pass, or they are making both at the same point in the program.
- One rank has finished a pass and moved on. The other has reached that later point without it.

A point in the program is a batch of a pass, or a count of the group's collective operations, which
all ranks issue in the same order.
"""

import dataclasses
import itertools
import json
from typing import Any, NamedTuple

# A pass of up to this many batches may be a look at the data. It is also how far apart two ranks
# may seem to be at the same step, because of threads that prefetch.
LOOK_BATCHES = 8
FIRST_REPORT = LOOK_BATCHES // 2 + 1
_MAX_ENTRIES = 32
# A GPU rank can queue some collective operations before the other ranks have come to the first.
_MAX_QUEUED_COLLECTIVES = 32

_FIXES = {
    "dataset": "Give every rank the same shards in the same order, with the same filters and "
    "weights; pyshard splits them over the ranks itself",
    "seed": "Use the same seed on every rank; each sample still gets its own augmentation",
    "epoch": "Call set_epoch() with the same epoch before each pass, and load_state_dict() on "
    "every rank. Without set_epoch(), a pass or several looks on one rank move that rank ahead",
    "position": "Call load_state_dict() with the same state on every rank",
}


_Runs = tuple[list[str], list[str]]


class Sequel(NamedTuple):
    """A point in a later pass, which a rank reached after it had finished an earlier pass."""

    finished: int  # How often the rank had finished the earlier pass.
    key: str  # Of the later pass.
    passes: int  # How many passes with that key came before it.
    batches: int


@dataclasses.dataclass
class Entry:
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
    followed_by: list[Sequel] = dataclasses.field(default_factory=list)
    # Counts of collective operations, or 0 if they are unknown.
    started_at: int = 0  # When the latest pass began.
    lasted_until: int = 0  # At its latest report, or when the loader began its next pass.
    first_finished_at: int = 0


@dataclasses.dataclass
class History:
    rank: int
    entries: dict[str, Entry]  # The most recently updated entry is the last.
    alone: str = ""
    has_exited: bool = False

    @classmethod
    def parse(cls, rank: int, text: str | None) -> "History":
        entries, *rest = json.loads(text) if text else [{}]
        return cls(rank, {key: Entry(*values) for key, values in entries.items()}, *rest)

    def dump(self) -> str:
        newest = list(self.entries.items())[-_MAX_ENTRIES:]
        entries = {key: list(vars(entry).values()) for key, entry in newest}
        return json.dumps([entries, self.alone, self.has_exited], separators=(",", ":"))

    @property
    def is_full(self) -> bool:
        return len(self.entries) >= _MAX_ENTRIES

    def has_run(self, key: str) -> bool:
        return key in self.entries and self.entries[key].longest >= FIRST_REPORT

    def runs(self, site: str) -> list[str]:
        """The keys of one loader's passes, apart from short looks and nested passes."""
        keys = (key for key, e in self.entries.items() if e.site == site and not e.is_nested)
        return list(filter(self.has_run, keys))


def conflict(mine: History, theirs: History, site: str) -> str | None:
    """The error, if the loader from `site` is in different passes on the two ranks."""
    first, second = sorted((mine, theirs), key=lambda history: history.rank)
    runs = first.runs(site), second.runs(site)
    if not (pair := _simultaneous(first, second, runs) or _exclusive(first, second, runs)):
        return None
    one, other = pair
    names = _differing(one, other)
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


def _simultaneous(first: History, second: History, runs: _Runs) -> tuple[Entry, Entry] | None:
    """Two different passes that began together, and during which the ranks communicated."""
    for keys in itertools.product(runs[0][-2:], runs[1][-2:]):
        one, other = pair = first.entries[keys[0]], second.entries[keys[1]]
        is_together = 0 < one.started_at == other.started_at < min(e.lasted_until for e in pair)
        if keys[0] != keys[1] and is_together and not any(e.is_interleaved for e in pair):
            return pair
    return None


def _exclusive(first: History, second: History, runs: _Runs) -> tuple[Entry, Entry] | None:
    """The two ranks' latest passes, if neither rank has made the other's."""
    if not all(runs) or second.has_run(runs[0][-1]) or first.has_run(runs[1][-1]):
        return None
    if (first.is_full or second.is_full) and set(runs[0]).isdisjoint(runs[1]):
        return None  # One rank may be so far ahead that it has forgotten the other's pass.
    pair = first.entries[runs[0][-1]], second.entries[runs[1][-1]]
    is_short = min(entry.longest for entry in pair) <= LOOK_BATCHES
    # One rank may only be looking at another epoch.
    return None if is_short and {"epoch", "position"} >= set(_differing(*pair)) else pair


def _differing(one: Entry, other: Entry) -> list[str]:
    return [name for name, value in one.description.items() if other.description[name] != value]


def skipped_pass(ahead: History, behind: History) -> str | None:
    """The error, if `ahead` has finished a pass that `behind` has left out."""
    for key, entry in _unmatched(ahead, behind).items():
        done = behind.entries[key].nearly_finished if key in behind.entries else 0
        has_passed = any(
            sequel.finished > done and _has_reached(behind, sequel, key in behind.entries)
            for sequel in map(Sequel._make, entry.followed_by)
        )
        has_exited = behind.has_exited and not (behind.has_run(key) or behind.is_full)
        is_mutual = not (ahead.is_full or behind.is_full) and _unmatched(behind, ahead)
        if has_passed or has_exited or is_mutual or _has_never_come(key, ahead, behind):
            epoch = entry.description["epoch"]
            return (
                f"rank {ahead.rank} has finished a pass over {entry.description['dataset']}"
                f"{'' if epoch is None else f' in epoch {epoch}'} that rank {behind.rank} has "
                f"skipped, so it has seen only its own share of the samples. To load all samples "
                f"on one rank, as for validation, pass {ahead.alone}. Otherwise make the same "
                "passes in the same order on every rank"
            )
    return None


def _has_never_come(key: str, ahead: History, behind: History) -> bool:
    """True if `behind` has taken part in many collective operations since, without the pass."""
    *_, latest = ahead.entries.values()
    since = ahead.entries[key].first_finished_at
    is_late = latest.batches == 0 and 0 < since < latest.lasted_until - _MAX_QUEUED_COLLECTIVES
    return is_late and key not in behind.entries and not behind.is_full


def _unmatched(ahead: History, behind: History) -> dict[str, Entry]:
    """The recent passes that `ahead` has finished more often than `behind` has."""
    everything = [*ahead.entries.values(), *behind.entries.values()]
    interleaved = {entry.site for entry in everything if entry.is_interleaved}
    absent = Entry({})
    return {
        key: entry
        for key, entry in list(ahead.entries.items())[-_MAX_ENTRIES // 4 :]
        if entry.finished > (other := behind.entries.get(key, absent)).nearly_finished
        and not (other.may_have_been_dropped or {entry.site, other.site} & interleaved)
    }


def _has_reached(history: History, sequel: Sequel, is_known: bool) -> bool:
    """`is_known` says whether the history has an entry for the earlier pass."""
    keys, (_, key, passes, batches) = list(history.entries), sequel
    if (entry := history.entries.get(key)) is None:
        return False
    is_long_ago = key in keys[: _MAX_ENTRIES // 2] or entry.finished > passes + 1
    if history.is_full and is_long_ago and not is_known:
        return False  # The history may have dropped the pass that seems to be missing.
    is_in_pass = key == keys[-1] and entry.finished == passes
    return entry.finished > passes or (is_in_pass and entry.batches > batches + LOOK_BATCHES)
