"""One index with the fields that are read from it. A sum of datasets has several."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pyshard import _core
from pyshard._base.member_names import to_bytes
from pyshard._base.types import Ints
from pyshard._fields.field import NativeWork
from pyshard._fields.schema import Schema
from pyshard._index.shard_index import ShardIndex
from pyshard._order.plans import BatchShape
from pyshard._storage.names import resolve
from pyshard._storage.patterns import Shards
from pyshard._storage.remote.storage import Storage
from pyshard._table.match import Match


@dataclass
class Reading:
    """What one native job reads: the binding's own shards, or some that are joined to them."""

    index: ShardIndex
    spec: _core.ReadSpec  # It has all fields, and no members for those of other readings.
    names: list[Any]
    match: Match | None

    def samples_for(self, own: Ints) -> Ints:
        """In `index`, or -1."""
        return own if self.match is None else self.match.rows[own]


@dataclass
class Binding:
    index: ShardIndex
    schema: Schema
    transform: Callable[[Any], Any] | None
    drops_missing: bool
    replaces_bad: bool
    salvages: bool = False  # These two are for shards that fields name.
    seeks: bool = False
    matches: dict[Any, Match] = field(default_factory=dict)  # Of the schema's keyed fields.
    shape: BatchShape | None = None  # If it is for the batches of one bucket.

    def __getstate__(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self.__dataclass_fields__}

    def refresh(self) -> None:
        """Forget the native work if a field has changed since."""
        versions = [each._version() for each in self.schema.fields.values()]
        if versions != vars(self).get("_versions"):
            vars(self).pop("native", None)
            vars(self).pop("readings", None)
            self._versions = versions

    @cached_property
    def native(self) -> dict[Any, NativeWork]:
        return self.schema.native_work(self.shape)

    @cached_property
    def readings(self) -> list[Reading]:
        """The first is of its own shards. Fields that are joined alike share one."""
        groups: dict[object, list[Any]] = {None: []}
        for name in self.schema.fields:
            match = self.matches.get(name)
            is_joined = match is not None and match.side.shards is not None
            group = (id(match.side.shards), match.identity) if match and is_joined else None
            groups.setdefault(group, []).append(name)
        return [
            self._reading(names, None if group is None else self.matches[names[0]])
            for group, names in groups.items()
        ]

    def indexes(self) -> list[ShardIndex]:
        """Its own, and each that is joined to it."""
        joined = (match.side.shards for match in self.matches.values())
        return list(dict.fromkeys([self.index, *filter(None, joined)]))

    def _reading(self, names: list[Any], match: Match | None) -> Reading:
        index = (match and match.side.shards) or self.index
        fields, order = [], list(self.schema.fields)
        for name, each in self.schema.fields.items():
            work = self.native[name]
            sources = list(map(to_bytes, each._sources)) if name in names else []
            leader = None if work.leader is None else order.index(work.leader)
            fields.append(
                _core.FieldSpec(
                    sources, work.pipeline, work.probe, work.mask, leader, work.takes_all
                )
            )
        return Reading(index, _core.ReadSpec(index.native, fields), names, match)


def open_shards(
    shards: Shards, storage: Storage, threads: int | None, salvages: bool, seeks: bool
) -> ShardIndex:
    index = ShardIndex(resolve(shards, storage), storage, threads)
    index.report(salvage=salvages, remedy='on_bad_shard="salvage"')
    if seeks:
        index.get_seek_tables()
    return index
