"""From samples to a batch."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pyshard._base.modes import plain_modes
from pyshard._base.released import public
from pyshard._engine.memory import Memory, is_batch_buffer
from pyshard._engine.tree import rebuild
from pyshard._fields.field import ABSENT, Several


@public
def collate(samples: Sequence[Any], *, as_list: Collection[str | int] = ()) -> Any:
    """Stack samples as ``default_collate`` does, but without a copy where that is possible.

    Dict samples give a dict, and tuple samples a tuple. Within a field, tensors, arrays and numbers
    are stacked. Dicts and lists are entered only if all their leaves are tensors or arrays, so JSON
    and None come back as a list of unchanged values.

    Args:
        samples: What the dataset gave.
        as_list: Fields, by name or position, to leave as lists, such as images of unequal sizes.
    """
    with plain_modes():
        return collate_into(Memory(), samples, (as_list,) if isinstance(as_list, str) else as_list)


def collate_into(memory: Memory, samples: Sequence[Any], as_list: Collection[Any] = ()) -> Any:
    if not isinstance(samples, (list, tuple)) or not samples:
        raise ValueError(
            "collate needs a list of samples, with at least one; "
            "with batch_size=None, leave out collate_fn"
        )
    columns = _columns(samples, "")
    if unknown := [name for name in as_list if name not in (columns or ())]:
        raise ValueError(f"as_list names {unknown}, but the fields are {list(columns or ())}")
    if columns is None:
        return stack(memory, "", samples)
    return _like(
        samples[0],
        {
            name: values if name in as_list else stack(memory, repr(name), values)
            for name, values in columns.items()
        },
    )


def stack(memory: Memory, name: str, values: Sequence[Any], channels_last: bool = False) -> Any:
    """Make one field's batch."""
    types = set(map(type, values))
    if types <= {str, bytes} or Several in types:
        return list(values)
    if types <= {bool, int, float}:
        if float in types and any(type(v) is int and abs(v) > 2**53 for v in values):
            return list(values)  # A float would round it.
        try:
            return torch.tensor(values, dtype=_number_type(types), device="cpu")
        except (RuntimeError, ValueError, OverflowError):  # Too large for 64 bits.
            return list(values)
    if type(ABSENT) in types:
        if all(value is ABSENT for value in values):
            return ABSENT
        raise _unlike(name, "is in some samples of the batch and not in others")
    if all(isinstance(value, torch.Tensor) for value in values):
        return _stack_tensors(memory, name, values, channels_last)
    if all(map(_is_array, values)):
        tensors = [v if torch.is_tensor(v) else torch.from_numpy(np.array(v)) for v in values]
        return _stack_tensors(memory, name, tensors, channels_last)
    if all(map(holds_only_arrays, values)) and (columns := _columns(values, name)):
        return _like(
            values[0],
            {
                key: stack(memory, f"{name}[{key!r}]", column, channels_last)
                for key, column in columns.items()
            },
        )
    return list(values)


def _number_type(types: set[type]) -> torch.dtype:
    return torch.float64 if float in types else torch.int64 if int in types else torch.bool


def _is_array(value: Any) -> bool:
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind in "biufc"
    return isinstance(value, torch.Tensor)


def holds_only_arrays(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return bool(value) and all(map(holds_only_arrays, value))
    return _is_array(value)


def _columns(values: Sequence[Any], name: str) -> dict[Any, list[Any]] | None:
    """Turn containers that are alike inside out. None if they are not containers."""
    first = values[0]
    if all(isinstance(value, Mapping) for value in values):
        for value in values:
            if value.keys() != first.keys():
                key = next(iter(set(value) ^ set(first)))
                field = f"{name}[{key!r}]" if name else repr(key)
                raise _unlike(field, "is in some samples of the batch and not in others")
        return {key: [value[key] for value in values] for key in first}
    if all(isinstance(value, (list, tuple)) for value in values):
        if len(lengths := set(map(len, values))) > 1:
            raise _unlike(name, f"has unequal lengths in one batch, {sorted(lengths)}")
        return dict(enumerate(map(list, zip(*values, strict=True))))
    return None


def _like(first: Any, columns: dict[Any, Any]) -> Any:
    return columns if isinstance(first, Mapping) else rebuild(first, list(columns.values()))


def _unlike(name: str, how: str) -> ValueError:
    return ValueError(
        f"{f'field {name}' if name else 'the sample'} {how}. Make them alike (with a resize and a "
        "crop, or with fields= and default=), group them with pyshard.buckets, or keep a list with "
        "collate_fn=functools.partial(pyshard.collate, as_list=[...])"
    )


def _stack_tensors(
    memory: Memory, name: str, values: Sequence[torch.Tensor], channels_last: bool
) -> torch.Tensor:
    first = values[0]
    for value in values:
        if value.shape != first.shape:
            shapes = f"{tuple(first.shape)} and {tuple(value.shape)}"
            raise _unlike(name, f"has unequal shapes in one batch, {shapes}")
    if first.numel() == 0 or not all(
        value.dtype == first.dtype
        and value.is_cpu
        and value.layout == torch.strided
        and not value.requires_grad
        for value in values
    ):
        return torch.stack(list(values))
    if (whole := _their_buffer(values)) is not None:
        return whole
    shape = (len(values), *first.shape)
    out, _ = memory.empty(name, shape, first.dtype, channels_last and len(shape) == 4)
    torch.stack(list(values), out=out)
    return out


def _their_buffer(values: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The batch that `values` already are, if they are all the rows of one buffer, in order."""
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
