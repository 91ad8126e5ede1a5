"""Reads a dataset with Ray Data, for batch inference."""

import contextlib
import functools
import importlib.util
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

if not importlib.util.find_spec("ray"):
    raise ImportError("pyshard.ray needs Ray: pip install 'ray[data]'")

import numpy as np
import pyarrow
import ray.data
import torch
from ray.data.block import BlockAccessor, BlockMetadata
from ray.data.extensions import ArrowPythonObjectArray

from pyshard import Array, Bytes, Image, Images, Mask
from pyshard._base import checks
from pyshard._base.launch import Ranks
from pyshard._datasets.dataset import ShardDataset, num_threads_of, table_of
from pyshard._engine.batch import Batch, ReplacementLog
from pyshard._engine.collate import stack
from pyshard._engine.memory import Memory, PooledMemory, map_leaves
from pyshard._engine.stream import stream_batches
from pyshard._fields.schema import default_of
from pyshard._order.order import Order
from pyshard._order.plans import EpochOffset

__all__ = ["read_shards"]

_TASK_BYTES = 120 << 20  # This fits in one of Ray's blocks.
_BATCH_BYTES = 32 << 20
_MAX_BATCH_SIZE = 4096
_ASSUMED_GROWTH = 40  # From a file to its decoded value, where the size of that is not known.
_LARGE_FIELDS = Array, Bytes, Image, Images, Mask
_MAX_EXACT_IN_FLOAT = 2**53


def read_shards(dataset: ShardDataset, *, seed: int = 0, **options: Any) -> ray.data.Dataset:
    """Return a Ray Dataset that has a row for each sample, and a column for each field.

    Each of Ray's tasks reads and decodes a range of neighbouring samples. Tensors become numpy
    arrays, and bfloat16 becomes float32. Dicts stay Python objects. With ``on_error="replace"``,
    bad samples are left out.

    Args:
        dataset: A `ShardDataset` whose samples are dicts. Every node must be able to read its
            shards under the same names.
        seed: The seed of the augmentation that runs in C++.
        options: Further arguments for ``ray.data.read_datasource``, such as `override_num_blocks`.
    """
    if not isinstance(dataset, ShardDataset):
        raise TypeError(
            f"read_shards takes a pyshard.ShardDataset, not a {type(dataset).__name__}. Create one "
            'first, as in pyshard.ShardDataset(shards, {"image": "jpg"}), and join several with +'
        )
    accepted = inspect.signature(ray.data.read_datasource).parameters  # It would ignore any others.
    if unknown := [name for name in options if name not in accepted]:
        raise TypeError(
            f"read_shards has no option {unknown[0]!r}. It takes seed and the arguments of "
            "ray.data.read_datasource. Pass options such as on_error to the ShardDataset, and use "
            "the methods of Ray's Dataset to shuffle and batch the rows"
        )
    table = table_of(dataset)
    if not table.schema.is_dict and all(binding.transform is None for binding in table.bindings):
        raise ValueError(_NEEDS_NAMES)
    source = _ShardSource(dataset, checks.integer("seed", seed, 0, 2**64 - 1))
    # Ray's default of 200 tasks would cost a small dataset more time than decoding it.
    blocks = math.ceil(source.estimate_inmemory_data_size() / _TASK_BYTES)
    if not ray.is_initialized():
        ray.init()  # As Ray's own readers do.
    cpus = int(ray.cluster_resources().get("CPU", 0))
    options.setdefault("override_num_blocks", max(blocks, 2 * cpus, 1))
    return ray.data.read_datasource(source, **options)


_NEEDS_NAMES = (
    "Ray's columns need names, so the dataset's samples must be dicts. Give its fields as a dict, "
    'such as {"image": "jpg", "label": "cls"}, and return a dict from its transform. To leave '
    "samples out, use dataset.filter() rather than a transform that returns None"
)


