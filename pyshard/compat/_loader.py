"""WebLoader: a DataLoader with chained calls, and a length that counts its workers in."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from pyshard._base.errors import ShardError
from pyshard._base.released import public
from pyshard.compat._dataset import WebDataset
from pyshard.compat._fluent import Fluent
from pyshard.compat._grouping import Batched, Shuffled, Unbatched
from pyshard.compat._refusals import FILTER, UNEQUAL
from pyshard.compat._stages import Stage

Step = Stage | Batched | Shuffled | Unbatched


@public
class WebLoader(Fluent):
    """Takes the arguments of a DataLoader. Its chained calls run in the consumer's process."""

    def __init__(self, dataset: WebDataset, *args: Any, **kw: Any) -> None:
        if not isinstance(dataset, WebDataset):
            raise TypeError(
                f"WebLoader needs pyshard.compat's WebDataset, not {type(dataset).__name__}; "
                "use pyshard.Loader for a ShardDataset, and a DataLoader for anything else"
            )
        self._dataset, self._args, self._kw = dataset, args, kw
        self._steps: tuple[Step, ...] = ()
        self._made: tuple[object, DataLoader[Any]] | None = None
        self._loader()  # It checks the arguments.

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_made": None}  # Persistent workers do not pickle.

    def unbatched(self) -> "WebLoader":
        """Take batches apart into their samples."""
        if self._counts()[1] is None:
            raise ValueError(
                f"unbatched() must follow batched() or batch_size=, or else {UNEQUAL}; "
                "store one sample under each key"
            )
        return self._then(Unbatched())

    def shuffle(
        self,
        size: int,
        *,
        initial: int | None = None,
        rng: object = None,
        seed: int | None = None,
        handler: object = None,
    ) -> "WebLoader":
        """Mix in a buffer of `size` items. Of the rest, only `seed` has an effect."""
        if size < 1:
            return self
        seed = self._dataset._seed if seed is None else seed
        return self._then(Shuffled(int(size), seed))

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self._loader())
        for step in self._steps:
            items = step.over(items)
        expected, count = self._true_length(), 0
        for item in items if self._epoch_items is None else itertools.islice(items, expected):
            count += 1
            yield item
        if expected is not None and count != expected:
            raise ShardError(
                f"the pass had {count} items, not {expected}, so {UNEQUAL}. A collation or map() "
                f"before unbatched() must keep every sample of a batch; {FILTER}"
            )

    def _then(self, stage: Step) -> "WebLoader":
        result = copy.copy(self)
        result._steps += (stage,)
        return result

    def _loader(self) -> DataLoader[Any]:
        """Kept, with its persistent workers, until a with_epoch() changes what it reads."""
        epochs = self._epoch_items is not None, self._dataset._epoch_items
        if self._made is None or self._made[0] != epochs:
            dataset = copy.copy(self._dataset)
            loader = DataLoader(dataset, *self._args, **self._kw)
            dataset._loader_batch_size = loader.batch_size
            if self._epoch_items is not None:
                dataset._endless, dataset._epoch_items = True, None
            self._made = epochs, loader
        return self._made[1]

    def _true_length(self) -> int | None:
        if self._epoch_items is not None:
            return self._epoch_items if len(self._dataset._dataset) else 0
        return None if self._dataset._true_length() is None else self._counts()[0]

    def _counts(self) -> tuple[int, int | None]:
        """The items of a pass and, if they are batches, how many items those hold."""
        loader = self._loader()
        dataset, workers = loader.dataset, max(loader.num_workers, 1)
        assert isinstance(dataset, WebDataset)
        steps, samples = dataset._order(workers).length()
        items, held = (steps, samples) if dataset._batching else (samples, None)
        if loader.batch_size is not None:
            # Each worker batches for itself. Samples are dealt in whole batches; batches singly.
            hands = workers if dataset._batching else 1
            batched = Batched(loader.batch_size, None, not loader.drop_last)
            each = [batched.counts(len(range(hand, items, hands))) for hand in range(hands)]
            items, held = map(sum, zip(*each, strict=True))
        for step in self._steps:
            if isinstance(step, Batched):
                items, held = step.counts(items)
            elif isinstance(step, Unbatched):
                items, held = held or 0, None
        return items, held
