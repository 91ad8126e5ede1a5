"""Fields whose values are stored outside the dataset's shards, and are looked up by a key."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyshard._base import checks
from pyshard._base.checks import Ints
from pyshard._base.errors import ShardError, warn
from pyshard._base.formats import to_bytes
from pyshard._base.released import public
from pyshard._base.strings import Strings
from pyshard._fields.field import NO_DEFAULT, BindContext, Field, FieldReader, MemberField
from pyshard._fields.images import Images
from pyshard._fields.sample_info import Key, PositionField, is_plain_key
from pyshard._fields.value import field_of
from pyshard._index.keys import keys_of
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.naming.patterns import Shards, parse_patterns, without_secrets
from pyshard._storage.storage import Storage


class KeyChunk(NamedTuple):
    """The keys of some consecutive rows of a `JoinSource`."""

    file: str
    keys: Strings  # An empty string means that the row has no key.
    # "either" is text from a CSV file. It may have been integers, which lose their leading zeros.
    kind: Literal["text", "integers", "either"]


class JoinSource(ABC):
    """Numbered rows that each have a key: the rows of a table, or the samples of other shards."""

    name: str  # For messages.
    row_noun: str  # What messages call a row.
    size: int
    files: list[str]
    keys_identity: object  # Caches depend on this for the keys,
    values_identity: object = None  # and on this and on `shards` for the values.
    shards: ShardIndex | None = None  # Set if the native job reads the field from other shards.

    @abstractmethod
    def key_chunks(self) -> Iterator[KeyChunk]: ...

    @abstractmethod
    def null_test(self) -> Callable[[Ints], NDArray[np.bool_]] | None:
        """Return a function that is True for rows without a value, or None if all rows have one."""

    def numbers(self) -> NDArray[Any] | None:
        """Return the values of all rows, if they are numbers that need no decoding."""
        return None


class JoinContext(NamedTuple):
    """What a dataset provides for opening the tables and shards that its fields name."""

    storage: Storage
    open_shards: Callable[[Shards], ShardIndex]
    opened: dict[Any, Any]  # Fields that name the same files share them through this.


class Join(NamedTuple):
    """The key by which a `Column` or a `Joined` finds its rows, and how to open those rows."""

    on: Field  # The field that gives each sample's key.
    allows_shared_keys: bool
    open: Callable[[JoinContext], JoinSource]


class KeyedField(Field):
    """A field that takes its value from the row whose key equals the sample's `on` field."""

    _allows_shared_keys = False

    def __init__(self, on: Field | str, allow_shared_keys: bool) -> None:
        self._on = key_field(on)
        self._allows_shared_keys = checks.flag("allow_shared_keys", allow_shared_keys)

    @abstractmethod
    def _open(self, context: JoinContext) -> JoinSource: ...

    def _on_for_repr(self) -> list[str]:
        return [] if is_plain_key(self._on) else [f"on={self._on!r}"]


def key_field(on: Field | str) -> Field:
    """Check the argument `on`, and return it as a field."""
    field = field_of("on", on)
    if isinstance(field, PositionField):
        raise TypeError(
            f"on={on!r} cannot be a key, because its values differ from one subset or epoch to "
            "another. Store dataset.keys() with your values, and leave out on="
        )
    if field._phase or field.bind(BindContext()).work.gives_pixels:
        raise TypeError(
            f'on must be a field that gives text or an integer, such as Json(path="uid"), '
            f"not {on!r}"
        )
    return field


@public
class Joined(KeyedField):
    """Reads `field` from other `shards`, from the sample whose key equals this sample's `on`.

    It is read ahead and decoded like any other field. If there is no such sample, the field is
    missing, and the `default` of `field` applies. The other shards are opened with the dataset's
    options. Their samples may be in any order, but their keys must be unique. It is also an error
    if two of the dataset's own samples share a key, unless `allow_shared_keys` is true.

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
        self._shards = parse_patterns("shards", shards)
        if not isinstance(inner := field_of("field", field), MemberField):
            raise TypeError(
                f"Joined takes a field that reads a member, such as pyshard.Array(), not {inner!r}"
            )
        if isinstance(inner, Images):
            raise TypeError(f"Joined cannot take {inner!r}; join each member as a field of its own")
        self._field = inner

    def __repr__(self) -> str:
        arguments = repr(without_secrets(self._shards[0])), repr(self._field), *self._on_for_repr()
        return f"Joined({', '.join(arguments)})"

    @property
    def _phase(self) -> int:
        return self._field._phase

    def bind(self, context: BindContext) -> FieldReader:
        return self._field.bind(context)

    def _open(self, context: JoinContext) -> JoinSource:
        if (name := (ShardIndex, self._shards)) not in context.opened:
            context.opened[name] = context.open_shards(self._shards)
        return _ShardSource(context.opened[name], self._field)


class _ShardSource(JoinSource):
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
            warn(f"{self.name}: {cause}, so all get the default. Check the field's extension")

    def key_chunks(self) -> Iterator[KeyChunk]:
        starts = self.shards.starts
        for name, first, stop in zip(self.files, starts, starts[1:], strict=False):
            yield KeyChunk(name, keys_of(self.shards.native, np.arange(first, stop)), "text")

    def null_test(self) -> Callable[[Ints], NDArray[np.bool_]] | None:
        lacking = self.shards.native.samples_lacking([list(map(to_bytes, self._sources))])
        if len(lacking) == 0:
            return None
        mask = np.zeros(self.shards.size, np.bool_)
        mask[lacking] = True
        return mask.take
