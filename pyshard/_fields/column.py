"""`Column`, the field that looks up each sample's value in a table such as a Parquet file."""

import copy
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyshard._base import checks
from pyshard._base.checks import Ints, Transform
from pyshard._base.errors import ShardError
from pyshard._base.released import public
from pyshard._base.strings import Strings
from pyshard._fields import decoding
from pyshard._fields.field import (
    NO_DEFAULT,
    BindContext,
    Field,
    FieldReader,
    Samples,
    Stack,
    checked_default,
)
from pyshard._fields.joined import JoinContext, JoinSource, KeyChunk, KeyedField
from pyshard._fields.sample_info import Key, is_plain_key
from pyshard._storage.cache import digest
from pyshard._storage.naming.patterns import parse_patterns, without_secrets
from pyshard._tabular.columns import (
    InFiles,
    InMemory,
    cell_values,
    cells_differ,
    column_numbers,
    load_values,
    write_values,
)
from pyshard._tabular.files import Lookup, pa, pc, require_pyarrow
from pyshard.transforms._program import step_name

VERSION = 4
_FILE_EXTENSION = r"\.[A-Za-z][A-Za-z0-9]{1,10}$"


@public
class Column(KeyedField):
    """Looks up each sample in a table, and gives the value in column `name` of its row.

    A sample's row is the one whose column `key` holds the sample's key or file name, or the value
    of its field `on` if that is given. The field is missing if there is no such row, or if the
    value is null. Rows may be in any order. A key may be in several rows if they have the same
    value, or if each shard has a table file of its own name. The table is read and matched once,
    and the result is cached. This field needs pyarrow, which the ``tables`` extra installs.

    Args:
        table: Parquet, Arrow, JSON, CSV or text files, given as a path, URL, folder, pattern or
            list; or a pyarrow Table, or a DataFrame of pandas or polars.
        name: The column of values. In a batch, numbers become a tensor, and other values a list.
            For a file without a header, give the column's number, counted from 0. The keys are then
            in column 0, unless `key` is another number.
        key: The column of keys: text or integers. The integer 7 matches the key "000007".
        on: The field that gives each sample's key in the table, such as ``Json(path="uid")``.
        dtype: Converts each value, which may be a list of numbers, to a tensor.
        transform: A function that is applied to each value. With ``str``, a CSV's cells are given
            exactly as written.
        default: The value for a sample that has none in the table.
        allow_shared_keys: Give different samples that have the same key the same row. By default
            that is an error, because unrelated sets of shards often number their samples alike.

    Example:
        caption = pyshard.Column("demo/tables/captions.parquet", "text", default="")
        assert pyshard.ShardDataset("demo/shards", (caption,))[0] == ("red discs on grey",)
    """

    def __init__(
        self,
        table: Any,
        name: str | int,
        *,
        key: str | int = "key",
        on: Field | str = Key(),  # noqa: B008
        dtype: torch.dtype | None = None,
        transform: Transform | None = None,
        default: Any = NO_DEFAULT,
        allow_shared_keys: bool = False,
    ) -> None:
        require_pyarrow("Column cannot be used")
        super().__init__(on, allow_shared_keys)
        key = 0 if key == "key" and isinstance(name, int) else key
        for argument, column in (("name", name), ("key", key)):
            if not isinstance(column, str) and (type(column) is not int or column < 0):
                raise TypeError(
                    f"{argument} must be the name of a column, or its number counted from 0, not "
                    f"{column!r}"
                )
        if isinstance(name, str) != isinstance(key, str):
            raise TypeError(
                f"name and key must both be names or both be numbers, not {name!r} and {key!r}"
            )
        if getattr(table, "ndim", 2) == 1 and hasattr(table, "iloc"):
            raise TypeError("table must be a DataFrame, not a Series; pass its reset_index()")
        if type(table).__module__.startswith("datasets.") or type(table).__name__ == "LazyFrame":
            raise TypeError(
                f"table cannot be a {type(table).__name__}. For a Dataset of Hugging Face, pass "
                'dataset.with_format("arrow")[:], and for a LazyFrame of polars, its collect()'
            )
        if hasattr(table, "__arrow_c_stream__") or hasattr(table, "columns"):
            self._table: InMemory | tuple[str, ...] = InMemory(table, [key, name])
        elif isinstance(table, (str, os.PathLike, Iterable)) and not isinstance(table, dict):
            self._table = parse_patterns("table", table)
        else:
            raise TypeError(
                "table must be a path, a pattern, a list of these, a pyarrow Table or a DataFrame, "
                f"not {type(table).__name__}"
            )
        self._name, self._key = name, key
        self._dtype = decoding.check_dtype(dtype)
        self._transform = checks.optional_callable("transform", transform)
        self._default = checked_default(default)

    def __repr__(self) -> str:
        table = self._table
        where = repr(without_secrets(table[0])) if isinstance(table, tuple) else f"<{table.name}>"
        python = [] if self._transform is None else [f"python=[{step_name(self._transform)}]"]
        return f"Column({', '.join([where, repr(self._name), *self._on_for_repr(), *python])})"

    def _identity(self) -> object:
        return sorted(item for item in vars(self).items() if item[0] != "_table")

    def _open(self, context: JoinContext) -> JoinSource:
        if not isinstance(self._table, tuple):
            source = _TableSource(self, self._table, context)
            if self._name != self._key:
                path = str(context.storage.cache.path(source.values.key))
                self._table.cache_files = {**self._table.cache_files, path: self._name}
            return source
        if (name := (InFiles, self._table)) not in context.opened:
            context.opened[name] = InFiles(self._table, context.storage)
        return _TableSource(self, context.opened[name], context)

    def bind(self, context: BindContext) -> FieldReader:
        return _ColumnReader(self, context.match)


