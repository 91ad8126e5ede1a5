"""The fields that describe a sample without reading its files: Key, Index, Seed and Valid."""

from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyshard._base import checks
from pyshard._base.checks import Transform
from pyshard._base.released import public
from pyshard._fields.field import BindContext, Field, FieldReader, NativeWork, Samples
from pyshard._index.shard_index import ShardIndex
from pyshard.transforms._program import step_name


@public
class Key(Field):
    """The sample's key: the path that its files share in the tar, up to the name's first dot.

    `transform` is applied to the key, as in ``on=Key(transform=lambda key: key + ".jpg")``.
    """

    _transform: Transform | None = None

    def __init__(self, *, transform: Transform | None = None) -> None:
        if checks.optional_callable("transform", transform) is not None:
            self._transform = transform

    def __repr__(self) -> str:
        return "Key()" if is_plain_key(self) else f"Key(python=[{step_name(self._transform)}])"

    def bind(self, context: BindContext) -> FieldReader:
        return _KeyReader(context.index, self._transform)


def is_plain_key(field: Field) -> bool:
    """Return True for a `Key` without a transform, whose values can be taken from the index."""
    return isinstance(field, Key) and field._transform is None


class _KeyReader(FieldReader):
    python_step: Any

    def __init__(self, index: ShardIndex | None, transform: Transform | None) -> None:
        self._index, self.python_step = index, transform
        self.batches_as_list = transform is None

    def finish(self, samples: Samples) -> list[Any]:
        assert self._index is not None
        keys = self._index.native.keys(samples.numbers)

        def transform(row: int) -> None:
            keys[row] = self.python_step(keys[row])

        if self.python_step is not None:
            samples.for_each(transform, lambda _: "the key's transform")
        return keys


class PositionField(Field):
    """A field whose value depends on the sample's position in a dataset or an epoch."""

    @abstractmethod
    def _values(self, samples: Samples) -> NDArray[Any]: ...

    def bind(self, context: BindContext) -> FieldReader:
        return _PositionReader(self)


class _PositionReader(FieldReader):
    def __init__(self, field: PositionField) -> None:
        self._field, self.work = field, NativeWork(is_random=isinstance(field, Seed))

    def finish(self, samples: Samples) -> list[Any]:
        return list(self._field._values(samples).tolist())


@public
class Index(PositionField):
    """The sample's index in the dataset that the loader was given.

    In a `mix`, the samples of each dataset are numbered after those of the dataset before it. A
    sample that replaces one that failed to load has its own index.
    """

    def _values(self, samples: Samples) -> NDArray[Any]:
        return samples.indices


@public
class Seed(PositionField):
    """A field that gives each sample a reproducible random integer from 0 to 2^63 - 1.

    It depends only on the loader's seed, the epoch and the sample's position in the epoch. Use it
    for your own random choices, such as caption dropout, so that they resume exactly. With
    ``dataset[i]``, which has no position, it comes from torch's generator.
    """

    def _values(self, samples: Samples) -> NDArray[Any]:
        return samples.seeds & np.uint64(2**63 - 1)


@public
class Valid(PositionField):
    """A field that is False for a sample that pads an epoch or replaces one that failed to load.

    It is True for all other samples. Use it to leave those duplicates out of a metric.
    """

    def _values(self, samples: Samples) -> NDArray[Any]:
        return samples.valid
