"""Combines a list of samples into a batch."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from pyshard._base.released import public
from pyshard._base.torch_utils import plain_modes, through_bytes
from pyshard._engine.memory import Memory, is_batch_buffer, sequence_like
from pyshard._fields.field import ABSENT, SampleDict, SampleList

_PARTLY_MISSING = "is in some samples of the batch but missing from others"


class Pack(SampleList):
    """The samples of one pack."""


# torch's default collation would transpose these, or fail if their lengths differ.
default_collate_fn_map.update(dict.fromkeys([Pack, SampleDict], lambda batch, **_: list(batch)))


@public
def collate(
    samples: Sequence[Any],
    *,
    as_list: Collection[str | int] = (),
    pad: Mapping[Any, float] | None = None,
) -> Any:
    """Stack samples into a batch as ``default_collate`` does, but avoid copying where possible.

    Dict samples give a dict, and tuple samples give a tuple. Within a field, tensors, arrays and
    numbers are stacked. Nested dicts and lists are collated only if all their leaves are tensors or
    arrays. Other values, such as JSON and None, are returned unchanged in a list.

    Args:
        samples: The samples that the dataset returned.
        as_list: The names or positions of fields to return as lists instead of stacking them, such
            as images of different sizes.
        pad: A fill value for each field that is padded, as in ``{"tokens": 0}``. Its tensors grow
            at the end of each dimension, to the largest size in the batch.
    """
    if not isinstance(pad, Mapping | None):
        raise TypeError(f'pad must map fields to fill values, as in {{"tokens": 0}}, not {pad!r}')
    with plain_modes():
        lists = (as_list,) if isinstance(as_list, str) else as_list
        return collate_into(Memory(), samples, lists, pad or {})


def collate_into(
    memory: Memory, samples: Sequence[Any], as_list: Collection[Any], pad: Mapping[Any, float]
) -> Any:
    """Collate samples as `collate` does, allocating the batch's tensors from `memory`."""
    if not isinstance(samples, (list, tuple)) or not samples:
        raise ValueError(
            "collate needs a non-empty list of samples. If the DataLoader has batch_size=None, "
            "it passes single samples, so remove its collate_fn."
        )
    if pad and isinstance(samples[0], Pack):
        raise ValueError(
            "pad= needs samples, but these are packs, which are lists of samples. In your own "
            "collate_fn, first join the samples of each pack into one"
        )
    columns = _transpose(samples, "")
    for option, names in ("as_list", as_list), ("pad", pad):
        if unknown := [name for name in names if name not in (columns or ())]:
            raise ValueError(
                f"{option} names {unknown}, but the samples have no such fields. "
                f"Choose from {list(columns or ())}."
            )
    if columns is None:
        return stack(memory, "", samples)
    columns |= {name: _padded(name, columns[name], fill) for name, fill in pad.items()}
    batch = {
        name: values if name in as_list else stack(memory, repr(name), values)
        for name, values in columns.items()
    }
    return _container_like(samples[0], batch)


def _padded(name: Any, values: list[Any], fill: float) -> list[torch.Tensor]:
    try:
        tensors = _as_tensors(values)
    except (TypeError, ValueError):
        raise ValueError(f"field {name!r} cannot be padded, because it is not numbers") from None
    # An empty list has no dtype or dimensions of its own.
    pairs = zip(tensors, values, strict=True)
    typed = [tensor for tensor, value in pairs if not isinstance(value, list) or value]
    typed = typed or [torch.from_numpy(np.full(0, fill))]
    if len(dimensions := {tensor.dim() for tensor in typed}) > 1:
        raise ValueError(
            f"field {name!r} cannot be padded, because its values have {sorted(dimensions)} "
            "dimensions. Give them all the same number of dimensions"
        )
    shape = list(map(max, zip(*(tensor.shape for tensor in typed), strict=True)))
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in typed))
    if not dtype.is_floating_point and torch.tensor(fill).to(dtype).item() != fill:
        raise ValueError(f"field {name!r} is {dtype}, which cannot hold the fill value {fill}")
    padded = [torch.full(shape, fill, dtype=dtype, device="cpu") for _ in tensors]
    for out, tensor in zip(padded, tensors, strict=True):
        if tensor.numel():
            out[tuple(map(slice, tensor.shape))] = tensor
    return padded