class _ColumnReader(FieldReader):
    def __init__(self, field: Column, match: Any) -> None:
        self._field, self._match, self.python_step = field, match, field._transform

    def finish(self, samples: Samples) -> list[Any] | Stack:
        source, dtype = self._match.source, self._field._dtype
        rows = self._match.rows[samples.numbers].tolist()
        values = cell_values(source.values.get().column, rows, as_arrays=dtype is not None)
        if self.python_step is None and not any(value is None for value in values):
            if dtype is None:
                return values
            are_arrays = all(
                isinstance(v, np.ndarray) and v.shape == values[0].shape for v in values
            )
            batch = decoding.all_typed(np.stack(values) if are_arrays else values, dtype)
            if batch is not None:
                return Stack.of(batch)

        def convert(row: int) -> None:
            values[row] = self._value(values[row])

        samples.for_each(convert, lambda _: f"column {self._field._name!r} of {source.name}")
        return values

    def _value(self, value: Any) -> Any:
        field = self._field
        if value is None and (value := copy.deepcopy(field._default)) is None:
            return None
        if field._dtype is not None:
            value = decoding.typed(value, field._dtype)
        return value if field._transform is None else field._transform(value)


class _TableSource(JoinSource):
    row_noun = "row"

    def __init__(self, field: Column, source: Any, context: JoinContext) -> None:
        self._source, self._lookup = source, Lookup(field._key, field._name)
        self._is_plain = field._dtype is None and field._transform is None
        # A sample's own key never has an extension, so a file name can only mean its sample.
        self._takes_file_names = is_plain_key(field._on)
        self.name, self.files = source.name, list(source.files)
        self.keys_identity = source.identity(field._key, self._lookup), self._takes_file_names
        wants_text = field._transform is str and field._dtype is None
        parse_csv = source.has_csv and not wants_text
        self.values_identity = digest([source.identity(field._name, self._lookup), parse_csv])
        key = f"columns-v{VERSION}/{self.values_identity}.arrow"
        read = functools.partial(source.read, field._name, self._lookup)
        write = functools.partial(write_values, read, field._name, parse_csv=parse_csv)
        self.values = context.storage.cache.entry(key, write, load_values)
        column, doubt = self.values.get()
        self.size = len(column)
        if doubt:
            raise ShardError(
                f"column {field._name!r} looks like numbers, but {doubt.problem}. Or give Column "
                "transform=str and no dtype, and parse the text in the dataset's transform",
                doubt.file,
            )

    def key_chunks(self) -> Iterator[KeyChunk]:
        for file, array, delimiter, format in self._source.read(self._lookup.key, self._lookup):
            if array.type == pa.uuid():
                array = pa.array([uid and str(uid) for uid in array.to_pylist()], pa.large_string())
            array = pc.utf8_trim_whitespace(array) if delimiter else array
            kind = array.type
            is_named = self._takes_file_names and kind == pa.large_string()
            if is_named and pc.match_substring(array, ".").true_count:
                array = pc.replace_substring_regex(array, _FILE_EXTENSION, "")
            is_text = kind in (pa.large_string(), pa.large_binary())
            if pa.types.is_integer(kind):
                yield KeyChunk(file, Strings.of_arrow(array), "integers")
            elif delimiter or (is_text and format == "json"):  # JSON's names are always text.
                yield KeyChunk(file, Strings.of_arrow(array), "either")
            elif is_text or pa.types.is_null(kind) or pa.types.is_fixed_size_binary(kind):
                yield KeyChunk(file, Strings.of_arrow(array), "text")
            else:
                raise ShardError(
                    f"the key column {self._lookup.key!r} holds {kind}, but keys must be all "
                    "text or all integers; convert it, or pass the name of another column as key=",
                    file,
                )
        pa.default_memory_pool().release_unused()

    def null_test(self) -> Callable[[Ints], NDArray[np.bool_]] | None:
        column = self.values.get().column
        return column_numbers(column.is_null()).take if column.null_count else None

    def example_key(self) -> str | None:
        chunks = (chunk.array for chunk in self._source.read(self._lookup.key, self._lookup))
        key = next((key for keys in chunks for key in keys.to_pylist() if key or key == 0), None)
        return key if isinstance(key, str) else super().example_key()

    def differ(self, rows: Ints, others: Ints) -> NDArray[np.bool_]:
        return cells_differ(self.values.get().column, rows, others)

    def advice_for_repeats(self) -> str:
        key, name = self._lookup
        return (
            "If the rows describe one sample, load them into a pandas DataFrame and pass one row "
            f"for each key, such as frame.drop_duplicates({key!r}), or "
            f"frame.groupby({key!r})[{name!r}].agg(list).reset_index() to get all values"
        )

    def numbers(self) -> NDArray[Any] | None:
        return column_numbers(self.values.get().column) if self._is_plain else None
