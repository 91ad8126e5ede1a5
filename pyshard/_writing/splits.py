"""Recognises the folders of a dataset's splits by their names."""

import re
from collections import defaultdict
from collections.abc import Iterable

_SPLIT = re.compile(
    r"(.*[ ._-]|)(train(?:ing)?|val(?:id|idation)?|test(?:ing)?|dev|eval)"
    r"((?:set)?(?:[\d ._-].*)?|(?-i:(?<=[a-z])[A-Z]))",  # The capital is for trainA and testA.
    re.IGNORECASE,
)


def split_groups(names: Iterable[str]) -> list[list[str]]:
    """Groups of names that differ only in their split, such as train2017 and val2017.

    The classes train_station and test_tube differ in more than that, so they form no group.
    """
    groups = defaultdict(list)
    for name in sorted(names):
        if found := _SPLIT.fullmatch(name):
            groups[found[1].lower(), found[3].lower()].append(name)
    return [group for group in groups.values() if len(group) > 1]


def is_training_split(name: str) -> bool:
    found = _SPLIT.fullmatch(name)
    return found is not None and found[2].lower().startswith("train")
