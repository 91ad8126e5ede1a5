"""One field's values in a batch, and the memory that they share."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from pyshard._engine.memory import Memory, PrivateMemory, RawBytes
from pyshard._fields.field import IN_SLOT, SlotShape, Stack


class FieldBatch:
    """One field of a batch. A value that is IN_SLOT is that row of `slots`, one for each view."""

    def __init__(self, name: Any, size: int, shape: SlotShape | None, memory: Memory) -> None:
        self.values: list[Any] = [None] * size
        self._name, self._memory = name, memory
        self._rooms: dict[Hashable, tuple[Sequence[torch.Tensor], RawBytes]] = {}
        self._is_list = shape is not None and shape.is_list
        made = (
            [
                memory.empty((name, view), (size, *dimensions), dtype, shape.channels_last)
                for view, (dimensions, dtype) in enumerate(shape.views)
            ]
            if shape
            else []
        )
        self._slots = [tensor for tensor, _ in made]
        self.slot_bytes = tuple(memory for _, memory in made)

    def put(self, rows: list[int], values: list[Any] | Stack) -> None:
        """The rows ascend."""
        if isinstance(values, Stack):
            values = self._place(rows, values)
        if len(rows) == len(values) == len(self.values):
            self.values = values
            return
        for row, value in zip(rows, values, strict=True):
            self.values[row] = value

    def _place(self, rows: list[int], stack: Stack) -> list[Any]:
        """The first stack decides the slots of a field that has none from the start."""
        size = len(self.values)
        if not self._slots and size > 1:
            batch, memory = self._memory.empty((self._name, 0), (size, *stack.shape), stack.dtype)
            self._slots, self.slot_bytes = [batch], (memory,)
        if self._forms() == [(stack.shape, stack.dtype)]:
            stack.fill(self.slot_bytes[0], rows)
            return [IN_SLOT] * len(rows)
        batch, memory = PrivateMemory().empty(None, (len(rows), *stack.shape), stack.dtype)
        stack.fill(memory, list(range(len(rows))))
        return list(batch)

    def _forms(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        return [(tuple(slots.shape[1:]), slots.dtype) for slots in self._slots]

    def room(
        self,
        row: int,
        key: Hashable | None,
        shape: Sequence[int],
        dtype: torch.dtype,
        channels_last: bool,
    ) -> tuple[torch.Tensor, RawBytes]:
        """For values whose shape shows only in Python. The first of each key decides it."""
        if key is not None:
            key = key, channels_last
            if key not in self._rooms:
                size = len(self.values), *shape
                batch, memory = self._memory.empty((self._name, key), size, dtype, channels_last)
                self._rooms[key] = batch.unbind(), memory
            tensors, memory = self._rooms[key]
            if tensors[row].shape == shape and tensors[row].dtype == dtype:
                return tensors[row], memory[row]
        batch, memory = PrivateMemory().empty(None, (1, *shape), dtype, channels_last)
        return batch[0], memory[0]

    def whole(self) -> Any:
        """The field's batch, if all of it is in the slots; otherwise None."""
        if not self._slots or not all(value is IN_SLOT for value in self.values):
            return None
        return self._slots if self._is_list else self._slots[0]

    def by_sample(self) -> list[Any]:
        if not self._slots:
            return self.values
        rows = zip(self.values, *map(torch.unbind, self._slots), strict=True)
        return [
            (views if self._is_list else views[0]) if value is IN_SLOT else value
            for value, *views in rows
        ]

    def copy_first_of(self, other: "FieldBatch", row: int) -> None:
        if other.values[0] is not IN_SLOT or other._forms() != self._forms():
            self.values[row] = other.by_sample()[0]
            return
        self.values[row] = IN_SLOT
        for mine, theirs in zip(self.slot_bytes, other.slot_bytes, strict=True):
            mine[row] = theirs[0]
