"""The field that is read from other shards."""

import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from pyshard._base.errors import ShardError, warn
from pyshard._base.member_names import to_bytes
from pyshard._base.released import public
from pyshard._base.types import Ints
from pyshard._fields.field import NO_DEFAULT, Field, MemberField, Rows
from pyshard._fields.key import Key
from pyshard._fields.shorthand import field_of
from pyshard._fields.side import KeyedField, KeyLot, Opening, Side
from pyshard._index.keys import keys_of
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.patterns import Shards, listed, shown


@public
class Joined(KeyedField):
    """`field`, read from the sample of other `shards` whose key equals this sample's `on`.

    It is read ahead and decoded as any other field is. Where there is no such sample, it is
    missing, and the `default` of `field` applies. The other shards are opened with the dataset's
    options, and may hold their samples in any order, but no key twice. If two of the dataset's own
    samples share a key, that is an error too, unless `allow_shared_keys` is true.

    Example:
        fields = {"caption": "txt", "latent": pyshard.Joined("demo/latents", pyshard.Array())}
        assert pyshard.ShardDataset("demo/shards", fields)[0]["latent"].shape == (4, 8, 8)
    """

    def __init__(
        self,
        shards: Shards,
        field: Field | str,
        *,
        on: Field | str = Key(),  # noqa: B008
        allow_shared_keys: bool = False,
    ) -> None:
        super().__init__(on, allow_shared_keys)
        self._shards = listed("shards", shards)
        if not isinstance(inner := field_of("field", field), MemberField):
            raise TypeError(
                f"Joined takes a field that reads a member, as pyshard.Array() does, not {inner!r}"
            )
        if inner._takes_patterns:
            raise TypeError(f"Joined cannot take {inner!r}; join each member as a field of its own")
        self._field = inner

    def __repr__(self) -> str:
        arguments = repr(shown(self._shards[0])), repr(self._field), *self._shown_on()
        return f"Joined({', '.join(arguments)})"

    def _reader(self) -> Field:
        return self._field

    def _python_step(self) -> object:
        return self._field._python_step()

    def _or_none(self) -> Field:
        return self._with_reader(self._field._or_none())

    def _origin(self) -> object:
        return self._shards

    def _reserved_members(self) -> Collection[str]:
        return self._field._reserved_members()

    def _avoiding(self, reserved: Collection[str]) -> Field:
        other = copy.copy(self)
        other._field = self._field._avoiding(reserved)  # type: ignore[assignment]
        return other

    def _sizes(self) -> Field | None:
        sizes = self._field._sizes()
        return sizes and self._with_reader(sizes)

    def _with_reader(self, field: Field) -> "Joined":
        """The same join, for another field of the other shards."""
        assert isinstance(field, MemberField)
        other = copy.copy(self)
        other._field = field
        return other

    def _open(self, opening: Opening) -> Side:
        if (name := (ShardIndex, self._shards)) not in opening.opened:
            opening.opened[name] = opening.open_shards(self._shards)
        return _OtherShards(opening.opened[name], self._field)

    def _finish(self, rows: Rows, name: Any) -> NoReturn:
        raise AssertionError("a schema holds the inner field in its place")


class _OtherShards(Side):
    row_noun = "sample"
    shards: ShardIndex

    def __init__(self, shards: ShardIndex, field: MemberField) -> None:
        self.shards, self._sources = shards, field._sources
        self.files = names = shards.names
        self.name = names[0] + (f" and {len(names) - 1:,} more" if names[1:] else "")
        self.size, self.keys_identity = shards.size, shards.fingerprint
        members = shards.native.field_counts()
        if shards.size and not any(source in members for source in field._sources):
            cause = (
                f"no sample has a member for {field!r}. The fields found are {list(members)[:20]}"
            )
            if field._default is NO_DEFAULT:
                raise ShardError(f"{cause}; name one of those", self.name)
            warn(f"{self.name}: {cause}, so all get the default")

    def key_lots(self) -> Iterator[KeyLot]:
        starts = self.shards.starts
        for name, first, stop in zip(self.files, starts, starts[1:], strict=False):
            yield KeyLot(name, keys_of(self.shards.native, np.arange(first, stop)), "text")

    def lacks(self) -> Callable[[Ints], NDArray[np.bool_]] | None:
        lacking = self.shards.native.samples_lacking([list(map(to_bytes, self._sources))])
        if len(lacking) == 0:
            return None
        mask = np.zeros(self.shards.size, np.bool_)
        mask[lacking] = True
        return mask.take
