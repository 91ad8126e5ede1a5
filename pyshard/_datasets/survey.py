"""What the index alone says about the members: gaps, odd names, and what can't be decoded."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pyshard._base.errors import ShardError
from pyshard._base.member_names import IMAGE_EXTENSIONS, first_dot_rule, to_bytes
from pyshard._base.types import Ints
from pyshard._fields.shorthand import typed_field
from pyshard._index.shard_index import ShardIndex


class Gap(NamedTuple):
    field: str  # As a dataset would name it, with its alternatives.
    shards: ShardIndex
    samples: Ints


class Survey:
    def __init__(self, indexes: list[ShardIndex]) -> None:
        self._indexes, self._size = indexes, sum(index.size for index in indexes)
        self._counts = sum((Counter(i.native.field_counts()) for i in indexes), Counter[str]())

    def gaps(self) -> Iterator[Gap]:
        """The samples that lack what half or more have. Image formats stand for one another."""
        groups = defaultdict(list)
        for field in sorted(self._counts):
            stem, _, extension = field.removesuffix(".gz").rpartition(".")
            groups[stem, extension in IMAGE_EXTENSIONS or extension].append(field)
        for fields in groups.values():
            is_one = sum(map(self._counts.__getitem__, fields)) <= self._size
            for names in [fields] if is_one else [[field] for field in fields]:
                if self._size / 2 <= sum(map(self._counts.__getitem__, names)) < self._size:
                    for index in self._indexes:
                        lacking = index.native.samples_lacking([list(map(to_bytes, names))])
                        yield Gap(";".join(names), index, lacking)

    def unjudged(self) -> dict[str, int]:
        """The fields that are only read, with their numbers of members."""
        return {name: n for name, n in sorted(self._counts.items()) if typed_field(name) is None}

    def doubts(self) -> Iterator[ShardError]:
        """A field such as "left.jpg" is meant. One with digits, or that few have, may not be."""
        for field, count in sorted(self._counts.items()):
            stem = field.removesuffix(".gz").rpartition(".")[0]
            if stem and (re.search(r"\d", stem) or count < self._size / 2):
                yield ShardError(first_dot_rule(field))
                return