class _ShardSource(ray.data.Datasource):  # type: ignore[misc]
    def __init__(self, dataset: ShardDataset, seed: int) -> None:
        super().__init__()
        self._dataset, self._seed = dataset, seed
        self._sample_bytes = _decoded_bytes(dataset)

    def get_name(self) -> str:
        return "Shards"

    def estimate_inmemory_data_size(self) -> int:
        return self._sample_bytes * len(self._dataset)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: Any = None
    ) -> list[ray.data.ReadTask]:
        size = len(self._dataset)
        largest = min(_BATCH_BYTES // self._sample_bytes, _MAX_BATCH_SIZE, size // parallelism)
        batch_size = max(largest, 1)
        steps = math.ceil(size / batch_size)
        drops = any(binding.replaces_bad for binding in table_of(self._dataset).bindings)
        tasks, count = [], min(parallelism, steps)
        for number in range(count):
            own = range(steps * number // count, steps * (number + 1) // count)
            rows = min(own.stop * batch_size, size) - own.start * batch_size
            metadata = BlockMetadata(
                num_rows=None if drops else rows,
                size_bytes=rows * self._sample_bytes,
                exec_stats=None,
                input_files=None,
            )
            read = functools.partial(_read, self._dataset, self._seed, batch_size, own)
            tasks.append(ray.data.ReadTask(read, metadata, per_task_row_limit=per_task_row_limit))
        return tasks


def _decoded_bytes(dataset: ShardDataset) -> int:
    """Estimate the size of a decoded sample."""
    table = table_of(dataset)
    shapes = table.slot_shapes()
    views = [view for shape in shapes.values() for view in shape.views]
    known = sum(math.prod(shape) * dtype.itemsize for shape, dtype in views)
    others = [field for name, field in table.schema.fields.items() if name not in shapes]
    may_be_large = not known or any(isinstance(field, _LARGE_FIELDS) for field in others)
    return max(known + int(table.bytes_per_sample * _ASSUMED_GROWTH * may_be_large), 1)


def _read(dataset: ShardDataset, seed: int, batch_size: int, steps: range) -> Iterator[Any]:
    """Yield some batches of the dataset as Ray's blocks."""
    order = Order.of(dataset, batch_size=batch_size, seed=seed, ranks=Ranks(0, 1))
    plans = order.plans(EpochOffset(0, 0)).over(steps)
    cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
    threads = num_threads_of(dataset) or max(int(cpus), 1)
    log = ReplacementLog("left out")
    table = table_of(dataset)
    optional = {name for name, field in table.schema.fields.items() if default_of(field) is None}
    finish = functools.partial(_columns, optional)
    stream = stream_batches(table, plans, finish, threads=threads, memory=_memory)
    with contextlib.closing(stream):
        for result in stream:
            log.add(result.replaced)
            if result.value:
                yield _block(result.value)


# Ray runs many tasks in one process, and holds a few batches while it joins them into a block.
_memory = PooledMemory(most_kept=8)


def _columns(optional: set[str], batch: Batch) -> dict[str, Any]:
    """Return a batch as columns. Those named in `optional` may hold None in other batches."""
    samples = list(batch.good_samples().values())
    if not all(isinstance(sample, Mapping) for sample in samples):
        raise ValueError(_NEEDS_NAMES)
    names = dict.fromkeys(name for sample in samples for name in sample)
    columns = {name: [sample.get(name) for sample in samples] for name in names}
    for name, values in columns.items():
        if name in optional or any(value is None for value in values):
            _refuse_large_integers(name, values)
    return {name: _column(name, values) for name, values in columns.items()}


def _refuse_large_integers(name: str, values: list[Any]) -> None:
    for value in values:
        if isinstance(value, int) and abs(value) > _MAX_EXACT_IN_FLOAT:
            raise ValueError(
                f"Ray turns integers into floats in a column that has None, which would round "
                f"{value} in {name!r}. Give the field another default, such as default=-1"
            )


def _block(columns: dict[str, Any]) -> Any:
    """Return an Arrow table. Dicts are pickled, because a struct would give them all one type."""
    arrays = {
        name: ArrowPythonObjectArray.from_objects(values)
        if _holds_mapping(values)
        else BlockAccessor.for_block(BlockAccessor.batch_to_block({name: values})).to_arrow()[name]
        for name, values in columns.items()
    }
    return pyarrow.table(arrays)


def _holds_mapping(value: Any) -> bool:
    is_sequence = isinstance(value, (list, tuple))
    return any(map(_holds_mapping, value)) if is_sequence else isinstance(value, Mapping)


def _column(name: str, values: list[Any]) -> Any:
    """Return one array if the values are numbers or have one shape, and otherwise a list."""
    if not isinstance(values[0], (list, tuple, Mapping)):
        with contextlib.suppress(ValueError):
            values = stack(Memory(), repr(name), values)
    return map_leaves(values, _to_numpy, torch.is_tensor)


def _to_numpy(tensor: torch.Tensor) -> Any:
    return np.ascontiguousarray(tensor.float() if tensor.dtype == torch.bfloat16 else tensor)
