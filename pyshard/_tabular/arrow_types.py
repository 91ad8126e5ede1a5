"""Converts the many Arrow types that pandas, polars and Hugging Face write to a few plain ones."""

import json
from typing import Any

import numpy as np

from pyshard._tabular.files import pa, pc


def normalize(array: Any, field: Any = None) -> Any:
    """Return the values of an Arrow array in a type that Arrow's functions and files all support.

    Text and bytes get 64-bit offsets, categories are decoded, and tensors become nested lists.
    `field` is the column's Arrow field, which describes an extension type that is not registered.
    """
    kind, types = array.type, pa.types
    if frequency := _period_frequency(kind, field):
        return _periods_as_text(getattr(array, "storage", array), frequency)
    if isinstance(kind, pa.FixedShapeTensorType):
        return _tensors_as_lists(array)
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.bool8":
            return array.storage.cast(pa.bool_())
        return array if kind == pa.uuid() else normalize(array.storage)
    if types.is_dictionary(kind):
        return normalize(array.dictionary).take(array.indices)
    if types.is_run_end_encoded(kind):
        return normalize(pc.run_end_decode(array))
    if kind in (pa.string(), pa.string_view()):
        return array.cast(pa.large_string())
    if kind in (pa.binary(), pa.binary_view()):
        return array.cast(pa.large_binary())
    if types.is_struct(kind) and kind.num_fields:
        members = list(map(normalize, array.flatten(), kind))
        names = [member.name for member in kind]
        return pa.StructArray.from_arrays(members, names, mask=array.is_null())
    if _is_list(kind):
        lengths = array.value_lengths().fill_null(0).cast(pa.int64())
        offsets = pa.concat_arrays([pa.array([0], pa.int64()), pc.cumulative_sum(lengths)])
        values = normalize(array.flatten(), kind.value_field)
        return pa.LargeListArray.from_arrays(offsets, values, mask=array.is_null())
    return array


def expanded_size(array: Any) -> int:
    """Estimate the bytes that an array takes after `normalize`, without converting it."""
    kind, types = array.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        return expanded_size(array.storage)
    if types.is_dictionary(kind) and kind.value_type in (pa.string(), pa.large_string()):
        return len(array) + int(
            pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
        )
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        distinct = array.dictionary if types.is_dictionary(kind) else array.values
        return len(array) * (expanded_size(distinct) // max(len(distinct), 1) + 1)
    if types.is_struct(kind):
        return len(array) + sum(map(expanded_size, array.flatten()))
    if _is_list(kind):
        return 8 * len(array) + expanded_size(array.flatten())
    is_view = kind in (pa.string_view(), pa.binary_view())  # pyarrow 20 has no `nbytes` for those.
    size: int = array.get_total_buffer_size() if is_view else array.nbytes
    return max(size, len(array))


def _is_list(kind: Any) -> bool:
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType
    return isinstance(kind, (*lists, pa.ListViewType, pa.LargeListViewType)) and not (
        pa.types.is_map(kind)
    )


def _tensors_as_lists(array: Any) -> Any:
    """Convert fixed-shape tensors to nested lists, with their dimensions in logical order."""
    kind, values = array.type, array.storage.flatten()  # This leaves out the null tensors.
    count, shape = len(array) - array.null_count, kind.shape
    if kind.permutation:
        positions = np.arange(len(values)).reshape(count, *shape)
        positions = positions.transpose(0, *(axis + 1 for axis in kind.permutation))
        values, shape = values.take(positions.ravel()), positions.shape[1:]
    for length in reversed(shape):
        values = pa.FixedSizeListArray.from_arrays(values, length)
    if array.null_count:
        rows = pc.subtract(pc.cumulative_sum(array.is_valid().cast(pa.int64())), 1)
        values = values.take(pc.if_else(array.is_valid(), rows, None))
    return normalize(values)


def _period_frequency(kind: Any, field: Any) -> str | None:
    """Return the frequency of a column of pandas periods, or None for any other column."""
    if getattr(kind, "extension_name", None) == "pandas.period":
        return str(kind.freq)
    metadata = (field is not None and field.metadata) or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def _periods_as_text(ordinals: Any, frequency: str) -> Any:
    """Convert pandas periods, which are stored as counts since 1970, to text such as "2024-03"."""
    import pandas as pd

    texts = [
        None if ordinal is None else str(pd.Period(ordinal=ordinal, freq=frequency))
        for ordinal in ordinals.to_pylist()
    ]
    return pa.array(texts, pa.large_string())
