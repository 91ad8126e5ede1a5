"""Pairs a set of indexed shards with the fields to read. ``a + b`` has a pair for each dataset."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pyshard import _core
from pyshard._base.checks import Ints
from pyshard._base.formats import to_bytes
from pyshard._fields.field import FieldReader
from pyshard._fields.schema import Schema
from pyshard._index.shard_index import ShardIndex
from pyshard._order.plans import BatchShape
from pyshard._storage.naming.patterns import Shards
from pyshard._storage.naming.resolver import resolve
from pyshard._storage.storage import Storage
from pyshard._table.match import Match


@dataclass
class Reading:
    """The fields that are read together from one set of shards, by one C++ job for each batch.

    The shards are the dataset's own, or the separate ones that a `pyshard.Joined` field names.
    """

    index: ShardIndex
    spec: _core.ReadSpec  # It lists all fields, but has sources only for those in `names`.
    names: list[Any]
    match: Match | None

    def samples_for(self, own: Ints) -> Ints:
        """Map sample numbers in the dataset's own shards to those in the shards being read.

        They differ only for a `pyshard.Joined` field. -1 means that no sample there has the key.
        """
        return own if self.match is None else self.match.rows[own]


@dataclass
class Binding:
    """A set of indexed shards, the fields to read from them, and the dataset's options for them."""

    index: ShardIndex
    schema: Schema
    transform: Callable[[Any], Any] | None
    drops_missing: bool
    replaces_bad: bool
    salvages: bool = False  # This and `seeks` are for opening joined shards.
    seeks: bool = False
    matches: dict[Any, Match] = field(default_factory=dict)  # One for each of the schema's joins.
    shape: BatchShape | None = None  # Set if the binding loads the batches of one bucket.
    converted_later: tuple[Any, ...] = ()  # The fields whose floats are made on the device.

    def __getstate__(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self.__dataclass_fields__}

    def refresh(self) -> None:
        """Discard the fields' cached decoders if the user has edited a transform."""
        readers = vars(self).get("readers", {}).values()
        if any(reader.watch is not None and reader.watch.sees_change() for reader in readers):
            vars(self).pop("readers", None)
            vars(self).pop("readings", None)

    @cached_property
    def readers(self) -> dict[Any, FieldReader]:
        return self.schema.bind(self.index, self.matches, self.shape, self.converted_later)

    @cached_property
    def readings(self) -> list[Reading]:
        """The fields, grouped by the shards that hold them. The dataset's own shards come first."""
        groups: dict[object, list[Any]] = {None: []}
        for name in self.schema.fields:
            match = self.matches.get(name)
            is_joined = match is not None and match.source.shards is not None
            group = (id(match.source.shards), match.identity) if match and is_joined else None
            groups.setdefault(group, []).append(name)
        return [
            self._reading(names, None if group is None else self.matches[names[0]])
            for group, names in groups.items()
        ]

    def indexes(self) -> list[ShardIndex]:
        """Return the index of the dataset's own shards, and of any that `Joined` fields read."""
        joined = (match.source.shards for match in self.matches.values())
        return list(dict.fromkeys([self.index, *filter(None, joined)]))

    def _reading(self, names: list[Any], match: Match | None) -> Reading:
        index = (match and match.source.shards) or self.index
        fields, order = [], list(self.schema.fields)
        for name in order:
            work = self.readers[name].work
            is_read = name in names and not work.is_streamed
            sources = list(map(to_bytes, work.sources)) if is_read else []
            leader = None if work.leader is None else order.index(work.leader)
            fields.append(_core.FieldSpec(sources, work.operation, leader, work.reads_all))
        return Reading(index, _core.ReadSpec(index.native, fields), names, match)


def open_shards(
    shards: Shards, storage: Storage, threads: int | None, salvages: bool, seeks: bool
) -> ShardIndex:
    index = ShardIndex(resolve(shards, storage), storage, threads)
    index.report(salvage=salvages, remedy='on_bad_shard="salvage"')
    if seeks:
        index.get_seek_tables()
    return index