def stack(memory: Memory, name: str, values: Sequence[Any], channels_last: bool = False) -> Any:
    """Stack the values of one field into tensors, or return a list if they cannot be stacked.

    `name` identifies the field in error messages, and selects its pool of buffers in `memory`.
    """
    types = set(map(type, values))
    if types <= {str, bytes} or types & {SampleList, SampleDict, Pack}:
        return list(values)
    if types <= {bool, int, float}:
        if float in types and any(type(v) is int and abs(v) > 2**53 for v in values):
            return list(values)  # Converting such an integer to a float would round it.
        dtype = torch.float64 if float in types else torch.int64 if int in types else torch.bool
        try:
            return torch.tensor(values, dtype=dtype, device="cpu")
        except (RuntimeError, ValueError, OverflowError):  # An integer does not fit in 64 bits.
            return list(values)
    if type(ABSENT) in types:
        if all(value is ABSENT for value in values):
            return ABSENT
        raise _mismatch_error(name, _PARTLY_MISSING)
    if all(isinstance(value, torch.Tensor) for value in values):
        return _stack_tensors(memory, name, values, channels_last)
    if all(map(_is_array, values)):
        return _stack_tensors(memory, name, _as_tensors(values), channels_last)
    if all(map(holds_only_arrays, values)) and (columns := _transpose(values, name)):
        stacked = {
            key: stack(memory, f"{name}[{key!r}]", column, channels_last)
            for key, column in columns.items()
        }
        return _container_like(values[0], stacked)
    return list(values)


def _as_tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [v if torch.is_tensor(v) else torch.from_numpy(np.array(v)) for v in values]


def _is_array(value: Any) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc"
    return isinstance(value, torch.Tensor)


def holds_only_arrays(value: Any) -> bool:
    """Return True for a tensor, a numeric array, or non-empty containers that hold only those."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return bool(value) and all(map(holds_only_arrays, value))
    return _is_array(value)


def _transpose(values: Sequence[Any], name: str) -> dict[Any, list[Any]] | None:
    """Convert a list of dicts or sequences into a dict of lists, by key or by position.

    Return None if the values are not all dicts or all sequences.
    """
    first = values[0]
    if isinstance(first, SampleList):
        return None
    if all(isinstance(value, Mapping) for value in values):
        for value in values:
            if value.keys() != first.keys():
                key = next(iter(set(value) ^ set(first)))
                raise _mismatch_error(f"{name}[{key!r}]" if name else repr(key), _PARTLY_MISSING)
        return {key: [value[key] for value in values] for key in first}
    if all(isinstance(value, (list, tuple)) for value in values):
        if len(lengths := set(map(len, values))) > 1:
            raise _mismatch_error(name, f"has unequal lengths in one batch, {sorted(lengths)}")
        return dict(enumerate(map(list, zip(*values, strict=True))))
    return None


def _container_like(example: Any, columns: dict[Any, Any]) -> Any:
    if isinstance(example, Mapping):
        return columns
    return sequence_like(example, list(columns.values()))


def _mismatch_error(name: str, problem: str) -> ValueError:
    subject = f"field {name}" if name else "the data"
    return ValueError(
        f"{subject} {problem}, so it cannot be stacked. Make the samples match (with a resize and "
        "a crop, or with fields= and default=), group them by size with pyshard.buckets, or get a "
        "list with collate_fn=functools.partial(pyshard.collate, as_list=[...]). That function "
        "can also pad= them."
    )


def _stack_tensors(
    memory: Memory, name: str, values: Sequence[torch.Tensor], channels_last: bool
) -> torch.Tensor:
    first = values[0]
    for value in values:
        if value.shape != first.shape:
            shapes = f"{tuple(first.shape)} and {tuple(value.shape)}"
            raise _mismatch_error(name, f"has unequal shapes in one batch, {shapes}")
    if first.numel() == 0 or not all(
        value.dtype == first.dtype
        and value.is_cpu
        and value.layout == torch.strided
        and not value.requires_grad
        for value in values
    ):
        return torch.stack(list(values))
    if (view := _view_as_batch(values)) is not None:
        return view
    shape = (len(values), *first.shape)
    out, raw = memory.empty(name, shape, first.dtype, channels_last and len(shape) == 4)
    torch.stack(list(values), out=through_bytes(out, raw))
    return out


def _view_as_batch(values: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Stack tensors without a copy if they are already the consecutive slices of one batch tensor.

    Return None if they are not.
    """
    first = values[0]
    storage = first.untyped_storage()
    start, size, strides = storage.data_ptr(), first.nbytes, first.stride()
    dense = first.is_contiguous() or (first.dim() == 3 and first.permute(1, 2, 0).is_contiguous())
    if not dense or not is_batch_buffer(storage) or storage.nbytes() != size * len(values):
        return None
    for row, value in enumerate(values):
        if value.data_ptr() != start + row * size or value.stride() != strides:
            return None
    return first.as_strided((len(values), *first.shape), (first.numel(), *strides), 0)
