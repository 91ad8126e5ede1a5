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
from pyshard._fields.image_info import Size
from pyshard._fields.images import Images
from pyshard._fields.sample_info import Key, PositionField, is_plain_key
from pyshard._fields.value import field_of
from pyshard._index.keys import keys_of
from pyshard._index.shard_index import ShardIndex
from pyshard._storage.naming.patterns import Shards, parse_patterns, without_secrets
from pyshard._storage.storage import Storage


class KeyChunk(NamedTuple):
    """The keys of some consecutive rows of a table, or samples of shards, used for lookups."""

    file: str
    keys: Strings  # An empty string means that the row has no key.
    # "either" is text from a CSV or JSON file. It may be integers without their leading zeros.
    kind: Literal["text", "integers", "either"]


class JoinSource(ABC):
    """The table or the other shards in which a field looks up each sample's value by key.

    Its rows are numbered from 0. For shards, each sample counts as a row.
    """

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
        """Return a function that tests which rows lack a value, or None if no row does."""

    def example_key(self) -> str | None:
        """Return the first key as it is stored, or None if no row has one."""
        return next(
            (key for chunk in self.key_chunks() for key in chunk.keys.tolist() if key), None
        )

    def differ(self, rows: Ints, others: Ints) -> NDArray[np.bool_]:
        """Test which pairs of rows may have different values."""
        return np.ones(len(rows), np.bool_)

    def advice_for_repeats(self) -> str:
        """Return the fix for a key that is in two rows with different values."""
        return "If the two are copies of one sample, leave out one"

    def numbers(self) -> NDArray[Any] | None:
        """Return a table column's values as one array, if they are plain numbers, or else None."""
        return None


class JoinContext(NamedTuple):
    """The dataset's storage settings, with which `Column` and `Joined` fields open their files."""

    storage: Storage
    open_shards: Callable[[Shards], ShardIndex]
    opened: dict[Any, Any]  # Fields that name the same files share them through this.


class Join(NamedTuple):
    """How a `Column` or a `Joined` field gets each sample's lookup key, and opens its files."""

    on: Field  # The field that gives each sample's key.
    allows_shared_keys: bool
    open: Callable[[JoinContext], JoinSource]


class KeyedField(Field):
    """The base class of `Column` and `Joined`, which look up a value outside the sample.

    The lookup key is the value of the sample's field `on`.
    """

    _allows_shared_keys = False

    def __init__(self, on: Field | str, allow_shared_keys: bool) -> None:
        self._on = key_field(on)
        self._allows_shared_keys = checks.flag("allow_shared_keys", allow_shared_keys)

    @abstractmethod
    def _open(self, context: JoinContext) -> JoinSource: ...

    def _on_for_repr(self) -> list[str]:
        return [] if is_plain_key(self._on) else [f"on={self._on!r}"]


def key_field(on: Field | str) -> Field:
    """Check that the argument `on` can give each sample a lookup key, and return it as a field."""
    field = field_of("on", on)
    if isinstance(field, PositionField):
        raise TypeError(
            f"on={on!r} cannot be a key for looking up samples, because its values differ from one "
            "subset or epoch to another. Store dataset.keys() with your values, and leave out on="
        )
    if field._phase or field.bind(BindContext()).work.gives_pixels:
        raise TypeError(
            f'on must be a field that gives text or an integer, such as Json(path="uid"), '
            f"not {on!r}"
        )
    return field


@public
class Joined(KeyedField):
    """Reads a field from a second set of `shards`, from the sample there that has the same key.

    A key is a file name without its extension. With `on`, the value of that field is looked up
    instead of the sample's own key.

    The value is prefetched and decoded like any other field. If there is no such sample, the field
    is missing, and the `default` of `field` applies. The other shards are opened with the dataset's
    options, and their samples may be in any order. If keys restart in each shard, each of the
    dataset's shards is matched to the other shard of the same name. Otherwise it is an error if a
    sample's key occurs twice in the other shards. It is also an error if two of the dataset's own
    samples find the same sample there, unless `allow_shared_keys` is true.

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
                "Joined takes a field that reads one of a sample's files, such as pyshard.Array(), "
                f"not {inner!r}"
            )
        if isinstance(inner, Images) or (isinstance(inner, Size) and inner._has_patterns):
            raise TypeError(
                f"Joined cannot take {inner!r}, which reads several files of a sample; use a "
                "separate Joined field for each file"
            )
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
                f"no sample has a file for {field!r}. The extensions found are {list(members)[:20]}"
            )
            if field._default is NO_DEFAULT:
                raise ShardError(f"{cause}; give the field one of those extensions", self.name)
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
