"""The samples that lack a member, and what to tell the user about them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyshard._base.errors import ShardError, warn
from pyshard._base.member_names import first_dot_rule, to_bytes
from pyshard._base.types import Ints
from pyshard._fields.bytes import Bytes
from pyshard._fields.field import ABSENT, MemberField
from pyshard._fields.shorthand import typed_field
from pyshard._table.binding import Binding

REMEDY = 'pass on_missing="drop" to ShardDataset() itself, or give the field a default='


class MissingMembers:
    def __init__(self, binding: Binding) -> None:
        self._index, self._schema = binding.index, binding.schema
        self._counts = binding.index.native.field_counts()

    def samples(self) -> Ints:
        """The samples that lack a field which has no default."""
        required = self._schema.required()
        for name, field in required.items():
            if self._index.size and not any(source in self._counts for source in field._sources):
                raise self.error(0, name)
        for name, other in self._schema.own_members().items():
            if other._default is ABSENT or name in required:
                continue
            if self._index.size and not any(s in self._counts for s in other._sources):
                warn(
                    f"no sample has a member for field {name!r}, {other!r}, so all "
                    f"{self._index.size:,} get its default. The fields found are "
                    f"{sorted(self._counts)[:20]}"
                )
            elif (alike := self._alike(other)) is not None:
                warn(f"{alike[0]} samples get the default of field {name!r}, {other!r}; {alike[1]}")
        return self._lacking([field._sources for field in required.values()])

    def error(self, sample: int, name: Any = None) -> ShardError:
        required = self._schema.required()
        remedy = "name one of those"
        if name is None:
            name = next(
                n for n, field in required.items() if sample in self._lacking([field._sources])
            )
            remedy = REMEDY
            if (other := self._alike(required[name], np.array([sample]))) is not None:
                remedy = other[1]
        endings = tuple(f".{source}" for source in required[name]._named)
        if dotted := next((f for f in sorted(self._counts) if f.endswith(endings)), None):
            remedy += f". Note that {first_dot_rule(dotted)}"
        elif set(self._counts) == {"tar"}:
            remedy = "this tar holds other tars, so extract those, and name them"
        counts = sorted(self._counts.items(), key=lambda item: -item[1])
        found = ", ".join(f"{member!r} ({count})" for member, count in counts[:20])
        return self._index.error(
            sample,
            f"it has no member for field {name!r}, {required[name]!r}. The fields found in the "
            f"{self._index.size} samples are {found}; {remedy}",
        )

    def check_dropped(self, samples: Ints) -> None:
        """Raise if samples would be dropped only because their member has another extension."""
        for name, field in self._schema.required().items():
            if (other := self._alike(field, samples)) is None:
                continue
            count, advice = other
            cause = f"because they have no member for field {name!r}, {field!r}; {advice}"
            if isinstance(field, Bytes):  # The format matters to whoever reads raw bytes.
                warn(f"{count:,} samples are left out, {cause}")
            else:
                raise ShardError(
                    f"{count:,} samples would be left out, {cause}. To leave them out, open the "
                    f"shards with the field pyshard.Bytes({';'.join(field._named)!r}), and then "
                    "call with_fields()"
                )

    def _alike(self, field: MemberField, among: Ints | None = None) -> tuple[int, str] | None:
        """How many have another extension of the field's type in its place, and the remedy."""
        used = {source for each in self._schema.own_members().values() for source in each._sources}
        stems = {_stem(source) for source in field._named}
        kinds = {typed_field(source) for source in field._named} - {None}
        others = [
            member
            for member in self._counts
            if member not in used and _stem(member) in stems and typed_field(member) in kinds
        ]
        if not others:
            return None
        sources = ";".join([*field._named, *others])
        lacking, without_others = self._lacking([field._sources]), self._lacking([others])
        if len(np.union1d(lacking, without_others)) < self._index.size:
            return None  # A sample has both, so they are different things, as a photo and its mask.
        helped = np.setdiff1d(lacking, without_others, assume_unique=True)
        if not (count := len(helped) if among is None else int(np.isin(among, helped).sum())):
            return None
        remedy = f"to take {', '.join(map(repr, others))} too, write {sources!r}"
        if field._takes_any and stems == {""}:
            remedy += f", or pyshard.{type(field).__name__}(), which takes any {field._takes_any}"
        return count, remedy

    def _lacking(self, fields: list[Sequence[str]]) -> Ints:
        if not fields:
            return np.empty(0, np.int64)
        sources = [list(map(to_bytes, names)) for names in fields]
        return self._index.native.samples_lacking(sources)


def _stem(member: str) -> str:
    """Of "left.jpg" it is "left": "right.png" would be no stand-in."""
    return member.removesuffix(".gz").rpartition(".")[0]
